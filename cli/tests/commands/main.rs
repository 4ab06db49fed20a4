//! The commands that need no daemon, run as an operator would.
#![cfg(test)]

mod cdi;
mod config;
mod explain;
mod install;
mod swap_cases;

use std::fs::{self, File};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

/// A working directory. Its `config.toml` is the configuration, and `stdin` is standard input.
struct Desk(TempDir);

struct Ran {
    code: i32,
    stdout: String,
    stderr: String,
}

impl Desk {
    fn new(files: &[(&str, &str)]) -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        for (name, text) in [("config.toml", ""), ("stdin", "")].iter().chain(files) {
            let path = desk.0.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        desk
    }

    fn run(&self, args: &str) -> Ran {
        Ran::of(
            Command::new(env!("CARGO_BIN_EXE_cri-shim"))
                .args(args.split(' '))
                .current_dir(self.0.path())
                .env("CRI_SHIM_CONFIG", "config.toml")
                .stdin(File::open(self.0.path().join("stdin")).unwrap()),
        )
    }
}

impl Ran {
    fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            code: output.status.code().unwrap(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).expect(&self.stderr)
    }

    #[track_caller]
    fn assert(&self, code: i32, parts: &[&str]) {
        let text = format!("{}{}", self.stdout, self.stderr);
        assert_eq!(self.code, code, "{text}");
        for part in parts {
            assert!(text.contains(part), "{part:?} is not in: {text}");
        }
    }
}
