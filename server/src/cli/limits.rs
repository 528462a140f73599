//! The flags behind [`jumar::Limits`].

use std::time::Duration;

use clap::Args;
use jumar::Limits;

use super::values::{CountOrAuto, count, count_or_auto, set, timeout};

/// The most that one request may ask for.
#[derive(Args, Debug)]
#[command(next_help_heading = "Limits on a request")]
pub struct LimitArgs {
    /// Prompts [default: 1024]
    #[arg(long, value_name = "N", value_parser = count)]
    max_prompts: Option<usize>,
    /// The text of one prompt, after the chat template [default: 8M]
    #[arg(long, value_name = "BYTES", value_parser = count)]
    max_prompt_bytes: Option<usize>,
    /// Choices, over all its prompts [default: 16384]
    #[arg(long, value_name = "N", value_parser = count)]
    max_choices: Option<usize>,
    /// Alternatives with each log-probability; -1 allows all [default: 20]
    #[arg(long, value_name = "N", value_parser = logprobs)]
    max_logprobs: Option<usize>,
    /// Stop strings, and likewise bad words [default: 256]
    #[arg(long, value_name = "N", value_parser = count)]
    max_stop_strings: Option<usize>,
    /// The size of one of them [default: 1K]
    #[arg(long, value_name = "BYTES", value_parser = count)]
    max_stop_string_bytes: Option<usize>,
    /// Instructions that the chat template may run [default: 10m]
    #[arg(long, value_name = "N", value_parser = count)]
    max_template_steps: Option<usize>,
    /// What the chat template may write [default: 16M]
    #[arg(long, value_name = "BYTES", value_parser = count)]
    max_template_bytes: Option<usize>,
    /// The size of a schema, regular expression or grammar [default: 1M]
    #[arg(long, value_name = "BYTES", value_parser = count)]
    max_grammar_bytes: Option<usize>,
    /// The time to compile one [default: 10]
    #[arg(long, value_name = "SECONDS", value_parser = timeout)]
    grammar_timeout: Option<Duration>,
}

fn logprobs(text: &str) -> Result<usize, String> {
    if text == "0" { Ok(0) } else { count_or_auto(text).map(|CountOrAuto(most)| most.unwrap_or(usize::MAX)) }
}

impl LimitArgs {
    /// The defaults, with the flags written over them.
    pub fn limits(&self) -> Limits {
        let mut limits = Limits::default();
        set(&mut limits.prompts, self.max_prompts);
        set(&mut limits.prompt_bytes, self.max_prompt_bytes);
        set(&mut limits.choices, self.max_choices);
        set(&mut limits.logprobs, self.max_logprobs);
        set(&mut limits.stop_strings, self.max_stop_strings);
        set(&mut limits.stop_string_bytes, self.max_stop_string_bytes);
        set(&mut limits.template_fuel, self.max_template_steps.map(|steps| steps as u64));
        set(&mut limits.template_bytes, self.max_template_bytes);
        set(&mut limits.grammar_bytes, self.max_grammar_bytes);
        set(&mut limits.grammar_time, self.grammar_timeout);
        limits
    }
}
