use std::fs::File;

use fastrand::Rng;
use rustix::fs::OFlags;
use tempfile::NamedTempFile;

use super::*;

const BYTES: u64 = 8;

fn open(file: &NamedTempFile, flags: OFlags) -> Arc<Description> {
    Description::open(&File::open(file).unwrap().into(), flags).unwrap()
}

fn range(owner: u64, through: u64, start: u64, end: u64, kind: Kind) -> RangeLock {
    RangeLock {
        owner: LockOwner(owner),
        pid: 1,
        span: Span { start, end },
        kind,
        through: FileHandle(through),
    }
}

/// The strongest lock on each byte, as a stranger finds it in the kernel.
fn seen_below(file: &NamedTempFile) -> Vec<Option<Kind>> {
    let stranger = open(file, OFlags::RDWR);
    let test = |byte| {
        let wanted = range(0, 0, byte, byte, Kind::Write);
        let found = LockTable::default().test(&wanted, &stranger).unwrap();
        found.map(|held| held.kind)
    };
    (0..BYTES).map(test).collect()
}

/// The kernel is the model: there each owner has a description of its own, of another file.
#[test]
fn owners_that_share_descriptions_lock_as_processes_do() {
    for seed in 0..40 {
        let mut random = Rng::with_seed(seed);
        let [file, model] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let files = [OFlags::RDONLY, OFlags::RDWR, OFlags::RDWR].map(|flags| open(&file, flags));
        let owners = [(); 3].map(|()| open(&model, OFlags::RDWR));
        let mut table = LockTable::default();
        for step in 0..200 {
            let owner = random.usize(..3);
            let through = random.usize(..3);
            let start = random.u64(..BYTES);
            let end = [random.u64(start..BYTES), LAST_BYTE][usize::from(random.u8(..5) == 0)];
            let kinds = [None, Some(Kind::Read), Some(Kind::Write)];
            let kind = kinds[random.usize(..if through == 0 { 2 } else { 3 })];
            let span = Span { start, end };
            let expected = span.lock(&owners[owner].fd, kind);
            let actual = match kind {
                None => table.unlock(LockOwner(owner as u64), span),
                Some(kind) => {
                    let wanted = range(owner as u64, through as u64, start, end, kind);
                    let in_the_way = table.test(&wanted, &files[through]).unwrap();
                    assert_eq!(in_the_way.is_some(), expected.is_err());
                    table.lock(wanted, &files[through])
                }
            };
            assert_eq!(actual, expected, "seed {seed}, step {step}");
            assert_eq!(seen_below(&file), seen_below(&model), "seed {seed}");
        }
    }
}

#[test]
fn a_late_release_spares_the_lock_of_a_new_file_with_the_same_owner_id() {
    let file = NamedTempFile::new().unwrap();
    let mut table = LockTable::default();
    for (through, end) in [(1, 3), (2, 1)] {
        let wanted = range(7, through, 0, end, Kind::Write);
        table.lock(wanted, &open(&file, OFlags::RDWR)).unwrap();
    }
    table.release(FileHandle(1));
    let held = Some(Kind::Write);
    assert_eq!(seen_below(&file)[..4], [held, held, None, None]);
}

#[test]
fn io_goes_through_the_description_that_holds_the_callers_lock() {
    let file = NamedTempFile::new().unwrap();
    let locked = open(&file, OFlags::RDWR);
    let mut table = LockTable::default();
    table.lock(range(7, 1, 0, 3, Kind::Write), &locked).unwrap();
    let is_guarded = |owner: Option<u64>, through| {
        let owner = owner.map(LockOwner);
        let found = table.guarding(owner, FileHandle(through), Span::at(0, 1), Kind::Write);
        found.is_some_and(|found| Arc::ptr_eq(&found, &locked))
    };
    assert!(is_guarded(Some(7), 2), "the process, through another file");
    assert!(is_guarded(Some(8), 1), "the file of an OFD lock");
    assert!(is_guarded(None, 2), "the page cache");
    assert!(!is_guarded(Some(8), 2), "another process");
}
