//! What `stat` says of a file of the node.

use cri_shim_cdi::NodeKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileStatus {
    /// `None` if it is no device.
    pub device: Option<DeviceNumber>,
    pub uid: u32,
    pub gid: u32,
    /// Without the file's type.
    pub mode: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceNumber {
    pub kind: NodeKind,
    pub major: i64,
    pub minor: i64,
}
