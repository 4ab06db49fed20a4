//! The `kubelet.sock` on which hosted device plugins register.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use cri_shim_daemon::proxy::AuthorityFix;
use cri_shim_oci::state_file;
use cri_shim_proto::device_plugin::registration_server::RegistrationServer;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use tokio::net::{UnixListener, UnixStream};
use tokio::time::sleep;
use tracing::{info, warn};

use crate::plugins::DevicePlugins;

const PAUSE: Duration = Duration::from_secs(1);

/// Waits for as long as another listens there, be it a kubelet or a shim that is draining.
pub(crate) async fn serve_forever(dir: PathBuf, plugins: Arc<DevicePlugins>) {
    let mut last_reason = String::new();
    let listener = loop {
        match listen(&dir, &plugins)
            .await
            .map_err(|error| error.to_string())
        {
            Ok(listener) => break listener,
            Err(reason) if reason != last_reason => {
                warn!(?dir, reason, "cannot host device plugins yet");
                last_reason = reason;
            }
            Err(_) => {}
        }
        sleep(PAUSE).await;
    };
    info!(?dir, "hosting device plugins");
    let service = TowerToHyperService::new(RegistrationServer::from_arc(plugins));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(PAUSE).await;
            continue;
        };
        let io = TokioIo::new(AuthorityFix::new(stream));
        let http = http2::Builder::new(TokioExecutor::new());
        tokio::spawn(http.serve_connection(io, service.clone()));
    }
}

async fn listen(dir: &Path, plugins: &DevicePlugins) -> anyhow::Result<UnixListener> {
    let socket = dir.join("kubelet.sock");
    match UnixStream::connect(&socket).await.map_err(|e| e.kind()) {
        Err(io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {}
        Err(error) => bail!("cannot probe kubelet.sock: {error}"),
        Ok(_) => bail!("another process listens on kubelet.sock"),
    }
    state_file::create_dir(dir)?;
    state_file::remove(&socket)?;
    plugins.recall()?;
    let listener = UnixListener::bind(&socket)?;
    fs::set_permissions(socket, Permissions::from_mode(0o600))?;
    Ok(listener)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_live_socket_is_never_taken_over() {
        let dir = tempfile::tempdir().unwrap();
        let plugins = DevicePlugins::new(dir.path().to_owned());
        let stranger = dir.path().join("stranger.sock");
        let _stranger = UnixListener::bind(&stranger).unwrap();
        let other = listen(dir.path(), &plugins).await.unwrap();
        let error = listen(dir.path(), &plugins).await.unwrap_err();
        assert!(error.to_string().contains("another process"));

        drop(other);
        listen(dir.path(), &plugins).await.unwrap();
        assert!(stranger.exists());
    }
}
