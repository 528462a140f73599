//! Attention over a rank's own positions on the 310P, where the stores are [spread](Spread) over several ranks.
//!
//! ATB gives no log-sum-exp, by which the ranks merge their results. So ATB only stores, and attention is composed: the
//! blocks are gathered, and two matmuls and a softmax follow. Their shapes change with the lengths, so no step is
//! recorded.

use std::ops::Range;

use super::operations::Operations;
use super::{Attend, Attention, Site, UNSEEN, own_slots};
use crate::ascend::atb::Shim;
use crate::ascend::batch::Batch;
use crate::ascend::blocks::Cut;
use crate::ascend::cann::{DataType, Pinned, Stream, Tensor};
use crate::ascend::family::Family;
use crate::ascend::footprint::FLOAT_BYTES;
use crate::ascend::inputs::Inputs;
use crate::ascend::math::Math;
use crate::ascend::model::Model;
use crate::ascend::weights::{Constant, Uploader, narrow};
use crate::{Error, Heads, Program, Result, Spread, Step, StoreId};

/// The most keys that are gathered at once, unless one sequence has more.
const MOST_KEYS: usize = 32 << 10;
/// The most scores that are held at once, unless one row of each sequence has more.
const MOST_SCORES: usize = 2 << 20;
/// A score is held twice in 16 bits and four times in 32, beside its flag.
const SCORE_BYTES: usize = 2 * FLOAT_BYTES + 4 * size_of::<f32>() + 1;

/// The constants, and the current step's gatherings.
pub struct Composed {
    operations: Operations,
    family: &'static Family,
    spread: Spread,
    cut: Cut,
    /// The first block of padding.
    padding: usize,
    /// Room for each row's slot, then for how many keys each row sees, and then for the block tables.
    lists: Constant,
    /// The numbers from one list to the next.
    stride: usize,
    /// The number of each key, in f32.
    columns: Constant,
    unseen: Constant,
    /// `width^-½` for each width of a head.
    scales: Vec<(usize, Constant)>,
    gatherings: Vec<Gathering>,
}

/// One sequence, or consecutive ones with a row each, whose keys are gathered together.
struct Gathering {
    sequences: Range<usize>,
    rows: Range<usize>,
    /// As many as the longest of them has.
    blocks: usize,
}

impl Gathering {
    fn all_blocks(&self) -> usize {
        self.sequences.len() * self.blocks
    }
}

impl Composed {
    /// Makes room for the lists of the largest step.
    pub fn new(shim: &'static Shim, model: &Model, inputs: &Inputs, uploader: &mut Uploader) -> Result<Self> {
        let program = &model.program;
        let stride = program.max_extent.rows.next_multiple_of(16);
        let most_blocks = inputs.max_length.div_ceil(model.cut.block_size);
        let sequences = program.max_extent.rows.min(model.family.max_sequences);
        let columns = Vec::from_iter((0..most_blocks * model.cut.own_size).map(|column| column as f32));
        let mut scales = Vec::new();
        for Heads { width, .. } in Heads::distinct(&program.stores) {
            let scale = narrow(&[(width as f32).sqrt().recip()], model.dtype);
            scales.push((width, uploader.constant(model.float(), &[1], &scale, "a constant")?));
        }
        Ok(Self {
            operations: Operations::new(shim, program, &uploader.context())?,
            family: model.family,
            spread: program.spread,
            cut: model.cut,
            padding: inputs.blocks,
            lists: uploader.zeros(DataType::I32, &[2 * stride + sequences * most_blocks], "the block tables")?,
            stride,
            columns: uploader.floats(&[columns.len()], &columns, "a constant")?,
            unseen: uploader.floats(&[1], &[UNSEEN], "a constant")?,
            scales,
            gatherings: Vec::new(),
        })
    }

    /// A bound on its temporaries, if the rank holds at most so many `keys` of a sequence.
    pub fn scratch_for(program: &Program, keys: usize) -> usize {
        let keys = keys.max(MOST_KEYS);
        let bytes = |heads: Heads| {
            let gathered = 4 * keys * heads.kv * heads.width;
            let rows = 2 * program.max_extent.rows * heads.query * heads.width;
            (gathered + rows) * FLOAT_BYTES + MOST_SCORES.max(heads.query * keys) * SCORE_BYTES
        };
        Heads::distinct(&program.stores).into_iter().map(bytes).max().unwrap_or(0)
    }

