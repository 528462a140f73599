//! The decoder that Qwen3, Qwen3-MoE, Qwen2 and Llama all are: pre-norm layers of grouped-query attention and a
//! gated MLP. Qwen3 norms each head of Q and K, Qwen2 has biases on Q, K and V, and the MoE model routes its MLP.

use jumar_devices::{Graph, Role, ValueId};

use crate::builder::Builder;
use crate::config::{Config, Experts, Mlp};

/// One forward pass, in unfused ops that write every value once.
pub(crate) fn graph(config: &Config) -> Graph {
    let mut net = Builder::new(config.geometry.clone(), config.epsilon);
    let vocabulary = [config.geometry.vocab_size, config.hidden];
    let role = if config.tied_head { Role::TiedTable } else { Role::Table };
    let table = net.matrix("model.embed_tokens", role, vocabulary);

    let mut hidden = net.embed(table);
    for (layer, mlp) in config.mlps.iter().enumerate() {
        net.enter(Some(layer));
        let x = net.norm("input_layernorm", hidden, config.hidden);
        let attended = attention(&mut net, config, layer, x);
        hidden = net.add(hidden, attended);

        let x = net.norm("post_attention_layernorm", hidden, config.hidden);
        let transformed = match *mlp {
            Mlp::Dense { width } => dense_mlp(&mut net, config, width, x),
            Mlp::Sparse(experts) => sparse_mlp(&mut net, config, experts, x),
        };
        hidden = net.add(hidden, transformed);
    }

    net.enter(None);
    let wanted = net.select(hidden);
    let x = net.norm("model.norm", wanted, config.hidden);
    let head = if config.tied_head { table } else { net.matrix("lm_head", Role::Head, vocabulary) };
    let logits = net.matmul("logits", x, head, None);
    net.finish(logits)
}

fn attention(net: &mut Builder, config: &Config, layer: usize, x: ValueId) -> ValueId {
    let head_dim = config.geometry.head_dim;
    let (q_width, kv_width) = (config.geometry.query_heads * head_dim, config.geometry.kv_heads * head_dim);
    let parts = [("self_attn.q_proj", q_width), ("self_attn.k_proj", kv_width), ("self_attn.v_proj", kv_width)];
    let [mut q, mut k, v] = net.split_linear("qkv", x, parts, config.qkv_bias, ["q", "k", "v"]);
    if config.qk_norm {
        q = net.norm("self_attn.q_norm", q, head_dim);
        k = net.norm("self_attn.k_norm", k, head_dim);
    }
    net.rope(q, k);
    let heads = net.attend(layer, q, k, v);
    net.linear("o", heads, &[("self_attn.o_proj", config.hidden)], config.output_bias)
}

fn dense_mlp(net: &mut Builder, config: &Config, width: usize, x: ValueId) -> ValueId {
    let gate_up = net.linear("gate_up", x, &[("mlp.gate_proj", width), ("mlp.up_proj", width)], config.mlp_bias);
    let gated = net.swiglu(gate_up);
    net.linear("down", gated, &[("mlp.down_proj", config.hidden)], config.mlp_bias)
}

fn sparse_mlp(net: &mut Builder, config: &Config, experts: Experts, x: ValueId) -> ValueId {
    let router = net.matrix("mlp.gate", Role::Router, [experts.count, config.hidden]);
    let scores = net.matmul("router", x, router, None);
    let (copies, routing) = net.route(x, scores, experts.chosen, experts.renormalise);
    let parts = [("gate_proj", experts.width), ("up_proj", experts.width)];
    let gate_up = net.expert_linear("experts_gate_up", copies, routing, &parts);
    let gated = net.swiglu(gate_up);
    let answers = net.expert_linear("experts_down", gated, routing, &[("down_proj", config.hidden)]);
    net.combine(answers, routing)
}
