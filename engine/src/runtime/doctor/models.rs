//! Small built-in models with random weights, run through the whole engine.

use std::iter::zip;
use std::sync::Arc;

use jumar_actors::{Request, Update};
use jumar_devices::reference::Reference;
use jumar_devices::sampling::{Params, Sampled};
use jumar_devices::{Backend, TokenId, Topology};
use serde_json::{Value, json};
use tracing::subscriber::NoSubscriber;

use super::Diagnosis;
use crate::runtime::{Runtime, backend};
use crate::{Error, ExecutionMode, Result, Settings, Switch};

const CONTEXT: usize = 256;
const VOCABULARY: usize = 512;
/// Sixteen-bit arithmetic stays below a third of this on these models, and a wrong op lands far above it.
const TOLERANCE: f32 = 0.08;

fn config(experts: bool) -> Value {
    let (architecture, model_type) =
        if experts { ("Qwen3MoeForCausalLM", "qwen3_moe") } else { ("Qwen3ForCausalLM", "qwen3") };
    json!({
        "architectures": [architecture], "model_type": model_type, "torch_dtype": "bfloat16",
        "num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 384, "vocab_size": VOCABULARY,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": CONTEXT,
        "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": true,
        "rope_theta": 1e6,
    })
}

/// Generates on the device, in batches that mix prefill and decode, and has the reference score the same tokens.
pub(super) fn compare(diagnosis: &mut Diagnosis, user: &Settings) {
    let modes =
        [("eager", ExecutionMode::Eager), ("decode-only", ExecutionMode::DecodeOnly), ("full", ExecutionMode::Full)];
    diagnosis.heading("Models: the median distance of the worst sequence's log-probabilities from the reference's");
    diagnosis.row("", modes.map(|(name, _)| name.to_owned()));
    for (name, experts) in [("Qwen3", false), ("Qwen3-MoE", true)] {
        let errors = modes.map(|(_, mode)| {
            let mut settings = small(user);
            settings.execution.mode = mode;
            settings.execution.multi_stream = Switch::On;
            settings.execution.prefetch = Switch::On;
            distance(&config(experts), &settings).map_err(|error| error.to_string())
        });
        diagnosis.verdicts(name, errors.into(), TOLERANCE);
    }
}

fn distance(config: &Value, settings: &Settings) -> Result<f32> {
    let prompts = [3, 20, 124].map(prompt).to_vec();
    let device = start(backend::open(settings, &Topology::SINGLE)?, config, settings)?;
    let replies = run(&device, &prompts, 12, Params { logprobs: Some(0), ..Params::default() })?;

    let whole = zip(&prompts, &replies)
        .map(|(prompt, reply)| prompt.iter().copied().chain(reply.iter().map(|sampled| sampled.token)).collect());
    let reference = start(Arc::new(Reference::new(&Topology::SINGLE)), config, settings)?;
    let scoring = Params { prompt_logprobs: Some(0), ..Params::default() };
    let scores = run(&reference, &whole.collect::<Vec<_>>(), 1, scoring)?;

    let logprob = |sampled: &Sampled| sampled.logprobs.as_ref().map_or(f32::INFINITY, |logprobs| logprobs.chosen);
    let medians = zip(&prompts, zip(&replies, &scores)).map(|(prompt, (reply, scores))| {
        let pairs = zip(reply, &scores[prompt.len() - 1..]);
        let mut distances: Vec<f32> = pairs.map(|(found, wanted)| (logprob(found) - logprob(wanted)).abs()).collect();
        distances.sort_by(f32::total_cmp);
        distances[distances.len() / 2]
    });
    Ok(medians.max_by(f32::total_cmp).unwrap_or(f32::INFINITY))
}

/// The user's device, with just enough room for these checks.
fn small(user: &Settings) -> Settings {
    let mut settings = Settings { device: user.device.clone(), ..Settings::default() };
    settings.cache.block_size = user.cache.block_size;
    settings.cache.bytes = Some(32 << 20);
    settings.scheduling.max_sequences = 4;
    settings.scheduling.max_step_tokens = Some(64);
    settings
}

pub(super) fn prompt(length: usize) -> Vec<TokenId> {
    (0..length).map(|at| ((length + 97 * at) % VOCABULARY) as TokenId).collect()
}

pub(super) fn start(backend: Arc<dyn Backend>, config: &Value, settings: &Settings) -> Result<Runtime> {
    let (graph, weights) = jumar_models::random_model(config)?;
    let context = config["max_position_embeddings"].as_u64().expect("the doctor's models state it") as usize;
    // These settings are the doctor's own, so warnings about them would only mislead. Ranks log from other threads.
    tracing::subscriber::with_default(NoSubscriber::new(), || {
        Runtime::start_on(backend, &graph, weights, context, settings, None)
    })
}

/// For each prompt: its scores if `params` ask for them, and then what was generated.
pub(super) fn run(
    runtime: &Runtime,
    prompts: &[Vec<TokenId>],
    max_tokens: usize,
    params: Params,
) -> Result<Vec<Vec<Sampled>>> {
    let requests = prompts.iter().map(|prompt| Request::plain(prompt.clone(), params.clone(), max_tokens));
    let ticket = runtime.submit(requests.collect(), None)?;
    let mut results = vec![Vec::new(); prompts.len()];
    for (choice, update) in &ticket.updates {
        match update {
            Update::Started { .. } => {}
            Update::PromptScores(scores) => results[choice].extend(scores),
            Update::Token(sampled, _) => results[choice].push(sampled),
            Update::Pooled(_) => unreachable!("the doctor's models generate"),
            Update::Failed(failure) => return Err(Error::Generation(failure.to_string())),
        }
    }
    Ok(results)
}
