//! Asks the runtime for one of its lists, and decodes the answer while it arrives.
//!
//! tonic would first gather all of it. On a full node that is half a megabyte of annotations that
//! the shim has no use for, and after one such block the allocator stops giving memory back.

use bytes::Bytes;
use cri_shim_proto::{Arriving, DecodeError, Message};
use http::header::{CONTENT_TYPE, TE};
use http_body_util::{BodyExt, Full};
use tonic::body::Body;
use tonic::{Code, Status};

use crate::proxy::{PREFIX, Response, Upstream};

/// Calls `method` without a filter.
pub(super) async fn ask<M: Message + Default>(
    upstream: &Upstream,
    method: &str,
) -> Result<M, Status> {
    let request = http::Request::post(format!(
        "http://localhost/runtime.v1.RuntimeService/{method}"
    ))
    .header(CONTENT_TYPE, "application/grpc")
    .header(TE, "trailers")
    .body(Body::new(Full::new(Bytes::from_static(&[0; PREFIX]))))
    .map_err(|error| Status::from_error(error.into()))?;
    read(upstream.send(request).await?).await
}

/// What a list lacks gets freed, so nothing short of a whole message and a success will do.
async fn read<M: Message + Default>(response: Response) -> Result<M, Status> {
    let (head, mut body) = response.into_parts();
    let mut status = Status::from_header_map(&head.headers);
    let mut prefix = Vec::new();
    let mut length = 0;
    let mut list = Arriving::<M>::default();
    while let Some(frame) = body.frame().await.transpose()? {
        if let Some(trailers) = frame.trailers_ref() {
            status = Status::from_header_map(trailers);
        } else if let Some(data) = frame.data_ref() {
            let (start, rest) = data.split_at(data.len().min(PREFIX - prefix.len()));
            prefix.extend_from_slice(start);
            length += rest.len() as u64;
            list.push(rest).map_err(malformed)?;
        }
    }
    match status {
        Some(status) if status.code() != Code::Ok => Err(status),
        Some(_) if prefix == length.to_be_bytes()[8 - PREFIX..] => list.finish().map_err(malformed),
        _ => Err(Status::internal(format!(
            "cri-shim: the runtime's list is not one whole, plain message; {length} bytes came"
        ))),
    }
}

fn malformed(error: DecodeError) -> Status {
    Status::internal(format!(
        "cri-shim: the runtime's list is malformed: {error}"
    ))
}

#[cfg(test)]
mod tests {
    use cri_shim_proto::cri::ListContainersResponse;
    use http::HeaderMap;
    use http_body::Frame;
    use http_body_util::StreamBody;

    use super::*;

    async fn listed(bytes: &[u8], code: Option<Code>) -> Result<usize, Code> {
        let data = bytes
            .chunks(3)
            .map(|piece| Frame::data(Bytes::copy_from_slice(piece)));
        let trailers = code.map(|code| (Status::GRPC_STATUS, i32::from(code).into()));
        let frames = data.chain([Frame::trailers(HeaderMap::from_iter(trailers))]);
        let frames = futures_util::stream::iter(Vec::from_iter(frames.map(Ok::<_, Status>)));
        let list =
            read::<ListContainersResponse>(Response::new(Body::new(StreamBody::new(frames))));
        (list.await.map(|list| list.containers.len())).map_err(|status| status.code())
    }

    #[tokio::test]
    async fn only_a_whole_success_is_a_list() {
        let two = [0, 0, 0, 0, 4, 10, 0, 10, 0];
        let ok = Some(Code::Ok);
        assert_eq!(listed(&two, ok).await, Ok(2));
        assert_eq!(listed(&[0; PREFIX], ok).await, Ok(0));
        assert_eq!(
            listed(&two, Some(Code::Unavailable)).await,
            Err(Code::Unavailable)
        );
        assert_eq!(listed(&two, None).await, Err(Code::Internal));
        for end in 0..two.len() {
            assert_eq!(listed(&two[..end], ok).await, Err(Code::Internal), "{end}");
        }
        let compressed = [&[1], &two[1..]].concat();
        assert_eq!(listed(&compressed, ok).await, Err(Code::Internal));
    }
}
