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
