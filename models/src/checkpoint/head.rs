//! The files of a head that drafts tokens: a folder of its own, or the model's.

use std::path::Path;

use jumar_devices::TokenId;

use super::store::Store;
use super::unread::Guard;
use super::{Checkpoint, Format, Names};
use crate::Result;
use crate::builder::Blueprint;

/// For each of an EAGLE-3 head's logits, how far its token is from its column.
const OFFSETS: &str = "d2t";

const EAGLE_NAMES: Names = Names {
    body: "",
    text_model: "",
    table: "embed_tokens.weight",
    layers: "layers.",
    head: "lm_head.",
    other_heads: &[],
    // Only training needs the way back from tokens to logits, and the row that stands for a masked one.
    unserved: &[OFFSETS, "t2d", "mask_hidden"],
};

pub(crate) struct HeadFiles(Store);

impl HeadFiles {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut store = Store::open(folder)?;
        store.rename("midlayer.", "layers.0.");
        Ok(Self(store))
    }

    /// Whether the name of any tensor starts so.
    pub fn has(&self, scope: &str) -> bool {
        self.0.has_any_under(scope)
    }

    /// The token that each of an EAGLE-3 head's `logits` stands for, unless it is the column's own.
    pub fn tokens(&self, logits: usize, vocabulary: usize) -> Result<Option<Vec<TokenId>>> {
        let Some(stored) = self.0.find(OFFSETS).filter(|_| logits < vocabulary) else { return Ok(None) };
        let offsets = stored.matrix([logits, 1])?.all_numbers()?;
        let token = |(column, &offset): (usize, &f32)| match column as f64 + f64::from(offset) {
            token if (0.0..vocabulary as f64).contains(&token) => Ok(token as TokenId),
            token => Err(stored.error(format_args!("points to token {token}, but the model has {vocabulary} tokens"))),
        };
        offsets.iter().enumerate().map(token).collect::<Result<_>>().map(Some)
    }

    /// The tensors of a head that has the files to itself, all of which must have a place in it.
    pub fn read_all(self, head: &Blueprint, format: Option<&Format>) -> Result<Checkpoint> {
        let checkpoint = self.read(head, format)?;
        let guard = Guard { names: EAGLE_NAMES, layers: head.graph.layers(), fewer_layers: false };
        for (name, stored) in self.0.unused() {
            guard.check(name, stored)?;
        }
        Ok(checkpoint)
    }

    /// The tensors of a head, among any others.
    pub fn read(&self, head: &Blueprint, format: Option<&Format>) -> Result<Checkpoint> {
        Checkpoint::find(&self.0, &head.stored, format)
    }
}
