//! `/v1/chat/completions`: a client ends up with the same reply, streamed or whole.

use serde_json::{Value, json};

use crate::parrot;
use crate::support::{CHAT, Server, list, serve, with};

const THOUGHT: [&str; 5] = ["<think>", "Two and two ", "make four.", "</think>", "It is 4."];

#[derive(Debug, Default, PartialEq)]
struct Reply {
    reasoning: String,
    content: String,
    /// Names and arguments.
    calls: Vec<(String, String)>,
    finish: String,
}

impl Reply {
    fn new(reasoning: &str, content: &str, finish: &str) -> Self {
        Self { reasoning: reasoning.into(), content: content.into(), calls: Vec::new(), finish: finish.into() }
    }

    fn add(&mut self, choice: &Value, member: &str) {
        let message = &choice[member];
        assert_eq!(message["reasoning"], message["reasoning_content"]);
        self.reasoning += message["reasoning"].as_str().unwrap_or_default();
        self.content += message["content"].as_str().unwrap_or_default();
        self.finish += choice["finish_reason"].as_str().unwrap_or_default();
        for call in message["tool_calls"].as_array().into_iter().flatten() {
            if let Some(id) = call["id"].as_str() {
                assert!(id.starts_with("chatcmpl-tool-") && call["type"] == "function");
                self.calls.push((call["function"]["name"].as_str().unwrap().to_owned(), String::new()));
            }
            assert_eq!(call["index"], json!((member == "delta").then_some(self.calls.len() - 1)));
            self.calls.last_mut().unwrap().1 += call["function"]["arguments"].as_str().unwrap();
        }
    }

    fn parsed_calls(&self) -> Value {
        self.calls
            .iter()
            .map(|(name, arguments)| json!([name, serde_json::from_str::<Value>(arguments).unwrap()]))
            .collect()
    }
}

fn request(fields: Value) -> Value {
    with(json!({"messages": [{"role": "user", "content": "hi"}], "temperature": 0, "max_tokens": 200}), fields)
}

fn weather() -> Value {
    let parameters = json!({
        "type": "object", "properties": {"city": {"enum": ["Lima"]}}, "required": ["city"], "additionalProperties": false,
    });
    json!([{"type": "function", "function": {"name": "weather", "parameters": parameters}}])
}

#[track_caller]
fn ask(server: &Server, fields: Value) -> Reply {
    let mut whole = Reply::default();
    let mut streamed = Reply::default();
    whole.add(&server.post(CHAT, request(fields.clone())).json()["choices"][0], "message");
    for event in server.post(CHAT, with(request(fields), json!({"stream": true}))).events() {
        streamed.add(&event["choices"][0], "delta");
    }
    assert_eq!(whole, streamed);
    whole
}

#[test]
fn thoughts_are_told_from_text_by_the_reasoning_parser() {
    let model = parrot::reciting(&THOUGHT);
    let server = Server::start(&mut serve(model.path(), "--reasoning-parser qwen3"));
    assert_eq!(ask(&server, json!({})), Reply::new("Two and two make four.", "It is 4.", "stop"));
    assert_eq!(ask(&server, json!({"include_reasoning": false})), Reply::new("", "It is 4.", "stop"));
    let cut = server.post(CHAT, request(json!({"max_completion_tokens": 2}))).json();
    assert_eq!(
        (&cut["choices"][0]["message"]["content"], &cut["choices"][0]["finish_reason"]),
        (&Value::Null, &json!("length"))
    );

    let bound = ask(&server, json!({"structured_outputs": {"choice": ["four"]}}));
    assert_eq!((bound.reasoning.as_str(), bound.content.trim()), ("Two and two make four.", "four"));

    let plain = Server::start(&mut serve(model.path(), ""));
    assert_eq!(ask(&plain, json!({})), Reply::new("", &THOUGHT.concat(), "stop"));
    assert_eq!(
        ask(&plain, json!({"separate_reasoning": true, "stop": "two"})),
        Reply::new("Two and two make four.", "It is 4.", "stop")
    );
    assert_eq!(ask(&plain, json!({"include_reasoning": false})), Reply::new("", "It is 4.", "stop"));
    let hidden = plain.post(CHAT, request(json!({"include_reasoning": false, "logprobs": true}))).text();
    assert!(hidden.contains("logprob") && !hidden.contains("make four"), "{hidden}");
}

