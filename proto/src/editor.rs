//! Edits an encoded message in place of decoding it.
//!
//! A field that is not edited keeps its bytes and its position, at every depth.

use std::marker::PhantomData;
use std::mem;

use bytes::{Buf, Bytes, BytesMut};
use prost::encoding::{self, DecodeContext, WireType};
use prost::{DecodeError, Message};

use crate::Field;
use crate::shape::{Flag, Int, Many, Map, One, Text};

/// An encoded message of type `M`, split into its fields.
pub struct Editor<M> {
    original: Bytes,
    records: Vec<Record>,
    changed: bool,
    message: PhantomData<fn() -> M>,
}

/// Adjacent occurrences of a field on the wire, keys included. A list stays one record until an
/// edit looks at its items, since it may have tens of thousands.
struct Record {
    number: u32,
    bytes: Bytes,
}

#[derive(Message)]
struct MapEntry {
    #[prost(bytes = "bytes", tag = "1")]
    key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    value: Bytes,
}

impl Record {
    fn delimited(number: u32, payload: &[u8]) -> Self {
        Self::joined(number, std::iter::once(payload))
    }

    fn joined<'a>(number: u32, parts: impl Iterator<Item = &'a [u8]> + Clone) -> Self {
        let length: usize = parts.clone().map(<[u8]>::len).sum();
        let mut bytes = BytesMut::with_capacity(length + 16);
        encoding::encode_key(number, WireType::LengthDelimited, &mut bytes);
        encoding::encode_varint(length as u64, &mut bytes);
        parts.for_each(|part| bytes.extend_from_slice(part));
        Self {
            number,
            bytes: bytes.freeze(),
        }
    }

    /// Of a single occurrence.
    fn payload(&self) -> Result<Bytes, DecodeError> {
        let mut rest = self.bytes.clone();
        let (_, wire_type) = encoding::decode_key(&mut rest)?;
        encoding::check_wire_type(WireType::LengthDelimited, wire_type)?;
        encoding::decode_varint(&mut rest)?;
        Ok(rest)
    }
}

/// The number of the first field in `bytes`, and what follows that field.
pub(crate) fn skip_field(mut bytes: &[u8]) -> Result<(u32, &[u8]), DecodeError> {
    let (number, wire_type) = encoding::decode_key(&mut bytes)?;
    encoding::skip_field(wire_type, number, &mut bytes, DecodeContext::default())?;
    Ok((number, bytes))
}

impl<M> Editor<M> {
    pub fn new(message: Bytes) -> Result<Self, DecodeError> {
        let mut records = Vec::new();
        let mut rest = &message[..];
        while rest.has_remaining() {
            let start = message.len() - rest.len();
            let (number, after) = skip_field(rest)?;
            rest = after;
            while !rest.is_empty() && encoding::decode_key(&mut { rest })?.0 == number {
                rest = skip_field(rest)?.1;
            }
            let bytes = message.slice(start..message.len() - rest.len());
            records.push(Record { number, bytes });
        }
        Ok(Self {
            original: message,
            records,
            changed: false,
            message: PhantomData,
        })
    }

    /// The message with its edits; without any, the very bytes that came in.
    pub fn finish(self) -> Bytes {
        if !self.changed {
            return self.original;
        }
        Vec::from_iter(self.parts()).concat().into()
    }

    fn parts(&self) -> impl Iterator<Item = &[u8]> + Clone {
        self.records.iter().map(|record| &record.bytes[..])
    }

    /// Gives each occurrence of a field a record of its own.
    fn split(&mut self, number: u32) -> Result<(), DecodeError> {
        let mut records = Vec::with_capacity(self.records.len());
        for mut record in mem::take(&mut self.records) {
            while record.number == number
                && let after @ 1.. = skip_field(&record.bytes)?.1.len()
            {
                let bytes = record.bytes.split_to(record.bytes.len() - after);
                records.push(Record { number, bytes });
            }
            records.push(record);
        }
        self.records = records;
        Ok(())
    }

    /// Edits a nested message. An absent one is created only if `edit` changes it.
    pub fn nested<N>(
        &mut self,
        field: Field<M, One<N>>,
        edit: impl FnOnce(&mut Editor<N>) -> Result<(), DecodeError>,
    ) -> Result<(), DecodeError> {
        self.split(field.number)?;
        // A receiver merges repeated occurrences of one message, which equals joining them.
        let occurrences = self.records.iter().filter(|r| r.number == field.number);
        let parts: Vec<Bytes> = occurrences.map(Record::payload).collect::<Result<_, _>>()?;
        let mut inner = Editor::new(match &parts[..] {
            [only] => only.clone(),
            parts => parts.concat().into(),
        })?;
        edit(&mut inner)?;
        if inner.changed {
            self.replace(Record::joined(field.number, inner.parts()));
        }
        Ok(())
    }

