//! What Helm makes of the values, without a cluster. Argo CD and Flux render the chart in this way.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use cri_shim_integration::control_plane::chart;
use cri_shim_integration::process::Run;
use cri_shim_integration::tools::kubernetes;

use crate::{is_denied, mentions};

fn render(version: &str, yaml: &str) -> Result<String> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, yaml)?;
    let mut helm = Command::new(kubernetes::helm()?);
    helm.args(["template", "a", &chart(), "--kube-version", version]);
    helm.arg("--values").arg(file.path()).read()
}

pub(crate) fn are_checked_by_helm() -> Result<()> {
    let render_new = |yaml: &str| render("1.34.0", yaml).with_context(|| yaml.to_owned());
    for (yaml, words) in [
        (
            "config: {swap: {behaviour: NoSwap}}",
            "'behaviour' not allowed",
        ),
        (
            "config: {swap: {behavior: noswap}}",
            "/config/swap/behavior",
        ),
        (
            "config: {userns: {pool: 1048576-7208960}}",
            "/config/userns/pool",
        ),
        (
            "config: {userns: {pool: '1000:65536'}}",
            "must begin at 65536",
        ),
        (
            "pools: [{name: a, nodeSelector: {}, config: {userns: {pool: '65536:65536', ids_per_pod: 131072}}}]",
            "at least 131072",
        ),
        (
            "config: {userns: {auto_namespaces: [\"a') || true\"]}}",
            "/config/userns/auto_namespaces",
        ),
        ("config: {cpu: {reserved: '0,3-1'}}", "the range 3-1"),
        (
            "{apiAccess: false, config: {userns: {namespace_labels: true}}}",
            "needs apiAccess",
        ),
        (
            "config: {userns: {privileged_namespaces: [ci-a], exempt_namespaces: ['ci-*']}}",
            "has ci-a, which is exempt",
        ),
        (
            "config: {userns: {privileged_namespaces: [ci], pool: '65536:65536'}}",
            "at least 262144",
        ),
        ("rollout: {batch: 0}", "/rollout/batch"),
    ] {
        is_denied(
            render_new(yaml).map_err(|error| anyhow::anyhow!("{}", error.root_cause())),
            words,
        )?;
    }
    let digest = format!("sha256:{}", "0".repeat(64));
    for (yaml, words) in [
        ("mode: off", r#"\"mode\":\"off\""#),
        ("config: {swap: {mode: off}}", "kind: DaemonSet"),
        ("podLabels: {team: a}", r#""team":"a""#),
        ("podAnnotations: {a/b: c}", r#""a/b":"c""#),
        (
            &format!("image: {{digest: '{digest}'}}"),
            &format!("cri-shim@{digest}"),
        ),
        (
            "{tolerations: null, nodeSelector: null, config: null, door: null, metrics: null}",
            "cri-shim/not-ready",
        ),
        ("", "scopeName: PriorityClass"),
    ] {
        mentions(render_new(yaml)?, words)?;
    }

    // Argo CD never creates a Lease, and takes any difference between two renderings for drift.
    let rendered = render_new("")?;
    ensure!(rendered == render_new("")?);
    ensure!(!rendered.contains("kind: Lease") && !rendered.contains("helm.sh/hook"));
    ensure!(!render("1.29.0", "")?.contains("AdmissionPolicy"));
    Ok(())
}
