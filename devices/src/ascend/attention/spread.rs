//! Attention over a rank's own positions of each sequence, where the stores are [spread](Spread) over several ranks.
//!
//! The fused operator lets each row of a sequence see one key more than the row before it. Here that holds for every
//! `ranks`-th row. So the rows of a span are dealt to several *strands*, which the operator takes for sequences of
//! their own, and the results are put back in order.

use super::fused::{Call, Fused, Update};
use super::{Attend, Attention, Site, UNSEEN, own_slots};
use crate::ascend::batch::Batch;
use crate::ascend::blocks::Cut;
use crate::ascend::cann::{ALIGNMENT, DataType, GUARD_BYTES, Pinned, Stream, Tensor};
use crate::ascend::family::Family;
use crate::ascend::inputs::Inputs;
use crate::ascend::math::Math;
use crate::ascend::model::Model;
use crate::ascend::weights::{Constant, Uploader};
use crate::{BlockId, Error, Result, Shape, Spread, Step, StoreId};

/// What each step uploads, with four bytes for each row. The strands' block tables follow.
#[derive(Clone, Copy)]
enum List {
    /// Each row's slot in the cache. The rows of other ranks go where padding does.
    Slots,
    /// The rows, strand after strand.
    Order,
    /// Each row's place in that order.
    Places,
    /// What is added to its log-sum-exp: [`UNSEEN`] or zero.
    Biases,
}

const LISTS: usize = List::Biases as usize + 1;

/// The fused attention, and the current step as it sees it.
pub struct Stranded {
    fused: Fused,
    family: &'static Family,
    spread: Spread,
    cut: Cut,
    /// The first block of padding.
    padding: usize,
    lists: Constant,
    /// The numbers from one list to the next.
    stride: usize,
    table_width: usize,
    strands: usize,
}

/// Rows that each see one of the rank's keys more than the one before.
struct Strand<'a> {
    rows: Vec<usize>,
    /// How many keys the last of them sees.
    keys: usize,
    /// None for padding.
    table: Option<&'a [BlockId]>,
}

impl Stranded {
    /// Makes room for the lists of the largest step.
    pub fn new(fused: Fused, model: &Model, inputs: &Inputs, uploader: &Uploader) -> Result<Self> {
        let program = &model.program;
        let spread = program.spread;
        let rows = program.max_extent.rows;
        // A span has a strand for each rank, and one for each row that sees nothing. Padding may have one for each row.
        let strands = rows.min((2 * spread.ranks * program.max_spans).max(program.max_extent.outputs));
        if strands >= model.family.max_sequences {
            return Err(Error::Unsupported(format!(
                "with the KV cache spread over {} ranks, attention on the Ascend {} needs --max-num-seqs below {}, or \
                 --max-num-batched-tokens below {}",
                spread.ranks,
                model.family.name,
                model.family.max_sequences / (2 * spread.ranks),
                model.family.max_sequences
            )));
        }
        let stride = (4 * rows + GUARD_BYTES).next_multiple_of(ALIGNMENT) / 4;
        let table_width =
            inputs.max_length.max(rows * spread.ranks).div_ceil(model.cut.block_size).next_multiple_of(16);
        Ok(Self {
            fused,
            family: model.family,
            spread,
            cut: model.cut,
            padding: inputs.blocks,
            lists: uploader.zeros(DataType::I32, &[LISTS * stride + strands * table_width], "the block tables")?,
            stride,
            table_width,
            strands: 0,
        })
    }

    fn list(&self, list: List, rows: usize) -> Tensor {
        let dtype = if matches!(list, List::Biases) { DataType::F32 } else { DataType::I32 };
        Tensor::new(self.lists.tensor.address + 4 * list as usize * self.stride, dtype, &[rows])
    }

