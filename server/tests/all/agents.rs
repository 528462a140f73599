//! `/v1/messages` and `/v1/responses`: they give the model the prompt that a chat would, and their streams add up to
//! their whole replies.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::parrot;
use crate::support::{CHAT, COMPLETIONS, Server, endless, list, serve, wait_for, with};

const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";
const CALLS: [&str; 8] = [
    "<think>",
    "\nI need ",
    "the tool.\n",
    "</think>",
    "\n\nChecking both.\n",
    "<tool_call>",
    "\n{\"name\": \"maps__weather\", \"arguments\": {\"city\": ",
    "\"北京\"}}\n</tool_call>\n<tool_call>\n{\"name\": \"patch\", \"arguments\": {\"input\": \"a\\nb\"}}\n</tool_call>",
];

fn reciting(pieces: &[&str], flags: &str) -> (Server, TempDir) {
    let model = parrot::reciting(pieces);
    (Server::start(&mut serve(model.path(), flags)), model)
}

fn request(path: &str, fields: Value) -> Value {
    let base = match path {
        MESSAGES => json!({"messages": [{"role": "user", "content": "hi"}], "max_tokens": 99, "temperature": 0}),
        _ => json!({"input": "hi", "temperature": 0}),
    };
    with(base, fields)
}

/// The events of a stream, each of which must be named after its type. The body has line breaks, as a file would.
#[track_caller]
fn events(server: &Server, path: &str, fields: Value) -> Vec<Value> {
    let body = format!("{:#}", with(request(path, fields), json!({"stream": true})));
    let text = server.send("POST", path, &[], &body).text();
    let read = |event: &str| {
        let (name, data) = event.split_once("\ndata: ").unwrap_or_else(|| panic!("{text}"));
        let event: Value = serde_json::from_str(data).unwrap();
        assert!(event["type"] == name["event: ".len()..] && !data.contains('\n'), "{name}");
        event
    };
    text.split_terminator("\n\n").filter(|event| !event.starts_with(':')).map(read).collect()
}

fn append(text: &mut Value, more: &Value) {
    *text = json!(text.as_str().unwrap_or_default().to_owned() + more.as_str().unwrap());
}

fn without_ids(mut items: Value) -> Value {
    for item in items.as_array_mut().unwrap() {
        item.as_object_mut().unwrap().retain(|name, _| name != "id" && name != "call_id");
    }
    items
}

/// The content, the reason for its end and the sequence that it stopped at, the same whether it is streamed or not.
#[track_caller]
fn message(server: &Server, fields: Value) -> Value {
    let mut streamed = Value::Null;
    let mut arguments = Value::Null;
    let events = events(server, MESSAGES, fields.clone());
    assert_eq!(events.last().unwrap()["type"], "message_stop");
    for event in events {
        let delta = &event["delta"];
        let index = event["index"].as_u64().unwrap_or_default() as usize;
        match (event["type"].as_str().unwrap(), delta["type"].as_str()) {
            ("message_start", _) => streamed = event["message"].clone(),
            ("message_delta", _) => streamed = with(streamed, delta.clone()),
            ("content_block_start", _) => {
                streamed["content"].as_array_mut().unwrap().push(event["content_block"].clone());
            }
            ("content_block_stop", _) if arguments.is_string() => {
                streamed["content"][index]["input"] =
                    serde_json::from_str(arguments.take().as_str().unwrap()).unwrap_or(json!({}));
            }
            (_, Some("input_json_delta")) => append(&mut arguments, &delta["partial_json"]),
            (_, Some(kind)) => {
                let member = kind.trim_end_matches("_delta");
                append(&mut streamed["content"][index][member], &delta[member]);
            }
            _ => {}
        }
    }
    let gist = |mut it: Value| json!([without_ids(it["content"].take()), it["stop_reason"], it["stop_sequence"]]);
    let whole = gist(server.post(MESSAGES, request(MESSAGES, fields)).json());
    assert_eq!(gist(streamed), whole);
    whole
}

