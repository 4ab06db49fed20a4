//! Each wording gets its cause whatever the names in it, in a text that the kubelet can show.

use cri_shim_agent::pull::{Failure, Redactor};
use serde::Deserialize;

use crate::explain;

/// Valid as a host, a repository and a tag.
const MISLEADING: [&str; 16] = [
    "unauthorized",
    "denied",
    "forbidden",
    "toomanyrequests",
    "not-found",
    "unknown",
    "timeout",
    "x509",
    "tls",
    "eof",
    "gzip",
    "status",
    "401",
    "404",
    "429",
    "503",
];

#[derive(Deserialize)]
struct Row {
    image: String,
    message: String,
    cause: String,
    secrets: Vec<String>,
}

/// What containerd 1.6, 1.7 and 2.1 and CRI-O 1.34 said to a faulty registry.
fn captured() -> impl Iterator<Item = Row> {
    let lines = include_str!("captured.jsonl").lines();
    lines.map(|line| serde_json::from_str(line).unwrap())
}

#[test]
fn recorded_failures_read_reason_advice_and_the_runtimes_words() {
    for row in captured() {
        let text = explain(&row.image, &row.message).text;
        let [reason, advice, detail] = text.splitn(3, ": ").collect::<Vec<_>>()[..] else {
            panic!("{text}");
        };
        assert_eq!(reason, row.cause, "{text}");
        assert!(advice.contains("127.0.0.1:"), "{text}");
        assert!(!detail.starts_with(reason), "{text}");
        assert!(row.secrets.iter().all(|secret| !text.contains(secret)));
        assert_eq!(
            row.message.ends_with(detail),
            row.secrets.is_empty(),
            "{text}"
        );
        assert_eq!(explain(&row.image, &text).text, text, "explained twice");
    }
}

#[test]
fn recorded_failures_keep_their_cause_under_misleading_names() {
    for (row, word) in captured().flat_map(|row| {
        let row = std::rc::Rc::new(row);
        MISLEADING.map(|word| (row.clone(), word))
    }) {
        let image = format!("{word}/{word}:{word}");
        let message = (row.message.replace(&row.image, &image))
            .replace("127.0.0.1", word)
            .replace("b91d8c", word)
            .replace("manifest 1 ", &format!("manifest {word} "));
        assert_eq!(explain(&image, &message).reason(), row.cause, "{message}");
    }
}

