//! A model's name and its [`LoadOptions`], in the terms of the crate that finds and reads models.

use std::path::Path;

use jumar_models::{Location, Model, OpenOptions, locate};

use crate::{DraftSource, Drafts, Error, Hub, LoadOptions, Result, Task};

/// A path or a hub id, as text.
pub(crate) fn name_of(model: &Path) -> Result<&str> {
    model.to_str().ok_or_else(|| Error::Startup(format!("the path {model:?} is not UTF-8; rename it or link to it")))
}

/// `model` with the network that makes its `drafts`. That is found by the model's `options`, as far as they apply.
pub(crate) fn with_drafts(model: Model, drafts: Option<&Drafts>, options: &OpenOptions) -> Result<Model> {
    let Some(Drafts { source, revision, quantization, .. }) = drafts else { return Ok(model) };
    let source = match source {
        DraftSource::Mtp => jumar_models::DraftSource::Mtp,
        DraftSource::Eagle3(path) => jumar_models::DraftSource::Eagle3(name_of(path)?),
        DraftSource::Model(path) => jumar_models::DraftSource::Model(name_of(path)?),
        DraftSource::Detect(path) => jumar_models::DraftSource::Detect(name_of(path)?),
    };
    let options = OpenOptions {
        revision: revision.clone(),
        quantization: quantization.clone(),
        hf_overrides: Default::default(),
        ..options.clone()
    };
    model.with_drafts(source, &options).map_err(|error| Error::Startup(format!("no drafts can be made: {error}")))
}

impl LoadOptions {
    pub(crate) fn for_model(&self) -> OpenOptions {
        OpenOptions {
            task: match self.task {
                Task::Auto => jumar_models::Task::Auto,
                Task::Generate => jumar_models::Task::Generate,
                Task::Embed => jumar_models::Task::Embed,
                Task::Score => jumar_models::Task::Score,
                Task::Pool => jumar_models::Task::Pool,
            },
            revision: self.revision.clone(),
            hf_overrides: self.config_overrides.clone(),
            processor_overrides: self.processor_overrides.clone(),
            quantization: self.quantization.clone(),
            dummy_weights: self.dummy_weights,
            language_model_only: self.language_model_only,
            config_only: false,
            modelscope: self.hub == Hub::ModelScope,
            download_dir: self.download_dir.clone(),
            token: self.hub_token.clone().map(|token| token.0),
        }
    }

    /// What holds the tokenizer of `model`, downloaded without the weights if need be.
    pub(crate) fn locate_tokenizer(&self, model: &Path) -> Result<Location> {
        let options = OpenOptions { config_only: true, ..self.for_model() };
        match &self.tokenizer {
            Some(folder) if folder.is_dir() => Ok(Location::Folder(folder.clone())),
            Some(id) => Ok(locate(name_of(id)?, &OpenOptions { revision: None, ..options })?),
            None => Ok(locate(name_of(model)?, &options)?),
        }
    }
}
