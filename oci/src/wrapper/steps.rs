//! What the wrapper does for each verb before the real runtime takes over.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

use cri_shim_agent::plan::{PLAN_LABEL, Plan, UserNamespace};
use cri_shim_agent::userns::sysctls::DOMAIN_NAME;
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::Deserialize;
use serde_json::Value;

use super::command_line::{CommandLine, Verb};
use super::{Error, device_mounts, device_nodes, image_copy, privileged, read_only};
use crate::json::Malformed;
use crate::plan::{Target, applied, is_in_config};
use crate::verify::Process;
use crate::{
    Cgroups, ContainerLocation, PlanToken, Receipt, Report, RunDir, RuntimeId, StateError,
    documents, state_file,
};

/// CRI-O's copy of the container's labels. It creates before the shim learns the id.
const CRI_O_LABELS: &str = "io.kubernetes.cri-o.Labels";
const CONTAINERD_TYPE: &str = "io.kubernetes.cri.container-type";

pub(super) struct Steps<'a> {
    pub(super) line: &'a CommandLine,
    pub(super) id: &'a RuntimeId,
    pub(super) run_dir: RunDir,
}

/// The annotations of a `config.json`. A pod's author can plant them, so they never grant:
/// a token must name a root-only plan, and a receipt is only ever for the caller's own id.
#[derive(Default, Deserialize)]
struct Hints {
    annotations: HashMap<String, String>,
}

