//! Derives a pod's facts from its manifest, by the API server's and the kubelet's rules.

use std::path::{Path, PathBuf};

use super::{Amounts, Container, Pod, Resources, Spec, Status, Volume, VolumeMount, is_static};
use crate::pods::{ContainerFacts, PodFacts, Role};
use crate::qos::Qos;

const CRITICAL_PRIORITY: i64 = 2_000_000_000;
const CRITICAL_CLASSES: [&str; 2] = ["system-cluster-critical", "system-node-critical"];

impl Resources {
    /// The API server fills in a missing request with the limit.
    fn requests(self) -> Amounts {
        Amounts {
            cpu: self.requests.cpu.or(self.limits.cpu),
            memory: self.requests.memory.or(self.limits.memory),
        }
    }

    fn amounts(self) -> [[u64; 2]; 2] {
        [self.requests(), self.limits].map(|a| [a.cpu, a.memory].map(Option::unwrap_or_default))
    }

    fn is_set(self) -> bool {
        self.amounts() != [[0; 2]; 2]
    }

    fn is_guaranteed(self) -> bool {
        let [requests, limits] = self.amounts();
        requests == limits && !limits.contains(&0)
    }
}

impl Container {
    fn keeps_running(&self) -> bool {
        self.restart_policy.as_deref() == Some("Always")
    }
}

impl Spec {
    /// Two mounts can spell one path in two ways, and a request does not say which is which.
    fn claims_of(&self, container: &Container) -> Vec<PathBuf> {
        let is_claim =
            |mount: &&VolumeMount| self.volume(&mount.name).is_some_and(Volume::is_claim);
        let path = |mount: &VolumeMount| Path::new("/").join(&mount.mount_path);
        let (claims, others): (Vec<_>, Vec<_>) = container.volume_mounts.iter().partition(is_claim);
        let others = Vec::from_iter(others.into_iter().map(path));
        let claims = claims.into_iter().map(path);
        claims.filter(|claim| !others.contains(claim)).collect()
    }

    /// The most that the containers request at any one time; `None` if none has a request.
    fn peak(&self, amount: fn(Amounts) -> Option<u64>) -> Option<u64> {
        let init = self.init_containers.iter().map(|c| (c, c.keeps_running()));
        let mut running = 0_u64;
        let mut peak = None;
        for (container, stays) in init.chain(self.containers.iter().map(|c| (c, true))) {
            if let Some(request) = amount(container.resources.requests()) {
                let together = running.saturating_add(request);
                peak = peak.max(Some(together));
                if stays {
                    running = together;
                }
            }
        }
        peak
    }
}

impl Status {
    /// The kubelet has put off or turned down what the spec now asks.
    fn is_resize_pending(&self) -> bool {
        let mut conditions = self.conditions.iter();
        conditions.any(|condition| condition.r#type == "PodResizePending")
    }

    fn allocated_to(&self, container: &Container) -> Option<Amounts> {
        let regular = self.container_statuses.iter();
        let mut statuses = regular.chain(&self.init_container_statuses);
        let status = statuses.find(|status| status.name == container.name)?;
        status.allocated_resources
    }
}

impl Pod {
    fn qos(&self) -> Qos {
        let containers = self
            .spec
            .init_containers
            .iter()
            .chain(&self.spec.containers);
        let mut deciding: Vec<Resources> = containers.map(|c| c.resources).collect();
        if self.spec.resources.is_set() {
            // A missing request of the pod is its containers', and failing that its limit.
            let mut own = self.spec.resources;
            own.requests.cpu = own.requests.cpu.or(self.spec.peak(|a| a.cpu));
            own.requests.memory = own.requests.memory.or(self.spec.peak(|a| a.memory));
            deciding = vec![own];
        }
        if !deciding.iter().any(|resources| resources.is_set()) {
            Qos::BestEffort
        } else if deciding.iter().all(|resources| resources.is_guaranteed()) {
            Qos::Guaranteed
        } else {
            Qos::Burstable
        }
    }

    /// The pod's own limit binds the containers that have none.
    pub fn memory_limit(&self) -> Option<u64> {
        self.spec.resources.limits.memory
    }

    fn is_settled(&self) -> bool {
        let has_its_requests = |container: &Container| {
            let allocated = self.status.allocated_to(container);
            allocated.is_none_or(|allocated| allocated == container.resources.requests())
        };
        self.status.is_resize_pending() || self.spec.all_containers().all(has_its_requests)
    }

    fn container_facts(&self, container: &Container, role: Role) -> ContainerFacts {
        let requests = match self.status.allocated_to(container) {
            Some(allocated) if self.status.is_resize_pending() => allocated,
            _ => container.resources.requests(),
        };
        ContainerFacts {
            name: container.name.clone(),
            role: match role {
                Role::Init if container.keeps_running() => Role::Sidecar,
                role => role,
            },
            memory_request: requests.memory.unwrap_or_default(),
            memory_limit: container.resources.limits.memory.filter(|&limit| limit > 0),
            cpu_millis: requests.cpu.unwrap_or_default(),
            claims: self.spec.claims_of(container),
        }
    }

