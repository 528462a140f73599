//! An OpenAI-compatible inference server for Ascend NPUs and CPUs.
//!
//! This crate is the edge: `cli` reads launch lines, `commands` carries them out, `http` moves bytes, and `api` alone
//! knows the wire format. It reaches the engine only through the public API of the crate [`jumar`].
//!
//! This library is the inside of the `jumar` binary, and has no API. From a program, use that crate.

mod api;
mod batch;
mod bench;
mod cli;
mod commands;
mod http;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;
mod metrics;
mod pem;
mod process;
mod remote;
mod text_file;

use std::process::ExitCode;

/// Carries out the process's command line.
#[doc(hidden)]
pub fn main() -> ExitCode {
    // A write past `ulimit -f` then fails as it would on a full disk, and does not kill the process.
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    let environment = cli::Environment::current();
    let cli = cli::parse(std::env::args_os()).unwrap_or_else(|error| error.exit());
    match commands::run(cli, &environment) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            commands::remark(format_args!("error: {error}\n"));
            ExitCode::FAILURE
        }
    }
}
