//! Prefill apart from decode, as a router drives it.

use std::process::Command;

use jumar_tests::fixtures;
use serde_json::{Value, json};

use crate::cluster::Hosts;
use crate::support::{CHAT, COMPLETIONS, Server, refusal, serve, wait_for, with};

/// The flag, as one word.
fn role(name: &str) -> String {
    format!("--kv-transfer-config={}", json!({"kv_connector": "MooncakeConnectorV1", "kv_role": name, "kv_port": "0"}))
}

fn keyed(flags: &str) -> Command {
    let mut command = serve(fixtures::path("qwen3"), flags);
    command.env("JUMAR_CLUSTER_KEY", "secret");
    command
}

fn first_leg(body: &Value) -> Value {
    let params = json!({
        "do_remote_decode": true, "do_remote_prefill": false, "remote_engine_id": null, "remote_block_ids": null,
        "remote_host": null, "remote_port": null,
    });
    with(body.clone(), json!({"max_tokens": 1, "kv_transfer_params": params}))
}

#[test]
fn a_decoder_takes_over_from_each_host_of_a_prefill_cluster() {
    let hosts = Hosts::new(&fixtures::path("qwen3"), 2, &role("kv_producer"));
    let _follower = hosts.spawn(1);
    let producer = Server::start(&mut hosts.command(0));
    let consumer = Server::start(&mut keyed(&format!("{} --kv-offloading-size 0.1", role("kv_consumer"))));
    let options = json!({"max_tokens": 5, "temperature": 0, "logprobs": true});
    let chat = json!({"messages": [{"role": "user", "content": "How far is it to the sea from here?"}]});
    let mut ports = Vec::new();
    let mut tokens = 0.0;
    for (replica, route, body) in [("0", CHAT, chat), ("1", COMPLETIONS, json!({"prompt": "Hello there"}))] {
        let body = with(body, options.clone());
        let first = producer.send("POST", route, &[("X-data-parallel-rank", replica)], &first_leg(&body).to_string());
        let params = first.json()["kv_transfer_params"].take();
        assert_eq!((&params["do_remote_prefill"], &params["do_remote_decode"]), (&json!(true), &json!(false)));
        ports.push(params["remote_port"].clone());

        let reply = consumer.post(route, with(body.clone(), json!({"kv_transfer_params": params}))).json();
        assert_eq!(reply["choices"], producer.post(route, body).json()["choices"]);
        tokens += reply["usage"]["prompt_tokens"].as_f64().unwrap() - 1.0;
        assert_eq!(consumer.metric("external_prefix_cache_hits_total"), tokens);
    }
    assert_ne!(ports[0], ports[1]);
    assert_eq!(consumer.metric("jumar:kv_transfer_failures_total"), 0.0);
    assert!(consumer.metric("jumar:kv_offload_bytes") > 0.0);
    wait_for("both to be counted", || (producer.metric("jumar:kv_handovers_fetched_total") == 2.0).then_some(()));
    producer.wait_until_idle();
}

#[test]
fn messages_and_responses_are_handed_over_too() {
    let server = Server::start(&mut keyed(&role("kv_both")));
    let turns = json!([{"role": "user", "content": "Hello"}]);
    for (route, input) in [("/v1/messages", "messages"), ("/v1/responses", "input")] {
        let body = json!({input: turns, "max_tokens": 3, "cache_salt": route});
        let params = server.post(route, first_leg(&body)).json()["kv_transfer_params"].take();
        let before = server.metric("external_prefix_cache_hits_total");
        let reply = server.post(route, with(body, json!({"kv_transfer_params": params}))).json();
        assert!(reply["usage"].is_object() && reply.get("kv_transfer_params").is_none());
        assert!(server.metric("external_prefix_cache_hits_total") > before, "{route}");
    }
}

#[test]
fn params_that_make_no_sense_are_refused_and_those_that_lead_nowhere_are_ignored() {
    let server = Server::start(&mut keyed(&role("kv_both")));
    let body = json!({"prompt": "Hello", "max_tokens": 3, "temperature": 0});
    let post = |params| server.post(COMPLETIONS, with(body.clone(), json!({"kv_transfer_params": params})));
    for (params, field) in [
        (json!("yes"), "kv_transfer_params"),
        (json!({"do_remote_decode": true, "do_remote_prefill": true}), "kv_transfer_params"),
        (json!({"do_remote_prefill": true, "remote_port": 70_000}), "kv_transfer_params.remote_port"),
    ] {
        assert_eq!(post(params).error(400)["param"], field);
    }
    server.post(COMPLETIONS, with(first_leg(&body), json!({"stream": true}))).error(400);

    let wanted = post(json!({})).json()["choices"].take();
    let unsigned = with(
        server.post(COMPLETIONS, first_leg(&body)).json()["kv_transfer_params"].take(),
        json!({"remote_signature": ""}),
    );
    for params in [unsigned, json!({"do_remote_prefill": true, "remote_block_ids": [[1, 2]]})] {
        assert_eq!(post(params).json()["choices"], wanted);
    }
    assert_eq!(server.metric("jumar:kv_transfer_failures_total"), 2.0);
    assert_eq!(server.metric("jumar:kv_handovers_fetched_total"), 0.0);
}

#[test]
fn the_api_key_does_not_let_a_producer_leave_loopback() {
    let mut command = serve(fixtures::path("qwen3"), &format!("{} --api-key known", role("kv_producer")));
    // The start ends before any socket is opened.
    assert!(refusal(command.env("VLLM_HOST_IP", "192.0.2.1")).contains("JUMAR_CLUSTER_KEY"));
}
