//! Packs a pair of binaries into a .deb, an rpm, a tarball and an image, with units, manuals and checksums.
//!
//! The same binaries and `SOURCE_DATE_EPOCH` give the same bytes.

pub mod names;
mod programs;
pub mod unpack;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use rpm::{BuildConfig, CompressionType, FileOptions, PackageBuilder};
use serde_json::json;

use self::names::VERSION;
pub use self::programs::Programs;
use crate::architecture::Architecture;
use crate::image::{Image, add_file, write_index_archive};
use crate::process::Run;
use crate::workspace;

const NEEDRESTART_RULE: &str = "/etc/needrestart/conf.d/cri-shim.conf";
pub const PROGRAMS: [&str; 2] = ["cri-shim", "cri-shim-oci"];

/// The files of every package, laid out under a prefix such as `/usr`.
pub struct Contents {
    stage: tempfile::TempDir,
    architecture: Architecture,
    is_static: bool,
}

impl Contents {
    /// Lays them out in a temporary directory under `scratch`.
    pub fn of(bin_dir: &Path, scratch: &Path) -> Result<Self> {
        let programs = Programs::in_dir(bin_dir)?;
        Self::with_manuals_of(&programs, &programs, scratch)
    }

    /// The same for programs of any architecture. `native` must be able to run on this machine.
    pub fn with_manuals_of(programs: &Programs, native: &Programs, scratch: &Path) -> Result<Self> {
        let contents = Self {
            stage: tempfile::tempdir_in(scratch)?,
            architecture: programs.architecture,
            is_static: programs.is_static,
        };
        let (prefix, source) = (contents.prefix(), workspace::root());
        for name in PROGRAMS {
            copy(&programs.dir.join(name), &prefix.join("bin"))?;
        }
        let mut shim = Command::new(native.dir.join(PROGRAMS[0]));
        shim.arg("write-manuals").arg(prefix.join("share")).read()?;
        let mut gzip = Command::new("gzip");
        gzip.arg("-9nr").arg(prefix.join("share/man")).read()?;
        let docs = prefix.join("share/doc/cri-shim");
        for name in [
            "README.md",
            "CHANGELOG.md",
            "LICENSE",
            "docs",
            "packaging/config.toml",
            "packaging/alerts.yaml",
        ] {
            copy(&source.join(name), &docs)?;
        }
        Ok(contents)
    }

    fn prefix(&self) -> PathBuf {
        self.stage.path().join("prefix")
    }

    /// `compression` is one of dpkg-deb's, such as `xz` or `none`.
    pub fn deb(&self, out: &Path, compression: &str) -> Result<PathBuf> {
        let (root, packaging) = (
            self.stage.path().join("deb"),
            workspace::root().join("packaging"),
        );
        copy(&self.prefix().join("."), &root.join("usr"))?;
        copy(&packaging.join("debian/."), &root.join("DEBIAN"))?;
        copy(&packaging.join("config.toml"), &root.join("etc/cri-shim"))?;
        fs::create_dir_all(root.join("etc/needrestart/conf.d"))?;
        fs::copy(
            packaging.join("needrestart.conf"),
            root.join(&NEEDRESTART_RULE[1..]),
        )?;
        write_units(&root.join("usr"), "/usr")?;
        let docs = root.join("usr/share/doc/cri-shim");
        fs::rename(docs.join("LICENSE"), docs.join("copyright"))?;

        let architecture = self.architecture;
        let usage = (Command::new("du")
            .args(["-sk", "--apparent-size"])
            .arg(&root))
        .read()?;
        let size = usage.split_whitespace().next().unwrap_or_default();
        let mut control = fs::read_to_string(packaging.join("debian/control"))?;
        control += &format!("Version: {VERSION}\nArchitecture: {architecture}\n");
        control += &format!("Installed-Size: {size}\n");
        if !self.is_static {
            control += "Depends: libc6, libgcc-s1\n";
        }
        fs::write(root.join("DEBIAN/control"), control)?;
        even_out_modes(&root)?;

        let file = out.join(names::deb(architecture));
        Command::new("dpkg-deb")
            .args(["--root-owner-group", &format!("-Z{compression}"), "--build"])
            .args([&root, &file])
            .env("SOURCE_DATE_EPOCH", epoch())
            .read()?;
        Ok(file)
    }

    pub fn rpm(&self, out: &Path) -> Result<PathBuf> {
        let (root, packaging) = (
            self.stage.path().join("rpm"),
            workspace::root().join("packaging"),
        );
        copy(&self.prefix().join("."), &root)?;
        write_units(&root, "/usr")?;
        move_zsh_completions(&root)?;
        even_out_modes(&root)?;
        let script = |name: &str| fs::read_to_string(packaging.join("rpm").join(name));
        let mut builder = PackageBuilder::new(
            "cri-shim",
            VERSION,
            "Apache-2.0",
            self.architecture.machine(),
            "Proxy between the kubelet and containerd or CRI-O",
        );
        builder
            .using_config(
                BuildConfig::v4()
                    .compression(CompressionType::Gzip)
                    .source_date(epoch().parse::<u32>()?),
            )
            .post_install_script(script("post")?)
            .pre_uninstall_script(script("preun")?)
            .post_uninstall_script(script("postun")?)
            .with_file(
                packaging.join("config.toml"),
                FileOptions::new("/etc/cri-shim/config.toml")
                    .permissions(0o644)
                    .config()
                    .noreplace(),
            )?
            .with_file(
                packaging.join("needrestart.conf"),
                FileOptions::new(NEEDRESTART_RULE)
                    .permissions(0o644)
                    .config(),
            )?;
        // Files only, since it must not own directories such as /usr/bin.
        let files = Command::new("find")
            .args([".", "-type", "f", "-printf", "%P\\n"])
            .current_dir(&root)
            .read()?;
        for file in files.lines() {
            builder.with_file(root.join(file), FileOptions::new(format!("/usr/{file}")))?;
        }
        let file = out.join(names::rpm(self.architecture));
        builder.build()?.write_file(&file)?;
        Ok(file)
    }

