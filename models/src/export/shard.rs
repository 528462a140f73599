//! Writes a safetensors file. Every tensor's place is known from the start, so all cores fill it, a slab at a time.

use std::cmp::Reverse;
use std::fs::File;
use std::iter::zip;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde_json::{Value, json};

use super::layout::Item;
use super::unwritable;
use crate::progress::Progress;
use crate::{Result, workers};

/// Numbers that a worker quantises at once.
const SLAB_NUMBERS: usize = 1 << 20;

/// Consecutive items of up to `max_bytes`, or one that is larger.
pub(super) fn split<'a>(items: &'a [Item<'a>], max_bytes: u64) -> Vec<&'a [Item<'a>]> {
    let mut bytes = items.first().map_or(0, Item::bytes);
    let still_fits = |_: &Item, next: &Item| {
        let fits = bytes + next.bytes() <= max_bytes;
        bytes = next.bytes() + if fits { bytes } else { 0 };
        fits
    };
    items.chunk_by(still_fits).collect()
}

pub(super) fn write(path: &Path, items: &[Item], progress: &Progress) -> Result<()> {
    let (header, starts) = header(items);
    let file = File::create_new(path).map_err(|error| unwritable(path, error))?;
    let put = |bytes: &[u8], position| file.write_all_at(bytes, position).map_err(|error| unwritable(path, error));
    put(&header, 0)?;

    let slabs = zip(items, &starts).flat_map(|(item, starts)| {
        let ([rows, _], height) = (item.tensor.shape, SLAB_NUMBERS.div_ceil(item.tensor.shape[1]));
        (0..rows).step_by(height).map(move |first| (item, starts, first..rows.min(first + height)))
    });
    workers::share(std::thread::available_parallelism().map_or(1, usize::from), slabs, |(item, starts, rows)| {
        let slab = item.tensor.read(item.source, rows.clone())?;
        zip(&item.outputs, starts).try_for_each(|(output, start)| {
            let (offset, bytes) = output.encode(item.tensor, rows.start, &slab);
            progress.advance(bytes.len() as u64);
            put(&bytes, header.len() as u64 + start + offset)
        })
    })?;
    file.sync_all().map_err(|error| unwritable(path, error))
}

/// The file's header, and where after it each output of each item starts.
fn header(items: &[Item]) -> (Vec<u8>, Vec<Vec<u64>>) {
    let mut starts: Vec<_> = items.iter().map(|item| vec![0; item.outputs.len()]).collect();
    let mut outputs: Vec<_> = zip(items, &mut starts).flat_map(|(item, starts)| zip(&item.outputs, starts)).collect();
    // The widest types first, so that every tensor is aligned.
    outputs.sort_by_key(|(output, _)| Reverse(output.dtype.bitsize()));

    let mut entries = json!({"__metadata__": {"format": "pt"}});
    let mut end = 0;
    for (output, start) in outputs {
        (*start, end) = (end, end + output.bytes());
        entries[&output.name] = json!({"dtype": output.dtype, "shape": output.shape, "data_offsets": [*start, end]});
    }
    let mut text = Value::to_string(&entries).into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    ([&(text.len() as u64).to_le_bytes(), text.as_slice()].concat(), starts)
}
