//! The guest's kernel hides a process's mappings while `execve` closes its files. The host's may not.

use anyhow::Result;
use cri_shim_integration::guest::Guest;

use crate::layer_rights::{FIRST_HOST_ID, serve};

pub(crate) fn a_locks_holder_starts_a_program(guest: &Guest) -> Result<()> {
    let shell = |script: &str| guest.run(&["sh", "-ec", script]);
    shell("modprobe fuse; mkdir /mnt/exec; mount -t tmpfs test /mnt/exec")?;
    let (dir, id) = (serve(guest, "exec", "/mnt/exec")?, FIRST_HOST_ID + 1000);
    let steps = format!("open write {dir}/file,grow,lock flock,spawn,map write,spawn");
    let answers = shell(&format!("echo '{steps}' | tr , '\\n' | file-user -id {id}"))?;
    assert_eq!(Vec::from_iter(answers.lines()), ["ok"; 6]);
    shell(&format!("umount --lazy {dir} /mnt/exec")).map(drop)
}
