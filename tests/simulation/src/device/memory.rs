//! What each buffer and each cache slot of a device holds, and the ops on them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use jumar_devices::sampling::{Logits, MaskInbox, Samplers, StepMasks};
use jumar_devices::{
    Access, Answer, Extent, GraphResult, Op, Place, Plan, Program, Resource, Shape, SlotId, Span, SpanOutput, Step,
    StoreId, TokenId, ValueId,
};

use super::states::{State, States};
use crate::model::{Digest, VOCABULARY, adapt, logits, mix};
use crate::pictures::Shelf;
use crate::scenario::Scenario;

/// What a row that pads a step starts as.
const PADDING: Digest = 0;

pub struct Memory<'a> {
    program: &'a Program,
    float_bytes: usize,
    block_size: usize,
    /// The paged stores, by slot.
    cache: BTreeMap<StoreId, Vec<Option<Slot>>>,
    states: BTreeMap<StoreId, States>,
    shelf: Shelf<'a>,
    /// The values that this step has written and that nothing has overwritten, with their bytes of the arena.
    arena: Vec<(ValueId, Range<usize>, Rc<[Digest]>)>,
    inputs: Option<Inputs<'a>>,
    samplers: Samplers,
    /// What is left of [`Scenario::lapses`].
    lapses: u64,
}

#[derive(Clone, Copy)]
struct Slot {
    key: Digest,
    position: usize,
    token: TokenId,
}

/// What a place held, store after store.
pub struct Contents {
    tokens: Vec<Vec<Option<Slot>>>,
    states: Vec<Option<State>>,
}

struct Inputs<'a> {
    step: Arc<Step>,
    plan: &'a Plan,
    extent: Extent,
    tokens: Vec<TokenId>,
}

impl<'a> Memory<'a> {
    pub fn new(program: &'a Program, float_bytes: usize, scenario: &'a Scenario) -> Self {
        let Scenario { blocks, block_size, slots, lapses, .. } = *scenario;
        let mut cache = BTreeMap::new();
        let mut states = BTreeMap::new();
        for (index, store) in program.stores.iter().enumerate() {
            if store.paged().is_some() {
                cache.insert(StoreId::new(index), vec![None; blocks * block_size]);
            } else {
                states.insert(StoreId::new(index), States::new(slots.total()));
            }
        }
        let samplers = Samplers::default();
        let shelf = Shelf::new(&scenario.tower);
        Self {
            program,
            float_bytes,
            block_size,
            cache,
            states,
            shelf,
            arena: Vec::new(),
            inputs: None,
            samplers,
            lapses,
        }
    }

    /// Whether a slot has this token at this position, in every layer.
    pub fn holds(&self, slot: usize, position: usize, token: TokenId) -> bool {
        self.cache
            .values()
            .all(|layer| layer[slot].is_some_and(|slot| (slot.position, slot.token) == (position, token)))
    }

    /// Whether a slot has a state of this position, in every layer.
    pub fn holds_state(&self, slot: SlotId, position: usize) -> bool {
        self.states.values().all(|states| states.holds(slot, position))
    }

    pub fn export(&self, place: Place) -> Contents {
        match place {
            Place::Block { block, tokens } => {
                let own = |store: &Vec<Option<Slot>>| store[block.index() * self.block_size..][..tokens].to_vec();
                Contents { tokens: self.cache.values().map(own).collect(), states: Vec::new() }
            }
            Place::Slot(slot) => Contents {
                tokens: Vec::new(),
                states: self.states.values().map(|store| store.0[slot.index()]).collect(),
            },
        }
    }

    pub fn import(&mut self, place: Place, contents: &Contents) {
        match place {
            Place::Block { block, tokens } => {
                assert_eq!(contents.tokens.len(), self.cache.len(), "a state is imported into a block");
                for (store, page) in self.cache.values_mut().zip(&contents.tokens) {
                    let block = &mut store[block.index() * self.block_size..][..self.block_size];
                    block.fill(None);
                    block[..tokens].copy_from_slice(page);
                }
            }
            Place::Slot(slot) => {
                assert_eq!(contents.states.len(), self.states.len(), "a block is imported into a slot");
                for (store, &state) in self.states.values_mut().zip(&contents.states) {
                    store.0[slot.index()] = state;
                }
            }
        }
    }

    pub fn has_step(&self) -> bool {
        self.inputs.is_some()
    }

    pub fn begin(&mut self, step: Arc<Step>, shape: Shape) {
        for encode in &step.encodes {
            self.shelf.encode(encode);
        }
        self.samplers.begin(&step);
        let tokens = self.samplers.tokens(&step);
        let extent = Extent { rows: shape.rows, outputs: step.outputs() };
        self.inputs = Some(Inputs { step, plan: self.program.plan(shape.plan), extent, tokens });
    }

    /// Ends the step, and gives its results if this rank `answers`.
    pub fn end(&mut self, answers: bool, inbox: &mut MaskInbox) -> Vec<SpanOutput> {
        let result = self.inputs().plan.results.first().copied();
        let mut rows: Vec<_> =
            result.iter().flat_map(|result| self.read(result.value()).to_vec()).map(logits).collect();
        let Inputs { step, .. } = self.inputs.take().expect("a step has begun");
        self.arena.clear();
        match result.filter(|_| answers) {
            None | Some(GraphResult::Carried(_)) => Vec::new(),
            Some(GraphResult::Logits(_)) => self.sample(&step, &inbox.take(&step), &mut rows),
            Some(GraphResult::Pooled(_)) => step.deal_pooled(rows.into_iter().map(Vec::from)),
        }
    }

