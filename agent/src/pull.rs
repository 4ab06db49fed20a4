//! Names the cause of a failed pull, keeps secrets out of its text, and remembers it.

mod attempts;
mod cause;
mod chain;
mod classify;
mod denial;
mod history;
pub mod progress;
mod redact;
mod rules;
mod shorten;
mod subject;

pub use self::attempts::{Attempt, Attempts};
pub use self::cause::Cause;
use self::classify::classify;
pub use self::denial::Sent;
pub use self::history::{History, LastFailure};
pub use self::redact::{Credentials, Redactor};
use self::shorten::shorten;

const UNKNOWN: &str = "Unknown";
/// The most that the `note` of a Kubernetes event holds.
const EVENT_LIMIT: usize = 1024;
/// The longest words that a kubelet or a withheld pull puts around the image's name.
const EVENT_PREAMBLE: usize = r#"Back-off pulling image "": ErrImagePull: "#.len();

/// What can be said of a failed pull. It holds no secret, and fits in a Kubernetes event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub image: String,
    /// `None` rather than a guess.
    pub cause: Option<Cause>,
    /// `<Reason>: <advice>: <the runtime's text>`; without a cause, only the last.
    pub text: String,
}

impl Failure {
    /// Reads the runtime's `message`. If `image` is empty, the name is looked for in there.
    pub fn explain(image: &str, message: &[u8], redactor: &Redactor) -> Self {
        Self::explain_pull(image, message, redactor, None)
    }

    /// The same, where it may be known what the request has `sent`.
    pub fn explain_pull(
        image: &str,
        message: &[u8],
        redactor: &Redactor,
        sent: Option<Sent>,
    ) -> Self {
        // Before redaction, so that a password which is also a common word cannot sway it.
        let fault = classify(&String::from_utf8_lossy(message)).map(|finding| finding.fault);
        let message = redactor.text(message);
        let image = match image {
            "" => subject::image_in(&message).unwrap_or_default(),
            image => image,
        };
        let image = Self::image_name(image, redactor);
        let room = EVENT_LIMIT - EVENT_PREAMBLE - image.len();

        let Some(fault) = fault else {
            let text = shorten(&message, room, || None).into_owned();
            return Self {
                image,
                cause: None,
                text,
            };
        };
        let on_denial = || {
            let earlier =
                denial::earlier_advice(Cause::split_prefix(&message).1).map(str::to_owned);
            sent.map(|sent| sent.advice(&image)).or(earlier)
        };
        let advice = (fault.cause() == Cause::Unauthorized)
            .then(on_denial)
            .flatten();
        let mut text = format!(
            "{}: {}",
            fault.cause(),
            advice.unwrap_or_else(|| fault.advice(&image))
        );
        let detail = match message.strip_prefix(&text) {
            Some(explained_before) => explained_before.trim_start_matches([':', ' ']),
            None => Cause::split_prefix(&message).1,
        };
        if !detail.is_empty() {
            text.push_str(": ");
            let decisive = || classify(detail).map(|finding| finding.at);
            text.push_str(&shorten(detail, room - text.len(), decisive));
        }
        let cause = Some(fault.cause());
        Self { image, cause, text }
    }

    /// An image's name as [`Failure::image`] holds it.
    pub fn image_name(image: &str, redactor: &Redactor) -> String {
        subject::printable(&redactor.text(image.as_bytes()))
    }

    /// The cause's name, or `Unknown`.
    pub fn reason(&self) -> &'static str {
        self.cause.map_or(UNKNOWN, Cause::name)
    }

    /// All that [`Self::reason`] can be.
    pub fn reasons() -> impl Iterator<Item = &'static str> {
        Cause::all().map(Cause::name).chain([UNKNOWN])
    }
}
