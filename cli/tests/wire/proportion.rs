//! The background does no more work than its occasion calls for.

use std::path::PathBuf;

use cri_shim_proto::cri::ListContainersResponse;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use serde_json::json;

use crate::edits::{POLICY, REMOVE, containerd, field};
use crate::rig::{Rig, promptly, until};
use crate::verification::run_with_plan;

const DIRECTORIES: [&str; 4] = ["run/plans", "run/bindings", "run/receipts", "state/plans"];

#[derive(Debug, Default, PartialEq)]
struct Work {
    /// The files that were read or written, and the directories that were listed.
    opened: usize,
    deleted: usize,
    statuses_asked_for: usize,
}

/// Returns once the first pass has ended, with the list and the path of each plan's copy.
async fn node_of(count: usize) -> (Rig, ListContainersResponse, Vec<PathBuf>) {
    let mut rig = containerd(POLICY).await;
    let plan = json!({"cpus": {"allowed": "0"}});
    let mut containers = Vec::new();
    for index in 0..count {
        let (listed, status) = run_with_plan(&rig, &format!("c{index}"), &plan);
        rig.answer("ContainerStatus", &status);
        containers.push(listed);
    }
    let list = ListContainersResponse { containers };
    rig.answer("ListContainers", &list);
    let copies = Vec::from_iter(list.containers.iter().map(|container| {
        let token = &container.labels["cri-shim/plan"];
        rig.path(&format!("state/plans/{token}.json"))
    }));
    rig.kill_and_restart_shim().await;
    // The first pass copies each plan when it has verified its container.
    until(|| copies.iter().all(|copy| copy.exists())).await;
    (rig, list, copies)
}

/// It counts two, since only the second one's effect shows that the first one's pass has ended.
async fn work_of_two_removals(count: usize) -> Work {
    let (mut rig, mut list, copies) = node_of(count).await;
    let mut remove = async |rig: &mut Rig, index: usize| {
        let removed = list.containers.remove(0);
        rig.answer("ListContainers", &list);
        let request = field(1, removed.id.as_bytes());
        rig.relay(REMOVE, &request, b"").await;
        promptly(|| !copies[index].exists()).await;
    };
    // The first pass has written the receipts, which are kept until a later list has shown their ids.
    remove(&mut rig, 0).await;

    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).unwrap();
    for directory in DIRECTORIES {
        let events = AddWatchFlags::IN_OPEN | AddWatchFlags::IN_DELETE;
        inotify.add_watch(&rig.path(directory), events).unwrap();
    }
    let statuses_before = rig.times_asked("ContainerStatus");
    remove(&mut rig, 1).await;
    remove(&mut rig, 2).await;

    let mut work = Work {
        statuses_asked_for: rig.times_asked("ContainerStatus") - statuses_before,
        ..Work::default()
    };
    while let Ok(events) = inotify.read_events() {
        for event in events {
            if event.mask.contains(AddWatchFlags::IN_DELETE) {
                work.deleted += 1;
            } else {
                work.opened += 1;
            }
        }
    }
    work
}

#[tokio::test]
async fn a_removal_deletes_its_own_files_and_verifies_nothing() {
    let expected = Work {
        opened: 0,
        deleted: 2 * DIRECTORIES.len(),
        statuses_asked_for: 0,
    };
    assert_eq!(work_of_two_removals(25).await, expected);
    assert_eq!(work_of_two_removals(250).await, expected);
}

#[tokio::test]
async fn verification_reads_each_plan_once() {
    const COUNT: usize = 25;
    let (rig, ..) = node_of(COUNT).await;
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).unwrap();
    // Without the closes between them, the kernel would merge two opens of one file.
    let events = AddWatchFlags::IN_OPEN | AddWatchFlags::IN_CLOSE;
    let plans = inotify.add_watch(&rig.path("run/plans"), events).unwrap();
    inotify.add_watch(&rig.path("state/plans"), events).unwrap();

    rig.reload(POLICY).await;
    let mut plans_read = 0;
    let mut copies_read = 0;
    // Each container's visit ends with a look at the copy of its plan.
    promptly(|| {
        let events = inotify.read_events().unwrap_or_default();
        for event in events.iter().filter(|e| e.mask == AddWatchFlags::IN_OPEN) {
            if event.wd == plans {
                plans_read += 1;
            } else {
                copies_read += 1;
            }
        }
        copies_read >= COUNT
    })
    .await;
    assert_eq!(plans_read, COUNT);
}
