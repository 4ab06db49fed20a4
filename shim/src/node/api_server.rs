//! A client of the API server, from the kubeconfig that the configuration names.

use std::error::Error;
use std::path::Path;

use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

pub type Failure = Box<dyn Error + Send + Sync>;

/// Reads the kubeconfig each time, since the kubelet rotates the certificate that it names.
pub async fn client(kubeconfig: &Path) -> Result<Client, Failure> {
    let file = Kubeconfig::read_from(kubeconfig)?;
    let config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    Ok(Client::try_from(config)?)
}
