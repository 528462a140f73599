//! The ops of one step, each shared among a rank's workers.

mod experts;
mod pictures;
mod products;
mod rows;
mod sample;

use super::adapters::Adapted;
use super::arena::Values;
use super::attention::{Attention, Cache, Division};
use super::crew::Crew;
use super::memory::Mapping;
use super::recurrent::{Convolution, DeltaRule, Slots};
use super::shelf::Shelf;
use super::weights::Weights;
use super::workers::Pool;
use crate::sampling::Samplers;
use crate::{
    Access, Error, Heads, Op, Pass, Plan, Program, Purpose, Resource, Result, Rope, SpanOutput, Step, TokenId, ValueId,
};

/// All that the ops of a step work with.
pub(super) struct Frame<'a> {
    pub(super) crew: &'a Crew,
    pub(super) program: &'a Program,
    pub(super) weights: &'a Weights,
    pub(super) cache: &'a Cache,
    pub(super) slots: &'a Slots,
    /// If the program has a tower.
    pub(super) shelf: Option<&'a Shelf>,
    /// Given while the tower runs.
    pub(super) pass: Option<&'a Pass<'a>>,
    pub(super) prepared: &'a Mapping,
    pub(super) shortcuts: &'a Shortcuts,
    pub(super) values: Values<'a>,
    pub(super) samplers: &'a Samplers,
    pub(super) step: &'a Step,
    pub(super) inputs: Inputs,
    pub(super) adapted: Adapted<'a>,
}

/// What follows from a step once, for all its layers. Each list has an entry per row, padding left out.
pub(super) struct Inputs {
    tokens: Vec<TokenId>,
    /// None for a row that another rank stores.
    slots: Vec<Option<usize>>,
    /// The rope's cosines, then its sines.
    angles: Vec<Vec<f32>>,
    /// The rows whose results are wanted.
    outputs: Vec<usize>,
    /// One for each shape of attention.
    divisions: Vec<(Heads, Division)>,
}

impl Inputs {
    pub(super) fn new(
        pool: &Pool,
        step: &Step,
        tokens: Vec<TokenId>,
        program: &Program,
        rope: &Rope,
        block_size: usize,
    ) -> Self {
        let coordinates: Vec<[usize; 3]> = step.coordinates().collect();
        let angles = pool.map(coordinates.len(), &|row| {
            let mut both = vec![0.0; rope.width()];
            let (cosines, sines) = both.split_at_mut(rope.width() / 2);
            for (pair, (cos, sin)) in rope.at(coordinates[row]).enumerate() {
                cosines[pair] = cos;
                sines[pair] = sin;
            }
            both
        });
        let divide = |heads| (heads, Division::new(step, heads, program.spread, pool.workers()));
        Self {
            tokens,
            slots: program.spread.slots(step, block_size).collect(),
            angles,
            outputs: step.spans.iter().flat_map(|span| span.output_rows()).collect(),
            divisions: Heads::distinct(&program.stores).into_iter().map(divide).collect(),
        }
    }

    fn division(&self, heads: Heads) -> &Division {
        let (_, division) = self.divisions.iter().find(|(known, _)| *known == heads).expect("every store has one");
        division
    }
}

/// The large values of a plan that need not be stored.
pub(super) struct Shortcuts {
    /// Dispatches whose rows only the very next op reads, which can take them from where they are. In rising order.
    uncopied: Vec<usize>,
    /// The matmul that ends the plan with the logits, of which a sampler may need only the largest.
    head: Option<usize>,
    /// Products that need not be computed, as their plan ends before it attends: the last queries, and their gates.
    idle: Vec<ValueId>,
}

impl Shortcuts {
    pub(super) fn of(plan: &Plan) -> Self {
        let mut readers = vec![0; plan.values.len()];
        for (resource, access) in plan.nodes.iter().flat_map(|node| node.op.accesses()) {
            if let (Resource::Value(id), Access::Read | Access::Update) = (resource, access) {
                readers[id.index()] += 1;
            }
        }
        let feeds_next = |&node: &usize| match (&plan.nodes[node].op, &plan.nodes[node + 1].op) {
            (Op::Dispatch { out, .. }, Op::GroupedMatmul { x, .. } | Op::GroupedMatmulSwiGlu { x, .. }) => {
                out == x && readers[x.index()] == 1
            }
            _ => false,
        };
        // Within a segment, no other stream can be let loose on the rows between the two.
        let followed =
            plan.segments.iter().flat_map(|segment| segment.nodes.start..segment.nodes.end.saturating_sub(1));
        let mut uncopied: Vec<usize> = followed.filter(feeds_next).collect();
        uncopied.sort_unstable();

        let head = plan.logits().filter(|logits| readers[logits.value.index()] == 0).and_then(|logits| {
            let is_head = |op: &Op| matches!(op, Op::Matmul { outs, bias: None, .. } if *outs == [logits.value]);
            plan.nodes.iter().rposition(|node| is_head(&node.op))
        });

        let mut idle = Vec::new();
        if plan.purpose == Purpose::Follow {
            idle.extend((0..plan.values.len()).filter(|&value| readers[value] == 0).map(ValueId::new));
            if let Some(Op::NormRopeKvWrite { q, .. }) = plan.nodes.last().map(|node| &node.op) {
                idle.push(*q);
            }
        }
        Self { uncopied, head, idle }
    }

