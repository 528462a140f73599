//! A model compiled for a device and a layout of ranks.

use std::sync::{Arc, LazyLock};

use fastrand::Rng;
use jumar::internals::Compiler;
use jumar::{ExecutionMode, PromptLookup, SchedulingPolicy, Settings, Switch};
use jumar_actors::Routes;
use jumar_devices::reference::Reference;
use jumar_devices::{AdapterRoom, Backend, Capabilities, Fusions, Graph, Program, Topology};
use jumar_models::{Model, OpenOptions, Task};

use crate::model::Layers;

pub static DENSE: LazyLock<Graph> = LazyLock::new(|| fixture("qwen3", Task::Generate));
pub static MOE: LazyLock<Graph> = LazyLock::new(|| fixture("qwen3-moe", Task::Generate));
static POOLING_DENSE: LazyLock<Graph> = LazyLock::new(|| fixture("qwen3", Task::Embed));
static POOLING_MOE: LazyLock<Graph> = LazyLock::new(|| fixture("qwen3-moe", Task::Embed));
static HYBRID_DENSE: LazyLock<Graph> = LazyLock::new(|| hybrid(vec![0, 1, 2], Task::Generate));
static HYBRID_MOE: LazyLock<Graph> = LazyLock::new(|| hybrid(vec![1], Task::Generate));
static POOLING_HYBRID: LazyLock<Graph> = LazyLock::new(|| hybrid(vec![1], Task::Embed));

fn fixture(name: &str, task: Task) -> Graph {
    open(name, OpenOptions { task, ..OpenOptions::default() })
}

/// It has heads for four ranks, and a delta net on either side of its attention.
fn hybrid(layers_without_experts: Vec<usize>, task: Task) -> Graph {
    let overrides = [
        ("num_hidden_layers", 3.into()),
        ("layer_types", ["linear_attention", "full_attention", "linear_attention"].into()),
        ("mlp_only_layers", layers_without_experts.into()),
        ("num_attention_heads", 4.into()),
        ("linear_num_key_heads", 4.into()),
    ];
    let hf_overrides = overrides.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
    open("hybrid/qwen3-next", OpenOptions { task, hf_overrides, ..OpenOptions::default() })
}

fn open(name: &str, options: OpenOptions) -> Graph {
    let folder = format!("{}/../fixtures/{name}", env!("CARGO_MANIFEST_DIR"));
    Model::open(&folder, &OpenOptions { config_only: true, ..options }).expect("the fixture opens").graph()
}

pub struct Deployment {
    pub layers: Layers,
    pub topology: Topology,
    pub capabilities: Capabilities,
    pub settings: Settings,
    pub routes: Routes,
    /// By rank, replica after replica.
    pub programs: Vec<Arc<Program>>,
    /// One with all layers.
    pub whole: Program,
}

impl Deployment {
    pub fn new(graph: &Graph, capabilities: Capabilities, topology: Topology, settings: Settings) -> Self {
        let compiler = Compiler::new(graph, &capabilities, &topology, &settings).unwrap();
        let programs = compiler.compile_all(&Vec::from_iter(topology.local_ranks())).unwrap();
        let whole = compiler.whole().unwrap();
        let routes = compiler.routes();
        let programs = programs.into_iter().map(Arc::new).collect();
        Self { layers: Layers::of(graph), topology, capabilities, settings, routes, programs, whole }
    }

    /// Whether its model gives pooled rows, and no tokens.
    pub fn pools(&self) -> bool {
        self.whole.plans[0].pooled().is_some()
    }

    pub fn random(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(!seed);
        let (shards, replicas) = pick(rng, [(1, 1), (1, 1), (1, 1), (2, 1), (4, 1), (1, 2), (1, 2), (1, 3), (2, 2)]);
        let expert_parallel = rng.bool();
        let pools = seed % 10 == 9;
        let has_state = seed % 7 < 3;
        let (dense, moe) = match (has_state, pools) {
            (false, false) => (&DENSE, &MOE),
            (false, true) => (&POOLING_DENSE, &POOLING_MOE),
            (true, false) => (&HYBRID_DENSE, &HYBRID_MOE),
            (true, true) => (&POOLING_HYBRID, &POOLING_HYBRID),
        };
        let graph = if expert_parallel || rng.bool() { moe } else { dense };
        let stages = if seed % 11 < 3 { rng.usize(2..=graph.layers()) } else { 1 };
        let topology = Topology { shards, stages, replicas, expert_parallel, ..Topology::SINGLE }.on_one_host();
        let capabilities = Capabilities {
            fusions: Fusions { add_norm: rng.bool(), norm_rope_kv_write: rng.bool(), matmul_swiglu: rng.bool() },
            side_streams_pay: rng.bool(),
            fixed_shapes: rng.bool(),
            piece_budget: rng.bool().then(|| rng.usize(..8)),
            // Only the rank that samples has a token in time.
            chains_steps: shards == 1 && rng.u8(..4) > 0,
            ..Reference::new(&topology).capabilities().clone()
        };

        let switch = |rng: &mut Rng| pick(rng, [Switch::Auto, Switch::On, Switch::Off]);
        let mut settings = Settings::default();
        settings.execution.mode = pick(rng, [ExecutionMode::Eager, ExecutionMode::DecodeOnly, ExecutionMode::Full]);
        settings.execution.batch_buckets = rng.bool().then(|| vec![rng.usize(1..4), rng.usize(1..9)]);
        settings.execution.multi_stream = switch(rng);
        settings.execution.prefetch = switch(rng);
        settings.parallel.flashcomm = switch(rng);
        settings.parallel.flashcomm_threshold = rng.usize(..12);
        settings.scheduling.max_sequences = pick(rng, [1, 2, 3, 5, 8, 16]);
        settings.scheduling.max_step_tokens = Some(pick(rng, [1, 3, 7, 12, 20, 40, 100]));
        settings.scheduling.max_chunk_tokens = (rng.u8(..4) == 0).then(|| rng.usize(1..9));
        settings.scheduling.policy =
            pick(rng, [SchedulingPolicy::Auto, SchedulingPolicy::Fcfs, SchedulingPolicy::Priority]);
        let mut lookup = PromptLookup::default();
        lookup.draft_tokens = rng.usize(1..6);
        settings.scheduling.prompt_lookup = (rng.u8(..3) == 0 && !pools).then_some(lookup);
        let adapters = (rng.u8(..3) == 0).then(|| adapter_room(graph, rng.usize(1..=3)));
        Self::new(&Graph { adapters, ..Graph::clone(graph) }, capabilities, topology, settings)
    }
}

/// For adapters that change every projection of the layers but the routed ones.
fn adapter_room(graph: &Graph, slots: usize) -> AdapterRoom {
    let nodes = graph.nodes.iter().filter(|node| node.layer.is_some() && !node.routed);
    let weights = nodes.filter_map(|node| node.op.factors()).map(|factors| graph.weight(factors.weight));
    AdapterRoom {
        slots,
        rank: 1,
        tensors: weights.flat_map(|weight| &weight.parts).map(|part| part.name.clone()).collect(),
    }
}

pub fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}
