//! The sockets on which the shim listens: systemd's, or one of its own that only root can open.

use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener as StdListener, UnixStream as StdStream};
use std::path::{Path, PathBuf};
use std::task::Poll;
use std::{fs, io};

use anyhow::{Context, bail, ensure};
use cri_shim_oci::state_file;
use listenfd::ListenFd;
use nix::sys::stat::{Mode, umask};
use tokio::net::{UnixListener, UnixStream};

use crate::config::Endpoint;

pub(crate) struct Listeners {
    sockets: Vec<UnixListener>,
    /// The path that we bound, and so must remove.
    bound: Option<PathBuf>,
}

impl Listeners {
    pub(crate) fn open(listen: &Endpoint, runtime: Option<&Endpoint>) -> anyhow::Result<Self> {
        let mut passed = ListenFd::from_env();
        let mut sockets = Vec::new();
        for index in 0..passed.len() {
            let socket = passed.take_unix_listener(index);
            sockets.extend(socket.context("systemd passed something other than a Unix socket")?);
        }
        let mut bound = None;
        if sockets.is_empty() {
            // Checked before binding too, since binding would replace a stopped runtime's socket.
            ensure!(Some(listen) != runtime, super::upstream::own_socket(listen));
            let socket =
                bind(listen.path()).with_context(|| format!("cannot listen on {listen}"))?;
            sockets.push(socket);
            bound = Some(listen.path().to_owned());
        }
        let register = |socket: StdListener| {
            socket.set_nonblocking(true)?;
            UnixListener::from_std(socket)
        };
        let sockets = sockets
            .into_iter()
            .map(register)
            .collect::<io::Result<_>>()?;
        Ok(Self { sockets, bound })
    }

    pub(crate) fn paths(&self) -> Vec<PathBuf> {
        let path =
            |socket: &UnixListener| Some(socket.local_addr().ok()?.as_pathname()?.to_owned());
        self.sockets.iter().filter_map(path).collect()
    }

    pub(super) async fn accept(&self) -> io::Result<UnixStream> {
        let accepted = std::future::poll_fn(|context| {
            let mut polls = self
                .sockets
                .iter()
                .map(|socket| socket.poll_accept(context));
            polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
        });
        Ok(accepted.await?.0)
    }
}

impl Drop for Listeners {
    fn drop(&mut self) {
        if let Some(path) = &self.bound {
            // A socket that stays behind is replaced at the next start.
            let _ = fs::remove_file(path);
        }
    }
}

fn bind(path: &Path) -> anyhow::Result<StdListener> {
    if let Ok(existing) = path.symlink_metadata() {
        ensure!(
            existing.file_type().is_socket(),
            "a file that is not a socket is there"
        );
        match StdStream::connect(path) {
            Ok(_) => bail!("another process is listening there"),
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                fs::remove_file(path)?
            }
            Err(error) => return Err(error.into()),
        }
    }
    if let Some(dir) = path.parent() {
        state_file::create_dir(dir)?;
    }
    // By the umask, so that there is no instant at which others could connect.
    let previous = umask(Mode::from_bits_truncate(0o177));
    let socket = StdListener::bind(path);
    umask(previous);
    Ok(socket?)
}
