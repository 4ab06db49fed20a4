//! The wrapper under recorded CRI-O calls and containerd's, with a stand-in for runc.
#![cfg(test)]

use std::fs;
use std::io::Read;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use cri_shim_oci::{PlanToken, RunDir};
use serde_json::{Value, json};
use tempfile::TempDir;

const CRI_O_CALLS: &str = include_str!("fixtures/cri-o/argv.txt");
const CRI_O_CONFIG: &str = include_str!("fixtures/cri-o/container-config.json");
const CRI_O_UPDATE: &str = include_str!("fixtures/cri-o/update-stdin.json");
const PROCESS: &str = r#"{"env": ["A=1"], "user": {"uid": 0}}"#;
const CONTAINERD_CREATE: &str =
    "--root /r --log DIR/log.json --log-format json create --bundle DIR --pid-file DIR/pid c1";

/// A bundle, a run directory and a link to the wrapper, in one directory that `DIR` stands for.
struct Bench(TempDir);

impl Bench {
    /// `echo` as the runtime shows the arguments that it was given.
    fn new(config: &str) -> Self {
        let bench = Self(tempfile::tempdir().unwrap());
        symlink(env!("CARGO_BIN_EXE_cri-shim-oci"), bench.path("link")).unwrap();
        bench.set_runtime("echo");
        bench.write("config.json", config);
        bench.write("process.json", PROCESS);
        bench.write("stdin", CRI_O_UPDATE);
        bench.run_dir().prepare().unwrap();
        bench
    }

