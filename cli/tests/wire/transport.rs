//! What the shim's own handling of sockets and flow control must get right.

use std::future::poll_fn;
use std::time::Duration;

use bytes::Bytes;
use h2::{Ping, Reason, SendStream};
use http::HeaderMap;
use tokio::net::UnixStream;
use tokio::time::timeout;
use tonic::{Code, Status};

use crate::forwarding::UNKNOWN;
use crate::rig::{Rig, outcome, soon};

/// Far more than the windows and buffers on the way hold.
const ENDLESS: usize = 16 << 20;

/// Sends until the other end has taken nothing for a while, and returns how much it took.
pub(crate) async fn fill(stream: &mut SendStream<Bytes>) -> usize {
    let mut sent = 0;
    while sent < ENDLESS {
        stream.reserve_capacity(64 << 10);
        let room = poll_fn(|context| stream.poll_capacity(context));
        let Ok(room) = timeout(Duration::from_millis(300), room).await else {
            break;
        };
        let room = room.unwrap().unwrap();
        stream.send_data(vec![0; room].into(), false).unwrap();
        sent += room;
    }
    sent
}

#[tokio::test]
async fn pings_are_answered_on_an_idle_connection() {
    let rig = Rig::start("").await;
    let stream = UnixStream::connect(rig.path("shim.sock")).await.unwrap();
    let (_sender, mut connection) = h2::client::handshake(stream).await.unwrap();
    let mut pings = connection.ping_pong().unwrap();
    tokio::spawn(connection);
    for _ in 0..5 {
        soon(pings.ping(Ping::opaque())).await.unwrap();
    }
}

#[tokio::test]
async fn a_stalled_request_can_be_cancelled() {
    let mut rig = Rig::start("").await;
    let (_response, mut request) = rig.caller().await.open(UNKNOWN, HeaderMap::new()).await;
    let mut arrival = rig.arrival().await;
    fill(&mut request).await;
    request.send_reset(Reason::CANCEL);
    let reset = poll_fn(|context| arrival.respond.poll_reset(context));
    assert_eq!(soon(reset).await.unwrap(), Reason::CANCEL);
}

/// The runtime follows such an answer with a reset that means no harm.
#[tokio::test]
async fn an_answer_before_the_end_of_the_request_arrives() {
    let mut rig = Rig::start("").await;
    let caller = rig.caller().await;
    let (response, _unfinished) = caller.open(UNKNOWN, HeaderMap::new()).await;
    rig.arrival().await.fail(Status::not_found(""));
    assert_eq!(outcome(response).await.unwrap_err().code(), Code::NotFound);

    let (response, _unfinished) = caller.open(UNKNOWN, HeaderMap::new()).await;
    rig.arrival().await.succeed(b"early");
    assert_eq!(outcome(response).await.unwrap(), b"early");
}
