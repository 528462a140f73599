//! The command line. `jumar serve` takes the launch lines of `vllm serve`.

mod adapters;
mod batch;
mod bench;
mod config;
mod environment;
mod foreign;
mod hosts;
mod launch;
mod limits;
mod media;
mod members;
mod model;
mod notes;
mod parallel;
mod pooling;
mod server;
mod settings;
mod speculation;
mod spelling;
mod switches;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod tls;
mod tools;
mod transfer;
mod values;
mod vllm;
mod vocabulary;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::error::ErrorKind;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing::level_filters::LevelFilter;

pub use batch::BatchArgs;
pub use bench::{BenchArgs, BenchRoute};
pub use environment::Environment;
pub use launch::{EngineArgs, LaunchLine};
pub use pooling::PoolerConfig;
pub use server::{BrowserArgs, List, ServerArgs};
pub use settings::summary;
pub use tls::{CallerArgs, ClientCertificates, TlsArgs};
pub use tools::{DoctorArgs, PlanArgs, QuantizeArgs};
use vocabulary::Vocabulary;

/// An inference server for Qwen's models on Ascend NPUs and CPUs
#[derive(Debug, Parser)]
#[command(name = "jumar", version, args_override_self = true, max_term_width = 120)]
pub struct Cli {
    /// What to do.
    #[command(subcommand)]
    pub command: Command,
    /// The least severe messages to log: error, warn, info or debug [default: VLLM_LOGGING_LEVEL, else info]
    #[arg(long, global = true, value_name = "LEVEL", value_parser = log_level, help_heading = "Logs")]
    pub log_level: Option<LevelFilter>,
}

/// What to do.
#[derive(Debug, Subcommand)]
pub enum Command {
    /// Serve a model over OpenAI's and Anthropic's HTTP APIs
    #[command(
        after_help = "Flags may be spelled as for vLLM: --max_model_len=40K, -tp 2, --no-FLAG. Every other flag of \
                            `vllm serve` is known too, and the log says what became of it."
    )]
    Serve(Box<ServeArgs>),
    /// Chat with a model in the terminal
    Chat(Box<ChatArgs>),
    /// Answer a file of requests in OpenAI's batch format, without a server
    RunBatch(Box<BatchArgs>),
    /// Print a model's plan and its memory on each rank, from its config alone; takes the flags of serve
    Plan(Box<PlanArgs>),
    /// Check the device against the reference, and print a table for a bug report
    Doctor(Box<DoctorArgs>),
    /// Save a quantised copy of a model, as a compressed-tensors folder
    Quantize(Box<QuantizeArgs>),
    /// Measure a running server over a sweep of concurrency, or compare two runs
    Bench(Box<BenchArgs>),
    /// Print the script that completes jumar's flags in a shell
    Completions {
        /// Which shell
        shell: clap_complete::Shell,
    },
}

/// The flags of `jumar serve`.
#[derive(Args, Debug)]
pub struct ServeArgs {
    /// The HTTP side.
    #[command(flatten)]
    pub server: ServerArgs,
    /// The engine.
    #[command(flatten)]
    pub engine: EngineArgs,
}

/// The flags of `jumar chat`.
#[derive(Args, Debug)]
pub struct ChatArgs {
    /// Instructions for the whole conversation
    #[arg(long, value_name = "TEXT")]
    pub system_prompt: Option<String>,
    /// Answer this one message, and exit
    #[arg(long, value_name = "TEXT")]
    pub quick: Option<String>,
    /// A picture to show with the first message; give it again for more
    #[arg(long, value_name = "FILE")]
    pub picture: Vec<PathBuf>,
    /// From 0, which is greedy, to 2 [default: the checkpoint's]
    #[arg(long)]
    pub temperature: Option<f32>,
    /// The most tokens of a reply [default: the rest of the context]
    #[arg(long, value_name = "TOKENS", value_parser = values::count)]
    pub max_tokens: Option<usize>,
    /// Load nothing, and chat with this running server; MODEL is then its name there [default: its first]
    #[arg(long, value_name = "URL", help_heading = "Server")]
    pub url: Option<String>,
    /// How that server lets a client in.
    #[command(flatten)]
    pub caller: CallerArgs,
    /// The engine.
    #[command(flatten)]
    pub engine: EngineArgs,
}

