//! The allocator against cases worked out from the kubelet's rules, and on random machines.
#![cfg(test)]

use cri_shim_agent::cpu::{CpuSet, Place, Rules, Shortage, Topology, pack};
use cri_shim_agent::pods::{ContainerFacts, PodFacts, Role};
use cri_shim_agent::qos::Qos;
use cri_shim_agent::quantity::parse_millis;

fn set(list: &str) -> CpuSet {
    list.parse().unwrap()
}

fn machine(cpus: u16, place: impl Fn(u16) -> [u16; 3]) -> Topology {
    let place = |cpu| {
        let [core, socket, numa_node] = place(cpu);
        Place {
            cpu,
            core,
            socket: socket.into(),
            numa_node,
        }
    };
    Topology::new(&(0..cpus).map(place).collect::<Vec<_>>())
}

/// One socket of four cores: (0,4) (1,5) (2,6) (3,7).
fn a() -> Topology {
    machine(8, |cpu| [cpu % 4, 0, 0])
}

/// Two sockets, even and odd, of three cores: (0,6) (1,7) …
fn b() -> Topology {
    machine(12, |cpu| [cpu % 6, cpu % 2, cpu % 2])
}

/// One socket without SMT, of NUMA nodes 0-3 and 4-7.
fn c() -> Topology {
    machine(8, |cpu| [cpu, 0, cpu / 4])
}

fn rules(reserved: &str) -> Rules {
    Rules {
        reserved: set(reserved),
        ..Rules::default()
    }
}

fn full_cores(reserved: &str) -> Rules {
    Rules {
        full_pcpus_only: true,
        ..rules(reserved)
    }
}

#[test]
fn a_reservation_by_amount_is_rounded_up_and_packed() {
    for (case, amount, expected) in [(1, "500m", "0"), (2, "1500m", "0,4")] {
        let count = usize::try_from(parse_millis(amount).unwrap().div_ceil(1000)).unwrap();
        let chosen = pack(&a(), count, a().cpus().clone());
        assert_eq!(chosen, Some(set(expected)), "case {case}");
    }
}

#[test]
fn cpus_are_chosen_in_the_kubelets_order() {
    let strict = Rules {
        strict: true,
        ..rules("0")
    };
    for (case, topology, rules, taken, count, own, shared) in [
        (3, a(), rules("0"), "", 1, "4", "0-3,5-7"),
        (4, a(), rules("0"), "", 2, "1,5", "0,2-4,6-7"),
        (5, a(), rules("0"), "", 3, "1,4-5", "0,2-3,6-7"),
        (7, a(), rules("0"), "1-3,7", 2, "4-5", "0,6"),
        (9, b(), rules("0"), "", 2, "2,8", "0-1,3-7,9-11"),
        (10, b(), rules("0"), "", 5, "2,4,6,8,10", "0-1,3,5,7,9,11"),
        (11, b(), rules("0"), "", 6, "1,3,5,7,9,11", "0,2,4,6,8,10"),
        (12, b(), rules("0"), "", 8, "1-3,5,7-9,11", "0,4,6,10"),
        (13, b(), rules("0,6"), "2,8", 4, "1,4,7,10", "0,3,5-6,9,11"),
        (14, b(), rules("1"), "", 1, "7", "0-6,8-11"),
        (15, c(), rules("0"), "", 3, "1-3", "0,4-7"),
        (16, c(), rules("0"), "", 4, "4-7", "0-3"),
        (18, a(), full_cores("0"), "", 6, "1-3,5-7", "0,4"),
        (24, a(), strict, "", 2, "1,5", "2-4,6-7"),
    ] {
        let chosen = rules.allocate(&topology, count, &set(taken));
        assert_eq!(chosen, Ok(set(own)), "case {case}");
        let taken = set(taken).with(&set(own));
        assert_eq!(rules.shared(&topology, &taken), set(shared), "case {case}");
    }
}