    /// The blocks in which the rank holds something of each sequence. One that has none there is given one anyway.
    fn tables(&self, step: &Step, batch: &Batch) -> Vec<Vec<usize>> {
        let own = step.spans.iter().map(|span| {
            let blocks = self.spread.held(span.end()).div_ceil(self.cut.own_size).max(1);
            step.table(span)[..blocks].iter().map(|block| block.index()).collect()
        });
        own.chain(std::iter::repeat(vec![self.padding])).take(batch.sequences()).collect()
    }

    /// The lists, end to end.
    fn numbers(&self, step: &Step, rows: usize, tables: &[Vec<usize>]) -> Vec<u32> {
        let mut numbers = Vec::from_iter(own_slots(step, self.spread, self.cut, self.padding).take(rows));
        numbers.resize(2 * self.stride, 0);
        for (seen, position) in numbers[self.stride..].iter_mut().zip(step.positions()) {
            *seen = (self.spread.held(position + 1) as f32).to_bits();
        }
        for gathering in &self.gatherings {
            for table in &tables[gathering.sequences.clone()] {
                // A short table repeats its own blocks, since another sequence's could hold a NaN.
                numbers.extend(table.iter().cycle().take(gathering.blocks).map(|&block| block as u32));
            }
        }
        numbers
    }

    /// Attends for the rows of one gathering. `q` and `out` hold the heads that share these `keys` and `values`.
    fn attend_gathered(
        &self,
        math: &mut Math,
        [q, keys, values]: [Tensor; 3],
        seen: Tensor,
        out: Tensor,
    ) -> Result<()> {
        let [sequences, length, width] = [keys.size(0), keys.size(1), keys.size(2)];
        let heads = q.size(1);
        let (_, scale) = self.scales.iter().find(|(own, _)| *own == width).expect("every width has a scale");
        let columns = self.columns.tensor.narrowed(0, 0..length);
        let at_once = if sequences > 1 { sequences } else { (MOST_SCORES / (heads * length)).max(1) };
        for first in (0..q.size(0)).step_by(at_once) {
            let rows = first..q.size(0).min(first + at_once);
            let [q, seen, out] = [q, seen, out].map(|x| x.narrowed(0, rows.clone()));
            let by_sequence = |x: Tensor| x.reshaped(&[sequences, rows.len() / sequences * heads, x.size(2)]);
            let by_row = |x: Tensor| x.reshaped(&[rows.len(), heads, x.size(2)]);
            math.briefly(|math| {
                // Scaling comes first, so that the products stay within float16.
                let q = math.mul(q, scale.tensor)?;
                let scores = math.matmuls(by_sequence(q), keys.swapped(1, 2))?;
                let scores = math.cast(by_row(scores), DataType::F32)?;
                let is_seen = math.greater(seen, columns)?;
                let scores = math.choose(is_seen, scores, self.unseen.tensor)?;

                let shares = math.softmax(scores)?;
                let shares = math.cast(shares, values.dtype)?;
                let mixed = math.matmuls(by_sequence(shares), values)?;
                math.store(by_row(mixed), out.narrowed(2, 0..width))?;
                let totals = math.log_sum_exp(scores)?;
                math.store(totals, out.narrowed(2, width..width + 1))
            })?;
        }
        Ok(())
    }
}

/// Groups the sequences, which have so many `rows` and such `tables`.
fn gatherings(rows: &[i32], tables: &[Vec<usize>], most_blocks: usize) -> Vec<Gathering> {
    let mut all: Vec<Gathering> = Vec::new();
    for (sequence, (&rows, table)) in rows.iter().zip(tables).enumerate() {
        let start = all.last().map_or(0, |last| last.rows.end);
        let has_room = |last: &&mut Gathering| {
            let are_decodes = rows == 1 && last.rows.len() == last.sequences.len();
            are_decodes && (last.sequences.len() + 1) * last.blocks.max(table.len()) <= most_blocks
        };
        if let Some(last) = all.last_mut().filter(has_room) {
            last.sequences.end += 1;
            last.rows.end += 1;
            last.blocks = last.blocks.max(table.len());
        } else {
            let rows = start..start + rows as usize;
            all.push(Gathering { sequences: sequence..sequence + 1, rows, blocks: table.len() });
        }
    }
    all
}

