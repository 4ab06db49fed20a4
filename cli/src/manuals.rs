//! Writes the man pages and shell completions, for `cargo xtask package`.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use clap_complete::Shell;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The directory that stands for /usr/share
    share: PathBuf,
}

pub(crate) fn run(args: &Args, cli: clap::Command) -> anyhow::Result<ExitCode> {
    // The generators would offer the hidden commands too.
    let shown = cli.get_subcommands().filter(|c| !c.is_hide_set()).cloned();
    let mut public = clap::Command::new("cri-shim")
        .version(env!("CARGO_PKG_VERSION"))
        .about(cli.get_about().cloned().unwrap_or_default())
        .long_about(cli.get_long_about().cloned().unwrap_or_default())
        .disable_help_subcommand(true)
        .subcommands(shown);
    let pages = args.share.join("man/man1");
    fs::create_dir_all(&pages)?;
    clap_mangen::generate_to(public.clone(), pages)?;

    for (shell, dir, name) in [
        (Shell::Bash, "bash-completion/completions", "cri-shim"),
        (Shell::Zsh, "zsh/vendor-completions", "_cri-shim"),
        (Shell::Fish, "fish/vendor_completions.d", "cri-shim.fish"),
    ] {
        let dir = args.share.join(dir);
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut public, "cri-shim", &mut script);
        fs::create_dir_all(&dir)?;
        fs::write(dir.join(name), script)?;
    }
    Ok(ExitCode::SUCCESS)
}
