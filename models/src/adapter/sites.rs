//! Where in a model's graph an adapter's modules are.

use std::collections::BTreeMap;

use jumar_devices::{Op, Rescaling, Tensor};

use crate::Result;
use crate::builder::Blueprint;
use crate::error::bail;

/// vLLM's names for the modules that it joins.
const JOINED: [(&str, &[&str]); 4] = [
    ("qkv_proj", &["q_proj", "k_proj", "v_proj"]),
    ("gate_up_proj", &["gate_proj", "up_proj"]),
    ("in_proj_qkvz", &["in_proj_qkv", "in_proj_z"]),
    ("in_proj_ba", &["in_proj_b", "in_proj_a"]),
];

/// A linear module of the checkpoint.
pub(super) struct Module {
    /// `[outputs, inputs]`.
    pub shape: [usize; 2],
    /// The graph's tensors that it holds: itself, or its views.
    pub sites: Vec<Site>,
    /// The user lets adapters change it.
    pub allowed: bool,
}

pub(super) struct Site {
    pub tensor: Tensor,
    /// The module's row behind each of the tensor's, unless they are the same.
    rows: Option<Vec<usize>>,
    pub rescaling: Rescaling,
}

/// The projections of the layers, by name. The routers and the experts are left out, since their rows may be those of
/// other replicas. Only the modules whose names end in one of `allowed` may be changed.
pub(super) fn modules(blueprint: &Blueprint, allowed: Option<&[String]>) -> Result<BTreeMap<String, Module>> {
    let Blueprint { graph, views, .. } = blueprint;
    let mut modules = BTreeMap::new();
    for node in graph.nodes.iter().filter(|node| node.layer.is_some() && !node.routed) {
        let Op::Matmul { weight, .. } = node.op else { continue };
        for tensor in &graph.weight(weight).parts {
            let stored = views.stored(tensor);
            let name = stored.name.trim_end_matches(".weight");
            let allowed = allowed.is_none_or(|endings| endings.iter().any(|ending| ends_in(name, ending)));
            let module = Module { shape: stored.shape, sites: Vec::new(), allowed };
            let site =
                Site { tensor: tensor.clone(), rows: views.stored_rows(tensor), rescaling: Rescaling::default() };
            modules.entry(name.to_owned()).or_insert(module).sites.push(site);
        }
    }
    let is_idle = |ending: &&String| !modules.keys().any(|name| ends_in(name, ending));
    if let Some(ending) = allowed.into_iter().flatten().find(is_idle) {
        bail!("--lora-target-modules has {ending:?}, but adapters can change only this model's {}", kinds(&modules));
    }
    Ok(modules)
}

/// The last words of the modules' names, as a list.
pub(super) fn kinds(modules: &BTreeMap<String, Module>) -> String {
    let mut kinds: Vec<&str> = modules.keys().filter_map(|name| name.rsplit('.').next()).collect();
    kinds.sort_unstable();
    kinds.dedup();
    kinds.join(", ")
}

fn ends_in(module: &str, ending: &str) -> bool {
    let joined = JOINED.iter().find(|(name, _)| *name == ending).map_or(&[][..], |(_, parts)| parts);
    joined
        .iter()
        .chain([&ending])
        .any(|end| module.strip_suffix(end).is_some_and(|rest| rest.is_empty() || rest.ends_with('.')))
}

impl Site {
    /// The two factors of a [`Change`](jumar_devices::Change) to this tensor as it is loaded, from peft's `a`
    /// (`[rank, inputs]`) and `b` (`[outputs, rank]`) for the module as it is stored.
    pub fn factors(&self, a: &[f32], b: &[f32], scale: f32) -> [Vec<f32>; 2] {
        let [outputs, inputs] = self.tensor.shape;
        let rank = a.len() / inputs;
        let down = a.iter().enumerate().map(|(at, a)| a * self.rescaling.of_column(at % inputs));
        let up = (0..rank * outputs).map(|at| {
            let output = at % outputs;
            let row = self.rows.as_ref().map_or(output, |rows| rows[output]);
            b[row * rank + at / outputs] * scale * self.rescaling.of_row(output)
        });
        [down.collect(), up.collect()]
    }
}
