//! The client below kube's watcher, which adds what the watcher leaves out.
//!
//! The watcher keeps one client for good, while the kubelet rotates its certificate. It asks again
//! at once when a watch ends, holds a whole list and waits for it without a deadline, and does not
//! say when a broken watch works again.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use kube::Client;
use kube::client::Body;
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use super::Change;
use super::list::ListReader;
use crate::node::api_server::{ApiServer, Failure};
use crate::sync::lock;

/// The API server itself gives up on a list after this long.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
enum Verb {
    List,
    Watch,
}

/// Spaces the requests out, further and further while each one ends early.
#[derive(Default)]
struct Pace {
    /// The latest request, and when it was sent.
    latest: Option<(Verb, Instant)>,
    pause: Duration,
}

impl Pace {
    fn pause_before(&mut self, verb: Verb, now: Instant) -> Duration {
        let pause = match self.latest {
            None => Duration::ZERO,
            // The list has succeeded, and is stale until this watch begins.
            Some((Verb::List, _)) if verb == Verb::Watch => Duration::ZERO,
            Some((_, sent)) => {
                if now.duration_since(sent) > LONGEST_PAUSE {
                    self.pause = Duration::ZERO;
                }
                self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
                self.pause
            }
        };
        self.latest = Some((verb, now + pause));
        pause
    }
}

type OnChange<K> = Arc<dyn Fn(Change<K>) + Send + Sync>;

struct Connection<K> {
    server: ApiServer,
    pace: Mutex<Pace>,
    on_change: OnChange<K>,
}

/// The client reports each object of a list by itself, and gives the watcher only the list's
/// version. It also reports each watch that the API server accepts.
pub(super) fn client<K: DeserializeOwned + 'static>(
    server: ApiServer,
    on_change: OnChange<K>,
) -> Client {
    let connection = Arc::new(Connection {
        server,
        pace: Mutex::default(),
        on_change,
    });
    let service = tower::service_fn(move |request| Arc::clone(&connection).send(request));
    Client::new(service, "default")
}

impl<K: DeserializeOwned> Connection<K> {
    async fn send(self: Arc<Self>, request: Request<Body>) -> Result<Response<Body>, Failure> {
        let mut parameters = request.uri().query().unwrap_or_default().split('&');
        let verb = if parameters.any(|parameter| parameter == "watch=true") {
            Verb::Watch
        } else {
            Verb::List
        };
        let pause = lock(&self.pace).pause_before(verb, Instant::now());
        sleep(pause).await;
        let this = &self;
        let exchange = |client: Client| async move {
            let response = client.send(request).await?;
            if response.status() == StatusCode::UNAUTHORIZED {
                this.server.discard_client();
            }
            if verb == Verb::List {
                let on_listed = |object| (this.on_change)(Change::Listed(object));
                return take_items(response, on_listed).await;
            }
            if response.status().is_success() {
                (this.on_change)(Change::Watching);
            }
            Ok(response)
        };
        self.server.call(ANSWER_TIMEOUT, exchange).await
    }
}

async fn take_items<K: DeserializeOwned>(
    response: Response<Body>,
    on_listed: impl Fn(K),
) -> Result<Response<Body>, Failure> {
    let (head, mut body) = response.into_parts();
    let mut reader = ListReader::default();
    while let Some(frame) = body.frame().await {
        if let Some(data) = frame?.data_ref() {
            reader.read(data, &on_listed)?;
        }
    }
    Ok(Response::from_parts(head, reader.into_envelope().into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_until_a_watch_lasts_and_none_follows_a_list() {
        let mut pace = Pace::default();
        let mut now = Instant::now();
        let mut pause = |verb, after_seconds| {
            now += Duration::from_secs(after_seconds);
            let pause = pace.pause_before(verb, now);
            now += pause;
            pause.as_millis()
        };
        let failing = [(); 10].map(|()| pause(Verb::List, 0));
        assert_eq!(failing[..4], [0, 250, 500, 1000]);
        assert_eq!(failing[8..], [30_000, 30_000]);
        assert_eq!(pause(Verb::Watch, 0), 0);
        assert_eq!(pause(Verb::Watch, 1), 30_000);
        assert_eq!(pause(Verb::Watch, 240), 250);
    }
}
