//! Stand-ins for the public images that critest pulls: busybox, and as much more as its specs ask.

use std::collections::BTreeMap;
use std::fs;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;

use crate::image::{IDLE, Image};
use crate::tools::critest;

/// Every repository under this one exists, with any tag.
pub const PREFIX: &str = "critest";

static PUBLISHED: Mutex<BTreeMap<String, Arc<Image>>> = Mutex::new(BTreeMap::new());

/// Makes every registry of this process serve a test's own `image`, and returns its repository.
pub fn publish(image: Image) -> String {
    let repository = image.manifest.digest.replace("sha256:", "published/");
    let mut published = PUBLISHED.lock().unwrap_or_else(PoisonError::into_inner);
    published.insert(repository.clone(), Arc::new(image));
    repository
}

pub(super) fn image(repository: &str) -> Result<Option<Arc<Image>>> {
    if let Some(image) = PUBLISHED
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .get(repository)
    {
        return Ok(Some(Arc::clone(image)));
    }
    static BUILT: Mutex<BTreeMap<String, Arc<Image>>> = Mutex::new(BTreeMap::new());
    let Some((PREFIX, path)) = repository.split_once('/') else {
        return Ok(None);
    };
    let name = path.rsplit('/').next().unwrap_or(path);
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    if !built.contains_key(name) {
        built.insert(name.into(), Arc::new(build(name)?));
    }
    Ok(built.get(name).cloned())
}

fn build(name: &str) -> Result<Image> {
    let image = Image::variant(&format!("{PREFIX}/{name}"))?;
    match name {
        // Two commands that Debian's busybox lacks.
        "busybox" => image.adding([
            ("bin/ipcs", 0o755, &b"#!/bin/sh\ncat /proc/sysvipc/shm"[..]),
            ("bin/pgrep", 0o755, b"#!/bin/sh\npidof \"$@\""),
        ]),
        "nginx" | "httpd" => web_server(image, name, 80),
        _ if name.starts_with("hostnet-nginx") => web_server(image, "nginx", 12003),
        "nonewprivs" => {
            let program = fs::read(critest::effective_uid()?)?;
            let image = image.adding([("bin/effective-uid", 0o4755, &program[..])])?;
            image.with_setting("Cmd", ["effective-uid"])
        }
        "test-image-user-uid" => image.with_setting("User", "1002"),
        "test-image-user-uid-group" => image.with_setting("User", "1003:1003"),
        "test-image-user-username" => image.with_setting("User", "www-data"),
        "test-image-user-username-group" => image.with_setting("User", "www-data:www-data"),
        "test-image-predefined-group" => {
            let users = b"root:x:0:0::/:/bin/sh\nmember:x:1000:1000::/:/bin/sh\n";
            let groups = b"root:x:0:\nmember:x:1000:\nclub:x:50000:member\n";
            let files = [
                ("etc/passwd", 0o644, &users[..]),
                ("etc/group", 0o644, groups),
            ];
            image.adding(files)?.with_setting("User", "1000")
        }
        _ => Ok(image),
    }
}

/// The specs look for a server's name in its log and among the processes, for its PID file, and
/// for nginx's words in its command line.
fn web_server(image: Image, name: &str, port: u16) -> Result<Image> {
    let script = format!(
        "#!/bin/sh\necho {name} starts; echo $$ >/var/run/{name}.pid\n\
         busybox httpd -p {port} -h /var/www\n{IDLE}\n"
    );
    let program = format!("/usr/sbin/{name}");
    let files = [
        (&program[1..], 0o755, script.as_bytes()),
        ("var/run/.keep", 0o644, b""),
        ("var/www/index.html", 0o644, b"served\n"),
    ];
    let image = image.adding(files)?;
    image.with_setting("Cmd", [&program, "master process"])
}
