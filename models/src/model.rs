//! A model: its config, its generation defaults and its graph.

mod draft_model;
mod drafts;
mod grafting;
mod sight;
mod weights;

use std::path::PathBuf;
use std::sync::Arc;

use jumar_devices::quantize::Scheme;
use jumar_devices::{Graph, TokenId};
use serde_json::{Map, Value};

pub use self::drafts::DraftSource;
use self::drafts::Drafts;
use self::weights::{scheme, scheme_for_gguf};
use crate::builder::Blueprint;
use crate::checkpoint::{self, Format, HEADLESS, Names};
use crate::config::{self, TIED};
use crate::error::At;
use crate::families::{Family, Network};
use crate::json::{Fields, Object};
use crate::layers::Ending;
use crate::{Classifier, Error, Location, Pooling, Preprocessor, Result, hub};

/// What a model is opened for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Task {
    /// Scoring, if its class is for classification. Embedding, if the folder says how to pool or the model has no head.
    /// Otherwise generating.
    #[default]
    Auto,
    /// Its graph ends in logits.
    Generate,
    /// Its graph ends in pooled rows.
    Embed,
    /// Its graph ends in pooled rows, of which its [`Classifier`] makes scores.
    Score,
    /// Scoring if its config says how, and otherwise embedding.
    Pool,
}

/// How to find and read a model. The default takes the checkpoint as it is.
#[derive(Clone, Default)]
pub struct OpenOptions {
    /// What the model is for.
    pub task: Task,
    /// A branch, tag or commit of a hub's model.
    pub revision: Option<String>,
    /// Keys that replace those of `config.json`.
    pub hf_overrides: Map<String, Value>,
    /// Changes to the sizes that pictures are given, as vLLM's `mm_processor_kwargs` has them.
    pub processor_overrides: Map<String, Value>,
    /// `w8a8` or `w4a8` to quantise while loading, or the name of the format that the checkpoint is expected to have.
    pub quantization: Option<String>,
    /// Random weights in place of the checkpoint's, which are then not downloaded.
    pub dummy_weights: bool,
    /// Leave a vision tower out.
    pub language_model_only: bool,
    /// Download no weights, as only the graph or the tokenizer is wanted.
    pub config_only: bool,
    /// Download from ModelScope, not from Hugging Face. `VLLM_USE_MODELSCOPE` does the same.
    pub modelscope: bool,
    /// A cache to use in place of the hub's usual one.
    pub download_dir: Option<PathBuf>,
    /// An access token for Hugging Face, in place of the one that the environment gives.
    pub token: Option<String>,
}

impl OpenOptions {
    pub(crate) fn wants_weights(&self) -> bool {
        !self.config_only && !self.dummy_weights
    }
}

/// A model whose config has been read and checked.
#[derive(Clone, Debug)]
pub struct Model {
    location: Location,
    json: Object,
    network: Arc<dyn Network>,
    sight: sight::Sight,
    tied_head: bool,
    /// Given if the model is opened for embedding or for scoring.
    pooling: Option<Pooling>,
    classifier: Option<Classifier>,
    generation: Object,
    processor_overrides: Object,
    end_tokens: Vec<TokenId>,
    /// How the checkpoint is quantised.
    format: Option<Format>,
    /// How its floats are to be quantised while they load.
    scheme: Option<Scheme>,
    dummy_weights: bool,
    /// The user has overridden the number of layers.
    own_layers: bool,
    drafts: Option<Arc<Drafts>>,
}

impl Model {
    /// Opens a folder, a GGUF file or a hub id, which is downloaded unless a cache has it. It loads no weights.
    pub fn open(model: &str, options: &OpenOptions) -> Result<Self> {
        let check = |location| Self::read(location, options)?.listed_weights().map(drop);
        let mut model = Self::read(hub::locate_checked(model, options, &check)?, options)?;
        if model.ending() == Ending::TiedHead
            && !options.dummy_weights
            && !config::is_overridden(&options.hf_overrides, TIED)
        {
            model.prefer_own_head();
        }
        model.sight = model.find_tower(options);
        Ok(model)
    }

    /// Fine-tuning and quantising can give a tied model a head of its own and leave the config as it was.
    fn prefer_own_head(&mut self) {
        let Location::Folder(folder) = &self.location else { return };
        // A checkpoint that cannot be read is reported when its weights are wanted.
        let shape = [self.vocab_size(), self.hidden_size()];
        if checkpoint::has_own_head(folder, self.names(), shape) == Ok(true) {
            tracing::warn!("`{TIED}` is true, but the checkpoint's head differs from its embedding; using the head");
            self.tied_head = false;
            self.json[TIED] = false.into();
        }
    }

