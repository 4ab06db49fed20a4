//! The editor changes what it is told to, and not one other byte.

use bytes::Bytes;
use cri_shim_proto::cri::{
    ContainerConfig, CreateContainerRequest, IdMapping, KeyValue, LinuxContainerConfig,
    LinuxContainerResources, Mount,
};
use cri_shim_proto::{DecodeError, Editor, Message};
use fastrand::Rng;
use prost::encoding::{WireType, encode_key, encode_varint};

fn delimited(number: u32, payload: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_key(number, WireType::LengthDelimited, &mut bytes);
    encode_varint(payload.len() as u64, &mut bytes);
    [&bytes, payload].concat()
}

/// Undeclared fields of every wire type, with padded varints that a re-encoding would shorten.
fn unknown_fields(rng: &mut Rng) -> Vec<u8> {
    let mut bytes = Vec::new();
    for _ in 0..rng.usize(0..5) {
        let number = rng.u32(100..500_000_000);
        let (wire_type, length) = match rng.u8(0..5) {
            0 => (WireType::SixtyFourBit, 8),
            1 => (WireType::ThirtyTwoBit, 4),
            2 => {
                encode_key(number, WireType::Varint, &mut bytes);
                bytes.extend([0x81, 0x80, 0x00]);
                continue;
            }
            3 => {
                encode_key(number, WireType::StartGroup, &mut bytes);
                bytes.extend(delimited(1, b"\xff"));
                (WireType::EndGroup, 0)
            }
            _ => {
                let payload: Vec<u8> = (0..rng.usize(0..300)).map(|_| rng.u8(..)).collect();
                bytes.extend(delimited(number, &payload));
                continue;
            }
        };
        encode_key(number, wire_type, &mut bytes);
        bytes.extend((0..length).map(|_| rng.u8(..)));
    }
    bytes
}

/// A create request with this cpuset, and the seed's unknown fields round every level.
fn request(seed: u64, cpus: &str) -> Vec<u8> {
    let mut rng = Rng::with_seed(seed);
    let mut among_unknown =
        |known: &[u8]| [&unknown_fields(&mut rng), known, &unknown_fields(&mut rng)].concat();
    let resources = among_unknown(&delimited(6, cpus.as_bytes()));
    let linux = among_unknown(&delimited(1, &resources));
    let env = [delimited(1, b"KEY"), delimited(2, b"\xff\xfe\x00")].concat();
    let config = among_unknown(&[delimited(6, &env), delimited(15, &linux)].concat());
    among_unknown(&delimited(2, &config))
}

fn edit_config(
    message: Vec<u8>,
    edit: impl FnOnce(&mut Editor<ContainerConfig>) -> Result<(), DecodeError>,
) -> Result<Bytes, DecodeError> {
    let mut editor = Editor::<CreateContainerRequest>::new(message.into())?;
    editor.nested(CreateContainerRequest::CONFIG, edit)?;
    Ok(editor.finish())
}

fn set_cpus(message: Vec<u8>, cpus: &str) -> Result<Bytes, DecodeError> {
    edit_config(message, |config| {
        config.nested(ContainerConfig::LINUX, |linux| {
            linux.nested(LinuxContainerConfig::RESOURCES, |resources| {
                resources.set_text(LinuxContainerResources::CPUSET_CPUS, cpus);
                Ok(())
            })
        })
    })
}

#[test]
fn a_deep_edit_keeps_every_other_byte() {
    for seed in 0..500 {
        let longer = "1,".repeat(100);
        let edited = set_cpus(request(seed, "0-7"), &longer).unwrap();
        assert_eq!(edited, request(seed, &longer), "seed {seed}");
    }
}

