//! Times both ways of each choice that only the hardware can settle.

use std::iter::zip;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jumar_devices::sampling::Params;
use jumar_devices::{Backend, Capabilities, Processor};
use serde_json::{Value, json};

use super::Diagnosis;
use super::models::{prompt, run, start};
use crate::runtime::{self, backend};
use crate::{ExecutionMode, Result, Settings, Switch, WeightLayout};

/// A way wins if it is faster by this factor. Below that, runs differ as much among themselves.
const CLEAR_GAIN: f64 = 1.02;

/// A flag, and the setting that it stands for.
type Way = (&'static str, fn(&mut Settings));

struct Choice {
    ways: [Way; 2],
    applies: fn(&Capabilities) -> bool,
    /// The fewest tensor-parallel ranks with which it matters.
    ranks: usize,
}

impl Choice {
    const fn anywhere(ways: [Way; 2]) -> Self {
        Self { ways, applies: |_| true, ranks: 1 }
    }

    const fn on_an_npu(ways: [Way; 2]) -> Self {
        Self { ways, applies: |device| device.processor == Processor::Npu, ranks: 1 }
    }
}

const CHOICES: &[Choice] = &[
    // An eager step is neither fused nor recorded.
    Choice::anywhere([
        ("--execution-mode full", |it| it.execution.mode = ExecutionMode::Full),
        ("--execution-mode eager", |it| it.execution.mode = ExecutionMode::Eager),
    ]),
    Choice::anywhere([
        ("--multi-stream on", |it| it.execution.multi_stream = Switch::On),
        ("--multi-stream off", |it| it.execution.multi_stream = Switch::Off),
    ]),
    Choice {
        applies: |device| device.cache_bytes > 0,
        ..Choice::anywhere([
            ("--prefetch on", |it| it.execution.prefetch = Switch::On),
            ("--prefetch off", |it| it.execution.prefetch = Switch::Off),
        ])
    },
    Choice::anywhere([
        ("--async-scheduling", |it| it.scheduling.asynchronous = true),
        ("--no-async-scheduling", |it| it.scheduling.asynchronous = false),
    ]),
    Choice::on_an_npu([
        ("--weight-layout nd", |it| it.device.weight_layout = WeightLayout::Nd),
        ("--weight-layout nz", |it| it.device.weight_layout = WeightLayout::Nz),
    ]),
    Choice::on_an_npu([
        ("--device-sampling on", |it| it.device.sampling = Switch::On),
        ("--device-sampling off", |it| it.device.sampling = Switch::Off),
    ]),
    Choice::on_an_npu([
        ("--decode-mask off", |it| it.device.decode_mask = Switch::Off),
        ("--decode-mask on", |it| it.device.decode_mask = Switch::On),
    ]),
    Choice {
        ranks: 2,
        ..Choice::on_an_npu([
            ("--hccl-aiv on", |it| it.device.hccl_aiv = Switch::On),
            ("--hccl-aiv off", |it| it.device.hccl_aiv = Switch::Off),
        ])
    },
];

/// A dense model with made-up weights, and the replies that it is timed on.
struct Load {
    description: &'static str,
    layers: usize,
    hidden: usize,
    query_heads: usize,
    kv_heads: usize,
    vocabulary: usize,
    cache_bytes: usize,
    /// One more than whole blocks, so that after the first run all but that token come from the prefix cache.
    prompt_tokens: usize,
    steps: usize,
    batches: [usize; 2],
    /// The best of them counts.
    runs: usize,
}

/// One layer has nearly twice the bytes of the largest L2 cache, so every step reads its weights from memory.
const FOR_AN_NPU: Load = Load {
    description: "8 layers of Qwen3-8B",
    layers: 8,
    hidden: 4096,
    query_heads: 32,
    kv_heads: 8,
    vocabulary: 151_936,
    cache_bytes: 1 << 30,
    prompt_tokens: 513,
    steps: 100,
    batches: [1, 32],
    runs: 4,
};

const FOR_A_CPU: Load = Load {
    description: "8 layers of Qwen3-0.6B",
    hidden: 1024,
    query_heads: 16,
    cache_bytes: 128 << 20,
    prompt_tokens: 129,
    steps: 16,
    batches: [1, 8],
    runs: 3,
    ..FOR_AN_NPU
};

const FOR_THE_EMULATOR: Load = Load {
    description: "a toy model on the emulator, whose times say nothing about an NPU",
    layers: 1,
    hidden: 32,
    query_heads: 2,
    kv_heads: 1,
    vocabulary: 512,
    cache_bytes: 4 << 20,
    prompt_tokens: 1,
    steps: 2,
    batches: [1, 2],
    runs: 1,
};

impl Load {
    fn config(&self) -> Value {
        json!({
            "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "torch_dtype": "bfloat16",
            "num_hidden_layers": self.layers, "hidden_size": self.hidden, "intermediate_size": 3 * self.hidden,
            "num_attention_heads": self.query_heads, "num_key_value_heads": self.kv_heads, "head_dim": 128,
            "vocab_size": self.vocabulary, "max_position_embeddings": 1024, "rope_theta": 1e6,
        })
    }

    /// The user's device and ranks, with just enough room for this load.
    fn settings(&self, user: &Settings, ranks: usize) -> Settings {
        let mut settings = Settings { device: user.device.clone(), ..Settings::default() };
        settings.parallel.tensor_parallel = user.parallel.tensor_parallel.clamp(ranks, self.query_heads);
        settings.cache.block_size = user.cache.block_size;
        settings.cache.bytes = Some(self.cache_bytes);
        settings.execution.batch_buckets = Some(self.batches.into());
        settings.scheduling.max_sequences = self.batches[1];
        settings.scheduling.max_step_tokens = Some(2 * self.batches[1]);
        settings
    }

    /// The time of a decode step, for each batch.
    fn time(&self, backend: Arc<dyn Backend>, settings: &Settings) -> Result<[Duration; 2]> {
        let runtime = start(backend, &self.config(), settings)?;
        // As Qwen's generation configs have them.
        let params = Params { temperature: 0.6, top_k: 20, top_p: 0.95, ..Params::default() };
        let mut best = [Duration::MAX; 2];
        for (best, batch) in zip(&mut best, self.batches) {
            let prompts = vec![prompt(self.prompt_tokens); batch];
            for _ in 0..self.runs {
                let begun = Instant::now();
                run(&runtime, &prompts, self.steps, params.clone())?;
                *best = (begun.elapsed() / self.steps as u32).min(*best);
            }
        }
        Ok(best)
    }
}

pub(super) fn time(diagnosis: &mut Diagnosis, user: &Settings, device: &dyn Backend) {
    let load = match device.capabilities().processor {
        Processor::Cpu => &FOR_A_CPU,
        Processor::Npu if device.is_emulated() => &FOR_THE_EMULATOR,
        Processor::Npu => &FOR_AN_NPU,
    };
    diagnosis.heading(&format!("Choices: a decode step of {}, the best of {} runs", load.description, load.runs));
    diagnosis.row("", load.batches.map(|batch| format!("batch of {batch}")));
    let mut winners = Vec::new();
    for choice in CHOICES.iter().filter(|choice| (choice.applies)(device.capabilities())) {
        let times = choice.ways.map(|(flag, set)| {
            let mut settings = load.settings(user, choice.ranks);
            set(&mut settings);
            time_one(diagnosis, load, flag, &settings)
        });
        if let [Some(first), Some(second)] = times {
            winners.extend(faster([first, second]).map(|index| choice.ways[index].0));
        }
    }
    let flags = if winners.is_empty() { "none".to_owned() } else { winners.join(" ") };
    diagnosis.heading(&format!("Flags that win by {:.0}% or more: {flags}", 100.0 * (CLEAR_GAIN - 1.0)));
}

/// Adds a row. A way that this host refuses is no failure.
fn time_one(diagnosis: &mut Diagnosis, load: &Load, flag: &str, settings: &Settings) -> Option<[Duration; 2]> {
    let opened = runtime::topology(&settings.parallel).and_then(|topology| Ok(backend::open(settings, &topology)?));
    let backend = opened.inspect_err(|refusal| diagnosis.lines.push(format!("  Left out: {flag}: {refusal}"))).ok()?;
    let times = load.time(backend, settings).inspect_err(|error| diagnosis.fail(format!("{flag}: {error}"))).ok()?;
    let name = match settings.parallel.tensor_parallel {
        1 => flag.to_owned(),
        ranks => format!("{flag}, on {ranks} ranks"),
    };
    diagnosis.row(&name, times.map(|time| format!("{} µs", time.as_micros())));
    Some(times)
}

/// Which of two ways is clearly faster, by the geometric mean over the batches.
fn faster(ways: [[Duration; 2]; 2]) -> Option<usize> {
    let means = ways.map(|[small, large]| (small.as_secs_f64() * large.as_secs_f64()).sqrt());
    (0..2).find(|&way| CLEAR_GAIN * means[way] <= means[1 - way])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_gain_over_both_batches_wins() {
        let faster_of = |ways: [[u64; 2]; 2]| faster(ways.map(|times| times.map(Duration::from_micros)));
        assert_eq!(faster_of([[100, 1000], [101, 1010]]), None);
        assert_eq!(faster_of([[100, 1000], [110, 990]]), Some(0));
        assert_eq!(faster_of([[100, 1200], [110, 1000]]), Some(1));
    }

    #[test]
    fn no_layer_of_the_model_for_an_npu_fits_a_cache_of_192_mib() {
        let (graph, _) = jumar_models::random_model(&FOR_AN_NPU.config()).unwrap();
        let projections = graph.weights.iter().filter(|weight| weight.role() == jumar_devices::Role::Linear);
        let bytes: usize = projections.map(|weight| 2 * weight.elements()).sum();
        assert!(bytes / FOR_AN_NPU.layers > 192 << 20, "{bytes}");
    }
}
