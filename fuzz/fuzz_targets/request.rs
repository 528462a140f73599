//! The body of a request is understood, or refused as the client's fault.
#![no_main]

use std::sync::LazyLock;

use jumar_fuzz::{document, engine};
use jumar_server::internals::RequestReader;
use serde_json::{Value, json};

static READER: LazyLock<RequestReader> = LazyLock::new(|| RequestReader::new(engine().clone()));

static BODIES: LazyLock<[Value; 5]> = LazyLock::new(|| {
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
    let [chat, completion] = [chat, json!({"prompt": [[1, 2], [3]], "logprobs": 1})].map(|mut body| {
        body.as_object_mut().expect("an object").extend(options.as_object().expect("an object").clone());
        body
    });
    [chat, completion, message(), response(), retrieval()]
});

fn message() -> Value {
    let text = json!({"type": "text", "text": "a"});
    let tool = json!({"name": "f", "input_schema": {"properties": {"a": {"enum": [1]}}}});
    json!({
        "system": [text], "tools": [tool], "max_tokens": 5, "stop_sequences": ["a"], "stream": true,
        "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": true}, "thinking": {"type": "enabled"},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {"type": "array"}}},
        "messages": [
            {"role": "user", "content": [{"type": "document", "title": "t", "source": {"type": "content", "content": [text]}}]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "r"}, {"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [text], "is_error": true}]},
            {"role": "system", "content": [{"type": "tool_addition", "tool": {"definition": tool}}]},
        ],
    })
}

fn response() -> Value {
    let function = json!({"type": "function", "name": "f", "parameters": {"properties": {"a": {"enum": [1]}}}});
    json!({
        "instructions": "i", "max_output_tokens": 5, "truncation": "auto", "top_logprobs": 1, "store": true,
        "previous_response_id": null, "reasoning": {"effort": "low"}, "text": {"format": {"type": "json_object"}},
        "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "c"}]},
        "tools": [
            {"type": "namespace", "name": "n", "description": "d", "tools": [function]},
            {"type": "custom", "name": "c", "format": {"definition": "g"}},
            {"type": "tool_search", "execution": "client"},
        ],
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [{"text": "r"}]},
            {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "a"},
            {"type": "function_call_output", "call_id": "1", "output": "o"},
            {"type": "tool_search_output", "call_id": "3", "tools": [function]},
            {"role": "assistant", "content": "b", "status": "incomplete"},
        ],
    })
}

fn retrieval() -> Value {
    json!({
        "input": ["a"], "dimensions": 1, "encoding_format": "base64", "use_activation": true, "query": "q", "queries": ["q"],
        "documents": ["d", {"text": "e"}], "top_n": 1, "max_tokens_per_doc": 1, "instruction": "i", "truncate_prompt_tokens": 2,
    })
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&route, bytes)) = bytes.split_first() else { return };
    let paths = RequestReader::paths();
    let path = paths[usize::from(route) % paths.len()];
    let [chat, completion, message, response, retrieval] = &*BODIES;
    let valid = match path {
        "/v1/chat/completions" | "/tokenize" => chat,
        "/v1/messages" | "/v1/messages/count_tokens" => message,
        "/v1/responses" => response,
        "/v1/embeddings" | "/v1/score" | "/v1/rerank" => retrieval,
        _ => completion,
    };
    let status = READER.status(path, &document(valid, bytes));
    assert!(status < 500, "{status}");
});
