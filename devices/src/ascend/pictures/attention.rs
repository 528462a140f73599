//! Attention of a picture's patches over one another.
//!
//! It is the fused operator, without a mask or a block table, wherever that takes the heads. The 310P's operator for
//! this wants as many queries as keys, and a pass may have fewer. There it is two matmuls and a softmax for each head.

use crate::ascend::Shared;
use crate::ascend::attention::Version;
use crate::ascend::cann::operators::*;
use crate::ascend::cann::{List, Tensor};
use crate::ascend::footprint::FLOAT_BYTES;
use crate::ascend::math::Math;
use crate::ascend::model::Model;
use crate::ascend::weights::{Constant, Uploader, narrow};
use crate::{Heads, Pass, Result, Tower};

/// The most scores that are held at once where attention is composed, unless one query has more.
const MOST_SCORES: usize = 8 << 20;

/// The keys and values of the shelf. Their heads are padded with zeros to a width that the fused operator takes.
pub struct PatchAttention {
    version: Option<Version>,
    keys: Constant,
    values: Constant,
    /// Room for the queries of a pass.
    queries: Constant,
    /// `width^-½`, of the width without padding.
    scale: Constant,
}

fn padded(heads: Heads) -> Heads {
    Heads { width: heads.width.next_power_of_two().max(64), ..heads }
}

fn scale(heads: Heads) -> f64 {
    (heads.width as f64).sqrt().recip()
}

impl PatchAttention {
    /// For so many patches on the shelf, and so many in a pass.
    pub fn new(
        shared: &Shared,
        model: &Model,
        tower: &Tower,
        uploader: &mut Uploader,
        [patches, in_pass]: [usize; 2],
    ) -> Result<Self> {
        let heads = padded(tower.heads);
        let factor = narrow(&[scale(tower.heads) as f32], model.dtype);
        let scale = uploader.constant(model.float(), &[1], &factor, "a constant")?;
        let zeros = |rows: usize| uploader.zeros(model.float(), &[rows, heads.kv, heads.width], "the pictures");
        Ok(Self {
            version: Version::without_pages(heads, model.dtype, shared.install, shared.family),
            keys: zeros(patches)?,
            values: zeros(patches)?,
            queries: zeros(in_pass)?,
            scale,
        })
    }

    /// Of one patch's keys.
    pub fn padded_numbers(tower: &Tower) -> usize {
        tower.heads.kv * padded(tower.heads).width
    }

    /// A bound on its temporaries in a pass of so many `patches`.
    pub fn scratch_bytes(tower: &Tower, patches: usize) -> usize {
        let keys = tower.room * tower.patches_per_token();
        (2 * MOST_SCORES.min(patches * keys).max(keys) + 3 * patches * Self::padded_numbers(tower)) * FLOAT_BYTES
    }

    /// Stores `k` and `v`, which are `[patches, heads, head size]`.
    pub fn write(&self, math: &mut Math, pass: &Pass, k: Tensor, v: Tensor) -> Result<()> {
        let place = |all: &Constant| all.tensor.narrowed(0, pass.shelf_patches()).narrowed(2, 0..k.size(2));
        math.store(k, place(&self.keys))?;
        math.store(v, place(&self.values))
    }

    /// `q` and `out` are `[patches, heads, head size]`.
    pub fn attend(&self, math: &mut Math, pass: &Pass, q: Tensor, out: Tensor) -> Result<()> {
        let unpadded = |x: Tensor| x.narrowed(2, 0..q.size(2));
        let [keys, values] = [&self.keys, &self.values].map(|all| all.tensor.narrowed(0, pass.picture_patches()));
        let query = self.queries.tensor.narrowed(0, 0..q.size(0));
        let attention_out = math.queue.temporary(q.dtype, &query.shape())?;
        // All versions take these arguments, under the same names.
        macro_rules! fused {
            ($operator:ident) => {{
                math.store(q, unpadded(query))?;
                math.queue.launch($operator {
                    query,
                    key: List(keys),
                    value: List(values),
                    actual_seq_lengths: Some([query.dims[0]].into()),
                    actual_seq_lengths_kv: Some([keys.dims[0]].into()),
                    num_heads: query.dims[1],
                    scale_value: scale(pass.tower.heads),
                    pre_tokens: i32::MAX.into(),
                    next_tokens: i32::MAX.into(),
                    input_layout: c"TND",
                    num_key_value_heads: keys.dims[1],
                    attention_out,
                    ..Default::default()
                })?
            }};
        }
        match self.version {
            Some(Version::V3) => fused!(FusedInferAttentionScoreV3),
            Some(Version::V4) => fused!(FusedInferAttentionScoreV4),
            Some(Version::V5) => fused!(FusedInferAttentionScoreV5),
            None => {
                let scaled = math.mul(q, self.scale.tensor)?;
                math.store(scaled, unpadded(query))?;
                compose(math, [query, keys, values], attention_out)?;
            }
        }
        math.store(unpadded(attention_out), out)
    }
}

/// `softmax(q kᵀ) v`, for one head and a few queries at a time.
fn compose(math: &mut Math, [q, k, v]: [Tensor; 3], out: Tensor) -> Result<()> {
    let most = (MOST_SCORES / k.size(0)).max(1);
    for head in 0..q.size(1) {
        let [q, k, v, out] = [q, k, v, out].map(|x| x.narrowed(1, head..head + 1).swapped(0, 1));
        for first in (0..q.size(1)).step_by(most) {
            let rows = first..q.size(1).min(first + most);
            math.briefly(|math| {
                let scores = math.matmuls(q.narrowed(1, rows.clone()), k.swapped(1, 2))?;
                let shares = math.softmax(scores)?;
                let mixes = math.matmuls(shares, v)?;
                math.store(mixes, out.narrowed(1, rows))
            })?;
        }
    }
    Ok(())
}
