//! Users and groups that a pod's range does not reach, and the setting with which it would.

use serde::{Deserialize, Serialize};

use super::id_range::{IDS_PER_POD, IdRange};
use super::{IdMapping, IdSpan, host_id};
use crate::Refusal;
use crate::text::{excerpt, joined};

/// Who sizes a pod's range.
#[derive(Clone, Copy)]
pub enum Allocator {
    Kubelet,
    /// `key` is the one that sets the size in the pod's namespace.
    Shim {
        pool: Option<IdRange>,
        key: &'static str,
    },
}

/// A file's owner and mode, as they are on disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ownership {
    pub uid: u32,
    pub gid: u32,
    /// With the file's type.
    pub mode: u32,
}

impl Ownership {
    pub fn is_directory(self) -> bool {
        self.mode & 0o170_000 == 0o040_000
    }

    pub fn is_regular_file(self) -> bool {
        self.mode & 0o170_000 == 0o100_000
    }

    /// Whether all users may read it, and search or run it, as far as its owner may.
    pub fn all_may_read(self) -> bool {
        let needed = 0o004 | (self.mode >> 6) & 0o001;
        self.mode & needed == needed
    }

    pub fn all_may_write(self) -> bool {
        self.mode & 0o002 != 0
    }
}

/// How a container comes to a directory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    ReadOnly,
    /// The kernel lets nobody write to a file whose owner or group it cannot map, whatever the mode.
    Writable,
    /// Through a FUSE layer, where the filesystem below goes by the mode.
    WritableByMode,
}

/// Collects the ids that a container needs, so that one refusal can cover them all.
pub struct IdCheck<'a> {
    mapping: &'a IdMapping,
    allocator: Allocator,
    highest: Option<(i64, String)>,
    losses: Vec<String>,
}

impl<'a> IdCheck<'a> {
    pub fn new(mapping: &'a IdMapping, allocator: Allocator) -> Self {
        Self {
            mapping,
            allocator,
            highest: None,
            losses: Vec::new(),
        }
    }

    /// `what` is as in "runAsUser".
    pub fn user(&mut self, what: &str, id: i64) {
        self.need(&self.mapping.uids, id, format_args!("its {what} {id}"));
    }

    pub fn group(&mut self, what: &str, id: i64) {
        self.need(&self.mapping.gids, id, format_args!("its {what} {id}"));
    }

    /// `what` is as in "volume /data". One that works all the same counts as a loss.
    pub fn directory(&mut self, what: &str, owner: Ownership, used: Use) {
        let uids = &self.mapping.uids;
        let gids = &self.mapping.gids;
        let lacks_user = lacks(uids, owner.uid.into());
        if !lacks_user && !lacks(gids, owner.gid.into()) {
            return;
        }
        let what = excerpt(what);
        let is_denied = match used {
            Use::ReadOnly => !owner.all_may_read(),
            Use::Writable => true,
            Use::WritableByMode => lacks_user && !(owner.all_may_read() && owner.all_may_write()),
        };
        if is_denied {
            let Ownership { uid, gid, .. } = owner;
            let subject = format_args!("the owner {uid}:{gid} of its {what}");
            self.need(uids, uid.into(), subject);
            self.need(gids, gid.into(), subject);
        } else {
            self.losses.push(format!(
                "the owner {}:{} of its {what}, who is above its range and shows as 65534",
                owner.uid, owner.gid
            ));
        }
    }

    fn need(&mut self, spans: &[IdSpan], id: i64, subject: std::fmt::Arguments<'_>) {
        if lacks(spans, id) && self.highest.as_ref().is_none_or(|(high, _)| id > *high) {
            let inside = spans.iter().take(5).map(|span| {
                let first = i64::from(span.container);
                format!("{first}-{}", first + i64::from(span.count) - 1)
            });
            let inside = joined(inside, ", ");
            let fault =
                format!("{subject} is outside its user namespace, which has the ids {inside}");
            self.highest = Some((id, fault));
        }
    }

    /// What the container loses, if it can run.
    pub fn finish(self) -> Result<Vec<String>, Refusal> {
        match self.highest {
            None => Ok(self.losses),
            Some((id, fault)) => Err(Refusal::invalid_argument(fault).way_out(format!(
                "use one of those, {}",
                self.allocator.way_to_have(id)
            ))),
        }
    }
}

/// A mapping without ids is the runtime's to refuse.
fn lacks(spans: &[IdSpan], id: i64) -> bool {
    let on_host = u32::try_from(id).ok().and_then(|id| host_id(spans, id));
    !spans.is_empty() && on_host.is_none()
}

impl Allocator {
    fn way_to_have(self, id: i64) -> String {
        let count = u32::try_from(id)
            .ok()
            .and_then(|id| id.checked_add(1)?.checked_next_multiple_of(IDS_PER_POD))
            .filter(|&count| IdRange::new(IDS_PER_POD.into(), count.into()).is_ok());
        let Some(count) = count else {
            return "since no value of ids_per_pod reaches that id".into();
        };
        let Self::Shim { pool, key } = self else {
            return format!(
                "or set the kubelet's userNamespaces.idsPerPod = {count} and re-create the pod"
            );
        };
        match pool.map_or(0, |pool| pool.capacity(count)) {
            0 => format!(
                "or set [userns] {key} = {count}, enlarge the pool to that many ids for each \
                 pod, and re-create the pod"
            ),
            pods => format!(
                "or set [userns] {key} = {count} and re-create the pod (the pool has room \
                 for {pods} of that size)"
            ),
        }
    }
}