    fn sample(&mut self, step: &Step, masks: &StepMasks, rows: &mut [[f32; VOCABULARY]]) -> Vec<SpanOutput> {
        let mut rows = rows.iter_mut().map(|row| Logits::Full(row));
        let sample = |(index, span): (usize, &Span)| {
            let own: Vec<_> = rows.by_ref().take(span.outputs).collect();
            let only_generates = span.outputs > 0 && span.sampling.params.prompt_logprobs.is_none();
            if self.lapses > 0 && only_generates && mix(step.number, index as u64).is_multiple_of(8) {
                self.lapses -= 1;
                return Ok(Answer::Sampled(Vec::new()));
            }
            self.samplers.sample(step, index, masks, own).map(Answer::Sampled)
        };
        step.spans.iter().enumerate().map(sample).collect()
    }

    pub fn read(&self, value: ValueId) -> Rc<[Digest]> {
        let found = self.arena.iter().find(|(held, ..)| *held == value);
        let name = self.inputs().plan.value(value).name;
        found.unwrap_or_else(|| panic!("`{name}` is read before it is written, or after it was overwritten")).2.clone()
    }

    pub fn write(&mut self, value: ValueId, rows: Rc<[Digest]>) {
        let Inputs { plan, extent, .. } = *self.inputs();
        let start = plan.offsets[value.index()];
        let bytes = start..start + plan.value(value).bytes(extent, self.float_bytes);
        self.arena.retain(|(_, other, _)| other.end <= bytes.start || bytes.end <= other.start);
        self.arena.push((value, bytes, rows));
    }

    /// Adds and the ops with a store mix their inputs. Every other op hands on its first, a row for each token.
    #[deny(clippy::wildcard_enum_match_arm)]
    pub fn run(&mut self, op: &Op) {
        let mut inputs = Vec::new();
        let mut outputs = Vec::new();
        for (resource, access) in op.accesses() {
            match (resource, access) {
                (Resource::Value(value), Access::Write) => outputs.push(value),
                (Resource::Value(value), _) => inputs.push(self.read(value)),
                (Resource::Store(_), _) => {}
            }
        }
        let Inputs { step, tokens, extent, .. } = self.inputs();
        let rows: Rc<[Digest]> = match *op {
            Op::Embed { .. } => {
                self.shelf.rows(step, tokens).into_iter().chain(std::iter::repeat(PADDING)).take(extent.rows).collect()
            }
            Op::Add { .. } | Op::AddRmsNorm { .. } => {
                inputs[0].iter().zip(&*inputs[1]).map(|(&a, &b)| mix(a, b)).collect()
            }
            Op::KvWrite { store, .. } | Op::NormRopeKvWrite { store, .. } => return self.store(store, &inputs[0]),
            Op::Adapt { ref outs, .. } => return outs.iter().for_each(|&out| self.adapt(out)),
            Op::Attention { store, .. } => self.attend(store, &inputs[0]).into(),
            Op::Convolve { x, store, .. } | Op::DeltaRule { qkv: x, store, .. } => {
                let rows = self.read(x);
                let step = step.clone();
                self.states.get_mut(&store).expect("the store has slots").advance(&step, &rows).into()
            }
            Op::Select { .. } => step.spans.iter().flat_map(Span::output_rows).map(|row| inputs[0][row]).collect(),
            Op::RmsNorm { .. }
            | Op::Matmul { .. }
            | Op::MatmulSwiGlu { .. }
            | Op::Rope { .. }
            | Op::Gate { .. }
            | Op::Join { .. }
            | Op::SwiGlu { .. }
            | Op::Picture(_)
            | Op::Route { .. }
            | Op::Dispatch { .. }
            | Op::GroupedMatmul { .. }
            | Op::GroupedMatmulSwiGlu { .. }
            | Op::Combine { .. } => inputs.swap_remove(0),
            Op::Collective { .. } | Op::Send { .. } | Op::Receive { .. } | Op::Prefetch { .. } => {
                unreachable!("the device runs {} itself", op.name())
            }
        };
        for value in outputs {
            self.write(value, rows.clone());
        }
    }

    fn adapt(&mut self, value: ValueId) {
        let mut rows = self.read(value).to_vec();
        let Inputs { step, plan, .. } = self.inputs();
        for (adapter, own) in step.adapted_rows(plan.value(value).rows.base) {
            rows[own].iter_mut().for_each(|row| *row = adapt(*row, Some(adapter)));
        }
        self.write(value, rows.into());
    }

    fn store(&mut self, store: StoreId, keys: &[Digest]) {
        let Inputs { step, tokens, .. } = self.inputs.as_ref().expect("a step has begun");
        let cache = self.cache.get_mut(&store).expect("the store is paged");
        for (row, (slot, position)) in step.slots(self.block_size).zip(step.positions()).enumerate() {
            cache[slot] = Some(Slot { key: keys[row], position, token: tokens[row] });
        }
    }

    /// Mixes each query with whatever its block table leads to.
    fn attend(&self, store: StoreId, queries: &[Digest]) -> Vec<Digest> {
        let step = &self.inputs().step;
        let mut attended = queries.to_vec();
        for span in &step.spans {
            let blocks = step.table(span).iter().map(|block| block.index() * self.block_size);
            let mut slots = blocks.flat_map(|first| &self.cache[&store][first..first + self.block_size]);
            let mut keys = 0;
            for position in 0..span.end() {
                let slot = slots.next().expect("a block table covers its span");
                keys = mix(keys, slot.expect("attention reads only slots that were written").key);
                if let Some(row) = position.checked_sub(span.position).map(|row| span.rows.start + row) {
                    attended[row] = mix(queries[row], keys);
                }
            }
        }
        attended
    }

    fn inputs(&self) -> &Inputs<'a> {
        self.inputs.as_ref().expect("a step has begun")
    }
}
