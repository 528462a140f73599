//! Short names for a model's weights and its tokenizer, by which hosts tell whether they hold the same ones.
//!
//! Hashing a large checkpoint would take as long as loading it, so every tensor gives a sample of its rows. That
//! tells apart fine-tunes, quantisations and a shard file from another revision. A small model is hashed whole.

use std::ops::Range;
use std::panic::resume_unwind;

use jumar_devices::{Graph, Result, Tensor, WeightSource};
use ring::digest::{Context, Digest, SHA256};

use super::handshake::digest;
use crate::{TokenId, Tokenizer};

/// About how many numbers are read, unless one row of each tensor makes more.
const SAMPLED_NUMBERS: usize = 16 << 20;
/// A tensor's sample comes in up to this many runs of rows, evenly spread.
const RUNS: usize = 4;
/// The reads are small and scattered, so several wait for the disk at once. It must be the same on every host.
const READERS: usize = 16;

/// The same text for tokenizers whose tokens mean the same, however their files were saved.
pub(crate) fn of_tokenizer(tokenizer: &Tokenizer, end_tokens: &[TokenId]) -> String {
    let tokens = (0..tokenizer.size() as TokenId).map(|token| (tokenizer.bytes(token), tokenizer.is_special(token)));
    digest(&format!("{:?} {end_tokens:?}", Vec::from_iter(tokens)))
}

/// The same text for the same weights, however they are divided among files.
pub(in crate::runtime) fn of_weights(graph: &Graph, source: &dyn WeightSource) -> Result<String> {
    let tensors: Vec<&Tensor> = graph.weights.iter().flat_map(|weight| &weight.parts).collect();
    let numbers_each = SAMPLED_NUMBERS / tensors.len();
    let digests = std::thread::scope(|scope| {
        let shares = tensors.chunks(tensors.len().div_ceil(READERS));
        let readers: Vec<_> = shares.map(|share| scope.spawn(move || hash(share, numbers_each, source))).collect();
        let digests = readers.into_iter().map(|reader| reader.join().unwrap_or_else(|panic| resume_unwind(panic)));
        digests.collect::<Result<Vec<_>>>()
    })?;
    Ok(digest(&format!("{digests:?}")))
}

fn hash(tensors: &[&Tensor], numbers_each: usize, source: &dyn WeightSource) -> Result<Digest> {
    let mut hasher = Context::new(&SHA256);
    for tensor in tensors {
        for rows in sample(tensor.rows.len(), numbers_each / tensor.columns.len()) {
            let slab = tensor.read(source, rows)?;
            hasher.update(format!("{:?}", slab.encoding).as_bytes());
            hasher.update(&slab.data);
            hasher.update(&Vec::from_iter(slab.scales.iter().chain(&slab.offsets).flat_map(|it| it.to_le_bytes())));
            hasher.update(&Vec::from_iter(slab.zero_points.iter().map(|zero| zero.cast_unsigned())));
        }
    }
    Ok(hasher.finish())
}

/// Runs that hold about `wanted` of a tensor's `rows`, and at least one.
fn sample(rows: usize, wanted: usize) -> impl Iterator<Item = Range<usize>> {
    let wanted = wanted.clamp(1, rows);
    let runs = if wanted == rows { 1 } else { wanted.min(RUNS) };
    (0..runs).map(move |run| run * rows / runs).map(move |first| first..first + wanted / runs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_is_spread_over_the_tensor_and_stays_within_it() {
        let bounds = |rows, wanted| Vec::from_iter(sample(rows, wanted).map(|run| (run.start, run.end)));
        assert_eq!(bounds(100, 8), [(0, 2), (25, 27), (50, 52), (75, 77)]);
        assert_eq!(bounds(100, 0), [(0, 1)]);
        assert_eq!(bounds(7, 1000), [(0, 7)]);
        assert_eq!(bounds(9, 8), [(0, 2), (2, 4), (4, 6), (6, 8)]);
    }
}
