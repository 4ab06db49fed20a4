//! Checks that need systemd, cgroup v2, swap or a kubelet. They share a boot for each kernel,
//! and run in order.

mod devices;
mod doctor;
mod exclusive_cpus;
mod helm;
mod install;
mod kubelet;
mod layer_exec;
mod layer_lease;
mod layer_life;
mod layer_rights;
mod layer_syncfs;
mod limits;
mod nfs;
mod plugins;
mod privileged;
mod settings;
mod shared_volume;
mod suite;
mod swap;
mod units;
mod userns;

use std::io::Write;
use std::process::ExitCode;
use std::{env, io};

use anyhow::Result;
use cri_shim_integration::guest::{Guest, Handler, Kernel};
use cri_shim_integration::tools::Containerd;
use libtest_mimic::Arguments;

use self::suite::Suite;

/// Set it to run commands in the guest after the last check.
const SHELL_VARIABLE: &str = "CRI_SHIM_GUEST_SHELL";

/// Every check, in an order that changes the runtime seldom. The kubelet removes pods that it
/// does not know, so all that use crictl come before it starts.
fn register(suite: &mut Suite) {
    use Containerd::{V1_7, V2};
    use Handler::{Plain, Wrapped, WrappedCrun};

    // The FUSE layer has no passthrough on the first. The second stays up for all other checks.
    for kernel in [Kernel::V6_1, Kernel::V6_12] {
        suite.boot(kernel);
        suite.add(V2, shared_volume::on_nfs);
    }
    suite.add(V2, shared_volume::on_smb_and_rclone);
    suite.add(V2, layer_rights::the_sticky_bit_protects);
    suite.add(V2, layer_rights::the_server_squashes);
    suite.add(V2, layer_lease::a_lost_lock_under_a_mapping_ends_the_layer);
    suite.add(V2, layer_exec::a_locks_holder_starts_a_program);
    suite.add(V2, layer_syncfs::fails_under_crun);

    suite.add(V1_7, units::pass_verification);
    suite.add(V1_7, units::socket_is_root_only);
    suite.add(V1_7, units::service_is_confined);
    suite.add(V1_7, units::reload_keeps_the_last_good_file);
    suite.add(V1_7, units::watchdog_replaces_a_hung_process);
    suite.add(V1_7, units::calls_survive_a_restart);
    for handler in [Wrapped, WrappedCrun] {
        suite.add_for(V1_7, handler, devices::outlast_updates);
        suite.add_for(
            V1_7,
            handler,
            devices::a_database_keeps_its_disk_and_its_limits,
        );
    }
    suite.add(V1_7, devices::one_closed_to_others_opens_under_crun);
    suite.add_for(
        V1_7,
        WrappedCrun,
        devices::an_entry_point_finds_a_tun_device,
    );
    for (line, handler) in [
        (V1_7, Wrapped),
        (V1_7, WrappedCrun),
        (V2, Wrapped),
        (V2, Plain),
    ] {
        suite.add_for(line, handler, devices::a_driver_on_an_overlay_can_be_read);
    }
    for (line, handler) in [(V1_7, Wrapped), (V1_7, WrappedCrun), (V2, Plain)] {
        suite.add_for(line, handler, limits::burstable_through_updates);
        suite.add_for(line, handler, limits::slice_without_cpuset);
        suite.add_for(line, handler, exclusive_cpus::come_and_go);
    }
    suite.add(V2, exclusive_cpus::whole_cores_only);
    suite.add(V2, swap::is_used_up_to_the_limit);
    suite.add(V2, swap::swapoff_counts_at_once);
    suite.add(V2, limits::other_classes_get_no_swap);
    suite.add(V2, limits::swap_max_only_lowers);

    suite.add_in_cluster(V2, userns::policy_keeps_old_data);
    suite.add_in_cluster(V2, nfs::postgres_keeps_every_commit);
    suite.add_in_cluster(V2, layer_life::sub_paths_share_one_confined_unit);
    suite.add_in_cluster(V2, kubelet::is_ready_on_the_shim);
    suite.add_in_cluster_for(V2, Plain, kubelet::pod_lifecycle);
    suite.add_in_cluster_for(V2, Plain, kubelet::registry_unavailable);
    suite.add_in_cluster(V2, kubelet::a_stalled_pull_gives_events);
    suite.add_in_cluster_for(V2, Plain, kubelet::user_namespace);
    for handler in [Wrapped, WrappedCrun] {
        suite.add_in_cluster_for(V2, handler, privileged::keeps_its_limits);
        suite.add_in_cluster_for(V2, handler, privileged::a_runner_uses_docker);
        suite.add_in_cluster_for(V2, handler, privileged::buildkit_builds);
        suite.add_in_cluster_for(V2, handler, privileged::buildah_builds);
        suite.add_in_cluster_for(V2, handler, privileged::systemd_boots);
    }
    suite.add_in_cluster(V2, privileged::keeps_the_nodes_binfmt_handlers);
    suite.add_in_cluster_for(V1_7, Wrapped, kubelet::user_namespace);
    suite.add_in_cluster(V1_7, swap::matches_the_kubelets_and_follows_a_resize);
    for handler in [Wrapped, WrappedCrun] {
        suite.add_in_cluster_for(V1_7, handler, userns::host_users_false);
        suite.add_in_cluster_for(V1_7, handler, userns::policy_keeps_volumes_read_only);
    }
    suite.add_in_cluster(V1_7, plugins::cdi_device_arrives);
    suite.add_in_cluster(V1_7, doctor::finds_each_fault);
    // Keep them last: each leaves the node without the shim.
    suite.add_in_cluster(V1_7, install::whole_life);
    suite.add_in_cluster(V1_7, helm::whole_life);
}

fn main() -> Result<ExitCode> {
    let mut arguments = Arguments::from_args();
    // Keeps every check on this thread, which the boot moves into the guest's namespaces.
    arguments.test_threads = Some(1);
    let mut suite = Suite::default();
    register(&mut suite);
    let conclusion = libtest_mimic::run(&arguments, suite.trials);
    if env::var_os(SHELL_VARIABLE).is_some() && !arguments.list {
        shell(suite.node.guest()?)?;
    }
    Ok(conclusion.exit_code())
}

fn shell(guest: &Guest) -> Result<()> {
    eprintln!("Each line runs in a new shell in the guest. Ctrl-D ends the guest.");
    for line in io::stdin().lines() {
        let output = guest.run(&["sh", "-c", &format!("exec 2>&1; {}", line?)]);
        let output = output.unwrap_or_else(|error| format!("{error:#}"));
        writeln!(io::stdout(), "{output}")?;
    }
    Ok(())
}
