//! What the benchmarks on the emulator share: Qwen3-30B-A3B on an A2 that computes nothing.
//!
//! The experts are 16 wide instead of 768, which changes no call and spares loading 58 GB.

use std::sync::Arc;

use jumar::Settings;
use jumar::internals::Runtime;
use jumar_devices::ascend::{Ascend, Options};
use jumar_devices::sampling::Params;
use jumar_devices::{Backend, DType, Encoding, Result, Slab, Tensor, Topology, WeightSource};
use jumar_tests::emulator;
use serde_json::json;

pub const LAYERS: usize = 48;

/// Runs this program again with the emulator's settings and exits, unless it is that second run.
pub fn set_up_the_emulator(more: &[(&str, &str)]) {
    if std::env::var_os("CANN_EMULATOR_DRY").is_none() {
        let variables = [&[("DRY", "2"), ("MEMORY_MIB", "65536")], more].concat();
        let status = emulator::this_program(&variables).status().unwrap();
        std::process::exit(status.code().unwrap_or(1));
    }
}

/// What Qwen3's `generation_config.json` asks for, and the same with penalties and log-probabilities.
pub fn samplings() -> [(&'static str, Params); 2] {
    let default = Params { temperature: 0.6, top_k: 20, top_p: 0.95, ..Params::default() };
    let full = Params { repetition_penalty: 1.05, presence_penalty: 1.5, logprobs: Some(5), ..default.clone() };
    [("default", default), ("penalties and log-probabilities", full)]
}

pub fn backend(chained: bool, stages: usize) -> Ascend {
    let topology = Topology { stages, ..Topology::SINGLE }.on_one_host();
    Ascend::new(Options { library: Some(emulator::library()), chained, ..Options::default() }, &topology).unwrap()
}

pub fn start(backend: impl Backend + 'static, mut settings: Settings) -> Runtime {
    let (graph, _) = jumar_models::random_model(&json!({
        "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_hidden_layers": LAYERS,
        "hidden_size": 2048, "intermediate_size": 6144, "moe_intermediate_size": 16, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
        "norm_topk_prob": true, "vocab_size": 151_936, "rope_theta": 1e6, "max_position_embeddings": 40_960,
        "torch_dtype": "bfloat16",
    }))
    .unwrap();
    settings.cache.blocks = Some(2048);
    Runtime::start_on(Arc::new(backend), &graph, Arc::new(Zeros), 40_960, &settings, None).unwrap()
}

struct Zeros;

impl WeightSource for Zeros {
    fn encoding(&self, _: &Tensor) -> Result<Encoding> {
        Ok(Encoding::Float(DType::BF16))
    }

    fn read(&self, tensor: &Tensor) -> Result<Slab> {
        let rows = tensor.rows.len();
        let columns = tensor.columns.len();
        Ok(Slab::floats(DType::BF16, rows, columns, vec![0; 2 * rows * columns]))
    }
}
