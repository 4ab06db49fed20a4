//! The wordings of containerd, CRI-O, containers/image, Go and the registries, and what they mean.
//!
//! To teach a new one, add it to [`WORDINGS`] in lower case, and a row to `tests/pull/wordings.txt`.
//! A pattern sees one link of the error chain. Names have no spaces, so none can pass for a
//! pattern if a single word is matched only by [`Is`], and no phrase ends where a name could
//! complete it: `Has("manifest unknown")` would match `reading manifest unknown in ...`.

use http::StatusCode;

use self::Pattern::{Around, Has, Is, Starts};
use super::cause::Fault;

#[derive(Clone, Copy)]
enum Pattern {
    Is(&'static str),
    Starts(&'static str),
    Has(&'static str),
    /// Starts with the one and ends with the other.
    Around(&'static str, &'static str),
}

pub(super) enum Verdict {
    Found(Fault),
    /// The cause is outside the vocabulary, whatever the inner links sound like.
    NotOurs,
}

/// What the runtime was doing, as far as the outer links have told.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Other,
    /// Asking for a token, or whether the host is a registry. No image is looked up yet.
    Greeting,
    /// Waiting for the answer to an HTTP request.
    Request,
    /// Reading what the registry answered.
    Download,
    Unpack,
    /// Applying the signature policy. Whatever fails here rejects the image.
    Policy,
}

/// The link with which Go's HTTP client begins each of its errors.
#[rustfmt::skip]
const REQUEST: &[Pattern] = &[
    Starts("get \""), Starts("head \""), Starts("post \""), Starts("get http"),
    Starts("head http"), Starts("post http"), Starts("get \\\""), Starts("head \\\""),
    Starts("post \\\""),
];

/// Status texts that the `http` crate lacks, or words otherwise: those of older and newer RFCs, of
/// nginx and of Squid. The last is what Go says of an answer that has none.
#[rustfmt::skip]
const OTHER_STATUS_TEXTS: &[&str] = &[
    "early hints", "non-authoritative information", "moved temporarily", "authorization required",
    "not allowed", "authenticationrequired", "request time-out", "request entity too large",
    "payload too large", "content too large", "request uri too long", "request-uri too long",
    "request-uri too large", "requested range not satisfiable", "unprocessable entity",
    "unprocessable content", "too early", "service temporarily unavailable", "gateway time-out",
    "unknown status code",
];

#[rustfmt::skip]
const STAGES: &[(Stage, &[Pattern])] = &[
    (Stage::Greeting, &[
        Starts("failed to authorize"), Around("failed to fetch ", " token"),
        Starts("requesting bearer token"), Has("pinging container registry"),
        Has("pinging docker registry"),
    ]),
    (Stage::Request, &[
        Is("failed to do request"), Is("proxyconnect tcp"),
    ]),
    (Stage::Request, REQUEST),
    (Stage::Download, &[
        Is("failed to copy"), Is("happened during read"), Has("reading manifest"),
        Has("reading blob"), Has("fetching blob"), Has("storing blob to file"),
        Has("parsing image configuration"), Is("server message"),
    ]),
    (Stage::Unpack, &[
        Starts("failed to extract layer"), Has("adding layer with blob"), Starts("applylayer "),
        Has("processing tar file"), Starts("unpacking failed"), Starts("failed to register layer"),
        Is("initializing decompression"),
        Is("setting up to decompress blob"),
        Is("computing layer diffid"),
    ]),
    (Stage::Policy, &[Has("source image rejected")]),
];

/// Trouble between the node's own daemons, which is worded much like trouble with a registry.
#[rustfmt::skip]
const NOT_OURS: &[Pattern] = &[
    Is("cri-shim"), Has("dial unix"), Starts("read unix"), Starts("write unix"),
    Is("connection error"), Is("transport"), Is("error reading from server"), Is("ttrpc"),
    Is("grpc"),
];

#[rustfmt::skip]
const RATE_LIMIT: &[Pattern] = &[
    Is("toomanyrequests"), Starts("too many requests"), Has("pull rate limit"),
    Is("rate exceeded"), Has("rate limit exceeded"), Starts("quota exceeded for "),
    Has("exceeded your pull traffic quota"),
];

/// The registry's own storage is full, as a pull-through cache's can be. No pull secret helps.
#[rustfmt::skip]
const STORAGE_QUOTA: &[Pattern] = &[
    Starts("quota has been exceeded"), Has("exceeded your storage quota"),
];

/// Links that mean the same wherever they stand.
#[rustfmt::skip]
const WORDINGS: &[(Fault, &[Pattern])] = &[
    (Fault::BadName, &[
        Starts("failed to parse image reference"), Is("cannot parse input"),
        Is("cannot normalize input"), Starts("invalid reference format"), Is("invalid reference"),
        Is("invalid tag format"), Starts("repository name must "), Is("name invalid"),
        Starts("invalid repository name"), Starts("invalid image name "),
        Has(" is not a valid repository/tag"), Starts("couldn't parse image "),
        Has("with both a tag and digest are currently not supported"),
        Is("object required"), Is("hostname required"), Starts("parse \"dummy://"),
    ]),
    (Fault::ShortName, &[
        Starts("short-name \""), Starts("short-name resolution "), Starts("short name mode is "),
        Has("did not resolve to an alias"), Has("no registries configured while trying to pull"),
    ]),
    (Fault::DiskFull, &[
        Has("no space left on device"), Has("disk quota exceeded"),
        Has("not enough space on the disk"), Is("database or disk is full"),
    ]),
    (Fault::Platform, &[
        Has("no match for platform"), Starts("no image found in manifest list"),
        Starts("no image found in image index"), Starts("no matching manifest for "),
        Has("cannot be used on this platform"), Starts("image operating system "),
        Has("does not provide the specified platform"), Starts("no supported platform found"),
        Is("image might be filtered out"),
    ]),
    (Fault::Signature, &[
        Starts("a signature was required"), Has(" rejected by policy"),
        Starts("none of the signatures were accepted"), Starts("signature for identity "),
        Starts("invalid gpg signature"), Has("signature verification failed"),
        Starts("invalid signature when validating"), Has("image is not signed"),
        Starts("image verifier "), Has("pass cosign signature verification"),
        Starts("unrecognized signature format"),
    ]),
    (Fault::Damaged, &[
        Starts("unexpected commit digest"), Starts("unexpected commit size"),
        Has("failed size validation"), Starts("unexpected digest "), Starts("wrong diff id"),
        Starts("digest did not match"), Starts("digest mismatch"), Is("blob digest mismatch"),
        Has("does not match provided manifest digest"),
        Has("does not match expected digest"), Has("does not match selected manifest"),
        Has("does not match config's diffid"), Starts("download config.json digest "),
        Has("layer verification failed"), Is("archive/tar"), Is("gzip"),
        Is("pgzip"), Is("flate"), Has("invalid tar header"), Has("magic number mismatch"),
        Starts("corrupt input before offset"), Is("crc check failed"),
        Has("reports content size of zero"), Starts("checksum mismatch"), Has("crc32 mismatch"),
        Has("layers from manifest don't match"), Starts("uncompressed digest of layer "),
        Starts("blob size mismatch"), Starts("file integrity checksum failed"),
        Starts("corrupted -- "),
        Starts("size mismatch when copying "),
        Starts("read exceeds expected size "),
        Starts("invalid content size "),
        Starts("invalid descriptor size "),
        Is("invalid descriptor digest"),
        Has("reports negative content size"),
        Starts("image config has only "),
        Starts("invalid digest supplied when reading blob"),
        Starts("invalid digest specification "),
        Starts("invalid digest to convert"),
        Starts("invalid blob checksum"),
        Is("invalid manifest checksum"),
        Starts("toc and tar-split metadata "),
        Starts("unhandled tar header type "),
        Is("invalid whiteout name"),
        Is("invalid aufs hardlink"),
        Starts("invalid hardlink \""),
        Starts("invalid symlink \""),
        Starts("duplicates of file paths not supported"),
        Is("bzip2 data invalid"),
        // The words of zstd.
        Is("corrupt block"),
        Is("frame size does not match size on stream"),
        Is("frame size exceeded"),
        Is("reserved bit set on frame header"),
        Starts("literal output size mismatch"),
        Starts("compressed block size too large"),
    ]),
    (Fault::Format, &[
        Has("unsupported docker v2s2 media type"), Starts("unexpected media type "),
        Starts("unsupported mediatype"), Starts("unsupported schema version"),
        Starts("unsupported manifest "), Starts("unimplemented manifest "),
        Starts("unsupported layer media type"), Starts("rejecting ambiguous manifest"),
        Starts("unsupported mime type"),
        Starts("unsupported compression format"),
        Is("no processor for media-type"), Is("mismatched image rootfs and manifest layers"),
        Starts("number of layers and diffids don't match"), Has("schema 1 image"),
        Is("schema 1 not supported"), Has("is no longer supported since containerd"),
        Starts("unsupported image-specific operation on artifact"), Is("manifest invalid"),
        Starts("expected index but found manifest"), Starts("expected manifest but found index"),
        Is("unmarshal image config"), Is("failed to unmarshal data into manifest"),
    ]),
    (Fault::RateLimit, RATE_LIMIT),
    (Fault::Denied, &[
        Is("unauthorized"), Is("denied"), Is("unauthenticated"), Is("insufficient_scope"),
        Is("invalid_token"), Starts("pull access denied"), Is("authorization failed"),
        Is("no basic auth credentials"), Is("invalid username/password"),
        Starts("authentication required"), Starts("authentication is required"),
        Starts("requested access to the resource is denied"), Is("access forbidden"),
        Starts("access to the requested resource is not authorized"), Is("bad credentials"),
        Has("because missing username or secret"), Has("did not include a token in the response"),
        Has(" requires terms acceptance"), Has("authorization token has expired"),
    ]),
    (Fault::MissingPart, &[
        Around("content at ", " not found"), Starts("could not fetch content "),
        Starts("blob unknown"), Is("unknown blob"), Is("manifest blob unknown"),
    ]),
    (Fault::Missing, &[
        Is("manifest unknown"), Is("name unknown"), Is("repository name not known to registry"),
        Around("manifest for ", " not found"), Has("was deleted or has expired"),
        Has("does not use the \"latest\" tag"),
    ]),
    (Fault::Dropped, &[
        Starts("read tcp "), Starts("write tcp "), Is("stream error"), Is("http2"),
        Starts("short read"), Is("failed to read expected number of bytes"),
        Is("server closed idle connection"),
    ]),
    (Fault::Dns, &[
        Is("no such host"), Is("server misbehaving"), Has("temporary failure in name resolution"),
    ]),
    (Fault::Unreachable, &[
        Is("tls handshake timeout"), Has("timeout awaiting response headers"),
        Has("client.timeout exceeded while awaiting headers"),
        Starts("request canceled while waiting for connection"),
    ]),
    (Fault::Handshake, &[
        Is("server gave http response to https client"),
        // A TLS alert, in answer to plain HTTP.
        Starts("malformed http response \"\\x15\\x03"),
        Has("plain http request was sent to https port"),
        Has("client sent an http request to an https server"),
    ]),
    (Fault::Timeout, &[
        Starts("context canceled"), Starts("context deadline exceeded"),
        Has("because of no progress in "),
    ]),
];

/// Links that mean something only in one stage.
#[rustfmt::skip]
const STAGED_WORDINGS: &[(Stage, Fault, &[Pattern])] = &[
    (Stage::Request, Fault::Dropped, &[
        Is("eof"), Starts("unexpected eof"), Is("connection reset by peer"), Is("broken pipe"),
    ]),
    (Stage::Request, Fault::Unreachable, &[
        Is("connection refused"), Is("no route to host"), Is("network is unreachable"),
        Is("i/o timeout"), Is("connection timed out"),
    ]),
    (Stage::Request, Fault::Certificate, &[Has("certificate signed by unknown authority")]),
    (Stage::Request, Fault::Proxy, &[Starts("socks connect ")]),
    (Stage::Download, Fault::Dropped, &[
        Starts("unexpected eof"), Is("connection reset by peer"), Is("i/o timeout"),
    ]),
    // What Harbor, Artifactory, Quay and Nexus say under error codes of their own.
    (Stage::Download, Fault::Missing, &[
        Around("artifact ", " not found"), Around("repository ", " not found"),
        Around("project ", " not found"), Is("repo not found"), Is("resource not found"),
        Is("manifest not found"), Is("image not found"),
    ]),
    (Stage::Download, Fault::Denied, &[Is("forbidden"), Is("access denied")]),
    (Stage::Download, Fault::ServerError, &[
        Is("service unavailable"), Is("internal server error"),
    ]),
    // From the second on, these are the words of igzip, zstd, xz and the tar readers.
    (Stage::Unpack, Fault::Damaged, &[
        Has("unexpected eof"), Has("error encountered while decompress"), Is("invalid input"),
        Is("block too small"),
        Is("unexpected block size"),
        Is("window size exceeded"),
        Is("unknown dictionary"),
        Is("corruption detected"),
        Is("compressed data is corrupt"),
        Is("invalid archive"),
        Has("\" is outside of \""),
    ]),
];

/// What comes just before an HTTP status code that has no link of its own.
const STATUS_LEADS: [&str; 5] = [
    "status code from registry ",
    "status code returned when fetching blob ",
    "error parsing http ",
    "status code ",
    "http status ",
];

fn matches(patterns: &[Pattern], link: &str) -> bool {
    patterns.iter().any(|pattern| match *pattern {
        Is(text) => link == text,
        Starts(text) => link.starts_with(text),
        Has(text) => link.contains(text),
        Around(start, end) => link.starts_with(start) && link.ends_with(end),
    })
}

/// Some registries answer with a code that misleads, and give the true cause in a later `link`.
pub(super) fn behind(fault: Fault, link: &str) -> Option<Verdict> {
    match fault {
        Fault::Denied if matches(RATE_LIMIT, link) => Some(Verdict::Found(Fault::RateLimit)),
        Fault::Denied if matches(STORAGE_QUOTA, link) => Some(Verdict::NotOurs),
        Fault::Missing if link.contains(" found, but accept header does not support ") => {
            Some(Verdict::Found(Fault::Format))
        }
        _ => None,
    }
}

pub(super) fn stage_after(link: &str, stage: Stage) -> Stage {
    let mut stages = STAGES.iter();
    let entered = stages.find(|(_, patterns)| matches(patterns, link));
    entered.map_or(stage, |&(stage, _)| stage)
}

/// What `link` says went wrong, if anything.
pub(super) fn judge([previous, link, next]: [&str; 3], stage: Stage) -> Option<Verdict> {
    if let Some(verdict) = by_neighbours([previous, link, next], stage) {
        return Some(verdict);
    }
    if matches(NOT_OURS, link) {
        return Some(Verdict::NotOurs);
    }
    if let Some(status) = http_status(previous, link) {
        return by_status(status, stage);
    }
    let staged = STAGED_WORDINGS.iter().filter(|rule| rule.0 == stage);
    let staged = staged.map(|&(_, fault, patterns)| (fault, patterns));
    let mut rules = WORDINGS.iter().copied().chain(staged);
    let (fault, _) = rules.find(|(_, patterns)| matches(patterns, link))?;
    Some(Verdict::Found(fault))
}

/// Links that take the one before or after to be understood.
fn by_neighbours([previous, link, next]: [&str; 3], stage: Stage) -> Option<Verdict> {
    let dials = link == "dial tcp" || link.starts_with("dial tcp ");
    let fault = match (previous, link, next) {
        // Go reports a proxy's answer to CONNECT by its bare status text. A registry's own answer
        // is no error of the HTTP client's, and never stands here.
        _ if matches(REQUEST, previous) && is_status_text(link) => Fault::Proxy,
        _ if is_image_not_found([previous, link, next], stage) => Fault::Missing,
        // Artifact Registry looks the repository up before it gives out a token.
        (_, "404 not found", _) if previous.contains("docker.pkg.dev/v2/token") => Fault::Missing,
        (_, "unexpected eof", _) if previous.contains("failed to resolve ") => Fault::Dropped,
        // The manifest is not JSON. A token or an error's body that is not says nothing of the image.
        _ if previous.contains("initializing image from source ")
            && link.starts_with("invalid character '") =>
        {
            Fault::Format
        }
        (_, _, "socket") if dials => return Some(Verdict::NotOurs),
        ("proxyconnect tcp", _, _) if dials => Fault::Proxy,
        _ if dials && next.starts_with("lookup ") => Fault::Dns,
        _ if dials => Fault::Unreachable,
        // Signatures have certificates too.
        (_, "x509", _) if stage != Stage::Policy => Fault::Certificate,
        ("tls", "failed to verify certificate", _) => Fault::Certificate,
        ("tls", "bad record mac" | "use of closed connection", _) => Fault::Dropped,
        ("tls", "internal error", _) => Fault::ServerError,
        ("tls", _, _) if stage == Stage::Download => Fault::Dropped,
        ("tls", _, _) => Fault::Handshake,
        _ => return None,
    };
    Some(Verdict::Found(fault))
}

fn is_status_text(link: &str) -> bool {
    let mut usual =
        (100..600).filter_map(|code| StatusCode::from_u16(code).ok()?.canonical_reason());
    usual.any(|text| text.eq_ignore_ascii_case(link)) || OTHER_STATUS_TEXTS.contains(&link)
}

/// `not found` also ends errors about snapshots, leases and local content, so its place matters.
fn is_image_not_found([previous, link, next]: [&str; 3], stage: Stage) -> bool {
    let resolves =
        previous.contains("failed to resolve ") || previous.ends_with("registry endpoint");
    match link.strip_suffix("not found").map(str::trim_end) {
        None => resolves && !link.contains(' ') && next == "not found",
        // Harbor and Red Hat's registries have no error code for it.
        Some(_) if previous == "unknown" => stage != Stage::Greeting,
        Some("") => resolves || previous.contains("reading manifest "),
        Some(name) => resolves && name.contains('/') && !name.contains(' '),
    }
}

fn http_status(previous: &str, link: &str) -> Option<u16> {
    let code = |text: &str| {
        let digits = text.split([' ', ',']).next()?;
        digits.parse().ok().filter(|_| digits.len() == 3)
    };
    let has_phrase = link.as_bytes().get(4).is_some_and(u8::is_ascii_alphabetic);
    let is_announced = previous.contains("status") || previous.ends_with("code");
    let own_link = code(link).filter(|_| has_phrase || is_announced);
    let mut leads = STATUS_LEADS.iter();
    own_link.or_else(|| leads.find_map(|lead| code(link.split_once(lead)?.1)))
}

/// A status that says too little, such as 400, leaves the word to the registry's message.
fn by_status(status: u16, stage: Stage) -> Option<Verdict> {
    Some(Verdict::Found(match status {
        401 | 403 => Fault::Denied,
        404 if stage == Stage::Greeting || stage == Stage::Policy => return Some(Verdict::NotOurs),
        404 => Fault::Missing,
        407 => Fault::Proxy,
        408 => Fault::Dropped,
        429 => Fault::RateLimit,
        500..=599 => Fault::ServerError,
        _ => return None,
    }))
}