    pub fn facts(&self) -> PodFacts {
        let Self { spec, status, .. } = self;
        let mut containers = Vec::with_capacity(spec.all_containers().count());
        for (list, role) in [
            (&spec.init_containers, Role::Init),
            (&spec.containers, Role::Regular),
            (&spec.ephemeral_containers, Role::Ephemeral),
        ] {
            containers.extend(list.iter().map(|each| self.container_facts(each, role)));
        }
        let class = spec.priority_class_name.as_deref().unwrap_or_default();
        PodFacts {
            qos: status.qos_class.unwrap_or_else(|| self.qos()),
            critical: is_static(&self.metadata.annotations)
                || spec.priority >= Some(CRITICAL_PRIORITY)
                || CRITICAL_CLASSES.contains(&class),
            has_pod_resources: spec.resources.is_set(),
            settled: self.is_settled(),
            containers,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn facts(spec: Value, status: Value) -> PodFacts {
        let pod = json!({"spec": spec, "status": status});
        serde_json::from_value::<Pod>(pod).unwrap().facts()
    }

    #[test]
    fn the_class_is_the_one_that_the_api_server_would_give() {
        let both = json!({"limits": {"cpu": 1, "memory": "1Gi"}});
        let less = json!({"requests": {"cpu": 0.5}, "limits": both["limits"]});
        let none = json!({"requests": {"cpu": "0", "example.com/gpu": 1}});
        for (pod, init, app, qos) in [
            (&none, &none, &none, Qos::BestEffort),
            (&none, &both, &both, Qos::Guaranteed),
            (&none, &none, &both, Qos::Burstable),
            (&none, &both, &less, Qos::Burstable),
            (&both, &Value::Null, &Value::Null, Qos::Guaranteed),
            (&both, &none, &less, Qos::Burstable),
        ] {
            let spec = json!({
                "resources": pod,
                "initContainers": [{"name": "init", "resources": init}],
                "containers": [{"name": "app", "resources": app}],
            });
            assert_eq!(facts(spec.clone(), Value::Null).qos, qos, "{spec}");
        }
    }

    #[test]
    fn init_containers_and_sidecars_count_toward_a_pods_own_request() {
        for (restart_policy, init, app, qos) in [
            (None, Some("500m"), None, Qos::Burstable),
            (None, Some("1"), Some("500m"), Qos::Guaranteed),
            (None, Some("500m"), Some("500m"), Qos::Burstable),
            (Some("Always"), Some("500m"), Some("500m"), Qos::Guaranteed),
        ] {
            let [init, app] = [init, app].map(|cpu| json!({"requests": {"cpu": cpu}}));
            let spec = json!({
                "resources": {"limits": {"cpu": 1, "memory": "1Gi"}},
                "initContainers": [{"restartPolicy": restart_policy, "resources": init}],
                "containers": [{"resources": app}],
            });
            assert_eq!(facts(spec.clone(), Value::Null).qos, qos, "{spec}");
        }
    }

    #[test]
    fn a_path_is_a_claims_only_if_no_other_volume_is_mounted_there() {
        let volumes = json!([
            {"name": "claim", "persistentVolumeClaim": {"claimName": "db"}},
            {"name": "scratch", "ephemeral": {}},
            {"name": "node", "hostPath": {"path": "/srv"}, "persistentVolumeClaim": null},
        ]);
        let mounts = [
            ("claim", "a/"),
            ("scratch", "/b"),
            ("node", "/c"),
            ("claim", "/d"),
            ("node", "d/"),
        ]
        .map(|(name, path)| json!({"name": name, "mountPath": path}));
        let spec = json!({"volumes": volumes, "containers": [{"volumeMounts": mounts}]});
        let app = &facts(spec, Value::Null).containers[0];
        assert_eq!(
            ["/a", "/b", "/c", "/d"].map(|path| app.has_claim_at(path)),
            [true, true, false, false]
        );
    }

    #[test]
    fn a_resize_counts_unless_the_kubelet_has_put_it_off() {
        let app = json!({"name": "app", "resources": {"requests": {"memory": "2Ki"}}});
        for (condition, allocated, expected) in [
            ("Ready", "2Ki", (2048, true)),
            ("Ready", "1Ki", (2048, false)),
            ("PodResizePending", "1Ki", (1024, true)),
        ] {
            let status = json!({
                "conditions": [{"type": condition}],
                "containerStatuses": [{"name": "app", "allocatedResources": {"memory": allocated}}],
            });
            let pod = facts(json!({"containers": [app]}), status);
            assert_eq!((pod.containers[0].memory_request, pod.settled), expected);
        }
    }
}