#[test]
fn a_shortage_gives_its_kind_and_numbers() {
    let too_few = "exclusive CPUs, and too few physical CPUs are free for full_pcpus_only:";
    for (case, rules, taken, count, text) in [
        (
            6,
            rules("0"),
            "",
            8,
            "8 exclusive CPUs, and 7 are free (1-7)",
        ),
        (
            17,
            full_cores("0"),
            "",
            3,
            "not a multiple of the 2 threads",
        ),
        (17, full_cores("0"), "", 3, "have 2 or 4, and 6 are free"),
        (19, full_cores("0,1"), "", 6, &format!("6 {too_few} 4,")),
        (
            20,
            full_cores("0,1"),
            "2-3,6-7",
            2,
            &format!("2 {too_few} 0,"),
        ),
    ] {
        let error = rules.allocate(&a(), count, &set(taken));
        let error = error.unwrap_err().to_string();
        assert!(error.contains(text), "case {case}: {error}");
    }
}

#[test]
fn a_fraction_of_a_cpu_is_shared() {
    let container = ContainerFacts {
        cpu_millis: 1500,
        ..ContainerFacts::default()
    };
    let pod = PodFacts {
        qos: Qos::Guaranteed,
        critical: false,
        has_pod_resources: false,
        settled: true,
        containers: Vec::new(),
    };
    assert_eq!(pod.exclusive_cpus(&container), 0, "case 8");
    assert_eq!(rules("0").shared(&a(), &set("")), set("0-7"));
}

#[test]
fn only_an_init_containers_cpus_are_used_again() {
    for (case, role, counts, first, second, shared) in [
        (21, Role::Init, [4, 2], "1-2,5-6", "1,5", "0,3-4,7"),
        (22, Role::Init, [2, 1], "1,5", "4", "0,2-3,6-7"),
        (23, Role::Sidecar, [2, 2], "1,5", "2,6", "0,3-4,7"),
    ] {
        let rules = rules("0");
        let none = set("");
        let taken = rules.allocate(&a(), counts[0], &none).unwrap();
        let in_use = if role.ends_first() { &none } else { &taken };
        let own = rules.allocate(&a(), counts[1], in_use).unwrap();
        let rest = rules.shared(&a(), &taken.with(&own));
        let expected = [first, second, shared].map(set);
        assert_eq!([taken, own, rest], expected, "case {case}");
    }
}

#[test]
fn on_any_machine_exclusive_sets_are_whole_and_disjoint() {
    let mut rng = fastrand::Rng::with_seed(5);
    for _ in 0..300 {
        let [cores, threads, sockets, nodes] = [16, 4, 3, 4].map(|most| rng.u16(1..=most));
        let online = (0..cores * threads).filter(|_| rng.u8(..10) > 0);
        let places: Vec<_> = (online.map(|cpu| (cpu, cpu % cores)))
            .map(|(cpu, core)| Place {
                cpu,
                core,
                socket: (core * sockets / cores).into(),
                numa_node: core * nodes / cores,
            })
            .collect();
        let topology = Topology::new(&places);
        let rules = Rules {
            reserved: (0..rng.u8(..3)).map(|_| rng.u16(..8)).collect(),
            strict: true,
            full_pcpus_only: rng.bool(),
        };
        let mut owners: Vec<CpuSet> = Vec::new();
        for _ in 0..30 {
            let taken: CpuSet = owners.iter().flat_map(CpuSet::iter).collect();
            let count = rng.usize(1..9);
            let free = rules.shared(&topology, &taken);
            match rules.allocate(&topology, count, &taken) {
                Ok(own) => {
                    assert!(own.len() == count && own.without(&free).is_empty());
                    let is_mine = |place: &Place| own.contains(place.cpu);
                    let is_split = |core: &Place| {
                        (places.iter()).any(|other| other.core == core.core && !is_mine(other))
                    };
                    let splits = places.iter().filter(|p| is_mine(p)).any(is_split);
                    assert!(!(rules.full_pcpus_only && splits), "{own:?} of {places:?}");
                    owners.push(own);
                }
                Err(Shortage::Cpus { .. }) => assert!(free.len() < count),
                Err(_) => assert!(rules.full_pcpus_only),
            }
            if !owners.is_empty() && rng.u8(..3) == 0 {
                owners.swap_remove(rng.usize(..owners.len()));
            }
        }
    }
}