/// One head of some NZ `blocks`, which are `[blocks, heads * width / 16, block size, 16]`, as
/// `[sequences, keys, width]`.
fn untile(math: &mut Math, blocks: Tensor, head: usize, width: usize, sequences: usize) -> Result<Tensor> {
    let strips = width / blocks.dtype.tile_columns();
    let own = blocks.narrowed(1, head * strips..(head + 1) * strips).swapped(1, 2);
    let rows = math.queue.temporary(own.dtype, &own.shape())?;
    math.store(own, rows)?;
    Ok(rows.reshaped(&[sequences, rows.elements() / (sequences * width), width]))
}

impl Attention for Composed {
    unsafe fn begin(&mut self, step: &Step, batch: &Batch, staging: &mut Pinned, stream: &Stream) -> Result<()> {
        let tables = self.tables(step, batch);
        self.gatherings = gatherings(&batch.queries, &tables, MOST_KEYS / self.cut.own_size);
        let numbers = self.numbers(step, batch.shape.rows, &tables);
        if numbers.len() > self.lists.tensor.elements() {
            return Err(Error::Fault(format!("a step has {} sequences, more than were planned", tables.len())));
        }
        // SAFETY: the caller's promise.
        unsafe { super::upload(&numbers, staging, stream, self.lists.tensor) }
    }

    fn scratch_bytes(&self, program: &Program) -> usize {
        Self::scratch_for(program, self.columns.tensor.elements())
    }

    fn write(&mut self, site: Site, k: Tensor, v: Tensor, store: StoreId) -> Result<()> {
        self.operations.write(site, [k, v], self.lists.tensor.narrowed(0, 0..k.size(0)), store)
    }

    fn attend(&mut self, site: Site, Attend { q, out, store }: Attend) -> Result<()> {
        let Heads { kv, width, .. } = self.operations.heads(store);
        let group = q.size(1) / kv;
        let seen = self.lists.tensor.narrowed(0, self.stride..2 * self.stride);
        let seen = Tensor::new(seen.address, DataType::F32, &[q.size(0), 1, 1]);
        let tile = q.dtype.tile_columns();
        let tiled = |half: Tensor| half.reshaped(&[half.size(0), kv * width / tile, self.cut.own_size, tile]);
        let [all_keys, all_values] = site.cache.store(store).map(tiled);

        let mut math = Math::new(site.queue, self.family);
        let mut table_start = 2 * self.stride;
        for gathering in &self.gatherings {
            let table = self.lists.tensor.narrowed(0, table_start..table_start + gathering.all_blocks());
            table_start += gathering.all_blocks();
            let [q, seen, out] = [q, seen, out].map(|x| x.narrowed(0, gathering.rows.clone()));
            math.briefly(|math| {
                let [keys, values] = [math.select(all_keys, table)?, math.select(all_values, table)?];
                for head in 0..kv {
                    let [q, out] = [q, out].map(|x| x.narrowed(1, head * group..(head + 1) * group));
                    let keys = untile(math, keys, head, width, gathering.sequences.len())?;
                    let values = untile(math, values, head, width, gathering.sequences.len())?;
                    self.attend_gathered(math, [q, keys, values], seen, out)?;
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decodes_share_a_gathering_as_far_as_there_is_room() {
        let rows = [1, 1, 1, 5, 1, 1, 1];
        let tables = [2, 3, 1, 2, 9, 1, 4].map(|blocks| vec![0; blocks]);
        let found = gatherings(&rows, &tables, 8).into_iter().map(|one| (one.sequences, one.rows, one.blocks));
        let wanted = [(0..2, 0..2, 3), (2..3, 2..3, 1), (3..4, 3..8, 2), (4..5, 8..9, 9), (5..7, 9..11, 4)];
        assert_eq!(Vec::from_iter(found), wanted);
    }
}
