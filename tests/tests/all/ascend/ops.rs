//! Every op against the reference, in every weight encoding and layout.

use std::time::Duration;

use jumar_devices::ascend::{Ascend, Options};
use jumar_devices::conformance::{self, Rig, Spec};
use jumar_devices::reference::MemoryWeights;
use jumar_devices::sampling::{Logits, Params, Sampler, Sampling, Tokens};
use jumar_devices::*;
use jumar_tests::emulator::{self, Counters, SOCS};

use super::{on, on_every_family};

on_every_family!(walked_and_replayed_ops_match_the_reference, quantised_weights_match_the_reference);

const fn int8(input: InputScale) -> Encoding {
    Encoding::Integer { bits: 8, group: Grouping::Row, zero_points: false, input }
}

fn spec(soc: &str) -> Spec {
    Spec {
        hidden: 128,
        inner: 64,
        query_heads: 2,
        kv_heads: 1,
        block_size: Some(64),
        expert_ranges: soc != SOCS[3],
        ..Spec::default()
    }
}

fn backend(options: Options, topology: &Topology) -> Ascend {
    Ascend::new(Options { library: Some(emulator::library()), ..options }, topology).unwrap()
}

#[track_caller]
fn assert_conforms(options: Options, topology: &Topology, spec: &Spec, tolerance: f32) {
    let outcomes = conformance::check(&backend(options, topology), topology, spec).unwrap();
    let failed: Vec<_> =
        outcomes.iter().filter(|outcome| !matches!(outcome.error, Ok(error) if error <= tolerance)).collect();
    assert!(failed.is_empty() && outcomes.len() > 10, "{failed:#?}");
}

fn walked_and_replayed_ops_match_the_reference(soc: &str) {
    assert_conforms(Options::default(), &Topology::SINGLE, &spec(soc), 0.015);
    let pair = Topology { shards: 2, ..Topology::SINGLE };
    let tiled = Options { nz: Some(true), ..Options::default() };
    assert_conforms(tiled, &pair, &Spec { recorded: true, dtype: DType::F16, ..spec(soc) }, 0.003);
}

fn quantised_weights_match_the_reference(soc: &str) {
    let encodings = vec![
        int8(InputScale::Dynamic),
        int8(Spec::STATIC_INPUT),
        Encoding::Integer { bits: 4, group: Grouping::Columns(32), zero_points: true, input: InputScale::Dynamic },
        Encoding::Fp8 { group: Grouping::Columns(32) },
    ];
    // A3 is A2 to the back end, so it takes the other type.
    let dtype = if soc == SOCS[1] { DType::F16 } else { DType::BF16 };
    assert_conforms(Options::default(), &Topology::SINGLE, &Spec { encodings, dtype, ..spec(soc) }, 0.03);
    let counters = Counters::open();
    let experts = if soc == SOCS[3] { "aclnnQuantGroupedMatmulDequantWeightNZ" } else { "aclnnGroupedMatmulWeightNz" };
    for operator in ["aclnnQuantMatmulWeightNz", "aclnnDynamicQuant", "aclnnAscendQuantV3", experts] {
        assert!(counters.calls(operator) > 0, "{operator} never ran");
    }
}

#[test]
fn int8_weights_also_run_in_the_plain_layout() {
    on(SOCS[0], || {
        let spec = Spec { encodings: vec![int8(InputScale::Dynamic), int8(Spec::STATIC_INPUT)], ..spec(SOCS[0]) };
        assert_conforms(Options { nz: Some(false), ..Options::default() }, &Topology::SINGLE, &spec, 0.03);
        assert_eq!(Counters::open().calls("*WeightNz"), 0);
    });
}

#[test]
fn collectives_run_on_a_grid_of_ranks() {
    on(SOCS[0], || {
        let grid = Topology { shards: 2, replicas: 2, expert_parallel: true, local_replicas: 0..2 };
        assert_conforms(Options::default(), &grid, &Spec { experts: false, ..spec(SOCS[0]) }, 0.015);
    });
}

#[test]
fn the_310p_attends_with_narrow_heads() {
    on(SOCS[3], || {
        let spec = Spec { head_dim: 64, block_size: Some(128), experts: false, recorded: true, ..spec(SOCS[3]) };
        assert_conforms(Options::default(), &Topology::SINGLE, &spec, 0.003);
    });
}

/// The back end, asking for the fused ops that it would rather not have.
struct FusingAll(Ascend, Capabilities);

impl Backend for FusingAll {
    fn describe(&self) -> String {
        self.0.describe()
    }