    fn is_uncopied(&self, node: usize) -> bool {
        self.uncopied.binary_search(&node).is_ok()
    }
}

impl Frame<'_> {
    pub(super) fn op(&self, node: usize) -> &Op {
        &self.values.plan.nodes[node].op
    }

    /// Runs an op on all workers.
    ///
    /// # Safety
    /// No other op runs meanwhile.
    #[deny(clippy::wildcard_enum_match_arm)]
    pub(super) unsafe fn run(&self, pool: &Pool, node: usize) -> Result<()> {
        let Self { crew, weights, cache, slots, values, step, .. } = *self;
        let level = crew.level;
        // SAFETY: the op has everything to itself, and the pool gives each item to one worker.
        unsafe {
            match *self.op(node) {
                Op::Attention { q, store, out } => {
                    let heads = cache.heads(store);
                    let division = self.inputs.division(heads);
                    Attention { level, heads, cache, division, step, values, store, q, out }.run(pool);
                }
                Op::Convolve { x, taps, store, out } => {
                    Convolution { level, slots, step, values, store, taps: weights.vector(taps), x, out }.run(pool);
                }
                Op::DeltaRule { qkv, a, b, decay, store, out } => {
                    let log_rates = weights.vector(decay.log_rate);
                    let biases = weights.vector(decay.bias);
                    DeltaRule { level, slots, step, values, store, log_rates, biases, qkv, a, b, out }.run(pool);
                }
                Op::Send { x } => crew.postbox.send_downstream(values.all(x)),
                Op::Receive { out } => {
                    crew.postbox.receive_from_upstream(values.rows_mut(out, 0..values.height(out)))?
                }
                Op::Collective { kind, group, x, out } if crew.postbox.carries(group) => {
                    crew.postbox.exchange((pool, level), (kind, group), values, [x, out])?;
                }
                Op::Collective { kind, group, x, out } => {
                    crew.seat(group).exchange((pool, level), kind, values, [x, out])?;
                }
                Op::Adapt { x, weight, ref outs } => {
                    self.adapted.run((pool, level), values, x, &self.program.weights[weight.index()], outs);
                }
                Op::Dispatch { .. } => self.dispatch(pool, node),
                Op::Picture(op) => self.picture_op(pool, op),
                Op::Matmul { .. }
                | Op::MatmulSwiGlu { .. }
                | Op::GroupedMatmul { .. }
                | Op::GroupedMatmulSwiGlu { .. } => self.multiply(pool, node),
                Op::Embed { .. }
                | Op::RmsNorm { .. }
                | Op::Add { .. }
                | Op::Join { .. }
                | Op::AddRmsNorm { .. }
                | Op::SwiGlu { .. }
                | Op::Gate { .. }
                | Op::Select { .. }
                | Op::Route { .. }
                | Op::Combine { .. }
                | Op::Rope { .. }
                | Op::KvWrite { .. }
                | Op::NormRopeKvWrite { .. } => {
                    let work = self.row_work(node).expect("the op works row by row");
                    pool.split(work.items, work.grain, &|items| self.run_rows(node, items));
                }
                // It comes as a command of its own.
                Op::Prefetch { .. } => {}
            }
        }
        Ok(())
    }

    /// Each span's pooled rows, after the last op of a plan that has any.
    pub(super) fn pooled(&self) -> Vec<SpanOutput> {
        let Some(pooled) = self.values.plan.pooled() else { return Vec::new() };
        self.step.deal_pooled(self.values.all(pooled).chunks(self.values.width(pooled)).map(<[f32]>::to_vec))
    }

    /// Makes sure that `value` is in the arena, even if the last step took a shortcut past it.
    ///
    /// # Safety
    /// No op runs meanwhile.
    pub(super) unsafe fn materialise(&self, pool: &Pool, value: ValueId) -> Result<()> {
        let is_logits = self.values.plan.logits().is_some_and(|logits| logits.value == value);
        if is_logits && let Some(head) = self.shortcuts.head {
            // SAFETY: passed on from the caller.
            unsafe { self.multiply(pool, head) };
        }
        let writes_value = |&node: &usize| matches!(*self.op(node), Op::Dispatch { out, .. } if out == value);
        if self.shortcuts.uncopied.iter().any(writes_value) {
            return Err(Error::Unsupported(
                "the CPU does not store rows that are dispatched straight to a matmul".into(),
            ));
        }
        Ok(())
    }
}