    /// Edits each message of a list, given with its index.
    pub fn each<N>(
        &mut self,
        field: Field<M, Many<N>>,
        mut edit: impl FnMut(usize, &mut Editor<N>) -> Result<(), DecodeError>,
    ) -> Result<(), DecodeError> {
        self.split(field.number)?;
        let items = self.records.iter_mut().filter(|r| r.number == field.number);
        for (index, record) in items.enumerate() {
            let mut inner = Editor::new(record.payload()?)?;
            edit(index, &mut inner)?;
            if inner.changed {
                *record = Record::joined(field.number, inner.parts());
                self.changed = true;
            }
        }
        Ok(())
    }

    /// Replaces a nested message whole.
    pub fn set<N: Message>(&mut self, field: Field<M, One<N>>, value: &N) {
        self.replace(Record::delimited(field.number, &value.encode_to_vec()));
    }

    pub fn set_text(&mut self, field: Field<M, Text>, value: &str) {
        self.replace(Record::delimited(field.number, value.as_bytes()));
    }

    pub fn set_int(&mut self, field: Field<M, Int>, value: i64) {
        self.clear(Field::<M, Int>::new(field.number));
        let mut bytes = BytesMut::new();
        encoding::int64::encode(field.number, &value, &mut bytes);
        self.records.push(Record {
            number: field.number,
            bytes: bytes.freeze(),
        });
        self.changed = true;
    }

    /// Makes it true. On the wire that is the number 1.
    pub fn set_flag(&mut self, field: Field<M, Flag>) {
        self.set_int(Field::new(field.number), 1);
    }

    /// Appends to a list.
    pub fn extend<N: Message>(
        &mut self,
        field: Field<M, Many<N>>,
        items: impl IntoIterator<Item = N>,
    ) {
        for item in items {
            self.append(field.number, &item.encode_to_vec());
        }
    }

    pub fn clear<Shape>(&mut self, field: Field<M, Shape>) {
        let before = self.records.len();
        self.records.retain(|record| record.number != field.number);
        self.changed |= self.records.len() != before;
    }

    /// Removes the items of a list that `unwanted` picks.
    pub fn remove_items<N: Message + Default>(
        &mut self,
        field: Field<M, Many<N>>,
        unwanted: impl Fn(&N) -> bool,
    ) -> Result<(), DecodeError> {
        self.remove_where(field.number, unwanted)
    }

    /// Removes the entries of a map whose key `unwanted` picks.
    pub fn remove_keys(
        &mut self,
        field: Field<M, Map>,
        unwanted: impl Fn(&[u8]) -> bool,
    ) -> Result<(), DecodeError> {
        self.remove_where(field.number, |entry: &MapEntry| unwanted(&entry.key))
    }

    /// Sets one entry of a map.
    pub fn insert(
        &mut self,
        field: Field<M, Map>,
        key: &str,
        value: &str,
    ) -> Result<(), DecodeError> {
        self.remove_where(field.number, |entry: &MapEntry| entry.key == key)?;
        let entry = MapEntry {
            key: Bytes::copy_from_slice(key.as_bytes()),
            value: Bytes::copy_from_slice(value.as_bytes()),
        };
        self.append(field.number, &entry.encode_to_vec());
        Ok(())
    }

    fn remove_where<N: Message + Default>(
        &mut self,
        number: u32,
        unwanted: impl Fn(&N) -> bool,
    ) -> Result<(), DecodeError> {
        self.split(number)?;
        let mut kept = Vec::with_capacity(self.records.len());
        for record in &self.records {
            kept.push(record.number != number || !unwanted(&N::decode(record.payload()?)?));
        }
        self.changed |= kept.contains(&false);
        let mut kept = kept.into_iter();
        self.records.retain(|_| kept.next() == Some(true));
        Ok(())
    }

    fn append(&mut self, number: u32, payload: &[u8]) {
        self.records.push(Record::delimited(number, payload));
        self.changed = true;
    }

    /// Leaves one occurrence of the field, where the first one was.
    fn replace(&mut self, new: Record) {
        let first = self.records.iter().position(|r| r.number == new.number);
        self.records.retain(|record| record.number != new.number);
        let position = first.unwrap_or(self.records.len());
        self.records.insert(position, new);
        self.changed = true;
    }
}
