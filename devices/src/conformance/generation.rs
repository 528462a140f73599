//! Holds a device's sampling to the host's, and its chained steps to steps that run one at a time.
//!
//! The model is one attention whose output serves as the logits, so they depend on every token and on every length.

use std::iter::zip;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::{Rig, Spec, agree, on_each_rank};
use crate::reference::MemoryWeights;
use crate::sampling::{Logits, Mask, Params, Sampled, Sampler, Sampling, SpanMasks, Tokens};
use crate::{
    Backend, BlockId, Capabilities, Collective, Encoding, Error, Extent, Graph, GraphResult, Group, Heads, LogitRows,
    Node, Notices, Op, Plan, PlanId, Program, Rank, Result, Role, Rope, Rows, Shape, Span, SpanOutput, Step, Store,
    StoreId, Tensor, TokenId, Topology, Value, Weight,
};

const STEPS: usize = 3;
pub(super) const ROWS: usize = 8;
const SHAPE: Shape = Shape { plan: PlanId(0), rows: ROWS, decode: true };
/// These steps take milliseconds. A chain that hangs should cost the start little more than this.
const PATIENCE: Duration = Duration::from_secs(60);
/// Between log-probabilities from the same logits.
const TOLERANCE: f32 = 1e-3;

/// Generates a few tokens on the ranks of `topology`, and chains the same steps too if the device can.
///
/// # Errors
/// If a token or a log-probability differs, or if a step fails.
pub fn check_generation(backend: &dyn Backend, topology: &Topology, spec: &Spec) -> Result<()> {
    on_each_rank(&[backend], topology, |rank, notices, _| check_rank(backend, notices, topology, rank, spec)).map(drop)
}

fn check_rank(backend: &dyn Backend, notices: &Notices, topology: &Topology, rank: Rank, spec: &Spec) -> Result<()> {
    let device = backend.capabilities();
    let (program, source) = program(spec, device, topology);
    let block_size = spec.block_size.unwrap_or(device.block_size_for(&program.stores));
    let logits = program.plans[0].logits().expect("the graph has logits");
    let mut rig = Rig::new(backend.open(rank, notices)?, program, &source, block_size, ROWS * STEPS)?;
    let recording = spec.recorded.then_some(SHAPE);
    if spec.recorded {
        agree(rig.record(SHAPE), 0, notices, topology, rank)?;
    }
    let sequences = Sequences::new(logits.vocabulary, block_size);

    // Only the first shard hears of the tokens, so every rank finds them from its own copy of the logits.
    let mut samplers: Vec<_> = (0..sequences.params.len()).map(|index| Sampler::new(first_token(index))).collect();
    let mut wanted = Vec::new();
    for position in 0..STEPS {
        let tokens: Vec<_> = samplers.iter().filter_map(|sampler| sampler.tokens().get(position)).collect();
        rig.start(sequences.step(position, Some(&tokens)), SHAPE, recording)?;
        rig.send_masks(sequences.masks(position))?;
        let found = rig.result(PATIENCE)?.spans;
        let rows = rig.rows(SHAPE.plan, logits.value, Extent { rows: ROWS, outputs: tokens.len() })?;
        wanted.push(sequences.sample(&mut samplers, position, rows)?);
        compare(&found, &wanted[position], "the device's sampling differs from the host's")?;
    }
    if !device.chains_steps {
        return Ok(());
    }

    // Steps this small would end before the next is queued. So the first is held for its mask until all are queued.
    for position in 0..STEPS {
        rig.start(sequences.step(position, None), SHAPE, recording)?;
    }
    for position in 0..STEPS {
        rig.send_masks(sequences.masks(position))?;
    }
    for wanted in &wanted {
        compare(&rig.result(PATIENCE)?.spans, wanted, "a chained step differs from the same step alone")?;
    }
    Ok(())
}

pub(super) fn program(spec: &Spec, device: &Capabilities, topology: &Topology) -> (Program, MemoryWeights) {
    let heads = Heads { query: spec.query_heads, kv: spec.kv_heads, width: spec.head_dim };
    let vocabulary = heads.query * heads.width;
    let mut graph = Graph::new(Rope::new(Vec::new()), spec.dtype);
    graph.stores = vec![Store::Paged(heads)];
    let mut source = MemoryWeights::default();
    let mut rng = Rng::with_seed(0);
    let [q, k, v] = [("q", heads.query), ("k", heads.kv), ("v", heads.kv)].map(|(name, count)| {
        let tensor = Tensor::whole(name, Role::Table, [vocabulary, count * heads.width]);
        source.insert_random(&tensor, Encoding::Float(spec.dtype), &mut rng);
        let table = graph.add_weight(Weight { name, parts: vec![tensor], matrices: 1 });
        let out = graph.add_value(Value::floats(name, Rows::TOKENS, count * heads.width));
        graph.nodes.push(Node::new(Op::Embed { table, first_token: 0, out }, None));
        out
    });
    let [attended, summed] = [(); 2].map(|()| graph.add_value(Value::floats("x", Rows::TOKENS, vocabulary)));
    let value = graph.add_value(Value::floats("logits", Rows::OUTPUTS, vocabulary));
    let store = StoreId(0);
    let mut ops = vec![Op::KvWrite { k, v, store }, Op::Attention { q, store, out: attended }];
    if topology.shards > 1 {
        ops.push(Op::Collective { kind: Collective::AllReduce, group: Group::Shards, x: attended, out: summed });
    }
    ops.push(Op::Select { x: if topology.shards > 1 { summed } else { attended }, out: value });
    graph.nodes.extend(ops.into_iter().map(|op| Node::new(op, None)));
    graph.results.push(GraphResult::Logits(LogitRows { value, vocabulary }));

    let extent = Extent { rows: ROWS, outputs: ROWS };
    let plan = Plan::sequential("generation", &graph, extent, device);
    (Program::new(&graph, vec![plan], extent, ROWS), source)
}