    fn read(location: Location, options: &OpenOptions) -> Result<Self> {
        let (path, saved) = location.config()?;
        let blame = |error: Error| {
            if options.hf_overrides.is_empty() {
                return Error::at(&path, error);
            }
            Error::new(format_args!("{} with --hf-overrides: {error}", path.display()))
        };
        let json = config::with_overrides(saved, options.hf_overrides.clone()).map_err(blame)?;
        let family = Family::of(Fields(&json)).map_err(blame)?;
        let network = (family.read)(Fields(&json)).map_err(blame)?;
        let is_headless = family.is_headless(Fields(&json)).map_err(blame)?;
        let scores = Classifier::is_wanted(options.task, &family, Fields(&json)).map_err(blame)?;
        let classifier = scores.then(|| Classifier::read(Fields(&json), &location)).transpose().map_err(blame)?;
        let pooling = match options.task {
            _ if scores => Some(Pooling { normalise: false }),
            Task::Auto => location.pooling()?.or(is_headless.then_some(Pooling::USUAL)),
            Task::Embed | Task::Score | Task::Pool => Some(location.pooling()?.unwrap_or(Pooling::USUAL)),
            Task::Generate if is_headless => {
                return Err(blame(Error::new(format_args!("`architectures` names {HEADLESS}"))));
            }
            Task::Generate => None,
        };
        let (format, scheme) = match &location {
            Location::Folder(folder) => {
                let format = Format::detect(folder, Fields(&json))?;
                let scheme = scheme(options, format.as_ref())?;
                (format, scheme)
            }
            Location::Gguf(gguf) => (None, scheme_for_gguf(options, gguf)?),
        };

        let (generation_path, generation) = location.generation_config()?;
        let listed = Fields(&generation).indices("eos_token_id").at(&generation_path)?;
        let mut end_tokens = Vec::new();
        for token in listed.into_iter().chain(Fields(&json).indices("eos_token_id").map_err(blame)?) {
            if token < network.config().vocab_size && !end_tokens.contains(&(token as TokenId)) {
                end_tokens.push(token as TokenId);
            }
        }
        Ok(Self {
            location,
            json,
            tied_head: network.config().tied_head,
            network,
            sight: Err(String::new()),
            pooling,
            classifier,
            generation,
            processor_overrides: options.processor_overrides.clone(),
            end_tokens,
            format,
            scheme,
            dummy_weights: options.dummy_weights,
            own_layers: config::is_overridden(&options.hf_overrides, "num_hidden_layers"),
            drafts: None,
        })
    }

    /// What holds the config, the tokenizer and the weights.
    pub fn location(&self) -> &Location {
        &self.location
    }

    /// `config.json`, or what a GGUF file's metadata amounts to, with the overrides applied.
    pub fn config(&self) -> &Map<String, Value> {
        &self.json
    }

    /// `generation_config.json`; empty if the folder has none.
    pub fn generation_config(&self) -> &Map<String, Value> {
        &self.generation
    }

    /// Reads how pictures are prepared for its vision tower, with the overrides applied.
    pub fn preprocessor(&self) -> Result<Preprocessor> {
        let overridden = Preprocessor::read(&self.location)?.with_overrides(&self.processor_overrides);
        overridden.map_err(|error| Error::new(format_args!("--mm-processor-kwargs: {error}")))
    }

    /// Every `eos_token_id` of the generation config, then of the config. The tokenizer may name one more.
    pub fn end_tokens(&self) -> &[TokenId] {
        &self.end_tokens
    }

    /// The most tokens in a sequence, with any rope scaling.
    pub fn context(&self) -> usize {
        self.network.config().context
    }

    /// Rows of the embedding, which may be more than the tokenizer has ids.
    pub fn vocab_size(&self) -> usize {
        self.network.config().vocab_size
    }

    /// The width of the rows between layers, and so of an embedding.
    pub fn hidden_size(&self) -> usize {
        self.network.config().hidden
    }

    /// How rows are pooled, if the model is opened to embed or to score.
    pub fn pooling(&self) -> Option<Pooling> {
        self.pooling
    }

    /// The widths to which its embeddings may be cut, if it was trained for that. With none listed, any will do.
    pub fn matryoshka(&self) -> Result<Option<Vec<usize>>> {
        let widths = Fields(&self.json).indices("matryoshka_dimensions")?;
        let is_trained = !widths.is_empty() || Fields(&self.json).flag("is_matryoshka")? == Some(true);
        Ok(is_trained.then_some(widths))
    }

    /// How pooled rows become scores, if the model is opened for that.
    pub fn classifier(&self) -> Option<&Classifier> {
        self.classifier.as_ref()
    }

    /// The same model as it would generate, with no quantising of Jumar's.
    pub(crate) fn with_head(&self) -> Self {
        let mut model = Self { pooling: None, classifier: None, scheme: None, ..self.clone() };
        if model.tied_head && !model.dummy_weights {
            model.prefer_own_head();
        }
        model
    }

    pub(crate) fn has_dummy_weights(&self) -> bool {
        self.dummy_weights
    }

    fn ending(&self) -> Ending {
        if self.pooling.is_some() {
            Ending::Pooled
        } else if self.tied_head {
            Ending::TiedHead
        } else {
            Ending::OwnHead
        }
    }

    /// One forward pass, built without the weights.
    pub fn graph(&self) -> Graph {
        let graph = self.blueprint().graph;
        match &self.drafts {
            Some(drafts) => drafts.graft(graph),
            None => graph,
        }
    }

    pub(crate) fn blueprint(&self) -> Blueprint {
        let text = self.network.blueprint(self.ending());
        match &self.sight {
            Ok(tower) => tower.graft(text),
            Err(_) => text,
        }
    }

    pub(crate) fn names(&self) -> Names {
        self.network.names()
    }

    /// The name of a folder's quantised format, as `--quantization` would give it.
    pub fn format(&self) -> Option<&'static str> {
        self.format.as_ref().map(Format::name)
    }
}
