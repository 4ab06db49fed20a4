//! A call of one message each way, held in memory so that it can be read and edited.

use std::borrow::Cow;
use std::convert::Infallible;
use std::future::ready;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use bytes::{Buf, BufMut, Bytes, BytesMut};
use cri_shim_agent::Refusal;
use cri_shim_agent::gc::Outcome;
use cri_shim_proto::shape::One;
use cri_shim_proto::{DecodeError, Editor, Field, Message, check_request};
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue, request, response};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use percent_encoding::percent_decode;
use tokio::sync::watch;
use tonic::body::Body;
use tonic::{Code, Status};

use super::{PREFIX, Request, Response, TIMEOUT, Upstream};
use crate::activity;
use crate::error::CallError;

/// Twice what containerd accepts. Calls that the shim does not read have no limit.
const MESSAGE_LIMIT: usize = 32 << 20;

pub struct UnaryCall {
    head: request::Parts,
    message: Bytes,
    upstream: Upstream,
    arrived: Instant,
    outcome: Option<watch::Sender<Outcome>>,
}

/// The runtime's whole answer.
pub struct Reply {
    head: response::Parts,
    body: Bytes,
    trailers: Option<HeaderMap>,
}

impl UnaryCall {
    pub async fn read(request: Request, upstream: Upstream) -> Result<Self, CallError> {
        let arrived = Instant::now();
        let (head, body) = request.into_parts();
        let body = Limited::new(body, PREFIX + MESSAGE_LIMIT).collect().await;
        let body = body.map_err(|error| {
            if error.is::<LengthLimitError>() {
                let reason = format!("the request is larger than {MESSAGE_LIMIT} bytes");
                Refusal::resource_exhausted(reason).into()
            } else {
                CallError::from(Status::from_error(error))
            }
        })?;
        let message = unframe(body.to_bytes()).map_err(Refusal::invalid_argument)?;
        let method = head.uri.path().rsplit('/').next().unwrap_or_default();
        check_request(method, &message)
            .map_err(|excess| Refusal::resource_exhausted(format!("the request has {excess}")))?;
        Ok(Self {
            head,
            message,
            upstream,
            arrived,
            outcome: None,
        })
    }

    /// When the caller stops waiting. The runtime's timer starts later, so it never fires sooner.
    pub fn deadline(&self) -> Option<Instant> {
        let timeout = self.head.headers.get(TIMEOUT)?.to_str().ok()?;
        self.arrived.checked_add(parse_timeout(timeout)?)
    }

    /// The request's message, undecoded.
    pub fn message(&self) -> &[u8] {
        &self.message
    }

    /// Tells a layer what the call's end would mean at each moment. The outcome is unknown from
    /// when the call is forwarded until a reply settles it.
    pub(crate) fn watch_outcome(&mut self) -> watch::Receiver<Outcome> {
        let unsent = || watch::Sender::new(Outcome::Known);
        self.outcome.get_or_insert_with(unsent).subscribe()
    }

    pub fn decode<M: Message + Default>(&self) -> Result<M, DecodeError> {
        M::decode(self.message.clone())
    }

    /// Decodes what `trim` leaves of a copy.
    pub(crate) fn decode_part<M: Message + Default>(
        &self,
        trim: impl FnOnce(&mut Editor<M>) -> Result<(), DecodeError>,
    ) -> Result<M, DecodeError> {
        let mut editor = Editor::new(self.message.clone())?;
        trim(&mut editor)?;
        M::decode(editor.finish())
    }

    pub fn edit<M>(
        &mut self,
        edit: impl FnOnce(&mut Editor<M>) -> Result<(), DecodeError>,
    ) -> Result<(), DecodeError> {
        let mut editor = Editor::new(self.message.clone())?;
        edit(&mut editor)?;
        let edited = editor.finish();
        if edited.len() != self.message.len() {
            self.head.headers.remove(CONTENT_LENGTH);
        }
        self.message = edited;
        Ok(())
    }

    /// The same for one of the request's messages.
    pub fn edit_field<M, N>(
        &mut self,
        field: Field<M, One<N>>,
        edit: impl FnOnce(&mut Editor<N>) -> Result<(), DecodeError>,
    ) -> Result<(), DecodeError> {
        self.edit(|request| request.nested(field, edit))
    }

    pub(crate) async fn forward(self) -> Result<Reply, Status> {
        let request = Request::from_parts(self.head, body_of(frame(&self.message), None));
        let announce = |outcome| {
            if let Some(watched) = &self.outcome {
                watched.send_replace(outcome);
            }
        };
        announce(Outcome::Unknown);
        let answered = async { Reply::read(self.upstream.send(request).await?).await };
        let reply = activity::forwarded(answered).await?;
        announce(reply.outcome());
        Ok(reply)
    }
}

fn parse_timeout(text: &str) -> Option<Duration> {
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}

