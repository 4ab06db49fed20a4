//! The kernel's NFS server in the guest, and PostgreSQL's files for it.

use anyhow::Result;

use super::Guest;

pub const POSTGRES_BIN: &str = "/usr/lib/postgresql/17/bin";

/// Exports a new directory that is open to all, on loopback, and returns its path.
pub fn export(guest: &Guest, name: &str, squashes_root: bool) -> Result<String> {
    let (path, squash) = (
        format!("/srv/nfs/{name}"),
        if squashes_root {
            "root_squash"
        } else {
            "no_root_squash"
        },
    );
    // Without a short grace period, the first open and the first lock would wait 90 s.
    let start = "systemctl is-active nfs-server || { printf '[nfsd]\\ngrace-time=10\\nlease-time=90\\n' >/etc/nfs.conf; modprobe -a nfsd fuse; systemctl start rpcbind rpc-statd nfs-server; }";
    guest.run(&["sh", "-c", start])?;
    guest.run(&["install", "--directory", "--mode=777", &path])?;
    guest.run(&[
        "exportfs",
        "-o",
        &format!("rw,sync,no_subtree_check,{squash}"),
        &format!("127.0.0.1:{path}"),
    ])?;
    Ok(path)
}

/// Makes `dir` an empty PostgreSQL cluster of the user 999, which trusts every client.
pub fn new_database(guest: &Guest, dir: &str) -> Result<()> {
    let script = r#"cp -a /var/lib/postgresql/template "$0" && echo 'host all all all trust' >>"$0/pg_hba.conf" && chown -R 999:999 "$0""#;
    guest.run(&["sh", "-c", script, dir]).map(drop)
}