    fn capabilities(&self) -> &Capabilities {
        &self.1
    }

    fn open(&self, rank: Rank, rendezvous: &dyn Rendezvous) -> Result<Box<dyn Device>> {
        self.0.open(rank, rendezvous)
    }
}

#[test]
fn fused_ops_without_an_operator_run_as_their_parts() {
    on(SOCS[0], || {
        let ascend = backend(Options::default(), &Topology::SINGLE);
        let capabilities = Capabilities { fusions: Fusions::ALL, ..ascend.capabilities().clone() };
        let outcomes = conformance::check(&FusingAll(ascend, capabilities), &Topology::SINGLE, &spec(SOCS[0])).unwrap();
        assert!(outcomes.iter().any(|outcome| outcome.case.starts_with("grouped_matmul_swiglu")));
        assert!(outcomes.iter().all(|outcome| outcome.passed()), "{outcomes:#?}");
    });
}

/// Samples one step of a model whose logits are the rows of `table`, with a sequence for each row.
fn sample_rows(table: &[[f32; 256]], params: &Params) -> Vec<SpanOutput> {
    let rope = Rope { frequencies: Vec::new(), scale: 1.0 };
    let mut graph = Graph::new(rope, DType::F16);
    let tensor = Tensor::whole("logits", Role::Table, [table.len(), 256]);
    let mut source = MemoryWeights::default();
    source.insert(tensor.name.clone(), Slab::from_f32(table.as_flattened(), 256, DType::F16));
    let weight = graph.add_weight(Weight { name: "logits", parts: vec![tensor], matrices: 1 });
    let value = graph.add_value(Value::floats("logits", Rows::OUTPUTS, 256));
    graph.nodes.push(Node::new(Op::Embed { table: weight, first_token: 0, out: value }, None));
    graph.results.push(GraphResult::Logits(LogitRows { value, vocabulary: 256 }));

    let ascend = backend(Options::default(), &Topology::SINGLE);
    let rows = table.len();
    let max_extent = Extent { rows, outputs: rows };
    let plans = vec![Plan::sequential("logits", &graph, max_extent, ascend.capabilities())];
    let program = Program::new(&graph, plans, max_extent, rows);
    let device = ascend.open(Rank::default(), &Notices::new(Duration::ZERO)).unwrap();
    let span = |row: usize| {
        let sampling = Sampling::start(row, [row as u32], params.clone());
        Span {
            rows: row..row + 1,
            position: 0,
            blocks: 0..1,
            state: SpanState::default(),
            outputs: 1,
            pending: false,
            sampling,
        }
    };
    let step = Step {
        tokens: (0..rows as u32).collect(),
        spans: (0..rows).map(span).collect(),
        blocks: vec![BlockId(0)],
        ..Step::default()
    };
    let mut rig = Rig::new(device, program, &source, 64, 1).unwrap();
    rig.run(step, Shape { plan: PlanId(0), rows, decode: true }, None).unwrap().spans
}

#[test]
fn ties_beyond_the_candidates_can_still_be_drawn() {
    on(SOCS[0], || {
        let params = Params { temperature: 1.0, top_k: 2, ..Params::default() };
        let row = std::array::from_fn(|token| if token < 200 { 1.0 } else { 0.0 });
        let draws = (0..8).map(|seed| {
            let params = Params { seed, ..params.clone() };
            let mut sampler = Sampler::new(Tokens::new([0].into()));
            let whole = sampler.sample(&params, 1, Logits::Full(&mut row.clone()), None).unwrap().token;
            assert_eq!(sample_rows(&[row], &params)[0].as_ref().unwrap().sampled()[0].token, whole);
            whole
        });
        assert!(draws.max().unwrap() >= 64, "no draw was beyond the candidates");
    });
}

#[test]
fn an_overflow_fails_its_own_sequence_and_no_other() {
    on(SOCS[3], || {
        let sound: [f32; 256] = std::array::from_fn(|token| token as f32);
        let mut table = [sound; 3];
        table[0][9] = f32::NAN;
        table[2][9] = f32::INFINITY;
        for logprobs in [None, Some(0)] {
            let spans = sample_rows(&table, &Params { logprobs, ..Params::default() });
            assert_eq!(spans[1].as_ref().unwrap().sampled()[0].token, 255);
            assert!(
                [0, 2].iter().all(|&row| spans[row].as_ref().is_err_and(|error| error.to_string().contains("float16"))),
                "{spans:?}"
            );
        }
    });
}
