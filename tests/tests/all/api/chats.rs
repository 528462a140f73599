//! Chats find about as much in the prefix cache of a model with recurrent state as in that of a dense one.

use jumar::{Engine, LoadOptions, TokenId};
use jumar_tests::fixtures;
use serde_json::json;

use super::{builder_at, endless, ids};

const CHATS: usize = 8;
const TURNS: usize = 10;
const SYSTEM_PROMPT: usize = 2000;
/// About what a laptop has room for beside a model of 4 billion weights.
const SNAPSHOTS: usize = 32;
/// Stands for the empty think block with which Qwen's templates end a prompt.
const THINK_BLOCK: [TokenId; 4] = [1, 2, 3, 2];

/// Hits do not depend on a model's size, so this one has next to none.
fn engine(first_layer: &str) -> Engine {
    let config = json!({
        "model_type": "qwen3_5_text", "num_hidden_layers": 2, "layer_types": [first_layer, "full_attention"],
        "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16,
        "linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
        "vocab_size": 384, "max_position_embeddings": 4096, "dtype": "bfloat16",
    });
    let folder = fixtures::copy("qwen3");
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let mut load = LoadOptions::default();
    load.dummy_weights = true;
    builder_at(folder.path(), |settings| settings.cache.snapshots = Some(SNAPSHOTS)).load_options(load).build().unwrap()
}

/// All chats start at once on an empty cache, and go on turn by turn.
fn hits(engine: &Engine, keeps_think_blocks: bool) -> u64 {
    let rng = &mut fastrand::Rng::with_seed(1);
    let words = |rng: &mut fastrand::Rng, count| Vec::from_iter((0..count).map(|_| rng.u32(4..360)));
    let mut chats = vec![words(rng, SYSTEM_PROMPT); CHATS];
    for _ in 0..TURNS {
        let mut replies = Vec::new();
        for chat in &mut chats {
            let question = rng.usize(20..60);
            chat.extend(words(rng, question));
            let prompt = [chat, &THINK_BLOCK[..]].concat();
            replies.push(engine.generate(endless(prompt, rng.usize(20..100)).seed(rng.u64(..))).unwrap());
        }
        for (chat, reply) in chats.iter_mut().zip(replies) {
            if keeps_think_blocks {
                chat.extend(THINK_BLOCK);
            }
            chat.extend(ids(&reply.wait().unwrap().choices[0]));
        }
    }
    engine.stats()[0].prefix_hits
}

fn compare(keeps_think_blocks: bool) {
    let [dense, hybrid] = ["full_attention", "linear_attention"].map(|layer| hits(&engine(layer), keeps_think_blocks));
    let percent = 100.0 * hybrid as f64 / dense as f64;
    println!("think blocks kept: {keeps_think_blocks}; dense {dense} hits, hybrid {hybrid}, or {percent:.1}%");
    assert!(dense as usize > CHATS * (TURNS - 1) * SYSTEM_PROMPT && percent >= 95.0);
}

#[test]
fn chats_that_only_grow_get_95_percent_of_the_hits() {
    compare(true);
}

#[test]
fn chats_whose_last_turn_is_rewritten_get_95_percent_of_the_hits() {
    compare(false);
}