    fn strands<'a>(&self, step: &'a Step, shape: Shape) -> Vec<Strand<'a>> {
        let Spread { ranks, place } = self.spread;
        let mut strands = Vec::new();
        for span in &step.spans {
            let table = Some(step.table(span));
            let seeing = span.rows.end.min(span.rows.start + place.saturating_sub(span.position));
            // The operator wants a key, and is given whatever the sequence's own block holds.
            strands.extend((span.rows.start..seeing).map(|row| Strand { rows: vec![row], keys: 1, table }));
            for first in seeing..span.rows.end.min(seeing + ranks) {
                let rows: Vec<usize> = (first..span.rows.end).step_by(ranks).collect();
                let last = span.position + rows[rows.len() - 1] - span.rows.start;
                strands.push(Strand { rows, keys: self.spread.held(last + 1), table });
            }
        }
        // As in a batch, a decode step has a sequence for each row of padding.
        let padding: Vec<usize> = (step.tokens.len()..shape.rows).collect();
        let runs = padding.chunks(if shape.decode { 1 } else { shape.rows.max(1) });
        strands.extend(runs.map(|rows| Strand { rows: rows.to_vec(), keys: rows.len(), table: None }));
        strands
    }

    /// The lists and the tables, end to end.
    fn numbers(&self, step: &Step, strands: &[Strand]) -> Vec<u32> {
        let mut numbers = vec![0; LISTS * self.stride + strands.len() * self.table_width];
        let (lists, tables) = numbers.split_at_mut(LISTS * self.stride);
        let mut put = |list: List, index: usize, number: u32| lists[list as usize * self.stride + index] = number;

        let slots = own_slots(step, self.spread, self.cut, self.padding);
        for ((place, &row), slot) in strands.iter().flat_map(|strand| &strand.rows).enumerate().zip(slots) {
            put(List::Order, place, row as u32);
            put(List::Places, row, place as u32);
            put(List::Slots, place, slot);
        }
        for (row, _) in step.positions().enumerate().filter(|&(_, position)| position < self.spread.place) {
            put(List::Biases, row, UNSEEN.to_bits());
        }
        for (strand, table) in strands.iter().zip(tables.chunks_mut(self.table_width)) {
            for (index, block) in table.iter_mut().enumerate().take(strand.keys.div_ceil(self.cut.own_size)) {
                *block = strand.table.map_or(self.padding + index, |table| table[index].index()) as u32;
            }
        }
        numbers
    }
}

impl Attention for Stranded {
    unsafe fn begin(&mut self, step: &Step, batch: &Batch, staging: &mut Pinned, stream: &Stream) -> Result<()> {
        let strands = self.strands(step, batch.shape);
        let numbers = self.numbers(step, &strands);
        if numbers.len() > self.lists.tensor.elements() {
            return Err(Error::Fault(format!("a step has {} strands, more than were planned", strands.len())));
        }
        self.strands = strands.len();
        let lengths = |length: fn(&Strand) -> usize| strands.iter().map(|strand| length(strand) as i32).collect();
        let own = Batch { queries: lengths(|it| it.rows.len()), contexts: lengths(|it| it.keys), ..batch.clone() };
        // SAFETY: the caller's promise.
        unsafe {
            self.fused.begin(step, &own, staging, stream)?;
            super::upload(&numbers, staging, stream, self.lists.tensor)
        }
    }

    fn write(&mut self, site: Site, k: Tensor, v: Tensor, store: StoreId) -> Result<()> {
        Fused::scatter(site.queue, site.cache.store(store), [k, v], self.list(List::Slots, k.size(0)))
    }

    fn attend(&mut self, site: Site, Attend { q, out, store }: Attend) -> Result<()> {
        let [rows, heads, width] = [q.size(0), q.size(1), q.size(2)];
        // In a decode step every row is a strand, and so in its place already.
        let is_dealt = !site.batch.shape.decode;
        let strands = if is_dealt { self.strands } else { rows };
        let tables = self.lists.tensor.address + 4 * LISTS * self.stride;
        let tables = Tensor::new(tables, DataType::I32, &[strands, self.table_width]);

        let mut math = Math::new(site.queue, self.family);
        let q = if is_dealt { math.select(q, self.list(List::Order, rows))? } else { q };
        let mut mixed = math.queue.temporary(q.dtype, &[rows, heads, width])?;
        let mut totals = math.queue.temporary(DataType::F32, &[rows, heads, 1])?;
        let call = Call { q, cache: site.cache.store(store), tables, out: mixed, totals: Some(totals) };
        self.fused.launch(math.queue, call, site.batch, site.captured)?;
        if is_dealt {
            mixed = math.select(mixed, self.list(List::Places, rows))?;
            totals = math.select(totals, self.list(List::Places, rows))?;
        }
        let totals = math.add(totals, self.list(List::Biases, rows).reshaped(&[rows, 1, 1]))?;
        math.store(mixed, out.narrowed(2, 0..width))?;
        math.store(totals, out.narrowed(2, width..width + 1))
    }

    unsafe fn update(&self, updates: &[Update], stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.fused.update(updates, stream) }
    }
}
