//! The compiler on the graphs of small models of every architecture.

mod carries;
mod checker;
mod describe;
mod numbers;
mod passes;
mod routes;
mod stages;

use jumar_devices::reference::Reference;
use jumar_devices::{Backend, Capabilities, Graph, Program, Rank, Topology};
use jumar_models::{Model, OpenOptions};
use serde_json::{Value, json};

use super::Compiler;
use crate::{ExecutionMode, Settings, Switch};

/// The graph of a small model. Neither its vocabulary, nor its MLPs, nor its experts divide by 4.
fn graph(model_type: &str, changes: Value) -> Graph {
    let mut config = json!({
        "model_type": model_type, "num_hidden_layers": 3, "hidden_size": 16, "intermediate_size": 22,
        "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 4, "vocab_size": 41,
        "max_position_embeddings": 64, "torch_dtype": "bfloat16",
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let options = OpenOptions { config_only: true, ..OpenOptions::default() };
    Model::open(folder.path().to_str().unwrap(), &options).unwrap().graph()
}

fn dense() -> Graph {
    graph("qwen3", json!({ "tie_word_embeddings": true }))
}

fn moe() -> Graph {
    graph("qwen3_moe", json!({ "num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 10 }))
}

/// Delta nets around an attention, so that a delta net comes last, and a shared expert.
fn hybrid() -> Graph {
    let settings = json!({
        "full_attention_interval": 2, "partial_rotary_factor": 0.5,
        "linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 6, "linear_value_head_dim": 3,
        "num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 10, "shared_expert_intermediate_size": 14,
    });
    graph("qwen3_next", settings)
}

/// No norms of Q and K, and a bias on every projection.
fn biased() -> Graph {
    graph("llama", json!({ "attention_bias": true, "mlp_bias": true }))
}

fn topology(shards: usize, replicas: usize, expert_parallel: bool) -> Topology {
    Topology { shards, replicas, expert_parallel, local_replicas: 0..replicas, ..Topology::SINGLE }
}

fn cpu_like() -> Capabilities {
    Capabilities { step_tokens: 18, ..Reference::new(&Topology::SINGLE).capabilities().clone() }
}

fn npu_like() -> Capabilities {
    Capabilities {
        float_bytes: 2,
        alignment: 64,
        guard_bytes: 32,
        side_streams_pay: true,
        fixed_shapes: true,
        piece_budget: Some(1500),
        block_size: 128,
        step_tokens: 8192,
        ..cpu_like()
    }
}

fn settings(mode: ExecutionMode, side_streams: Switch, flashcomm: Switch) -> Settings {
    let mut settings = Settings::default();
    settings.execution.mode = mode;
    settings.execution.multi_stream = side_streams;
    settings.execution.prefetch = side_streams;
    settings.parallel.flashcomm = flashcomm;
    settings
}

fn first_rank(graph: &Graph, capabilities: &Capabilities, topology: &Topology, settings: &Settings) -> Program {
    Compiler::new(graph, capabilities, topology, settings).unwrap().compile(Rank::default()).unwrap()
}
