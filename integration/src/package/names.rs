//! What the packages and the image are called.

use crate::architecture::Architecture;

pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const CHECKSUMS: &str = "SHA256SUMS";

pub fn deb(architecture: Architecture) -> String {
    format!("cri-shim_{VERSION}_{architecture}.deb")
}

pub fn rpm(architecture: Architecture) -> String {
    format!("cri-shim-{VERSION}-1.{}.rpm", architecture.machine())
}

pub fn tarball(architecture: Architecture) -> String {
    format!("{}.tar.gz", tarball_top(architecture))
}

/// The one directory at the top of the tarball.
pub(super) fn tarball_top(architecture: Architecture) -> String {
    format!("cri-shim-{VERSION}-linux-{}", architecture.machine())
}

pub fn image_archive(architectures: &[Architecture]) -> String {
    match architectures {
        [only] => format!("cri-shim-{VERSION}-{}.oci.tar", only.machine()),
        _ => format!("cri-shim-{VERSION}.oci.tar"),
    }
}

/// The name under which containerd imports that archive.
pub fn image_reference() -> String {
    format!("docker.io/library/cri-shim:{VERSION}")
}
