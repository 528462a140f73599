//! A model of two layers, one dense and one with experts, in each form that a plan can take.

use std::ops::Range;
use std::sync::Arc;

use crate::conformance::Rig;
use crate::cpu::capabilities;
use crate::reference::MemoryWeights;
use crate::sampling::{Params, Sampling};
use crate::*;

pub(super) const VOCAB: usize = 1001;
pub(super) const PLAIN: PlanId = PlanId(0);
pub(super) const FUSED: PlanId = PlanId(1);
/// [`PLAIN`], with the first layer's norm of the queries on the alternate stream, and a prefetch.
pub(super) const FORKED: PlanId = PlanId(2);

const HIDDEN: usize = 40;
const INNER: usize = 21;
const HEAD_DIM: usize = 24;
/// The layers differ, so that their stores do.
const HEADS: [Heads; 2] = [Heads { query: 6, kv: 2, width: HEAD_DIM }, Heads { query: 6, kv: 3, width: HEAD_DIM }];
const DELTA_HEADS: DeltaHeads = DeltaHeads { key: 1, value: 2, key_width: 10, value_width: 37 };
const TAPS: usize = 4;
const EXPERTS: usize = 5;
const CHOSEN: usize = 2;
const MAX_EXTENT: Extent = Extent { rows: 512, outputs: 512 };

pub(super) struct Model {
    pub(super) program: Program,
    pub(super) source: MemoryWeights,
}

impl Model {
    pub(super) fn new() -> Self {
        Self::build(false)
    }

    /// With a gated delta net after the two layers.
    pub(super) fn hybrid() -> Self {
        Self::build(true)
    }

    fn build(hybrid: bool) -> Self {
        let [plain, fused] = [false, true].map(|fused| Builder::build(fused, hybrid));
        let plan = |graph| Plan::sequential("test", graph, MAX_EXTENT, &capabilities(CacheType::Auto));
        let plans = vec![plan(&plain), plan(&fused), fork(plan(&plain))];
        let source = MemoryWeights::random(&plain.weights, DType::BF16, 1);
        Self { program: Program::new(&plain, plans, MAX_EXTENT, 512), source }
    }

    /// Changes the numbers of the weight called `name`.
    pub(super) fn edit(&mut self, name: &str, edit: impl Fn(&mut [f32])) {
        let weight = self.program.weights.iter().find(|weight| weight.name == name).unwrap();
        let mut numbers = weight.to_f32(&self.source).unwrap();
        edit(&mut numbers);
        self.source.insert(weight.parts[0].name.clone(), Slab::from_f32(&numbers, weight.columns(), DType::BF16));
    }

    pub(super) fn rig(&self, backend: &dyn Backend, block_size: usize) -> Rig {
        let device = backend.open(Rank::default(), &Notices::new(Default::default())).unwrap();
        Rig::new(device, self.program.clone(), &self.source, block_size, 1024 / block_size).unwrap()
    }
}

/// A prompt, and the blocks that it lives in.
pub(super) struct Sequence {
    prompt: Arc<[TokenId]>,
    sampling: Sampling,
    pub(super) table: Vec<BlockId>,
}

impl Sequence {
    /// Takes `blocks` from the highest down.
    pub(super) fn new(prompt: impl Iterator<Item = usize>, blocks: Range<usize>, params: Params) -> Self {
        let prompt: Arc<[TokenId]> = prompt.map(|token| (token % VOCAB) as TokenId).collect();
        let sampling = Sampling::start(blocks.start, prompt.clone(), params);
        Self { prompt, sampling, table: blocks.rev().map(BlockId::new).collect() }
    }

    /// Adds some positions to `step`, with logits for all. A token that is not known yet is pending.
    pub(super) fn add_to(&self, step: &mut Step, positions: Range<usize>) {
        let first_row = step.tokens.len();
        let first_block = step.blocks.len();
        step.tokens.extend(positions.clone().map(|at| self.prompt.get(at).copied().unwrap_or(0)));
        step.blocks.extend(&self.table);
        let pending = positions.start >= self.prompt.len();
        let sampling =
            Sampling { history: self.sampling.history.clone().filter(|_| !pending), ..self.sampling.clone() };
        let plain =
            Span::plain(first_row..step.tokens.len(), positions.start, first_block..step.blocks.len(), sampling);
        step.spans.push(Span { outputs: positions.len(), pending, ..plain });
    }

    pub(super) fn step(&self, positions: Range<usize>) -> Step {
        let mut step = Step::default();
        self.add_to(&mut step, positions);
        step
    }
}

pub(super) fn shape(plan: PlanId, step: &Step, padding: usize) -> Shape {
    Shape { plan, rows: step.tokens.len() + padding, decode: step.tokens.len() == step.spans.len() }
}