#[test]
fn tool_calls_are_parsed_when_a_request_brings_tools() {
    let pieces = [
        "Checking both.",
        "<tool_call>",
        "\n{\"name\": \"weather\", \"argu",
        "ments\": {\"city\": \"Li",
        "ma\"}}\n</tool_call>\n<tool_call>\n{\"name\": \"weather\", ",
        "\"arguments\": {\"city\": \"北京 }\"}}\n",
        "</tool_call>",
    ];
    let model = parrot::reciting(&pieces);
    let server = Server::start(&mut serve(model.path(), ""));
    let reply = ask(&server, json!({"tools": weather()}));
    assert_eq!((reply.content.trim(), reply.finish.as_str()), ("Checking both.", "tool_calls"));
    assert_eq!(reply.parsed_calls(), json!([["weather", {"city": "Lima"}], ["weather", {"city": "北京 }"}]]));

    assert_eq!(ask(&server, json!({"tools": weather(), "parallel_tool_calls": false})).calls.len(), 1);
    assert_eq!(ask(&server, json!({"tools": weather(), "max_tokens": 4})).finish, "length");
    for unparsed in [json!({"tools": weather(), "tool_choice": "none"}), json!({"tools": []})] {
        assert_eq!(ask(&server, unparsed), Reply::new("", &pieces.concat(), "stop"));
    }
}

/// Qwen3.5's template opens the thoughts itself, or closes them at once, and asks for calls in XML.
#[test]
fn the_flags_of_qwen3_5s_model_card_give_thoughts_and_typed_calls() {
    let template = "{{ tools | tojson }} Call them as <function=name>. {{ messages[0].content }}<think>\n\
                    {% if enable_thinking is false %}\n</think>\n\n{% endif %}";
    let call = "\n\n<tool_call>\n<function=weather>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>";
    let model = parrot::reciting(&["Hm, yes.", "</think>", call]);
    std::fs::write(model.path().join("chat_template.jinja"), template).unwrap();
    let flags =
        "--reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser qwen3_coder --language-model-only";
    let server = Server::start(&mut serve(model.path(), flags));
    let mut tools = weather();
    tools[0]["function"]["parameters"]["properties"]["days"] = json!({"type": "integer"});

    let reply = ask(&server, json!({"tools": tools}));
    assert_eq!((reply.reasoning.as_str(), reply.content.trim()), ("Hm, yes.", ""));
    assert_eq!(reply.parsed_calls(), json!([["weather", {"days": 2}]]));
    let direct = ask(&server, json!({"tools": tools, "chat_template_kwargs": {"enable_thinking": false}}));
    assert_eq!((direct.reasoning.as_str(), direct.content.trim_end()), ("", "Hm, yes.</think>"));
}

#[test]
fn a_tool_choice_forces_a_call() {
    let server = Server::fixture("qwen3", "");
    for (choice, finish) in
        [(json!("required"), "tool_calls"), (json!({"type": "function", "function": {"name": "weather"}}), "stop")]
    {
        let reply = ask(
            &server,
            json!({"tools": weather(), "tool_choice": choice, "parallel_tool_calls": false, "response_format": {"type": "json_object"}}),
        );
        assert_eq!((reply.parsed_calls(), reply.finish.as_str()), (json!([["weather", {"city": "Lima"}]]), finish));
    }
}

