//! The flags of `jumar bench`. Their defaults are the workload of vllm-ascend's published Qwen3 table.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, ValueEnum};

use super::CallerArgs;
use super::values::{count, size, timeout};

/// The flags of `jumar bench`.
#[derive(Args, Debug)]
pub struct BenchArgs {
    /// The server, which may be any with OpenAI's API
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:8000", help_heading = "Server")]
    pub base_url: String,
    /// The model's name there [default: the first in /v1/models]
    #[arg(long, value_name = "NAME", help_heading = "Server")]
    pub model: Option<String>,
    /// A folder or hub id with the model's tokenizer [default: the checkpoint that /v1/models names]
    #[arg(long, value_name = "MODEL", help_heading = "Server")]
    pub tokenizer: Option<String>,
    /// Which route to load
    #[arg(long, value_enum, default_value = "chat", help_heading = "Server")]
    pub endpoint: BenchRoute,
    /// Fail a request when the server is silent for this long
    #[arg(long, value_name = "SECONDS", value_parser = timeout, default_value = "600", help_heading = "Server")]
    pub timeout: Duration,
    /// How it lets a client in.
    #[command(flatten)]
    pub caller: CallerArgs,
    /// What is sent.
    #[command(flatten)]
    pub workload: WorkloadArgs,
    /// The text of the column `mode`, which tells runs apart
    #[arg(long, value_name = "TEXT", default_value = "jumar", help_heading = "Results")]
    pub label: String,
    /// Also save the table in this new CSV file, row by row
    #[arg(long, short, value_name = "FILE", help_heading = "Results")]
    pub output: Option<PathBuf>,
    /// Compare this run with a saved table; or, given two tables, compare the second with the first and run nothing
    #[arg(long, value_name = "FILE", num_args = 1..=2, action = ArgAction::Set, help_heading = "Results")]
    pub compare: Vec<PathBuf>,
}

/// A route that generates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum BenchRoute {
    /// /v1/chat/completions
    #[value(alias = "/v1/chat/completions")]
    Chat,
    /// /v1/completions
    #[value(alias = "/v1/completions")]
    Completions,
}

/// The random workload of `vllm bench serve`.
#[derive(Args, Debug)]
#[command(next_help_heading = "Workload")]
pub struct WorkloadArgs {
    /// The numbers of clients to try, each of which gives a row
    #[arg(long, alias = "max-concurrency", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096), num_args = 1.., value_delimiter = ',', action = ArgAction::Set, default_value = "1,16,32,48,64,100,150,200")]
    pub concurrency: Vec<u16>,
    /// Requests for a row [default: 4 for each client]
    #[arg(long, value_name = "N", value_parser = count)]
    pub num_prompts: Option<usize>,
    /// The mean tokens of a prompt, before the chat template
    #[arg(long, value_name = "TOKENS", value_parser = count, default_value = "512")]
    pub random_input_len: usize,
    /// The mean tokens of a reply
    #[arg(long, value_name = "TOKENS", value_parser = count, default_value = "512")]
    pub random_output_len: usize,
    /// Both lengths vary by up to this share, either way
    #[arg(long, value_name = "SHARE", value_parser = ratio, default_value = "0.2")]
    pub random_range_ratio: f64,
    /// Further tokens that all prompts open with
    #[arg(long, value_name = "TOKENS", value_parser = size, default_value = "0")]
    pub random_prefix_len: usize,
    /// The sampling temperature
    #[arg(long, default_value = "0.6")]
    pub temperature: f64,
    /// The sampling top-k [default: the server's]
    #[arg(long)]
    pub top_k: Option<i64>,
    /// The sampling top-p [default: the server's]
    #[arg(long)]
    pub top_p: Option<f64>,
    /// Fixes the lengths. The text is new in every run, so that none finds it in the prefix cache
    #[arg(long, value_name = "N", default_value = "0")]
    pub seed: u64,
}

fn ratio(text: &str) -> Result<f64, String> {
    text.parse().ok().filter(|ratio| (0.0..1.0).contains(ratio)).ok_or_else(|| "expected 0 up to below 1".to_owned())
}
