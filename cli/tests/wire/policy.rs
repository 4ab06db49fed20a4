//! What the isolation policy lets through, by runtime.

use cri_shim_proto::Message;
use cri_shim_proto::cri::*;
use serde_json::json;

use crate::edits::{CREATE, POLICY, RUN, containerd, create, pod};
use crate::rig::Rig;

pub(crate) fn answer_version(rig: &Rig, name: &str, release: &str) {
    let version = VersionResponse {
        runtime_name: name.into(),
        runtime_version: release.into(),
    };
    rig.answer("Version", &version);
}

pub(crate) fn security(request: &mut RunPodSandboxRequest) -> &mut LinuxSandboxSecurityContext {
    let linux = request
        .config
        .get_or_insert_default()
        .linux
        .get_or_insert_default();
    linux.security_context.get_or_insert_default()
}

#[tokio::test]
async fn a_misspelt_annotation_is_refused() {
    let mut rig = containerd(POLICY).await;
    let annotated = |key: &str| {
        let mut request = pod("shop", &[]);
        request.config.as_mut().unwrap().annotations = [(key.into(), "auto".into())].into();
        request.encode_to_vec()
    };
    for (key, meant) in [
        ("cri-shim/user-ns", "cri-shim/userns"),
        ("cri_shim/userns", "cri-shim/userns"),
        ("cri-shim.io/userns", "cri-shim/userns"),
        ("cri-shim/swapMax", "cri-shim/swap-max"),
    ] {
        let refusal = rig.refusal(RUN, &annotated(key)).await;
        assert!(
            refusal
                .message()
                .contains(&format!("did you mean {meant}?")),
            "{refusal}"
        );
    }
    rig.relay(RUN, &annotated("example.com/cri-shim"), b"")
        .await;
}

#[tokio::test]
async fn the_nodes_network_goes_by_the_operators_word_alone() {
    let mut request = pod("tenant-a", &[]);
    security(&mut request)
        .namespace_options
        .get_or_insert_default()
        .network = NamespaceMode::Node.into();
    let request = request.encode_to_vec();
    let refusal = containerd(POLICY).await.refusal(RUN, &request).await;
    assert!(refusal.message().contains("network namespace"));

    let mut rig = containerd(POLICY).await;
    let features = Some(RuntimeFeatures {
        user_namespaces_host_network: true,
    });
    rig.answer(
        "Status",
        &StatusResponse {
            features,
            ..Default::default()
        },
    );
    rig.kill_and_restart_shim().await;
    let refusal = rig.refusal(RUN, &request).await;
    assert!(refusal.message().contains("network namespace"));

    let allowed = format!("[runtime]\nuser_namespaces_host_network = true\n{POLICY}");
    let mut rig = containerd(&allowed).await;
    assert_ne!(rig.relay(RUN, &request, b"").await, request);
}

#[tokio::test]
async fn an_images_volume_is_refused_where_it_would_belong_to_nobody() {
    for (release, is_refused) in [
        ("v2.0.6", true),
        ("v2.0.7", false),
        ("v2.1.4", true),
        ("v2.1.5", false),
    ] {
        let mut rig = containerd(POLICY).await;
        answer_version(&rig, "containerd", release);
        let info = json!({"imageSpec": {"config": {"Volumes": {"/var/lib/db": {}}}}});
        let info = [("info".into(), info.to_string())].into();
        rig.answer("ImageStatus", &ImageStatusResponse { info, image: None });
        rig.kill_and_restart_shim().await;
        let id = RunPodSandboxResponse {
            pod_sandbox_id: "pod1".into(),
        };
        rig.relay(
            RUN,
            &pod("tenant-a", &[]).encode_to_vec(),
            &id.encode_to_vec(),
        )
        .await;
        if is_refused {
            let refusal = rig.refusal(CREATE, &create("1", b"")).await;
            assert!(
                refusal.message().contains("VOLUME /var/lib/db"),
                "{refusal}"
            );
        } else {
            rig.relay(CREATE, &create("1", b""), b"").await;
        }
    }
}
