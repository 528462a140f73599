//! Compiled programs, run on the reference device, against the graph that they came from.

use fastrand::Rng;
use jumar_actors::Demand;
use jumar_devices::conformance::Rig;
use jumar_devices::reference::MemoryWeights;
use jumar_devices::sampling::{Params, Sampling};
use jumar_devices::{
    BlockId, DType, Extent, LogitRows, Notices, Plan, PlanId, Save, SegmentId, Shape, SlotId, Span, SpanState, Step,
    Stream,
};

use super::*;

const BLOCK_SIZE: usize = 16;

/// For each step, each of three sequences' rows and outputs: chunks of prompts, a step without logits, and decodes.
const SCRIPTS: [[[(usize, usize); 3]; 4]; 2] = [
    [[(1, 1), (5, 0), (7, 2)], [(0, 0), (3, 0), (0, 0)], [(1, 1), (1, 1), (4, 4)], [(1, 1), (1, 1), (1, 1)]],
    [[(2, 1), (0, 0), (0, 0)], [(1, 1), (9, 1), (0, 0)], [(0, 0), (0, 0), (0, 0)], [(1, 1), (0, 0), (0, 0)]],
];

fn steps(replica: usize) -> Vec<Step> {
    let mut rng = Rng::with_seed(replica as u64);
    let prompts: [Vec<u32>; 3] = std::array::from_fn(|_| (0..BLOCK_SIZE).map(|_| rng.u32(..41)).collect());
    let mut positions = [0; 3];
    let step = |spans: [(usize, usize); 3]| {
        let mut step = Step::default();
        for (sequence, (rows, outputs)) in spans.into_iter().enumerate().filter(|(_, (rows, _))| *rows > 0) {
            let position = positions[sequence];
            let row = step.tokens.len();
            let block = step.blocks.len();
            step.tokens.extend(&prompts[sequence][position..position + rows]);
            step.blocks.push(BlockId::new(sequence));
            let sampling = Sampling::start(sequence, prompts[sequence].clone(), Params::default());
            let slot = SlotId::new(sequence);
            let state = SpanState { from: (position > 0).then_some(slot), saves: vec![Save { rows, slot }] };
            let rows = row..row + rows;
            let blocks = block..block + 1;
            positions[sequence] += rows.len();
            step.spans.push(Span { state, outputs, ..Span::plain(rows, position, blocks, sampling) });
        }
        step
    };
    SCRIPTS[replica % 2].map(step).into()
}

/// Any order of the segments that keeps to their streams and events.
fn legal_order(plan: &Plan, rng: &mut Rng) -> Vec<SegmentId> {
    let mut left: Vec<SegmentId> = (0..plan.segments.len()).map(SegmentId::new).collect();
    let mut recorded = Vec::new();
    let mut order = Vec::new();
    while !left.is_empty() {
        let heads = Stream::ALL.map(|stream| left.iter().position(|&id| plan.segment(id).stream == stream));
        let ready = |&at: &usize| plan.segment(left[at]).waits.iter().all(|event| recorded.contains(event));
        let ready: Vec<usize> = heads.into_iter().flatten().filter(ready).collect();
        let id = left.remove(ready[rng.usize(..ready.len())]);
        recorded.extend(plan.segment(id).record);
        order.push(id);
    }
    order
}

/// The logits of a replica's steps, end to end, with each step's segments in a random legal order.
fn logits(mut rig: Rig, replica: usize, seed: u64, shape_of: impl Fn(usize) -> Shape) -> Vec<f32> {
    let mut rng = Rng::with_seed(seed);
    let mut logits = Vec::new();
    for (index, step) in steps(replica).into_iter().enumerate() {
        let shape = shape_of(index);
        let extent = Extent { rows: shape.rows, outputs: step.outputs() };
        let plan = rig.program().plan(shape.plan);
        let result = plan.logits();
        let order = legal_order(plan, &mut rng);
        rig.run_in_order(step, shape, order).unwrap();
        let Some(LogitRows { value, vocabulary }) = result else { continue };
        for row in &rig.rows(shape.plan, value, extent).unwrap() {
            logits.extend(&row[..vocabulary]);
        }
    }
    logits
}

