//! How much work the recurrent ops take on at once, and the memory that follows from it.

use super::algebra::Algebra;
use super::constants::Constants;
use super::convolution::Convolution;
use super::delta::DeltaRule;
use super::lists::{List, Pick};
use super::pool::SPARE_SLOTS;
use super::schedule::{CHUNK, Form, Group, Limits, Room, Round, SHORT, Schedule, Wave, Windows};
use crate::ascend::cann::{Address, DataType, Tensor, Workspace};
use crate::ascend::family::Family;
use crate::{DeltaHeads, Error, Extent, Footprint, Program, Result, State};

/// The states that advance together a token at a time stay within this, which is about the size of an L2 cache.
const TOKEN_STATE_BYTES: usize = 128 << 20;
const MOST_TOKEN_STATES: usize = 64;
/// A chunk needs about ten times a state's bytes, so a wave of chunks takes at most about 500 MiB.
const CHUNK_STATE_BYTES: usize = 48 << 20;
const MOST_CHUNKS: usize = 16;

/// The recurrent layers of a program.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub heads: DeltaHeads,
    pub taps: usize,
    pub layers: usize,
    /// The most rows in a step.
    pub rows: usize,
    /// The most spans in a step, where each padding row of a decode step counts as one.
    spans: usize,
}

impl Sizes {
    /// None if the program has no recurrent state.
    pub fn of(program: &Program) -> Result<Option<Self>> {
        let states: Vec<State> = program.stores.iter().filter_map(|store| store.state()).collect();
        match states[..] {
            [] => Ok(None),
            [first @ State::Convolution { heads, taps }, ..]
                if states.chunks(2).all(|layer| layer == [first, State::Delta(heads)]) =>
            {
                let Extent { rows, outputs } = program.max_extent;
                let spans = program.max_spans.max(outputs).min(rows);
                Ok(Some(Self { heads, taps, layers: states.len() / 2, rows, spans }))
            }
            _ => Err(Error::Unsupported(
                "an NPU runs only models whose recurrent layers are all alike: use --device cpu".into(),
            )),
        }
    }

    /// For that many of the scheduler's slots, with CANN's operator or without.
    pub fn limits(&self, slots: usize, stock: bool) -> Limits {
        let state_bytes = State::Delta(self.heads).numbers() * size_of::<f32>();
        let states = (TOKEN_STATE_BYTES / state_bytes).clamp(1, MOST_TOKEN_STATES).min(self.rows);
        let tokens = Room { states, stretches: (SHORT * states).min(self.rows) };
        let chunks = (CHUNK_STATE_BYTES / state_bytes).clamp(1, MOST_CHUNKS).min(self.rows.div_ceil(CHUNK));
        // The operator refuses more rows than its view of the pool has, and the last layer's view is the shortest.
        let stock_rows = tokens.stretches.min((slots + SPARE_SLOTS - 1) * self.layers + 1);
        Limits {
            taps: self.taps,
            spans: self.spans,
            slots,
            layers: self.layers,
            stock_rows: if stock { stock_rows } else { 0 },
            tokens,
            chunks: Room { states: chunks, stretches: chunks },
        }
    }

    /// One slot of one layer's convolution.
    pub fn convolution_dims(&self) -> [usize; 2] {
        [self.taps - 1, self.heads.channels()]
    }

    /// One slot of one layer's delta rule.
    pub fn delta_dims(&self) -> [usize; 3] {
        [self.heads.value, self.heads.value_width, self.heads.key_width]
    }

    /// Runs both ops on the most that they are ever given, without a device. CANN's operator needs less.
    pub fn scratch_bytes(&self, family: &Family) -> Result<usize> {
        let Self { heads, taps, rows, .. } = *self;
        let lists = Address::default();
        let floats = |dims: &[usize]| Tensor::new(lists, DataType::F32, dims);
        let activations = |dims: &[usize]| Tensor::new(lists, DataType::F16, dims);
        let constants = Constants::new(heads, |dims, _| Ok(floats(dims)))?;
        let mut algebra = Algebra::new(family, None, constants.half, Workspace::default());

        let x = activations(&[rows, heads.channels()]);
        let pool = activations(&self.convolution_dims()).unflattened(0, taps - 1);
        let convolution = Convolution { x, taps: floats(&[taps, heads.channels()]), pool, lists, out: x };
        let spans = self.spans;
        let [from, taps, tails, to] = [spans, rows * taps, rows * taps, rows].map(List::of_length);
        let windows = Windows { from, taps, tails, to, spans, saves: rows };
        algebra.scope(|algebra| convolution.run(algebra, windows))?;

        let limits = self.limits(0, false);
        let steering = activations(&[rows, heads.value]);
        let rule = DeltaRule {
            heads,
            inputs: [x, steering, steering],
            rate: floats(&[heads.value]),
            bias: floats(&[heads.value]),
            pool: floats(&self.delta_dims()).unflattened(0, heads.value),
            constants: &constants,
            lists,
            out: activations(&[rows, heads.value * heads.value_width]),
        };
        let groups = vec![largest_group(Form::Tokens, limits.tokens), largest_group(Form::Chunks, limits.chunks)];
        rule.run(&mut algebra, &Schedule { groups, ..Schedule::default() })?;
        Ok(algebra.peak_bytes())
    }
}

fn largest_group(form: Form, room: Room) -> Group {
    let states = List::of_length(room.states);
    let rows = List::of_length(room.stretches * form.rows());
    let round = Round { stretches: 0..room.states, saves: Some((Pick::Listed(states), states)) };
    Group { form, from: states, waves: vec![Wave { rows: Pick::Listed(rows), counted: rows, rounds: vec![round] }] }
}

/// The memory that a program's recurrent layers take beside the scheduler's slots.
pub fn reserved_bytes(program: &Program, family: &Family) -> usize {
    // A program that cannot run is refused when it is installed.
    let Ok(Some(sizes)) = Sizes::of(program) else { return 0 };
    let lists = sizes.limits(0, false).list_bytes(sizes.rows);
    sizes.scratch_bytes(family).unwrap_or(0) + lists + SPARE_SLOTS * family.slot_bytes(&program.stores)
}