#[test]
fn a_stream_opens_with_the_role_and_ends_with_the_usage() {
    let server = Server::fixture("qwen3", "");
    let options = json!({"include_usage": true, "continuous_usage_stats": true});
    let fields = json!({
        "stream": true, "stream_options": options, "max_tokens": 3, "ignore_eos": true, "logprobs": true,
        "top_logprobs": 2, "return_token_ids": true, "allowed_token_ids": [160],
    });
    let events: Vec<_> = server.post(CHAT, request(fields)).events().collect();
    let [opening, first, _, last, usage] = events.as_slice() else { panic!("{events:?}") };
    assert!(events.iter().all(|event| event["object"] == "chat.completion.chunk" && event["id"] == opening["id"]));
    assert_eq!(opening["choices"][0]["delta"], json!({"role": "assistant", "content": ""}));
    assert_eq!(list::<u32>(&opening["prompt_token_ids"]).len(), usage["usage"]["prompt_tokens"]);
    assert_eq!((&first["choices"][0]["token_ids"], &first["usage"]["completion_tokens"]), (&json!([160]), &json!(1)));
    let logprobs = &first["choices"][0]["logprobs"]["content"][0];
    assert!(matches!(list::<u8>(&logprobs["bytes"])[..], [0x80..=0xFF]), "part of a character keeps its own byte");
    assert_eq!(list::<Value>(&logprobs["top_logprobs"]).len(), 2);
    assert_eq!(last["choices"][0]["finish_reason"], "length");
    assert_eq!((&usage["choices"], &usage["usage"]["completion_tokens"]), (&json!([]), &json!(3)));
}

#[test]
fn the_fields_of_a_chat_reach_the_template() {
    let server = Server::fixture("qwen3", "--trust-request-chat-template");
    let prompt = |fields: Value| {
        let tokens = server.post("/tokenize", request(fields)).json();
        server.post("/detokenize", tokens).json()["prompt"].as_str().unwrap().to_owned()
    };
    let parts = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
    let rendered = prompt(json!({"messages": [{"role": "user", "content": parts}]}));
    assert_eq!(rendered, "<|im_start|>user\na\nb<|im_end|>\n<|im_start|>assistant\n");
    assert!(prompt(json!({"reasoning_effort": "none"})).contains("</think>"));
    assert!(
        !prompt(json!({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": true}}))
            .contains("think>")
    );
    assert!(prompt(json!({"add_generation_prompt": false})).ends_with("hi<|im_end|>\n"));
    assert!(prompt(json!({"continue_final_message": true})).ends_with("user\nhi"));

    let call =
        json!({"id": "c", "type": "function", "function": {"name": "weather", "arguments": "{\"city\": \"Lima\"}"}});
    let messages = json!([
        {"role": "assistant", "content": null, "reasoning_content": "why", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "snow"},
    ]);
    let template = "{{ messages[0].reasoning_content }} {{ messages[0].tool_calls[0].function.arguments.city }} \
                    {{ messages[1].tool_call_id }} {{ tools[0].function.name }}";
    assert_eq!(
        prompt(json!({"messages": messages, "tools": weather(), "chat_template": template})),
        "why Lima c weather"
    );
}

fn form(schema: Value) -> Value {
    json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}})
}

#[test]
fn a_format_leaves_tools_callable_in_each_style() {
    let fields = json!({"tools": weather(), "response_format": form(json!({"required": ["sunny"], "type": "object"}))});
    for (parser, call) in [
        ("hermes", "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Lima\"}}\n</tool_call>"),
        (
            "qwen3_coder",
            "<tool_call>\n<function=weather>\n<parameter=city>\nLima\n</parameter>\n</function>\n</tool_call>",
        ),
        ("llama3_json", "{\"name\": \"weather\", \"parameters\": {\"city\": \"Lima\"}}"),
        ("pythonic", "[weather(city='Lima')]"),
    ] {
        let model = parrot::reciting(&["<think>", "Hm, yes.", "</think>", &format!("\n\n{call}")]);
        let server = Server::start(&mut serve(model.path(), &format!("--tool-call-parser {parser}")));
        for fields in [fields.clone(), json!({"tools": weather()})] {
            let reply = ask(&server, fields);
            assert_eq!(
                (reply.parsed_calls(), &*reply.finish),
                (json!([["weather", {"city": "Lima"}]]), "tool_calls"),
                "{parser}"
            );
        }
    }
    let answer = "{\"sunny\": \"<tool_call>\"}";
    let model = parrot::reciting(&[answer]);
    assert_eq!(ask(&Server::start(&mut serve(model.path(), "")), fields), Reply::new("", answer, "stop"));
}

