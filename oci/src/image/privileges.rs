//! What chown takes from a program: its setuid and setgid bits, and its capabilities.
//!
//! Where containerd cannot id-map an image, it chowns a copy. 1.7 loses all three that way, and 2.x
//! the capabilities.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use cri_shim_agent::userns::{IdMapping, container_id, host_id};
use rustix::fs::{XattrFlags, fsetxattr, lgetxattr};
use rustix::io::Errno;

use super::layers::{Entry, Layers};

const SET_ID_BITS: u32 = 0o6000;
const CAPABILITIES: &str = "security.capability";
/// The attribute is a word of flags, whose last byte is the revision, and four words of
/// capabilities. Revision 3 adds the uid of the root in whose user namespace they count.
const REVISION_AT: usize = 3;
const ROOT_AT: usize = 20;

/// A file of an image that has more than its copy.
pub struct PrivilegedFile {
    /// Relative to the image's root.
    pub path: PathBuf,
    mode: u32,
    capabilities: Option<Vec<u8>>,
}

/// `copy` is a layer that holds every file of `image`.
pub fn lost_privileges(copy: &Path, image: &Layers) -> io::Result<Vec<PrivilegedFile>> {
    let mut lost = Vec::new();
    let mut pending = vec![(PathBuf::new(), image.clone())];
    while let Some((dir, originals)) = pending.pop() {
        for copied in copy.join(&dir).read_dir()? {
            let copied = copied?;
            let name = copied.file_name();
            match originals.entry(&name)? {
                Some(Entry::Directory(below)) if copied.file_type()?.is_dir() => {
                    pending.push((dir.join(name), below));
                }
                Some(Entry::Other(path, file)) if file.is_file() && file.mode() & 0o111 != 0 => {
                    let mode = file.mode() & 0o7777;
                    let capabilities = capabilities_of(&path)?;
                    let lacks_bits =
                        mode & SET_ID_BITS != 0 && mode != copied.metadata()?.mode() & 0o7777;
                    let lacks_capabilities =
                        capabilities.is_some() && capabilities_of(&copied.path())?.is_none();
                    if lacks_bits || lacks_capabilities {
                        let path = dir.join(name);
                        lost.push(PrivilegedFile {
                            path,
                            mode,
                            capabilities,
                        });
                    }
                }
                _ => {}
            }
        }
    }
    Ok(lost)
}

fn capabilities_of(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let mut value = [0; ROOT_AT + 4];
    match lgetxattr(path, CAPABILITIES, &mut value[..]) {
        Ok(length) => Ok(Some(value[..length].into())),
        // EINVAL is for a value that the kernel would not honour either.
        Err(Errno::NODATA | Errno::NOTSUP | Errno::INVAL) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

impl PrivilegedFile {
    /// Gives the container's `file` its privileges back, for the pod's user namespace alone.
    pub(crate) fn restore(&self, file: &File, mapping: &IdMapping) -> io::Result<()> {
        let found = file.metadata()?;
        // containerd shifts an owner above the range into the ids of another pod.
        let is_pods = container_id(&mapping.uids, found.uid()).is_some()
            && container_id(&mapping.gids, found.gid()).is_some();
        if !found.is_file() || !is_pods {
            return Ok(());
        }
        file.set_permissions(Permissions::from_mode(self.mode))?;
        let capabilities = self.capabilities.as_deref();
        if let Some(value) = capabilities.and_then(|value| for_pod(value, mapping)) {
            fsetxattr(file, CAPABILITIES, &value, XattrFlags::empty())?;
        }
        Ok(())
    }
}

/// The same capabilities, which then count in the pod's user namespace and not on the node.
fn for_pod(value: &[u8], mapping: &IdMapping) -> Option<Vec<u8>> {
    let (capabilities, root) = value.split_at_checked(ROOT_AT)?;
    let root = root.try_into().map_or(0, u32::from_le_bytes);
    let mut shifted = [capabilities, &host_id(&mapping.uids, root)?.to_le_bytes()].concat();
    shifted[REVISION_AT] = 3;
    Some(shifted)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use cri_shim_agent::userns::id_range::IdRange;

    use super::*;

    #[test]
    fn only_what_the_whole_image_has_and_the_copy_lacks_is_lost() {
        let dir = tempfile::tempdir().unwrap();
        for (name, mode) in [
            ("bottom/bin/sudo", 0o4755),
            ("copy/bin/sudo", 0o755),
            ("bottom/bin/hardened", 0o4755),
            ("top/bin/hardened", 0o755),
            ("copy/bin/hardened", 0o755),
            ("bottom/bin/deleted", 0o4755),
            ("top/bin/kept", 0o4755),
            ("copy/bin/kept", 0o4755),
        ] {
            let path = dir.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, "").unwrap();
            fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
        }
        let image = Layers::new(["top", "bottom"].map(|name| dir.path().join(name)).into());
        let lost = lost_privileges(&dir.path().join("copy"), &image).unwrap();
        let lost = Vec::from_iter(lost.iter().map(|file| (file.path.to_str(), file.mode)));
        assert_eq!(lost, [(Some("bin/sudo"), 0o4755)]);
    }

    #[test]
    fn capabilities_come_to_count_for_the_pods_root_alone() {
        let mapping = IdRange::new(1 << 20, 1 << 16).unwrap().mapping();
        let value = |words: &[u32]| Vec::from_iter(words.iter().flat_map(|w| w.to_le_bytes()));
        let shifted = |words| for_pod(&value(words), &mapping);
        let for_root = |uid| Some(value(&[0x0300_0001, 0x400, 0, 0, 0, uid]));
        assert_eq!(shifted(&[0x0200_0001, 0x400, 0, 0, 0]), for_root(1 << 20));
        assert_eq!(
            shifted(&[0x0300_0001, 0x400, 0, 0, 0, 7]),
            for_root((1 << 20) + 7)
        );
        assert_eq!(shifted(&[0x0300_0001, 0x400, 0, 0, 0, 1 << 16]), None);
        assert_eq!(shifted(&[0x0100_0001, 0x400, 0]), None);
    }
}
