//! Turns checks into tests that share a guest. Each goes by its function's name.

use std::any::type_name_of_val;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use cri_shim_integration::guest::{Cluster, Guest, Handler, Kernel};
use cri_shim_integration::tools::{Containerd, engines, kubernetes};
use libtest_mimic::Trial;

#[derive(Default)]
pub(crate) struct Suite {
    pub(crate) node: Arc<Node>,
    pub(crate) trials: Vec<Trial>,
}

impl Suite {
    /// The checks that are added from now on get a new guest. The one before ends with its last check.
    pub(crate) fn boot(&mut self, kernel: Kernel) {
        self.node = Arc::new(Node {
            kernel,
            ..Node::default()
        });
    }

    pub(crate) fn add(
        &mut self,
        line: Containerd,
        check: impl FnOnce(&Guest) -> Result<()> + Send + 'static,
    ) {
        self.push(line, name_of(&check), |node| check(node.guest()?));
    }

    pub(crate) fn add_for(
        &mut self,
        line: Containerd,
        handler: Handler,
        check: impl FnOnce(&Guest, Handler) -> Result<()> + Send + 'static,
    ) {
        let name = format!("{}::{}", name_of(&check), handler.name());
        self.push(line, &name, move |node| check(node.guest()?, handler));
    }

    pub(crate) fn add_in_cluster(
        &mut self,
        line: Containerd,
        check: impl FnOnce(&Guest, &Cluster) -> Result<()> + Send + 'static,
    ) {
        self.push(line, name_of(&check), |node| {
            check(node.guest()?, node.cluster()?)
        });
    }

    pub(crate) fn add_in_cluster_for(
        &mut self,
        line: Containerd,
        handler: Handler,
        check: impl FnOnce(&Guest, &Cluster, Handler) -> Result<()> + Send + 'static,
    ) {
        let name = format!("{}::{}", name_of(&check), handler.name());
        self.push(line, &name, move |node| {
            check(node.guest()?, node.cluster()?, handler)
        });
    }

    fn push(
        &mut self,
        line: Containerd,
        name: &str,
        check: impl FnOnce(&Node) -> Result<()> + Send + 'static,
    ) {
        let node = Arc::clone(&self.node);
        let kernel = match node.kernel {
            Kernel::V6_12 => "",
            Kernel::V6_1 => "::linux-6.1",
        };
        let name = format!("{name}::{}{kernel}", line.to_string().replace(' ', "-"));
        self.trials.push(Trial::test(name, move || {
            let guest = node.guest().map_err(|error| format!("{error:#}"))?;
            guest
                .mark_journal()
                .and_then(|()| guest.use_containerd(line))
                .and_then(|()| check(&node))
                // The harness reports only at the end, which may be minutes away.
                .inspect_err(|error| eprintln!("{error:#}"))
                .map_err(|error| format!("{error:#}\n{}", guest.journal()).into())
        }));
    }
}

fn name_of<F>(check: &F) -> &'static str {
    type_name_of_val(check).trim_start_matches("guest::")
}

/// Starts each part when a check first asks for it, and only once, even if that fails.
#[derive(Default)]
pub(crate) struct Node {
    kernel: Kernel,
    cluster: OnceLock<Result<Cluster>>,
    guest: OnceLock<Result<Guest>>,
}

impl Node {
    pub(crate) fn guest(&self) -> Result<&Guest> {
        once(&self.guest, || {
            let [buildkitd, buildctl] = engines::buildkit()?;
            Guest::boot_on(self.kernel, &[kubernetes::kubelet()?, buildkitd, buildctl])
        })
    }

    fn cluster(&self) -> Result<&Cluster> {
        once(&self.cluster, || Cluster::start(self.guest()?))
    }
}

fn once<T>(cell: &OnceLock<Result<T>>, start: impl FnOnce() -> Result<T>) -> Result<&T> {
    let first = cell.get().is_none();
    cell.get_or_init(start).as_ref().map_err(|error| {
        if first {
            anyhow!("{error:#}")
        } else {
            anyhow!("the node did not start: see the first failure")
        }
    })
}
