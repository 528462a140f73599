//! The flags of `jumar run-batch`.

use std::path::PathBuf;

use clap::Args;

use super::values::count;
use super::{EngineArgs, ServerArgs};

/// The flags of `jumar run-batch`.
#[derive(Args, Debug)]
pub struct BatchArgs {
    /// The requests, each a line of JSON with custom_id, url and body
    #[arg(long, short, value_name = "FILE", value_parser = local)]
    pub input_file: PathBuf,
    /// Where their results go, each as soon as it is finished
    #[arg(long, short, value_name = "FILE", value_parser = local)]
    pub output_file: PathBuf,
    /// Keep the successes that the output file has already, and run the other requests
    #[arg(long, conflicts_with = "overwrite")]
    pub resume: bool,
    /// Replace what the output file has already
    #[arg(long)]
    pub overwrite: bool,
    /// Requests that the engine has at once [default: 1024 for each replica]
    #[arg(long, value_name = "N", value_parser = count)]
    pub max_inflight: Option<usize>,
    /// How requests are answered.
    #[command(flatten)]
    pub server: ServerArgs,
    /// The engine.
    #[command(flatten)]
    pub engine: EngineArgs,
}

/// The flags of a server that concern its clients and their connections, of which a batch has none.
pub const LISTENING: &[&str] = &[
    "allow_credentials",
    "allowed_headers",
    "allowed_hosts",
    "allowed_methods",
    "allowed_origins",
    "api_key",
    "body_timeout",
    "enable_force_include_usage",
    "enable_ssl_refresh",
    "header_timeout",
    "host",
    "max_connections",
    "no_ui",
    "port",
    "response_store_bytes",
    "send_timeout",
    "shutdown_timeout",
    "sse_keep_alive_interval",
    "ssl_ca_certs",
    "ssl_cert_reqs",
    "ssl_certfile",
    "ssl_ciphers",
    "ssl_keyfile",
];

fn local(text: &str) -> Result<PathBuf, String> {
    if text.starts_with("http://") || text.starts_with("https://") {
        return Err("a URL is not supported; name a file, or /dev/stdin or /dev/stdout for a pipe".to_owned());
    }
    Ok(text.into())
}
