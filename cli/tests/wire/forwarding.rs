//! Everything that HTTP/2 and gRPC can say passes, on methods that the shim reads and on others.

use std::future::poll_fn;

use bytes::Bytes;
use h2::Reason;
use http::{HeaderMap, HeaderValue, Response};
use tonic::{Code, Status};

use crate::rig::{MARK, Rig, framed, outcome, read_all, soon, status_headers};

pub(crate) const UNKNOWN: &str = "/example.v9.Future/Call";
pub(crate) const PULL: &str = "/runtime.v1.ImageService/PullImage";
const CREATE: &str = "/runtime.v1.RuntimeService/CreateContainer";
const EVENTS: &str = "/runtime.v1.RuntimeService/GetContainerEvents";
pub(crate) const PATHS: [&str; 3] = [UNKNOWN, PULL, CREATE];

fn headers(pairs: &[(&'static str, &'static str)]) -> HeaderMap {
    let pair = |(name, value): &(&'static str, &'static str)| {
        (name.parse().unwrap(), HeaderValue::from_static(value))
    };
    pairs.iter().map(pair).collect()
}

/// A valid message of any type: one field that none declares.
pub(crate) fn message_of(size: usize) -> Vec<u8> {
    let mut message = vec![0xfa, 0x7f];
    let length = size - 6;
    message.extend([0, 7, 14].map(|shift| (length >> shift).to_le_bytes()[0] | 0x80));
    message.push((length >> 21).to_le_bytes()[0]);
    message.extend((0..=250).cycle().take(length));
    message
}

#[tokio::test]
async fn metadata_deadlines_and_trailers_pass_with_nothing_added() {
    let mut rig = Rig::start("").await;
    let caller = rig.caller().await;
    for path in PATHS {
        let sent = headers(&[
            ("te", "trailers"),
            ("grpc-timeout", "120S"),
            ("twice", "1"),
            ("twice", "2"),
            ("trace-bin", "AAEC"),
            (MARK, "1"),
        ]);
        let (response, mut request) = caller.open(path, sent.clone()).await;
        request.send_data(framed(b""), true).unwrap();
        let mut arrival = rig.arrival().await;
        assert_eq!(*arrival.request.headers(), sent, "{path}");

        let mut head = Response::new(());
        *head.headers_mut() = headers(&[("content-type", "application/grpc+proto"), ("a", "b")]);
        let trailers = headers(&[("grpc-status", "0"), ("cost", "1"), ("cost", "2")]);
        let mut reply = arrival.respond.send_response(head.clone(), false).unwrap();
        reply.send_data(framed(b"ok"), false).unwrap();
        reply.send_trailers(trailers.clone()).unwrap();

        let mut response = soon(response).await.unwrap();
        assert_eq!(response.headers(), head.headers(), "{path}");
        assert_eq!(read_all(response.body_mut()).await.unwrap(), framed(b"ok"));
        assert_eq!(
            response.body_mut().trailers().await.unwrap(),
            Some(trailers)
        );
    }
}

#[tokio::test]
async fn a_long_error_keeps_its_code_text_details_and_form() {
    let mut rig = Rig::start("").await;
    let caller = rig.caller().await;
    let status = Status::with_details(Code::NotFound, "é\n%".repeat(16 << 10), Bytes::from("\0x"));
    for path in PATHS {
        let response = caller.send(path, b"").await;
        rig.arrival().await.fail(status.clone());
        let response = soon(response).await.unwrap();
        assert!(
            response.headers() == status.clone().into_http::<()>().headers(),
            "{path}"
        );
        assert!(
            response.body().is_end_stream(),
            "{path}: gRPC wants this in one frame"
        );

        let response = caller.send(path, b"").await;
        let mut arrival = rig.arrival().await;
        arrival
            .open_reply()
            .send_trailers(status_headers(&status))
            .unwrap();
        let trailing = outcome(response).await.unwrap_err();
        assert!(
            status_headers(&trailing) == status_headers(&status),
            "{path}"
        );
    }
}

#[tokio::test]
async fn sixteen_mebibytes_pass_each_way() {
    let mut rig = Rig::start("").await;
    let message = message_of(16 << 20);
    for path in PATHS {
        assert!(
            rig.relay(path, &message, &message).await == message,
            "{path}"
        );
    }
}

