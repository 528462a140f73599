//! The flags that describe an engine: its checkpoint, its text handling, and all its settings.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use jumar::{Engine, EngineBuilder, GenerationConfig, Limits, LoadOptions, ReasoningParser, Settings, ToolParser};

use super::foreign::ForeignArgs;
use super::settings::{SettingsArgs, set};
use super::values::{CountOrAuto, Object, count, count_or_auto, object, one_of, timeout};
use super::vllm::{Environment, VllmArgs};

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
];

/// Everything that an engine is built from.
#[derive(Args, Debug)]
pub struct EngineArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    text: TextArgs,
    #[command(flatten)]
    settings: SettingsArgs,
    #[command(flatten)]
    limits: LimitArgs,
    #[command(flatten)]
    vllm: VllmArgs,
    #[command(flatten)]
    foreign: ForeignArgs,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Model")]
struct ModelArgs {
    /// A checkpoint's folder, or a hub id such as Qwen/Qwen3-0.6B
    #[arg(value_name = "MODEL", help_heading = None)]
    folder_or_id: Option<String>,
    /// The same as MODEL
    #[arg(long)]
    model: Option<String>,
    /// A YAML file of flags, with lines such as `port: 8000`; the command line wins over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    hub: HubArgs,
    /// w8a8 or w4a8 to quantise while loading, or the checkpoint's own scheme, such as ascend
    #[arg(long, short, value_name = "SCHEME")]
    quantization: Option<String>,
    /// auto, or dummy for random weights
    #[arg(long, value_name = "FORMAT", default_value = "auto")]
    load_format: String,
    /// Members that replace those of config.json
    #[arg(long, value_name = "JSON", value_parser = object)]
    hf_overrides: Option<Object>,
    /// The same as rope_scaling in --hf-overrides
    #[arg(long, value_name = "JSON", value_parser = object)]
    rope_scaling: Option<Object>,
    /// A folder with the tokenizer to use in place of the checkpoint's
    #[arg(long, value_name = "FOLDER")]
    tokenizer: Option<PathBuf>,
}

/// Where a hub id is fetched from, and to.
#[derive(Args, Debug)]
pub struct HubArgs {
    /// The branch, tag or commit of a hub id
    #[arg(long)]
    revision: Option<String>,
    /// The cache to download into [default: the hub's usual one]
    #[arg(long, value_name = "FOLDER")]
    download_dir: Option<PathBuf>,
    /// The hub's access token [default: HF_TOKEN, or the saved one]
    #[arg(long, value_name = "TOKEN", num_args = 0..=1)]
    hf_token: Option<String>,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Chat and sampling")]
struct TextArgs {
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

#[derive(Args, Debug)]
#[command(next_help_heading = "Limits on a request")]
struct LimitArgs {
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

/// A launch line, understood.
#[derive(Debug)]
pub struct Launch {
    /// The folder or hub id, as it was given.
    pub model: String,
    /// The settings that `builder` has.
    pub settings: Settings,
    /// The engine, ready to be built.
    pub builder: EngineBuilder,
    /// What became of each flag and variable that is not simply one of ours.
    pub notes: Notes,
}

/// Lines for the log about a launch line.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Notes {
    /// Settings that became one of ours.
    pub translations: Vec<String>,
    /// Settings that do nothing, or not what they do in vLLM.
    pub warnings: Vec<String>,
}

impl EngineArgs {
    /// Puts the flags and the variables together.
    pub fn launch(&self, environment: &Environment) -> Result<Launch, String> {
        let model = (self.model.folder_or_id.as_ref().or(self.model.model.as_ref()))
            .ok_or("name a model, as a folder or as a hub id such as Qwen/Qwen3-0.6B")?;
        let mut notes = Notes { warnings: self.foreign.notes.clone(), ..Notes::default() };
        let mut settings = Settings::default();
        self.vllm.apply(&mut settings, environment, &mut notes)?;
        self.settings.apply(
            &mut settings,
            environment.get("JUMAR_CLUSTER_KEY").map(str::to_owned),
            &mut notes.warnings,
        )?;
        let builder = Engine::builder(model)
            .settings(settings.clone())
            .load_options(self.model.load_options(environment, &mut notes.warnings)?)
            .limits(self.limits.limits());
        Ok(Launch { model: model.clone(), settings, builder: self.text.apply(builder)?, notes })
    }
}

impl HubArgs {
    /// Options that find the checkpoint, and change nothing in it.
    pub fn load_options(&self, environment: &Environment) -> LoadOptions {
        let mut load = LoadOptions::default();
        load.revision.clone_from(&self.revision);
        load.download_dir.clone_from(&self.download_dir);
        load.hub_token = self.hf_token.clone().map(Into::into);
        load.modelscope = environment.modelscope();
        load
    }
}

impl ModelArgs {
    fn load_options(&self, environment: &Environment, notes: &mut Vec<String>) -> Result<LoadOptions, String> {
        let mut load = self.hub.load_options(environment);
        match self.load_format.as_str() {
            "auto" | "safetensors" | "hf" => {}
            "dummy" => load.dummy_weights = true,
            "sharded_state" => {
                return Err("--load-format sharded_state is not supported: those files are cut for vLLM's ranks. \
                            Serve the original checkpoint, of which each rank reads only its slice"
                    .to_owned());
            }
            other => notes.push(format!("--load-format {other} has no effect here: weights are read from safetensors")),
        }
        load.quantization = self.quantization.clone().filter(|name| !name.eq_ignore_ascii_case("none"));
        load.tokenizer.clone_from(&self.tokenizer);
        load.config_overrides = self.hf_overrides.clone().unwrap_or_default();
        if let Some(scaling) = &self.rope_scaling {
            load.config_overrides.insert("rope_scaling".to_owned(), scaling.clone().into());
        }
        Ok(load)
    }
}

impl TextArgs {
    fn apply(&self, builder: EngineBuilder) -> Result<EngineBuilder, String> {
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
    let text = super::config::read_text(Path::new(file_or_text));
    text.map(|text| text.replace("\r\n", "\n")).map_err(|cause| format!("--chat-template {file_or_text}: {cause}"))
}

impl LimitArgs {
    fn limits(&self) -> Limits {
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
