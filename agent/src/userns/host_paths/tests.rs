use std::path::PathBuf;

use super::*;

const LOCAL: &str = "/opt/local-path-provisioner";
const MICROK8S: &str = "/var/snap/microk8s/common/default-storage";
const UID: &str = "0d9c1c4e-5f0a-4c56-9d0b-3f6f2b8f7a11";

fn direct(path: &str) -> Source {
    Source::as_written(Path::new(path))
}

fn sub_path_of(path: &str) -> Source {
    Source {
        bound_from: Some(vec![path.into()]),
        ..direct("/k/pods/u/volume-subpaths/v/app/0")
    }
}

fn listing(globs: &[&str]) -> Result<HostPaths, BadGlob> {
    Vec::from_iter(globs.iter().map(ToString::to_string)).try_into()
}

fn read_only(source: &Source) -> HostMount<'_> {
    HostMount {
        container_path: "/data",
        host_path: &source.real,
        is_read_only: true,
        propagates: false,
        origin: Origin::Unknown,
        kernel_filesystem: None,
    }
}

/// The access or the refusal, as text.
fn verdict(mount: HostMount<'_>, source: &Source, namespace: &str, paths: &HostPaths) -> String {
    let tenant = Tenant {
        namespace,
        pod_uid: "u",
    };
    format!("{:?}", mount.access(source, tenant, paths))
}

#[track_caller]
fn expect(source: &Source, paths: &HostPaths, expected: &str) {
    let found = verdict(read_only(source), source, "shop", paths);
    assert!(found.contains(expected), "{source:?}: {found}");
}

#[test]
fn the_defaults_allow_a_namespace_its_own_volumes_and_nothing_around_them() {
    let own = "Ok(IdMapped)";
    let others = "not known to be those of";
    // A configuration file may spell the defaults out.
    let spelt_out = HostPaths::try_from(Vec::from(HostPaths::default())).unwrap();
    assert_eq!(spelt_out, HostPaths::default());
    let local = |rest: &str| format!("{LOCAL}/{rest}");
    for (source, expected) in [
        (direct(&local("pvc-1_shop_db")), own),
        (direct("/var/lib/rancher/k3s/storage//pvc-1_shop_db/"), own),
        (sub_path_of(&local("pvc-1_shop_db/data")), own),
        (direct(&local("pvc-1_shop_db/data")), "with a subPath"),
        (direct(&local("pvc-1_bank_shop")), others),
        (direct(&local("pvc-1_shop-eu_db")), others),
        (direct(&local("pvc-1_bank_db/x_shop_y")), others),
        (sub_path_of(&local("pvc-1_bank_db/x_shop_y")), others),
        (direct(LOCAL), others),
        (sub_path_of(LOCAL), others),
        (direct(&local("..")), others),
        (direct("/"), others),
        (direct(&format!("{LOCAL}-2/pvc-1_shop_db")), "Ok(Unmapped)"),
        (sub_path_of("/etc/ssl"), "Ok(Unmapped)"),
    ] {
        expect(&source, &spelt_out, expected);
    }
    expect(&direct(&local("a_bank_b")), &listing(&[]).unwrap(), others);
    let shared = local("shared");
    expect(&direct(&shared), &listing(&[&shared]).unwrap(), own);
}

#[test]
fn a_name_that_fits_several_namespaces_needs_other_proof() {
    let origins = [
        Origin::Claim,
        Origin::EarlierContainer,
        Origin::Manifest,
        Origin::Unknown,
    ];
    let always = 4;
    let unclear = 2;
    let by_claim = 1;
    for (dir, name, namespace, proofs) in [
        (MICROK8S, "shop-db-pvc-1", "shop", always),
        (MICROK8S, "shop-eu-db-pvc-1", "shop", unclear),
        (MICROK8S, "shop-eu-db-pvc-1", "shop-eu", unclear),
        (MICROK8S, "shop-pvc-db-pvc-1", "shop", unclear),
        (MICROK8S, "shopping-db-pvc-1", "shop", by_claim),
        (MICROK8S, "shop-db-pvc-1", "shop-db", by_claim),
        (LOCAL, "pvc-1", "shop", unclear),
        (LOCAL, "pvc-1_bank_db", "shop", by_claim),
    ] {
        let source = direct(&format!("{dir}/{name}"));
        for (index, origin) in origins.into_iter().enumerate() {
            let mount = HostMount {
                origin,
                ..read_only(&source)
            };
            let found = verdict(mount, &source, namespace, &HostPaths::default());
            let expected = if index < proofs { "Ok(IdM" } else { "Err(" };
            assert!(found.starts_with(expected), "{name} {origin:?}: {found}");
        }
    }
}

#[test]
fn a_glob_may_be_a_plain_path_reach_deep_or_name_the_namespace() {
    let globs = [
        "/srv/db",
        "/mnt/disk?/**",
        "/data/{namespace}/v*",
        "/pv/*_{namespace}_*",
    ];
    let paths = listing(&globs).unwrap();
    for (path, expected) in [
        ("/srv/db", "IdMapped"),
        ("/srv/db/a", "with a subPath"),
        ("/mnt/disk1/a/b", "IdMapped"),
        ("/mnt/other/a", "Unmapped"),
        ("/data/shop/v1", "IdMapped"),
        ("/data/bank/v1", "not known to be"),
        ("/data/bank", "not known to be"),
        ("/data/bank/public", "Unmapped"),
        ("/pv/1_shop_db", "IdMapped"),
        ("/pv/1_shop-eu_db", "not known to be"),
    ] {
        expect(&direct(path), &paths, expected);
    }
    assert_eq!(Vec::from(paths), globs);
    for ambiguous in [
        "/pv/{namespace}-*",
        "/pv/*{namespace}",
        "/pv/a_{namespace}?",
    ] {
        listing(&[ambiguous]).unwrap_err();
    }
}

