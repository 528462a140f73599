//! The families of models that Jumar serves. Each has a file that reads its config and says what it is made of.

mod decoder;
mod heads;
mod hybrid;
mod llama;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen3_next;
mod qwen3_vl;
mod tower;

use std::fmt::Debug;
use std::sync::Arc;

use jumar_devices::Graph;

pub(crate) use self::heads::{Eagle3, Head, Mtp, Taps};
pub(crate) use self::tower::{TowerConventions, VISION, VisionTower};
use crate::Result;
use crate::builder::Blueprint;
use crate::checkpoint::Names;
use crate::config::Config;
use crate::error::bail;
use crate::json::{Fields, required};
use crate::layers::Ending;

const FAMILIES: [Family; 11] = [
    qwen3::FAMILY,
    qwen3_moe::FAMILY,
    qwen3_next::FAMILY,
    qwen3_5::DENSE,
    qwen3_5::DENSE_TEXT,
    qwen3_5::MOE,
    qwen3_5::MOE_TEXT,
    qwen3_vl::DENSE,
    qwen3_vl::MOE,
    qwen2::FAMILY,
    llama::FAMILY,
];

/// How a family is recognised and read.
#[derive(Clone, Copy)]
pub(crate) struct Family {
    /// Its entry in `architectures`.
    class: &'static str,
    /// That entry for a model which was saved without its head.
    headless_class: &'static str,
    model_type: &'static str,
    /// Takes a config in the one spelling that [`with_overrides`](crate::config::with_overrides) leaves.
    pub read: fn(Fields) -> Result<Arc<dyn Network>>,
    /// Given if its models may have a vision tower.
    pub tower: Option<TowerConventions>,
}

/// A model of some family, as its config describes it.
pub(crate) trait Network: Debug + Send + Sync {
    fn config(&self) -> &Config;

    /// How its checkpoints name their tensors.
    fn names(&self) -> Names;

    /// One forward pass, in unfused ops that write every value once.
    fn blueprint(&self, ending: Ending) -> Blueprint {
        self.blueprint_over(Graph::new(self.config().rope.clone(), self.config().dtype), ending)
    }

    /// The same, with its values, weights and stores numbered after those of `base`.
    fn blueprint_over(&self, base: Graph, ending: Ending) -> Blueprint;

    /// The head for multi-token prediction that its checkpoints may have.
    fn mtp(&self) -> Mtp;
}

impl Family {
    /// The family that a config names.
    pub fn of(json: Fields) -> Result<Self> {
        let classes = classes(json)?;
        let model_type = json.text("model_type")?;
        for family in FAMILIES {
            let is_listed = classes.contains(&family.class) || classes.contains(&family.headless_class);
            if is_listed || family.is_classifier(json)? || classes.is_empty() && model_type == Some(family.model_type) {
                return Ok(family);
            }
        }
        let name = required("architectures", classes.first().copied().or(model_type))?;
        let supported = FAMILIES.map(|family| family.class).join(", ");
        bail!("the architecture \"{name}\" is not supported; Jumar serves {supported}");
    }

    /// Whether a config of this family says that the model was saved without its head.
    pub fn is_headless(&self, json: Fields) -> Result<bool> {
        let classes = classes(json)?;
        Ok(classes.contains(&self.headless_class) && !classes.contains(&self.class))
    }

    /// Whether a config names this family's class for sequence classification.
    pub fn is_classifier(&self, json: Fields) -> Result<bool> {
        let stem = self.headless_class.strip_suffix("Model");
        Ok(classes(json)?.iter().any(|class| class.strip_suffix("ForSequenceClassification") == stem))
    }
}

fn classes(json: Fields<'_>) -> Result<Vec<&str>> {
    // A model that is saved while PyTorch's FSDP shards it has the wrapper's name.
    Ok(json.texts("architectures")?.into_iter().map(|class| class.trim_start_matches("FSDP")).collect())
}