fn fork(mut plan: Plan) -> Plan {
    let queries = 1 + plan.nodes.iter().position(|node| matches!(node.op, Op::Matmul { .. })).unwrap();
    let mut products = plan.nodes.iter().filter_map(|node| node.op.factors());
    let end = plan.nodes.len();
    let weight = products.nth(2).unwrap().weight;
    plan.nodes.push(Node::new(Op::Prefetch { weight }, None));
    let segment = |stream, waits: &[u32], nodes, record: Option<u32>| Segment {
        stream,
        waits: waits.iter().copied().map(EventId).collect(),
        nodes,
        record: record.map(EventId),
    };
    plan.segments = vec![
        segment(Stream::Main, &[], 0..queries, Some(0)),
        segment(Stream::Alternate, &[0], queries..queries + 1, Some(1)),
        segment(Stream::Prefetch, &[0], end..end + 1, Some(2)),
        segment(Stream::Main, &[], queries + 1..queries + 2, None),
        segment(Stream::Main, &[1, 2], queries + 2..end, None),
    ];
    Plan { events: 3, ..plan }
}

struct Builder {
    graph: Graph,
    fused: bool,
}

impl Builder {
    fn build(fused: bool, hybrid: bool) -> Graph {
        let rope = Rope::new((0..HEAD_DIM as i32 / 2).map(|pair| 0.5f32.powi(pair)).collect());
        let mut model = Self { graph: Graph::new(rope, DType::BF16), fused };

        let table = model.weight("table", Role::Table, 1, &[VOCAB], HIDDEN);
        let mut residual = model.op(Rows::TOKENS, HIDDEN, |out| Op::Embed { table, first_token: 0, out });
        let mut x = residual;
        for (layer, heads) in HEADS.into_iter().enumerate() {
            let mixed = model.attention(x, heads);
            (residual, x) = model.add_norm(residual, mixed);
            let changed = if layer == 0 { model.mlp(x, None) } else { model.experts(x) };
            (residual, x) = model.add_norm(residual, changed);
        }
        if hybrid {
            let mixed = model.delta_net(x);
            (_, x) = model.add_norm(residual, mixed);
        }
        let x = model.op(Rows::OUTPUTS, HIDDEN, |out| Op::Select { x, out });
        let head = model.weight("head", Role::Head, 1, &[VOCAB], HIDDEN);
        let logits = LogitRows { value: model.project(x, head, None), vocabulary: VOCAB };
        Graph { results: vec![GraphResult::Logits(logits)], ..model.graph }
    }

    fn attention(&mut self, x: ValueId, heads: Heads) -> ValueId {
        let store = self.graph.add_store(Store::Paged(heads));
        let widths = [heads.query, heads.kv, heads.kv].map(|count| count * heads.width);
        let weight = self.weight("qkv", Role::Linear, 1, &widths, HIDDEN);
        let [mut q, mut k, v] = widths.map(|width| self.value(Rows::TOKENS, width, Element::Float));
        self.push(Op::Matmul { x, weight, bias: None, outs: vec![q, k, v] });
        let norms = [self.norm(HEAD_DIM), self.norm(HEAD_DIM)];
        if self.fused {
            self.push(Op::NormRopeKvWrite { q, k, v, norms: Some(norms), store });
        } else {
            q = self.op(Rows::TOKENS, widths[0], |out| Op::RmsNorm { x: q, norm: norms[0], out });
            k = self.op(Rows::TOKENS, widths[1], |out| Op::RmsNorm { x: k, norm: norms[1], out });
            self.push(Op::Rope { q, k, head_width: HEAD_DIM });
            self.push(Op::KvWrite { k, v, store });
        }
        let mixed = self.op(Rows::TOKENS, widths[0], |out| Op::Attention { q, store, out });
        let weight = self.weight("o", Role::Linear, 1, &[HIDDEN], widths[0]);
        self.project(mixed, weight, None)
    }

    fn delta_net(&mut self, x: ValueId) -> ValueId {
        let heads = DELTA_HEADS;
        let width = heads.value * heads.value_width;
        let widths = [heads.channels(), width, heads.value, heads.value];
        let weight = self.weight("qkvzab", Role::Linear, 1, &widths, HIDDEN);
        let [qkv, gate, a, b] = widths.map(|width| self.value(Rows::TOKENS, width, Element::Float));
        self.push(Op::Matmul { x, weight, bias: None, outs: vec![qkv, gate, a, b] });

        let taps = self.weight("taps", Role::Vector, 1, &[heads.channels()], TAPS);
        let store = self.graph.add_store(Store::PerSequence(State::Convolution { heads, taps: TAPS }));
        let qkv = self.op(Rows::TOKENS, heads.channels(), |out| Op::Convolve { x: qkv, taps, store, out });
        let [log_rate, bias] = ["log_rate", "bias"].map(|name| self.weight(name, Role::Vector, 1, &[heads.value], 1));
        let decay = Decay { log_rate, bias };
        let store = self.graph.add_store(Store::PerSequence(State::Delta(heads)));
        let x = self.op(Rows::TOKENS, width, |out| Op::DeltaRule { qkv, a, b, decay, store, out });
        let x = self.op(Rows::TOKENS, width, |out| Op::Gate { x, gate, activation: Activation::Silu, out });
        let weight = self.weight("out", Role::Linear, 1, &[HIDDEN], width);
        self.project(x, weight, None)
    }

