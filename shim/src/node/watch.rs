//! Follows objects of one kind on the API server, through outages, for as long as the process runs.

mod connection;
mod list;

use std::error::Error;
use std::fmt::Debug;
use std::pin::pin;
use std::sync::Arc;

use futures_util::StreamExt;
use http::StatusCode;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::task::yield_now;

use super::api_server::{ApiServer, describe};

/// The server ends each watch after this long, and the watcher drops one that is silent for longer.
const WATCH_SECONDS: u32 = 240;

pub(crate) enum Change<K> {
    /// A list is about to be asked for. What it holds replaces all that is known.
    ListBegins,
    Listed(K),
    ListEnds,
    Applied(K),
    Deleted(K),
    /// The server has accepted a watch.
    Watching,
    /// With the reason.
    Failed(String),
}

/// `selection` chooses the objects, and how fresh their list must be.
pub(crate) async fn follow<K>(
    server: ApiServer,
    selection: watcher::Config,
    on_change: impl Fn(Change<K>) + Send + Sync + 'static,
) where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let config = watcher::Config {
        timeout: Some(WATCH_SECONDS),
        // The server's cache answers a whole list, while one in pages would have etcd read every
        // object of the cluster.
        page_size: None,
        ..selection
    };
    let on_change = Arc::new(on_change);
    let client = connection::client::<K>(server, on_change.clone());
    let mut events = pin!(watcher(Api::<K>::all(client), config));
    while let Some(event) = events.next().await {
        if event.is_err() {
            // Once the executor shuts down, every request fails at once. The process can end only
            // if this loop gives its thread back.
            yield_now().await;
        }
        on_change(match event {
            Ok(Event::Init) => Change::ListBegins,
            Ok(Event::InitApply(object)) => Change::Listed(object),
            Ok(Event::InitDone) => Change::ListEnds,
            Ok(Event::Apply(object)) => Change::Applied(object),
            Ok(Event::Delete(object)) => Change::Deleted(object),
            // The version has expired, and the watcher lists again.
            Err(watcher::Error::WatchError(status)) if status.code == StatusCode::GONE => continue,
            Err(error) => Change::Failed(describe(error.source().unwrap_or(&error))),
        });
    }
}
