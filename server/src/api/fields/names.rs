//! Every name of a member that some route reads, at any depth. Other members are passed over as they are met, so an
//! object takes the same memory however many it has.

/// In ascending order.
#[rustfmt::skip]
const NAMES: &[&str] = &[
    "add_generation_prompt", "add_special_tokens", "allowed_token_ids", "arguments", "audio", "bad_words",
    "best_of", "cache_salt", "chat_template", "chat_template_kwargs", "choice", "content", "continue_final_message",
    "continuous_usage_stats", "description", "documents", "echo", "frequency_penalty", "function", "function_call",
    "functions", "grammar", "guided_choice", "guided_grammar", "guided_json", "guided_json_object", "guided_regex",
    "id", "ignore_eos", "include_reasoning", "include_stop_str_in_output", "include_usage", "input", "json",
    "json_object", "json_schema", "kv_transfer_params", "length_penalty", "logit_bias", "logits_processors",
    "logprob_token_ids", "logprobs", "max_completion_tokens", "max_tokens", "messages", "min_p", "min_tokens",
    "model", "n", "name", "parallel_tool_calls", "parameters", "presence_penalty", "priority", "prompt",
    "prompt_embeds", "prompt_logprobs", "reasoning", "reasoning_content", "reasoning_effort", "refusal", "regex",
    "repetition_detection", "repetition_penalty", "request_id", "response_format", "return_token_ids",
    "return_token_strs", "return_tokens_as_token_ids", "role", "schema", "seed", "separate_reasoning",
    "skip_special_tokens", "stop", "stop_token_ids", "stream", "stream_options", "strict", "structural_tag",
    "structured_outputs", "suffix", "summary", "temperature", "text", "thinking", "thinking_token_budget", "tokens",
    "tool_call_id", "tool_calls", "tool_choice", "tools", "top_k", "top_logprobs", "top_p",
    "truncate_prompt_tokens", "truncation_side", "type", "use_beam_search", "vllm_xargs",
];

/// The name, if some route reads it.
pub(super) fn known(name: &str) -> Option<&'static str> {
    NAMES.binary_search(&name).ok().map(|index| NAMES[index])
}

#[test]
fn the_names_can_be_searched() {
    assert!(NAMES.is_sorted());
}
