//! What each pass leaves in a plan.

use jumar_devices::{Fusions, Group, Node, Op, Plan, RowBase, Rows, Stream};

use super::*;

const MODES: [ExecutionMode; 3] = [ExecutionMode::Eager, ExecutionMode::DecodeOnly, ExecutionMode::Full];

/// The decode plan and the prefill plan of the smallest steps.
fn plans(graph: &Graph, capabilities: &Capabilities, topology: &Topology, settings: &Settings) -> [Plan; 2] {
    let routes = Compiler::new(graph, capabilities, topology, settings).unwrap().routes();
    let program = first_rank(graph, capabilities, topology, settings);
    [routes.decode[0], routes.prefill[0]].map(|route| program.plan(route.plan).clone())
}

fn ops(plan: &Plan, layer: usize) -> String {
    let names = plan.nodes.iter().filter(|node| node.layer == Some(layer)).map(|node| node.op.name());
    names.collect::<Vec<_>>().join(" ")
}

fn uses(plan: &Plan, stream: Stream) -> bool {
    plan.segments.iter().any(|segment| segment.stream == stream)
}

fn refusal(graph: &Graph, topology: Topology) -> String {
    Compiler::new(graph, &cpu_like(), &topology, &Settings::default()).unwrap_err().to_string()
}

#[test]
fn a_fused_layer_has_only_the_fusions_that_the_device_offers() {
    let layer = |graph: Graph, fusions| {
        let capabilities = Capabilities { fusions, ..cpu_like() };
        ops(&plans(&graph, &capabilities, &Topology::SINGLE, &Settings::default())[0], 1)
    };
    let attention = "add_rms_norm matmul norm_rope_kv_write attention matmul add_rms_norm";
    assert_eq!(layer(dense(), Fusions::ALL), format!("{attention} matmul_swiglu matmul"));
    assert_eq!(layer(biased(), Fusions::ALL), format!("{attention} matmul swiglu matmul"));
    assert_eq!(
        layer(moe(), Fusions::ALL),
        format!("{attention} matmul route dispatch grouped_matmul_swiglu grouped_matmul combine")
    );
    assert_eq!(
        layer(dense(), Fusions::default()),
        "rms_norm matmul rms_norm rms_norm rope kv_write attention matmul add rms_norm matmul swiglu matmul add"
    );
}

#[test]
fn each_mode_fuses_its_own_steps() {
    let fused = MODES.map(|mode| {
        let plans = plans(&dense(), &cpu_like(), &Topology::SINGLE, &settings(mode, Switch::Off, Switch::Off));
        plans.map(|plan| ops(&plan, 1).contains("add_rms_norm"))
    });
    assert_eq!(fused, [[false, false], [true, false], [true, true]]);
}

#[test]
fn a_forced_fork_survives_every_mode_and_takes_three_segments_a_layer() {
    for (graph, mode) in [dense(), moe()].iter().flat_map(|graph| MODES.map(|mode| (graph, mode))) {
        let mut settings = settings(mode, Switch::On, Switch::Off);
        settings.execution.prefetch = Switch::Off;
        for plan in plans(graph, &cpu_like(), &Topology::SINGLE, &settings) {
            assert_eq!((plan.segments.len(), plan.events), (3 * 3 + 1, 3 * 2));
            let norm = |segment: usize| match &plan.nodes[plan.segments[segment].nodes.clone()] {
                [Node { op: Op::RmsNorm { x, .. }, .. }] => (plan.segments[segment].stream, plan.value(*x).name),
                other => panic!("{other:?}"),
            };
            assert_eq!([norm(1), norm(2)], [(Stream::Alternate, "q"), (Stream::Main, "k")]);
        }
    }
}

#[test]
fn auto_uses_side_streams_only_in_recordings_on_a_device_where_they_pay() {
    let streams = |capabilities: Capabilities, mode| {
        let plans = plans(&dense(), &capabilities, &Topology::SINGLE, &settings(mode, Switch::Auto, Switch::Off));
        plans.map(|plan| (uses(&plan, Stream::Alternate), uses(&plan, Stream::Prefetch)))
    };
    assert_eq!(streams(npu_like(), ExecutionMode::Full), [(true, true), (true, false)]);
    assert_eq!(streams(npu_like(), ExecutionMode::DecodeOnly), [(true, true), (false, false)]);
    assert_eq!(streams(npu_like(), ExecutionMode::Eager), [(false, false); 2]);
    assert_eq!(streams(cpu_like(), ExecutionMode::Full), [(false, false); 2]);
    assert_eq!(streams(Capabilities { cache_bytes: 0, ..npu_like() }, ExecutionMode::Full), [(true, false); 2]);
}

#[test]
fn prefetches_start_with_the_fork_and_name_the_weights_in_order_of_use() {
    let prefetches = |graph: Graph| {
        let [plan, _] = plans(&graph, &npu_like(), &Topology::SINGLE, &Settings::default());
        assert_eq!(plan.events, 3 * 2 + 1, "a prefetch needs no event of its own but the last join");
        let segments = plan.segments.iter().filter(|segment| segment.stream == Stream::Prefetch);
        let tensor = |op: &Op| match op {
            Op::Prefetch { weight } => graph.weight(*weight).parts[0].name.replace("model.layers.", ""),
            other => panic!("{other:?}"),
        };
        let names = segments.map(|segment| plan.nodes[segment.nodes.clone()].iter().map(|node| tensor(&node.op)));
        names.map(|names| names.collect::<Vec<_>>().join(" ").replace(".weight", "")).collect::<Vec<_>>()
    };
    assert_eq!(prefetches(dense())[1], "1.mlp.gate_proj 1.mlp.down_proj");
    assert_eq!(prefetches(moe()), ["0.mlp.gate 1.self_attn.q_proj", "1.mlp.gate 2.self_attn.q_proj", "2.mlp.gate"]);
}

