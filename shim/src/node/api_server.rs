//! The daemon's one client of the API server, from the kubeconfig that the configuration names.

mod failure;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::StatusCode;
use kube::config::{ExecConfig, KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use tokio::sync::Mutex;
use tokio::time::timeout;

pub(crate) use self::failure::describe;
use crate::config;
use crate::threads::SERVICES;

/// A credential plugin is killed after this many seconds.
const PLUGIN_SECONDS: &str = "30";
/// A new client runs the credential plugin three times, so an outage must not make one for each call.
const SHORTEST_LIFE: Duration = Duration::from_secs(15);

pub(crate) type Failure = Box<dyn Error + Send + Sync>;

#[derive(Clone)]
pub struct ApiServer {
    pub(crate) kubeconfig: Arc<PathBuf>,
    pub(crate) node_name: Arc<str>,
    /// It is locked while a client is made.
    client: Arc<Mutex<Option<(Client, Instant)>>>,
}

impl ApiServer {
    /// Returns `None` without a kubeconfig.
    pub fn of(config: &config::Pods) -> Option<Self> {
        Some(Self {
            kubeconfig: Arc::new(config.kubeconfig.clone()?),
            node_name: config.node_name().into(),
            client: Arc::default(),
        })
    }

    pub(crate) async fn call<T, F>(
        &self,
        limit: Duration,
        call: impl FnOnce(Client) -> F,
    ) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let answer = timeout(limit, Box::pin(async { call(self.client().await?).await })).await;
        let answer = answer.unwrap_or_else(|_| Err("it does not answer".into()));
        if answer.as_ref().is_err_and(|error| !is_refusal(error)) {
            self.discard_client();
        }
        answer
    }

    /// Has the kubeconfig read again, since the kubelet rotates the certificate that it names.
    pub(super) fn discard_client(&self) {
        if let Ok(mut kept) = self.client.try_lock() {
            kept.take_if(|(_, made)| made.elapsed() > SHORTEST_LIFE);
        }
    }

    async fn client(&self) -> Result<Client, Failure> {
        let mut kept = Arc::clone(&self.client).lock_owned().await;
        if let Some((client, _)) = &*kept {
            return Ok(client.clone());
        }
        // A task of its own lets the caller give up on a slow plugin, and the next one gain from it.
        let kubeconfig = Arc::clone(&self.kubeconfig);
        let making = SERVICES.spawn(async move {
            let client = new_client(&kubeconfig).await?;
            *kept = Some((client.clone(), Instant::now()));
            Ok(client)
        });
        making.ok_or("the process is exiting")?.await?
    }
}

/// Whether the server has answered, and has accepted the credentials.
fn is_refusal(error: &Failure) -> bool {
    matches!(
        error.downcast_ref(),
        Some(kube::Error::Api(status)) if status.code != StatusCode::UNAUTHORIZED
    )
}

async fn new_client(kubeconfig: &Path) -> Result<Client, Failure> {
    let file = Kubeconfig::read_from(kubeconfig)?;
    let mut config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    if let Some(plugin) = &mut config.auth_info.exec {
        limit_time(plugin, PLUGIN_SECONDS);
    }
    Ok(Client::try_from(config)?)
}

/// kube waits for a plugin without a deadline, and offers no way to end it.
fn limit_time(plugin: &mut ExecConfig, seconds: &str) {
    if let Some(command) = plugin.command.replace("timeout".into()) {
        let first = ["-s".into(), "KILL".into(), seconds.into(), command];
        plugin.args.get_or_insert_default().splice(..0, first);
    }
}

/// The name goes into a URL as it is, and a hand-written request may hold any text there.
pub(crate) fn is_namespace(name: &str) -> bool {
    let is_allowed = |c| matches!(c, 'a'..='z' | '0'..='9' | '-');
    !name.is_empty() && name.chars().all(is_allowed)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_credential_plugin_keeps_its_arguments_and_ends_at_its_deadline() {
        let run = |script: &str| {
            let plugin = serde_json::json!({"command": "sh", "args": ["-c", script, "one word"]});
            let mut plugin: ExecConfig = serde_json::from_value(plugin).unwrap();
            limit_time(&mut plugin, "1");
            let mut command = Command::new(plugin.command.unwrap());
            command.args(plugin.args.unwrap()).output().unwrap()
        };
        assert_eq!(run("printf \"$0\"").stdout, b"one word");
        // Its child holds the pipe, and must end too.
        assert!(!run("sleep 3600; true").status.success());
    }
}
