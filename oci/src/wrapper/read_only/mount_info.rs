//! The flags of mounts, which a remount clears unless it states them again.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::{fs, io};

use nix::libc;
use nix::mount::MsFlags;

/// By mount point.
pub(super) type Mounts = BTreeMap<PathBuf, MsFlags>;

/// Those of this thread. Of several mounts at one point, it has the uppermost.
pub(super) fn visible_mounts() -> io::Result<Mounts> {
    let table = fs::read("/proc/thread-self/mountinfo")?;
    let mount = |line: &[u8]| {
        let mut fields = line.split(|&byte| byte == b' ').skip(4);
        let point = unescape(fields.next()?);
        Some((point, flags(&String::from_utf8_lossy(fields.next()?))))
    };
    let lines = table.split(|&byte| byte == b'\n');
    Ok(lines.filter_map(mount).collect())
}

/// `options` is that field of `mountinfo`. A remount keeps the flags for access times by itself.
pub(super) fn flags(options: &str) -> MsFlags {
    let flag = |option| match option {
        "ro" => MsFlags::MS_RDONLY,
        "nosuid" => MsFlags::MS_NOSUID,
        "nodev" => MsFlags::MS_NODEV,
        "noexec" => MsFlags::MS_NOEXEC,
        "nosymfollow" => MsFlags::from_bits_retain(libc::MS_NOSYMFOLLOW),
        _ => MsFlags::empty(),
    };
    options.split(',').map(flag).collect()
}

/// The kernel writes some bytes as a backslash and three octal digits. A path need not be UTF-8.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        let (digits, rest) = part.split_at(part.len().min(3));
        path.extend(u8::from_str_radix(&String::from_utf8_lossy(digits), 8));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_keeps_every_byte() {
        let path = unescape(b"/a\\040b\\134040\xff").into_os_string();
        assert_eq!(path.into_vec(), b"/a b\\040\xff");
    }
}
