//! Sampling as the device computes it: a few stages over a slice of a step's rows.
//!
//! All that differs from step to step is read from [`Controls`], so each stage is captured once for each size. No
//! number of one row enters another's result.

use super::layout::{Controls, Edits, Results};
use crate::Result;
use crate::ascend::cann::operators::{Cast, IndexSelect, InplaceIndexCopy, SWhere};
use crate::ascend::cann::{Address, Buffer, DataType, Tensor};
use crate::ascend::math::Math;
use crate::ascend::model::Model;
use crate::ascend::weights::{Constant, Uploader};

/// How much of a row is put in order before the draw.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ranking {
    /// Its [`CANDIDATES`] largest logits.
    Top,
    /// All of it, which takes far longer.
    Whole,
}

pub const CANDIDATES: usize = 128;
/// The likeliest tokens whose log-probabilities come back.
pub const LISTED: usize = 48;
/// The sizes in which a list of edits is applied.
pub const EDIT_LENGTHS: [usize; 7] = [256, 1024, 4096, 16_384, 32_768, 49_152, 65_536];
const LONGEST_EDITS: usize = EDIT_LENGTHS[EDIT_LENGTHS.len() - 1];
/// The scratch that sorting a whole row and drawing from it takes, for each token. It is the most of any stage.
const SCRATCH_BYTES: usize = 64;

impl Ranking {
    /// The most rows in a slice. They bound the memory that sampling needs.
    const fn most_rows(self) -> usize {
        match self {
            Self::Top => 64,
            Self::Whole => 16,
        }
    }
}

/// A piece of work on a slice of `rows`, which is a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stage {
    /// Takes the slice's rows out of a step's logits.
    Load { logits: Address, rows: usize },
    /// Takes out the tokens that are not allowed.
    Mask { rows: usize },
    /// Applies biases and penalties.
    Edit { length: usize },
    /// Draws the tokens.
    Draw { rows: usize, ranking: Ranking },
    /// Finds their log-probabilities.
    Score { rows: usize },
}

/// The device memory that the stages work in.
pub struct Stages {
    pub vocabulary: usize,
    pub places: usize,
    /// The most rows that a step has.
    outputs: usize,
    controls: Buffer,
    edits: Buffer,
    results: Buffer,
    /// A bit for each logit of `work`.
    allowed: Constant,
    /// The slice's rows as the model gave them.
    raw: Constant,
    /// The same in f32, as they are changed. The numbers after them take the edits that only fill up a list.
    work: Constant,
    /// The sampled tokens, if the device keeps them.
    latest: Option<Tensor>,
    zero: Constant,
    minus_infinity: Constant,
    /// 1, 2, 4 and so on.
    bits: Constant,
}

impl Stages {
    /// About how much device memory they take, with their scratch.
    pub fn bytes(vocabulary: usize, outputs: usize) -> usize {
        let rows = |ranking: Ranking| ranking.most_rows().min(outputs.next_power_of_two());
        vocabulary * (rows(Ranking::Top) * (2 + size_of::<f32>()) + rows(Ranking::Whole) * SCRATCH_BYTES)
    }

    /// How many sampled tokens the device may keep: each sampler's latest, and for a drafter that of each output row.
    pub fn places(model: &Model) -> usize {
        let program = &model.program;
        program.max_spans + if program.drafter.is_some() { program.max_extent.outputs } else { 0 }
    }

    /// Allocates for `logits`, of which the first `vocabulary` columns count.
    pub fn new(
        model: &Model,
        logits: Tensor,
        vocabulary: usize,
        latest: Option<Tensor>,
        uploader: &mut Uploader,
    ) -> Result<Self> {
        const WHAT: &str = "sampling";
        let context = &uploader.context();
        let outputs = logits.size(0);
        let rows = Ranking::Top.most_rows().min(outputs.next_power_of_two());
        let stride = vocabulary.next_multiple_of(32);
        let places = Self::places(model);
        let nowhere = Address::default();
        Ok(Self {
            vocabulary,
            places,
            outputs,
            controls: Buffer::new(context, Controls::new(nowhere, rows, places).bytes, WHAT)?,
            edits: Buffer::new(context, Edits::new(nowhere, LONGEST_EDITS).bytes, WHAT)?,
            results: Buffer::new(context, Results::new(nowhere, rows, LISTED).bytes, WHAT)?,
            allowed: Constant::new(context, DataType::I8, &[rows, stride / 8, 1], WHAT)?,
            raw: Constant::new(context, logits.dtype, &[rows, logits.size(1)], WHAT)?,
            work: uploader.zeros(DataType::F32, &[rows * stride + LONGEST_EDITS], WHAT)?,
            latest,
            zero: uploader.zeros(DataType::F32, &[1], WHAT)?,
            minus_infinity: uploader.constant(DataType::F32, &[1], &f32::NEG_INFINITY.to_le_bytes(), WHAT)?,
            bits: uploader.constant(DataType::I8, &[8], &[1, 2, 4, 8, 16, 32, 64, 128], WHAT)?,
        })
    }