impl Steps<'_> {
    /// Returns the standard input for the real runtime, if the wrapper consumed its own.
    pub(super) fn run(&self, verb: Verb) -> Result<Option<File>, Error> {
        match verb {
            Verb::Create => self.create()?,
            Verb::Start => self.start()?,
            Verb::Run | Verb::Restore => self.restore()?,
            Verb::Exec => self.exec()?,
            Verb::Kill | Verb::Delete => self.thaw(),
            Verb::Update => return self.update(),
        }
        Ok(None)
    }

    fn config_path(&self) -> PathBuf {
        self.line
            .bundle
            .clone()
            .unwrap_or_default()
            .join("config.json")
    }

    /// An unreadable `config.json` gives none; judging an unplanned one is the runtime's job.
    fn hints(&self) -> Hints {
        let bytes = fs::read(self.config_path()).unwrap_or_default();
        serde_json::from_slice(&bytes).unwrap_or_default()
    }

    fn token(&self, hints: &Hints) -> Result<Option<PlanToken>, Error> {
        let labelled = || {
            let labels: Value = serde_json::from_str(hints.annotations.get(CRI_O_LABELS)?).ok()?;
            Some(labels.get(PLAN_LABEL)?.as_str()?.parse())
        };
        match self.run_dir.binding(self.id)? {
            Some(token) => Ok(Some(token)),
            None => Ok(labelled().transpose()?),
        }
    }

    /// The plan of a running container. If it is lost, probes and resizes must go on working.
    fn plan_if_readable(&self) -> Option<Plan> {
        let stored = || self.run_dir.plan(self.run_dir.binding(self.id).ok()??).ok();
        stored().or_else(|| crate::plan::read(&self.own_copy()?).ok()?)
    }

    /// Names the copy of the plan's parts that every exec and update needs. The OCI runtime removes
    /// it with the container.
    fn own_copy(&self) -> Option<PathBuf> {
        let dir = self.line.root.as_ref()?.join(self.id.as_str());
        Some(dir.join("cri-shim-plan.json"))
    }

    /// Names the note of a freezer cgroup that the container manages. It lies beside the copy of
    /// the plan, so that a stop depends on none of the shim's state.
    fn freezer_note(&self) -> Option<PathBuf> {
        Some(self.own_copy()?.with_file_name("cri-shim-freezer"))
    }

    fn thaw(&self) {
        if let Some(note) = self.freezer_note() {
            privileged::thaw(&note);
        }
    }

    fn create(&self) -> Result<(), Error> {
        let hints = self.hints();
        let Some(token) = self.token(&hints)? else {
            if hints
                .annotations
                .get(CONTAINERD_TYPE)
                .is_some_and(|kind| kind == "sandbox")
            {
                // Without its receipt the shim asks the runtime which binary made the sandbox.
                let _ = self.run_dir.write_receipt(self.id, &Receipt::default());
                edit_file(&self.config_path(), set_domain_name_directly)?;
            }
            return Ok(());
        };
        let plan = self.run_dir.plan(token)?;
        unless_optional(self.run_dir.bind(self.id, token), &plan)?;

        let target = Target { id: self.id };
        let mut device_nodes = Vec::new();
        let config = edit_file(&self.config_path(), |config| {
            documents::edit_config(config, &plan, &target)?;
            if let Some(planned) = &plan.user_namespace {
                device_nodes = device_nodes::take(config, &planned.adjustments)?;
            }
            Ok(())
        })?;
        require_user_namespace(&config, &plan)?;
        let user_namespace = plan.user_namespace.as_ref();
        if let Some(planned) = user_namespace.filter(|planned| planned.is_repaired()) {
            let bundle = self.line.bundle.clone().unwrap_or_default();
            image_copy::restore_privileges(&bundle, &config, self.id, &planned.mapping)
                .map_err(Error::ImageCopy)?;
            let of_mounts = device_mounts::nodes(&config, &planned.host_mounts.device_mounts);
            device_nodes.extend(of_mounts.map_err(Error::DeviceNodes)?);
            self.lock_read_only_mounts(planned)?;
        }
        (applied(&plan).try_for_each(|part| part.prepare_to_exec())).map_err(Error::Stdio)?;
        let cgroups_path = config["linux"]["cgroupsPath"].as_str().unwrap_or_default();
        let label = config["linux"]["mountLabel"].as_str();
        let receipt = Receipt {
            pid_file: self
                .line
                .pid_file
                .as_ref()
                .and_then(|file| std::path::absolute(file).ok()),
            cgroups_path: cgroups_path.to_owned(),
            report: None,
            mount_label: label.filter(|label| !label.is_empty()).map(Into::into),
            device_nodes,
            sandbox_pid: plan.privileged().and_then(|_| sandbox_pid(&config)),
        };
        unless_optional(self.run_dir.write_receipt(self.id, &receipt), &plan)
    }

    /// This is the last edit, so that it covers the mounts that the others add.
    fn lock_read_only_mounts(&self, planned: &UserNamespace) -> Result<(), Error> {
        if !planned.host_mounts.locks_read_only {
            return Ok(());
        }
        let bundle = self.line.bundle.as_deref().unwrap_or(Path::new("."));
        let bundle = bundle.canonicalize().map_err(Error::ReadOnly)?;
        let mut binds = read_only::Binds::default();
        edit_file(&self.config_path(), |config| {
            binds = read_only::take(config, planned, &bundle)?;
            Ok(())
        })?;
        binds.lock().map_err(Error::ReadOnly)
    }

    /// The container's first process exists and waits; no user code has run yet.
    fn start(&self) -> Result<(), Error> {
        let Some(token) = self.run_dir.binding(self.id)? else {
            return Ok(());
        };
        let plan = self.run_dir.plan(token)?;
        if let Some(path) = self.own_copy().filter(|_| plan.needs_wrapper()) {
            // Limits change while the container runs, and the shim reapplies those.
            let lasting = Plan {
                swap: None,
                cpus: None,
                ..plan.clone()
            };
            let _ = state_file::write(&path, &lasting);
        }
        let not_privileged = |cause| Error::Privileged {
            container: plan.container.clone(),
            cause,
        };
        let Some(mut receipt) = self.run_dir.receipt(self.id)? else {
            if plan.privileged().is_some() {
                let cause = "the record of its creation is gone; create it again";
                return Err(not_privileged(io::Error::other(cause)));
            }
            // Created before the wrapper was installed; the shim checks it just after the start.
            return Ok(());
        };
        let pid = receipt
            .pid_file
            .as_ref()
            .and_then(|file| fs::read_to_string(file).ok());
        let container = ContainerLocation {
            id: self.id,
            pid: pid.and_then(|pid| pid.trim().parse().ok()),
            cgroups_path: &receipt.cgroups_path,
        };
        if let Some(planned) = &plan.user_namespace
            && planned.host_mounts.locks_read_only
        {
            let process = Process::open(container.pid.unwrap_or_default(), self.id.as_str());
            let verified = process.and_then(|process| read_only::verify(planned, &process));
            verified.map_err(Error::ReadOnly)?;
        }
        if let Some(planned) = plan
            .user_namespace
            .as_ref()
            .filter(|_| !receipt.device_nodes.is_empty())
        {
            let process = Process::open(container.pid.unwrap_or_default(), self.id.as_str());
            let attached = process.and_then(|process| {
                let label = receipt.mount_label.as_deref();
                device_nodes::attach(&receipt.device_nodes, label, &process, &planned.mapping)
            });
            attached.map_err(Error::DeviceNodes)?;
        }
        if let Some(planned) = &plan.user_namespace
            && let Some(granted) = &planned.privileged
        {
            let process = Process::open(container.pid.unwrap_or_default(), self.id.as_str());
            let finish = |process| {
                privileged::finish(planned, granted, &process, self.id, receipt.sandbox_pid)
            };
            process.and_then(finish).map_err(not_privileged)?;
            if let Some(path) = self.freezer_note() {
                privileged::note_freezer(&path, &receipt.cgroups_path).map_err(not_privileged)?;
            }
        }
        let cgroups = Cgroups::detect();
        let report = Report::read(&plan, &container, &cgroups);
        let faults = [&report.unisolated[..], &report.lacking, &report.unheld].concat();
        if !faults.is_empty() {
            return Err(Error::NotAsPlanned {
                container: plan.container,
                faults,
            });
        }
        // Without a report the shim reads the container back itself, and counts what it cannot.
        if report.unverified.is_empty() {
            receipt.report = Some(report);
            let _ = self.run_dir.write_receipt(self.id, &receipt);
        } else if plan.verifiable && plan.user_namespace.is_some() {
            let isolation = Plan {
                user_namespace: plan.user_namespace,
                verifiable: true,
                ..Plan::default()
            };
            let reasons = Report::read(&isolation, &container, &cgroups).unverified;
            if !reasons.is_empty() {
                let container = plan.container;
                return Err(Error::Unverified { container, reasons });
            }
        }
        Ok(())
    }

    /// User code runs at once, so only the shim can verify it, just afterwards.
    fn restore(&self) -> Result<(), Error> {
        let Some(token) = self.token(&self.hints())? else {
            return Ok(());
        };
        let plan = self.run_dir.plan(token)?;
        if !plan.only_verifies() {
            return Err(Error::NotRestorable(plan.to_string()));
        }
        require_user_namespace(&edit_file(&self.config_path(), |_| Ok(()))?, &plan)
    }

    fn exec(&self) -> Result<(), Error> {
        if let (Some(path), Some(plan)) = (&self.line.process, self.plan_if_readable()) {
            edit_file(path, |process| documents::edit_process(process, &plan))?;
            for part in applied(&plan) {
                // A probe that cannot reopen its output is better than one that cannot run.
                let _ = part.prepare_to_exec();
            }
        }
        Ok(())
    }

    fn update(&self) -> Result<Option<File>, Error> {
        let Some(plan) = self
            .plan_if_readable()
            .filter(|_| self.line.resources_on_stdin)
        else {
            return Ok(None);
        };
        let edit = || -> io::Result<File> {
            let mut resources = serde_json::from_reader(io::stdin().lock())?;
            documents::edit_update(&mut resources, &plan).map_err(io::Error::other)?;
            let mut file = File::from(memfd_create("resources", MFdFlags::MFD_CLOEXEC)?);
            io::Write::write_all(&mut file, &serde_json::to_vec(&resources)?)?;
            file.rewind()?;
            Ok(file)
        };
        edit().map(Some).map_err(|cause| Error::Document {
            name: "the update".into(),
            cause,
        })
    }
}

