//! Which pods are isolated, and where their host ids come from.

use cri_shim_proto::cri::NamespaceMode;

use super::admission::{Abilities, Security};
use super::high_ids::Allocator;
use super::id_range::{HostIdsRequest, IDS_PER_POD, IdRange};
use super::labels::Coverage;
use super::namespaces::Reason;
use super::sysctls::{self, ALL_GROUPS, DOMAIN_NAME, PING_GROUP_RANGE};
use super::{ANNOTATION, IdMapping, needs_wrapper};
use crate::decide::SandboxDecision;
use crate::facts::{Decided, Facts};
use crate::pod::Pod;
use crate::policy::{Feature, Mode, Policy, Userns};
use crate::runtime::Family;
use crate::sandbox::sent_mapping;
use crate::{Labels, Refusal};

impl Policy {
    /// Why a pod of this namespace and these annotations is isolated, or would be but for an audit.
    pub fn reason_to_isolate(
        &self,
        namespace: &str,
        annotations: &Labels,
    ) -> Result<Option<Reason>, Refusal> {
        let annotation = annotations.get(ANNOTATION).map(String::as_str);
        Reason::of(self.coverage(namespace).is_some(), annotation)
    }
}

impl Userns {
    /// It stands for a range that is not assigned. From the inside they are all alike.
    fn any_range(&self, namespace: &str) -> IdRange {
        let first = self
            .pool
            .map_or(IDS_PER_POD, |pool| pool.mapping().uids[0].host);
        let fallback =
            || IdRange::new(IDS_PER_POD.into(), IDS_PER_POD.into()).expect("it is a range");
        IdRange::new(first.into(), self.ids_for(namespace).into()).unwrap_or_else(|_| fallback())
    }

    fn allocator(&self, namespace: &str) -> Allocator {
        let key = if self.allows_privileged(namespace) {
            "privileged_ids_per_pod"
        } else {
            "ids_per_pod"
        };
        Allocator::Shim {
            pool: self.pool,
            key,
        }
    }
}

impl Pod {
    /// Why it must be isolated, where isolation is enforced.
    pub(super) fn reason_to_isolate(&self) -> Result<Option<Reason>, Refusal> {
        let annotation = self.config.annotations.get(ANNOTATION);
        Reason::of(self.is_under_policy(), annotation.map(String::as_str))
    }

    pub fn coverage(&self) -> Option<Coverage> {
        self.policy.coverage(self.config.namespace())
    }

    /// As opposed to a pod that has only asked for a user namespace.
    pub(super) fn is_under_policy(&self) -> bool {
        self.coverage() == Some(Coverage::Enforce)
    }

    /// Whether its user namespace is the shim's doing, and not only its own wish to the kubelet.
    pub fn is_isolated_by_shim(&self) -> bool {
        self.sandbox.range.is_some() || self.is_under_policy()
    }

    pub(crate) fn is_isolation_audited(&self) -> bool {
        self.policy.mode_of(Feature::Userns) == Mode::Audit
            || self.coverage() == Some(Coverage::Audit)
    }

    /// The same pod with a range, if it lacks one only because isolation is audited.
    pub fn if_isolation_were_enforced(&self) -> Option<Self> {
        let reason = self
            .policy
            .reason_to_isolate(self.config.namespace(), &self.config.annotations);
        let would_get_one = self.is_isolation_audited()
            && !self.sandbox.has_user_namespace()
            && matches!(reason, Ok(Some(_)));
        would_get_one.then(|| {
            let mut pod = self.clone();
            pod.sandbox.range = Some(self.policy.userns.any_range(self.config.namespace()));
            pod
        })
    }

    pub fn allocator(&self) -> Allocator {
        match self.sandbox.range {
            Some(_) => self.policy.userns.allocator(self.config.namespace()),
            None => Allocator::Kubelet,
        }
    }
}

