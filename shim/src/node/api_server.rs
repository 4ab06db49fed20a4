//! A client of the API server, from the kubeconfig that the configuration names.

use std::error::Error;
use std::path::Path;
use std::time::Duration;

use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

pub(crate) type Failure = Box<dyn Error + Send + Sync>;

/// Reads the kubeconfig each time, since the kubelet rotates the certificate that it names.
pub(crate) async fn client(kubeconfig: &Path) -> Result<Client, Failure> {
    let file = Kubeconfig::read_from(kubeconfig)?;
    let config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    Ok(Client::try_from(config)?)
}

pub(super) async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let answer = tokio::time::timeout(limit, call).await;
    answer.unwrap_or_else(|_| Err("it does not answer".into()))
}
