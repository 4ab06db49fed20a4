//! The image of a pod that runs containers of its own.
//!
//! Its `/usr` is a read-only volume, from [`tools::engines::usr`](crate::tools::engines::usr), so
//! that no node has to pull and unpack 400 MB.

use anyhow::Result;

use crate::image::{Image, Layer};
use crate::registry::stand_ins;

/// Prepares the container's cgroups, as the entry points of Docker's and BuildKit's images do, and
/// becomes its arguments.
pub const ENTRY_POINT: &str = "/bin/entry-point";
/// A directory for `docker build`, once it has a copy of `/bin/busybox`.
pub const CONTEXT: &str = "/context";

/// The node's own root cgroup has no `cgroup.type`, and is left alone.
const ENTRY_SCRIPT: &str = r#"#!/bin/sh
set -e
if [ -f /sys/fs/cgroup/cgroup.type ]; then
    mkdir -p /sys/fs/cgroup/init
    # A probe may arrive between the two steps.
    until
        xargs -rn1 </sys/fs/cgroup/cgroup.procs >/sys/fs/cgroup/init/cgroup.procs || true
        sed 's/[^ ]*/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
    do :; done
fi
exec "$@"
"#;

/// It has an owner above 65535, and replaces a directory of a lower layer.
const DOCKERFILE: &str = r#"FROM scratch
COPY busybox /bin/busybox
RUN ["/bin/busybox", "sh", "-c", "/bin/busybox --install -s /bin && mkdir /www && touch /www/deleted"]
RUN rm -r /www && mkdir /www && echo built >/www/index.html && chown 100000 /www/index.html
"#;

/// buildah does nothing without such a file. Debian's package has this one outside `/usr`.
const SIGNATURE_POLICY: &[u8] = br#"{"default": [{"type": "insecureAcceptAnything"}]}"#;

/// Builds the image `built`.
pub const BUILD: &str = "cp /bin/busybox /context && docker build --quiet --tag built /context";

/// Serves that image's page on a published port, under a memory limit, and prints [`SERVED`].
pub const SERVE: &str = "
    docker run --detach --name web --memory 64m --publish 8080:80 built httpd -f -h /www >/dev/null &&
    until wget -qO- http://127.0.0.1:8080 2>/dev/null; do docker top web >/dev/null || exit; sleep 1; done &&
    docker exec web sh -c 'ls /www; stat -c %u /www/index.html
        cd /sys/fs/cgroup; cat memory.max 2>/dev/null || cat memory/memory.limit_in_bytes'";
pub const SERVED: &str = "built\nindex.html\n100000\n67108864";

/// Makes every registry of this process serve the image, and returns its repository.
pub fn publish() -> Result<String> {
    let layer = Layer::default()
        .link("lib", "usr/lib")?
        .link("lib64", "usr/lib64")?
        .link("sbin", "usr/sbin")?
        .link("etc/os-release", "../usr/lib/os-release")?
        .link("var/run", "../run")?
        .directory("run", 0o755, 0, 0)?
        .directory("usr", 0o755, 0, 0)?
        .directory("var/lib", 0o755, 0, 0)?
        .directory("var/lib/docker", 0o755, 0, 0)?
        .directory("var/lib/buildkit", 0o755, 0, 0)?
        .directory(&CONTEXT[1..], 0o777, 0, 0)?
        .file("context/Dockerfile", 0o644, DOCKERFILE.as_bytes())?
        .directory("var/tmp", 0o1777, 0, 0)?
        .directory("etc/containers", 0o755, 0, 0)?
        .file("etc/containers/policy.json", 0o644, SIGNATURE_POLICY)?
        .file("etc/machine-id", 0o644, b"")?
        .file(&ENTRY_POINT[1..], 0o755, ENTRY_SCRIPT.as_bytes())?;
    let image = Image::variant("nested")?
        .with_layer(layer)?
        .with_setting("Env", ["PATH=/bin:/usr/sbin:/usr/bin", "container=oci"])?
        .with_volumes(&["/var/lib/docker", "/var/lib/buildkit"])?;
    Ok(stand_ins::publish(image))
}