/// In a user namespace that sysctl's file is host root's, and the system call works. The sandbox
/// would fail as it is, and gets only what it has asked for.
fn set_domain_name_directly(config: &mut Value) -> Result<(), Malformed> {
    let has_user_namespace = config["linux"]["uidMappings"].is_array();
    let sysctls = config
        .pointer_mut("/linux/sysctl")
        .and_then(Value::as_object_mut);
    if let Some(name) = sysctls
        .filter(|_| has_user_namespace)
        .and_then(|all| all.remove(DOMAIN_NAME))
    {
        config["domainname"] = name;
    }
    Ok(())
}

/// containerd names a pod's namespaces by its sandbox's process. CRI-O pins them to files.
fn sandbox_pid(config: &Value) -> Option<u32> {
    let mut namespaces = config["linux"]["namespaces"].as_array()?.iter();
    let path = namespaces.find(|namespace| namespace["type"] == "user")?["path"].as_str()?;
    let pid = path.strip_prefix("/proc/")?.strip_suffix("/ns/user")?;
    pid.parse().ok()
}

/// A CRI-O that has restarted leaves it out of the containers of pods that ran before.
fn require_user_namespace(config: &Value, plan: &Plan) -> Result<(), Error> {
    match &plan.user_namespace {
        Some(planned) if !is_in_config(planned, config) => {
            Err(Error::LostUserNamespace(plan.container.clone()))
        }
        _ => Ok(()),
    }
}

/// A full `run_dir` is no reason to refuse a container that the shim can verify by itself.
fn unless_optional(written: Result<(), StateError>, plan: &Plan) -> Result<(), Error> {
    match written {
        Err(_) if plan.only_verifies() => Ok(()),
        written => Ok(written?),
    }
}

/// Rewrites a JSON file in place, keeping its owner and mode, and only if `edit` changes it.
fn edit_file(
    path: &Path,
    edit: impl FnOnce(&mut Value) -> Result<(), Malformed>,
) -> Result<Value, Error> {
    let rewrite = || -> io::Result<Value> {
        let original: Value = serde_json::from_slice(&fs::read(path)?)?;
        let mut document = original.clone();
        edit(&mut document).map_err(io::Error::other)?;
        if document != original {
            fs::write(path, serde_json::to_vec(&document)?)?;
        }
        Ok(document)
    };
    rewrite().map_err(|cause| Error::Document {
        name: path.display().to_string(),
        cause,
    })
}