fn rig(backend: &Reference, rank: Rank, program: Program, graph: &Graph) -> Rig {
    let weights = MemoryWeights::random(&graph.weights, DType::BF16, 7);
    Rig::new(backend.open(rank, &Notices::new(std::time::Duration::ZERO)).unwrap(), program, &weights, BLOCK_SIZE, 3)
        .unwrap()
}

fn plain_logits(graph: &Graph, replica: usize) -> Vec<f32> {
    let max_extent = Extent { rows: 18, outputs: 18 };
    let plans = vec![Plan::sequential("plain", graph, max_extent, &cpu_like())];
    let program = Program::new(graph, plans, max_extent, 3);
    let rig = rig(&Reference::new(&Topology::SINGLE), Rank::default(), program, graph);
    let shape_of = |step: usize| Shape { plan: PlanId(0), rows: steps(replica)[step].tokens.len(), decode: false };
    logits(rig, replica, 0, shape_of)
}

/// The logits that each rank ends up with, after `tamper` has had its program.
fn run(graph: &Graph, topology: &Topology, settings: &Settings, seed: u64, tamper: fn(&mut Program)) -> Vec<Vec<f32>> {
    let compiler = Compiler::new(graph, &cpu_like(), topology, settings).unwrap();
    let programs = compiler.compile_all(&Vec::from_iter(topology.local_ranks())).unwrap();
    let backend = &Reference::new(topology);
    let routes = compiler.routes();
    let shape_of = &|step: usize| {
        let demands = (0..topology.replicas).map(|replica| Demand::of(&steps(replica)[step]));
        routes.launch(demands.fold(Demand::NONE, Demand::max)).shape
    };
    std::thread::scope(|scope| {
        let spawn = |(rank, mut program): (Rank, Program)| {
            tamper(&mut program);
            scope.spawn(move || logits(rig(backend, rank, program, graph), rank.replica, seed, shape_of))
        };
        let ranks: Vec<_> = topology.local_ranks().zip(programs).map(spawn).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn bits(logits: &[f32]) -> Vec<u32> {
    logits.iter().map(|logit| logit.to_bits()).collect()
}

/// Within rounding of the plain graph, and the same to the bit with and without fusion, forks and FlashComm.
fn assert_agrees(graph: &Graph, topology: Topology) {
    let eager = run(graph, &topology, &settings(ExecutionMode::Eager, Switch::Off, Switch::Off), 0, |_| {});
    for (rank, found) in topology.local_ranks().zip(&eager) {
        let expected = plain_logits(graph, rank.replica);
        assert_eq!(found.len(), expected.len());
        assert!(found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-3), "{rank} of {topology:?}");
    }
    for (side_streams, flashcomm) in [(Switch::Off, Switch::Off), (Switch::Off, Switch::On), (Switch::On, Switch::On)] {
        let full = run(graph, &topology, &settings(ExecutionMode::Full, side_streams, flashcomm), 1, |_| {});
        assert!(full == eager, "{topology:?} with side streams {side_streams:?} and FlashComm {flashcomm:?}");
    }
}

#[test]
fn every_legal_order_of_every_mode_gives_the_bits_of_the_plain_graph() {
    for graph in [dense(), moe(), biased(), hybrid()] {
        let expected = plain_logits(&graph, 0);
        assert!(expected.iter().all(|logit| logit.is_finite()));
        for mode in [ExecutionMode::Eager, ExecutionMode::DecodeOnly, ExecutionMode::Full] {
            for (seed, side_streams) in (0..12).map(|seed| (seed, if seed == 0 { Switch::Off } else { Switch::On })) {
                let found = run(&graph, &Topology::SINGLE, &settings(mode, side_streams, Switch::Off), seed, |_| {});
                assert!(bits(&found[0]) == bits(&expected), "{mode:?}, seed {seed}");
            }
        }
    }
}

#[test]
fn the_last_stage_ends_with_the_bits_that_one_stage_would() {
    let all_on = settings(ExecutionMode::Full, Switch::On, Switch::On);
    for (graph, whole) in [
        (dense(), topology(1, 1, false)),
        (biased(), topology(2, 1, false)),
        (hybrid(), topology(2, 1, false)),
        (hybrid(), topology(2, 2, true)),
    ] {
        let expected = run(&graph, &whole, &all_on, 1, |_| {});
        for stages in [2, 3] {
            let mut found = run(&graph, &Topology { stages, ..whole.clone() }.on_one_host(), &all_on, 2, |_| {});
            found.retain(|logits| !logits.is_empty());
            assert!(found == expected, "{stages} stages of {whole:?}");
        }
    }
}

#[test]
fn random_orders_expose_a_plan_without_its_joins() {
    let drop_joins = |program: &mut Program| {
        let segments = program.plans.iter_mut().flat_map(|plan| &mut plan.segments);
        for segment in segments.filter(|segment| segment.stream == Stream::Main) {
            segment.waits.clear();
        }
    };
    let graph = dense();
    let settings = settings(ExecutionMode::Full, Switch::On, Switch::Off);
    let found = run(&graph, &Topology::SINGLE, &settings, 1, drop_joins);
    assert!(bits(&found[0]) != bits(&plain_logits(&graph, 0)));
}

#[test]
fn shards_agree_with_one_rank_also_when_they_outnumber_the_kv_heads() {
    for shards in [2, 4, 8] {
        assert_agrees(&dense(), topology(shards, 1, false));
    }
}

#[test]
fn a_bias_is_added_once_whatever_the_split() {
    assert_agrees(&biased(), topology(4, 1, false));
}

#[test]
fn experts_split_by_their_inner_columns_agree_with_one_rank() {
    assert_agrees(&moe(), topology(4, 1, false));
}

#[test]
fn experts_dealt_unevenly_agree_with_one_rank() {
    assert_agrees(&moe(), topology(4, 1, true));
}

#[test]
fn replicas_that_share_experts_keep_their_own_numbers() {
    let experts =
        json!({ "num_experts": 9, "num_experts_per_tok": 2, "moe_intermediate_size": 6, "mlp_only_layers": [2] });
    assert_agrees(&moe(), topology(1, 3, true));
    assert_agrees(&moe(), topology(2, 2, true));
    assert_agrees(&graph("qwen3_moe", experts), topology(2, 2, true));
}

#[test]
fn delta_nets_and_a_shared_expert_agree_with_one_rank_in_every_layout() {
    for (shards, replicas, expert_parallel) in [(4, 1, false), (2, 1, true), (1, 2, true), (2, 2, true)] {
        assert_agrees(&hybrid(), topology(shards, replicas, expert_parallel));
    }
}

#[test]
fn ranks_that_share_the_positions_of_a_kv_head_agree_with_one_that_has_them_all() {
    for (graph, shards, spread) in [(dense(), 4, 2), (biased(), 8, 4), (moe(), 8, 2), (hybrid(), 4, 2)] {
        assert_agrees(&graph, Topology { spread, ..topology(shards, 1, false) });
    }
}

#[test]
fn slices_of_the_rows_agree_with_the_whole() {
    for (graph, shards, spread) in [(dense(), 2, 1), (biased(), 4, 2), (moe(), 2, 1), (moe(), 4, 1), (hybrid(), 4, 2)] {
        assert_agrees(&graph, Topology { row_slices: 2, spread, ..topology(shards, 1, false) });
    }
    assert_agrees(&hybrid(), Topology { row_slices: 2, ..topology(4, 2, true) });
}
