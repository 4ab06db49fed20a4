//! How far a pull has come: whose lease is whose, and when a pull counts as stalled.

use std::collections::VecDeque;
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

pub const STALL: Duration = Duration::from_secs(60);
/// The rate is that of this last stretch of time.
const RATE_WINDOW: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Resolving,
    Downloading,
    /// Layers are missing, and containerd is fetching none of them. Its snapshotter downloads them
    /// by itself, or the pull is queued behind others.
    Waiting,
    Unpacking,
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Self::Resolving => "resolving",
            Self::Downloading => "downloading",
            Self::Waiting => "waiting",
            Self::Unpacking => "unpacking",
        }
    }
}

/// Of an image's layers, as they are sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bytes {
    pub total: u64,
    /// Those that are on the node, whoever has brought them.
    pub done: u64,
    /// The part of `done` that was there before the pull.
    pub reused: u64,
    /// Whether containerd itself is fetching some part of the image.
    pub is_fetching: bool,
}

/// What the runtime shows of one pull at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seen {
    Nothing,
    Resolving,
    Layers(Bytes),
}

pub struct Progress {
    seen: Seen,
    moved_at: Instant,
    /// The bytes that had been downloaded at each recent look.
    recent: VecDeque<(Instant, u64)>,
}

impl Progress {
    pub fn new(now: Instant) -> Self {
        Self {
            seen: Seen::Nothing,
            moved_at: now,
            recent: VecDeque::new(),
        }
    }

    pub fn record(&mut self, seen: Seen, now: Instant) {
        if seen != self.seen {
            (self.seen, self.moved_at) = (seen, now);
        }
        self.recent.retain(|&(at, _)| now - at <= RATE_WINDOW);
        self.recent
            .extend(self.bytes().map(|bytes| (now, bytes.done - bytes.reused)));
    }

    pub fn bytes(&self) -> Option<Bytes> {
        match self.seen {
            Seen::Layers(bytes) => Some(bytes),
            _ => None,
        }
    }

    pub fn phase(&self) -> Option<Phase> {
        match self.seen {
            Seen::Nothing => None,
            Seen::Resolving => Some(Phase::Resolving),
            Seen::Layers(bytes) if bytes.done >= bytes.total => Some(Phase::Unpacking),
            Seen::Layers(bytes) if bytes.is_fetching => Some(Phase::Downloading),
            Seen::Layers(_) => Some(Phase::Waiting),
        }
    }

    pub fn bytes_per_second(&self) -> Option<u64> {
        let ((first, before), (last, after)) = (
            self.recent.front()?,
            self.recent.back().filter(|_| self.bytes().is_some())?,
        );
        let rate = (u128::from(after.saturating_sub(*before)) * 1000)
            .checked_div((*last - *first).as_millis())?;
        rate.try_into().ok()
    }

    /// For how long it has not moved, once that is a minute. Nothing shows how far one layer's
    /// unpacking or a snapshotter's own download has come, so those never count.
    pub fn stalled_for(&self, now: Instant) -> Option<Duration> {
        let is_visible = matches!(self.phase(), Some(Phase::Resolving | Phase::Downloading));
        Some(now - self.moved_at).filter(|&still| is_visible && still >= STALL)
    }
}

/// A repository as containerd labels its content: the host without its port, and the path.
pub fn repository(image: &str) -> (String, String) {
    let name = image.split('@').next().unwrap_or_default();
    let (host, path) = match name.split_once('/') {
        Some(("index.docker.io", path)) => ("docker.io", path),
        Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => (host, path),
        _ => ("docker.io", name),
    };
    let without_port = host
        .rsplit_once(':')
        .filter(|(_, port)| !port.contains(']'))
        .map_or(host, |(host, _)| host);
    let path = path.split(':').next().unwrap_or_default();
    let prefix = if host == "docker.io" && !path.contains('/') {
        "library/"
    } else {
        ""
    };
    (
        without_port.trim_matches(['[', ']']).into(),
        format!("{prefix}{path}"),
    )
}

/// containerd takes a lease for each pull, and does not say for which.
pub struct Lease<'a> {
    pub created: SystemTime,
    /// Those that its manifest has been fetched from; none while the name is being resolved.
    pub repositories: &'a [(String, String)],
}

