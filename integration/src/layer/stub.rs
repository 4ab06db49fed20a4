//! A FUSE server with one directory, which can hang in the middle of a request. The directory
//! has only the file `full`, on which `fsync` fails with ENOSPC and `close` with EDQUOT.
//!
//! A stopped process cannot stand in for that: a caller can be killed until its request is read.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::libc::{EDQUOT, ENOENT, ENOSPC, ENOSYS, O_NONBLOCK, S_IFDIR, S_IFREG};
use nix::mount::{MsFlags, mount};

use crate::host::Node;
use crate::wait;

pub const LOOKUP: u32 = 1;
pub const STATFS: u32 = 17;
pub const GETATTR: u32 = 3;
const OPEN: u32 = 14;
const FSYNC: u32 = 20;
const FLUSH: u32 = 25;
const INIT: u32 = 26;
/// FORGET, INTERRUPT and BATCH_FORGET.
const UNANSWERED: [u32; 3] = [2, 36, 42];
/// Not 1, which the kernel assumes until it has asked.
const ROOT_INODE: u64 = 42;
/// Also its node id.
const FILE_INODE: u64 = 43;

/// Dropping it is the server's death: its mount then gives ENOTCONN.
pub struct Stub(Arc<Mutex<Server>>);

struct Server {
    device: File,
    held_opcode: Option<u32>,
    /// The opcode of each request that waits, and its reply.
    waiting: Vec<(u32, Vec<u8>)>,
}

impl Stub {
    /// mountinfo shows the type `fuse`, and `source`.
    pub fn mount(node: &Node, dir: &Path, source: &str, flags: MsFlags) -> Result<Self> {
        fs::create_dir_all(dir)?;
        let mut options = File::options();
        options.read(true).write(true).custom_flags(O_NONBLOCK);
        let device = options.open("/dev/fuse")?;
        let fd = device.as_raw_fd();
        let options = format!("fd={fd},rootmode=40000,user_id=0,group_id=0,allow_other");
        node.enter(|| {
            Ok(mount(
                Some(source),
                dir,
                Some("fuse"),
                flags,
                Some(&*options),
            )?)
        })?;
        let stub = Self(Arc::new(Mutex::new(Server {
            device,
            held_opcode: None,
            waiting: Vec::new(),
        })));
        let server = Arc::downgrade(&stub.0);
        thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while let Some(()) = (server.upgrade()).map(|server| lock(&server).serve(&mut buffer)) {
                thread::sleep(Duration::from_millis(2));
            }
        });
        Ok(stub)
    }

    /// Requests of this kind are read and not answered, until another kind or `None` is given.
    pub fn hold(&self, opcode: Option<u32>) {
        lock(&self.0).held_opcode = opcode;
    }

    pub fn held(&self) -> usize {
        lock(&self.0).waiting.len()
    }

    pub fn await_held(&self) -> Result<()> {
        wait::until("a request to hang", Duration::from_secs(30), || {
            ensure!(self.held() > 0, "there is none");
            Ok(())
        })
    }
}

fn lock(server: &Mutex<Server>) -> MutexGuard<'_, Server> {
    server.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Server {
    fn serve(&mut self, buffer: &mut [u8]) {
        while let Ok(length) = self.device.read(buffer) {
            let opcode = u32::from_ne_bytes(std::array::from_fn(|index| buffer[4 + index]));
            if !UNANSWERED.contains(&opcode) {
                self.waiting
                    .push((opcode, reply(opcode, &buffer[..length])));
            }
        }
        self.waiting.retain(|(opcode, reply)| {
            let is_held = self.held_opcode == Some(*opcode);
            if !is_held {
                // It fails if the caller has gone.
                let _ = self.device.write_all(reply);
            }
            is_held
        });
    }
}

/// The layouts are those of `linux/fuse.h`.
fn reply(opcode: u32, request: &[u8]) -> Vec<u8> {
    let mut message = [0; 144];
    let mut put = |at: usize, bytes: &[u8]| message[at..at + bytes.len()].copy_from_slice(bytes);
    let (error, length): (i32, u8) = match opcode {
        INIT => {
            put(16, &7_u32.to_ne_bytes());
            put(20, &31_u32.to_ne_bytes());
            (0, 80)
        }
        GETATTR => {
            let (inode, kind) = if request[16..24] == FILE_INODE.to_ne_bytes() {
                (FILE_INODE, S_IFREG)
            } else {
                (ROOT_INODE, S_IFDIR)
            };
            put(32, &inode.to_ne_bytes());
            put(92, &(kind | 0o777).to_ne_bytes());
            put(96, &2_u32.to_ne_bytes());
            (0, 120)
        }
        STATFS => (0, 96),
        LOOKUP if request[40..] == *b"full\0" => {
            put(16, &FILE_INODE.to_ne_bytes());
            put(56, &FILE_INODE.to_ne_bytes());
            put(116, &(S_IFREG | 0o777).to_ne_bytes());
            put(120, &1_u32.to_ne_bytes());
            (0, 144)
        }
        LOOKUP => (ENOENT, 16),
        OPEN => (0, 32),
        FSYNC => (ENOSPC, 16),
        FLUSH => (EDQUOT, 16),
        _ => (ENOSYS, 16),
    };
    put(0, &u32::from(length).to_ne_bytes());
    put(4, &(-error).to_ne_bytes());
    put(8, &request[8..16]);
    message[..length.into()].to_vec()
}
