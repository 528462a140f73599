//! Checkpoints in every form give the numbers of transformers, and bad ones are refused by name.

mod adapters;
mod bad_input;
mod forms;
mod four_bits;
mod gguf;
mod hybrid;
mod quantized;
mod range;
mod rerankers;
mod served;
pub(crate) mod tensors;
mod tokenizers;
mod vision;

use std::path::Path;
use std::time::Duration;

use jumar_devices::conformance::Rig;
use jumar_devices::reference::Reference;
use jumar_devices::sampling::{Params, Sampling};
use jumar_devices::{Backend, BlockId, Extent, Notices, Plan, PlanId, Program, Shape, Span, Step, Topology};
use jumar_models::{Model, OpenOptions};
use serde_json::Value;

fn open(folder: &Path, options: &OpenOptions) -> jumar_models::Result<Model> {
    Model::open(folder.to_str().unwrap(), options)
}

fn overriding(overrides: Value) -> OpenOptions {
    OpenOptions { hf_overrides: overrides.as_object().unwrap().clone(), ..OpenOptions::default() }
}

fn quantizing(name: &str) -> OpenOptions {
    OpenOptions { quantization: Some(name.into()), ..OpenOptions::default() }
}

/// Runs `prompt` on the reference device, and gives the rows of the last value that is called `name`.
fn reference_rows(model: &Model, prompt: &[u32], name: &str) -> Vec<Vec<f32>> {
    let graph = model.graph();
    let topology = Topology::SINGLE;
    let rows = prompt.len();
    let backend = Reference::new(&topology);
    let extent = Extent { rows, outputs: rows };
    let plan = Plan::sequential("whole", &graph, extent, backend.capabilities());
    let value = jumar_devices::ValueId::new(graph.values.iter().rposition(|value| value.name == name).unwrap());
    let program = Program::new(&graph, vec![plan], extent, 1);
    let device = backend.open(topology.local_ranks().next().unwrap(), &Notices::new(Duration::ZERO)).unwrap();
    let mut rig = Rig::new(device, program, &*model.weights().unwrap(), rows, 1).unwrap();

    let sampling = Sampling::start(0, prompt, Params::default());
    let span = Span { outputs: rows, ..Span::plain(0..rows, 0, 0..1, sampling) };
    let step = Step { tokens: prompt.to_vec(), spans: vec![span], blocks: vec![BlockId(0)], ..Step::default() };
    rig.run(step, Shape { plan: PlanId(0), rows, decode: false }, None).unwrap();
    rig.rows(PlanId(0), value, extent).unwrap()
}

/// The log-probability of each token after the first, on the reference device.
fn reference_scores(model: &Model, prompt: &[u32]) -> Vec<f32> {
    let score = |(logits, &token): (Vec<f32>, &u32)| {
        logits[token as usize] - logits.iter().map(|logit| logit.exp()).sum::<f32>().ln()
    };
    reference_rows(model, prompt, "logits").into_iter().zip(&prompt[1..]).map(score).collect()
}
