//! A request's own credentials, in each form in which a runtime or registry may echo them.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use memchr::memmem::Finder;

use super::{Spans, run};

/// A secret is known by this many bytes, since runtimes cut long bodies short.
const RECOGNISED_BY: usize = 16;
/// A shorter secret is taken out only as a whole word, or `test` would spoil `latest`.
const DISTINCTIVE: usize = 6;

/// The fields of the CRI's `AuthConfig`. It has no `Debug`, so that it cannot be logged.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Credentials<'a> {
    pub username: &'a str,
    pub password: &'a str,
    /// `username:password` in base64.
    pub auth: &'a str,
    pub identity_token: &'a str,
    pub registry_token: &'a str,
}

pub(super) struct Needle {
    bytes: Vec<u8>,
    /// If set, a match does not count when a neighbour is such a byte.
    joined_by: Option<fn(u8) -> bool>,
}

impl Credentials<'_> {
    pub(super) fn needles(&self) -> Vec<Needle> {
        let login = format!("{}:{}", self.username, self.password);
        let decoded = STANDARD_NO_PAD.decode(self.auth.trim().trim_end_matches('='));
        let decoded = decoded.unwrap_or_default();
        let mut halves = decoded.splitn(2, |&byte| byte == b':');
        let user = halves.next();
        let password = halves.next();

        let fields = [
            self.password,
            self.auth,
            self.identity_token,
            self.registry_token,
        ];
        let secrets = fields.map(str::as_bytes).into_iter();
        let secrets = secrets.chain([password.unwrap_or(&decoded)]);
        // A password from a file often ends in a line break that its echo lacks.
        let secrets = secrets.map(<[u8]>::trim_ascii).filter(|s| !s.is_empty());
        let mut forms: Vec<_> = secrets
            .flat_map(|secret| base64_forms(secret).chain([secret.to_vec()]))
            .collect();
        if !self.password.is_empty() {
            forms.extend(base64_forms(login.as_bytes()));
        }
        if !decoded.is_empty() {
            forms.extend(base64_forms(&decoded));
        }
        forms.sort();
        forms.dedup();

        let in_word: fn(u8) -> bool = |byte| byte.is_ascii_alphanumeric();
        // A user's name is often part of the image's path too, and the path stays.
        let in_path: fn(u8) -> bool = |byte| byte.is_ascii_alphanumeric() || b"/-_".contains(&byte);
        let users = [self.username.as_bytes(), user.unwrap_or_default()].into_iter();
        let users = users.filter(|user| !user.is_empty()).map(|user| Needle {
            bytes: user.to_vec(),
            joined_by: Some(in_path),
        });
        let secrets = forms.into_iter().map(|bytes| Needle {
            joined_by: (bytes.len() < DISTINCTIVE).then_some(in_word),
            bytes,
        });
        secrets.chain(users).collect()
    }
}

/// The secret encoded alone, and as it looks at each of the three alignments in a longer text.
fn base64_forms(secret: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let inner = (0..3).filter_map(move |skipped| {
        let rest = secret.get(skipped..)?;
        Some(&rest[..rest.len() / 3 * 3]).filter(|groups| groups.len() >= DISTINCTIVE)
    });
    let encode = |part| [STANDARD_NO_PAD, URL_SAFE_NO_PAD].map(|code| code.encode(part).into());
    inner.chain([secret]).flat_map(encode)
}

pub(super) fn find(text: &[u8], needles: &[Needle], secrets: &mut Spans) {
    if needles.is_empty() {
        return;
    }
    // Percent-encoding has variants, so the text is decoded instead of the needle encoded.
    let views = [percent_escape, backslash_escape].map(|escape| unescaped(text, escape));
    let text = folded(text);
    for needle in needles {
        secrets.extend(needle.find_in(&text));
        for (decoded, origins) in views.iter().flatten() {
            let spans = needle.find_in(decoded).into_iter();
            secrets.extend(spans.map(|span| origins[span.start]..origins[span.end]));
        }
    }
}

/// A query writes a space as `+`, and a path leaves a `+` alone; so the two are one here.
fn folded(text: &[u8]) -> Vec<u8> {
    let fold = |&byte: &u8| if byte == b'+' { b' ' } else { byte };
    text.iter().map(fold).collect()
}

impl Needle {
    fn find_in(&self, text: &[u8]) -> Spans {
        let needle = folded(&self.bytes);
        let finder = Finder::new(&needle[..needle.len().min(RECOGNISED_BY)]);
        let mut spans = Spans::new();
        let mut done = 0;
        while let Some(start) = finder.find(&text[done..]).map(|at| done + at) {
            let pairs = text[start..].iter().zip(&needle);
            done = start + pairs.take_while(|(a, b)| a == b).count();
            let neighbours = [text[..start].last(), text.get(done)].into_iter().flatten();
            if !self
                .joined_by
                .is_some_and(|joins| neighbours.copied().any(joins))
            {
                spans.push(start..done);
            }
        }
        spans
    }
}

/// Reads one escape at the start of a text: the byte that it stands for, and its length.
type Escape = fn(&[u8]) -> Option<(u8, usize)>;

/// The decoded, folded text and each byte's offset in the original; `None` if nothing is escaped.
fn unescaped(text: &[u8], escape: Escape) -> Option<(Vec<u8>, Vec<usize>)> {
    memchr::memchr2(b'%', b'\\', text)?;
    let mut decoded = Vec::new();
    let mut origins = Vec::new();
    let mut at = 0;
    while at < text.len() {
        let (byte, length) = escape(&text[at..]).unwrap_or((text[at], 1));
        decoded.push(byte);
        origins.push(at);
        at += length;
    }
    origins.push(at);
    (decoded.len() < text.len()).then(|| (folded(&decoded), origins))
}

fn percent_escape(text: &[u8]) -> Option<(u8, usize)> {
    Some((hex(text.strip_prefix(b"%")?)?, 3))
}

/// As Go's `%q` and JSON write them.
fn backslash_escape(text: &[u8]) -> Option<(u8, usize)> {
    match text.strip_prefix(b"\\")? {
        [b'n', ..] => Some((b'\n', 2)),
        [b'r', ..] => Some((b'\r', 2)),
        [b't', ..] => Some((b'\t', 2)),
        [b'x', digits @ ..] => Some((hex(digits)?, 4)),
        [b'u', b'0', b'0', digits @ ..] => Some((hex(digits)?, 6)),
        [byte, ..] => Some((*byte, 2)),
        [] => None,
    }
}

fn hex(text: &[u8]) -> Option<u8> {
    let digits = text
        .get(..2)
        .filter(|d| run(d, |b| b.is_ascii_hexdigit()) == 2)?;
    u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}
