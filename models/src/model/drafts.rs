//! Finds the network that is to draft a model's tokens, and checks that the two fit.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use jumar_devices::quantize::{Quantizer, Scheme};
use jumar_devices::{Graph, TokenId, WeightSource};

use super::draft_model::{DraftModel, differ_by_padding};
use super::grafting::HeadGraph;
use super::weights::scheme;
use super::{Model, OpenOptions, Task};
use crate::checkpoint::{Format, HeadFiles};
use crate::dummy::Dummy;
use crate::error::{At, bail};
use crate::families::{Eagle3, Head, Mtp};
use crate::json::{Fields, Object};
use crate::{Error, Location, Result, gguf, hub};

/// The keys under which a config counts the layers of its MTP head.
const MTP_LAYERS: [&str; 2] = ["mtp_num_hidden_layers", "num_nextn_predict_layers"];

/// Other kinds of drafter, by a word in their `architectures` or their `speculators_model_type`.
const UNSUPPORTED: [&str; 7] = ["DFlash", "DSpark", "DSpine", "PEagle", "Medusa", "MLPSpeculator", "Eagle"];

/// What drafts a model's tokens. A name is a folder, a GGUF file or a hub id.
#[derive(Clone, Copy, Debug)]
pub enum DraftSource<'a> {
    /// The head for multi-token prediction in the model's own files.
    Mtp,
    /// An EAGLE-3 head.
    Eagle3(&'a str),
    /// A smaller model with the same tokens.
    Model(&'a str),
    /// One of the last two, as its config says.
    Detect(&'a str),
}

#[derive(Debug)]
pub(super) enum Drafts {
    Head(DraftHead),
    Model(Box<DraftModel>),
}

#[derive(Debug)]
pub(super) struct DraftHead {
    network: Box<dyn Head>,
    files: Files,
    format: Option<Format>,
    scheme: Option<Scheme>,
    /// The token that each logit stands for.
    tokens: Option<Arc<[TokenId]>>,
}

/// Where a head's tensors are.
#[derive(Debug)]
enum Files {
    /// Nowhere: they are random.
    None,
    Shared(Location),
    Own(PathBuf),
}

impl Model {
    /// Adds a drafter to the model's [graph](Self::graph) and [weights](Self::weights). `options` say how to find and
    /// read the drafter. Without a `quantization` among them, its floats are quantised as the model's are.
    pub fn with_drafts(mut self, source: DraftSource, options: &OpenOptions) -> Result<Self> {
        if self.pooling.is_some() {
            bail!("a model that embeds or scores generates nothing that could be drafted");
        }
        let options = &OpenOptions { task: Task::Generate, ..options.clone() };
        let drafts = match source {
            DraftSource::Mtp => self.mtp(options)?,
            DraftSource::Eagle3(name) | DraftSource::Model(name) | DraftSource::Detect(name) => {
                let location = hub::locate(name, &OpenOptions { config_only: true, ..options.clone() })?;
                let (path, config) = location.config()?;
                match (source, is_eagle3(Fields(&config)).at(&path)?) {
                    (DraftSource::Model(_), true) => {
                        bail!("{name} is an EAGLE-3 head, and no model; set the method to \"eagle3\"")
                    }
                    (DraftSource::Eagle3(_), _) | (_, true) => self.eagle3(name, (&path, config), options)?,
                    (_, false) => self.draft_model(name, options)?,
                }
            }
        };
        self.drafts = Some(Arc::new(drafts));
        Ok(self)
    }

    fn mtp(&self, options: &OpenOptions) -> Result<Drafts> {
        let mut layers = None;
        for key in MTP_LAYERS {
            layers = layers.or(Fields(&self.json).indices(key).at(self.location.path())?.first().copied());
        }
        let has_head = match &self.location {
            Location::Gguf(gguf) => gguf::draft_layer(gguf).is_some(),
            Location::Folder(folder) if options.wants_weights() => HeadFiles::open(folder)?.has(Mtp::SCOPE),
            // The config of Qwen3-Next does not mention its head.
            Location::Folder(_) => layers.map_or_else(|| self.has_state(), |layers| layers > 0),
        };
        if !has_head {
            return Err(Error::at(
                self.location.path(),
                "has no MTP head, which Qwen3-Next and its successors are published with and which fine-tuning or \
                 quantising often drops; use a checkpoint that has it, or another method than \"mtp\"",
            ));
        }
        if let Some(layers @ 2..) = layers {
            tracing::warn!("the MTP head has {layers} layers, and Jumar makes every guess with the first");
        }
        Ok(Drafts::Head(DraftHead {
            network: Box::new(self.network.mtp()),
            files: if options.wants_weights() { Files::Shared(self.location.clone()) } else { Files::None },
            format: self.format.clone(),
            scheme: self.scheme_of_head(options, self.format.as_ref())?,
            tokens: None,
        }))
    }

    fn eagle3(&self, name: &str, (path, config): (&Path, Object), options: &OpenOptions) -> Result<Drafts> {
        let mut head = Eagle3::read(config.clone(), self.network.config()).at(path)?;
        let Location::Folder(folder) = hub::locate(name, options)? else {
            bail!("{name} is in GGUF, but Jumar reads an EAGLE-3 head only from safetensors");
        };
        if self.format.as_ref().is_some_and(Format::is_rotated) {
            tracing::warn!(
                "QuaRot has rotated the model's hidden rows, and Jumar does not rotate the EAGLE-3 head to match, so \
                 its drafts will seldom be right unless it was made for this checkpoint"
            );
        }
        let format = Format::detect(&folder, Fields(&config))?;
        let files = match HeadFiles::open(&folder) {
            Err(error) if options.wants_weights() => return Err(error),
            // Where no weights are wanted, any that are at hand still tell which tensors the head has.
            files => files.ok(),
        };
        let mut tokens = None;
        if let Some(files) = files {
            if !files.has("layers.0.hidden_norm.") {
                return Err(Error::at(&folder, "is no EAGLE-3 head, as it has no `hidden_norm` in its first layer"));
            }
            head.own_table |= files.has("embed_tokens.");
            head.own_head |= files.has("lm_head.");
            tokens = files.tokens(head.draft_vocabulary, self.vocab_size())?;
        }
        Ok(Drafts::Head(DraftHead {
            network: Box::new(head),
            files: if options.wants_weights() { Files::Own(folder) } else { Files::None },
            scheme: self.scheme_of_head(options, format.as_ref())?,
            format,
            tokens: tokens.map(Arc::from),
        }))
    }

    /// A head is often left in floats where its checkpoint is quantised, so a scheme is allowed beside any format.
    fn scheme_of_head(&self, options: &OpenOptions, format: Option<&Format>) -> Result<Option<Scheme>> {
        match options.quantization.as_deref().map(str::to_lowercase).as_deref() {
            None => Ok(self.scheme),
            Some("w8a8" | "w4a8") => scheme(options, None),
            Some(_) => scheme(options, format),
        }
    }

    fn draft_model(&self, name: &str, options: &OpenOptions) -> Result<Drafts> {
        let described = Model::open(name, &OpenOptions { config_only: true, dummy_weights: true, ..options.clone() })?;
        if !differ_by_padding(described.vocab_size(), self.vocab_size()) {
            bail!(
                "the draft model {name} has a `vocab_size` of {}, but the model's is {}; use one with the same tokens",
                described.vocab_size(),
                self.vocab_size()
            );
        }
        if described.has_state() {
            bail!(
                "the draft model {name} is a hybrid, whose recurrent state cannot be rewound after a wrong guess; use \
                 a model that has only attention, or the method \"mtp\""
            );
        }
        let mut model = Model::open(name, options)?;
        if options.quantization.is_none() && model.format.is_none() {
            model.scheme = model.scheme.or(self.scheme);
        }
        Ok(Drafts::Model(Box::new(DraftModel::new(model, self.vocab_size())?)))
    }

    fn has_state(&self) -> bool {
        self.blueprint().graph.stores.iter().any(|store| store.state().is_some())
    }
}

/// Refuses the config of a drafter that Jumar does not run.
fn is_eagle3(config: Fields) -> Result<bool> {
    let mut names = config.texts("architectures")?;
    let kind = config.text("speculators_model_type")?;
    if let Some(kind) = kind {
        names = vec![kind];
    }
    let mentions = |word: &str| names.iter().any(|name| name.to_lowercase().contains(&word.to_lowercase()));
    if mentions("Eagle3") {
        return Ok(true);
    }
    if let Some(other) = UNSUPPORTED.into_iter().find(|word| mentions(word)).or(kind) {
        bail!("describes a {other} drafter, which is not supported; Jumar drafts with MTP, EAGLE-3 or a draft model");
    }
    Ok(config.get("draft_vocab_size").is_some())
}

impl Drafts {
    /// The graph of the model, with the drafter's.
    pub fn graft(&self, model: Graph) -> Graph {
        match self {
            Drafts::Head(head) => HeadGraph::new(&*head.network, &model).graft(model, head.tokens.clone()),
            Drafts::Model(draft) => draft.graft(model),
        }
    }

    /// The drafter's tensors, under their own names.
    pub fn weights(&self, model: &Model) -> Result<Arc<dyn WeightSource>> {
        match self {
            Drafts::Head(head) => head.weights(&model.blueprint().graph),
            Drafts::Model(draft) => draft.weights(),
        }
    }
}

impl DraftHead {
    fn weights(&self, model: &Graph) -> Result<Arc<dyn WeightSource>> {
        let head = HeadGraph::new(&*self.network, model).blueprint;
        let config = self.network.config();
        let format = self.format.as_ref();
        let stored: Arc<dyn WeightSource> = match &self.files {
            Files::None => Arc::new(Dummy::new(config.dtype, head.views.clone())),
            Files::Own(folder) => Arc::new(HeadFiles::open(folder)?.read_all(&head, format)?),
            Files::Shared(Location::Folder(folder)) => Arc::new(HeadFiles::open(folder)?.read(&head, format)?),
            // Such a file has the views as they are.
            Files::Shared(Location::Gguf(gguf)) => {
                let own = &head.graph.weights[model.weights.len()..];
                return Ok(self.quantizing(Arc::new(gguf::Weights::of_head(gguf, own, config.heads)?)));
            }
        };
        Ok(head.views.over(self.quantizing(stored)))
    }

    fn quantizing(&self, source: Arc<dyn WeightSource>) -> Arc<dyn WeightSource> {
        match self.scheme {
            Some(scheme) => Arc::new(Quantizer::new(source, scheme)),
            None => source,
        }
    }
}
