//! Whether a model sees pictures. A tower that cannot be read never keeps a model from serving text.

use jumar_devices::Tower;

use super::{Model, OpenOptions};
use crate::checkpoint::Checkpoint;
use crate::families::{Family, VISION, VisionTower};
use crate::json::Fields;
use crate::{Location, Result};

/// A model's tower, or why it has none.
pub(super) type Sight = std::result::Result<VisionTower, String>;

impl Model {
    /// The vision tower of [`Self::graph`], or why the model sees no pictures.
    pub fn tower(&self) -> std::result::Result<Tower, String> {
        self.sight.as_ref()?;
        Ok(self.graph().tower.expect("the tower has been grafted"))
    }

    pub(super) fn find_tower(&self, options: &OpenOptions) -> Sight {
        let json = Fields(&self.json);
        let conventions = Family::of(json).ok().and_then(|family| family.tower).filter(|_| json.get(VISION).is_some());
        let conventions = match conventions {
            _ if matches!(self.location, Location::Gguf(_)) => {
                Err("a GGUF model holds no vision tower, and Jumar does not read mmproj files; serve the safetensors")
            }
            None => Err("the model has no vision tower"),
            Some(_) if options.language_model_only => Err("--language-model-only leaves the vision tower unloaded"),
            Some(_) if self.pooling.is_some() => Err("a model that embeds is loaded without its vision tower"),
            Some(conventions) => Ok(conventions),
        }?;
        let read = || -> Result<VisionTower> {
            let tower = VisionTower::read(json, conventions, self.network.config(), &self.preprocessor()?)?;
            if options.wants_weights() {
                self.check_tensors(&tower)?;
            }
            Ok(tower)
        };
        read().map_err(|error| {
            tracing::warn!("The model serves text only, as its vision tower cannot be read: {error}");
            format!("the model's vision tower cannot be read: {error}")
        })
    }

    fn check_tensors(&self, tower: &VisionTower) -> Result<()> {
        let text = self.network.blueprint(self.ending());
        let first = text.stored.len();
        Checkpoint::check_part(self.location.path(), &tower.graft(text).stored[first..], self.format.as_ref())
    }
}
