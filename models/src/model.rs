//! A model folder: its config, its generation defaults and the way to its weights.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use jumar_devices::{Graph, TokenId, WeightSource};
use serde_json::{Map, Value};

use crate::checkpoint::Checkpoint;
use crate::config::{self, Config};
use crate::dummy::Dummy;
use crate::error::{At, bail};
use crate::json::{self, Fields, Object};
use crate::{Error, Result, decoder, hub};

/// How to find and read a model. The default takes the checkpoint as it is.
#[derive(Clone, Default)]
pub struct OpenOptions {
    /// A branch, tag or commit of a hub's model.
    pub revision: Option<String>,
    /// Keys that replace those of `config.json`.
    pub hf_overrides: Map<String, Value>,
    /// `w8a8` or `w4a8` to quantise while loading, or the name of the format that the checkpoint is expected to have.
    pub quantization: Option<String>,
    /// Random weights in place of the checkpoint's, which are then not downloaded.
    pub dummy_weights: bool,
    /// Download no weights, as only the graph or the tokenizer is wanted.
    pub config_only: bool,
    /// Download from ModelScope, not from Hugging Face. `VLLM_USE_MODELSCOPE` does the same.
    pub modelscope: bool,
    /// A cache to use in place of the hub's usual one.
    pub download_dir: Option<PathBuf>,
    /// An access token for Hugging Face, in place of the one that the environment gives.
    pub token: Option<String>,
}

/// A model whose config has been read and checked.
#[derive(Clone, Debug)]
pub struct Model {
    folder: PathBuf,
    json: Object,
    config: Config,
    generation: Object,
    end_tokens: Vec<TokenId>,
    dummy_weights: bool,
}

impl Model {
    /// Opens a folder or a hub id, which is downloaded unless a cache has it. It reads no weights.
    pub fn open(model: &str, options: &OpenOptions) -> Result<Self> {
        let check = |folder: &Path| Self::read(folder.into(), options).map(drop);
        Self::read(hub::locate_checked(model, options, &check)?, options)
    }

    fn read(folder: PathBuf, options: &OpenOptions) -> Result<Self> {
        let path = folder.join("config.json");
        let blame = |error: Error| match options.hf_overrides.is_empty() {
            true => Error::at(&path, error),
            false => Error::new(format_args!("{} with --hf-overrides: {error}", path.display())),
        };
        let json = config::with_overrides(json::read_json(&path)?, options.hf_overrides.clone()).map_err(blame)?;
        let config = Config::parse(Fields(&json)).map_err(blame)?;
        if json.contains_key("quantization_config") || options.quantization.is_some() {
            bail!("quantised models are not supported");
        }

        let generation_path = folder.join("generation_config.json");
        let generation = json::read_optional(&generation_path)?.unwrap_or_default();
        let listed = Fields(&generation).indices("eos_token_id").at(&generation_path)?;
        let mut end_tokens = Vec::new();
        for token in listed.into_iter().chain(Fields(&json).indices("eos_token_id").map_err(blame)?) {
            if token < config.geometry.vocab_size && !end_tokens.contains(&(token as TokenId)) {
                end_tokens.push(token as TokenId);
            }
        }
        Ok(Self { folder, json, config, generation, end_tokens, dummy_weights: options.dummy_weights })
    }

    /// The folder that holds the config, the tokenizer and the weights.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// `config.json` with the overrides applied.
    pub fn config(&self) -> &Map<String, Value> {
        &self.json
    }

    /// `generation_config.json`; empty if the folder has none.
    pub fn generation_config(&self) -> &Map<String, Value> {
        &self.generation
    }

    /// Every `eos_token_id` of the generation config, then of the config. The tokenizer may name one more.
    pub fn end_tokens(&self) -> &[TokenId] {
        &self.end_tokens
    }

    /// The most tokens in a sequence, with any rope scaling.
    pub fn context(&self) -> usize {
        self.config.context
    }

    /// Rows of the embedding, which may be more than the tokenizer has ids.
    pub fn vocab_size(&self) -> usize {
        self.config.geometry.vocab_size
    }

    /// One forward pass, built from the config alone.
    pub fn graph(&self) -> Graph {
        decoder::graph(&self.config)
    }

    /// Opens the checkpoint, and checks that it holds the tensors of [`Self::graph`] in the right shapes.
    pub fn weights(&self) -> Result<Arc<dyn WeightSource>> {
        if self.dummy_weights {
            return Ok(Arc::new(Dummy::new(self.config.geometry.dtype)));
        }
        Ok(Arc::new(Checkpoint::open(&self.folder, &self.graph())?))
    }
}
