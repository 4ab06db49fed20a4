//! `cri-shim serve`: wires the parts together and runs until told to stop.

mod extension;
mod gauges;
mod log;
pub mod metrics_server;
mod parts;
mod reload;
mod stack;
pub mod state;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use cri_shim_oci::RunDir;
use futures_util::future::join;
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tracing::{Level, info, warn};

pub use self::extension::Extension;
pub(crate) use self::extension::StartExtension;
use self::parts::Parts;
use self::reload::{Reloader, notify_systemd};
use crate::config::{ConfigFile, IsolationPolicy, LiveConfig, Loaded, SocketFlags};
use crate::proxy::{self, Listeners, Upstream};
use crate::threads::{self, DISK, SERVICES};
use crate::{metrics, privileges};

/// A directory that hangs must not keep the socket from being served.
const STARTUP_DISK_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, clap::Args)]
#[command(after_help = "Examples:
  cri-shim serve
  cri-shim serve --listen /run/test/shim.sock --runtime-endpoint unix:///run/crio/crio.sock

SIGHUP reloads the configuration. SIGTERM drains the calls in flight and exits.")]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    #[command(flatten)]
    sockets: SocketFlags,
    /// The least severe messages to log: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: Level,
    /// The form of the log, which goes to standard error
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: log::Format,
}

pub fn run(args: Args, extend: StartExtension) -> anyhow::Result<ExitCode> {
    let loaded = args.config.load_or_last_good()?;
    privileges::drop_unneeded().context("cannot drop capabilities")?;
    log::start(args.log_level, args.log_format)?;

    let executor = threads::executor()?;
    let result = executor.block_on(serve(args, loaded, extend));
    executor.shutdown_background();
    result.map(|()| ExitCode::SUCCESS)
}

async fn serve(args: Args, loaded: Loaded, extend: StartExtension) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let hang_up = signal(SignalKind::hangup())?;

    let live = LiveConfig::new(args.sockets.over(&loaded.config));
    let config = live.get();
    let listeners = Listeners::open(&config.listen, config.runtime_endpoint.as_ref())?;
    let upstream = Upstream::new(config.runtime_endpoint.clone(), listeners.paths())?;
    let images = match config.image_endpoint.clone() {
        None => upstream.clone(),
        endpoint => Upstream::new(endpoint, listeners.paths()).context("bad image_endpoint")?,
    };
    let parts = Parts::start(&live, &upstream, extend);
    let state = parts.state_reader();
    let stack = stack::build(&parts, &state, &upstream, &images);
    let reconciler = parts.reconciler();
    let reloader = Reloader {
        file: args.config,
        sockets: args.sockets,
        live,
        loaded,
        on_reload: Box::new(move || parts.reloaded()),
        copying: Arc::default(),
    };
    if let Some(reason) = reloader.loaded.error.clone() {
        reloader.report_bad_file(reason);
    }
    let (copied, is_copied) = oneshot::channel();
    SERVICES.spawn(async move {
        reloader.keep_copy().await;
        let _ = copied.send(());
        reloader.run(hang_up).await;
    });
    let run_dir = RunDir::new(&config.run_dir);
    let prepare = DISK.run(async move {
        if let Err(error) = run_dir.prepare() {
            warn!(%error, "containers that need a plan will be refused");
        }
    });
    let _ = timeout(STARTUP_DISK_TIMEOUT, join(prepare, is_copied)).await;
    tokio::spawn(reconciler.run());
    if let Some(address) = config.metrics_address {
        metrics::start_at_zero();
        let started = Instant::now();
        tokio::spawn(metrics_server::serve(address, move || {
            let state = Arc::clone(&state);
            async move { gauges::render(&state.read().await, started) }
        }));
    }
    tokio::spawn(feed_watchdog());

    let mode = config.mode.name();
    let isolation = IsolationPolicy::of(&config).to_string();
    info!(sockets = ?listeners.paths(), mode, isolation, "listening");
    notify_systemd(&[NotifyState::Ready]);
    let stop = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        notify_systemd(&[NotifyState::Stopping]);
    };
    let drain = Duration::from_secs(config.drain_seconds.into());
    proxy::serve(listeners, stack, stop, drain).await;
    Ok(())
}

/// It runs on the thread that carries the calls, so that systemd notices if it ever stops turning.
async fn feed_watchdog() {
    let mut limit = 0;
    if sd_notify::watchdog_enabled(false, &mut limit) {
        loop {
            notify_systemd(&[NotifyState::Watchdog]);
            tokio::time::sleep(Duration::from_micros(limit / 3)).await;
        }
    }
}
