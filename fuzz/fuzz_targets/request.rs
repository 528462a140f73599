//! The body of a request is understood, or refused as the client's fault.
#![no_main]

use std::sync::LazyLock;

use jumar_fuzz::{document, engine};
use jumar_server::internals::RequestReader;
use serde_json::{Value, json};

static READER: LazyLock<RequestReader> = LazyLock::new(|| RequestReader::new(engine().clone()));

static BODIES: LazyLock<[Value; 2]> = LazyLock::new(|| {
    let options = json!({
        "temperature": 1, "top_p": 1, "top_k": 5, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "n": 2,
        "seed": 1, "stop": ["a"], "stop_token_ids": [1], "min_tokens": 1, "max_tokens": 5, "logit_bias": {"1": 2},
        "allowed_token_ids": [1], "bad_words": ["b"], "prompt_logprobs": 0, "stream": true, "priority": 0, "echo": true,
        "stream_options": {"include_usage": true}, "truncate_prompt_tokens": -1, "cache_salt": "s", "tokens": [1],
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "array", "maxItems": 2}}},
    });
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}});
    let chat = json!({
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "content": null, "reasoning": "r", "tool_calls": [call]},
            {"role": "tool", "content": "c", "tool_call_id": "1"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"enum": [1]}}}}}],
        "tool_choice": "required", "logprobs": true, "top_logprobs": 1, "continue_final_message": false,
        "chat_template_kwargs": {"enable_thinking": true}, "reasoning_effort": "low",
    });
    [chat, json!({"prompt": [[1, 2], [3]], "logprobs": 1})].map(|mut body| {
        body.as_object_mut().expect("an object").extend(options.as_object().expect("an object").clone());
        body
    })
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&route, bytes)) = bytes.split_first() else { return };
    let status = READER.status(route.into(), &document(&BODIES[usize::from(route) % 2], bytes));
    assert!(status < 500, "{status}");
});