    fn mlp(&mut self, x: ValueId, counts: Option<ValueId>) -> ValueId {
        let rows = self.graph.value(x).rows;
        let matrices = counts.map_or(1, |_| EXPERTS);
        let weight = self.weight("gate_up", Role::Linear, matrices, &[INNER; 2], HIDDEN);
        let gated = match (self.fused, counts) {
            (true, None) => self.op(rows, INNER, |out| Op::MatmulSwiGlu { x, weight, out }),
            (true, Some(counts)) => self.op(rows, INNER, |out| Op::GroupedMatmulSwiGlu { x, counts, weight, out }),
            (false, _) => {
                let x = self.project(x, weight, counts);
                self.op(rows, INNER, |out| Op::SwiGlu { x, out })
            }
        };
        let down = self.weight("down", Role::Linear, matrices, &[HIDDEN], INNER);
        self.project(gated, down, counts)
    }

    fn experts(&mut self, x: ValueId) -> ValueId {
        let router = self.weight("router", Role::Router, 1, &[EXPERTS], HIDDEN);
        let logits = self.project(x, router, None);
        let [experts, places] = [(); 2].map(|()| self.value(Rows::TOKENS, CHOSEN, Element::Index));
        let counts = self.value(Rows::ONE, EXPERTS, Element::Count);
        let weights =
            self.op(Rows::TOKENS, CHOSEN, |weights| Op::Route { logits, renormalise: true, experts, weights });
        let dispatch = |out| Op::Dispatch { x, experts, held: 0..EXPERTS, out, places, counts };
        let sorted = self.op(Rows::TOKENS.times(CHOSEN), HIDDEN, dispatch);
        if !self.fused {
            // An op in between makes the dispatch copy its rows.
            self.op(Rows::TOKENS, HIDDEN, |out| Op::Add { a: x, b: x, out });
        }
        let x = self.mlp(sorted, Some(counts));
        self.op(Rows::TOKENS, HIDDEN, |out| Op::Combine { x, places, weights, out })
    }

    fn add_norm(&mut self, a: ValueId, b: ValueId) -> (ValueId, ValueId) {
        let norm = self.norm(HIDDEN);
        let sum = self.value(Rows::TOKENS, HIDDEN, Element::Float);
        if self.fused {
            return (sum, self.op(Rows::TOKENS, HIDDEN, |out| Op::AddRmsNorm { a, b, norm, sum, out }));
        }
        self.push(Op::Add { a, b, out: sum });
        (sum, self.op(Rows::TOKENS, HIDDEN, |out| Op::RmsNorm { x: sum, norm, out }))
    }

    fn project(&mut self, x: ValueId, weight: WeightId, counts: Option<ValueId>) -> ValueId {
        self.op(self.graph.value(x).rows, self.graph.weight(weight).rows(), |out| match counts {
            Some(counts) => Op::GroupedMatmul { x, counts, weight, out },
            None => Op::Matmul { x, weight, bias: None, outs: vec![out] },
        })
    }

    fn norm(&mut self, width: usize) -> Norm {
        Norm { gain: self.weight("gain", Role::Vector, 1, &[width], 1), epsilon: 1e-6 }
    }

    fn weight(
        &mut self,
        name: &'static str,
        role: Role,
        matrices: usize,
        heights: &[usize],
        columns: usize,
    ) -> WeightId {
        let index = self.graph.weights.len();
        let part = |(part, rows)| Tensor::whole(format!("{index}.{part}"), role, [rows, columns]);
        let parts = heights.repeat(matrices).into_iter().enumerate().map(part).collect();
        self.graph.add_weight(Weight { name, parts, matrices })
    }

    fn op(&mut self, rows: Rows, width: usize, op: impl FnOnce(ValueId) -> Op) -> ValueId {
        let out = self.value(rows, width, Element::Float);
        self.push(op(out));
        out
    }

    fn value(&mut self, rows: Rows, width: usize, element: Element) -> ValueId {
        self.graph.add_value(Value { name: "x", rows, width, element })
    }

    fn push(&mut self, op: Op) {
        self.graph.nodes.push(Node::new(op, None));
    }
}
