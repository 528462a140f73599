//! The host's part in drawing on the device: it deals a step's rows into slices, tells the stages what to do with
//! each, and reads what comes back.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::stages::{CANDIDATES, EDIT_LENGTHS, LISTED, Ranking, Stage, Stages};
use crate::ascend::cann::{Address, Graph, Pinned, Queue};
use crate::ascend::family::Family;
use crate::ascend::math::Math;
use crate::sampling::{Edit, Logprobs, Recipe};
use crate::{Result, TokenId};

/// Above this many edits, a row's list would be larger than the row.
const MOST_EDITS: usize = 16_384;

/// One row that the device samples.
pub struct Draw {
    /// Its place among the step's logits.
    pub row: usize,
    /// Where its token is kept, as far as there are such [places](Stages::places).
    pub places: [usize; 2],
    pub recipe: Recipe,
    pub ranking: Ranking,
    /// How many alternatives to report, if the device is to find its log-probabilities.
    pub alternatives: Option<usize>,
}

/// What came of it.
pub enum Drawn {
    Token(TokenId, Option<Logprobs>),
    NotFinite,
    NothingAllowed,
    /// So many logits tie that some which the filters keep were not among the candidates.
    TooManyTies,
}

/// The host memory of one slice.
struct Staging {
    controls: Pinned,
    allowed: Pinned,
    edits: Pinned,
    results: Pinned,
}

/// Samples on the device.
pub struct Drawer {
    /// None if the capture failed. A stage without a graph launches its operators one by one.
    graphs: HashMap<Stage, Option<Graph>>,
    stages: Stages,
    family: &'static Family,
    /// One for each slice of the largest step so far.
    staging: Vec<Staging>,
}

impl Ranking {
    /// The quickest that serves `recipe`. Half of the candidates are left for those that tie with the last.
    pub fn of(recipe: &Recipe) -> Self {
        if (1..=CANDIDATES / 2).contains(&recipe.top_k) { Self::Top } else { Self::Whole }
    }
}

impl Drawer {
    pub fn new(stages: Stages, family: &'static Family, queue: &mut Queue) -> Result<Self> {
        // At once, since a queue keeps the scratch that it outgrows.
        queue.workspace(stages.scratch_bytes())?;
        Ok(Self { graphs: HashMap::new(), stages, family, staging: Vec::new() })
    }

    /// Whether the device can follow `recipe`.
    pub fn follows(&self, recipe: &Recipe) -> bool {
        recipe.edits.len() <= if self.family.scatters { MOST_EDITS } else { 0 }
    }

    /// Whether it can list so many alternatives, with room for those that tie with the last.
    pub fn lists(alternatives: usize) -> bool {
        alternatives <= LISTED / 2
    }

    /// Captures the stages that are still missing for these logits.
    pub fn record(&mut self, logits: Address, queue: &mut Queue) {
        let mut failure = None;
        for stage in self.stages.all(logits, self.family.scatters) {
            let Entry::Vacant(entry) = self.graphs.entry(stage) else { continue };
            let graph = queue.stream.begin_capture().and_then(|()| {
                let launched = self.stages.launch(stage, &mut Math::new(queue, self.family));
                launched.and(queue.stream.end_capture())
            });
            entry.insert(graph.map_err(|error| failure = Some(error)).ok());
        }
        if let Some(error) = failure {
            tracing::warn!("a part of the sampling runs uncaptured: {error}");
        }
    }

