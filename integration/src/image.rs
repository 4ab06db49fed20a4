//! OCI images: the shim's own, and those of a static busybox, so that no test needs a
//! public registry.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

use crate::architecture::Architecture;
use crate::process::Run;
use crate::tools;

/// The main process of an image. As PID 1 it must handle SIGTERM itself to stop promptly.
pub const IDLE: &str = "trap 'exit 0' TERM INT; while :; do sleep 3600 & wait; done";

/// Content with its media type and digest.
#[derive(Clone)]
pub struct Blob {
    pub media_type: &'static str,
    pub digest: String,
    pub bytes: Vec<u8>,
}

impl Blob {
    pub(crate) fn new(media_type: &'static str, bytes: Vec<u8>) -> Self {
        let digest = format!("sha256:{:x}", Sha256::digest(&bytes));
        Self {
            media_type,
            digest,
            bytes,
        }
    }

    pub(crate) fn json(media_type: &'static str, value: &Value) -> Self {
        Self::new(media_type, value.to_string().into_bytes())
    }

    pub(crate) fn descriptor(&self) -> Value {
        json!({"mediaType": self.media_type, "digest": self.digest, "size": self.bytes.len()})
    }
}

/// An image for one platform.
#[derive(Clone)]
pub struct Image {
    pub manifest: Blob,
    pub config: Blob,
    pub layer: Blob,
    /// Those on top of `layer`, the lowest first.
    upper_layers: Vec<Blob>,
}

/// A layer whose files may have owners and capabilities.
pub struct Layer(Builder<Vec<u8>>);

impl Default for Layer {
    fn default() -> Self {
        Self(Builder::new(Vec::new()))
    }
}

impl Layer {
    pub fn directory(mut self, path: &str, mode: u32, uid: u64, gid: u64) -> Result<Self> {
        let mut header = header(EntryType::Directory, mode, 0);
        header.set_uid(uid);
        header.set_gid(gid);
        self.0.append_data(&mut header, path, &[][..])?;
        Ok(self)
    }

    pub fn file(mut self, path: &str, mode: u32, bytes: &[u8]) -> Result<Self> {
        add_file(&mut self.0, path, mode, bytes)?;
        Ok(self)
    }

    pub fn link(mut self, path: &str, target: &str) -> Result<Self> {
        let mut header = header(EntryType::Symlink, 0o777, 0);
        self.0.append_link(&mut header, path, target)?;
        Ok(self)
    }

    /// A program that gains the capability of this number, as after `setcap NAME=ep`.
    pub fn capable_file(mut self, path: &str, capability: u8, bytes: &[u8]) -> Result<Self> {
        let words: [u32; 5] = [0x0200_0001, 1 << capability, 0, 0, 0];
        let value = words.map(u32::to_le_bytes).concat();
        let attribute = ("SCHILY.xattr.security.capability", &value[..]);
        self.0.append_pax_extensions([attribute])?;
        self.file(path, 0o755, bytes)
    }
}

const INDEX: &str = "application/vnd.oci.image.index.v1+json";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

impl Image {
    /// All of busybox's commands in `/bin`. Without a command of its own, a container idles.
    pub fn busybox() -> Result<Self> {
        Self::variant("busybox")
    }

    /// The image of a pod's sandbox.
    pub fn pause() -> Result<Self> {
        // critest looks for a stray `sleep` among all of a pod's processes.
        let idle = IDLE.replace("sleep 3600", "usleep 2000000000");
        Self::variant("pause")?.with_setting("Cmd", ["/bin/sh", "-c", &idle])
    }

    /// busybox with `name` in `/etc/image`, so that it shares no blob with another variant.
    pub fn variant(name: &str) -> Result<Self> {
        Self::of(
            layer(name)?,
            &json!({"Env": ["PATH=/bin"], "Cmd": ["/bin/sh", "-c", IDLE]}),
        )
    }