/// The whole response, once its output has been found the same in a stream's deltas, items and last event.
#[track_caller]
fn response(server: &Server, fields: Value) -> Value {
    let events = events(server, RESPONSES, fields.clone());
    let mut grown = Vec::new();
    let mut done = Vec::new();
    for (number, event) in events.iter().enumerate() {
        assert_eq!(event["sequence_number"], number);
        match event["type"].as_str().unwrap() {
            "response.output_item.added" => grown.push(Value::Null),
            "response.output_item.done" => {
                let item = &event["item"];
                let texts = [&item["content"][0]["text"], &item["arguments"], &item["input"]];
                assert_eq!(texts.into_iter().find(|text| text.is_string()), grown.last());
                done.push(item.clone());
            }
            _ if event["delta"].is_string() => {
                append(&mut grown[event["output_index"].as_u64().unwrap() as usize], &event["delta"]);
            }
            _ => {}
        }
    }
    let whole = server.post(RESPONSES, request(RESPONSES, fields)).json();
    let last = events.last().unwrap();
    assert_eq!(events[0]["type"], "response.created");
    assert_eq!(last["type"], format!("response.{}", whole["status"].as_str().unwrap()));
    assert_eq!(last["response"]["output"], json!(done));
    assert_eq!(without_ids(json!(done)), without_ids(whole["output"].clone()));
    whole
}

#[test]
fn a_message_has_a_block_for_its_thoughts_its_text_and_each_call() {
    let (server, _model) = reciting(&CALLS, "");
    let tools = json!({"tools": [{"name": "maps__weather", "input_schema": {}}, {"name": "patch", "type": "custom"}]});
    let blocks = json!([
        {"type": "thinking", "thinking": "I need the tool.", "signature": "unsigned"},
        {"type": "text", "text": "Checking both."},
        {"type": "tool_use", "name": "maps__weather", "input": {"city": "北京"}},
        {"type": "tool_use", "name": "patch", "input": {"input": "a\nb"}},
    ]);
    assert_eq!(message(&server, tools.clone()), json!([blocks, "tool_use", null]));

    let cut = message(&server, with(tools.clone(), json!({"max_tokens": 7})));
    assert_eq!([&cut[0][2]["input"], &cut[1]], [&json!({}), &json!("max_tokens")]);
    let single = json!({"tool_choice": {"type": "auto", "disable_parallel_tool_use": true}});
    assert_eq!(message(&server, with(tools, single))[0], json!(list::<Value>(&blocks)[..3]));
    let stopped = message(&server, json!({"stop_sequences": [" both"]}));
    assert_eq!(stopped, json!([[blocks[0], {"type": "text", "text": "Checking"}], "stop_sequence", " both"]));
}

#[test]
fn thoughts_are_closed_at_their_budget_in_every_dialect() {
    let (server, _model) = reciting(&CALLS[..5], "");
    let within = |tokens: usize| message(&server, json!({"thinking": {"type": "enabled", "budget_tokens": tokens}}));
    let cut = within(1);
    assert_eq!([&cut[0][0]["thinking"], &cut[0][1]["text"], &cut[1]], ["I need", "Checking both.\n", "end_turn"]);
    assert_eq!(within(2), message(&server, json!({})));
    assert_eq!(within(0)[0], json!([cut[0][1]]));

    let budget = json!({"thinking_token_budget": 1});
    assert_eq!(response(&server, budget.clone())["output"][0]["content"][0]["text"], "I need");
    let chat = server.post(CHAT, request(MESSAGES, budget.clone())).json();
    assert_eq!(chat["choices"][0]["message"]["content"], "<think>\nI need </think>\n\nChecking both.\n");
    assert_eq!(
        server.post(COMPLETIONS, with(budget, json!({"prompt": "a"}))).error(400)["param"],
        "thinking_token_budget"
    );
}

