//! The `jumar` command.

fn main() -> std::process::ExitCode {
    jumar_server::main()
}