#[test]
fn a_provisioners_directory_is_guarded_under_each_of_its_paths() {
    let base = Source {
        aliases: vec!["/mnt/disk/volumes".into()],
        ..direct("/data/volumes")
    };
    let paths = HostPaths::default().with_real_bases(|dir| (dir == LOCAL).then_some(&base));
    expect(&direct("/data/volumes/1_shop_db"), &paths, "IdMapped");
    for path in ["/data/volumes/1_bank_db", "/mnt/disk/volumes/x", "/mnt"] {
        expect(&direct(path), &paths, "not known to be");
    }
}

#[test]
fn another_pods_files_are_refused() {
    let local_volume = Source {
        aliases: vec!["/k/pods/w/volumes/kubernetes.io~local-volume/pv".into()],
        ..direct("/mnt/disks/1")
    };
    for source in [
        direct("/var/lib/kubelet/pods"),
        direct(&format!("/data/k/pods/{UID}")),
        direct(&format!("/k/pods/{}/etc-hosts", UID.replace('-', ""))),
        direct("/k/pods/w/volumes/kubernetes.io~secret/token"),
        sub_path_of("/k/pods/w/volumes/kubernetes.io~empty-dir/v"),
        sub_path_of("/k/pods/w/volume-subpaths/v/app/0"),
        local_volume,
    ] {
        expect(&source, &HostPaths::default(), "another pod's files");
    }
    let logs = direct(&format!("/var/log/pods/shop_web_{UID}"));
    expect(&logs, &HostPaths::default(), "Unmapped");
}

#[test]
fn what_an_ordinary_user_cannot_use_is_refused() {
    let socket = |mode: u32| ("api.sock".to_owned(), 0o140_000 | mode);
    for (mode, closed_dir, sockets, expected) in [
        (0o100_644, None, vec![], "Unmapped"),
        (0o100_644, Some("/run/a"), vec![], "/run/a is closed"),
        (0o100_640, None, vec![], "file is closed"),
        (0o140_755, None, vec![], "socket is closed"),
        (0o140_666, None, vec![], "Unmapped"),
        (0o020_660, None, vec![], "device is closed"),
        (0o040_750, None, vec![], "directory is closed"),
        (0o040_755, None, vec![socket(0o660)], "api.sock"),
        (0o040_755, None, vec![socket(0), socket(0o666)], "Unmapped"),
    ] {
        let permissions = Permissions {
            mode: Some(mode),
            closed_dir: closed_dir.map(PathBuf::from),
            sockets,
        };
        let source = Source {
            permissions,
            ..direct("/run/a/b")
        };
        expect(&source, &HostPaths::default(), expected);
    }
}

#[test]
fn host_paths_is_not_advised_where_it_cannot_help() {
    let source = direct("/sys/fs");
    let paths = listing(&["/sys/fs"]).unwrap();
    let mut mount = HostMount {
        kernel_filesystem: Some("sysfs"),
        ..read_only(&source)
    };
    assert_eq!(verdict(mount, &source, "shop", &paths), "Ok(Unmapped)");
    mount.is_read_only = false;
    let refusal = verdict(mount, &source, "shop", &paths);
    assert!(refusal.contains("exempt_namespaces") && !refusal.contains("host_paths"));
}

#[test]
fn a_sub_path_is_own_only_within_one_of_the_pods_volumes() {
    for (origin, is_own) in [
        ("/k/pods/u/volumes/kubernetes.io~empty-dir/v/a", true),
        ("/k/pods/u/volumes/kubernetes.io~csi/pv/mount/a", true),
        ("/k/pods/u/volumes/kubernetes.io~csi/pv", false),
        ("/k/pods/u/volumes/kubernetes.io~empty-dir", false),
        ("/k/pods/u/volumes", false),
        ("/etc/pods/u/volumes/kubernetes.io~empty-dir/v", false),
    ] {
        let source = sub_path_of(origin);
        let found = kubelet::is_own(&source, &source.real, "u");
        assert_eq!(found, is_own, "{origin}");
    }
}

#[test]
fn own_means_below_the_pods_directory_by_name_and_in_fact() {
    let own = "/data/kubelet/pods/u/volumes/kubernetes.io~empty-dir/v";
    for (sent, source, is_own) in [
        (
            "/k/pods/u/volumes/kubernetes.io~empty-dir/v",
            direct(own),
            true,
        ),
        ("/k/pods/u/etc-hosts", direct("/k/pods/u/etc-hosts"), true),
        (
            "/k/pods/u/volume-subpaths/v/app/0",
            sub_path_of("/etc"),
            false,
        ),
        ("/k/pods/u/../w/volumes", direct("/k/pods/w/volumes"), false),
        ("/k/pods/u/link", direct("/etc"), false),
        ("/tmp/link", direct(own), false),
    ] {
        let found = kubelet::is_own(&source, Path::new(sent), "u");
        assert_eq!(found, is_own, "{sent} {source:?}");
    }
}
