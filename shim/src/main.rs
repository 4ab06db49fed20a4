use std::process::ExitCode;

fn main() -> ExitCode {
    cri_shim::run()
}
