//! The OCI wrapper. It is built here so that one `cargo install` yields both programs.

fn main() -> std::process::ExitCode {
    cri_shim_oci::wrapper::main()
}
