//! The convolution and the delta rule alone, on random steps that use slots in every way that a span may.

use std::iter::zip;
use std::time::Duration;

use fastrand::Rng;
use jumar_devices::ascend::Options;
use jumar_devices::conformance::Rig;
use jumar_devices::reference::{MemoryWeights, Reference};
use jumar_devices::sampling::{Params, Sampling};
use jumar_devices::*;
use jumar_tests::emulator::{self, Counters, SOCS};

use super::on_every_family;
use super::ops::backend;

on_every_family!(random_steps_match_the_reference_and_a_nan_stays_in_its_sequence);

const HEADS: DeltaHeads = DeltaHeads { key: 1, value: 3, key_width: 8, value_width: 5 };
const TOKENS: usize = 64;
/// The token whose values are NaN.
const POISON: TokenId = 1;
const ROWS: usize = 192;
const DECODE: Shape = Shape { plan: PlanId(0), rows: 72, decode: true };
const PREFILL: Shape = Shape { plan: PlanId(0), rows: ROWS, decode: false };

/// Two layers that read the same embeddings.
struct Layers {
    graph: Graph,
    source: MemoryWeights,
    outs: Vec<ValueId>,
    rng: Rng,
}

impl Layers {
    fn new(dtype: DType) -> Self {
        let graph = Graph::new(Rope::new(Vec::new()), dtype);
        let mut layers = Self { graph, source: MemoryWeights::default(), outs: Vec::new(), rng: Rng::with_seed(1) };
        let channels = HEADS.channels();
        let is_poison = |at: usize| at / channels == POISON as usize && at % channels >= 2 * HEADS.key_width;
        let x = layers.embed(channels, |at, noise| if is_poison(at) { f32::NAN } else { 2.0 * noise });
        let [a, b] = [(); 2].map(|()| layers.embed(HEADS.value, |_, noise| 3.0 * noise));
        for _ in 0..2 {
            layers.layer(x, a, b);
        }
        let x = layers.embed(TOKENS, |_, noise| noise);
        let value = layers.graph.add_value(Value::floats("logits", Rows::OUTPUTS, TOKENS));
        layers.push(Op::Select { x, out: value });
        layers.graph.results.push(GraphResult::Logits(LogitRows { value, vocabulary: TOKENS }));
        layers
    }

    fn layer(&mut self, x: ValueId, a: ValueId, b: ValueId) {
        let taps = self.weight(Role::Vector, [HEADS.channels(), 4], |_, noise| noise);
        let store = self.graph.add_store(Store::PerSequence(State::Convolution { heads: HEADS, taps: 4 }));
        let qkv = self.value(HEADS.channels());
        self.push(Op::Convolve { x, taps, store, out: qkv });

        // One head hardly forgets, and one forgets so fast that a chunk's decay is far below the smallest f32.
        let log_rate = self.weight(Role::Vector, [HEADS.value, 1], |head, _| [-6.0, -2.0, 3.0][head]);
        let bias = self.weight(Role::Vector, [HEADS.value, 1], |_, noise| noise);
        let store = self.graph.add_store(Store::PerSequence(State::Delta(HEADS)));
        let out = self.value(HEADS.value * HEADS.value_width);
        self.push(Op::DeltaRule { qkv, a, b, decay: Decay { log_rate, bias }, store, out });
        self.outs.extend([qkv, out]);
    }

    /// `number` gets each element's index, and noise within ±1.
    fn weight(&mut self, role: Role, shape: [usize; 2], number: impl Fn(usize, f32) -> f32) -> WeightId {
        let tensor = Tensor::whole(format!("weight.{}", self.graph.weights.len()), role, shape);
        let numbers: Vec<f32> = (0..shape[0] * shape[1]).map(|at| number(at, 2.0 * self.rng.f32() - 1.0)).collect();
        self.source.insert(tensor.name.clone(), Slab::from_f32(&numbers, shape[1], self.graph.dtype));
        self.graph.add_weight(Weight { name: "weight", parts: vec![tensor], matrices: 1 })
    }

    fn embed(&mut self, width: usize, number: impl Fn(usize, f32) -> f32) -> ValueId {
        let table = self.weight(Role::Table, [TOKENS, width], number);
        let out = self.value(width);
        self.push(Op::Embed { table, first_token: 0, out });
        out
    }

    fn value(&mut self, width: usize) -> ValueId {
        self.graph.add_value(Value::floats("x", Rows::TOKENS, width))
    }

    fn push(&mut self, op: Op) {
        self.graph.nodes.push(Node::new(op, None));
    }

    fn rig(&self, backend: &dyn Backend, rows: usize) -> Rig {
        let extent = Extent { rows, outputs: 80 };
        let plans = vec![Plan::sequential("layers", &self.graph, extent, backend.capabilities())];
        let device = backend.open(Rank::default(), &Notices::new(Duration::ZERO)).unwrap();
        Rig::new(device, Program::new(&self.graph, plans, extent, 80), &self.source, 64, rows / 64).unwrap()
    }
}

fn push(step: &mut Step, tokens: Vec<TokenId>, state: SpanState) {
    let rows = step.tokens.len()..step.tokens.len() + tokens.len();
    step.tokens.extend(&tokens);
    // Nothing here has positions or blocks.
    step.blocks.resize(64, BlockId(0));
    let sampling = Sampling::start(step.spans.len(), tokens, Params::default());
    step.spans.push(Span { state, ..Span::plain(rows, 0, 0..64, sampling) });
}

