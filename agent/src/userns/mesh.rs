//! Service meshes whose CNI plugin cannot set up a pod that has a user namespace.
//!
//! Such a plugin enters only the pod's network namespace, and adds an iptables rule with
//! `--uid-owner` for its proxy. The kernel refuses that rule with EINVAL unless it comes from the
//! user namespace that owns the network namespace. A mesh's init container runs there, and works.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mesh {
    Istio,
    Linkerd,
}

impl Mesh {
    /// By the `type` of a plugin in a CNI configuration.
    pub fn of_plugin(kind: &str) -> Option<Self> {
        match kind {
            "istio-cni" => Some(Self::Istio),
            "linkerd-cni" => Some(Self::Linkerd),
            _ => None,
        }
    }

    /// By the init container that a mesh injects only where its CNI plugin is to add the rules.
    pub fn of_container(name: &str) -> Option<Self> {
        match name {
            "istio-validation" => Some(Self::Istio),
            "linkerd-network-validator" => Some(Self::Linkerd),
            _ => None,
        }
    }

    pub fn fault(self) -> &'static str {
        match self {
            Self::Istio => {
                "istio-cni before Istio 1.30 cannot add its iptables rules to a pod in a user \
                 namespace, so a pod with a sidecar does not start"
            }
            Self::Linkerd => {
                "linkerd-cni cannot add its iptables rules to a pod in a user namespace, so a \
                 meshed pod does not start"
            }
        }
    }

    pub fn way_out(self) -> &'static str {
        match self {
            Self::Istio => {
                "use Istio 1.30 with nsenter on the node, or the init container istio-init, or add \
                 the pod's namespace to [userns] exempt_namespaces"
            }
            Self::Linkerd => {
                "use the init container linkerd-init (cniEnabled: false), or add the pod's \
                 namespace to [userns] exempt_namespaces"
            }
        }
    }

    /// For a container of an isolated pod, if it shows that the pod counts on such a plugin.
    pub fn warning(container: &str) -> Option<String> {
        let mesh = Self::of_container(container)?;
        Some(format!("{}; {}", mesh.fault(), mesh.way_out()))
    }
}
