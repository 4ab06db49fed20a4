//! Pieces of messages.

use std::borrow::Cow;
use std::fmt;

const GAP: &str = "[...]";
/// Room for the longest valid name or item of an annotation, with its punctuation.
const LONGEST_WORD: usize = 512;
const LONGEST_MESSAGE: usize = 1900;

/// The items as text, with `glue` between them.
pub fn joined(items: impl IntoIterator<Item = impl fmt::Display>, glue: &str) -> String {
    let texts: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    texts.join(glue)
}

/// The start of an annotation or of a plugin's text, either of which may be far longer than an
/// event can show. It has room for the longest valid item of an annotation.
pub fn excerpt(text: &str) -> String {
    text.chars().take(450).collect()
}

/// A message that may quote a caller's text of any length. A long word loses its middle, and then
/// so does a long whole, so that the subject and the way out at its two ends remain.
pub fn brief(message: &str) -> Cow<'_, str> {
    if message.len() <= LONGEST_WORD {
        return message.into();
    }
    let words = message.split_inclusive(' ');
    let short_words: String = words.map(|word| ends(word, LONGEST_WORD)).collect();
    ends(&short_words, LONGEST_MESSAGE).into_owned().into()
}

/// At most `limit` bytes: the start and the end of `text`.
fn ends(text: &str, limit: usize) -> Cow<'_, str> {
    if text.len() <= limit {
        return text.into();
    }
    let half = (limit - GAP.len()) / 2;
    let start = &text[..text.floor_char_boundary(half)];
    let end = &text[text.ceil_char_boundary(text.len() - half)..];
    [start, GAP, end].concat().into()
}

/// Bytes in the largest binary unit that they fill, such as `1.5Gi`.
pub fn size(bytes: u64) -> String {
    let power = bytes.checked_ilog(1024).unwrap_or(0);
    let unit = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"][power as usize];
    let tenths = ((u128::from(bytes) * 20) >> (10 * power)).div_ceil(2);
    match (tenths / 10, tenths % 10) {
        (whole, 0) => format!("{whole}{unit}"),
        (whole, tenth) => format!("{whole}.{tenth}{unit}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_brief_message_keeps_its_subject_and_its_way_out() {
        for path in ["é".repeat(100_000), "é ".repeat(100_000)] {
            let message = format!("its volume /{path} is writable; mount it read-only");
            let short = brief(&message);
            assert!(short.len() <= LONGEST_MESSAGE && short.starts_with("its volume /é"));
            assert!(short.ends_with(" is writable; mount it read-only"));
            assert_eq!(brief(&short), short);
        }
        let ordinary = "a word ".repeat(200);
        assert_eq!(brief(&ordinary), ordinary);
    }
}
