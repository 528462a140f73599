//! What an [`EngineBuilder`](crate::EngineBuilder) takes beside [`Settings`](crate::Settings).

use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Map, Value};

/// How a checkpoint is found and read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadOptions {
    /// Whether the engine generates or embeds.
    pub task: Task,
    /// The branch, tag or commit of a hub id.
    pub revision: Option<String>,
    /// Where a hub id is downloaded from.
    pub hub: Hub,
    /// Members that replace those of `config.json`.
    pub config_overrides: Map<String, Value>,
    /// Changes to the sizes that pictures are given, such as `max_pixels`, as in vLLM's `--mm-processor-kwargs`.
    pub processor_overrides: Map<String, Value>,
    /// `w8a8` or `w4a8` to quantise while loading, or the name of the checkpoint's own scheme, such as `ascend`.
    pub quantization: Option<String>,
    /// Makes up random weights, to measure speed without a checkpoint.
    pub dummy_weights: bool,
    /// Leaves the model's vision tower unloaded, so that pictures are refused.
    pub language_model_only: bool,
    /// A folder, GGUF file or hub id with the tokenizer and chat template to use in place of the checkpoint's.
    pub tokenizer: Option<PathBuf>,
    /// A cache to download into, in place of the hub's usual one.
    pub download_dir: Option<PathBuf>,
    /// The hub's access token, in place of the one that the environment gives.
    pub hub_token: Option<Secret>,
}

/// What an engine does with its model: it either generates, embeds or scores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// It scores if the config names a class for sequence classification. It embeds if the model's folder has the
    /// pooling files of sentence-transformers, or if the model has no head. Otherwise it generates.
    #[default]
    Auto,
    /// It generates replies.
    Generate,
    /// It embeds texts. Without pooling files, a vector is the last token's row, scaled to a length of one.
    Embed,
    /// It scores documents as a reranker: by the config's `classifier_from_token`, or else by the checkpoint's own head.
    Score,
    /// It scores if the config has `classifier_from_token` or a class for sequence classification, and otherwise embeds.
    Pool,
}

/// A site that models are downloaded from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hub {
    /// Hugging Face, or the mirror that `HF_ENDPOINT` names.
    #[default]
    HuggingFace,
    /// ModelScope.
    ModelScope,
}

/// A text that is never printed. Make one with `.into()`.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub(crate) String);

impl Secret {
    /// Such a secret counts as none.
    pub(crate) fn is_blank(&self) -> bool {
        self.0.trim().is_empty()
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self(text.to_owned())
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// Where the sampling options that a request leaves out come from. End tokens are always the checkpoint's.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GenerationConfig {
    /// The checkpoint's `generation_config.json`.
    #[default]
    Checkpoint,
    /// The `generation_config.json` in this folder.
    Folder(PathBuf),
    /// Nowhere: the temperature is 1, and nothing is filtered or penalised.
    Neutral,
}

/// How the thoughts in a chat's reply are told from its text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReasoningParser {
    /// As the chat template suggests when a chat has tools, and otherwise not at all.
    #[default]
    Auto,
    /// Not at all: thoughts and their tags stay in the text.
    Off,
    /// Thoughts stand between `<think>` and `</think>`. A reply without them is all text.
    Qwen3,
}

/// How the calls in a chat's reply are written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolParser {
    /// As the chat template suggests.
    #[default]
    Auto,
    /// A JSON object with `name` and `arguments`, inside `<tool_call>`.
    Hermes,
    /// Qwen3-Coder's `<function=…>` and `<parameter=…>`, inside `<tool_call>`.
    Qwen3Xml,
    /// Llama's JSON objects with `name` and `parameters`, at the start of a reply or after `<|python_tag|>`.
    Llama3Json,
    /// A Python list of calls with keyword arguments, as in `[weather(city="Oslo")]`.
    Pythonic,
}

/// The most that one request may ask for. Past a limit it is refused.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Requests submitted together.
    pub prompts: usize,
    /// Choices of all the requests submitted together.
    pub choices: usize,
    /// Alternatives with each log-probability.
    pub logprobs: usize,
    /// Stop strings, and likewise bad words.
    pub stop_strings: usize,
    /// Bytes of one stop string or bad word.
    pub stop_string_bytes: usize,
    /// Bytes of a prompt's text, after the chat template.
    pub prompt_bytes: usize,
    /// Instructions that the chat template may run.
    pub template_fuel: u64,
    /// Bytes that the chat template may write.
    pub template_bytes: usize,
    /// Bytes of a schema, regular expression or grammar.
    pub grammar_bytes: usize,
    /// The time to compile one, and likewise to check a reply against a schema.
    pub grammar_time: Duration,
    /// Pictures in a chat.
    pub pictures: usize,
    /// Videos in a chat.
    pub videos: usize,
    /// The frames of all those videos.
    pub frames: usize,
    /// Pixels of one picture or frame, before it is resized.
    pub picture_pixels: usize,
    /// Those of all in a chat.
    pub media_pixels: usize,
    /// Bytes of all their files.
    pub media_bytes: usize,
    /// The time to download them.
    pub fetch_time: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            prompts: 1024,
            choices: 16_384,
            logprobs: 20,
            stop_strings: 256,
            stop_string_bytes: 1024,
            prompt_bytes: 8 << 20,
            template_fuel: 10_000_000,
            template_bytes: 16 << 20,
            grammar_bytes: 1 << 20,
            grammar_time: Duration::from_secs(10),
            pictures: 999,
            videos: 999,
            frames: 768,
            picture_pixels: 64 << 20,
            media_pixels: 2 << 30,
            media_bytes: 64 << 20,
            fetch_time: Duration::from_secs(30),
        }
    }
}
