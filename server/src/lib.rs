//! An OpenAI-compatible inference server for Ascend NPUs and CPUs.
//!
//! This crate is the edge: `cli` reads launch lines, `commands` carries them out, `http` moves bytes, and `api` alone
//! knows the wire format. It reaches the engine only through the public API of the crate [`jumar`], which is the one
//! to use from a program.

mod api;
mod bench;
mod cli;
mod commands;
mod http;
mod metrics;

use std::process::ExitCode;

/// For the fuzzer; no part of any API.
#[doc(hidden)]
pub use api::RequestReader;

/// Carries out the process's command line.
pub fn main() -> ExitCode {
    let environment = cli::Environment::current();
    let cli = cli::parse(std::env::args_os()).unwrap_or_else(|error| error.exit());
    match commands::run(cli, &environment) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
