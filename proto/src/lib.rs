//! The CRI and plugin messages that cri-shim touches, and lossless editing of them.
//!
//! The structs in [`cri`] are for reading, and for building new values. They drop the fields that
//! they do not declare, so a caller's message is only ever changed through an [`Editor`].

mod arriving;
mod editor;
mod field;
mod limits;
mod plugin_codec;
mod views;

pub use arriving::Arriving;
pub use editor::Editor;
pub use field::{Field, shape};
pub use limits::{TooMuch, check_request};
pub use prost::{DecodeError, Message};

/// Messages and a client for `runtime.v1`.
pub mod cri {
    use crate::{Field, shape};

    include!(concat!(env!("OUT_DIR"), "/runtime.v1.rs"));
    include!(concat!(env!("OUT_DIR"), "/fields.rs"));
}

/// containerd's own services, which are on the same socket as its CRI.
pub mod containerd {
    pub mod content {
        pub mod v1 {
            include!(concat!(
                env!("OUT_DIR"),
                "/containerd.services.content.v1.rs"
            ));
        }
    }

    pub mod leases {
        pub mod v1 {
            include!(concat!(
                env!("OUT_DIR"),
                "/containerd.services.leases.v1.rs"
            ));
        }
    }

    pub mod snapshots {
        pub mod v1 {
            include!(concat!(
                env!("OUT_DIR"),
                "/containerd.services.snapshots.v1.rs"
            ));
        }
    }
}

/// The device plugin API, `v1beta1`.
pub mod device_plugin {
    include!(concat!(env!("OUT_DIR"), "/v1beta1.rs"));
}

/// How DRA drivers register.
pub mod plugin_registration {
    include!(concat!(env!("OUT_DIR"), "/pluginregistration.rs"));
}

/// The DRA node API, `v1`.
pub mod dra {
    include!(concat!(
        env!("OUT_DIR"),
        "/k8s.io.kubelet.pkg.apis.dra.v1.rs"
    ));

    /// A client for drivers that serve the same messages as `v1beta1`.
    pub mod v1beta1 {
        include!(concat!(
            env!("OUT_DIR"),
            "/k8s.io.kubelet.pkg.apis.dra.v1beta1.rs"
        ));
    }
}
