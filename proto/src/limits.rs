//! Counts what a message holds before it is decoded or split into fields.
//!
//! An empty mount takes two bytes on the wire and over a hundred in memory, so the size of a message
//! does not bound what reading it costs.

use std::collections::BTreeMap;

use prost::encoding::{self, WireType};

use crate::editor::skip_field;

/// The items of one kind of list in a request, such as its mounts.
const MOST_ITEMS: usize = 4096;
/// A kubelet adds seven or more for each service in the pod's namespace.
const MOST_VARIABLES: usize = 500_000;
/// Above the 87,000 annotations that fit into what the API server accepts.
const MOST_VALUES: usize = 200_000;
/// Of the texts that the shim reads. An annotation may itself be a long list.
const MOST_TEXT: usize = 4 << 20;
/// Enough for 65,535 devices, each with its topology.
const MOST_PLUGIN_VALUES: usize = 500_000;
/// No message of a plugin's has lists below this level.
const PLUGIN_DEPTH: usize = 4;

/// A declared field, as far as it bears on memory.
struct Declared {
    message: &'static str,
    number: u32,
    name: &'static str,
    kind: Kind,
}

enum Kind {
    One(&'static str),
    Many(&'static str),
    /// A text, or an entry of a map.
    Text,
    /// They may be packed, at one byte each.
    Numbers,
}

const DECLARED: &[Declared] = include!(concat!(env!("OUT_DIR"), "/declared.rs"));

/// What a message has too much of.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("more than {limit} {what}, which is the most that cri-shim reads")]
pub struct TooMuch {
    what: &'static str,
    limit: usize,
}

/// Each field's number, and its payload if it has a length. A malformed field ends the list, and
/// is the decoder's to report.
fn fields(mut rest: &[u8]) -> impl Iterator<Item = (u32, Option<&[u8]>)> {
    std::iter::from_fn(move || {
        let (number, after) = skip_field(rest).ok()?;
        let mut field = &rest[..rest.len() - after.len()];
        rest = after;
        let (_, wire_type) = encoding::decode_key(&mut field).ok()?;
        let has_length =
            wire_type == WireType::LengthDelimited && encoding::decode_varint(&mut field).is_ok();
        Some((number, has_length.then_some(field)))
    })
}

#[derive(Default)]
struct Tally(BTreeMap<&'static str, usize>);

impl Tally {
    fn add(&mut self, what: &'static str, amount: usize, limit: usize) -> Result<(), TooMuch> {
        let count = self.0.entry(what).or_default();
        *count += amount;
        if *count > limit {
            return Err(TooMuch { what, limit });
        }
        Ok(())
    }

    fn declared(&mut self, message: &str, bytes: &[u8]) -> Result<(), TooMuch> {
        let declared = Vec::from_iter(DECLARED.iter().filter(|field| field.message == message));
        for (number, payload) in fields(bytes) {
            let field = declared.iter().find(|field| field.number == number);
            if field.is_some_and(|field| field.name == "envs") {
                self.add("environment variables", 1, MOST_VARIABLES)?;
                continue;
            }
            self.add("values", 1, MOST_VALUES)?;
            let Some((field, payload)) = field.zip(payload) else {
                continue;
            };
            match field.kind {
                Kind::One(inner) => self.declared(inner, payload)?,
                Kind::Many(inner) => {
                    self.add(field.name, 1, MOST_ITEMS)?;
                    self.declared(inner, payload)?;
                }
                Kind::Text => {
                    let what = "bytes of names, paths, labels and annotations";
                    self.add(what, payload.len(), MOST_TEXT)?;
                }
                Kind::Numbers => {
                    let last_bytes = payload.iter().filter(|byte| **byte < 0x80);
                    self.add("values", last_bytes.count(), MOST_VALUES)?;
                }
            }
        }
        Ok(())
    }

    /// Takes every payload for a message. Text seldom passes for more than a field or two.
    fn undeclared(&mut self, bytes: &[u8], depth: usize) -> Result<(), TooMuch> {
        for (_, payload) in fields(bytes) {
            self.add("values", 1, MOST_PLUGIN_VALUES)?;
            if let Some(payload) = payload.filter(|_| depth > 1) {
                self.undeclared(payload, depth - 1)?;
            }
        }
        Ok(())
    }
}

/// For the request of a CRI method, such as `CreateContainer`.
pub fn check_request(method: &str, request: &[u8]) -> Result<(), TooMuch> {
    Tally::default().declared(&format!("{method}Request"), request)
}

pub(crate) fn check_plugin_message(message: &[u8]) -> Result<(), TooMuch> {
    Tally::default().undeclared(message, PLUGIN_DEPTH)
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::cri::{ContainerConfig, CreateContainerRequest, KeyValue, Mount};
    use crate::device_plugin::{Device, ListAndWatchResponse};

    fn create(mounts: usize, variables: usize) -> Vec<u8> {
        let config = ContainerConfig {
            mounts: vec![Mount::default(); mounts],
            envs: vec![KeyValue::default(); variables],
            ..ContainerConfig::default()
        };
        let request = CreateContainerRequest {
            config: Some(config),
            ..CreateContainerRequest::default()
        };
        request.encode_to_vec()
    }

    #[test]
    fn a_list_counts_across_the_occurrences_of_its_message() {
        let full = create(MOST_ITEMS, MOST_VALUES + 1);
        assert_eq!(check_request("CreateContainer", &full), Ok(()));
        let more = [full, create(1, 0)].concat();
        let refusal = check_request("CreateContainer", &more).unwrap_err();
        assert_eq!(refusal.what, "mounts");
    }

    #[test]
    fn a_plugin_may_list_as_many_devices_as_can_be_asked_for() {
        let device = |index| Device {
            id: format!("GPU-8f6e1c2a-52c4-4f0e-9d2b-{index:012x}"),
            health: "Healthy".into(),
        };
        let devices = (0..u16::MAX).map(device).collect();
        let list = ListAndWatchResponse { devices }.encode_to_vec();
        assert_eq!(check_plugin_message(&list), Ok(()));
    }
}