/// `written` lists the slots that hold a state, and learns of the step's saves.
fn random_step(rng: &mut Rng, lengths: &[usize], written: &mut Vec<SlotId>) -> Step {
    let mut known = written.clone();
    rng.shuffle(&mut known);
    known.truncate(4);
    let starts: Vec<_> = lengths.iter().map(|_| known.get(rng.usize(..5)).copied()).collect();
    let mut free: Vec<_> = (0..Rig::SLOTS).map(SlotId::new).filter(|slot| !known.contains(slot)).collect();
    rng.shuffle(&mut free);

    let mut step = Step::default();
    for (&length, &from) in zip(lengths, &starts) {
        let is_alone = starts.iter().filter(|&&other| other == from).count() == 1;
        let mut own = from.filter(|_| is_alone && rng.bool());
        let mut saves = Vec::new();
        for rows in (1..=length).rev() {
            let odds = if rows == length { 0.8 } else { 1.5 / length as f32 };
            if (length == 1 || rng.f32() < odds)
                && let Some(slot) = own.take().or_else(|| free.pop())
            {
                saves.insert(0, Save { rows, slot });
            }
        }
        written.extend(saves.iter().map(|save| save.slot));
        // A run of one token gives parallel keys.
        let variety = if rng.u8(..4) == 0 { 3 } else { TOKENS as TokenId };
        let mut tokens: Vec<TokenId> = (0..length).map(|_| rng.u32(2..variety)).collect();
        if rng.u8(..10) == 0 {
            tokens[rng.usize(..length)] = POISON;
        }
        push(&mut step, tokens, SpanState { from, saves });
    }
    written.sort_unstable();
    written.dedup();
    step
}

#[test]
fn the_same_holds_with_the_operator_of_cann() {
    emulator::isolated(&[("SOC", SOCS[0]), ("RELEASE", "9.2")], || {
        random_steps_match_the_reference_and_a_nan_stays_in_its_sequence(SOCS[0]);
        assert!(Counters::open().calls("aclnnRecurrentGatedDeltaRule") > 0);
    });
}

fn random_steps_match_the_reference_and_a_nan_stays_in_its_sequence(soc: &str) {
    // In float16 every family composes the rule, and rounds so little that a small mistake shows.
    let (dtype, tolerance) = if soc == SOCS[0] || soc == SOCS[2] { (DType::BF16, 0.03) } else { (DType::F16, 0.005) };
    let layers = Layers::new(dtype);
    let mut npu = layers.rig(&backend(Options::default(), &Topology::SINGLE), ROWS);
    let mut reference = layers.rig(&Reference::new(&Topology::SINGLE), ROWS);
    npu.record(DECODE).unwrap();
    npu.record(PREFILL).unwrap();

    let mut rng = Rng::with_seed(7);
    let mut written = Vec::new();
    let mut spans = [0; 2];
    for number in 0..24 {
        let (shape, lengths): (_, Vec<usize>) = match number % 6 {
            0 => (PREFILL, vec![1, rng.usize(65..140), rng.usize(9..50)]),
            1 => (PREFILL, (0..5).map(|_| rng.usize(2..38)).collect()),
            2 => (PREFILL, (0..4).map(|_| rng.usize(2..10)).collect()),
            // More spans than advance together.
            3 if number < 6 => (PREFILL, vec![2; 70]),
            _ => (DECODE, vec![1; rng.usize(1..8)]),
        };
        let step = random_step(&mut rng, &lengths, &mut written);
        npu.run(step.clone(), shape, rng.bool().then_some(shape)).unwrap();
        reference.run(step.clone(), shape, None).unwrap();

        let rows = step.tokens.len();
        for &out in &layers.outs {
            let found = npu.rows(shape.plan, out, Extent { rows: shape.rows, outputs: 0 }).unwrap();
            let wanted = reference.rows(shape.plan, out, Extent { rows, outputs: 0 }).unwrap();
            assert!(found[rows..].concat().iter().all(|number| number.is_finite()), "padding, in step {number}");
            for span in &step.spans {
                let [found, wanted] = [&found, &wanted].map(|rows| rows[span.rows.clone()].concat());
                let is_poisoned = wanted.iter().any(|number| number.is_nan());
                spans[usize::from(is_poisoned)] += 1;
                let is_close =
                    |(found, wanted): (&f32, &f32)| (found - wanted).abs() <= tolerance * wanted.abs().max(0.5);
                assert!(is_poisoned || zip(&found, &wanted).all(is_close), "step {number}, {out:?}, {span:?}");
            }
        }
    }
    assert!(spans[0] > spans[1] && spans[1] > 8, "sound and poisoned spans: {spans:?}");
}

#[test]
fn a_long_prompt_takes_far_fewer_launches_than_it_has_tokens() {
    for soc in [SOCS[0], SOCS[3]] {
        emulator::isolated(&[("SOC", soc), ("DRY", "2")], || {
            let rows = 2048;
            let mut npu = Layers::new(DType::F16).rig(&backend(Options::default(), &Topology::SINGLE), rows);
            let mut step = Step::default();
            push(&mut step, vec![5; rows], SpanState { from: None, saves: vec![Save { rows, slot: SlotId(0) }] });
            let counters = Counters::open();
            let before = counters.calls("*GetWorkspaceSize");
            npu.run(step, Shape { rows, ..PREFILL }, None).unwrap();
            let per_layer = (counters.calls("*GetWorkspaceSize") - before) as usize / 2;
            assert!(per_layer < rows / 4, "{per_layer}");
        });
    }
}
