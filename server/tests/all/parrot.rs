//! A checkpoint that recites a given reply, whatever it is asked.
//!
//! Its layer adds nothing, so each token alone decides the next: piece `i` of the reply has dimension `i + 1` of the
//! embedding, all other tokens have dimension 0, and the head maps dimension `i` to piece `i`.

use jumar_tests::fixtures;
use serde_json::{Map, json};
use tempfile::TempDir;

const WIDTH: usize = 128;
const VOCABULARY: usize = 416;
/// 1.0 in bf16.
const ONE: u16 = 0x3F80;

/// A folder whose model answers with `pieces`, a token each, and ends its turn. No two pieces may be the same, and
/// none may be a token of the fixtures' tokenizer, except its tags.
pub fn reciting(pieces: &[&str]) -> TempDir {
    let folder = fixtures::copy("qwen3");
    let mut reply = Vec::new();
    fixtures::edit_json(&folder.path().join("tokenizer.json"), |tokenizer| {
        let added = tokenizer["added_tokens"].as_array_mut().unwrap();
        for piece in pieces.iter().chain(&["<|im_end|>"]) {
            if !added.iter().any(|token| token["content"] == *piece) {
                let mut token = added.last().unwrap().clone();
                token["id"] = json!(token["id"].as_u64().unwrap() + 1);
                token["content"] = json!(piece);
                added.push(token);
            }
            reply.push(added.iter().find(|token| token["content"] == *piece).unwrap()["id"].as_u64().unwrap() as usize);
        }
    });
    let config = json!({
        "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "dtype": "bfloat16", "vocab_size": VOCABULARY,
        "hidden_size": WIDTH, "intermediate_size": WIDTH, "head_dim": WIDTH, "num_hidden_layers": 1,
        "num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 2048, "rope_theta": 1e6,
        "rms_norm_eps": 1e-6, "tie_word_embeddings": false,
    });
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    std::fs::write(folder.path().join("model.safetensors"), weights(&reply)).unwrap();
    folder
}

fn weights(reply: &[usize]) -> Vec<u8> {
    let mut embedding = vec![0; VOCABULARY * WIDTH];
    let mut head = vec![0; VOCABULARY * WIDTH];
    for token in 0..VOCABULARY {
        let place = reply.iter().position(|&piece| piece == token);
        embedding[token * WIDTH + place.map_or(0, |place| place + 1)] = ONE;
        if let Some(place) = place {
            head[token * WIDTH + place] = ONE;
        }
    }
    let mut header = Map::new();
    let mut data = Vec::new();
    let mut tensor = |name: &str, shape: &[usize], values: &[u16]| {
        let start = data.len();
        data.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        header.insert(
            format!("{name}.weight"),
            json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, data.len()]}),
        );
    };
    tensor("model.embed_tokens", &[VOCABULARY, WIDTH], &embedding);
    tensor("lm_head", &[VOCABULARY, WIDTH], &head);
    tensor("model.norm", &[WIDTH], &[ONE; WIDTH]);
    for norm in ["input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"] {
        tensor(&format!("model.layers.0.{norm}"), &[WIDTH], &[ONE; WIDTH]);
    }
    for matrix in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"] {
        tensor(&format!("model.layers.0.{matrix}_proj"), &[WIDTH, WIDTH], &[0; WIDTH * WIDTH]);
    }
    let header = json!(header).to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}
