//! Reads the text of `/proc/PID/mountinfo`. Its paths need not be UTF-8.

use std::borrow::Cow;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

/// One mount. Fields that the kernel escapes are unescaped only when they are asked for, since a
/// full node has thousands of lines.
pub struct Line<'a> {
    pub id: &'a str,
    pub parent: &'a str,
    /// The filesystem's numbers, as `major:minor`.
    pub device: &'a str,
    /// The mount's own options, such as `ro,nosuid`.
    pub options: &'a str,
    /// The number in the first tag, such as `shared:7` or `master:7`.
    pub peer_group: Option<&'a str>,
    root: &'a [u8],
    point: &'a [u8],
    filesystem: &'a [u8],
    source: &'a [u8],
    filesystem_options: &'a [u8],
}

/// Every mount, in the kernel's order.
pub fn lines(table: &[u8]) -> impl Iterator<Item = Line<'_>> {
    split(table, b'\n').filter_map(Line::parse)
}

/// The id of the mount that holds an open file, given its `/proc/PID/fdinfo/FD`.
pub fn mount_id(fdinfo: &str) -> Option<&str> {
    let id = fdinfo.lines().find_map(|line| line.strip_prefix("mnt_id:"));
    id.map(str::trim)
}

impl<'a> Line<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        let text = |field| str::from_utf8(field).ok();
        let mut fields = split(line, b' ');
        let id = text(fields.next()?)?;
        let parent = text(fields.next()?)?;
        let device = text(fields.next()?)?;
        let root = fields.next()?;
        let point = fields.next()?;
        let options = text(fields.next()?)?;
        let mut peer_group = None;
        for tag in fields.by_ref().take_while(|&field| field != b"-") {
            peer_group = peer_group.or(text(tag)?.split_once(':').map(|(_, group)| group));
        }
        Some(Self {
            id,
            parent,
            device,
            options,
            peer_group,
            root,
            point,
            filesystem: fields.next()?,
            source: fields.next().unwrap_or_default(),
            filesystem_options: fields.next().unwrap_or_default(),
        })
    }

    /// The directory of the filesystem that is mounted.
    pub fn root(&self) -> PathBuf {
        unescape(self.root).into()
    }

    pub fn point(&self) -> PathBuf {
        unescape(self.point).into()
    }

    /// The filesystem's type, such as `nfs4` or `fuse.juicefs`.
    pub fn filesystem(&self) -> Cow<'a, str> {
        String::from_utf8_lossy(self.filesystem)
    }

    pub fn source(&self) -> OsString {
        unescape(self.source)
    }

    /// The first is `ro` or `rw`. An overlay's directories are among the rest.
    pub fn filesystem_options(&self) -> impl Iterator<Item = OsString> + use<'a> {
        let options = self.filesystem_options.split(|&byte| byte == b',');
        options.map(unescape)
    }

    pub fn is_id_mapped(&self) -> bool {
        self.options.split(',').any(|option| option == "idmapped")
    }
}

/// Most of a table is overlays' directories, which `memchr` passes quickly.
fn split(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    let ends = memchr::memchr_iter(separator, text).chain([text.len()]);
    ends.map(move |end| {
        let part = &text[start..end];
        start = end + 1;
        part
    })
}

/// The kernel writes some bytes as a backslash and three octal digits.
fn unescape(mut field: &[u8]) -> OsString {
    if !field.contains(&b'\\') {
        return OsString::from_vec(field.into());
    }
    let mut plain = Vec::with_capacity(field.len());
    loop {
        field = match field {
            [
                b'\\',
                a @ b'0'..=b'3',
                b @ b'0'..=b'7',
                c @ b'0'..=b'7',
                rest @ ..,
            ] => {
                plain.push((a - b'0') * 64 + (b - b'0') * 8 + (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                plain.push(*byte);
                rest
            }
            [] => return OsString::from_vec(plain),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn only(table: &[u8]) -> Line<'_> {
        let [line] = Vec::from_iter(lines(table)).try_into().ok().unwrap();
        line
    }

    #[test]
    fn each_field_is_found_behind_any_number_of_tags() {
        for (tags, peer_group) in [
            ("", None),
            ("unbindable ", None),
            ("shared:7 master:2 ", Some("7")),
        ] {
            let table = format!("36 35 0:9 /a /b ro,idmapped {tags}- overlay - rw,upperdir=/u\n");
            let line = only(table.as_bytes());
            assert_eq!([line.id, line.parent, line.device], ["36", "35", "0:9"]);
            assert_eq!([line.root(), line.point()], ["/a", "/b"].map(PathBuf::from));
            assert_eq!(line.peer_group, peer_group);
            assert!(line.is_id_mapped());
            assert_eq!(line.filesystem(), "overlay");
            assert_eq!(line.source(), "-");
            let options = Vec::from_iter(line.filesystem_options());
            assert_eq!(options, ["rw", "upperdir=/u"]);
        }
    }

    #[test]
    fn a_path_keeps_every_byte() {
        let line =
            only(b"1 1 0:1 / /a\\040b\\134040\xff rw - fuse.\xfe //s\\share rw,dir=/c\\054d");
        assert_eq!(line.point().into_os_string().into_vec(), b"/a b\\040\xff");
        assert_eq!(line.source(), "//s\\share");
        assert_eq!(line.filesystem_options().last().unwrap(), "dir=/c,d");
    }

    #[test]
    fn an_empty_source_shifts_no_field() {
        let line = only(b"1 1 0:1 / /a rw - tmpfs  ro\n2 1 0:2 / /cut-short rw");
        assert_eq!(line.source(), "");
        assert_eq!(line.filesystem_options().next().unwrap(), "ro");
    }
}