fn first_token(sequence: usize) -> Tokens {
    Tokens::new([3 * sequence as TokenId].into())
}

/// Sequences that use every part of sampling between them. The first has a mask.
struct Sequences {
    params: Vec<Arc<Params>>,
    mask: Mask,
    block_size: usize,
}

impl Sequences {
    fn new(vocabulary: usize, block_size: usize) -> Self {
        let scored = Params { logprobs: Some(2), ..Params::default() };
        let drawn = |top_k, seed| Params { temperature: 0.7, top_k, seed, ..scored.clone() };
        let params = [
            scored.clone(),
            Params { top_p: 0.8, ..drawn(20, 1) },
            Params { min_p: 0.2, ..drawn(100, 2) },
            Params { allowed_tokens: Some([1, 9, 30].into()), ..drawn(2, 3) },
            // The bias wins the first two steps, and the penalties the third.
            Params { logit_bias: [(5, 100.0)].into(), repetition_penalty: 1.5, frequency_penalty: 40.0, ..scored },
        ];
        let mask = Mask { bits: vec![0x0104_1041; vocabulary / 32], exception: None };
        Self { params: params.map(Arc::new).into(), mask, block_size }
    }

    /// Without `tokens`, all but the first are pending.
    fn step(&self, position: usize, tokens: Option<&[TokenId]>) -> Step {
        let mut step = Step { number: position as u64, patience: PATIENCE, ..Step::default() };
        for (index, params) in self.params.iter().enumerate() {
            let history = (position == 0).then(|| first_token(index));
            let token = tokens.map(|tokens| tokens[index]).or(history.as_ref().map(|history| history.prompt()[0]));
            let first_block = step.blocks.len();
            step.tokens.push(token.unwrap_or(0));
            step.blocks.extend((0..=position / self.block_size).map(|block| BlockId::new(index * STEPS + block)));
            let sampling =
                Sampling { sampler: crate::SamplerId::new(index), params: params.clone(), history, masked: index == 0 };
            let plain = Span::plain(index..index + 1, position, first_block..step.blocks.len(), sampling);
            step.spans.push(Span { pending: token.is_none(), ..plain });
        }
        step
    }

    fn masks(&self, position: usize) -> SpanMasks {
        SpanMasks { step: position as u64, span: 0, masks: [self.mask.clone()].into() }
    }

    /// What the host makes of the logits of the step at `position`.
    fn sample(&self, samplers: &mut [Sampler], position: usize, rows: Vec<Vec<f32>>) -> Result<Vec<Sampled>> {
        let sample = |(index, (sampler, mut row)): (usize, (&mut Sampler, Vec<f32>))| {
            let mask = (index == 0).then_some(&self.mask);
            let sampled = sampler.sample(&self.params[index], position + 1, Logits::Full(&mut row), mask);
            sampled.map_err(|error| Error::Fault(error.to_string()))
        };
        zip(samplers, rows).enumerate().map(sample).collect()
    }
}

fn compare(found: &[SpanOutput], wanted: &[Sampled], complaint: &str) -> Result<()> {
    let numbers = |sampled: &Sampled| -> Vec<f32> {
        let top = sampled.logprobs.iter().flat_map(|logprobs| &logprobs.top).map(|&(_, logprob)| logprob);
        sampled.logprobs.iter().map(|logprobs| logprobs.chosen).chain(top).collect()
    };
    let agrees = |found: &Sampled, wanted: &Sampled| {
        let [ours, theirs] = [found, wanted].map(numbers);
        let is_close = ours.len() == theirs.len() && zip(ours, theirs).all(|(a, b)| (a - b).abs() <= TOLERANCE);
        found.token == wanted.token && is_close
    };
    for (found, wanted) in zip(found, wanted) {
        if !matches!(found.as_ref().map(|answer| answer.sampled()), Ok([found]) if agrees(found, wanted)) {
            return Err(Error::Fault(format!("{complaint}: it gave {found:?} for {wanted:?}")));
        }
    }
    Ok(())
}
