//! Takes the objects out of a list while it arrives.
//!
//! kube reads a list whole and then copies it. On a full node that is megabytes, which malloc does
//! not give back. serde_json cannot go on with a document that has arrived in part, so the objects are
//! found by their brackets.

use serde::de::DeserializeOwned;

/// The list's own object and its `items` are open at this depth.
const IN_ITEMS: usize = 2;

#[derive(Default)]
pub(super) struct ListReader {
    /// It is the list so far, without its items.
    envelope: Vec<u8>,
    item: Vec<u8>,
    is_in_items: bool,
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl ListReader {
    /// Calls `found` for each object that ends in `data`.
    pub(super) fn read<K: DeserializeOwned>(
        &mut self,
        data: &[u8],
        mut found: impl FnMut(K),
    ) -> serde_json::Result<()> {
        for &byte in data {
            let depth_before = self.depth;
            self.track(byte);
            if !self.is_in_items || self.depth < IN_ITEMS {
                self.envelope.push(byte);
                self.is_in_items =
                    byte == b'[' && depth_before < IN_ITEMS && self.depth == IN_ITEMS;
            } else if self.depth > IN_ITEMS {
                self.item.push(byte);
            } else if depth_before > IN_ITEMS {
                self.item.push(byte);
                found(serde_json::from_slice(&self.item)?);
                self.item.clear();
            }
        }
        Ok(())
    }

    /// Returns the list with no items. It is malformed if the list was cut short.
    pub(super) fn into_envelope(self) -> Vec<u8> {
        self.envelope
    }

    fn track(&mut self, byte: u8) {
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'"' => self.is_in_string = !self.is_in_string,
            _ if self.is_in_string => self.is_escaped = byte == b'\\',
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn pods_are_found_however_the_list_is_cut_and_whatever_its_strings_hold() {
        let uids = ["a", "}]\"{", "\\"];
        let pods = uids.map(|uid| json!({"metadata": {"uid": uid}, "spec": {"containers": [{}]}}));
        let list = |pods| json!({"items": pods, "metadata": {"resourceVersion": "[5"}});
        let text = format!("{:#}", list(&pods[..]));
        for size in 1..=text.len() {
            let mut reader = ListReader::default();
            let mut found = Vec::new();
            for data in text.as_bytes().chunks(size) {
                let read = reader.read(data, |pod: Value| {
                    found.push(pod["metadata"]["uid"].clone())
                });
                read.unwrap();
            }
            assert_eq!(found, uids);
            let envelope: Value = serde_json::from_slice(&reader.into_envelope()).unwrap();
            assert_eq!(envelope, list(&[]));
        }
    }
}