#[test]
fn each_wording_gets_its_cause_whatever_the_names() {
    let lines = include_str!("wordings.txt").lines();
    for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let (cause, template) = line.split_once(' ').unwrap();
        let template = template
            .replace("PULL", r#"OUTER: failed to resolve reference "IMAGE""#)
            .replace("COPY", "OUTER: failed to copy: httpReadSeeker: failed open")
            .replace("OUTER", r#"failed to pull and unpack image "IMAGE""#)
            .replace(
                "READ",
                "initializing source docker://IMAGE: reading manifest TAG in IMAGE",
            )
            .replace('⏎', "\n");
        for word in ["app"].into_iter().chain(MISLEADING) {
            for image in [word.to_owned(), format!("{word}/{word}:{word}")] {
                let message = (template.replace("IMAGE", &image))
                    .replace("HOST", word)
                    .replace("TAG", word)
                    .replace("DIGEST", &format!("sha256:{word}"));
                assert_eq!(explain(&image, &message).reason(), cause, "{message}");
            }
        }
    }
}

#[test]
fn every_status_text_after_a_request_is_a_proxys_answer() {
    let texts = "\
        Continue, Switching Protocols, Processing, Early Hints, Created, Accepted, \
        Non-Authoritative Information, No Content, Reset Content, Partial Content, Multi-Status, \
        Already Reported, IM Used, Multiple Choices, Moved Permanently, Found, See Other, \
        Not Modified, Use Proxy, Temporary Redirect, Permanent Redirect, Bad Request, \
        Unauthorized, Payment Required, Forbidden, Not Found, Method Not Allowed, \
        Not Acceptable, Proxy Authentication Required, Request Timeout, Conflict, Gone, \
        Length Required, Precondition Failed, Request Entity Too Large, Request URI Too Long, \
        Unsupported Media Type, Requested Range Not Satisfiable, Expectation Failed, \
        I'm a teapot, Misdirected Request, Unprocessable Entity, Locked, Failed Dependency, \
        Too Early, Upgrade Required, Precondition Required, Too Many Requests, \
        Request Header Fields Too Large, Unavailable For Legal Reasons, Internal Server Error, \
        Not Implemented, Bad Gateway, Service Unavailable, Gateway Timeout, \
        HTTP Version Not Supported, Variant Also Negotiates, Insufficient Storage, \
        Loop Detected, Not Extended, Network Authentication Required, Gateway Time-out, \
        Content Too Large, unknown status code";
    for text in texts.split(", ") {
        for request in [
            r#"failed to resolve reference "a": failed to do request: Head "https://r.example/v2/a/manifests/1""#,
            "failed to authorize: failed to fetch anonymous token: Get https://r.example/token",
            r#"failed to authorize: failed to fetch oauth token: Post "https://r.example/token""#,
            r#"pinging container registry r.example: Get "https://r.example/v2/""#,
            r#"reading blob sha256:1: Get "https://cdn.example/1""#,
        ] {
            let said = explain("r.example/a:1", &format!("{request}: {text}")).text;
            assert!(said.starts_with("RegistryUnavailable: a proxy"), "{said}");
        }
    }
}

#[test]
fn a_long_text_keeps_its_cause_and_both_ends_and_fits_an_event() {
    let image = format!("r.example/{}:1", "a".repeat(200));
    let filler = "é, and so on: ".repeat(1000);
    let message = format!("outermost: {filler}no space left on device: {filler}innermost");
    let text = explain(&image, &message).text;
    assert!(text.starts_with("DiskFull: ") && text.ends_with("innermost"));
    assert!(text.contains("outermost") && text.contains("no space left on device"));
    assert!(format!("Back-off pulling image \"{image}\": ErrImagePull: {text}").len() <= 1024);
}

#[test]
fn a_pods_author_cannot_break_the_line_or_the_limit_with_a_name() {
    let failure = explain(&"a\n\x1b".repeat(9999), "invalid reference format");
    assert!(failure.text.len() < 1024 && !failure.text.contains(char::is_control));
}

/// Work that grew with the square of these would never finish.
#[test]
fn a_mebibyte_of_any_one_thing_is_handled() {
    let redactor = Redactor::new(&cri_shim_agent::pull::Credentials {
        password: "aaaaaaaaaaaaaaaaaaaaaaab",
        ..Default::default()
    });
    for unit in [
        &b"a"[..],
        b"\xff",
        b": ",
        b" \"",
        b"?",
        b"@",
        b"://a:",
        b"token=",
        b"token=:",
        b"token=\"",
        b"token%3D:",
        b"Bearer ",
        b"(Mirrors also failed: ",
        b"(Mirrors also failed: [a]\n[b]): ",
        b"\n * ",
    ] {
        let message = unit.repeat((1 << 20) / unit.len());
        let redactor = if unit == b"a" {
            &redactor
        } else {
            &Redactor::default()
        };
        let failure = Failure::explain("a", &message, redactor);
        assert!(failure.cause.is_none() && failure.text.len() < 1024);
    }
}

#[test]
fn no_mix_of_fragments_panics_or_overflows_an_event() {
    let seeds = [
        include_str!("wordings.txt"),
        "é\u{ffff}\\\"?=@://%3 token=\"\\ Bearer ",
    ];
    let mut random = fastrand::Rng::with_seed(6);
    for _ in 0..2000 {
        let mut message = Vec::new();
        for _ in 0..random.usize(..60) {
            let seed = seeds[random.usize(..2)].as_bytes();
            let rest = &seed[random.usize(..seed.len())..];
            message.extend(rest.iter().take(random.usize(..80)));
        }
        let failure = Failure::explain("", &message, &Redactor::default());
        assert!(failure.image.len() + failure.text.len() < 1024);
    }
}
