//! What comes over HTTP is transformers' numbers, whatever the flags; and on the CPU, the same bits.

use jumar_tests::fixtures::{self, Expected};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{COMPLETIONS, Server, list, prompts, refusal, serve};

#[test]
fn a_dense_model_matches_transformers() {
    for flags in ["", "--max-num-batched-tokens 48 --max-num-seqs 8 --block-size 64 --enforce-eager"] {
        Server::fixture("qwen3", flags).assert_matches_transformers("qwen3");
    }
}

#[test]
fn a_moe_model_matches_transformers_in_every_mode() {
    for mode in ["eager", "decode-only", "full"] {
        Server::fixture("qwen3-moe", &format!("--execution-mode {mode}")).assert_matches_transformers("qwen3-moe");
    }
}

#[test]
fn a_model_split_over_ranks_matches_transformers() {
    Server::fixture("qwen3", "-tp 4 --flashcomm on").assert_matches_transformers("qwen3");
    Server::fixture("qwen3-moe", "-tp 2 -dp 2 -ep").assert_matches_transformers("qwen3-moe");
}

#[test]
fn a_hybrid_matches_transformers_alone_and_over_ranks() {
    for (name, flags) in [
        ("hybrid/qwen3.5", ""),
        ("hybrid/qwen3.5-text-yarn-odd", "-tp 3 --flashcomm on"),
        ("hybrid/qwen3.5-moe-fused-odd", "-tp 3 --multi-stream on --prefetch on"),
        ("hybrid/qwen3-next", "-tp 2 -dp 2 -ep --flashcomm on --multi-stream on"),
    ] {
        let folder = fixtures::copy(name);
        Server::start(&mut serve(folder.path(), flags)).assert_matches_transformers(name);
    }
}

#[test]
fn a_size_that_does_not_divide_the_heads_is_refused() {
    assert!(refusal(&mut serve(fixtures::path("qwen3"), "-tp 3")).contains("heads"));
}

#[test]
fn company_preemption_streams_and_threads_change_no_bit() {
    let prompts = prompts("qwen3-moe", 6);
    let plain =
        Server::fixture("qwen3-moe", "--enforce-eager --multi-stream off --prefetch off --no-enable-prefix-caching");
    let alone: Vec<_> = prompts.chunks(1).flat_map(|prompt| plain.generate(prompt, 48)).collect();

    let tight =
        Server::fixture("qwen3-moe", "--block-size 32 --num-gpu-blocks-override 8 --max-model-len 128 --threads 1");
    assert_eq!(tight.generate(&prompts, 48), alone);
    assert!(tight.metric("num_preemptions_total") > 0.0);
    tight.wait_until_idle();

    let busy =
        Server::fixture("qwen3-moe", "--multi-stream on --prefetch on --max-num-batched-tokens 16 --max-num-seqs 8");
    assert_eq!(busy.generate(&prompts, 48), alone);
}

#[test]
fn a_prefix_cache_hit_changes_no_bit_and_a_salt_prevents_it() {
    let server = Server::fixture("qwen3", "--block-size 32 --enable-prompt-tokens-details");
    let prompt = [Expected::of("qwen3").prompt[..70].to_vec()];
    assert_eq!(server.generate(&prompt, 8), server.generate(&prompt, 8));
    assert_eq!(server.metric("prefix_cache_hits_total"), 64.0);
    let cached = |salt: Option<&str>| {
        let reply = server.post(COMPLETIONS, json!({"prompt": prompt, "max_tokens": 1, "cache_salt": salt})).json();
        reply["usage"]["prompt_tokens_details"]["cached_tokens"].clone()
    };
    assert_eq!((cached(None), cached(Some("mine"))), (json!(64), json!(0)));
}

#[test]
fn speculation_changes_no_token() {
    // With two tokens to choose from, the reply soon repeats itself.
    let body = json!({"prompt": [11, 12, 11, 12], "allowed_token_ids": [11, 12], "max_tokens": 64, "seed": 3});
    let reply = |server: &Server| server.post(COMPLETIONS, body.clone()).json()["choices"].take();
    let drafting = Server::fixture("qwen3", r#"--speculative-config {"method":"ngram","num_speculative_tokens":3}"#);
    assert_eq!(reply(&drafting), reply(&Server::fixture("qwen3", "")));
    for kind in ["accepted", "verified"] {
        let name = format!("spec_decode_num_{kind}_tokens");
        let at =
            |position| drafting.metric_where(&format!("{name}_per_pos_total"), &format!("position=\"{position}\""));
        let counts = [2, 1, 0].map(at);
        assert!(counts.is_sorted() && counts[2] > 0.0, "{counts:?}");
        assert_eq!(counts.iter().sum::<f64>(), drafting.metric(&format!("{name}_total")));
    }
}

#[test]
fn the_trace_is_written_by_the_exit_and_shows_the_alternate_stream_at_work() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    let mut server =
        Server::start(serve(fixtures::path("qwen3"), "--enforce-eager --multi-stream on --trace").arg(&path));
    server.generate(&[vec![11, 12, 13]], 4);
    server.process.signal(Signal::TERM);
    assert!(server.process.wait().success());
    let trace: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let events: Vec<Value> = list(&trace["traceEvents"]);
    let track = events
        .iter()
        .find(|event| event["args"]["name"].as_str().is_some_and(|name| name.contains("alternate")))
        .unwrap();
    assert!(
        events
            .iter()
            .any(|event| event["ph"] == "X" && (&event["pid"], &event["tid"]) == (&track["pid"], &track["tid"]))
    );
}
