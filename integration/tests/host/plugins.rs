//! Without a kubelet, the shim hosts a device plugin written on Kubernetes' own types.

use std::collections::BTreeSet;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Result, ensure};
use cri_shim_integration::host::{Crictl, Node, Service};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::wait;

use crate::{CRIO, Suite, V1_6, V1_7, V2, assert_mentions, failure};

pub(crate) fn register(suite: &mut Suite) {
    suite.add(
        the_whole_response_is_applied,
        &[V1_6, V1_7.with_wrapper(), V2, CRIO],
    );
    suite.add(parallel_creates_share_no_device, &[V1_7]);
    suite.add(devices_outlast_restarts_and_end_with_their_pod, &[V1_7]);
    suite.add(a_failed_create_frees_its_devices, &[V1_7]);
    suite.add(a_request_that_nothing_hosts_is_refused, &[V1_7]);
}

pub(crate) fn host_plugin(node: &mut Node) -> Result<Service> {
    fs::create_dir(node.path("gpu"))?;
    fs::write(node.path("gpu/version"), "7")?;
    node.set_policy(&format!(
        "[hosting]\ndevice_plugin_dir = {:?}",
        node.path("plugins")
    ))?;
    node.start_device_plugin()
}

pub(crate) fn app(gpus: u8) -> Container {
    Container::new("app").annotation("cri-shim/devices", &format!("example.com/gpu={gpus}"))
}

/// The nodes `/dev/gpu*` that a container can read.
pub(crate) fn gpus(crictl: &Crictl, id: &str) -> Result<String> {
    let script = "cd /dev; echo $(for n in gpu*; do head -c 1 $n >null 2>&1 && echo $n; done)";
    crictl.exec(id, script)
}

fn the_whole_response_is_applied(node: &mut Node) -> Result<()> {
    let plugin = host_plugin(node)?;
    let (direct, shim) = (node.direct(), node.shim());
    assert_eq!(
        gpus(&direct, &direct.launch(&Pod::new("web"), &app(2))?)?,
        ""
    );

    let id = shim.launch(&Pod::new("web"), &app(2))?;
    assert_eq!(gpus(&shim, &id)?, "gpu2 gpu3", "the plugin prefers these");
    assert_mentions(&shim.proc_file(&id, "environ")?, &["GPUS=gpu2,gpu3\0"]);
    assert_eq!(
        shim.exec(&id, "head -c 4 /dev/ctl | wc -c; cat /opt/gpu/version")?,
        "4\n7"
    );
    assert_mentions(
        &failure(shim.exec(&id, "touch /opt/gpu/new")),
        &["Read-only"],
    );
    assert_eq!(
        shim.status(&id)?["annotations"]["example.com/gpus"],
        "gpu2,gpu3"
    );
    assert!(
        plugin
            .output()
            .ends_with("Allocate gpu2,gpu3\nPreStartContainer gpu2,gpu3\n")
    );

    // A pod's annotations are its author's, and grant nothing.
    let pod = Pod::new("web").annotation("cri-shim/devices", "example.com/gpu=1");
    assert_eq!(
        gpus(&shim, &shim.launch(&pod, &Container::new("app"))?)?,
        ""
    );
    Ok(())
}

fn parallel_creates_share_no_device(node: &mut Node) -> Result<()> {
    let _plugin = host_plugin(node)?;
    let shim = node.shim();
    let pods = (0..6).map(|_| shim.run_pod(&Pod::new("web")));
    let pods = pods.collect::<Result<Vec<_>>>()?;
    let outcomes = thread::scope(|scope| {
        let shim = &shim;
        let launch = |pod| scope.spawn(move || gpus(shim, &shim.launch_in(pod, &app(1))?));
        let launches: Vec<_> = pods.iter().map(launch).collect();
        Vec::from_iter(launches.into_iter().filter_map(|launch| launch.join().ok()))
    });
    let (given, refused): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(Result::is_ok);
    assert_eq!((given.len(), refused.len()), (4, 2), "{refused:?}");
    let given = BTreeSet::from_iter(given.into_iter().flatten());
    assert_eq!(Vec::from_iter(given), ["gpu0", "gpu1", "gpu2", "gpu3"]);
    for refusal in refused {
        assert_mentions(&failure(refusal), &["ResourceExhausted", "0 of 4 are free"]);
    }
    Ok(())
}