/// The lease of each pull, given as its image and its start, wherever that is certain. `leases`
/// are in the order of their creation.
pub fn attribute(pulls: &[(&str, SystemTime)], leases: &[Lease<'_>]) -> Vec<Option<usize>> {
    let repositories = Vec::from_iter(pulls.iter().map(|(image, _)| repository(image)));
    let may_own = |pull: usize, lease: &Lease<'_>| {
        pulls[pull].1 <= lease.created
            && (lease.repositories.is_empty() || lease.repositories.contains(&repositories[pull]))
    };
    let mut owned = vec![None; pulls.len()];
    let mut unsettled = Vec::from_iter(0..leases.len());
    // Those with a manifest first: somebody else's lease can pass for one that is resolving.
    for is_resolving in [false, true, false] {
        unsettled.retain(|&index| {
            let lease = &leases[index];
            let mut owners =
                (0..pulls.len()).filter(|&pull| owned[pull].is_none() && may_own(pull, lease));
            let first = owners
                .next()
                .filter(|_| lease.repositories.is_empty() == is_resolving);
            let certain =
                first.filter(|&first| owners.all(|other| pulls[other].0 == pulls[first].0));
            certain.inspect(|&pull| owned[pull] = Some(index)).is_none()
        });
    }
    // It does not matter which of the resolving leases is whose.
    for (pull, lease) in owned
        .iter_mut()
        .enumerate()
        .filter(|(_, lease)| lease.is_none())
    {
        let mut possible = unsettled
            .iter()
            .copied()
            .filter(|&index| may_own(pull, &leases[index]));
        if possible
            .clone()
            .all(|index| leases[index].repositories.is_empty())
        {
            *lease = possible.next();
        }
    }
    owned
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_normalised_as_containerd_does() {
        for (image, host, path) in [
            ("nginx:1", "docker.io", "library/nginx"),
            ("team/app@sha256:ab", "docker.io", "team/app"),
            ("127.0.0.1:5000/a/b:1", "127.0.0.1", "a/b"),
            ("[::1]:5000/a", "::1", "a"),
        ] {
            assert_eq!(repository(image), (host.into(), path.into()));
        }
    }

    fn owners(pulls: &[(&str, u64)], leases: &[(&str, u64)]) -> Vec<Option<usize>> {
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        let named = Vec::from_iter(
            leases
                .iter()
                .map(|(name, _)| Vec::from_iter((!name.is_empty()).then(|| repository(name)))),
        );
        let leases = leases
            .iter()
            .zip(&named)
            .map(|((_, time), repositories)| Lease {
                created: at(*time),
                repositories,
            });
        attribute(
            &Vec::from_iter(pulls.iter().map(|&(image, time)| (image, at(time)))),
            &Vec::from_iter(leases),
        )
    }

    #[test]
    fn a_lease_goes_to_a_pull_only_if_it_can_be_no_others() {
        assert_eq!(
            owners(&[("a:1", 1), ("b:1", 1)], &[("a", 0), ("b", 2), ("a", 3)]),
            [Some(2), Some(1)]
        );
        assert_eq!(
            owners(&[("a:1", 1), ("a:2", 3)], &[("a", 2), ("a", 4)]),
            [Some(0), Some(1)]
        );
        assert_eq!(
            owners(&[("a:1", 1), ("a:2", 3)], &[("", 2), ("a", 4)]),
            [Some(0), Some(1)]
        );
        assert_eq!(
            owners(&[("a:1", 1), ("a:1", 1)], &[("a", 2), ("a", 3)]),
            [Some(0), Some(1)]
        );
        assert_eq!(
            owners(&[("a:1", 1), ("a:2", 1)], &[("a", 2), ("a", 3)]),
            [None, None]
        );
        assert_eq!(
            owners(&[("a:1", 1), ("b:1", 1)], &[("", 2), ("", 3)]),
            [Some(0), Some(0)]
        );
        assert_eq!(owners(&[("a:1", 1)], &[("", 2), ("a", 3)]), [Some(1)]);
    }

    #[test]
    fn only_a_minute_without_visible_movement_is_a_stall() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut progress = Progress::new(start);
        let layers = |done, reused| {
            Seen::Layers(Bytes {
                total: 1000,
                done,
                reused,
                is_fetching: true,
            })
        };
        assert_eq!(progress.stalled_for(at(99)), None);
        progress.record(layers(100, 0), at(1));
        progress.record(layers(800, 500), at(3));
        assert_eq!(progress.bytes_per_second(), Some(100));
        progress.record(layers(800, 500), at(62));
        assert_eq!(
            [62, 63].map(|now| progress.stalled_for(at(now))),
            [None, Some(STALL)]
        );
        progress.record(layers(1000, 500), at(64));
        assert_eq!(
            (progress.phase(), progress.stalled_for(at(999))),
            (Some(Phase::Unpacking), None)
        );
        let left_to_the_snapshotter = Bytes {
            total: 1000,
            ..Bytes::default()
        };
        progress.record(Seen::Layers(left_to_the_snapshotter), at(65));
        assert_eq!(
            (progress.phase(), progress.stalled_for(at(999))),
            (Some(Phase::Waiting), None)
        );
    }
}