    fn set_runtime(&self, runtime: &str) {
        self.write(
            "link.json",
            &self.expand(&json!({"runtime": runtime, "run_dir": "DIR/run"}).to_string()),
        );
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    fn run_dir(&self) -> RunDir {
        RunDir::new(self.path("run"))
    }

    fn expand(&self, text: &str) -> String {
        text.replace("DIR", self.0.path().to_str().unwrap())
    }

    fn run(&self, line: &str) -> Output {
        let mut command = Command::new(self.path("link"));
        command
            .args(self.expand(line).split(' '))
            .current_dir(self.path(""));
        command
            .stdin(fs::File::open(self.path("stdin")).unwrap())
            .output()
            .unwrap()
    }

    fn assert_handed_over(&self, line: &str) {
        let output = self.run(line);
        assert_eq!(String::from_utf8_lossy(&output.stderr), "", "{line}");
        assert_eq!(
            String::from_utf8_lossy(&output.stdout),
            self.expand(line) + "\n"
        );
    }

    fn assert_refused(&self, line: &str, cause: &str) {
        let output = self.run(line);
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(
            error.starts_with("cri-shim: ") && error.contains(cause),
            "{error}"
        );
        assert!(
            output.status.code() == Some(1) && output.stdout.is_empty(),
            "the runtime ran"
        );
        if line.contains("--log ") {
            let entry: Value =
                serde_json::from_str(self.read("log.json").lines().last().unwrap()).unwrap();
            assert_eq!(entry, json!({"level": "error", "msg": error.trim_end()}));
        }
    }

    fn store_plan(&self) -> PlanToken {
        let node = json!({"path": "/dev/planned", "type": "c", "major": 1, "minor": 5});
        let plan = json!({
            "pod": "shop/web", "container": "app", "verifiable": true,
            "devices": {"names": ["example.com/dev=d0"], "injected_by": "wrapper",
                        "edits": {"env": ["DEVICE=d0"], "deviceNodes": [node]}},
            "swap": {"bytes": 4096, "source": "request_annotation"},
        });
        let token = PlanToken::random().unwrap();
        self.run_dir()
            .write_plan(token, &serde_json::from_value(plan).unwrap())
            .unwrap();
        token
    }

    /// Binds container `id` to a plan of these parts, written as another release might have.
    fn plan_for(&self, id: &str, parts: Value) {
        let mut plan =
            json!({"version": 1, "pod": "shop/web", "container": "app", "verifiable": true});
        plan.as_object_mut()
            .unwrap()
            .extend(parts.as_object().unwrap().clone());
        let token = PlanToken::random().unwrap();
        self.write(&format!("run/plans/{token}.json"), &plan.to_string());
        self.run_dir().bind(&id.parse().unwrap(), token).unwrap();
    }

    fn bind(&self, token: PlanToken) {
        self.run_dir().bind(&"c1".parse().unwrap(), token).unwrap();
    }
}

/// The recorded calls, with their files moved into the bench.
fn cri_o_calls() -> impl Iterator<Item = String> {
    CRI_O_CALLS.lines().map(|line| {
        let mut args: Vec<&str> = line.split(' ').collect();
        for (flag, value) in [
            ("--bundle", "DIR"),
            ("--pid-file", "DIR/pid"),
            ("--process", "DIR/process.json"),
        ] {
            if let Some(position) = args.iter().position(|arg| *arg == flag) {
                args[position + 1] = value;
            }
        }
        args.join(" ")
    })
}

fn labelled_cri_o_config(token: impl ToString) -> Value {
    let mut config: Value = serde_json::from_str(CRI_O_CONFIG).unwrap();
    let labels = json!({"cri-shim/plan": token.to_string()}).to_string();
    config["annotations"]["io.kubernetes.cri-o.Labels"] = labels.into();
    config
}

#[test]
fn an_unplanned_container_is_untouched_whatever_its_author_planted() {
    let bench = Bench::new("");
    let mut planted: Value = serde_json::from_str(CRI_O_CONFIG).unwrap();
    planted["annotations"]["cri-shim/plan"] = bench.store_plan().to_string().into();
    for config in [&format!("{planted:#}"), "not JSON"] {
        bench.write("config.json", config);
        for line in cri_o_calls()
            .chain([CONTAINERD_CREATE, "features", "restore --bundle DIR c1"].map(String::from))
        {
            bench.assert_handed_over(&line);
        }
        assert_eq!(
            (&*bench.read("config.json"), &*bench.read("process.json")),
            (config, PROCESS)
        );
    }
    assert_eq!(bench.run_dir().files().unwrap().len(), 1, "only the plan");
}

#[test]
fn cri_os_container_gets_its_plan_by_its_label() {
    let bench = Bench::new("");
    let mut expected = labelled_cri_o_config(bench.store_plan());
    bench.write("config.json", &expected.to_string());
    cri_o_calls().for_each(|line| bench.assert_handed_over(&line));

    expected["process"]["env"]
        .as_array_mut()
        .unwrap()
        .push("DEVICE=d0".into());
    let mut config = bench.json("config.json");
    let linux = std::mem::replace(&mut config["linux"], expected["linux"].clone());
    assert_eq!(config, expected);
    assert_eq!(linux["devices"][0]["path"], "/dev/planned");
    assert_eq!(linux["resources"]["memory"], json!({"limit": 536_870_912}));
    assert_eq!(
        linux["resources"]["unified"],
        json!({"memory.swap.max": "4096"})
    );
    assert_eq!(
        bench.json("process.json")["env"],
        json!(["A=1", "DEVICE=d0"])
    );
}

#[test]
fn device_nodes_are_to_get_the_containers_selinux_label() {
    let label = "system_u:object_r:container_file_t:s0:c1,c2";
    let bench = Bench::new("");
    let mut config = labelled_cri_o_config(bench.store_plan());
    config["linux"]["mountLabel"] = label.into();
    bench.write("config.json", &config.to_string());
    bench.assert_handed_over("create --bundle DIR c1");
    assert_eq!(bench.json("run/receipts/c1.json")["mount_label"], label);
}

#[test]
fn an_update_reaches_the_runtime_with_the_plans_swap() {
    let bench = Bench::new("{}");
    // The shell takes the verb for the name of a script, and so shows its standard input.
    bench.set_runtime("sh");
    bench.write("update", "cat");
    let update = || String::from_utf8(bench.run("update --resources - c1").stdout).unwrap();
    assert_eq!(update(), CRI_O_UPDATE);
    bench.bind(bench.store_plan());
    let expected =
        json!({"memory": {}, "cpu": {"cpus": "1"}, "unified": {"memory.swap.max": "4096"}});
    assert_eq!(serde_json::from_str::<Value>(&update()).unwrap(), expected);
}

#[test]
fn a_lost_plan_stops_a_create_and_nothing_that_runs() {
    let token = PlanToken::random().unwrap();
    let bench = Bench::new(&labelled_cri_o_config(token).to_string());
    bench.assert_refused(&cri_o_calls().next().unwrap(), "is missing");

    bench.write("config.json", "{}");
    bench.bind(token);
    bench.assert_refused(CONTAINERD_CREATE, "is missing");
    bench.assert_refused("start c1", "is missing");
    for line in [
        "exec --process DIR/process.json c1",
        "update -r - c1",
        "kill c1 9",
        "delete c1",
    ] {
        bench.assert_handed_over(line);
    }
}

#[test]
fn a_planned_container_is_never_started_unedited() {
    let bench = Bench::new("{}");
    bench.bind(bench.store_plan());
    bench.assert_refused("restore --bundle DIR c1", "cannot be restored");
    for (config, cause) in [
        ("{\"mounts\": [", "config.json: EOF while parsing"),
        ("[]", "the document is not an object"),
        (
            "{\"linux\": {\"resources\": 7}}",
            "`linux.resources` is not an object",
        ),
        (&"[".repeat(100_000), "recursion limit"),
    ] {
        bench.write("config.json", config);
        bench.assert_refused(CONTAINERD_CREATE, cause);
        assert_eq!(bench.read("config.json"), config);
    }
}

#[test]
fn a_start_is_refused_when_the_kernel_shows_less_than_the_plan() {
    // This process stands in for the container: it lacks the device, and its cgroup lines hold a 0.
    let bench = Bench::new("{}");
    bench
        .run_dir()
        .bind(&"0".parse().unwrap(), bench.store_plan())
        .unwrap();
    bench.assert_handed_over("create --bundle DIR --pid-file DIR/pid 0");
    bench.write("pid", &std::process::id().to_string());
    bench.assert_refused(
        "--log DIR/log.json start 0",
        "app did not get what was planned: it has no device /dev/planned",
    );
}

#[test]
fn a_sandbox_leaves_a_receipt_only_where_a_shim_has_been() {
    let bench = Bench::new(r#"{"annotations": {"io.kubernetes.cri.container-type": "sandbox"}}"#);
    bench.assert_handed_over(CONTAINERD_CREATE);
    assert_eq!(
        bench.run_dir().files().unwrap(),
        [bench.path("run/receipts/c1.json")]
    );
    fs::remove_dir_all(bench.path("run")).unwrap();
    bench.assert_handed_over(CONTAINERD_CREATE);
    assert!(!bench.path("run").exists());
}

#[test]
fn unusable_settings_are_named() {
    let bench = Bench::new("{}");
    bench.set_runtime("DIR/link");
    bench.assert_refused("state c1", "it is this wrapper itself");
    bench.set_runtime("DIR/absent");
    bench.assert_refused("state c1", "absent");
    bench.write("link.json", r#"{"runtme": "echo"}"#);
    bench.assert_refused("state c1", "link.json: unknown field `runtme`");
}

/// A plan's part, and a `config.json` that agrees with it.
fn user_namespace() -> (Value, String) {
    let ids = json!([{"container": 0, "host": 4_000_000_000_u32, "count": 1}]);
    let part = json!({
        "uids": ids, "gids": ids, "assigned": false, "mounts": [], "mounts_by_wrapper": false,
    });
    let ids = json!([{"containerID": 0, "hostID": 4_000_000_000_u32, "size": 1}]);
    let linux = json!({"namespaces": [{"type": "user"}], "uidMappings": ids, "gidMappings": ids});
    (part, json!({"linux": linux}).to_string())
}

#[test]
fn a_plan_with_an_unknown_part_is_refused() {
    let (mut nested, config) = user_namespace();
    nested["future"] = true.into();
    for (parts, name) in [
        (json!({"future": {"a": 1}}), "\"future\""),
        (
            json!({"user_namespace": nested}),
            "\"user_namespace.future\"",
        ),
    ] {
        let bench = Bench::new(&config);
        bench.plan_for("c1", parts);
        bench.assert_refused(CONTAINERD_CREATE, name);
    }
}

#[test]
fn a_user_namespace_that_cannot_be_read_does_not_start() {
    let (part, config) = user_namespace();
    let bench = Bench::new(&config);
    bench.plan_for("c1", json!({"user_namespace": part}));
    bench.assert_handed_over(CONTAINERD_CREATE);
    bench.assert_refused("start c1", "cannot be verified");
}

#[test]
fn an_empty_uid_map_proves_nothing() {
    let (part, config) = user_namespace();
    let bench = Bench::new(&config);
    bench.plan_for("0", json!({"user_namespace": part}));
    let mut unmapped = Command::new("unshare");
    unmapped.args(["--user", "sh", "-c", "echo; read _"]);
    let mut unmapped = unmapped
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    unmapped
        .stdout
        .as_mut()
        .unwrap()
        .read_exact(&mut [0])
        .unwrap();

    bench.assert_handed_over("create --bundle DIR --pid-file DIR/pid 0");
    bench.write("pid", &unmapped.id().to_string());
    bench.assert_refused("start 0", "its uid_map has host ids");
    unmapped.wait().unwrap();
}

#[test]
fn a_plan_that_only_verifies_lets_a_container_be_restored_and_needs_no_receipt() {
    let bench = Bench::new("{}");
    bench.plan_for("c1", json!({"cpus": {"allowed": "1", "asked": "1"}}));
    bench.assert_handed_over("restore --bundle DIR c1");
    fs::remove_dir(bench.path("run/receipts")).unwrap();
    bench.assert_handed_over(CONTAINERD_CREATE);
    bench.assert_handed_over("start c1");
}

#[test]
fn a_container_outside_its_pods_user_namespace_is_never_made() {
    let bench = Bench::new(CRI_O_CONFIG);
    bench.plan_for("c1", json!({"user_namespace": user_namespace().0}));
    for line in [CONTAINERD_CREATE, "restore --bundle DIR c1"] {
        bench.assert_refused(line, "would run as host root");
    }
}

#[test]
fn no_swap_holds_also_where_the_kubelet_chose_it() {
    let resources = json!({"unified": {"memory.swap.max": "max"}});
    let bench = Bench::new(&json!({"linux": {"resources": resources}}).to_string());
    let swap = json!({"bytes": 0, "source": "agent", "facts": {"sent": 0, "ceiling": 0}});
    bench.plan_for("c1", json!({"swap": swap}));
    bench.assert_handed_over(CONTAINERD_CREATE);
    assert_eq!(
        bench.json("config.json")["linux"]["resources"]["unified"]["memory.swap.max"],
        "0"
    );
}

#[test]
fn the_daemons_cpu_affinity_is_not_inherited() {
    let bench = Bench::new("{}");
    bench.plan_for("c1", json!({"cpus": {"allowed": "1", "role": "exclusive"}}));
    // The shell takes the verb for the name of a script.
    bench.set_runtime("sh");
    bench.write("create", "nproc");
    let mut pinned = Command::new("taskset");
    pinned
        .args(["-c", "0"])
        .arg(bench.path("link"))
        .args(["create", "c1"]);
    let output = pinned.current_dir(bench.path("")).output().unwrap();
    assert_eq!(
        output.stdout,
        Command::new("nproc").output().unwrap().stdout
    );
}