/// Reads a level under our name or Python's.
pub fn log_level(text: &str) -> Result<LevelFilter, String> {
    match text.to_lowercase().as_str() {
        "warning" => Ok(LevelFilter::WARN),
        "critical" => Ok(LevelFilter::ERROR),
        level => level.parse().map_err(|_| "expected error, warn, info or debug".to_owned()),
    }
}

/// Every command and flag.
pub fn command() -> clap::Command {
    // So that a launch line can be planned as it stands.
    let server = ServerArgs::augment_args(clap::Command::new("server"));
    Cli::command()
        .mut_subcommand("plan", |plan| plan.args(server.get_arguments().map(|arg| arg.clone().hide(true))))
        .mut_subcommand("chat", |chat| chat.mut_arg("reasoning_parser", |arg| arg.default_value("qwen3")))
        .mut_subcommand("chat", |chat| chat.mut_arg("runner", |arg| arg.default_value("generate")))
        .mut_subcommand("chat", with_one_partner)
        .mut_subcommand("run-batch", |batch| {
            let refused = |arg: clap::Arg| arg.hide(true).conflicts_with("input_file");
            batch::LISTENING.iter().fold(batch, |batch, flag| batch.mut_arg(flag, refused))
        })
        .mut_subcommands(|command| switches::with_opposites(command).allow_negative_numbers(true))
}

/// A chat is with a model or with a server, and the flags of the other would have no effect.
fn with_one_partner(chat: clap::Command) -> clap::Command {
    let engine = EngineArgs::augment_args(clap::Command::new("engine"));
    let loading = engine.get_arguments().filter(|arg| arg.get_long().is_some_and(|name| name != "model"));
    let chat = chat.mut_arg("url", |url| url.conflicts_with_all(loading.map(|arg| arg.get_id().clone())));
    let tls = ["ssl_ca_certs", "ssl_certfile", "insecure"];
    tls.into_iter().fold(chat, |chat, flag| chat.mut_arg(flag, |arg| arg.requires("url")))
}

/// Reads a command line, the program's name first.
pub fn parse(words: impl IntoIterator<Item = OsString>) -> Result<Cli, clap::Error> {
    let mut command = command();
    let words = rewrite(words.into_iter().collect(), &command)
        .map_err(|message| clap::Error::raw(ErrorKind::InvalidValue, message + "\n"))?;
    Cli::from_arg_matches(&command.try_get_matches_from_mut(words)?)
}

/// Turns a launch line into words that clap knows, with those of its `--config` file first.
fn rewrite(mut words: Vec<OsString>, command: &clap::Command) -> Result<Vec<OsString>, String> {
    // vLLM's `api_server --model X` has no subcommand.
    let starts = |word: &OsString, prefix| word.to_string_lossy().starts_with(prefix);
    let after_global_flag = match words.get(1) {
        Some(word) if word == "--log-level" => words.get(3),
        Some(word) if starts(word, "--log-level=") => words.get(2),
        first => first,
    };
    if after_global_flag.is_some_and(|word| starts(word, "-")) && words.iter().any(|word| starts(word, "--model")) {
        words.insert(1, "serve".into());
    }
    let Some((at, subcommand)) = (1..words.len()).find_map(|at| Some((at, command.find_subcommand(&words[at])?)))
    else {
        return Ok(words);
    };
    let vocabulary = Vocabulary::new(command, subcommand);
    let flags = spelling::normalise(words.split_off(at + 1), &vocabulary)?;
    if let Some(path) = spelling::last_value(&flags, "config") {
        words.extend(config::read(Path::new(path), &vocabulary)?);
        // This ends a list of values, which would otherwise swallow the model.
        words.extend(["--config".into(), path.into()]);
    }
    words.extend(flags);
    Ok(words)
}
