//! `/v1/completions`, the fields that it shares with chats, and the small routes.

use jumar_tests::fixtures;
use serde_json::{Value, json};

use crate::support::{CHAT, COMPLETIONS, Server, list, serve, with};

/// A request whose reply is `text`.
fn reciting(text: &str) -> Value {
    json!({"prompt": "a", "max_tokens": 100, "temperature": 0, "structured_outputs": {"choice": [text]}})
}

#[test]
fn a_reply_has_vllms_shape_and_a_stream_adds_up_to_it() {
    let server = Server::fixture("qwen3", "");
    let body = json!({"prompt": [[11, 12], [13]], "n": 2, "seed": 1, "ignore_eos": true, "logprobs": 2, "return_token_ids": true});
    let whole = server.post(COMPLETIONS, body.clone()).json();
    assert_eq!((&whole["object"], &whole["model"]), (&json!("text_completion"), &json!("m")));
    assert_eq!((&whole["usage"]["prompt_tokens"], &whole["usage"]["total_tokens"]), (&json!(3), &json!(3 + 4 * 16)));
    assert_eq!(whole["choices"][2]["prompt_token_ids"], json!([13]));
    assert_ne!(whole["choices"][0]["token_ids"], whole["choices"][1]["token_ids"]);

    let streamed = with(body, json!({"stream": true, "stream_options": {"include_usage": true}}));
    let mut events: Vec<_> = server.post(COMPLETIONS, streamed).events().collect();
    let last = events.pop().unwrap();
    assert_eq!((&last["choices"], &last["usage"]), (&json!([]), &whole["usage"]));
    for (index, choice) in list::<Value>(&whole["choices"]).iter().enumerate() {
        let pieces: Vec<_> =
            events.iter().map(|event| &event["choices"][0]).filter(|piece| piece["index"] == index).collect();
        assert_eq!((&choice["index"], &choice["finish_reason"]), (&json!(index), &json!("length")));
        assert_eq!(pieces.iter().map(|piece| piece["text"].as_str().unwrap()).collect::<String>(), choice["text"]);
        for member in ["/token_ids", "/logprobs/token_logprobs", "/logprobs/text_offset", "/logprobs/top_logprobs"] {
            let joined: Value = pieces.iter().flat_map(|piece| list::<Value>(piece.pointer(member).unwrap())).collect();
            assert_eq!(Some(&joined), choice.pointer(member), "{member}");
        }
        assert_eq!(pieces.iter().position(|piece| piece["finish_reason"] == "length"), Some(pieces.len() - 1));
    }
}

#[test]
fn echo_scores_the_prompt_as_lm_eval_reads_it() {
    let server = Server::fixture("qwen3", "");
    let body =
        json!({"prompt": "the river", "echo": true, "logprobs": 1, "max_tokens": 1, "temperature": 0, "seed": 1234});
    let reply = server.post(COMPLETIONS, body.clone()).json();
    let choice = &reply["choices"][0];
    let length = reply["usage"]["prompt_tokens"].as_u64().unwrap() as usize;
    let logprobs = &choice["logprobs"];
    assert!(choice["text"].as_str().unwrap().starts_with("the river"));
    assert!(logprobs["token_logprobs"][0].is_null() && logprobs["top_logprobs"][0].is_null());
    assert_eq!(logprobs["text_offset"][length], "the river".len());
    let greedy: Vec<_> = logprobs["top_logprobs"][length].as_object().unwrap().values().collect();
    assert_eq!(greedy, [&logprobs["token_logprobs"][length]]);

    let only = server.post(COMPLETIONS, with(body, json!({"max_tokens": 0, "prompt_logprobs": 1}))).json();
    assert_eq!((&only["choices"][0]["text"], &only["usage"]["completion_tokens"]), (&json!("the river"), &json!(0)));
    let positions: Vec<Value> = list(&only["choices"][0]["prompt_logprobs"]);
    assert!(positions.len() == length && positions[0].is_null());
    assert!(positions[1].as_object().unwrap().values().any(|entry| entry["logprob"] == logprobs["token_logprobs"][1]));
}

#[test]
fn every_choice_gets_the_scores_of_its_own_prompt() {
    let server = Server::fixture("qwen3", "");
    let prompts = [vec![11; 300], vec![12, 13, 14]];
    let body = json!({"prompt": prompts, "n": 3, "echo": true, "logprobs": 0, "max_tokens": 1});
    let whole = list::<Value>(&server.post(COMPLETIONS, body.clone()).json()["choices"]);
    let streamed = server
        .post(COMPLETIONS, with(body, json!({"stream": true})))
        .events()
        .map(|mut event| event["choices"][0].take());
    let choices: Vec<Value> = whole.into_iter().chain(streamed).collect();
    assert_eq!(choices.len(), 12);
    for choice in choices {
        let prompt = &prompts[choice["index"].as_u64().unwrap() as usize / 3];
        let scores = list::<Option<f32>>(&choice["logprobs"]["token_logprobs"]);
        assert_eq!(scores[..prompt.len()].iter().flatten().copied().collect::<Vec<_>>(), server.score(prompt));
    }
}