pub(crate) fn decide(pod: &Pod, facts: &Facts) -> Decided<SandboxDecision> {
    let kubelets = sent_mapping(pod.config.namespace_options());
    let abilities = Abilities::of(pod);
    let security = Security::of_sandbox(&pod.config);
    match pod.reason_to_isolate()? {
        Some(reason) => abilities.admit_pod(&security, kubelets.is_some(), reason)?,
        // A runtime that we don't know may well honour the kubelet's request.
        None if kubelets.is_none() || pod.runtime.family == Family::Other => {
            return Ok(SandboxDecision::default());
        }
        None => abilities.require_user_namespaces()?,
    }

    let userns = &pod.policy.userns;
    if let Some(kubelets) = kubelets {
        security.check_ids(&kubelets, Allocator::Kubelet)?;
        let mut decision = SandboxDecision {
            host_ids: Some(HostIdsRequest::of_kubelet(
                pod.key(),
                &kubelets,
                userns.pool,
            )),
            ..SandboxDecision::default()
        };
        if pod.is_under_policy() {
            check_domain_name(pod)?;
            decision.drops_privileged = pod.config.is_privileged();
            decision.ping_group_range = ping_group_range(pod, &kubelets);
        }
        return Ok(decision);
    }

    let pool = userns.pool.ok_or_else(no_pool)?;
    let namespace = pod.config.namespace();
    // A pod keeps its size when `ids_per_pod` changes.
    let earlier = facts.earlier_range(&pod.key())?;
    let mapping = earlier
        .unwrap_or_else(|| userns.any_range(namespace))
        .mapping();
    security.check_ids(&mapping, userns.allocator(namespace))?;
    check_domain_name(pod)?;
    Ok(SandboxDecision {
        host_ids: Some(HostIdsRequest::of_pool(
            pod.key(),
            pool,
            userns.ids_for(namespace),
        )),
        // One privileged container, such as that of `kubectl debug`, makes the kubelet ask for
        // this. The runtime never sees such a container, and the pod's others must still run.
        drops_privileged: pod.config.is_privileged(),
        ping_group_range: ping_group_range(pod, &mapping),
    })
}

fn no_pool() -> Refusal {
    Refusal::failed_precondition("it needs a user namespace, and no host ids are set aside").way_out(
        "add a line such as pool = \"1048576:7208960\" under [userns] in cri-shim's configuration",
    )
}

fn check_domain_name(pod: &Pod) -> Result<(), Refusal> {
    let has_wrapper = pod.runtime.wrapper(&pod.sandbox.handler).is_some() || pod.has_wrapper;
    if pod.config.sysctl(DOMAIN_NAME).is_some()
        && pod.runtime.family == Family::Containerd
        && !has_wrapper
    {
        return Err(needs_wrapper(
            "its sysctl kernel.domainname must be set in another way",
        ));
    }
    Ok(())
}

/// The sandbox's value, where it must be another than the one that was sent.
fn ping_group_range(pod: &Pod, mapping: &IdMapping) -> Option<String> {
    let options = pod.config.namespace_options();
    let has_own_network = options.is_none_or(|options| options.network() != NamespaceMode::Node);
    let by_default = (pod.runtime.allows_ping && has_own_network).then_some(ALL_GROUPS);
    let wanted = pod.config.sysctl(PING_GROUP_RANGE).or(by_default)?;
    sysctls::ping_group_range(wanted, &mapping.gids)
}

#[cfg(test)]
mod tests {
    use cri_shim_proto::cri::Int64Value;

    use super::*;
    use crate::testing::{Case, KUBELETS_RANGE, POOL, range};

    fn from_pool(case: &Case) -> Option<HostIdsRequest> {
        let request = HostIdsRequest::of_pool(case.pod.key(), range(POOL), IDS_PER_POD);
        Some(request)
    }

    fn refusal(case: &Case) -> String {
        case.decide_sandbox().unwrap_err().to_string()
    }

    #[test]
    fn a_pod_is_isolated_by_its_namespace_or_by_its_own_wish() {
        for (is_covered, is_exempt, has_opted_in, mode, is_isolated) in [
            (true, false, false, Mode::Enforce, true),
            (true, true, false, Mode::Enforce, false),
            (true, true, true, Mode::Enforce, true),
            (false, false, true, Mode::Enforce, true),
            (false, false, false, Mode::Enforce, false),
            (true, false, true, Mode::Audit, false),
            (true, false, true, Mode::Off, false),
        ] {
            let mut case = Case::plain();
            let userns = &mut case.pod.policy.userns;
            userns.mode = Some(mode);
            userns
                .auto_namespaces
                .extend(is_covered.then(|| "ten*".into()));
            userns
                .exempt_namespaces
                .extend(is_exempt.then(|| "tenant".into()));
            let annotation = has_opted_in.then(|| (ANNOTATION.into(), "auto".into()));
            case.pod.config.annotations.extend(annotation);
            assert_eq!(
                case.decide_sandbox().unwrap().host_ids,
                from_pool(&case).filter(|_| is_isolated),
                "{is_covered} {is_exempt} {has_opted_in} {mode:?}"
            );
        }
    }

