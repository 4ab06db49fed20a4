//! Rewrites the header blocks of a client's HTTP/2 byte stream.
//!
//! gRPC clients fix the authority per connection, so the first request decides. If h2 accepts its
//! authority, the stream is left alone for good. Otherwise every block is decoded and written again
//! as plain literals: one changed value would put the two ends' HPACK tables out of step.

use std::io;
use std::ops::ControlFlow;

use bytes::{BufMut, BytesMut};
use http::uri::Authority;
use loona_hpack::Decoder;
use loona_hpack::encoder::encode_integer;

use crate::proxy::HEADER_LIMIT;

const PREFACE_LENGTH: usize = 24;
const FRAME_HEAD: usize = 9;
/// HTTP/2's defaults, which the server does not raise.
const FRAME_LIMIT: usize = 16_384;
const TABLE_LIMIT: usize = 4096;

const HEADERS: u8 = 0x1;
const CONTINUATION: u8 = 0x9;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;

pub(super) struct Transcoder {
    input: BytesMut,
    preface_left: usize,
    decoder: Decoder<'static>,
    block: Option<Block>,
    rewriting: bool,
}

/// A header block that is being collected from its frames.
struct Block {
    stream: [u8; 4],
    end_stream: u8,
    frames: Vec<u8>,
    hpack: Vec<u8>,
}

impl Default for Transcoder {
    fn default() -> Self {
        let mut decoder = Decoder::new();
        decoder.set_max_allowed_table_size(TABLE_LIMIT);
        Self {
            input: BytesMut::new(),
            preface_left: PREFACE_LENGTH,
            decoder,
            block: None,
            rewriting: false,
        }
    }
}

