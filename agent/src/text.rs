//! Pieces of messages.

use std::fmt;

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