#[test]
fn prefill_runs_the_last_layer_only_for_rows_with_logits_unless_replicas_exchange_them() {
    let last_rows = |topology: Topology| {
        plans(&moe(), &cpu_like(), &topology, &Settings::default()).map(|plan| {
            let projected = plan.values.iter().rfind(|value| value.name == "o").unwrap();
            projected.rows.base
        })
    };
    assert_eq!(last_rows(Topology::SINGLE), [RowBase::Tokens, RowBase::Outputs]);
    assert_eq!(last_rows(topology(2, 1, true)), [RowBase::Tokens, RowBase::Outputs]);
    assert_eq!(last_rows(topology(2, 2, true)), [RowBase::Tokens, RowBase::Tokens]);
}

#[test]
fn flashcomm_norms_a_slice_between_the_halves_of_each_all_reduce() {
    let settings = settings(ExecutionMode::Full, Switch::Off, Switch::On);
    let [_, plan] = plans(&dense(), &cpu_like(), &topology(4, 1, false), &settings);
    assert_eq!(plan.row_multiple, 4);
    assert_eq!(
        ops(&plan, 1),
        "add_rms_norm all_gather matmul norm_rope_kv_write attention matmul reduce_scatter \
         add_rms_norm all_gather matmul_swiglu matmul reduce_scatter"
    );
}

#[test]
fn a_delta_net_has_one_matmul_before_it_and_a_shared_expert_costs_no_exchange() {
    let settings = settings(ExecutionMode::Full, Switch::Off, Switch::Off);
    let [plan, _] = plans(&hybrid(), &cpu_like(), &topology(2, 1, true), &settings);
    assert_eq!(
        ops(&plan, 2),
        "add_rms_norm matmul convolve delta_rule rms_norm gate matmul all_reduce add_rms_norm \
         matmul matmul_swiglu matmul gate matmul route dispatch grouped_matmul_swiglu grouped_matmul combine add \
         all_reduce add"
    );
}

#[test]
fn replicas_exchange_nothing_unless_they_share_experts() {
    let joins_replicas = |expert_parallel| {
        let [plan, _] = plans(&moe(), &cpu_like(), &topology(2, 2, expert_parallel), &Settings::default());
        plan.nodes.iter().filter(|node| matches!(node.op, Op::Collective { group: Group::Replicas, .. })).count()
    };
    assert_eq!([joins_replicas(false), joins_replicas(true)], [0, 3 * 2]);
}

#[test]
fn the_arena_does_not_grow_with_depth() {
    let arena = |layers: usize| {
        let graph = graph("qwen3", json!({ "num_hidden_layers": layers }));
        first_rank(&graph, &npu_like(), &Topology::SINGLE, &Settings::default()).arena_bytes()
    };
    assert_eq!(arena(40), arena(4));
}

#[test]
fn a_size_that_does_not_divide_the_heads_is_refused_with_those_that_do() {
    assert_eq!(
        refusal(&dense(), topology(3, 1, false)),
        "a tensor-parallel size of 3 does not divide the model's 8 attention heads and 2 KV heads; \
         the sizes that work are 1, 2, 4, 8"
    );
    let awkward = graph("qwen3", json!({ "num_attention_heads": 12, "num_key_value_heads": 3 }));
    assert!(refusal(&awkward, topology(2, 1, false)).ends_with("are 1, 3, 6, 12"));
    assert_eq!(
        refusal(&hybrid(), topology(8, 1, false)),
        "a tensor-parallel size of 8 does not divide the model's 4 linear-attention key heads and 8 attention heads and \
         2 KV heads; the sizes that work are 1, 2, 4"
    );
    let narrow = graph("qwen3", json!({ "intermediate_size": 3 }));
    assert!(refusal(&narrow, topology(4, 1, false)).ends_with("narrowest MLP; the sizes that work are 1, 2"));
    assert!(refusal(&dense(), topology(0, 1, false)).contains("at least 1"));
}

#[test]
fn more_ranks_than_experts_are_refused() {
    assert!(refusal(&moe(), topology(2, 5, true)).contains("has 9 for 2 x 5 ranks"));
}

#[test]
fn prefill_context_parallelism_runs_the_mlps_on_a_slice_of_the_rows_without_a_collective() {
    let mut settings = Settings::default();
    settings.parallel.prefill_context_parallel = 2;
    let [decode, prefill] =
        plans(&dense(), &cpu_like(), &Topology { row_slices: 2, ..topology(2, 1, false) }, &settings);
    let mlp_rows = |plan: &Plan| {
        let inputs = plan.nodes.iter().filter_map(|node| match node.op {
            Op::MatmulSwiGlu { x, .. } => Some(plan.value(x).rows),
            _ => None,
        });
        Vec::from_iter(inputs)
    };
    assert_eq!(mlp_rows(&decode), [Rows::TOKENS; 3]);
    assert_eq!(mlp_rows(&prefill), [Rows::TOKENS.over(2), Rows::TOKENS.over(2), Rows::OUTPUTS]);
    let sums = decode.nodes.iter().filter(|node| node.op.name() == "all_reduce");
    assert_eq!(sums.count(), 1 + 3, "one after the embedding, and one after each attention");
}
