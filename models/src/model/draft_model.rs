//! A smaller model that drafts a model's tokens.
//!
//! Models with one tokenizer may pad their vocabularies to different sizes. Each must be able to look up any token that
//! the other gives it. So the drafter's table is cut to the model's size, or filled up with its own first rows, and it
//! guesses only among the tokens that both have.

use std::sync::Arc;

use jumar_devices::{Graph, GraphResult, Role, WeightSource};

use super::Model;
use super::grafting::graft;
use crate::Result;
use crate::families::{Family, Network};
use crate::json::Fields;
use crate::views::{Runs, View, Views};

/// Padding is less than one part in so many of a vocabulary. A larger difference means other tokens.
const PADDING_PARTS: usize = 100;

#[derive(Debug)]
pub(super) struct DraftModel {
    model: Model,
    /// Its network, with the vocabulary of the model that it drafts for.
    resized: Arc<dyn Network>,
}

/// Whether padding can account for the difference between two sizes of vocabulary.
pub(super) fn differ_by_padding(drafter: usize, model: usize) -> bool {
    drafter.abs_diff(model) <= model / PADDING_PARTS
}

impl DraftModel {
    /// Makes `model` draft for one that has so large a `vocabulary`.
    pub fn new(model: Model, vocabulary: usize) -> Result<Self> {
        let mut config = model.json.clone();
        config.insert("vocab_size".into(), vocabulary.into());
        let resized = (Family::of(Fields(&config))?.read)(Fields(&config))?;
        Ok(Self { model, resized })
    }

    /// The graph of the model that it drafts for, with its own.
    pub fn graft(&self, target: Graph) -> Graph {
        let mut graph = self.resized.blueprint_over(target.clone(), self.model.ending()).graph;
        for result in &mut graph.results {
            if let GraphResult::Logits(logits) = result {
                logits.vocabulary = logits.vocabulary.min(self.model.vocab_size());
            }
        }
        graft(target, graph, None)
    }

    /// Its tensors, under their own names.
    pub fn weights(&self) -> Result<Arc<dyn WeightSource>> {
        let mut views = Views::default();
        let own = self.model.network.blueprint(self.model.ending()).graph;
        for tensor in own.weights.iter().flat_map(|weight| &weight.parts) {
            let has_tokens = matches!(tensor.role, Role::Table | Role::TiedTable | Role::Head);
            if has_tokens && tensor.shape[0] != self.resized.config().vocab_size {
                let repeated = Runs { first: 0, length: tensor.shape[0], stride: 0 };
                views.insert(tensor.name.clone(), View::Rows(tensor.clone(), repeated));
            }
        }
        Ok(views.over(self.model.weights()?))
    }
}