#[tokio::test]
async fn streams_flow_both_ways_before_they_end() {
    let mut rig = Rig::start("").await;
    let (response, mut request) = rig.caller().await.open(UNKNOWN, HeaderMap::new()).await;
    let mut arrival = rig.arrival().await;
    let mut reply = arrival.open_reply();
    let mut response = soon(response).await.unwrap().into_body();
    for round in 0..3 {
        request.send_data(framed(&[round]), false).unwrap();
        let data = soon(arrival.request.body_mut().data())
            .await
            .unwrap()
            .unwrap();
        reply.send_data(data, false).unwrap();
        assert_eq!(
            soon(response.data()).await.unwrap().unwrap(),
            framed(&[round])
        );
    }
}

#[tokio::test]
async fn stalled_streams_and_a_hung_pull_delay_nothing() {
    let mut rig = Rig::start("").await;
    let caller = rig.caller().await;
    let mut stalled = vec![(caller.send(PULL, b"").await, rig.arrival().await, None)];
    for _ in 0..8 {
        let response = caller.send(EVENTS, b"").await;
        let mut arrival = rig.arrival().await;
        let mut events = arrival.open_reply();
        // More than every buffer on the way holds, in messages small enough to look like a flood.
        for _ in 0..20_000 {
            events.send_data(framed(&[0; 100]), false).unwrap();
        }
        stalled.push((response, arrival, Some(events)));
    }
    let large = message_of(4 << 20);
    for path in PATHS {
        let response = caller.send(path, b"").await;
        rig.arrival().await.succeed(&large);
        assert!(outcome(response).await.unwrap() == large);
    }
}

#[tokio::test]
async fn a_cancellation_reaches_the_runtime() {
    let mut rig = Rig::start("").await;
    let caller = rig.caller().await;
    for path in PATHS {
        for answering in [false, true] {
            let (response, mut request) = caller.open(path, HeaderMap::new()).await;
            request.send_data(framed(b""), true).unwrap();
            let mut arrival = rig.arrival().await;
            let mut reply = answering.then(|| arrival.open_reply());
            if answering && path == UNKNOWN {
                soon(response).await.unwrap();
            }
            request.send_reset(Reason::CANCEL);
            let reset = poll_fn(|context| match &mut reply {
                Some(reply) => reply.poll_reset(context),
                None => arrival.respond.poll_reset(context),
            });
            assert_eq!(soon(reset).await.unwrap(), Reason::CANCEL, "{path}");
        }
    }
}

#[tokio::test]
async fn a_storm_of_cancellations_leaves_the_connection_open() {
    let mut rig = Rig::start("").await;
    let caller = rig.caller().await;
    let survivor = caller.send(UNKNOWN, b"").await;
    let arrival = rig.arrival().await;
    for _ in 0..3000 {
        caller
            .open(EVENTS, HeaderMap::new())
            .await
            .1
            .send_reset(Reason::CANCEL);
    }
    let _last = caller.send(PULL, b"").await;
    while rig.arrival().await.request.uri().path() != PULL {}
    arrival.succeed(b"alive");
    assert_eq!(outcome(survivor).await.unwrap(), b"alive");
}

#[tokio::test]
async fn the_runtimes_reset_reaches_the_caller() {
    let mut rig = Rig::start("").await;
    let caller = rig.caller().await;
    for path in PATHS {
        let response = caller.send(path, b"").await;
        rig.arrival()
            .await
            .respond
            .send_reset(Reason::REFUSED_STREAM);
        assert_eq!(
            soon(response).await.unwrap_err().reason(),
            Some(Reason::REFUSED_STREAM)
        );
    }
    let response = caller.send(EVENTS, b"").await;
    let mut events = rig.arrival().await.open_reply();
    let mut body = soon(response).await.unwrap().into_body();
    events.send_reset(Reason::ENHANCE_YOUR_CALM);
    assert_eq!(
        read_all(&mut body).await.unwrap_err().reason(),
        Some(Reason::ENHANCE_YOUR_CALM)
    );
}