#[test]
fn a_response_calls_each_tool_in_the_manner_of_its_kind() {
    let (server, _model) = reciting(&CALLS, "");
    let tools = json!([
        {"type": "namespace", "name": "maps", "tools": [{"type": "function", "name": "weather"}]},
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.*/"}},
    ]);
    let reply = response(&server, json!({"tools": tools}));
    let text = json!({"type": "output_text", "text": "Checking both.", "annotations": [], "logprobs": []});
    let thoughts = json!({"type": "reasoning_text", "text": "I need the tool."});
    let items = [
        json!({"type": "reasoning", "summary": [], "content": [thoughts]}),
        json!({"type": "message", "role": "assistant", "content": [text]}),
        json!({"type": "function_call", "namespace": "maps", "name": "weather", "arguments": "{\"city\": \"北京\"}"}),
        json!({"type": "custom_tool_call", "name": "patch", "input": "a\nb"}),
    ];
    let items = items.map(|item| with(item, json!({"status": "completed"})));
    assert_eq!(without_ids(reply["output"].clone()), json!(items));
    assert_eq!((&reply["tools"], &reply["usage"]["output_tokens"]), (&tools, &json!(CALLS.len() + 1)));

    let cut = response(&server, json!({"tools": tools, "max_output_tokens": 7}));
    assert_eq!(
        [&cut["status"], &cut["output"][1]["status"], &cut["output"][2]["status"]],
        ["incomplete", "completed", "incomplete"]
    );
    let scored = response(&server, json!({"tools": tools, "include_reasoning": false, "top_logprobs": 1}));
    let tokens: Vec<Value> = list(&scored["output"][0]["content"][0]["logprobs"]);
    assert_eq!(Vec::from_iter(tokens.iter().map(|token| &token["token"])), [CALLS[4]]);
}

/// The model of this fixture is random, so two replies have the same text only if their prompts are the same.
#[test]
fn the_same_history_is_the_same_prompt_in_every_dialect() {
    let server = Server::fixture("qwen3", "--block-size 16");
    let options = json!({"temperature": 1, "seed": 5, "max_tokens": 12});
    let schema = json!({"type": "object", "properties": {"a": {"type": "integer"}}});
    let call = |id: &str, a| json!({"id": id, "function": {"name": "f", "arguments": format!("{{\"a\": {a}}}")}});
    let chat = json!({
        "tools": [{"function": {"name": "f", "parameters": schema}}], "reasoning_effort": "none",
        "messages": [
            {"role": "system", "content": "one\ntwo"},
            {"role": "user", "content": "go"},
            {"role": "assistant", "reasoning": "hm", "content": "so", "tool_calls": [call("x", 1), call("y", 2)]},
            {"role": "tool", "tool_call_id": "y", "content": "Error:\nsecond"},
            {"role": "tool", "tool_call_id": "x", "content": "first"},
        ],
    });
    let chat = server.post(CHAT, with(chat, options.clone())).json();
    let expected = (&chat["usage"]["prompt_tokens"], chat["choices"][0]["message"]["content"].as_str());

    let text = |text: &str| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});
    let call = |id: &str, a: u8| json!({"type": "tool_use", "id": id, "name": "f", "input": {"a": a}});
    let messages = json!({
        "tools": [{"name": "f", "input_schema": schema}], "thinking": {"type": "disabled"},
        "system": [text("x-anthropic-billing-header: cch=1"), text("one"), text("two")],
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "go"}}]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}, text("so"), call("x", 1)]},
            {"role": "assistant", "content": [call("y", 2)]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "y", "content": "second", "is_error": true},
                {"type": "tool_result", "tool_use_id": "x", "content": [text("first")]},
            ]},
        ],
    });
    let counted = server.post("/v1/messages/count_tokens?beta=true", messages.clone()).json();
    let reply = server.post(MESSAGES, with(messages, options.clone())).json();
    assert_eq!((&counted["input_tokens"], reply["content"][0]["text"].as_str()), expected);
    let [new, cached] = ["input_tokens", "cache_read_input_tokens"].map(|name| reply["usage"][name].as_u64().unwrap());
    assert!(new <= 16 && new + cached == *expected.0, "{reply}");

    let call = |id: &str, a| json!({"type": "function_call", "call_id": id, "name": "f", "arguments": format!("{{\"a\": {a}}}")});
    let items = json!({
        "instructions": "one\ntwo", "reasoning": {"effort": "none"}, "include": ["reasoning.encrypted_content"],
        "input": [
            {"type": "additional_tools", "tools": [{"type": "function", "name": "f", "parameters": schema}]},
            {"role": "user", "content": [{"type": "input_text", "text": "go"}]},
            {"type": "reasoning", "summary": [], "encrypted_content": "foreign"},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "so"}]},
            call("x", 1),
            call("y", 2),
            {"type": "function_call_output", "call_id": "y", "output": "Error:\nsecond"},
            {"type": "function_call_output", "call_id": "x", "output": [{"type": "input_text", "text": "first"}]},
        ],
    });
    let reply = server.post(RESPONSES, with(items, options)).json();
    assert_eq!((&reply["usage"]["input_tokens"], reply["output"][0]["content"][0]["text"].as_str()), expected);
}

