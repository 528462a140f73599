//! What an NPU's self-check must cover for one model.

use jumar_devices::conformance::Spec;
use jumar_devices::{DeltaHeads, Encoding, Graph, Grouping, Heads, Op, Purpose, Rope, State, Topology, WeightSource};

use crate::{Error, ExecutionMode, Result, Settings};

/// Small matrices, but the model's own heads, types and features.
pub(super) fn spec_for(
    graph: &Graph,
    weights: &dyn WeightSource,
    topology: &Topology,
    settings: &Settings,
) -> Result<Spec> {
    let defaults = Spec::default();
    let mut encodings = Vec::new();
    for weight in &graph.weights {
        let mut encoding = weights.encoding(&weight.parts[0])?;
        match &mut encoding {
            Encoding::Float(_) => continue,
            // Short enough for every matrix to have several.
            Encoding::Integer { group: Grouping::Columns(group), .. } => *group = (*group).min(defaults.inner / 2),
            Encoding::Fp8 { group: Grouping::Columns(group) } => *group = (*group).min(defaults.inner),
            _ => {}
        }
        // A calibrated scale suits only the inputs that it was calibrated on.
        if let Encoding::Integer { input: input @ jumar_devices::InputScale::Static { .. }, .. } = &mut encoding {
            *input = Spec::STATIC_INPUT;
        }
        if !encodings.contains(&encoding) {
            encodings.push(encoding);
        }
    }
    let Some(&heads) = Heads::distinct(&graph.stores).first() else {
        return Err(Error::Startup("an NPU's self-check covers only models with attention".into()));
    };
    let experts = graph.nodes.iter().any(|node| matches!(node.op, Op::Route { .. }));
    let convolution = graph.stores.iter().find_map(|store| match store.state()? {
        State::Convolution { heads, taps } => Some((heads, taps)),
        State::Delta(_) => None,
    });
    Ok(Spec {
        delta_heads: convolution.map(|(heads, _)| DeltaHeads { key: 2, value: 2 * heads.group(), ..heads }),
        taps: convolution.map_or(defaults.taps, |(_, taps)| taps),
        tower_head_dim: graph.tower.as_ref().map(|tower| tower.heads.width),
        dtype: graph.dtype,
        encodings,
        block_size: settings.cache.block_size,
        recorded: settings.execution.mode != ExecutionMode::Eager,
        experts,
        adapters: graph.adapters.is_some(),
        expert_ranges: topology.expert_parallel && topology.shards * topology.replicas > 1,
        ..with_attention(defaults.clone(), heads, &graph.rope, topology)
    })
}

fn with_attention(spec: Spec, heads: Heads, rope: &Rope, topology: &Topology) -> Spec {
    let own_kv_heads = heads.kv.div_ceil(topology.shards);
    let kv_heads = own_kv_heads.min(2);
    // Whether a rank's heads are grouped decides which operator attends.
    let is_grouped = heads.query / topology.shards > own_kv_heads || topology.spread > 1;
    let query_heads = if is_grouped { 2 * kv_heads } else { kv_heads };
    Spec { query_heads, kv_heads, head_dim: heads.width, rope_width: Some(rope.width()), ..spec }
}

/// For a drafter whose attention is unlike the model's, which `spec` checks.
pub(super) fn drafters_spec(graph: &Graph, spec: &Spec, topology: &Topology) -> Option<Spec> {
    let draft = graph.subgraphs.iter().find(|subgraph| subgraph.purpose == Purpose::Draft)?;
    let heads = *Heads::distinct(&graph.stores).last()?;
    let own = with_attention(spec.clone(), heads, &draft.rope, topology);
    let attention = |spec: &Spec| (spec.query_heads, spec.kv_heads, spec.head_dim, spec.rope_width);
    let rest_is_checked =
        Spec { delta_heads: None, encodings: Vec::new(), experts: false, expert_ranges: false, ..own };
    (attention(&rest_is_checked) != attention(spec)).then_some(rest_is_checked)
}
