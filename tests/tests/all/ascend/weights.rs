//! Quantised weights in the forms that keep their numbers, and on the releases that lack some operators.

use jumar_devices::ascend::{Ascend, Options};
use jumar_devices::conformance::{self, Rig, Spec};
use jumar_devices::reference::MemoryWeights;
use jumar_devices::sampling::{Params, Sampling};
use jumar_devices::*;
use jumar_tests::emulator::{self, Counters, SOCS};

use super::on;

const fn integers(bits: u8, group: Grouping, zero_points: bool) -> Encoding {
    Encoding::Integer { bits, group, zero_points, input: InputScale::Float }
}

const AWQ: Encoding = integers(4, Grouping::Columns(32), true);

fn backend() -> Ascend {
    Ascend::new(Options { library: Some(emulator::library()), ..Options::default() }, &Topology::SINGLE).unwrap()
}

fn spec(encodings: &[Encoding]) -> Spec {
    let small = Spec { hidden: 64, inner: 64, query_heads: 1, kv_heads: 1, block_size: Some(64), ..Spec::default() };
    Spec { encodings: encodings.into(), dtype: DType::F16, recorded: true, ..small }
}

/// The largest error in any case.
fn worst(spec: &Spec) -> f32 {
    let outcomes = conformance::check(&backend(), &Topology::SINGLE, spec).unwrap();
    assert!(outcomes.iter().all(|outcome| outcome.passed()), "{outcomes:#?}");
    let worst = outcomes.into_iter().map(|outcome| outcome.error.unwrap()).fold(0.0, f32::max);
    println!("{:?}: {worst}", spec.encodings);
    worst
}

/// Rounding to int8 gives several times this.
const FLOAT16_ERROR: f32 = 0.003;

#[test]
fn integers_lose_no_more_than_floats_do() {
    let encodings = [AWQ, integers(4, Grouping::Row, true), integers(8, Grouping::Row, false)];
    on(SOCS[0], || assert!(worst(&spec(&encodings)) < FLOAT16_ERROR));
    emulator::isolated(&[("SOC", SOCS[2]), ("RELEASE", "9.2")], || {
        assert!(worst(&spec(&[AWQ, Encoding::Fp8 { group: Grouping::Row }])) < FLOAT16_ERROR);
    });
    on(SOCS[3], || assert!(worst(&Spec { experts: false, ..spec(&encodings[..2]) }) < FLOAT16_ERROR));
}

#[test]
fn the_950_multiplies_fp8_in_blocks() {
    on(SOCS[2], || {
        worst(&Spec { hidden: 256, inner: 256, recorded: false, ..spec(&[Spec::FP8_BLOCKS]) });
        let counters = Counters::open();
        assert!(counters.calls("aclnnDynamicBlockQuant") > 0 && counters.calls("aclnnDynamicQuant") == 0);
    });
}

#[test]
fn an_older_cann_converts_what_it_has_no_operator_for() {
    emulator::isolated(&[("SOC", SOCS[3]), ("RELEASE", "8.5")], || {
        worst(&Spec { expert_ranges: false, recorded: false, ..spec(&[AWQ]) });
        let counters = Counters::open();
        for operator in ["aclnnWeightQuantBatchMatmulV2", "aclnnQuantGroupedMatmulDequantWeightNZ"] {
            assert_eq!(counters.calls(operator), 0, "{operator}");
        }
    });
}

/// The distance from the exact product, as a share of its length, of one row times a matrix whose scales are
/// multiplied by `scale`. The row is large enough to make up for small scales.
fn product_error(encoding: Encoding, outputs: usize, scale: f32) -> f32 {
    const INPUTS: usize = 64;
    let table = Tensor::whole("table", Role::Table, [1, INPUTS]);
    let matrix = Tensor::whole("matrix", Role::Head, [outputs, INPUTS]);
    let x: Vec<f32> = (0..INPUTS).map(|at| (at % 7) as f32 * 512.0 - 1024.0).collect();
    let mut source = MemoryWeights::default();
    source.insert(table.name.clone(), Slab::from_f32(&x, INPUTS, DType::F16));
    source.insert_random(&matrix, encoding, &mut fastrand::Rng::with_seed(1));
    let mut slab = source.read(&matrix).unwrap();
    slab.scales.iter_mut().for_each(|own| *own *= scale);
    let exact: Vec<f32> =
        slab.to_f32().chunks(INPUTS).map(|row| row.iter().zip(&x).map(|(w, x)| w * x).sum()).collect();
    source.insert(matrix.name.clone(), slab);

    let mut graph = Graph::new(Rope::new(Vec::new()), DType::F16);
    let [table, weight] =
        [table, matrix].map(|part| graph.add_weight(Weight { name: "w", parts: vec![part], matrices: 1 }));
    let [x, out] = [INPUTS, outputs].map(|width| graph.add_value(Value::floats("x", Rows::OUTPUTS, width)));
    graph.nodes.push(Node::new(Op::Embed { table, first_token: 0, out: x }, None));
    graph.nodes.push(Node::new(Op::Matmul { x, weight, bias: None, outs: vec![out] }, None));
    graph.results.push(GraphResult::Logits(LogitRows { value: out, vocabulary: outputs }));

    let ascend = backend();
    let extent = Extent { rows: 1, outputs: 1 };
    let plans = vec![Plan::sequential("product", &graph, extent, ascend.capabilities())];
    let device = ascend.open(Rank::default(), &Notices::new(std::time::Duration::ZERO)).unwrap();
    let mut rig = Rig::new(device, Program::new(&graph, plans, extent, 1), &source, 64, 1).unwrap();
    let sampling = Sampling::start(0, [0], Params::default());
    let span = Span::plain(0..1, 0, 0..1, sampling);
    let step = Step { tokens: vec![0], spans: vec![span], blocks: vec![BlockId(0)], ..Step::default() };
    rig.run(step, Shape { plan: PlanId(0), rows: 1, decode: true }, None).unwrap();
    let found = rig.rows(PlanId(0), out, extent).unwrap().remove(0);
    let off: f32 = found.iter().zip(&exact).map(|(found, exact)| (found - exact).powi(2)).sum();
    (off / exact.iter().map(|exact| exact * exact).sum::<f32>()).sqrt()
}

#[test]
fn a_head_that_is_too_tall_for_one_call_and_of_odd_height_keeps_its_numbers() {
    on(SOCS[0], || assert!(product_error(AWQ, 65_537, 1.0) < FLOAT16_ERROR));
}

#[test]
fn scales_that_float16_cannot_hold_are_not_flushed_to_zero() {
    on(SOCS[0], || assert!(product_error(AWQ, 64, 1e-6) < 0.02));
}