    /// One with this tar archive as its layer, and these settings.
    pub(crate) fn of(layer: Vec<u8>, settings: &Value) -> Result<Self> {
        let layer = Blob::new("application/vnd.oci.image.layer.v1.tar", layer);
        let config = Blob::json(
            "application/vnd.oci.image.config.v1+json",
            &json!({
                "architecture": Architecture::native()?.to_string(),
                "os": "linux",
                "config": settings,
                "rootfs": {"type": "layers", "diff_ids": [layer.digest]},
            }),
        );
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": config.descriptor(),
            "layers": [layer.descriptor()],
        });
        Ok(Self {
            manifest: Blob::json(MANIFEST, &manifest),
            config,
            layer,
            upper_layers: Vec::new(),
        })
    }

    /// The same image, declaring volumes at `paths`.
    pub fn with_volumes(self, paths: &[&str]) -> Result<Self> {
        let volumes = paths.iter().map(|path| (*path, json!({}))).collect();
        self.reseal(|config| config["config"]["Volumes"] = volumes)
    }

    /// The same image, declared to be for `architecture`.
    pub(crate) fn with_architecture(self, architecture: Architecture) -> Result<Self> {
        self.reseal(|config| config["architecture"] = architecture.to_string().into())
    }

    /// The same image with a setting such as `User` or `Cmd`.
    pub fn with_setting(self, name: &str, value: impl Into<Value>) -> Result<Self> {
        self.reseal(|config| config["config"][name] = value.into())
    }

    /// The same image with `count` more files of `size` bytes.
    pub fn with_files(self, count: usize, size: usize) -> Result<Self> {
        let content = vec![1; size];
        self.adding((0..count).map(|name| (format!("var/{name}"), 0o644, &content[..])))
    }

    /// The same image with these paths, modes and contents, in place of any that it has.
    pub fn adding<'a>(
        mut self,
        files: impl IntoIterator<Item = (impl AsRef<str>, u32, &'a [u8])>,
    ) -> Result<Self> {
        let (files, mut tar) = (Vec::from_iter(files), Builder::new(Vec::new()));
        // CRI-O refuses a layer that has a path twice.
        for entry in tar::Archive::new(&self.layer.bytes[..]).entries()? {
            let entry = entry?;
            let is_it = |path: &str| path.as_bytes() == &*entry.path_bytes();
            if !files.iter().any(|(path, ..)| is_it(path.as_ref())) {
                tar.append(&entry.header().clone(), entry)?;
            }
        }
        for (path, mode, content) in files {
            add_file(&mut tar, path.as_ref(), mode, content)?;
        }
        self.layer = Blob::new(self.layer.media_type, tar.into_inner()?);
        self.reseal(|_| {})
    }

    /// The same image with one more layer on top.
    pub fn with_layer(mut self, layer: Layer) -> Result<Self> {
        let blob = Blob::new(self.layer.media_type, layer.0.into_inner()?);
        self.upper_layers.push(blob);
        self.reseal(|_| {})
    }

    fn layers(&self) -> impl Iterator<Item = &Blob> {
        [&self.layer].into_iter().chain(&self.upper_layers)
    }

    /// Edits the config, and makes the manifest match it and the layers.
    fn reseal(mut self, edit: impl FnOnce(&mut Value)) -> Result<Self> {
        let mut config: Value = serde_json::from_slice(&self.config.bytes)?;
        edit(&mut config);
        config["rootfs"]["diff_ids"] = self.layers().map(|layer| json!(layer.digest)).collect();
        self.config = Blob::json(self.config.media_type, &config);
        let mut manifest: Value = serde_json::from_slice(&self.manifest.bytes)?;
        manifest["config"] = self.config.descriptor();
        manifest["layers"] = self.layers().map(Blob::descriptor).collect();
        self.manifest = Blob::json(MANIFEST, &manifest);
        Ok(self)
    }

    pub fn blobs(&self) -> Vec<&Blob> {
        [&self.manifest, &self.config]
            .into_iter()
            .chain(self.layers())
            .collect()
    }

    /// An index that offers this image for `architecture` alone.
    pub fn index_for(&self, architecture: &str) -> Blob {
        index(&[self.entry_for(architecture)])
    }

    fn entry_for(&self, architecture: impl Into<Value>) -> Value {
        let mut entry = self.manifest.descriptor();
        entry["platform"] = json!({"os": "linux", "architecture": architecture.into()});
        entry
    }

    /// Writes an archive that `ctr images import` stores as `reference` (`host/name:tag`).
    pub fn write_archive(&self, reference: &str, path: &Path) -> Result<()> {
        write_layout(&self.manifest, &self.blobs(), reference, path)
    }
}