#[test]
fn characters_and_stop_strings_may_span_tokens() {
    let server = Server::fixture("qwen3", "");
    let pieces = |body: Value| -> Vec<Value> {
        server
            .post(COMPLETIONS, with(body, json!({"stream": true})))
            .events()
            .map(|event| event["choices"][0].clone())
            .collect()
    };
    let text = |pieces: &[Value]| pieces.iter().map(|piece| piece["text"].as_str().unwrap()).collect::<String>();
    assert_eq!(text(&pieces(reciting("你好 👩‍🚀 naïve\n\ndata: x"))), "你好 👩‍🚀 naïve\n\ndata: x");
    let stopped = pieces(with(reciting("one two three four"), json!({"stop": "ee fo"})));
    let last = stopped.last().unwrap();
    assert_eq!(text(&stopped), "one two thr");
    assert_eq!((&last["finish_reason"], &last["stop_reason"]), (&json!("stop"), &json!("ee fo")));
}

#[test]
fn every_spelling_of_a_format_binds_the_reply() {
    let server = Server::fixture("qwen3", "");
    let schema = json!({"enum": [42]});
    for format in [
        json!({"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}}),
        json!({"structured_outputs": {"json": schema.to_string()}}),
        json!({"structured_outputs": {"regex": "42"}, "response_format": {"type": "text"}}),
        json!({"structured_outputs": {"grammar": "root ::= \"42\""}}),
        json!({"guided_json": schema, "response_format": {"type": "json_object"}}),
        json!({"guided_choice": ["42"]}),
    ] {
        let reply = server.post(COMPLETIONS, with(json!({"prompt": "a", "max_tokens": 200}), format.clone())).json();
        assert_eq!(reply["choices"][0]["text"].as_str().unwrap().trim(), "42", "{format}");
    }
}

#[test]
fn sampling_fields_reach_the_sampler() {
    let server = Server::fixture("qwen3", "");
    let tokens = |fields: &Value| {
        let body = with(json!({"prompt": [11, 12, 13], "max_tokens": 8, "return_token_ids": true}), fields.clone());
        list::<u32>(&server.post(COMPLETIONS, body).json()["choices"][0]["token_ids"])
    };
    let greedy = tokens(&json!({"temperature": 0}));
    for narrow in [json!({"top_k": 1}), json!({"top_p": 1e-6}), json!({"min_p": 1})] {
        assert_eq!(tokens(&narrow), greedy, "{narrow}");
    }
    assert_eq!(tokens(&json!({"seed": -2, "top_k": -1})), tokens(&json!({"seed": -2})));
    assert_ne!(tokens(&json!({"seed": 1})), tokens(&json!({"seed": 2})));
    assert_eq!(tokens(&json!({"logit_bias": {"7": 100}, "stop_token_ids": [7]})), [7]);
    assert_eq!(tokens(&json!({"logit_bias": {"370": 100}, "min_tokens": 3})).len(), 4);
    let last_only = json!({"temperature": 0, "prompt": [99, 11, 12, 13], "truncate_prompt_tokens": 3});
    assert_eq!(tokens(&last_only), greedy);
}

#[test]
fn a_checkpoints_options_are_defaults_and_the_operators_length_is_a_cap() {
    let model = fixtures::copy("qwen3");
    fixtures::edit_json(&model.path().join("generation_config.json"), |config| {
        let options =
            json!({"max_new_tokens": 3, "frequency_penalty": 2, "presence_penalty": 2, "skip_special_tokens": false});
        config.extend(options.as_object().unwrap().clone());
    });
    let chat = |server: &Server, fields| {
        let body = json!({"messages": [{"role": "user", "content": "hi"}], "temperature": 0, "ignore_eos": true});
        server.post(CHAT, with(body, fields)).json()
    };
    let length =
        |server: &Server, most: Value| chat(server, json!({"max_tokens": most}))["usage"]["completion_tokens"].take();
    let server = Server::start(&mut serve(model.path(), "--max-model-len 64"));
    assert_eq!([json!(null), json!(5)].map(|most| length(&server, most)), [3, 5]);
    assert_eq!(chat(&server, json!({"max_tokens": 9999}))["usage"]["total_tokens"], 64);

    let text =
        |fields| chat(&server, with(json!({"max_tokens": 40}), fields))["choices"][0]["message"]["content"].take();
    assert_eq!(text(json!({})), text(json!({"frequency_penalty": 2, "presence_penalty": 2})));
    assert_ne!(text(json!({})), text(json!({"frequency_penalty": 0, "presence_penalty": 0})));
    assert_eq!(text(json!({"allowed_token_ids": [370], "max_tokens": 1})), "<|im_end|>");

    let folder = format!("--generation-config {}", model.path().display());
    for (flags, cap) in [(r#"--override-generation-config {"max_new_tokens":4}"#, 4), (&folder, 3)] {
        let capped = Server::start(&mut serve(model.path(), flags));
        assert_eq!([json!(null), json!(2), json!(50)].map(|most| length(&capped, most)), [cap, 2, cap]);
    }
}

#[test]
fn a_null_is_an_absent_field() {
    let server = Server::fixture("qwen3", "");
    let fields = "model n stop stream stream_options temperature top_k seed logprobs top_logprobs logit_bias tools \
                  tool_choice response_format suffix use_beam_search echo priority max_completion_tokens user";
    let nulls: Value = fields.split(' ').map(|name| (name, Value::Null)).collect();
    let body = with(nulls, json!({"prompt": "a", "messages": [{"role": "user"}], "max_tokens": 2, "ignore_eos": true}));
    for route in [CHAT, COMPLETIONS] {
        assert_eq!(server.post(route, body.clone()).json()["usage"]["completion_tokens"], 2);
    }
}

#[test]
fn a_bad_field_is_named() {
    let server = Server::fixture("qwen3", "");
    let valid = json!({"prompt": "a", "messages": [{"role": "user", "content": "hi"}]});
    let shared = r#"temperature -1|temperature "hot"|top_p 0|top_k -2|min_p 2|n 0|n 99999999999|presence_penalty 3|
        repetition_penalty 0|stop ""|stop [1]|logit_bias {"99999":1}|logit_bias {"a":1}|allowed_token_ids []|max_tokens 0|
        max_tokens -1|seed 1.5|cache_salt ""|use_beam_search true|thinking_token_budget -2|best_of 3|truncation_side "up"|
        response_format {"type":"json_schema"}|response_format {"type":"structural_tag"}|structured_outputs {}|
        structured_outputs {"regex":"a","choice":["a"]}|stream_options {"include_usage":true}|prompt_logprobs 21"#;
    let chat = r#"messages "hi"|messages []|messages [{"content":"hi"}]|top_logprobs 2|tool_choice "required"|
        messages [{"role":"user","content":[{"type":"image_url"}]}]|tools [{"type":"function"}]|chat_template "x"|
        reasoning_effort "some"|functions [{"name":"f"}]|max_completion_tokens 0"#;
    let completions =
        r#"prompt ""|prompt []|prompt [[]]|prompt [384]|prompt [1,"a"]|prompt null|suffix "x"|logprobs 21"#;
    for (route, cases) in [(CHAT, shared), (CHAT, chat), (COMPLETIONS, shared), (COMPLETIONS, completions)] {
        for (field, value) in cases.split('|').map(|case| case.trim().split_once(' ').unwrap()) {
            let body = with(valid.clone(), json!({field: serde_json::from_str::<Value>(value).unwrap()}));
            let answer = server.post(route, body);
            assert_eq!(answer.status, 400, "{route} {field} {value}");
            let error = answer.error(400);
            assert!(error["param"].as_str().unwrap().starts_with(field), "{route} {field} {value}: {error}");
        }
    }
    assert_eq!(server.post(CHAT, with(valid, json!({"model": "other"}))).error(404)["type"], "NotFoundError");
    let overlong = server.post(COMPLETIONS, json!({"prompt": vec![11; 3000]})).error(400);
    assert!(overlong["message"].as_str().unwrap().contains("maximum context length is 2048 tokens"));
}

#[test]
fn the_small_routes_answer_as_vllms_do() {
    let server = Server::fixture("qwen3", "--served-model-name m alias --max-model-len 1K");
    let models = server.get("/v1/models").json();
    assert_eq!((&models["data"][1]["id"], &models["data"][0]["max_model_len"]), (&json!("alias"), &json!(1024)));
    assert_eq!(server.get("/v1/models/a%6Cias").json(), models["data"][1]);
    assert_eq!(server.get("/v1/models/some/other").error(404)["param"], "model");
    assert!(models["data"][0]["root"].as_str().unwrap().ends_with("fixtures/qwen3"));

    let text = "<|im_start|>naïve 你好";
    let tokens = server.post("/tokenize", json!({"model": "alias", "prompt": text, "return_token_strs": true})).json();
    assert_eq!(
        (&tokens["token_strs"][0], &tokens["count"]),
        (&json!("<|im_start|>"), &json!(list::<u32>(&tokens["tokens"]).len()))
    );
    assert_eq!(server.post("/detokenize", json!({"tokens": tokens["tokens"]})).json()["prompt"], text);
    assert_eq!(server.post("/detokenize", json!({"tokens": [384]})).error(400)["param"], "tokens");
    assert_eq!(server.get("/tokenizer_info").json()["eos_token"], "<|im_end|>");

    assert_eq!(server.get("/version").json()["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!((server.get("/health").status, server.post("/ping", json!({})).status), (200, 200));
    assert_eq!(server.get(CHAT).headers["allow"], "POST");
    server.get("/invocations").error(404);
}
