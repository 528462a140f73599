//! Gathers what an [`Engine`] is made from.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::{
    Engine, GenerationConfig, Limits, LoadOptions, MediaOptions, ReasoningParser, Result, Settings, ToolParser,
};

/// Describes an [`Engine`]. Start with [`Engine::builder`]; everything but the model has a default.
#[derive(Clone, Debug)]
#[must_use]
pub struct EngineBuilder {
    pub(crate) model: PathBuf,
    pub(crate) settings: Settings,
    pub(crate) load: LoadOptions,
    /// Each one's name, and its folder or hub id.
    pub(crate) adapters: Vec<(String, PathBuf)>,
    pub(crate) chat_template: Option<String>,
    pub(crate) template_arguments: Map<String, Value>,
    pub(crate) generation_config: GenerationConfig,
    pub(crate) generation_overrides: Map<String, Value>,
    pub(crate) reasoning_parser: ReasoningParser,
    pub(crate) tool_parser: ToolParser,
    pub(crate) limits: Limits,
    pub(crate) media: MediaOptions,
    pub(crate) seed: Option<u64>,
}

impl EngineBuilder {
    pub(crate) fn new(model: PathBuf) -> Self {
        Self {
            model,
            settings: Settings::default(),
            load: LoadOptions::default(),
            adapters: Vec::new(),
            chat_template: None,
            template_arguments: Map::new(),
            generation_config: GenerationConfig::default(),
            generation_overrides: Map::new(),
            reasoning_parser: ReasoningParser::default(),
            tool_parser: ToolParser::default(),
            limits: Limits::default(),
            media: MediaOptions::default(),
            seed: None,
        }
    }

    /// Sets the devices, the cache and the scheduler.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }.with_room_for_adapters()
    }

    /// Sets how the checkpoint is found and read.
    pub fn load_options(self, load: LoadOptions) -> Self {
        Self { load, ..self }
    }

    /// Adds a LoRA adapter that peft has saved, from a folder or a hub id. Requests choose it by its `name`.
    pub fn adapter(mut self, name: impl Into<String>, source: impl AsRef<Path>) -> Self {
        self.adapters.push((name.into(), source.as_ref().into()));
        self.with_room_for_adapters()
    }

    fn with_room_for_adapters(mut self) -> Self {
        if !self.adapters.is_empty() {
            self.settings.adapters.get_or_insert_default();
        }
        self
    }

    /// Replaces the checkpoint's chat template with this Jinja text.
    pub fn chat_template(self, template: impl Into<String>) -> Self {
        Self { chat_template: Some(template.into()), ..self }
    }

    /// Sets variables of the chat template, for the chats that do not set them.
    pub fn template_arguments(self, template_arguments: Map<String, Value>) -> Self {
        Self { template_arguments, ..self }
    }

    /// Says where the default sampling options come from.
    pub fn generation_config(self, generation_config: GenerationConfig) -> Self {
        Self { generation_config, ..self }
    }

    /// Replaces members of the generation config: `temperature`, `top_p`, `top_k`, `min_p`, the three penalties,
    /// `skip_special_tokens`, and `max_new_tokens`, which then also caps every request.
    pub fn generation_overrides(self, generation_overrides: Map<String, Value>) -> Self {
        Self { generation_overrides, ..self }
    }

    /// Says how thoughts are told from text.
    pub fn reasoning_parser(self, reasoning_parser: ReasoningParser) -> Self {
        Self { reasoning_parser, ..self }
    }

    /// Says how tool calls are written.
    pub fn tool_parser(self, tool_parser: ToolParser) -> Self {
        Self { tool_parser, ..self }
    }

    /// Sets the most that one request may ask for.
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Says where pictures may come from, and how they are read.
    pub fn media(self, media: MediaOptions) -> Self {
        Self { media, ..self }
    }

    /// Seeds the requests that have no seed, in the order in which they are prepared.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Downloads the model if need be, loads it and starts the engine's threads. It blocks until the engine is ready.
    ///
    /// # Errors
    /// [`Error::Startup`](crate::Error::Startup) if the model cannot be fetched or read, if it does not fit, or if the
    /// device cannot run it with these settings.
    pub fn build(self) -> Result<Engine> {
        crate::start::start(self)
    }
}
