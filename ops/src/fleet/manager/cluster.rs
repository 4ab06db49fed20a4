//! The manager's dealings with the API server: two watches, and patches of its own Node.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::stream::{self, BoxStream, StreamExt};
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::runtime::watcher::Event;
use kube::{Api, Client};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

use crate::fleet::marks::{MarkedNode, Marks};
use crate::fleet::mirror::{self, Mirror};
use crate::fleet::values::Release;

const TIMEOUT: Duration = Duration::from_secs(30);
/// Changes that follow each other this closely are taken together.
const GATHERING: Duration = Duration::from_millis(50);

pub(super) struct Cluster {
    /// It turns only within this type's methods.
    executor: Runtime,
    api: Api<Node>,
    changes: BoxStream<'static, Option<Change>>,
    has_failed: bool,
    release: Mirror<Result<Release>>,
    node: Mirror<MarkedNode>,
}

enum Change {
    Release(Box<Event<ConfigMap>>),
    Node(Box<Event<Node>>),
}

impl Cluster {
    pub(super) fn connect(namespace: &str, release: &str, node: &str) -> Result<Self> {
        let executor = Builder::new_current_thread().enable_all().build()?;
        let client = executor.block_on(Client::try_default())?;
        let api = Api::<Node>::all(client.clone());
        let values = mirror::watch(Api::namespaced(client, namespace), mirror::named(release));
        let nodes = mirror::watch(api.clone(), mirror::named(node));
        let changes = stream::select(
            values.map(|event| Some(Change::Release(event?.into()))),
            nodes.map(|event| Some(Change::Node(event?.into()))),
        );
        Ok(Self {
            executor,
            api,
            changes: changes.boxed(),
            has_failed: false,
            release: Mirror::default(),
            node: Mirror::default(),
        })
    }

    pub(super) fn wait_for_change(&mut self, mut limit: Duration) {
        while let Ok(Some(change)) = self
            .executor
            .block_on(async { timeout(limit, self.changes.next()).await })
        {
            match change {
                Some(Change::Release(event)) => self.release.take(*event, |map| Release::of(&map)),
                Some(Change::Node(event)) => self.node.take(*event, MarkedNode::from),
                None => self.has_failed = true,
            }
            limit = GATHERING;
        }
    }

    /// Returns whether the API server has failed since the last time.
    pub(super) fn take_failure(&mut self) -> bool {
        std::mem::take(&mut self.has_failed)
    }

    /// They outlast an outage of the API server.
    pub(super) fn state(&self) -> Result<(Release, MarkedNode)> {
        let release = self.release.items.values().next();
        let release = release.context("waiting for the release's ConfigMap")?;
        let release = release.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        Ok((release.clone(), self.node()?.clone()))
    }

    fn node(&self) -> Result<&MarkedNode> {
        self.node
            .items
            .values()
            .next()
            .context("waiting for the Node")
    }

    pub(super) fn mark(&mut self, marks: &Marks) -> Result<()> {
        self.patch(self.node()?.patch_to_mark(marks))
    }

    pub(super) fn lift_start_up_taints(&mut self) -> Result<()> {
        self.patch(self.node()?.patch_to_lift_start_up_taints())
    }

    fn patch(&mut self, patch: Option<Value>) -> Result<()> {
        let Some(patch) = patch else {
            return Ok(());
        };
        let patching = self.node()?.patched(&self.api, &patch);
        let patched = self
            .executor
            .block_on(async { timeout(TIMEOUT, patching).await });
        self.has_failed |= patched.is_err();
        let node = patched.context("the API server does not answer")??;
        self.node.items.insert(node.name.clone(), node);
        Ok(())
    }
}