#[test]
fn tools_that_a_history_adds_or_removes_are_offered_accordingly() {
    let call = "\n{\"name\": \"tool_search\", \"arguments\": {\"query\": \"f\"}}\n";
    let (server, _model) = reciting(&["<tool_call>", call, "</tool_call>"], "");
    let user = json!({"role": "user", "content": "hi"});
    let count = |body| server.post("/v1/messages/count_tokens", body).json();
    let changes = json!({"role": "system", "content": [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "a_newer_one"}}},
    ]});
    assert_eq!(
        count(json!({"tools": [{"name": "old"}], "messages": [user, changes]})),
        count(json!({"tools": [{"name": "a_newer_one"}], "messages": [user]})),
    );

    let search = json!({"type": "tool_search", "execution": "client"});
    let ask = |fields| server.post(RESPONSES, request(RESPONSES, fields)).json();
    let call = ask(json!({"tools": [search]}))["output"][0].take();
    assert_eq!([&call["type"], &call["arguments"]], [&json!("tool_search_call"), &json!({"query": "f"})]);
    let function = json!({"type": "function", "name": "f"});
    let found = json!({"type": "tool_search_output", "call_id": call["call_id"], "tools": [function]});
    let relayed =
        json!({"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "hi"}]});
    let tokens = |fields| ask(fields)["usage"]["input_tokens"].take();
    assert_eq!(
        tokens(json!({"tools": [search], "input": [relayed, call, found]})),
        tokens(json!({"tools": [search, function], "input": [user, call, found]})),
    );
}

#[test]
fn formats_forced_calls_and_begun_replies_are_obeyed() {
    let server = Server::fixture("qwen3", "");
    let format = json!({"format": {"type": "json_schema", "name": "n", "schema": {"const": [7]}}});
    let parsed = |text: &Value| serde_json::from_str::<Value>(text.as_str().unwrap()).unwrap();
    assert_eq!(parsed(&message(&server, json!({"output_config": format}))[0][0]["text"]), json!([7]));
    assert_eq!(parsed(&response(&server, json!({"text": format}))["output"][0]["content"][0]["text"]), json!([7]));

    let off = json!({"chat_template_kwargs": {"enable_thinking": false}, "tools": [{"name": "f"}, {"name": "g"}]});
    let forced = message(&server, with(off.clone(), json!({"tool_choice": {"type": "tool", "name": "g"}})));
    assert_eq!([&forced[0][0]["name"], &forced[1]], ["g", "tool_use"]);
    let allowed = json!({"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "g"}]});
    let forced = response(&server, with(off, json!({"tool_choice": allowed, "parallel_tool_calls": false})));
    assert_eq!(forced["output"][0]["name"], "g");

    let begun =
        json!([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "status": "incomplete"}]);
    let count = &server.post("/tokenize", json!({"messages": begun, "continue_final_message": true})).json()["count"];
    assert_eq!(&server.post("/v1/messages/count_tokens", json!({"messages": begun})).json()["input_tokens"], count);
    assert_eq!(&response(&server, json!({"input": begun, "max_output_tokens": 1}))["usage"]["input_tokens"], count);
}

#[test]
fn an_empty_turn_of_the_users_asks_for_a_new_reply() {
    let server = Server::fixture("qwen3", "");
    let turn = |role: &str, content: Value| json!({"role": role, "content": content});
    let history =
        |last| json!({"messages": [turn("user", json!("a")), turn("assistant", json!("b")), turn("user", last)]});
    let expected = server.post("/tokenize", history(json!(""))).json()["count"].take();
    for last in [json!(""), json!([])] {
        assert_eq!(server.post("/v1/messages/count_tokens", history(last)).json()["input_tokens"], expected);
    }
}

#[test]
fn a_stored_response_is_continued_as_if_its_history_had_been_sent() {
    let (server, _model) = reciting(&CALLS[..5], "--response-store-bytes 4M");
    let ask = |fields| server.post(RESPONSES, request(RESPONSES, fields));
    let first =
        events(&server, RESPONSES, json!({"instructions": "not carried over"})).pop().unwrap()["response"].take();
    let id = first["id"].as_str().unwrap();
    let path = format!("{RESPONSES}/{id}");
    assert_eq!(server.get(&path).json(), first);
    assert!(!server.process.log().contains(id));

    let user = || json!({"role": "user", "content": "hi"});
    let tokens = |fields| ask(fields).json()["usage"]["input_tokens"].take();
    let second = ask(json!({"previous_response_id": id})).json();
    let sent = tokens(json!({"input": [user(), first["output"][0], first["output"][1], user()]}));
    assert_eq!(second["usage"]["input_tokens"], sent);
    assert_eq!(tokens(json!({"input": [user(), {"id": first["output"][1]["id"]}, user()]})), sent);

    let unchanged = tokens(json!({"input": [user(), first["output"][0], first["output"][1]]}));
    assert_eq!(tokens(json!({"previous_response_id": id, "input": null})), unchanged);

    // A history of this size moves the request that continues it to another lane.
    let large = ask(json!({"input": [{"role": "user", "content": "hi", "id": "a".repeat(300_000)}]})).json();
    let resent = tokens(json!({"input": [user(), large["output"][0], large["output"][1], user()]}));
    assert_eq!(tokens(json!({"previous_response_id": large["id"]})), resent);

    assert_eq!(server.send("DELETE", &path, &[], "").json()["deleted"], true);
    server.get(&path).error(404);
    assert_eq!(ask(json!({"previous_response_id": id})).error(404)["param"], "previous_response_id");
    let whole = json!({"input": [user(), first["output"][1], user(), second["output"][1], user()]});
    assert_eq!(tokens(json!({"previous_response_id": second["id"]})), tokens(whole));
    let unstored = ask(json!({"store": false})).json();
    ask(json!({"previous_response_id": unstored["id"]})).error(404);
}

#[test]
fn each_api_refuses_in_its_own_shape_and_names_the_cause() {
    let server = Server::fixture("qwen3", "--max-model-len 64");
    let refused = |fields, status: u16| {
        let answer = server.post(MESSAGES, request(MESSAGES, fields));
        assert_eq!(answer.status, status);
        let body: Value = serde_json::from_str(&answer.text()).unwrap();
        assert_eq!(body["type"], "error");
        format!("{} {}", body["error"]["type"], body["error"]["message"])
    };
    assert!(refused(json!({"model": "other"}), 404).contains("not_found_error"));
    for (fields, words) in [
        (json!({"max_tokens": null}), "max_tokens is required"),
        (json!({"n": 2}), "n must be 1"),
        (json!({"stop_sequences": [""]}), "`stop_sequences`"),
        (json!({"system": "a ".repeat(99)}), "prompt is too long"),
        (json!({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}), "web_search_20250305"),
    ] {
        let error = refused(fields, 400);
        assert!(error.contains("invalid_request_error") && error.contains(words), "{error}");
    }

    let first = response(&server, json!({"max_output_tokens": 1}));
    assert_eq!(first["store"], false);
    for (fields, status, field, words) in [
        (json!({"previous_response_id": first["id"]}), 404, "previous_response_id", "--response-store-bytes"),
        (json!({"input": [{"type": "item_reference", "id": "a"}]}), 404, "input[0].id", "store: false"),
        (json!({"tools": [{"type": "web_search"}]}), 400, "tools[0].type", "web_search"),
        (json!({"input": [{"type": "computer_call"}]}), 400, "input[0].type", "computer_call"),
        (json!({"background": true}), 400, "background", "not supported"),
        (json!({"input": []}), 400, "input", "`input` must not be empty"),
    ] {
        let error = server.post(RESPONSES, request(RESPONSES, fields)).error(status);
        assert!(error["param"] == field && error["message"].as_str().unwrap().contains(words), "{error}");
    }
}

#[test]
fn a_stream_that_fails_ends_with_its_error() {
    let server = Server::fixture("qwen3", "");
    let format = json!({"format": {"type": "json_schema", "schema": {"const": [1, 2]}}});
    let failed = events(&server, MESSAGES, json!({"output_config": format, "stop_sequences": ["2"]})).pop().unwrap();
    assert_eq!([&failed["type"], &failed["error"]["type"]], ["error", "invalid_request_error"]);
    let failed = events(&server, RESPONSES, json!({"text": format, "stop": "2"}));
    let [.., error, last] = failed.as_slice() else { panic!("{failed:?}") };
    assert_eq!([&error["param"], &last["type"], &last["response"]["status"]], ["stop", "response.failed", "failed"]);
}

#[test]
fn a_stream_is_kept_alive_while_it_waits_and_then_goes_on_as_usual() {
    let server = Server::fixture("qwen3", "--max-num-seqs 1 --sse-keep-alive-interval 0.02");
    let urgent = with(endless(), json!({"n": 9999, "priority": -1, "stream": false}));
    let blocker = server.raw_post(COMPLETIONS, &urgent);
    wait_for("the seat to be taken", || (server.metric("num_requests_running") > 0.0).then_some(()));
    let fields = json!({"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2, "stream": true});
    let waiting = [
        (MESSAGES, "event: ping", "event: message_stop"),
        (RESPONSES, "event: response.in_progress", "event: response.output_item.done"),
        (CHAT, ": keep-alive", "data: [DONE]"),
    ];
    let streams = waiting.map(|(path, sign, end)| {
        let stream = server.raw_post(path, &request(path, fields.clone()));
        let mut lines = BufReader::new(stream).lines().map(Result::unwrap);
        assert_eq!(lines.by_ref().filter(|line| line == sign).take(3).count(), 3, "{path}");
        (lines, end)
    });
    drop(blocker);
    for (mut lines, end) in streams {
        assert!(lines.any(|line| line == end), "{end}");
    }
}

#[test]
fn one_key_guards_them_in_either_header() {
    let server = Server::fixture("qwen3", "--api-key secret");
    let body = json!({"messages": [{"role": "user", "content": "a"}], "input": "a", "max_tokens": 1}).to_string();
    for path in [MESSAGES, "/v1/messages/count_tokens", RESPONSES] {
        let headers = [("x-api-key", "secret"), ("authorization", "Bearer secret"), ("x-api-key", "secre")];
        assert_eq!(headers.map(|header| server.send("POST", path, &[header], &body).status), [200, 200, 401]);
    }
    assert!(server.send("POST", MESSAGES, &[], &body).text().contains("authentication_error"));
    assert_eq!(["GET", "DELETE"].map(|method| server.send(method, "/v1/responses/resp_1", &[], "").status), [401; 2]);
}
