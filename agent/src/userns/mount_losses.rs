//! What a container cannot do with a volume because it is in a user namespace.

pub struct Volume<'a> {
    /// In the container.
    pub path: &'a str,
    /// It has `mountPropagation`, and its files show their own owners.
    pub is_mapped_and_propagates: bool,
    /// It is a directory or a program, on a mount that the node has made `noexec`.
    pub forbids_programs: bool,
}

impl Volume<'_> {
    /// runc takes `noexec` off a plain pod's mounts, and the kernel locks it in a user namespace.
    /// A mount that propagates arrives as it is on the node, without the volume's id mapping.
    pub fn losses(&self, is_runc: bool) -> Vec<String> {
        let (path, mut losses) = (self.path, Vec::new());
        if self.forbids_programs && is_runc {
            losses.push(format!(
                "running programs from {path}, which the node has mounted noexec"
            ));
        }
        if self.is_mapped_and_propagates {
            losses.push(format!(
                "owning the files of what the node mounts below {path} later, until it restarts"
            ));
        }
        losses
    }
}