fn index(entries: &[Value]) -> Blob {
    let index = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": entries});
    Blob::json(INDEX, &index)
}

/// Writes an archive in which `reference` names an index, with each image under its architecture.
pub(crate) fn write_index_archive(images: &[Image], reference: &str, path: &Path) -> Result<()> {
    let mut entries = Vec::new();
    for image in images {
        let mut config: Value = serde_json::from_slice(&image.config.bytes)?;
        entries.push(image.entry_for(config["architecture"].take()));
    }
    // Tools take each entry of the archive's own index for a tag, so this index lies below it.
    let index = index(&entries);
    let blobs = Vec::from_iter(images.iter().flat_map(Image::blobs).chain([&index]));
    write_layout(&index, &blobs, reference, path)
}

/// `tagged` is one of `blobs`.
fn write_layout(tagged: &Blob, blobs: &[&Blob], reference: &str, path: &Path) -> Result<()> {
    let mut entry = tagged.descriptor();
    entry["annotations"] = json!({"io.containerd.image.name": reference, "org.opencontainers.image.ref.name": reference.rsplit(':').next()});
    let index = json!({"schemaVersion": 2, "manifests": [entry]}).to_string();
    let mut tar = Builder::new(File::create(path)?);
    let layout = br#"{"imageLayoutVersion":"1.0.0"}"#;
    add_file(&mut tar, "oci-layout", 0o644, layout)?;
    add_file(&mut tar, "index.json", 0o644, index.as_bytes())?;
    for blob in blobs {
        let name = format!("blobs/{}", blob.digest.replace(':', "/"));
        add_file(&mut tar, &name, 0o644, &blob.bytes)?;
    }
    Ok(tar.finish()?)
}

fn layer(name: &str) -> Result<Vec<u8>> {
    let busybox = tools::busybox()?;
    let mut tar = Builder::new(Vec::new());
    for dir in ["bin", "dev", "etc", "proc", "root", "sys", "tmp", "var"] {
        let mode = if dir == "tmp" { 0o1777 } else { 0o755 };
        tar.append_data(&mut header(EntryType::Directory, mode, 0), dir, &[][..])?;
    }
    add_file(&mut tar, "bin/busybox", 0o755, &fs::read(&busybox)?)?;
    let commands = Command::new(&busybox).arg("--list").read()?;
    for command in commands.lines().filter(|command| *command != "busybox") {
        let mut link = header(EntryType::Symlink, 0o777, 0);
        tar.append_link(&mut link, format!("bin/{command}"), "busybox")?;
    }
    let users = b"root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n";
    add_file(&mut tar, "etc/passwd", 0o644, users)?;
    add_file(
        &mut tar,
        "etc/group",
        0o644,
        b"root:x:0:\nnogroup:x:65534:\n",
    )?;
    add_file(&mut tar, "etc/image", 0o644, name.as_bytes())?;
    Ok(tar.into_inner()?)
}

pub(crate) fn add_file(
    tar: &mut Builder<impl Write>,
    path: &str,
    mode: u32,
    bytes: &[u8],
) -> Result<()> {
    let mut header = header(EntryType::Regular, mode, bytes.len());
    Ok(tar.append_data(&mut header, path, bytes)?)
}

fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}
