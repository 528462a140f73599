//! Carries out each subcommand.

mod chat;
mod doctor;
mod serve;

use std::fmt;
use std::io::{self, IsTerminal, Write};

use tracing::level_filters::LevelFilter;

use crate::cli::{self, Cli, Command, EngineArgs, Environment, LaunchLine};

/// How a command ended. An error is one message for the user.
pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Runs a command to its end.
pub fn run(cli: Cli, environment: &Environment) -> Outcome {
    let level = cli.log_level.or_else(|| cli::log_level(environment.get("VLLM_LOGGING_LEVEL")?).ok());
    // The doctor starts many engines, whose lines would bury its table.
    let usual = if matches!(cli.command, Command::Doctor(_)) { LevelFilter::WARN } else { LevelFilter::INFO };
    tracing_subscriber::fmt()
        .with_max_level(level.unwrap_or(usual))
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal() && environment.get("NO_COLOR").is_none())
        .with_target(false)
        // A full disk or a closed pipe loses the log, and nothing else.
        .log_internal_errors(false)
        .init();
    match cli.command {
        Command::Serve(mut args) => {
            args.server.read_variables(environment)?;
            args.engine.check_adapter_names(&args.server.served_model_name)?;
            let api_key = args.server.api_key.first().map(String::as_str);
            serve::run(launch(&args.engine, environment, api_key)?, args.server)
        }
        Command::Chat(args) => {
            let partner = match &args.url {
                Some(url) => chat::Partner::connect(url, &args)?,
                None => chat::Partner::load(launch(&args.engine, environment, None)?)?,
            };
            chat::run(&partner, &args)
        }
        Command::RunBatch(args) => {
            args.engine.check_adapter_names(&args.server.served_model_name)?;
            crate::batch::run(launch(&args.engine, environment, None)?, &args)
        }
        Command::Plan(args) => print(&launch(&args.engine, environment, None)?.builder.plan(&args.options())?),
        Command::Doctor(args) => doctor::run(&args),
        Command::Quantize(args) => {
            let builder = args.builder(environment);
            match &args.calibration {
                Some(text) => builder.quantize_calibrated(&args.out, text)?,
                None => builder.quantize(&args.out)?,
            }
            tracing::info!("saved in {:?}, which `jumar serve` takes with no further flag", args.out);
            Ok(())
        }
        Command::Bench(args) => crate::bench::run(&args, environment),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut cli::command(), "jumar", &mut script);
            print(&String::from_utf8_lossy(&script))
        }
    }
}

fn launch(args: &EngineArgs, environment: &Environment, api_key: Option<&str>) -> Outcome<LaunchLine> {
    let launch = args.launch(environment, api_key)?;
    for note in &launch.notes.translations {
        tracing::info!("{note}");
    }
    warn_of(&launch.notes.warnings);
    Ok(launch)
}

fn warn_of(notes: &[String]) {
    for note in notes {
        tracing::warn!("{note}");
    }
}

/// Writes to standard output. A reader that has left, as `head` does, is no error.
pub fn print(text: &str) -> Outcome {
    match write_out(text) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

fn write_out(text: &str) -> io::Result<()> {
    let written = io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush());
    written.map_err(|error| io::Error::new(error.kind(), format!("cannot write to standard output: {error}")))
}

/// Writes to standard error. Where `eprint!` would panic, the text is lost and nothing else.
pub fn remark(text: fmt::Arguments) {
    drop(io::stderr().write_fmt(text));
}
