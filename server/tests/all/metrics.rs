//! `/metrics` and the log.

use jumar_tests::fixtures;
use serde_json::json;

use crate::support::{COMPLETIONS, Server, endless, serve, wait_for, with};

#[test]
fn a_request_is_counted_under_vllms_names() {
    let server = Server::fixture("qwen3", "--block-size 32 --num-gpu-blocks-override 64");
    server.post(COMPLETIONS, json!({"prompt": [11, 12, 13], "max_tokens": 5, "ignore_eos": true})).json();
    server.wait_until_idle();
    for (name, value) in [
        ("prompt_tokens_total", 3),
        ("generation_tokens_total", 5),
        ("gpu_prefix_cache_queries_total", 3),
        ("gpu_cache_usage_perc", 0),
        ("time_to_first_token_seconds_count", 1),
        ("inter_token_latency_seconds_count", 4),
        ("time_per_output_token_seconds_count", 4),
        ("request_time_per_output_token_seconds_count", 1),
        ("e2e_request_latency_seconds_count", 1),
        ("request_queue_time_seconds_count", 1),
        ("request_prompt_tokens_sum", 3),
        ("request_generation_tokens_sum", 5),
        ("request_max_num_generation_tokens_sum", 5),
        ("request_params_max_tokens_sum", 5),
        ("request_params_n_sum", 1),
        ("iteration_tokens_total_sum", 7),
    ] {
        assert_eq!(server.metric_where(name, r#"model_name="m",engine="0""#), f64::from(value), "{name}");
    }
    assert_eq!(server.metric_where("request_success_total", r#"finished_reason="length""#), 1.0);
    assert_eq!(server.metric_where("cache_config_info", r#"block_size="32",num_gpu_blocks="64""#), 1.0);
}

#[test]
fn each_replica_counts_its_states_and_snapshots() {
    let model = fixtures::copy("hybrid/qwen3-next-mixed-odd");
    let server = Server::start(&mut serve(model.path(), "-dp 2 --block-size 32 --max-num-seqs 1 --state-snapshots 2"));
    // The second prompt leaves the first after one block, and the third resumes there.
    for last in [12, 13, 14] {
        let prompt = [[11; 40], [last; 40]].concat();
        let body = json!({"prompt": prompt, "max_tokens": 1}).to_string();
        server.send("POST", COMPLETIONS, &[("X-data-parallel-rank", "1")], &body).json();
        server.wait_until_idle();
    }
    for (name, values) in [
        ("jumar:state_slots_used", [0, 0]),
        ("jumar:state_slots", [3, 3]),
        ("jumar:state_snapshots", [0, 2]),
        ("jumar:state_snapshots_limit", [2, 2]),
        ("jumar:state_snapshots_taken_total", [0, 4]),
        ("jumar:state_snapshots_evicted_total", [0, 2]),
        ("jumar:state_recomputed_tokens_total", [0, 32]),
        ("prefix_cache_hits_total", [0, 32]),
    ] {
        let counted = [0, 1].map(|replica| server.metric_where(name, &format!("engine=\"{replica}\"")));
        assert_eq!(counted, values.map(f64::from), "{name}");
    }
}

#[test]
fn a_header_picks_the_replica() {
    let server = Server::fixture("qwen3", "-dp 2");
    let body = json!({"prompt": "a", "max_tokens": 3, "ignore_eos": true}).to_string();
    let send = |rank| server.send("POST", COMPLETIONS, &[("X-data-parallel-rank", rank)], &body);
    send("1").json();
    server.wait_until_idle();
    for name in ["generation_tokens_total", "request_generation_tokens_sum"] {
        assert_eq!(
            [r#"engine="0""#, r#"engine="1""#].map(|label| server.metric_where(name, label)),
            [0.0, 3.0],
            "{name}"
        );
    }
    assert_eq!([send("2").status, send("first").status], [400; 2]);
}

#[test]
fn clients_that_leave_give_their_blocks_back() {
    let server = Server::fixture("qwen3", "");
    server.post(COMPLETIONS, endless()).events().next().unwrap();
    let whole = server.raw_post(COMPLETIONS, &with(endless(), json!({"stream": false})));
    wait_for("the second request", || {
        (server.metric("request_params_n_count") == 1.0 && server.get("/load").json()["server_load"] == 1).then_some(())
    });
    drop(whole);
    server.wait_until_idle();
    assert_eq!(server.metric_where("request_success_total", "abort"), 128.0);
}

#[test]
fn a_clients_text_stays_text_in_logs_headers_and_labels() {
    let server = Server::start(serve(fixtures::path("qwen3"), "--served-model-name").arg("a\"b\\\nc"));
    assert_eq!(server.metric_where("num_requests_running", r#"model_name="a\"b\\\nc""#), 0.0);

    let id = "x\r\nforged: \u{1b}[2J";
    let answer = server.post(COMPLETIONS, json!({"prompt": "a private prompt", "max_tokens": 1, "request_id": id}));
    assert!(!answer.headers.contains_key("forged"));
    assert_eq!(answer.json()["id"], format!("cmpl-{id}"));
    let line = server.process.logged("forged");
    assert!(line.contains(r#"id="cmpl-x\r\nforged: \u{1b}[2J""#) && line.contains("output_tokens=1"), "{line}");

    server.post(COMPLETIONS, json!({"prompt": "a", "temperature": "a private value"})).error(400);
    assert!(server.process.logged("refused").contains("temperature") && !server.process.log().contains("private"));
    let named = server.send("POST", COMPLETIONS, &[("x-request-id", "mine")], r#"{"prompt": "a", "max_tokens": 1}"#);
    assert_eq!(named.headers["x-request-id"], "mine");
}