#[test]
fn an_edit_that_finds_nothing_to_do_creates_nothing() {
    let edit = |message| {
        edit_config(message, |config| {
            config.clear(ContainerConfig::CDI_DEVICES);
            config.remove_keys(ContainerConfig::LABELS, |_| true)
        })
    };
    assert_eq!(edit(Vec::new()).unwrap(), Vec::new());
    assert_eq!(edit(request(1, "0")).unwrap(), request(1, "0"));
}

#[test]
fn a_message_sent_in_two_parts_is_edited_as_the_receiver_sees_it() {
    let label = |key: &[u8]| delimited(9, &[delimited(1, key), delimited(2, b"v")].concat());
    let message = [
        delimited(2, &label(b"ours")),
        delimited(2, &[label(b"theirs"), label(b"ours")].concat()),
    ];
    let edited = edit_config(message.concat(), |config| {
        config.remove_keys(ContainerConfig::LABELS, |key| key == b"ours")
    });
    assert_eq!(edited.unwrap(), delimited(2, &label(b"theirs")));
}

#[test]
fn lists_and_maps_are_edited_by_item() {
    let mount = |path: &str| Mount {
        container_path: path.into(),
        ..Mount::default()
    };
    let env = |key: &str| KeyValue {
        key: key.into(),
        ..KeyValue::default()
    };
    let mut config = ContainerConfig {
        mounts: vec![mount("/a"), mount("/b")],
        envs: vec![env("A"), env("B")],
        labels: [("k".into(), "old".into())].into(),
        ..ContainerConfig::default()
    };
    let mut editor = Editor::new(config.encode_to_vec().into()).unwrap();
    editor.insert(ContainerConfig::LABELS, "k", "new").unwrap();
    editor
        .remove_items(ContainerConfig::ENVS, |env| env.key == "A")
        .unwrap();
    editor
        .each(ContainerConfig::MOUNTS, |index, mount| {
            mount.extend(Mount::UID_MAPPINGS, (index == 1).then(IdMapping::default));
            Ok(())
        })
        .unwrap();

    config.labels.insert("k".into(), "new".into());
    config.envs.remove(0);
    config.mounts[1].uid_mappings.push(IdMapping::default());
    assert_eq!(ContainerConfig::decode(editor.finish()).unwrap(), config);
}

#[test]
fn a_list_is_edited_the_same_whether_or_not_other_fields_part_its_items() {
    for seed in 0..500 {
        let mut rng = Rng::with_seed(seed);
        let (mut sent, mut expected) = (Vec::new(), Vec::new());
        for _ in 0..rng.usize(0..12) {
            let field = match rng.u8(0..3) {
                0 => unknown_fields(&mut rng),
                1 => delimited(6, &delimited(1, b"KEPT")),
                _ => {
                    sent.extend(delimited(6, &delimited(1, b"GONE")));
                    continue;
                }
            };
            sent.extend(&field);
            expected.extend(field);
        }
        let mut editor = Editor::new(sent.into()).unwrap();
        editor
            .remove_items(ContainerConfig::ENVS, |env| env.key == "GONE")
            .unwrap();
        assert_eq!(editor.finish(), expected, "seed {seed}");
    }
}

#[test]
fn damage_gives_an_error_or_a_message_that_reads_as_edited() {
    let mut rng = Rng::with_seed(7);
    let mut refused = 0;
    for seed in 0..3000 {
        let mut message = request(seed, "0");
        let position = rng.usize(..message.len());
        if rng.bool() {
            message[position] = rng.u8(..)
        } else {
            message.truncate(position)
        }
        let readable = CreateContainerRequest::decode(&message[..]).is_ok();
        match set_cpus(message, "5") {
            Ok(edited) if readable => {
                let config = CreateContainerRequest::decode(edited).unwrap().config;
                assert_eq!(config.unwrap().resources().unwrap().cpuset_cpus, "5");
            }
            Ok(_) => {}
            Err(_) => {
                assert!(!readable, "seed {seed}");
                refused += 1;
            }
        }
    }
    assert!(refused > 100, "only {refused} were refused");
}
