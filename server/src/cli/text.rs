//! The flags on chat templates, the reading of replies, and sampling defaults.

use std::path::Path;

use clap::Args;
use jumar::{EngineBuilder, GenerationConfig, ReasoningParser, ToolParser};

use super::values::{Object, object, one_of};
use crate::text_file;

const REASONING_PARSERS: &[(&str, ReasoningParser)] = &[
    ("auto", ReasoningParser::Auto),
    ("none", ReasoningParser::Off),
    ("qwen3", ReasoningParser::Qwen3),
    ("deepseek_r1", ReasoningParser::Qwen3),
];
const TOOL_PARSERS: &[(&str, ToolParser)] = &[
    ("auto", ToolParser::Auto),
    ("hermes", ToolParser::Hermes),
    ("qwen3_coder", ToolParser::Qwen3Xml),
    ("qwen3_xml", ToolParser::Qwen3Xml),
    ("qwen3_json", ToolParser::Hermes),
    ("llama3_json", ToolParser::Llama3Json),
    ("llama4_json", ToolParser::Llama3Json),
    ("pythonic", ToolParser::Pythonic),
    ("llama4_pythonic", ToolParser::Pythonic),
];

/// How prompts are made and replies are read.
#[derive(Args, Debug)]
#[command(next_help_heading = "Chat and sampling")]
pub struct TextArgs {
    /// A Jinja file, or the template itself, to use in place of the checkpoint's
    #[arg(long, value_name = "FILE")]
    chat_template: Option<String>,
    /// Variables for the template, such as '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON", value_parser = object)]
    default_chat_template_kwargs: Option<Object>,
    /// How thoughts are told from text; auto follows the template when a request brings tools
    #[arg(long, value_name = "PARSER", value_parser = one_of(REASONING_PARSERS), default_value = "auto")]
    reasoning_parser: ReasoningParser,
    /// How tool calls are written; auto follows the template
    #[arg(long, value_name = "PARSER", value_parser = one_of(TOOL_PARSERS), default_value = "auto")]
    tool_call_parser: ToolParser,
    /// Where sampling defaults come from: auto (the checkpoint), vllm (neutral ones), or a folder
    #[arg(long, value_name = "SOURCE", default_value = "auto")]
    generation_config: String,
    /// Members that replace those defaults, such as '{"temperature": 0.6}'
    #[arg(long, value_name = "JSON", value_parser = object)]
    override_generation_config: Option<Object>,
    /// Seed the requests that have no seed
    #[arg(long, value_name = "N")]
    seed: Option<i64>,
}

impl TextArgs {
    /// Gives them to `builder`.
    pub fn apply(&self, builder: EngineBuilder) -> Result<EngineBuilder, String> {
        let mut builder = builder
            .template_arguments(self.default_chat_template_kwargs.clone().unwrap_or_default())
            .generation_overrides(self.override_generation_config.clone().unwrap_or_default())
            .reasoning_parser(self.reasoning_parser)
            .tool_parser(self.tool_call_parser)
            .generation_config(match self.generation_config.as_str() {
                "auto" => GenerationConfig::Checkpoint,
                "vllm" => GenerationConfig::Neutral,
                folder => GenerationConfig::Folder(folder.into()),
            });
        if let Some(template) = &self.chat_template {
            builder = builder.chat_template(chat_template(template)?);
        }
        if let Some(seed) = self.seed {
            builder = builder.seed(seed.cast_unsigned());
        }
        Ok(builder)
    }
}

fn chat_template(file_or_text: &str) -> Result<String, String> {
    if !Path::new(file_or_text).exists() && ["{{", "{%"].iter().any(|tag| file_or_text.contains(tag)) {
        return Ok(file_or_text.to_owned());
    }
    text_file::read(Path::new(file_or_text)).map_err(|cause| format!("--chat-template {file_or_text}: {cause}"))
}