    #[test]
    fn the_kubelets_ids_stand_and_need_no_pool() {
        let mut case = Case::isolated().with_kubelets_ids();
        case.pod.policy.userns.pool = None;
        let kubelets = range(KUBELETS_RANGE).mapping();
        let request = HostIdsRequest::of_kubelet(case.pod.key(), &kubelets, None);
        assert_eq!(case.decide_sandbox().unwrap().host_ids, Some(request));

        let mut case = Case::isolated();
        case.pod.policy.userns.pool = None;
        assert!(refusal(&case).contains("no host ids are set aside"));
    }

    #[test]
    fn a_runtime_that_would_ignore_the_namespace_is_refused_unless_it_is_unknown() {
        let asks = || Case::plain().with_kubelets_ids();
        assert!(refusal(&asks().on("containerd", "1.6.20")).contains("as host root"));
        let unknown = asks().on("docker", "27.0.0");
        assert_eq!(unknown.decide_sandbox(), Ok(SandboxDecision::default()));
        assert!(refusal(&Case::isolated().on("docker", "27.0.0")).contains("as host root"));
    }

    #[test]
    fn a_pod_keeps_the_size_of_its_earlier_range() {
        let mut case = Case::isolated();
        case.sandbox_context().run_as_user = Some(Int64Value { value: 70_000 });
        assert!(refusal(&case).contains("ids_per_pod = 131072"));
        case.node.earlier_range = Some(range("1048576:131072"));
        case.decide_sandbox().unwrap();
    }

    #[test]
    fn a_privileged_sandbox_runs_without_its_privilege() {
        for mut case in [Case::isolated(), Case::isolated().with_kubelets_ids()] {
            case.sandbox_context().privileged = true;
            assert!(case.decide_sandbox().unwrap().drops_privileged);
        }
    }

    #[test]
    fn sysctls_are_fitted_to_the_namespace() {
        let mut case = Case::isolated();
        case.runtime().allows_ping = true;
        let groups = case.decide_sandbox().unwrap().ping_group_range;
        assert_eq!(groups.as_deref(), Some("0 65535"));

        let linux = case.pod.config.linux.get_or_insert_default();
        linux.sysctls.insert(DOMAIN_NAME.into(), "example".into());
        assert!(refusal(&case).contains("kernel.domainname"));
        case.with_wrapper().decide_sandbox().unwrap();
    }

    /// A pod of the namespace `tenant` that has no sandbox yet.
    fn labelled(mode: Mode, is_matched: bool, label: Option<Coverage>) -> Case {
        let mut case = Case::plain();
        let mut policy = case.pod.policy.clone();
        policy.userns.mode = Some(mode);
        policy.userns.auto_namespaces = Vec::from_iter(is_matched.then(|| "ten*".into()));
        let labels = label.map(|label| ("tenant".into(), label));
        policy.labelled = std::sync::Arc::new(labels.into_iter().collect());
        case.pod.policy = policy.for_namespace("tenant");
        case
    }

    fn gets_ids(pod: &Pod) -> bool {
        let facts = Facts {
            earlier_range: Some(None),
            ..Facts::default()
        };
        crate::decide::sandbox(pod, &facts)
            .unwrap()
            .host_ids
            .is_some()
    }

    #[test]
    fn a_label_adds_to_the_patterns_and_weakens_nothing() {
        let audit = Some(Coverage::Audit);
        let enforce = Some(Coverage::Enforce);
        for (mode, is_matched, label, expected) in [
            (Mode::Audit, false, enforce, enforce),
            (Mode::Audit, true, enforce, enforce),
            (Mode::Audit, false, audit, audit),
            (Mode::Enforce, false, audit, audit),
            (Mode::Enforce, true, audit, enforce),
            (Mode::Enforce, false, None, None),
            (Mode::Off, true, enforce, None),
        ] {
            let pod = labelled(mode, is_matched, label).pod;
            let case = format!("{mode:?} {is_matched} {label:?}");
            assert_eq!(gets_ids(&pod), expected == enforce, "{case}");
            assert_eq!(gets_ids(&pod.as_enforced()), expected.is_some(), "{case}");
            assert_eq!(
                pod.policy.has_any_in(Mode::Audit),
                expected == audit,
                "{case}"
            );
        }
    }

    #[test]
    fn a_label_neither_overrides_an_exemption_nor_undoes_a_pods_own_wish() {
        let mut exempt = labelled(Mode::Enforce, false, Some(Coverage::Enforce)).pod;
        exempt.policy.userns.exempt_namespaces.push("tenant".into());
        assert!(!gets_ids(&exempt));
        let mut asking = labelled(Mode::Enforce, false, Some(Coverage::Audit)).pod;
        asking
            .config
            .annotations
            .insert(ANNOTATION.into(), "auto".into());
        assert!(gets_ids(&asking));
    }
}