/// The ids that an image's `/etc/passwd` and `/etc/group` give to a `USER`.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Account {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub more_gids: Vec<u32>,
}

impl Account {
    /// `user` is `USER` or `USER:GROUP`, each a name or a number.
    pub fn of(user: &str, passwd: &str, groups: &str) -> Self {
        fn rows(file: &str) -> impl Iterator<Item = [&str; 4]> {
            file.lines().map(|line| {
                let mut fields = line.split(':');
                [(); 4].map(|()| fields.next().unwrap_or_default())
            })
        }
        let (user, group) = user.split_once(':').unwrap_or((user, ""));
        let user = if user.is_empty() { "0" } else { user };
        let entry = rows(passwd).find(|&[name, _, uid, _]| name == user || uid == user);
        let [name, _, uid, gid] = entry.unwrap_or([user, "", user, "0"]);
        let named = rows(groups).find(|&[name, ..]| name == group);
        let gid = match group {
            "" => gid,
            _ => named.map_or(group, |[_, _, gid, _]| gid),
        };
        let joined = rows(groups).filter(|[.., members]| members.split(',').any(|m| m == name));
        Self {
            uid: uid.parse().ok(),
            gid: gid.parse().ok(),
            more_gids: joined
                .filter_map(|[_, _, gid, _]| gid.parse().ok())
                .collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(needs: impl FnOnce(&mut IdCheck<'_>)) -> Result<Vec<String>, String> {
        let pool: IdRange = "1048576:1048576".parse().unwrap();
        let mapping = IdRange::new(1_048_576, 65_536).unwrap().mapping();
        let mut check = IdCheck::new(
            &mapping,
            Allocator::Shim {
                pool: Some(pool),
                key: "ids_per_pod",
            },
        );
        needs(&mut check);
        check.finish().map_err(|refusal| refusal.to_string())
    }

    #[test]
    fn the_advised_value_reaches_every_id_and_fits_a_pool() {
        for (group, advice) in [
            (
                65_536,
                "ids_per_pod = 131072 and re-create the pod (the pool has room for 8 ",
            ),
            (200_000, "ids_per_pod = 262144 and"),
            (1_048_575, "ids_per_pod = 1048576 and"),
            (1_048_576, "ids_per_pod = 1114112, enlarge the pool"),
            (4_294_836_223, "ids_per_pod = 4294836224, enlarge the pool"),
            (4_294_836_224, "no value of ids_per_pod"),
            (4_294_967_294, "no value of ids_per_pod"),
        ] {
            let refusal = check(|check| {
                check.user("user", 70_000);
                check.group("group", group);
            });
            assert!(
                refusal.as_ref().unwrap_err().contains(advice),
                "{refusal:?}"
            );
        }
    }

    #[test]
    fn a_directory_is_refused_where_it_would_be_denied() {
        let refused = None;
        let lost = Some(1);
        let kept = Some(0);
        for (uid, gid, mode, used, outcome) in [
            (65_535, 0, 0o700, Use::Writable, kept),
            (65_536, 0, 0o777, Use::Writable, refused),
            (0, 65_536, 0o775, Use::Writable, refused),
            (65_536, 0, 0o750, Use::ReadOnly, refused),
            (65_536, 0, 0o744, Use::ReadOnly, refused),
            (65_536, 0, 0o755, Use::ReadOnly, lost),
            (65_536, 0, 0o755, Use::WritableByMode, refused),
            (65_536, 0, 0o777, Use::WritableByMode, lost),
            (0, 65_536, 0o770, Use::WritableByMode, lost),
        ] {
            let owner = Ownership { uid, gid, mode };
            let losses = check(|check| check.directory("volume /data", owner, used));
            assert_eq!(
                losses.ok().map(|all| all.len()),
                outcome,
                "{uid}:{gid} {mode:o}"
            );
        }
    }

    #[test]
    fn an_account_is_found_by_name_or_number() {
        let passwd = "root:x:0:0::/:/bin/sh\nbroken\napp:x:100000:7::/:/bin/sh\n";
        let groups = "root:x:0:\nclub:x:200000:other,app\n";
        for (user, uid, gid, more_gids) in [
            ("", Some(0), 0, vec![]),
            ("app", Some(100_000), 7, vec![200_000]),
            ("100000:club", Some(100_000), 200_000, vec![200_000]),
            ("5:6", Some(5), 6, vec![]),
            ("absent", None, 0, vec![]),
        ] {
            let gid = Some(gid);
            let account = Account {
                uid,
                gid,
                more_gids,
            };
            assert_eq!(Account::of(user, passwd, groups), account, "{user}");
        }
    }
}