    /// The scratch that the largest stage is expected to need.
    pub fn scratch_bytes(&self) -> usize {
        self.vocabulary * self.most_rows(Ranking::Whole) * SCRATCH_BYTES
    }

    pub fn most_rows(&self, ranking: Ranking) -> usize {
        ranking.most_rows().min(self.outputs.next_power_of_two())
    }

    /// How many logits of a row are put in order.
    pub fn ranked(&self, ranking: Ranking) -> usize {
        match ranking {
            Ranking::Top => CANDIDATES.min(self.vocabulary),
            Ranking::Whole => self.vocabulary,
        }
    }

    /// The distance between rows, for edits and for masks.
    pub fn stride(&self) -> usize {
        self.vocabulary.next_multiple_of(32)
    }

    /// The first of the places at which an edit changes nothing.
    pub fn spare_place(&self) -> usize {
        self.work.tensor.elements() - LONGEST_EDITS
    }

    pub fn controls(&self, rows: usize) -> Controls {
        Controls::new(self.controls.address(), rows, self.places)
    }

    pub fn edits(&self, length: usize) -> Edits {
        Edits::new(self.edits.address(), length)
    }

    pub fn results(&self, rows: usize) -> Results {
        Results::new(self.results.address(), rows, LISTED.min(self.vocabulary))
    }

    pub fn allowed(&self, rows: usize) -> Tensor {
        self.allowed.tensor.narrowed(0, 0..rows)
    }

    /// Every stage that a step with these logits can ask for, the largest first.
    pub fn all(&self, logits: Address, edits: bool) -> Vec<Stage> {
        let sizes = |ranking| (0..=self.most_rows(ranking).ilog2()).rev().map(|power| 1 << power);
        let mut stages = Vec::new();
        for ranking in [Ranking::Whole, Ranking::Top] {
            stages.extend(sizes(ranking).map(|rows| Stage::Draw { rows, ranking }));
        }
        for rows in sizes(Ranking::Top) {
            stages.extend([Stage::Score { rows }, Stage::Mask { rows }, Stage::Load { logits, rows }]);
        }
        if edits {
            stages.extend(EDIT_LENGTHS.map(|length| Stage::Edit { length }));
        }
        stages
    }

    /// Queues a stage's operators.
    pub fn launch(&self, stage: Stage, math: &mut Math) -> Result<()> {
        math.queue.recycle();
        match stage {
            Stage::Load { logits, rows } => self.load(logits, rows, math),
            Stage::Mask { rows } => self.mask(rows, math),
            Stage::Edit { length } => self.edit(length, math),
            Stage::Draw { rows, ranking } => self.draw(rows, ranking, math),
            Stage::Score { rows } => self.score(rows, math),
        }
    }

    fn raw(&self, rows: usize) -> Tensor {
        self.raw.tensor.narrowed(0, 0..rows).narrowed(1, 0..self.vocabulary)
    }

    fn work(&self, rows: usize) -> Tensor {
        Tensor::new(self.work.tensor.address, DataType::F32, &[rows, self.stride()]).narrowed(1, 0..self.vocabulary)
    }

    fn load(&self, logits: Address, rows: usize, math: &mut Math) -> Result<()> {
        let out = self.raw.tensor.narrowed(0, 0..rows);
        let this = Tensor::new(logits, out.dtype, &[self.outputs, out.size(1)]);
        math.queue.launch(IndexSelect { this, dim: 0, index: self.controls(rows).sources.tensor.flat(), out })?;
        math.queue.launch(Cast { this: self.raw(rows), dtype: DataType::F32, out: self.work(rows) })?;
        let checksum = math.sum(self.work(rows), DataType::F32)?;
        math.store(checksum, self.results(rows).checksum.tensor)
    }

    fn mask(&self, rows: usize, math: &mut Math) -> Result<()> {
        let bits = math.and(self.allowed(rows), self.bits.tensor)?;
        let condition = math.cast(bits, DataType::Bool)?;
        let logits = Tensor::new(self.work.tensor.address, DataType::F32, &condition.shape());
        math.queue.launch(SWhere { condition, this: logits, other: self.minus_infinity.tensor, out: logits })
    }

    fn edit(&self, length: usize, math: &mut Math) -> Result<()> {
        let Edits { places, bias, repetition, offset, .. } = self.edits(length);
        let logits = math.select(self.work.tensor, places.tensor)?;
        let biased = math.add(logits, bias.tensor)?;
        let is_positive = math.greater(biased, self.zero.tensor)?;
        let divided = math.div(biased, repetition.tensor)?;
        let multiplied = math.mul(biased, repetition.tensor)?;
        let scaled = math.choose(is_positive, divided, multiplied)?;
        let source = math.add(scaled, offset.tensor)?;
        math.queue.launch(InplaceIndexCopy { self_ref: self.work.tensor, dim: 0, index: places.tensor, source })
    }