#[test]
fn a_finished_reply_that_misses_its_schema_is_an_error() {
    let model = parrot::reciting(&["[1, ", "1.0]"]);
    let server = Server::start(&mut serve(model.path(), ""));
    assert_eq!(ask(&server, json!({"response_format": form(json!({"type": "array"}))})).content, "[1, 1.0]");
    let unique = request(json!({"response_format": form(json!({"uniqueItems": true}))}));
    let error = server.post(CHAT, unique.clone()).error(400);
    assert!(error["message"].as_str().unwrap().contains("`uniqueItems`"), "{error}");
    let events: Vec<_> = server.post(CHAT, with(unique.clone(), json!({"stream": true}))).events().collect();
    assert_eq!(events.last().unwrap()["error"], error);
    assert!(events.iter().all(|event| event["choices"][0]["finish_reason"].is_null()));
    assert_eq!(server.post(CHAT, with(unique.clone(), json!({"stop": ","}))).error(400)["param"], "stop");
    assert_eq!(
        server.post(CHAT, with(unique, json!({"max_tokens": 1}))).json()["choices"][0]["finish_reason"],
        "length"
    );
}

#[test]
fn tools_that_the_template_would_drop_are_refused_unless_a_call_is_forced() {
    let server = Server::fixture("qwen3", "--trust-request-chat-template");
    let blind = json!({"tools": weather(), "chat_template": "{{ messages[0].content }}", "parallel_tool_calls": false});
    assert!(server.post(CHAT, request(blind.clone())).error(400)["message"].as_str().unwrap().contains("template"));
    assert_eq!(ask(&server, with(blind, json!({"tool_choice": "required"}))).calls.len(), 1);
}

#[test]
fn any_history_that_a_client_replays_is_taken() {
    let server = Server::fixture("qwen3", "--trust-request-chat-template");
    let template = "{% for m in messages %}{{ m.role }}|{{ m.reasoning }}|{{ m.content }}|\
                    {% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}{% endfor %}";
    let call = |arguments: Value| json!([{"id": "c", "function": {"name": "f", "arguments": arguments}}]);
    let thinking =
        json!([{"type": "thinking", "thinking": "hm"}, {"type": "redacted_thinking", "data": "x"}, "a", {"text": "b"}]);
    let summary = json!([{"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]}]);
    let using = json!([{"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}]);
    let with_a = r#"assistant|||{"name": "f", "arguments": {"a": 1}}"#;
    for (message, expected) in [
        (json!({"tool_calls": call(json!("{\"a\": "))}), r#"assistant|||{"name": "f", "arguments": {}}"#),
        (json!({"tool_calls": call(json!({"a": 1}))}), with_a),
        (json!({"function_call": {"name": "f", "arguments": "{\"a\": 1}"}}), with_a),
        (json!({"content": using}), with_a),
        (json!({"content": using, "tool_calls": call(json!({"a": 1}))}), with_a),
        (json!({"content": thinking}), "assistant|hm|a\nb|"),
        (json!({"content": summary}), "assistant|hm||"),
        (json!({"role": "tool", "content": [{"id": 1}]}), "tool||[{\"id\":1}]|"),
        (json!({"content": "a", "reasoning": {"id": "r"}}), "assistant||a|"),
        (json!({"refusal": "no"}), "assistant||no|"),
        (json!({"role": "function", "content": {"a": 1}}), "tool||{\"a\":1}|"),
    ] {
        let body = json!({"messages": [with(json!({"role": "assistant"}), message)], "chat_template": template, "max_tokens": 1});
        server.post(CHAT, body.clone()).json();
        assert_eq!(server.post("/detokenize", server.post("/tokenize", body).json()).json()["prompt"], expected);
    }
    let cut = server.send("POST", "/tokenize", &[], r#"{"messages": [{"role": "user", "content": "a\ud83d"}]}"#).json();
    assert!(server.post("/detokenize", cut).json()["prompt"].as_str().unwrap().contains("a\u{fffd}"));
}
