//! Changes one setting in a file of somebody else's, and leaves the rest as it was written.

use std::ops::Range;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Map, Value};
use toml_edit::{DocumentMut, TableLike};

const BOM: &str = "\u{feff}";

/// The text without a byte-order mark, and with Unix line ends.
pub(super) fn plain(text: &str) -> String {
    text.trim_start_matches(BOM).replace("\r\n", "\n")
}

/// Gives `edited` the byte-order mark and line ends of `original`.
pub(super) fn saved_like(original: &str, edited: &str) -> String {
    let mark = if original.starts_with(BOM) { BOM } else { "" };
    if original.contains("\r\n") {
        mark.to_owned() + &edited.replace('\n', "\r\n")
    } else {
        mark.to_owned() + edited
    }
}

pub(super) fn toml(text: &str) -> Result<DocumentMut> {
    Ok(plain(text).parse()?)
}

/// Sets a string, keeping the comments around an earlier value.
pub(super) fn set_toml(table: &mut dyn TableLike, key: &str, text: &str) {
    let mut value = toml_edit::Value::from(text);
    if let Some(old) = table.get_mut(key).and_then(|item| item.as_value_mut()) {
        *value.decor_mut() = old.decor().clone();
        *old = value;
        return;
    }
    let neighbour = table.iter().last().and_then(|(name, _)| table.key(name));
    let before = neighbour.and_then(|key| key.leaf_decor().prefix()?.as_str());
    let indent = before.and_then(|before| before.rsplit('\n').next());
    let mut key = toml_edit::Key::new(key);
    if let Some(indent) = indent {
        key.leaf_decor_mut().set_prefix(indent);
    }
    table.entry_format(&key).or_insert(value.into());
}

/// The top-level keys of a YAML or JSON file.
pub(super) fn yaml(text: &str) -> Result<Map<String, Value>> {
    let documents: Vec<Value> =
        serde_saphyr::from_multiple(&plain(text)).map_err(|error| anyhow!("{error}"))?;
    match documents.into_iter().find(|document| !document.is_null()) {
        None => Ok(Map::new()),
        Some(Value::Object(keys)) => Ok(keys),
        Some(_) => bail!("it is not a map of keys"),
    }
}

/// Sets a top-level string in a YAML or JSON file.
///
/// No YAML crate keeps comments. So this tries the likely places, and takes the first edit that
/// parses to the old content with only that key changed.
pub(super) fn set_yaml(original: &str, key: &str, value: &str) -> Result<String> {
    let mut wanted = yaml(original)?;
    let old = wanted.insert(key.into(), value.into());
    if old.is_some_and(|old| old == value) {
        return Ok(original.into());
    }
    let text = plain(original);
    let quoted = Value::from(value).to_string();
    let mut edits: Vec<(Range<usize>, String)> = Vec::new();
    for (at, _) in text.match_indices(key) {
        let rest = text[at + key.len()..].trim_start_matches(['"', '\'', ' ', '\t']);
        let Some(rest) = rest.strip_prefix(':') else {
            continue;
        };
        let colon = text.len() - rest.len();
        let start = text.len() - rest.trim_start().len();
        let old = start..start + scalar_length(&text[start..]);
        if !text[start..].starts_with('"') {
            edits.push((old.clone(), value.into()));
        }
        edits.extend([(old, quoted.clone()), (colon..colon, format!(" {value}"))]);
    }
    let gap = if text.is_empty() || text.ends_with('\n') {
        ""
    } else {
        "\n"
    };
    edits.push((text.len()..text.len(), format!("{gap}{key}: {value}\n")));
    if let Some(brace) = text.find('{') {
        let rest = &text[brace + 1..];
        let indent = &rest[..rest.len() - rest.trim_start().len()];
        let comma = if wanted.len() > 1 { "," } else { "" };
        let member = format!("{indent}\"{key}\": {quoted}{comma}");
        edits.push((brace + 1..brace + 1, member));
    }
    // The new key goes before a closing `---` or `...`.
    for (at, _) in text
        .match_indices("\n---")
        .chain(text.match_indices("\n..."))
    {
        edits.push((at..at, format!("\n{key}: {value}")));
    }

    let mut results = edits.into_iter().map(|(range, new)| {
        let mut edited = text.clone();
        edited.replace_range(range, &new);
        edited
    });
    let edited = results.find(|edited| yaml(edited).is_ok_and(|keys| keys == wanted));
    let edited = edited.with_context(|| format!("set `{key}: {value}` in it by hand"))?;
    Ok(saved_like(original, &edited))
}