fn devices_outlast_restarts_and_end_with_their_pod(node: &mut Node) -> Result<()> {
    let plugin = host_plugin(node)?;
    let first = node.shim().run_pod(&Pod::new("first"))?;
    let second = node.shim().run_pod(&Pod::new("second"))?;
    let id = node.shim().launch_in(&first, &app(2))?;
    node.shim().run(&["rm", "--force", &id])?;

    node.kill_shim();
    node.start_shim()?;
    node.await_log("a device plugin registered", 2)?;
    drop(plugin);
    node.await_log("a device plugin disconnected", 1)?;
    let shim = node.shim();
    assert_mentions(
        &failure(shim.create(&second, &app(1))),
        &["has disconnected"],
    );

    let plugin = node.start_device_plugin()?;
    fs::write(node.path("gpu/unhealthy-gpu0"), "")?;
    wait::until("the change of health", Duration::from_secs(30), || {
        let refusal = failure(shim.create(&second, &app(3)));
        ensure!(refusal.contains("1 unhealthy"), "{refusal}");
        Ok(())
    })?;
    let shortage = "asks for 2 example.com/gpu, 1 of 4 is free (2 in use, 1 unhealthy)";
    assert_mentions(&failure(shim.create(&second, &app(2))), &[shortage]);

    assert_mentions(&failure(shim.create(&first, &app(1))), &["keeps the 2"]);
    assert_eq!(gpus(&shim, &shim.launch_in(&first, &app(2))?)?, "gpu2 gpu3");
    assert_eq!(plugin.output(), "PreStartContainer gpu2,gpu3\n");

    shim.run(&["stopp", &first.id])?;
    assert_eq!(
        gpus(&shim, &shim.launch_in(&second, &app(3))?)?,
        "gpu1 gpu2 gpu3"
    );

    // Neither the plugin nor the record is needed to remove a pod.
    drop(plugin);
    let record = node.run_dir().join(format!("devices/{}.json", second.id));
    assert!(record.exists());
    fs::write(&record, "{")?;
    shim.run(&["rmp", "--force", &second.id])?;
    wait::until("the record to go", Duration::from_secs(30), || {
        ensure!(!record.exists());
        Ok(())
    })
}

fn a_failed_create_frees_its_devices(node: &mut Node) -> Result<()> {
    let _plugin = host_plugin(node)?;
    let shim = node.shim();
    fs::write(node.path("gpu/fail"), "")?;
    let by_plugin = failure(shim.launch(&Pod::new("a"), &app(4)));
    assert_mentions(
        &by_plugin,
        &["example.com/gpu refused Allocate: the firmware"],
    );
    fs::remove_file(node.path("gpu/fail"))?;

    let unmountable = app(4).mount(&node.path("gpu/version/below"), "/data");
    let by_runtime = failure(shim.launch(&Pod::new("b"), &unmountable));
    assert_mentions(&by_runtime, &["not a directory"]);

    let id = shim.launch(&Pod::new("c"), &app(4))?;
    assert_eq!(gpus(&shim, &id)?, "gpu0 gpu1 gpu2 gpu3");
    Ok(())
}

fn a_request_that_nothing_hosts_is_refused(node: &mut Node) -> Result<()> {
    let pod = node.shim().run_pod(&Pod::new("web"))?;
    let refusal = |node: &Node, key, value| {
        failure(
            node.shim()
                .create(&pod, &Container::new("app").annotation(key, value)),
        )
    };
    let unhosted = refusal(node, "cri-shim/devices", "example.com/gpu=1");
    assert_mentions(&unhosted, &["cri-shim: ", "device_plugin_dir"]);
    let unhosted = refusal(node, "cri-shim/claims", "gpu.example.com/a/1");
    assert_mentions(&unhosted, &["dra_registry_dir"]);

    let _plugin = host_plugin(node)?;
    let unknown = refusal(node, "cri-shim/devices", "example.com/gpus=1");
    assert_mentions(
        &unknown,
        &["example.com/gpus (registered: example.com/gpu)"],
    );
    let malformed = refusal(node, "cri-shim/devices", "example.com/gpu");
    assert_mentions(&malformed, &["InvalidArgument", "RESOURCE=COUNT"]);
    Ok(())
}