    /// To be unpacked into `/usr/local`.
    pub fn tarball(&self, out: &Path) -> Result<PathBuf> {
        let name = names::tarball_top(self.architecture);
        let (root, file) = (
            self.stage.path().join(&name),
            out.join(names::tarball(self.architecture)),
        );
        copy(&self.prefix().join("."), &root)?;
        write_units(&root, "/usr/local")?;
        move_zsh_completions(&root)?;
        even_out_modes(&root)?;
        Command::new("tar")
            .args(["--sort=name", "--owner=0", "--group=0", "--numeric-owner"])
            .args([&format!("--mtime=@{}", epoch()), "--gzip", "--create"])
            .args(["--file".as_ref(), &*file, "-C".as_ref(), self.stage.path()])
            .arg(name)
            .read()?;
        Ok(file)
    }
}

/// The Helm chart's image, as an OCI archive whose one tag serves the architectures of all `packed`.
pub fn image_archive(packed: &[&Programs], out: &Path) -> Result<PathBuf> {
    let architectures = Vec::from_iter(packed.iter().map(|programs| programs.architecture));
    let images: Result<Vec<_>> = packed.iter().map(|programs| image(&programs.dir)).collect();
    let file = out.join(names::image_archive(&architectures));
    write_index_archive(&images?, &names::image_reference(), &file)?;
    Ok(file)
}

/// The two programs and nothing else. Those of a debug build also get their libraries.
pub fn image(bin_dir: &Path) -> Result<Image> {
    let architecture = Programs::in_dir(bin_dir)?.architecture;
    let mut tar = tar::Builder::new(Vec::new());
    for program in PROGRAMS {
        add_file(
            &mut tar,
            &format!("usr/bin/{program}"),
            0o755,
            &fs::read(bin_dir.join(program))?,
        )?;
    }
    let libraries = Command::new("ldd")
        .arg(bin_dir.join(PROGRAMS[0]))
        .read()
        .unwrap_or_default();
    for library in libraries
        .split_whitespace()
        .filter(|word| word.starts_with('/'))
    {
        add_file(&mut tar, &library[1..], 0o755, &fs::read(library)?)?;
    }
    // The manager runs the node's own systemctl, by this PATH.
    Image::of(
        tar.into_inner()?,
        &json!({"Entrypoint": ["/usr/bin/cri-shim"], "Env": ["PATH=/usr/sbin:/usr/bin:/sbin:/bin"]}),
    )?
    .with_architecture(architecture)
}

/// To where zsh looks, outside Debian's own packages.
fn move_zsh_completions(prefix: &Path) -> Result<()> {
    let zsh = prefix.join("share/zsh");
    Ok(fs::rename(
        zsh.join("vendor-completions"),
        zsh.join("site-functions"),
    )?)
}

/// Writes `SHA256SUMS` beside `files`, which are in `out`.
pub fn checksums(out: &Path, files: &[PathBuf]) -> Result<PathBuf> {
    let names = files.iter().filter_map(|file| file.file_name());
    let sums = (Command::new("sha256sum").args(names).current_dir(out)).read()?;
    let file = out.join(names::CHECKSUMS);
    fs::write(&file, sums + "\n")?;
    Ok(file)
}

/// Into `stage`, for programs that will be under `prefix`.
fn write_units(stage: &Path, prefix: &str) -> Result<()> {
    let directory = stage.join("lib/systemd/system");
    fs::create_dir_all(&directory)?;
    for unit in ["cri-shim.socket", "cri-shim.service"] {
        let text = fs::read_to_string(workspace::root().join("packaging").join(unit))?;
        let text = text.replace("/usr/bin/cri-shim", &format!("{prefix}/bin/cri-shim"));
        fs::write(directory.join(unit), text)?;
    }
    Ok(())
}

/// The time of every packed file: as the builder says, else the last commit's.
fn epoch() -> String {
    let mut git = Command::new("git");
    git.args(["log", "-1", "--format=%ct"]);
    let committed = || git.current_dir(workspace::root()).read().ok();
    let epoch = std::env::var("SOURCE_DATE_EPOCH").ok().or_else(committed);
    epoch.unwrap_or("1".into())
}

fn copy(source: &Path, directory: &Path) -> Result<()> {
    fs::create_dir_all(directory)?;
    let copied = Command::new("cp")
        .arg("-RL")
        .args([source, directory])
        .read();
    (copied.map(drop)).with_context(|| format!("cannot pack {}", source.display()))
}

/// Whatever the umask of the checkout and of this process.
fn even_out_modes(root: &Path) -> Result<()> {
    let mut chmod = Command::new("chmod");
    chmod.args(["-R", "u=rwX,go=rX,a-s"]).arg(root).run()
}