fn scalar_length(text: &str) -> usize {
    let end = match text.chars().next() {
        Some(quote @ ('"' | '\'')) => text[1..].find(quote).map(|at| at + 2),
        _ => text.find(|c: char| c.is_whitespace() || ",}".contains(c)),
    };
    end.unwrap_or(text.len())
}

/// Where the values of `flag` stand in a unit or an environment file, comments aside.
pub(super) fn flag_values(text: &str, flag: &str) -> Vec<Range<usize>> {
    let is_quote = |c| c == '"' || c == '\'';
    let is_gap = |c: char| c.is_whitespace() || c == '\\' || is_quote(c);
    let value = |(at, _)| {
        let line = text[..at].rsplit('\n').next()?;
        if line.trim_start_matches(BOM).trim().starts_with(['#', ';']) {
            return None;
        }
        let rest: &str = &text[at + flag.len()..];
        let rest = match rest.strip_prefix('=') {
            Some(rest) => rest.trim_start_matches(|c| c == '\\' || is_quote(c)),
            None => rest.strip_prefix(is_gap)?.trim_start_matches(is_gap),
        };
        let start = text.len() - rest.len();
        Some(start..start + rest.find(is_gap).unwrap_or(rest.len()))
    };
    let values = text.match_indices(flag).filter_map(value);
    values.filter(|range| !range.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_yaml_key_is_set_in_the_files_own_style() {
        for (before, after) in [
            ("", "key: unix:///n\n"),
            ("# only this", "# only this\nkey: unix:///n\n"),
            (
                "# key: a\nkey: a # why\n",
                "# key: a\nkey: unix:///n # why\n",
            ),
            ("key: \"\"\nb: 1\n", "key: \"unix:///n\"\nb: 1\n"),
            ("key:\nb: 1\n", "key: unix:///n\nb: 1\n"),
            ("key:\n  a\n", "key:\n  unix:///n\n"),
            ("b:\n  key: a\n", "b:\n  key: a\nkey: unix:///n\n"),
            ("\u{feff}b: 1\r\n", "\u{feff}b: 1\r\nkey: unix:///n\r\n"),
            ("---\nb: 1\n...\n", "---\nb: 1\nkey: unix:///n\n...\n"),
            (r#"{"key":"a","b":1}"#, r#"{"key":"unix:///n","b":1}"#),
            (
                "{\n  \"b\": 1\n}\n",
                "{\n  \"key\": \"unix:///n\",\n  \"b\": 1\n}\n",
            ),
            ("{}", r#"{"key": "unix:///n"}"#),
        ] {
            assert_eq!(set_yaml(before, "key", "unix:///n").unwrap(), after);
        }
    }

    #[test]
    fn a_yaml_edit_that_would_change_more_is_refused() {
        let error = set_yaml("key: &a old\nb: *a\n", "key", "new").unwrap_err();
        assert!(error.to_string().contains("by hand"), "{error}");
        set_yaml("[1]", "key", "new").unwrap_err();
    }

    #[test]
    fn a_flag_is_found_however_it_is_spelt() {
        let text = "# --end=no\nA=\"--end=a --end b\"\nB=--end=\\\"c\\\" --end \\\n  d --ends=no";
        let found = flag_values(text, "--end").into_iter().map(|at| &text[at]);
        assert_eq!(found.collect::<Vec<_>>(), ["a", "b", "c", "d"]);
    }
}
