//! The two sockets that flags may name in place of the file.

use super::{Config, Endpoint};

#[derive(Clone, clap::Args)]
pub struct SocketFlags {
    /// The shim's own socket, unless systemd passes one
    #[arg(long, value_name = "SOCKET")]
    listen: Option<Endpoint>,
    /// The socket of containerd or CRI-O
    #[arg(long, value_name = "SOCKET")]
    runtime_endpoint: Option<Endpoint>,
}

impl SocketFlags {
    pub fn over(&self, config: &Config) -> Config {
        let mut config = config.clone();
        config.listen = self.listen.clone().unwrap_or(config.listen);
        config.runtime_endpoint = self.runtime_endpoint.clone().or(config.runtime_endpoint);
        config
    }
}