    /// The slices of `draws`, in which those of one ranking stand together.
    fn slices<'a>(&self, draws: &'a [Draw]) -> Vec<&'a [Draw]> {
        let alike = draws.chunk_by(|a, b| a.ranking == b.ranking);
        alike.flat_map(|alike| alike.chunks(self.stages.most_rows(alike[0].ranking))).collect()
    }

    /// Queues the draws, and the copies of their results.
    ///
    /// # Safety
    /// `self` must be left alone until the stream has passed them.
    pub unsafe fn queue(&mut self, draws: &[Draw], logits: Address, queue: &mut Queue) -> Result<()> {
        let slices = self.slices(draws);
        while self.staging.len() < slices.len() {
            let empty = || Pinned::new(queue.stream.context(), 0);
            self.staging.push(Staging { controls: empty()?, allowed: empty()?, edits: empty()?, results: empty()? });
        }
        for (draws, staging) in slices.into_iter().zip(&mut self.staging) {
            let rows = draws.len().next_power_of_two();
            let mut slice =
                Slice { draws, rows, stages: &self.stages, graphs: &self.graphs, family: self.family, queue };
            // SAFETY: the caller's promise.
            unsafe { slice.queue(logits, staging) }?;
        }
        Ok(())
    }

    /// What came of each of the draws that were queued, once the copies have arrived.
    pub fn read(&self, draws: &[Draw]) -> Vec<Drawn> {
        let mut all = Vec::with_capacity(draws.len());
        for (draws, staging) in self.slices(draws).into_iter().zip(&self.staging) {
            let results = self.stages.results(draws.len().next_power_of_two());
            let block = staging.results.bytes();
            for (row, draw) in draws.iter().enumerate() {
                let [checksum, peak, last_weight] = [results.checksum, results.peak, results.last_weight]
                    .map(|field| f32::from_le_bytes(field.row(block, row)[0]));
                let logprobs = draw.alternatives.map(|alternatives| {
                    let tokens = results.top_tokens.row(block, row).iter().copied().map(TokenId::from_le_bytes);
                    let logprobs = results.top_logprobs.row(block, row).iter().copied().map(f32::from_le_bytes);
                    let chosen = f32::from_le_bytes(results.logprob.row(block, row)[0]);
                    let likelier = u32::from_le_bytes(results.likelier.row(block, row)[0]);
                    Logprobs::new(chosen, likelier, tokens.zip(logprobs).collect(), alternatives)
                });
                all.push(if !checksum.is_finite() {
                    Drawn::NotFinite
                } else if peak == f32::NEG_INFINITY {
                    Drawn::NothingAllowed
                } else if last_weight > 0.0 && self.stages.ranked(draw.ranking) < self.stages.vocabulary {
                    Drawn::TooManyTies
                } else {
                    Drawn::Token(TokenId::from_le_bytes(results.token.row(block, row)[0]), logprobs)
                });
            }
        }
        all
    }
}

/// Draws of one ranking, padded to `rows` with copies of the first.
struct Slice<'a> {
    draws: &'a [Draw],
    rows: usize,
    stages: &'a Stages,
    graphs: &'a HashMap<Stage, Option<Graph>>,
    family: &'static Family,
    queue: &'a mut Queue,
}

