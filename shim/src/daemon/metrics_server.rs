//! Answers scrapes. Anyone who reaches the address may ask, so all that they can cost is bounded.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use http_body_util::Full;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

const MOST_CONNECTIONS: usize = 8;
const CONNECTION_LIMIT: Duration = Duration::from_secs(10);
const REQUEST_LIMIT: usize = 16 << 10;
const RETRY: Duration = Duration::from_secs(1);
const FORMAT: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// An address that is taken is tried again: no call must fail for the sake of metrics.
pub async fn serve<F>(address: SocketAddr, render: impl Fn() -> F + Clone + Send + 'static)
where
    F: Future<Output = Result<String, std::fmt::Error>> + Send,
{
    let mut has_warned = false;
    let listener = loop {
        match TcpListener::bind(address).await {
            Ok(listener) => break listener,
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                warn!(%address, %error, "cannot serve metrics yet");
            }
            Err(_) => sleep(RETRY).await,
        }
    };
    info!(address = %listener.local_addr().unwrap_or(address), "serving metrics");

    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= MOST_CONNECTIONS {
            connections.join_next().await;
        }
        let Ok((stream, _)) = listener.accept().await else {
            sleep(RETRY).await;
            continue;
        };
        let render = render.clone();
        let service = service_fn(move |request| {
            let scrape = (request.uri().path() == "/metrics").then(&render);
            async move { Ok::<_, Infallible>(answer(scrape).await) }
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(REQUEST_LIMIT)
            .serve_connection(TokioIo::new(stream), service);
        connections.spawn(timeout(CONNECTION_LIMIT, connection));
    }
}

async fn answer(
    scrape: Option<impl Future<Output = Result<String, std::fmt::Error>>>,
) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::default());
    let Some(scrape) = scrape else {
        *response.status_mut() = StatusCode::NOT_FOUND;
        return response;
    };
    if let Ok(text) = scrape.await {
        *response.body_mut() = text.into();
        (response.headers_mut()).insert(CONTENT_TYPE, HeaderValue::from_static(FORMAT));
    } else {
        *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
    }
    response
}
