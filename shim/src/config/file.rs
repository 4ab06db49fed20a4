//! Finds and reads the configuration file.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use cri_shim_oci::StateError;

use super::{Config, DEFAULT_FILE, Fault, lapse, last_good};
use crate::machine::Machine;

/// Hundreds of times a real file; it stops a path such as `/dev/zero` from filling memory.
const SIZE_LIMIT: u64 = 1 << 20;
const WAY_OUT: &str =
    "restore the file or, to have no policy, write `auto_namespaces = []` under [userns]";

#[derive(Clone, Default, clap::Args)]
pub struct ConfigFile {
    /// The configuration file [default: /etc/cri-shim/config.toml, if it exists]
    #[arg(long, env = "CRI_SHIM_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

/// A configuration that can be put in force.
#[derive(Clone)]
pub struct Loaded {
    pub config: Config,
    /// Why this is the last good configuration, and not the file's.
    pub error: Option<String>,
    text: String,
}

impl ConfigFile {
    pub fn at(path: PathBuf) -> Self {
        Self { config: Some(path) }
    }

    pub fn path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new(DEFAULT_FILE))
    }

    pub fn load(&self) -> anyhow::Result<Config> {
        self.blame(self.text().and_then(|text| parse(&text)))
    }

    /// Also checks what depends on this machine.
    pub fn load_for_this_node(&self) -> anyhow::Result<Loaded> {
        self.load_in_place_of(|text| self.last_good(text))
    }

    /// The same, for a file that is meant to take the place of `current`.
    pub fn load_as_successor_of(&self, current: &Self) -> anyhow::Result<Loaded> {
        self.load_in_place_of(|text| match self.last_good(text)? {
            None => current.last_good(text),
            own => Ok(own),
        })
    }

    /// The same, for a daemon that knows what is in force.
    pub fn reload(&self, in_force: &Loaded) -> anyhow::Result<Loaded> {
        self.load_in_place_of(|_| Ok(Some(in_force.clone())))
    }

    fn load_in_place_of(
        &self,
        previous: impl FnOnce(&str) -> anyhow::Result<Option<Loaded>>,
    ) -> anyhow::Result<Loaded> {
        let load = || {
            let text = self.text()?;
            let config = parse(&text)?;
            match previous(&text) {
                Ok(Some(previous)) => self.require_policy_keys(&previous.text, &text)?,
                Err(error) if sets_no_key(&text) => bail!(
                    "it {}, which would end any policy of the last good configuration; \
                     {WAY_OUT} ({error})",
                    self.lack("sets no key")
                ),
                _ => {}
            }
            Machine::detect()
                .check_cpus(&config.cpu.reserved)
                .map_err(|refusal| {
                    let key = "reserved";
                    let message = refusal.to_string();
                    locate(&text, Fault { key, message })
                })?;
            let error = None;
            Ok(Loaded {
                config,
                error,
                text,
            })
        };
        self.blame(load())
    }

    /// A typo must not cost the node its runtime.
    pub fn load_or_last_good(&self) -> anyhow::Result<Loaded> {
        self.load_for_this_node().or_else(|error| {
            match self.last_good(&self.text().unwrap_or_default()) {
                Ok(Some(last)) => Ok(Loaded {
                    error: Some(format!("{error:#}")),
                    ..last
                }),
                _ => Err(error),
            }
        })
    }

    /// It is not checked again: a later release may be stricter, and must not end its policy.
    fn last_good(&self, bad: &str) -> anyhow::Result<Option<Loaded>> {
        let load = |text: String| {
            let config = toml::from_str(&text)?;
            let error = None;
            Ok(Loaded {
                config,
                error,
                text,
            })
        };
        last_good::find(self.path(), bad)?.map(load).transpose()
    }

    fn require_policy_keys(&self, in_force: &str, new: &str) -> anyhow::Result<()> {
        let lapsed = lapse::lapsed_keys(in_force, new)?;
        ensure!(
            lapsed.is_empty(),
            "it {}, which would change the policy of the last good configuration; restore the \
             file or, to have the defaults, write {}",
            self.lack("leaves out keys that are in force, as if it had been cut off"),
            lapsed.join(", ")
        );
        Ok(())
    }

    /// `fault`, unless there is no file at all.
    fn lack(&self, fault: &'static str) -> &'static str {
        if self.path().exists() {
            fault
        } else {
            "is missing"
        }
    }

    /// Keeps a copy for [`Self::load_or_last_good`].
    pub fn remember(&self, loaded: &Loaded) -> Result<(), StateError> {
        last_good::keep(self.path(), &loaded.text, &loaded.config)
    }

    fn blame<T>(&self, result: anyhow::Result<T>) -> anyhow::Result<T> {
        result.with_context(|| format!("cannot use {}", self.path().display()))
    }

    /// A file that was named must exist: running without its policy would be a silent failure.
    fn text(&self) -> anyhow::Result<String> {
        match File::open(self.path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && self.config.is_none() => {
                Ok(String::new())
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => bail!("{error}; {WAY_OUT}"),
            file => read_text(file?),
        }
    }
}

/// A section's header alone is no key.
fn sets_no_key(text: &str) -> bool {
    let is_empty = |value: &toml::Value| value.as_table().is_some_and(toml::Table::is_empty);
    toml::from_str(text).is_ok_and(|file: toml::Table| file.values().all(is_empty))
}

fn read_text(file: impl Read) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    file.take(SIZE_LIMIT + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= SIZE_LIMIT,
        "it is larger than {SIZE_LIMIT} bytes"
    );
    String::from_utf8(bytes).context("it is not UTF-8; save it as UTF-8")
}