impl Slice<'_> {
    /// # Safety
    /// `staging` must be left alone until the stream has passed the copies.
    unsafe fn queue(&mut self, logits: Address, staging: &mut Staging) -> Result<()> {
        let Self { draws, rows, stages, .. } = *self;
        let controls = self.write_controls(&mut staging.controls)?;
        // SAFETY: the caller's promise.
        unsafe { self.queue.stream.upload(controls, stages.controls(rows).sources.tensor.address) }?;
        self.run(Stage::Load { logits, rows })?;

        if draws.iter().any(|draw| draw.recipe.allowed.is_some()) {
            let allowed = self.write_allowed(&mut staging.allowed)?;
            // SAFETY: the caller's promise.
            unsafe { self.queue.stream.upload(allowed, stages.allowed(rows).address) }?;
            self.run(Stage::Mask { rows })?;
        }
        for (length, edits) in self.write_edits(&mut staging.edits)? {
            // SAFETY: the caller's promise.
            unsafe { self.queue.stream.upload(edits, stages.edits(length).places.tensor.address) }?;
            self.run(Stage::Edit { length })?;
        }
        self.run(Stage::Draw { rows, ranking: draws[0].ranking })?;

        let results = stages.results(rows);
        let is_scored = draws.iter().any(|draw| draw.alternatives.is_some());
        if is_scored {
            self.run(Stage::Score { rows })?;
        }
        staging.results.reserve(results.bytes)?;
        let bytes = if is_scored { results.bytes } else { results.unscored_bytes };
        // SAFETY: the caller's promise.
        unsafe {
            self.queue.stream.download(results.checksum.tensor.address, &mut staging.results.bytes_mut()[..bytes])
        }
    }

    fn run(&mut self, stage: Stage) -> Result<()> {
        match self.graphs.get(&stage) {
            Some(Some(graph)) => self.queue.stream.replay(graph),
            _ => self.stages.launch(stage, &mut Math::new(self.queue, self.family)),
        }
    }

    fn write_controls<'a>(&self, pinned: &'a mut Pinned) -> Result<&'a [u8]> {
        let controls = self.stages.controls(self.rows);
        pinned.reserve(controls.bytes)?;
        let block = &mut pinned.bytes_mut()[..controls.bytes];
        let ranked = self.stages.ranked(self.draws[0].ranking);
        let rows = || self.draws.iter().chain(std::iter::repeat(&self.draws[0])).enumerate().take(self.rows);
        let index = |number: usize| (number as i32).to_le_bytes();
        let each = |number: fn(&Recipe) -> f32| rows().map(move |(_, draw)| number(&draw.recipe).to_le_bytes());
        let kept = |recipe: &Recipe| if recipe.top_k == 0 { ranked } else { recipe.top_k.min(ranked) };

        controls.sources.write(block, rows().map(|(_, draw)| index(draw.row)));
        controls.ranked_starts.write(block, rows().map(|(row, _)| index(row * ranked)));
        controls.whole_starts.write(block, rows().map(|(row, _)| index(row * self.stages.vocabulary)));
        controls.last_kept.write(block, rows().map(|(row, draw)| index(row * ranked + kept(&draw.recipe) - 1)));
        // Beyond these bounds the weights no longer change, and a product with a logit could be NaN.
        controls.scale.write(block, each(|recipe| recipe.temperature.recip().clamp(1e-20, 1e20)));
        controls.min_p.write(block, each(|recipe| recipe.min_p));
        controls.beyond_top_p.write(block, each(|recipe| 1.0 - recipe.top_p));
        controls.chance.write(block, each(|recipe| recipe.chance as f32));
        controls.counter_chance.write(block, each(|recipe| (1.0 - recipe.chance) as f32));

        let mut drawn_in = vec![None; self.stages.places];
        for (row, draw) in self.draws.iter().enumerate() {
            for &place in draw.places.iter().filter(|&&place| place < self.stages.places) {
                drawn_in[place] = Some(row);
            }
        }
        controls.draws.write(block, drawn_in.iter().map(|row| [u8::from(row.is_some())]));
        controls.drawn_in.write(block, drawn_in.iter().map(|row| index(row.unwrap_or(0))));
        Ok(block)
    }

    fn write_allowed<'a>(&self, pinned: &'a mut Pinned) -> Result<&'a [u8]> {
        let row_bytes = self.stages.stride() / 8;
        pinned.reserve(self.rows * row_bytes)?;
        let block = &mut pinned.bytes_mut()[..self.rows * row_bytes];
        block.fill(u8::MAX);
        for (row, draw) in block.chunks_mut(row_bytes).zip(self.draws) {
            for (place, word) in row.as_chunks_mut().0.iter_mut().zip(draw.recipe.allowed.iter().flatten()) {
                *place = word.to_le_bytes();
            }
        }
        Ok(block)
    }

    /// The edits of all rows, as lists that each have one of the [`EDIT_LENGTHS`].
    fn write_edits<'a>(&self, pinned: &'a mut Pinned) -> Result<Vec<(usize, &'a [u8])>> {
        let mut edits = Vec::new();
        for (row, draw) in self.draws.iter().enumerate() {
            let start = row * self.stages.stride();
            edits.extend(draw.recipe.edits.iter().map(|&edit| (start + edit.token as usize, edit)));
        }
        let lists = edits.chunks(EDIT_LENGTHS[EDIT_LENGTHS.len() - 1]).map(|list| {
            let length = EDIT_LENGTHS[EDIT_LENGTHS.partition_point(|&length| length < list.len())];
            (list, length, self.stages.edits(length))
        });
        pinned.reserve(lists.clone().map(|(_, _, fields)| fields.bytes).sum())?;

        let mut free = pinned.bytes_mut();
        let mut blocks = Vec::new();
        for (list, length, fields) in lists {
            let (block, rest) = free.split_at_mut(fields.bytes);
            free = rest;
            let filling = (self.stages.spare_place()..).map(|place| (place, Edit::none(0)));
            let edits = list.iter().copied().chain(filling);
            fields.places.write(block, edits.clone().map(|(place, _)| (place as i32).to_le_bytes()));
            fields.bias.write(block, edits.clone().map(|(_, edit)| edit.bias.to_le_bytes()));
            fields.repetition.write(block, edits.clone().map(|(_, edit)| edit.repetition.to_le_bytes()));
            fields.offset.write(block, edits.map(|(_, edit)| (-edit.penalty).to_le_bytes()));
            blocks.push((length, &*block));
        }
        Ok(blocks)
    }
}
