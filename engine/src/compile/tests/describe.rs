//! What `jumar plan` prints.

use super::*;
use crate::compile::{Target, describe};

fn on_npus(graph: &Graph, topology: Topology, settings: &Settings) -> String {
    let (device, capabilities) = ("an NPU".into(), npu_like());
    let target = Target { device, capabilities, memory: 64 << 30, context: 40_960, quantized_bits: None };
    describe(graph, &target, &topology, settings).unwrap()
}

#[test]
fn a_layer_is_shown_by_stream_with_its_events_and_collectives() {
    let text = on_npus(&moe(), topology(2, 2, true), &Settings::default());
    for expected in [
        "main       record e2\n    prefetch   wait e2\n    prefetch   prefetch(gate<9 x 16>)",
        "alternate  wait e2\n    alternate  rms_norm(q) -> q_norm[T x 16]@0x",
        "grouped_matmul_swiglu(dispatched, counts, experts_gate_up<2 x 20 x 16>) -> gated[T*6 x 10]",
        "3 x all_gather over replicas",
        "hidden[T/2 x 16]",
    ] {
        assert!(text.contains(expected), "no {expected:?} in {text}");
    }
}

#[test]
fn qwen3_235b_fits_8_and_16_devices_of_64_gib_and_says_what_4_lack() {
    let config = json!({
        "num_hidden_layers": 94, "hidden_size": 4096, "num_attention_heads": 64, "num_key_value_heads": 4,
        "head_dim": 128, "vocab_size": 151_936, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 1536,
    });
    let graph = graph("qwen3_moe", config);
    // One plan for each kind of step keeps an unoptimised build quick, and the arena is as large.
    let settings = settings(ExecutionMode::Eager, Switch::Off, Switch::Off);
    let verdict = |topology| on_npus(&graph, topology, &settings).lines().last().unwrap().to_owned();
    assert!(verdict(topology(8, 1, false)).starts_with("It fits"));
    assert!(verdict(topology(8, 2, true)).starts_with("It fits"));
    let short = verdict(topology(4, 1, true));
    assert!(short.starts_with("It does not fit: a rank is 53.") && short.contains("GiB short"), "{short}");
}

#[test]
fn a_context_that_was_asked_for_must_fit_the_pool() {
    let mut settings = Settings::default();
    settings.cache.max_model_len = Some(1000);
    settings.cache.blocks = Some(5);
    assert!(on_npus(&dense(), Topology::SINGLE, &settings).contains("the KV pool is 3 blocks short"));
    settings.cache.max_model_len = None;
    assert!(on_npus(&dense(), Topology::SINGLE, &settings).contains("a sequence may have 640"));
}