fn invalid(what: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

impl Transcoder {
    /// Moves `bytes` to `output`. It breaks, holding nothing back, once it is no longer needed.
    pub(super) fn feed(
        &mut self,
        bytes: &[u8],
        output: &mut BytesMut,
    ) -> io::Result<ControlFlow<()>> {
        let (preface, frames) = bytes.split_at(self.preface_left.min(bytes.len()));
        self.preface_left -= preface.len();
        output.extend_from_slice(preface);
        self.input.extend_from_slice(frames);

        while let Some(frame) = self.next_frame()? {
            let Some(block) = self.collect(&frame, output)? else {
                continue;
            };
            let (literals, replaced) = self.rewrite(&block.hpack)?;
            self.rewriting |= replaced;
            if !self.rewriting {
                output.extend_from_slice(&block.frames);
                output.extend_from_slice(&self.input);
                return Ok(ControlFlow::Break(()));
            }
            block.write_with(&literals, output);
        }
        Ok(ControlFlow::Continue(()))
    }

    fn next_frame(&mut self) -> io::Result<Option<BytesMut>> {
        let [a, b, c, ..] = self.input[..] else {
            return Ok(None);
        };
        let length = u32::from_be_bytes([0, a, b, c]) as usize;
        if length > FRAME_LIMIT {
            return Err(invalid(
                "the caller sent an oversized frame, or does not speak HTTP/2",
            ));
        }
        let whole = FRAME_HEAD + length;
        Ok((self.input.len() >= whole).then(|| self.input.split_to(whole)))
    }

    /// Passes on a frame that holds no headers; returns a block when its last frame has come.
    fn collect(&mut self, frame: &[u8], output: &mut BytesMut) -> io::Result<Option<Block>> {
        let kind = frame[3];
        let flags = frame[4];
        let payload = &frame[FRAME_HEAD..];
        let stream = [frame[5], frame[6], frame[7], frame[8]];
        let (mut block, hpack) = match (self.block.take(), kind) {
            (None, HEADERS) => {
                let end_stream = flags & END_STREAM;
                let block = Block {
                    stream,
                    end_stream,
                    frames: Vec::new(),
                    hpack: Vec::new(),
                };
                (
                    block,
                    bare_fragment(flags, payload).ok_or_else(|| invalid("bad padding"))?,
                )
            }
            (Some(block), CONTINUATION) if block.stream == stream => (block, payload),
            (Some(_), _) => return Err(invalid("a header block was interrupted")),
            (None, _) => {
                output.extend_from_slice(frame);
                return Ok(None);
            }
        };
        block.frames.extend_from_slice(frame);
        block.hpack.extend_from_slice(hpack);
        if block.frames.len() > HEADER_LIMIT as usize {
            return Err(invalid("a header block is too large"));
        }
        if flags & END_HEADERS != 0 {
            return Ok(Some(block));
        }
        self.block = Some(block);
        Ok(None)
    }

    /// The block as literals, and whether its authority had to be replaced.
    fn rewrite(&mut self, hpack: &[u8]) -> io::Result<(Vec<u8>, bool)> {
        let mut literals = Vec::new();
        let mut replaced = false;
        let decoded = self.decoder.decode_with_cb(hpack, |name, value| {
            let unusable = &*name == b":authority" && Authority::try_from(&*value).is_err();
            replaced |= unusable;
            // One byte of input can stand for a whole table entry.
            if literals.len() <= HEADER_LIMIT as usize {
                literals.push(0);
                for text in [&*name, if unusable { b"localhost" } else { &*value }] {
                    literals.extend(encode_integer(text.len(), 7));
                    literals.extend_from_slice(text);
                }
            }
        });
        decoded.map_err(invalid)?;
        if literals.len() > HEADER_LIMIT as usize {
            return Err(invalid("a header block is too large"));
        }
        Ok((literals, replaced))
    }
}

/// A HEADERS payload without its padding and priority.
fn bare_fragment(flags: u8, mut payload: &[u8]) -> Option<&[u8]> {
    if flags & PADDED != 0 {
        let (&padding, rest) = payload.split_first()?;
        payload = &rest[..rest.len().checked_sub(padding.into())?];
    }
    payload.get(if flags & PRIORITY != 0 { 5 } else { 0 }..)
}

impl Block {
    fn write_with(&self, mut hpack: &[u8], output: &mut BytesMut) {
        let mut kind = HEADERS;
        let mut flags = self.end_stream;
        loop {
            let (fragment, rest) = hpack.split_at(hpack.len().min(FRAME_LIMIT));
            output.put_uint(fragment.len() as u64, 3);
            output.put_slice(&[
                kind,
                if rest.is_empty() {
                    flags | END_HEADERS
                } else {
                    flags
                },
            ]);
            output.put_slice(&self.stream);
            output.put_slice(fragment);
            if rest.is_empty() {
                return;
            }
            (hpack, kind, flags) = (rest, CONTINUATION, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use loona_hpack::Encoder;

    use super::*;

    fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
        let mut frame = Vec::new();
        frame.put_uint(payload.len() as u64, 3);
        [&frame, &[kind, flags, 0, 0, 0, 1][..], payload].concat()
    }

    /// Two requests, the second by table references; each is padded, prioritised and continued.
    fn client_bytes(authority: &str) -> Vec<u8> {
        let mut encoder = Encoder::new();
        let mut bytes = [&[b'p'; PREFACE_LENGTH][..], &frame(0x4, 0, &[])].concat();
        for _ in 0..2 {
            let hpack = encoder.encode([(&b":authority"[..], authority.as_bytes()), (b"k", b"v")]);
            let (first, rest) = hpack.split_at(1);
            let payload = [&[2, 0, 0, 0, 0, 16], first, &[0, 0]].concat();
            bytes.extend(frame(HEADERS, PADDED | PRIORITY | END_STREAM, &payload));
            bytes.extend(frame(CONTINUATION, END_HEADERS, rest));
            bytes.extend(frame(0x0, 0, b"data"));
        }
        bytes
    }

    fn transcode(mut bytes: &[u8], rng: &mut Rng) -> io::Result<Vec<u8>> {
        let mut transcoder = Transcoder::default();
        let mut output = BytesMut::new();
        while !bytes.is_empty() {
            let (piece, rest) = bytes.split_at(rng.usize(1..=bytes.len()));
            bytes = rest;
            if transcoder.feed(piece, &mut output)?.is_break() {
                break;
            }
        }
        Ok([&output, bytes].concat())
    }

    #[test]
    fn a_sound_client_is_left_alone_however_its_bytes_arrive() {
        let bytes = client_bytes("localhost");
        for seed in 0..300 {
            assert_eq!(transcode(&bytes, &mut Rng::with_seed(seed)).unwrap(), bytes);
        }
    }

    #[test]
    fn a_path_is_replaced_in_every_request() {
        let literals = b"\0\x0a:authority\x09localhost\0\x01k\x01v";
        let request = [
            frame(HEADERS, END_STREAM | END_HEADERS, literals),
            frame(0x0, 0, b"data"),
        ];
        let start = [&[b'p'; PREFACE_LENGTH][..], &frame(0x4, 0, &[])].concat();
        let expected = [start, request.concat(), request.concat()].concat();
        for authority in ["/run/a.sock", "run%2Fa.sock", ""] {
            for seed in 0..100 {
                let output = transcode(&client_bytes(authority), &mut Rng::with_seed(seed));
                assert_eq!(output.unwrap(), expected);
            }
        }
    }

    #[test]
    fn damage_ends_the_connection_at_worst() {
        let mut rng = Rng::with_seed(5);
        let refused = (0..3000).filter(|_| {
            let mut bytes = client_bytes("/run/a.sock");
            let position = rng.usize(PREFACE_LENGTH..bytes.len());
            bytes[position] = rng.u8(..);
            transcode(&bytes, &mut rng).is_err()
        });
        assert!(refused.count() > 100);
    }

    #[test]
    fn references_cannot_inflate_a_block_without_bound() {
        let value = [b'v'; 4000];
        let hpack = Encoder::new().encode(std::iter::repeat_n((&b"k"[..], &value[..]), 5000));
        let bytes = [
            &[0; PREFACE_LENGTH][..],
            &frame(HEADERS, END_HEADERS, &hpack),
        ]
        .concat();
        let error = transcode(&bytes, &mut Rng::with_seed(0)).unwrap_err();
        assert_eq!(error.to_string(), "a header block is too large");
    }
}