/// A metadata value as its sender meant it. One that is not the base64 that it claims stays as is.
fn metadata_bytes<'a>(name: &HeaderName, value: &'a HeaderValue) -> Cow<'a, [u8]> {
    let text = value
        .to_str()
        .ok()
        .filter(|_| name.as_str().ends_with("-bin"));
    let decoded = text.and_then(|text| STANDARD_NO_PAD.decode(text.trim_end_matches('=')).ok());
    decoded.map_or(value.as_bytes().into(), Cow::Owned)
}

fn frame(message: &[u8]) -> Bytes {
    let mut framed = BytesMut::with_capacity(PREFIX + message.len());
    framed.put_uint(message.len() as u64, PREFIX);
    framed.put(message);
    framed.freeze()
}

fn unframe(mut body: Bytes) -> Result<Bytes, String> {
    let (Ok(compressed), Ok(length)) = (body.try_get_u8(), body.try_get_u32()) else {
        return Err("the request holds no message".into());
    };
    if compressed != 0 {
        return Err("the request is compressed, and cri-shim must read it; send it plain".into());
    }
    if length as usize != body.len() {
        let sent = body.len();
        return Err(format!(
            "the request announces one message of {length} bytes and holds {sent}"
        ));
    }
    Ok(body)
}

fn body_of(data: Bytes, trailers: Option<HeaderMap>) -> Body {
    let data = Full::new(data);
    match trailers {
        Some(trailers) => Body::new(data.with_trailers(ready(Some(Ok::<_, Infallible>(trailers))))),
        None => Body::new(data),
    }
}

impl Reply {
    pub async fn read(response: Response) -> Result<Self, Status> {
        let (head, body) = response.into_parts();
        let body = body.collect().await?;
        let trailers = body.trailers().cloned();
        Ok(Self {
            head,
            body: body.to_bytes(),
            trailers,
        })
    }

    /// Adds the fields of `more` after the message's own bytes. A reply without one stays as it is.
    pub(crate) fn append(&mut self, more: &impl Message) {
        if let Ok(message) = unframe(self.body.clone()) {
            self.body = frame(&[&message[..], &more.encode_to_vec()].concat());
            self.head.headers.remove(CONTENT_LENGTH);
        }
    }

    /// A reply without a message carries its status in its headers.
    fn status_headers(&self) -> &HeaderMap {
        self.trailers.as_ref().unwrap_or(&self.head.headers)
    }

    pub fn code(&self) -> Code {
        let code = self.status_headers().get(Status::GRPC_STATUS);
        code.map_or(Code::Unknown, |code| Code::from_bytes(code.as_bytes()))
    }

    /// The text of a failure.
    pub(crate) fn error_text(&self) -> Option<Cow<'_, str>> {
        let text = self.status_headers().get(Status::GRPC_MESSAGE)?;
        (self.code() != Code::Ok).then(|| percent_decode(text.as_bytes()).decode_utf8_lossy())
    }

    /// The same as it was sent, which need not be UTF-8; empty if there is none.
    pub(crate) fn error_bytes(&self) -> Cow<'_, [u8]> {
        let text = self.status_headers().get(Status::GRPC_MESSAGE);
        percent_decode(text.map_or(&[], HeaderValue::as_bytes)).into()
    }

    /// Removes the status details, and any other metadata, whose value is `unwanted`.
    pub(crate) fn remove_metadata(&mut self, unwanted: impl Fn(&[u8]) -> bool) {
        let framing = [Status::GRPC_STATUS, Status::GRPC_MESSAGE, CONTENT_TYPE];
        for headers in self.trailers.iter_mut().chain([&mut self.head.headers]) {
            let names: Vec<_> = (headers.iter())
                .filter(|(name, _)| !framing.contains(name))
                .filter(|(name, value)| unwanted(&metadata_bytes(name, value)))
                .map(|(name, _)| name.clone())
                .collect();
            for name in names {
                headers.remove(name);
            }
        }
    }

    /// The message of a success.
    pub fn message<M: Message + Default>(&self) -> Option<M> {
        let message = unframe(self.body.clone())
            .ok()
            .filter(|_| self.code() == Code::Ok)?;
        M::decode(message).ok()
    }

    /// Whether this reply settles what the runtime did.
    pub fn outcome(&self) -> Outcome {
        match self.code() {
            Code::Cancelled | Code::DeadlineExceeded | Code::Unavailable => Outcome::Unknown,
            _ => Outcome::Known,
        }
    }

    /// Replaces the status and keeps all other metadata. Details go, since they repeat the old text.
    pub(crate) fn set_error(&mut self, code: Code, text: String) -> Result<(), Status> {
        let headers = self.trailers.as_mut().unwrap_or(&mut self.head.headers);
        headers.remove(Status::GRPC_STATUS_DETAILS);
        Status::new(code, text).add_header(headers)
    }

    pub(crate) fn into_response(self) -> Response {
        Response::from_parts(self.head, body_of(self.body, self.trailers))
    }
}
