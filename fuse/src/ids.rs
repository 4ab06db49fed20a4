//! Ids, between the host's numbering above the layer and the pod's below it.

use std::ffi::OsStr;

use cri_shim_agent::userns::{IdMapping, IdSpan, container_id, host_id};

/// What the kernel shows for an id that a user namespace lacks.
pub(crate) const OVERFLOW: u32 = 65534;

const ACL_USER: [u8; 2] = [2, 0];
const ACL_GROUP: [u8; 2] = [8, 0];
/// The length of `security.capability` in the revision that ends with the uid of its root.
const CAPABILITY_WITH_ROOT: usize = 24;

pub(crate) type Shift = fn(&[IdSpan], u32) -> Option<u32>;

pub(crate) const DOWN: Shift = container_id;
pub(crate) const UP: Shift = |spans, id| Some(up(spans, id));

/// No pod has the host's own overflow id, so there too it shows as one.
pub(crate) fn up(spans: &[IdSpan], id: u32) -> u32 {
    host_id(spans, id).unwrap_or(OVERFLOW)
}

/// Shifts the ids in those extended attributes that hold any. `None` if one cannot be shifted.
pub(crate) fn shift_xattr(
    name: &OsStr,
    value: &mut [u8],
    mapping: &IdMapping,
    shift: Shift,
) -> Option<()> {
    let shift_at = |bytes: &mut [u8], spans| {
        let id = shift(spans, u32::from_le_bytes(bytes.try_into().ok()?))?;
        bytes.copy_from_slice(&id.to_le_bytes());
        Some(())
    };
    match name.to_str() {
        Some("system.posix_acl_access" | "system.posix_acl_default") => {
            for entry in value.get_mut(4..).unwrap_or_default().chunks_exact_mut(8) {
                match [entry[0], entry[1]] {
                    ACL_USER => shift_at(&mut entry[4..], &mapping.uids)?,
                    ACL_GROUP => shift_at(&mut entry[4..], &mapping.gids)?,
                    _ => {}
                }
            }
        }
        Some("security.capability") if value.len() == CAPABILITY_WITH_ROOT => {
            shift_at(&mut value[CAPABILITY_WITH_ROOT - 4..], &mapping.uids)?;
        }
        _ => {}
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn acl(user: u32, group: u32) -> Vec<u8> {
        let words = [2, 0x6_0001, u32::MAX, 0x4_0002, user, 0x4_0008, group];
        words.map(u32::to_le_bytes).concat()
    }

    #[test]
    fn only_the_named_entries_of_an_acl_are_shifted() {
        let span = |host| {
            vec![IdSpan {
                container: 0,
                host,
                count: 65536,
            }]
        };
        let mapping = IdMapping {
            uids: span(100_000),
            gids: span(200_000),
        };
        let shifted = |name: &str, mut value: Vec<u8>, shift| {
            shift_xattr(name.as_ref(), &mut value, &mapping, shift).map(|()| value)
        };
        let name = "system.posix_acl_access";
        assert_eq!(shifted(name, acl(7, 8), UP), Some(acl(100_007, 200_008)));
        assert_eq!(shifted(name, acl(100_007, 200_008), DOWN), Some(acl(7, 8)));
        assert_eq!(
            shifted(name, acl(70_000, 8), UP),
            Some(acl(OVERFLOW, 200_008))
        );
        assert_eq!(shifted(name, acl(0, 200_008), DOWN), None);
        assert_eq!(shifted("user.acl", acl(7, 8), UP), Some(acl(7, 8)));
    }
}
