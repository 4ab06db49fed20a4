//! Compiles the `.proto` files without a system protoc, and derives the editor's field handles.

use std::error::Error;
use std::fmt::Write as _;
use std::path::PathBuf;
use std::{env, fs};

use heck::{ToShoutySnakeCase, ToUpperCamelCase};
use protox::prost_reflect::{DescriptorPool, FieldDescriptor, Kind};

/// The messages that crictl's pod and container files hold, under their protobuf names.
const IN_CRICTL_FILES: &str = "PodSandboxConfig PodSandboxMetadata LinuxPodSandboxConfig \
    LinuxSandboxSecurityContext NamespaceOption UserNamespace IDMapping Int64Value ContainerConfig \
    ContainerMetadata Mount ImageSpec Device CDIDevice Capability LinuxContainerConfig \
    LinuxContainerResources LinuxContainerSecurityContext SecurityProfile";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=cri.proto");
    let mut compiler = protox::Compiler::new(["."])?;
    compiler.open_file("cri.proto")?;

    let pool = compiler.descriptor_pool();
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out_dir.join("fields.rs"), field_handles(&pool)?)?;
    fs::write(out_dir.join("declared.rs"), declared_fields(&pool)?)?;

    let readable = "#[derive(serde::Deserialize)] #[serde(default)]";
    let builder = (IN_CRICTL_FILES.split_whitespace())
        .fold(tonic_prost_build::configure(), |builder, name| {
            builder.message_attribute(format!(".runtime.v1.{name}"), readable)
        });
    builder
        .field_attribute("ContainerConfig.envs", "#[serde(skip)]")
        .field_attribute(
            "ContainerConfig.CDI_devices",
            r#"#[serde(alias = "CDI_devices")]"#,
        )
        .field_attribute("Mount.uidMappings", r#"#[serde(alias = "uidMappings")]"#)
        .field_attribute("Mount.gidMappings", r#"#[serde(alias = "gidMappings")]"#)
        .build_server(false)
        .build_transport(false)
        .bytes(".")
        .btree_map(".")
        .skip_debug([".runtime.v1.AuthConfig", ".runtime.v1.PullImageRequest"])
        .compile_fds(compiler.file_descriptor_set())?;
    other_apis()
}

fn other_apis() -> Result<(), Box<dyn Error>> {
    let compile = |file: &str| {
        println!("cargo::rerun-if-changed={file}");
        protox::compile([file], ["."])
    };
    let plain = |server| {
        tonic_prost_build::configure()
            .build_server(server)
            .build_transport(false)
            .btree_map(".")
    };
    let builder = |server| plain(server).codec_path("crate::plugin_codec::PluginCodec");
    builder(true).compile_fds(compile("device_plugin.proto")?)?;
    builder(false).compile_fds(compile("plugin_registration.proto")?)?;

    println!("cargo::rerun-if-changed=containerd");
    plain(false).compile_fds(compile("containerd/leases.proto")?)?;
    plain(false).compile_fds(compile("containerd/snapshots.proto")?)?;

    let mut dra = compile("dra.proto")?;
    builder(false).compile_fds(dra.clone())?;
    // A second client, which sends v1's messages to v1beta1's paths.
    for file in &mut dra.file {
        file.package = Some(format!("{}beta1", file.package()));
        file.message_type.clear();
    }
    let beta = builder(false).extern_path(".k8s.io.kubelet.pkg.apis.dra.v1", "crate::dra");
    Ok(beta.compile_fds(dra)?)
}

/// One constant for each field, so that no field number is written twice.
fn field_handles(pool: &DescriptorPool) -> Result<String, std::fmt::Error> {
    let mut code = String::new();
    for message in pool.all_messages().filter(|m| !m.is_map_entry()) {
        writeln!(code, "impl {} {{", message.name().to_upper_camel_case())?;
        for field in message.fields() {
            writeln!(
                code,
                "    pub const {}: Field<Self, shape::{}> = Field::new({});",
                field.name().to_shouty_snake_case(),
                shape(&field),
                field.number(),
            )?;
        }
        writeln!(code, "}}")?;
    }
    Ok(code)
}

/// The table by which `limits.rs` follows a request into its messages.
fn declared_fields(pool: &DescriptorPool) -> Result<String, std::fmt::Error> {
    let mut code = String::from("&[\n");
    for message in pool.all_messages().filter(|m| !m.is_map_entry()) {
        for field in message.fields() {
            let kind = match field.kind() {
                Kind::Message(_) if field.is_map() => "Text".to_owned(),
                Kind::Message(inner) if field.is_list() => format!("Many({:?})", inner.name()),
                Kind::Message(inner) => format!("One({:?})", inner.name()),
                Kind::String | Kind::Bytes => "Text".to_owned(),
                _ if field.is_list() => "Numbers".to_owned(),
                _ => continue,
            };
            writeln!(
                code,
                "Declared {{ message: {:?}, number: {}, name: {:?}, kind: Kind::{kind} }},",
                message.name(),
                field.number(),
                field.name(),
            )?;
        }
    }
    Ok(code + "]")
}

fn shape(field: &FieldDescriptor) -> String {
    match field.kind() {
        Kind::Message(_) if field.is_map() => "Map".to_owned(),
        Kind::Message(message) => {
            let count = if field.is_list() { "Many" } else { "One" };
            format!("{count}<{}>", message.name().to_upper_camel_case())
        }
        Kind::String if !field.is_list() => "Text".to_owned(),
        Kind::Int64 if !field.is_list() => "Int".to_owned(),
        Kind::Bool if !field.is_list() => "Flag".to_owned(),
        _ => "Scalar".to_owned(),
    }
}
