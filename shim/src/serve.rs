//! `cri-shim serve`: wires the parts together and runs until told to stop.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use cri_shim_oci::RunDir;
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;
use tracing::{Level, error, info, warn};

use crate::calls::Shim;
use crate::config::{ConfigFile, LiveConfig, Loaded, SocketFlags};
use crate::proxy::{self, Listeners, Upstream};
use crate::threads::{self, DISK};
use crate::{log, metrics, privileges};

/// A directory that hangs must not keep the socket from being served.
const STARTUP_DISK_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, clap::Args)]
#[command(after_help = "Examples:
  cri-shim serve
  cri-shim serve --listen /run/test/shim.sock --runtime-endpoint unix:///run/crio/crio.sock

SIGHUP reloads the configuration. SIGTERM drains the calls in flight and exits.")]
pub(crate) struct Args {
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

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let loaded = args.config.load_or_last_good()?;
    privileges::drop_unneeded().context("cannot drop capabilities")?;
    log::start(args.log_level, args.log_format)?;

    let executor = threads::executor()?;
    let result = executor.block_on(serve(args, loaded));
    executor.shutdown_background();
    result.map(|()| ExitCode::SUCCESS)
}

async fn serve(args: Args, loaded: Loaded) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hang_up = signal(SignalKind::hangup())?;

    let live = LiveConfig::new(args.sockets.over(&loaded.config));
    let config = live.get();
    let listeners = Listeners::open(&config.listen, config.runtime_endpoint.as_ref())?;
    let upstream = Upstream::new(config.runtime_endpoint.clone(), listeners.paths())?;
    let images = match config.image_endpoint.clone() {
        None => upstream.clone(),
        endpoint => Upstream::new(endpoint, listeners.paths()).context("bad image_endpoint")?,
    };
    if let Some(reason) = loaded.error.clone() {
        report_bad_file(&live, reason);
    }
    let shim = Arc::new(Shim::new(live.clone(), upstream.clone(), images));
    let (file, run_dir) = (args.config.clone(), RunDir::new(&config.run_dir));
    let prepare = DISK.run(async move {
        if let Err(error) = run_dir.prepare() {
            warn!(%error, "containers that need a plan will be refused");
        }
        if loaded.error.is_none() {
            file.remember(&loaded);
        }
    });
    let _ = timeout(STARTUP_DISK_TIMEOUT, prepare).await;
    tokio::spawn(Arc::clone(&shim).reconcile_forever());
    shim.survey_handlers();
    if let Some(address) = config.metrics_address {
        tokio::spawn(metrics::serve(address, Arc::clone(&shim)));
    }
    tokio::spawn(feed_watchdog());
    let reloaded = Arc::clone(&shim);
    DISK.spawn(async move {
        while hang_up.recv().await.is_some() {
            reload(&args, &live, &reloaded);
        }
    });

    info!(sockets = ?listeners.paths(), mode = config.mode.name(), "listening");
    notify_systemd(&[NotifyState::Ready]);
    let stop = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        notify_systemd(&[NotifyState::Stopping]);
    };
    let drain = Duration::from_secs(config.drain_seconds.into());
    proxy::serve(listeners, proxy::stack(shim, upstream), stop, drain).await;
    Ok(())
}

fn reload(args: &Args, live: &LiveConfig, shim: &Arc<Shim>) {
    let now = NotifyState::monotonic_usec_now();
    notify_systemd(
        &[NotifyState::Reloading]
            .into_iter()
            .chain(now)
            .collect::<Vec<_>>(),
    );
    match args.config.load_for_this_node() {
        Ok(loaded) => {
            args.config.remember(&loaded);
            let awaiting = live.replace(args.sockets.over(&loaded.config));
            shim.reloaded();
            if !awaiting.is_empty() {
                warn!(keys = awaiting.join(", "), "these changes need a restart");
            }
            notify_systemd(&[NotifyState::Status("")]);
            info!(
                mode = loaded.config.mode.name(),
                "reloaded the configuration"
            );
        }
        Err(error) => report_bad_file(live, format!("{error:#}")),
    }
    notify_systemd(&[NotifyState::Ready]);
}

fn report_bad_file(live: &LiveConfig, reason: String) {
    error!(reason, "the last good configuration stays in force");
    let status = "The configuration file is bad; see cri-shim config check";
    notify_systemd(&[NotifyState::Status(status)]);
    live.file_is_bad(reason);
}

/// From the thread that carries the calls, so that systemd notices if it ever stops turning.
async fn feed_watchdog() {
    let mut limit = 0;
    if sd_notify::watchdog_enabled(false, &mut limit) {
        loop {
            notify_systemd(&[NotifyState::Watchdog]);
            tokio::time::sleep(Duration::from_micros(limit / 3)).await;
        }
    }
}

fn notify_systemd(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(false, states) {
        warn!(%error, "cannot notify systemd");
    }
}
