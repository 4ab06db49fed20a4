//! The vocabulary: the reasons that users see, and the advice that goes with them.

use std::fmt;

use super::subject;

/// Why a pull failed. The names are the first word of the error, and never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    ImageNotFound,
    Unauthorized,
    RateLimited,
    RegistryUnavailable,
    TlsVerificationFailed,
    SignatureValidationFailed,
    PlatformMismatch,
    InvalidImageName,
    ImageCorrupt,
    DiskFull,
    PullTimeout,
}

impl Cause {
    pub(super) fn all() -> impl Iterator<Item = Self> {
        Fault::ONE_PER_CAUSE.into_iter().map(Fault::cause)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::ImageNotFound => "ImageNotFound",
            Self::Unauthorized => "Unauthorized",
            Self::RateLimited => "RateLimited",
            Self::RegistryUnavailable => "RegistryUnavailable",
            Self::TlsVerificationFailed => "TLSVerificationFailed",
            Self::SignatureValidationFailed => "SignatureValidationFailed",
            Self::PlatformMismatch => "PlatformMismatch",
            Self::InvalidImageName => "InvalidImageName",
            Self::ImageCorrupt => "ImageCorrupt",
            Self::DiskFull => "DiskFull",
            Self::PullTimeout => "PullTimeout",
        }
    }

    /// Separates a reason that the runtime put in front, as CRI-O does, from the rest.
    pub(super) fn split_prefix(message: &str) -> (Option<Fault>, &str) {
        let (word, rest) = message.split_once(':').unwrap_or((message, ""));
        let mut faults = Fault::ONE_PER_CAUSE.into_iter();
        match faults.find(|fault| fault.cause().name() == word) {
            Some(fault) => (Some(fault), rest.trim_start()),
            None => (None, message),
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A cause, told apart as finely as the advice differs.
///
/// When a short name fails at several registries, the earliest fault here is the one to act on:
/// those that show the image to exist come first, and a registry that merely lacks it comes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fault {
    DiskFull,
    Signature,
    Platform,
    Damaged,
    Format,
    MissingPart,
    Timeout,
    RateLimit,
    Certificate,
    Handshake,
    Proxy,
    Dns,
    Unreachable,
    Dropped,
    ServerError,
    Denied,
    Missing,
    ShortName,
    BadName,
}

impl Fault {
    const ONE_PER_CAUSE: [Self; 11] = [
        Self::Missing,
        Self::Denied,
        Self::RateLimit,
        Self::Unreachable,
        Self::Certificate,
        Self::Signature,
        Self::Platform,
        Self::BadName,
        Self::Damaged,
        Self::DiskFull,
        Self::Timeout,
    ];

    pub(super) fn cause(self) -> Cause {
        match self {
            Self::Missing | Self::MissingPart => Cause::ImageNotFound,
            Self::Denied => Cause::Unauthorized,
            Self::RateLimit => Cause::RateLimited,
            Self::Proxy | Self::Dns | Self::Unreachable | Self::Dropped | Self::ServerError => {
                Cause::RegistryUnavailable
            }
            Self::Certificate | Self::Handshake => Cause::TlsVerificationFailed,
            Self::Signature => Cause::SignatureValidationFailed,
            Self::Platform => Cause::PlatformMismatch,
            Self::ShortName | Self::BadName => Cause::InvalidImageName,
            Self::Damaged | Self::Format => Cause::ImageCorrupt,
            Self::DiskFull => Cause::DiskFull,
            Self::Timeout => Cause::PullTimeout,
        }
    }

    /// One sentence without `": "`, so that the three parts of an error can be told apart.
    pub(super) fn advice(self, image: &str) -> String {
        let registry = subject::registry_of(image);
        let image = if image.is_empty() { "the image" } else { image };
        match self {
            Self::Missing => format!(
                "{image} does not exist, or is private and hidden from this node; \
                 check its name and tag, and the pull secret"
            ),
            Self::MissingPart => format!(
                "a manifest or layer of {image} is missing from the registry; \
                 check that it was pushed or mirrored whole"
            ),
            Self::Denied => format!(
                "access to {image} is denied, so it is private or does not exist; \
                 check the pull secret and the name"
            ),
            Self::RateLimit => format!(
                "{registry} is limiting requests; wait, pull with credentials, or use a mirror"
            ),
            Self::Proxy => format!(
                "a proxy did not let this node through to {registry}; \
                 check the proxy's rules and the runtime's proxy settings"
            ),
            Self::Dns => format!(
                "cannot look up {registry} or a host that it uses; \
                 check the name and this node's DNS"
            ),
            Self::Unreachable => format!(
                "cannot connect to {registry}; check that it is up and that this node can reach it"
            ),
            Self::Dropped => format!(
                "the connection to {registry} broke; check it, and any proxy or firewall on the way"
            ),
            Self::ServerError => {
                format!(
                    "{registry} answered with a server error; check its health, and any proxy's"
                )
            }
            Self::Certificate => format!(
                "this node does not accept the certificate of {registry}; \
                 check its names and dates, and the runtime's trusted CAs"
            ),
            Self::Handshake => format!(
                "cannot set up TLS with {registry}; \
                 check whether it speaks plain HTTP or wants a client certificate"
            ),
            Self::Signature => format!(
                "the signature policy rejects {image}; check the image's signatures and the policy"
            ),
            Self::Platform => format!(
                "{image} is not built for this node's OS and architecture; \
                 check the platforms that it is published for"
            ),
            Self::ShortName => format!(
                "the runtime cannot tell which registry has {image}; \
                 put the registry's host in the name"
            ),
            Self::BadName => format!(
                "{image} is not a valid image name; \
                 check it against host/repository:tag, with the repository in lower case"
            ),
            Self::Damaged => format!(
                "the content of {image} is damaged; check any mirror or proxy, or push it again"
            ),
            Self::Format => format!(
                "{image} is not in a format that the runtime reads; \
                 check that it is a container image, and how it was built"
            ),
            Self::DiskFull => {
                format!("this node has no room for {image}; free space on the runtime's disk")
            }
            Self::Timeout => format!(
                "the runtime gave up waiting for {image}; \
                 check the network, the disk and the runtime's pull timeout"
            ),
        }
    }
}
