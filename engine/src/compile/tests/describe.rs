//! Plans as text.

use super::*;
use crate::compile::describe;

#[test]
fn a_layer_is_shown_by_stream_with_its_events_and_collectives() {
    let graph = moe();
    let compiler = Compiler::new(&graph, &npu_like(), &topology(2, 2, true), &Settings::default()).unwrap();
    let text = describe(&compiler.compile(Rank::default()).unwrap(), &compiler.routes()).join("\n");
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