pub fn parse(text: &str) -> anyhow::Result<Config> {
    let config: Config = toml::from_str(text).map_err(|error| {
        let hint = nearest_name(error.message()).map(|name| format!("; did you mean `{name}`?"));
        anyhow!(
            "{}{}",
            error.to_string().trim_end(),
            hint.unwrap_or_default()
        )
    })?;
    config.check().map_err(|fault| locate(text, fault))?;
    Ok(config)
}

fn locate(text: &str, Fault { key, message }: Fault) -> anyhow::Error {
    let sets_it = |line: &str| {
        line.split(['=', '#'])
            .next()
            .is_some_and(|keys| keys.contains(key))
    };
    match text.lines().position(sets_it) {
        Some(index) => anyhow!("line {}, {key}: {message}", index + 1),
        None => anyhow!("{key}: {message}"),
    }
}

/// serde words an unknown key or value as "unknown field `a`, expected one of `b`, `c`".
fn nearest_name(message: &str) -> Option<&str> {
    let mut quoted = message
        .strip_prefix("unknown ")?
        .split('`')
        .skip(1)
        .step_by(2);
    let typed = quoted.next()?.to_lowercase();
    let likeness = |name: &str| strsim::jaro_winkler(&typed, &name.to_lowercase());
    let nearest = quoted.max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
    (likeness(nearest) > 0.7).then_some(nearest)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(file: impl Read) -> anyhow::Result<Config> {
        parse(&read_text(file)?)
    }

    fn error(text: &str) -> String {
        format!("{:#}", read(text.as_bytes()).unwrap_err())
    }

    #[test]
    fn the_shipped_file_states_the_defaults() {
        let shipped = include_str!("../../../packaging/config.toml");
        assert_eq!(read(shipped.as_bytes()).unwrap(), Config::default());
        assert_eq!(read(&b""[..]).unwrap(), Config::default());
    }

    /// The keys that may stand under `header`, as serde lists them for an unknown one.
    fn keys(header: &str) -> Vec<String> {
        let error = toml::from_str::<Config>(&format!("{header}\n_ = 1")).unwrap_err();
        let quoted = error.message().split('`').skip(3).step_by(2);
        quoted.map(str::to_owned).collect()
    }

    #[test]
    fn every_key_is_in_the_manual_and_the_shipped_file() {
        let manual = include_str!("../../../docs/configuration.md");
        let shipped = include_str!("../../../packaging/config.toml");
        let mut names = Vec::new();
        for name in keys("") {
            if shipped.contains(&format!("\n[{name}]\n")) {
                names.extend(
                    keys(&format!("[{name}]"))
                        .iter()
                        .map(|key| format!("[{name}] {key}")),
                )
            } else {
                names.push(name)
            }
        }
        for name in &names {
            let key = name.rsplit(' ').next().unwrap();
            assert!(
                manual.contains(&format!("`{name}`")),
                "the manual lacks {name}"
            );
            assert!(
                shipped.contains(&format!("{key} = ")),
                "the shipped file lacks {name}"
            );
        }
        let table = manual
            .split("\n## ")
            .find(|part| part.starts_with("Keys"))
            .unwrap();
        for cell in table.lines().filter_map(|row| row.split('|').nth(1)) {
            for name in cell.split('`').skip(1).step_by(2) {
                assert!(
                    names.iter().any(|key| key == name),
                    "there is no key {name}"
                );
            }
        }
    }

    #[test]
    fn a_file_from_a_windows_editor_reads_the_same() {
        let clean = "[cpu]\nreserved = \"0-1\"\n";
        let saved = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        assert_eq!(
            read(saved.as_bytes()).unwrap(),
            read(clean.as_bytes()).unwrap()
        );
    }

    #[test]
    fn a_mistake_is_located_and_explained() {
        for (text, line, cause) in [
            (
                "runtime-endpoint = 'x'",
                1,
                "did you mean `runtime_endpoint`?",
            ),
            (
                "[swap]\nbehaviour = 'NoSwap'",
                2,
                "did you mean `behavior`?",
            ),
            ("[swap]\nbehavior = 'noswap'", 2, "did you mean `NoSwap`?"),
            ("[user_ns]", 1, "did you mean `userns`?"),
            (
                "[userns]\npool = '1000:65536'",
                2,
                "among the host's own ids",
            ),
            (
                "[userns]\nhost_paths = ['srv/*']",
                2,
                "is not an absolute path",
            ),
            ("[userns]\nhost_paths = ['/srv/[']", 2, "is not a glob"),
            ("[cpu]\nreserved = '3-1'", 2, "\"3-1\" is not a CPU"),
            ("runtime_endpoint = 'tcp://a:1'", 1, "is not a Unix socket"),
            (
                "# run_dir = '/a'\nrun_dir = 'a'",
                2,
                "run_dir: \"a\" must be",
            ),
            ("[pods]\nnode_name = 'a,b=c'", 2, "is not a node's name"),
            ("metrics_address = ':9100'", 1, "socket address"),
            ("listen = 'unix://run/a.sock'", 1, "absolute path"),
        ] {
            let error = error(text);
            assert!(
                error.contains(&format!("line {line}")) && error.contains(cause),
                "{error}"
            );
        }
    }

    #[test]
    fn endless_or_binary_input_is_refused() {
        assert!(
            read(io::repeat(b'#'))
                .unwrap_err()
                .to_string()
                .contains("larger than")
        );
        assert!(
            read(&b"\xff\xfem\0"[..])
                .unwrap_err()
                .to_string()
                .contains("not UTF-8")
        );
    }
}