    fn draw(&self, rows: usize, ranking: Ranking, math: &mut Math) -> Result<()> {
        let controls = self.controls(rows);
        let results = self.results(rows);
        let starts = controls.ranked_starts.tensor;
        let [logits, tokens] = match ranking {
            Ranking::Top => candidates(self.work(rows), self.ranked(ranking), starts, math)?,
            Ranking::Whole => math.sort(self.work(rows), true)?,
        };
        let weights = self.weigh(logits, &controls, math)?;
        let rank = self.pick(weights, &controls, math)?;
        let token = gather(tokens, rank, starts, math)?;

        math.store(token, results.token.tensor)?;
        math.store(column(logits, 0), results.peak.tensor)?;
        math.store(column(weights, weights.size(1) - 1), results.last_weight.tensor)?;
        let Some(latest) = self.latest else { return Ok(()) };
        let drawn = math.select(results.token.tensor.flat(), controls.drawn_in.tensor)?;
        math.queue.launch(SWhere { condition: controls.draws.tensor, this: drawn, other: latest, out: latest })
    }

    /// The weights of ranked logits after the temperature, top-k and min-p.
    fn weigh(&self, logits: Tensor, controls: &Controls, math: &mut Math) -> Result<Tensor> {
        let floor = math.select(logits.flat(), controls.last_kept.tensor)?.reshaped(&[logits.size(0), 1]);
        let is_kept = math.at_least(logits, floor)?;
        let scaled = math.mul(logits, controls.scale.tensor)?;
        let kept = math.choose(is_kept, scaled, self.minus_infinity.tensor)?;
        let weights = math.softmax(kept)?;

        let least = math.mul(column(weights, 0), controls.min_p.tensor)?;
        let is_kept = math.at_least(weights, least)?;
        math.choose(is_kept, weights, self.zero.tensor)
    }

    /// Draws a rank for each row, from those that top-p keeps.
    ///
    /// The weights are summed from the least likely upwards. The other way, rounding would swallow the many small ones,
    /// and their tokens would never be drawn. A weight of zero has a tail of exactly zero, and so it is never drawn.
    fn pick(&self, weights: Tensor, controls: &Controls, math: &mut Math) -> Result<Tensor> {
        let tails = math.tail_sums(weights)?;
        let total = column(tails, 0);
        let edge = math.mul(total, controls.beyond_top_p.tensor)?;
        let is_in_nucleus = math.greater(tails, edge)?;
        let tails_outside = math.choose(is_in_nucleus, self.zero.tensor, tails)?;
        let outside = math.max(tails_outside)?;

        let from_outside = math.mul(outside, controls.chance.tensor)?;
        let from_total = math.mul(total, controls.counter_chance.tensor)?;
        let between = math.add(from_outside, from_total)?;
        let target = math.maximum(between, outside)?;
        let is_reached = math.greater(tails.narrowed(1, 1..tails.size(1)), target)?;
        math.sum(is_reached, DataType::I32)
    }

    fn score(&self, rows: usize, math: &mut Math) -> Result<()> {
        let results = self.results(rows);
        let logits = math.cast(self.raw(rows), DataType::F32)?;
        let logprobs = math.log_softmax(logits)?;
        let chosen = gather(logprobs, results.token.tensor, self.controls(rows).whole_starts.tensor, math)?;
        let is_likelier = math.greater(logprobs, chosen)?;
        let likelier = math.sum(is_likelier, DataType::I32)?;
        let [top_logprobs, top_tokens] = math.largest(logprobs, results.top_tokens.tensor.size(1))?;

        math.store(chosen, results.logprob.tensor)?;
        math.store(likelier, results.likelier.tensor)?;
        math.store(top_logprobs, results.top_logprobs.tensor)?;
        math.store(top_tokens, results.top_tokens.tensor)
    }
}

/// The largest logits of each row and their tokens. Equal logits are common in 16 bits and the device may order them
/// as it likes, so they are sorted by token, and then by logit again.
fn candidates(logits: Tensor, count: usize, starts: Tensor, math: &mut Math) -> Result<[Tensor; 2]> {
    let [logits, tokens] = math.largest(logits, count)?;
    // Only floats are sorted by the vector cores, and an f32 holds any token.
    let tokens = math.cast(tokens, DataType::F32)?;
    let [tokens, order] = math.sort(tokens, false)?;
    let logits = gather(logits, order, starts, math)?;
    let [logits, order] = math.sort(logits, true)?;
    Ok([logits, gather(tokens, order, starts, math)?])
}

/// Each row's own `columns` of `x`. Not every family has aclnnGather, so `starts` says where the rows begin.
fn gather(x: Tensor, mut columns: Tensor, starts: Tensor, math: &mut Math) -> Result<Tensor> {
    if columns.dtype != starts.dtype {
        columns = math.cast(columns, starts.dtype)?;
    }
    let places = math.add(columns, starts)?;
    Ok(math.select(x.flat(), places)?.reshaped(&columns.shape()))
}

fn column(x: Tensor, index: usize) -> Tensor {
    x.narrowed(1, index..index + 1)
}
