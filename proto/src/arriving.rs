//! Decodes a long message while it arrives, so that its encoded form is never held whole.

use prost::{DecodeError, Message};

use crate::editor::skip_field;

/// A message of type `M`, of which a part has arrived.
#[derive(Default)]
pub struct Arriving<M> {
    message: M,
    /// The start of a field whose end is still to come.
    pending: Vec<u8>,
}

impl<M: Message> Arriving<M> {
    /// Takes the next bytes, which may be cut anywhere.
    pub fn push(&mut self, bytes: &[u8]) -> Result<(), DecodeError> {
        self.pending.extend_from_slice(bytes);
        let mut rest = &self.pending[..];
        while let Ok((_, after)) = skip_field(rest) {
            rest = after;
        }
        let whole = self.pending.len() - rest.len();
        // Merging the fields of a message in turn equals decoding it.
        self.message.merge(&self.pending[..whole])?;
        self.pending.drain(..whole);
        Ok(())
    }

    /// Fails if the last field is cut short or malformed.
    pub fn finish(mut self) -> Result<M, DecodeError> {
        self.message.merge(&self.pending[..])?;
        Ok(self.message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cri::{Container, ListContainersResponse};

    #[test]
    fn any_pieces_of_any_prefix_decode_as_they_would_in_one() {
        let container = |length| Container {
            id: "c".repeat(length),
            labels: [("a".into(), "b".into())].into(),
            ..Container::default()
        };
        let containers = [1, 200, 0].map(container).into();
        let unknown_field = [0x78, 0x96, 0x01];
        let list = ListContainersResponse { containers }.encode_to_vec();
        let encoded = [&unknown_field, &list[..], &unknown_field].concat();
        for (end, size) in (0..=encoded.len()).flat_map(|end| [1, 7, 100].map(|size| (end, size))) {
            let mut arriving = Arriving::<ListContainersResponse>::default();
            for piece in encoded[..end].chunks(size) {
                arriving.push(piece).unwrap();
                assert!(arriving.pending.len() < 220);
            }
            let in_one = ListContainersResponse::decode(&encoded[..end]);
            assert_eq!(arriving.finish().ok(), in_one.ok(), "{end} by {size}");
        }
    }
}
