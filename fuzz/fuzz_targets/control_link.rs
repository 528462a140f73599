//! No bytes from another host make the control link's decoder panic.
#![no_main]

use std::sync::LazyLock;

use jumar::internals::decode_control_frames;
use jumar_fuzz::document;
use serde_json::{Value, json};

static FRAMES: LazyLock<[Value; 6]> = LazyLock::new(|| {
    let params = json!({
        "temperature": 1, "top_k": 5, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0,
        "frequency_penalty": 0, "seed": 1, "logit_bias": [[1, 2]], "allowed_tokens": [1], "bad_words": [[2]],
        "min_tokens": 1, "stop_tokens": [1], "logprobs": 1, "prompt_logprobs": null,
    });
    let terms = json!({"max_tokens": 2, "stop_tokens": [1], "priority": 0, "cache_salt": vec![7; 32]});
    let prompt = json!({"first": 7, "tokens": [1], "positions": [], "choices": 1, "seed": 1, "max_tokens": 2});
    let sampled = json!({"token": 1, "logprobs": {"chosen": -1, "rank": 1, "top": [[1, -1]]}});
    let frames = [
        json!({"Notice": ["key", [1, 2]]}),
        json!({"Intent": {"replica": 1, "round": 1, "demand": {"rows": 1, "decode": true}, "streams": true}}),
        json!({"Submit": [1, {"id": 7, "runs": [{"params": params, "terms": terms, "grammar": "g", "prompts": [prompt]}]}]}),
        json!({"Order": [1, {"Cancel": [{"start": 7, "end": 8}, {"Engine": "why"}]}]}),
        json!({"Updates": [[7, {"PromptScores": [sampled]}], [7, {"Token": [sampled, "Stop"]}]]}),
        json!({"Stop": {"Err": "why"}}),
    ];
    for frame in &frames {
        assert_eq!(
            decode_control_frames(&framed(frame.to_string().as_bytes())),
            1,
            "the protocol has changed: {frame}"
        );
    }
    frames
});

fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u64).to_be_bytes(), body].concat()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    decode_control_frames(bytes);
    if let Some((&which, bytes)) = bytes.split_first() {
        decode_control_frames(&framed(&document(&FRAMES[usize::from(which) % FRAMES.len()], bytes)));
    }
});
