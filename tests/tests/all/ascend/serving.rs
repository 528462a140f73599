//! Whole engines: transformers' numbers, and the same numbers under load.

use std::iter::zip;

use jumar::{
    Choice, DeviceKind, Engine, ExecutionMode, Format, LoadOptions, PromptLookup, Request, Settings, Switch, TokenId,
};
use jumar_tests::emulator::{self, Counters, SOCS};
use jumar_tests::fixtures::Expected;

use super::{greedy, on, on_every_family, score, start, start_with};

on_every_family!(
    a_dense_model_keeps_its_numbers_under_load,
    a_sharded_moe_model_keeps_its_numbers_under_load,
    speculation_keeps_the_numbers,
    a_grammar_holds_beside_a_free_stream_and_under_drafts
);

fn on_the_cpu(fixture: &str) -> Engine {
    let mut settings = Settings::default();
    settings.device.kind = DeviceKind::Cpu;
    settings.device.threads = Some(1);
    settings.cache.blocks = Some(256);
    start(fixture, settings).unwrap()
}

/// Five requests in a pool that holds three: prompts are chunked among decodes, sequences are preempted, and the batch
/// shrinks through the buckets as they end. The CPU then scores what each generated.
pub(super) fn assert_numbers_under_load(fixture: &str, mut settings: Settings) {
    let parallel = &settings.parallel;
    let is_spread =
        parallel.decode_context_parallel > 1 || parallel.tensor_parallel.min(parallel.prefill_context_parallel) > 1;
    let spread = if is_spread { 2 } else { 1 };
    let edge = *settings.cache.block_size.get_or_insert(64 / spread) * spread;
    settings.cache.blocks = Some(5);
    settings.cache.max_model_len = Some(310);
    let engine = start(fixture, settings).unwrap();
    let expected = Expected::of(fixture);

    let prompts = [(0, edge - 4), (7, edge - 6), (20, edge + 36), (3, 1), (40, edge - 9)]
        .map(|(first, length)| &expected.prompt[first..][..length]);
    let requests = zip(prompts, [14, 12, 4, 22, 17])
        .map(|(prompt, tokens)| engine.prepare(greedy(prompt, tokens).logprobs(0)).unwrap());
    let choices = engine.submit(requests.collect::<Vec<_>>()).unwrap().wait().unwrap().choices;
    assert!(engine.stats().iter().any(|stats| stats.preemptions > 0), "the pool was meant to run short");

    assert_the_cpu_agrees(fixture, &prompts, choices);
    expected.assert_matches(&score(&engine, &expected.prompt), fixture);
}

/// Demands that the CPU gives the generated tokens the log-probabilities that they came with.
pub(super) fn assert_the_cpu_agrees(fixture: &str, prompts: &[&[TokenId]], choices: Vec<Choice>) {
    let expected = Expected::of(fixture);
    let cpu = on_the_cpu(fixture);
    let mut errors = Vec::new();
    for (prompt, choice) in zip(prompts, choices) {
        let all: Vec<TokenId> = prompt.iter().copied().chain(choice.tokens.iter().map(|token| token.id)).collect();
        let found = choice.tokens.iter().map(|token| token.logprobs.as_ref().unwrap().logprob);
        errors.extend(zip(found, &score(&cpu, &all)[prompt.len() - 1..]).map(|(found, wanted)| (found - wanted).abs()));
    }
    errors.sort_by(f32::total_cmp);
    let median = errors[errors.len() / 2];
    let p90 = errors[errors.len() * 9 / 10];
    assert!(
        median <= 1.5 * expected.bf16.median && p90 <= 3.0 * expected.bf16.p95,
        "{median}, {p90}, {:?}",
        expected.bf16
    );
}

fn a_dense_model_keeps_its_numbers_under_load(soc: &str) {
    let mut settings = emulator::settings();
    settings.execution.multi_stream = Switch::On;
    // A3 is A2 to the back end, so it takes the walked path.
    if soc == SOCS[1] {
        settings.execution.mode = ExecutionMode::Eager;
    }
    assert_numbers_under_load("qwen3", settings);
}

fn a_sharded_moe_model_keeps_its_numbers_under_load(soc: &str) {
    let mut settings = emulator::settings();
    settings.parallel.tensor_parallel = 2;
    settings.parallel.expert_parallel = soc != SOCS[3];
    if soc == SOCS[1] {
        settings.execution.mode = ExecutionMode::DecodeOnly;
        settings.parallel.flashcomm = Switch::On;
    }
    assert_numbers_under_load("qwen3-moe", settings);
}

fn a_grammar_holds_beside_a_free_stream_and_under_drafts(soc: &str) {
    let mut settings = emulator::settings();
    if soc == SOCS[1] {
        settings.parallel.tensor_parallel = 2;
    }
    assert_a_grammar_holds_under_drafts(settings);
}

/// Prompts and replies are made of the same two tokens, so that drafts are both accepted and refuted.
pub(super) fn assert_a_grammar_holds_under_drafts(mut settings: Settings) {
    settings.scheduling.prompt_lookup = Some(PromptLookup::default());
    let engine = start("qwen3", settings).unwrap();

    let free = engine.generate(greedy(&[5, 9], 12)).unwrap();
    let held = Request::new("1").temperature(0.0).max_tokens(40).format(Format::Regex("(12){8}".into()));
    assert_eq!(engine.generate(held).unwrap().wait().unwrap().choices[0].text, "12".repeat(8));
    assert_eq!(free.wait().unwrap().usage.completion_tokens, 12);
    assert!(engine.stats()[0].accepted_tokens > 0);
}

fn speculation_keeps_the_numbers(soc: &str) {
    const TOKENS: [TokenId; 2] = [5, 9];
    let mut settings = emulator::settings();
    settings.scheduling.prompt_lookup = Some(PromptLookup::default());
    settings.cache.block_size = Some(64);
    if soc == SOCS[1] {
        settings.parallel.tensor_parallel = 2;
    }
    let engine = start("qwen3", settings).unwrap();

    // The longer replies cross the end of a block.
    let pattern: Vec<TokenId> = (0..58u32).map(|at| TOKENS[at.count_ones() as usize % 2]).collect();
    let prompts = [&pattern[..], &pattern[5..], &pattern[..9]];
    let requests = prompts.map(|prompt| {
        let mut request = greedy(prompt, 20).logprobs(0);
        request.sampling.allowed_tokens = Some(TOKENS.into());
        engine.prepare(request).unwrap()
    });
    let choices = engine.submit(requests).unwrap().wait().unwrap().choices;
    let stats = engine.stats().remove(0);
    assert!(0 < stats.accepted_tokens && stats.accepted_tokens < stats.draft_tokens, "{stats:?}");
    assert_the_cpu_agrees("qwen3", &prompts, choices);
}

fn generate(engine: &Engine, request: Request) -> Vec<TokenId> {
    engine.generate(request).unwrap().wait().unwrap().choices[0].tokens.iter().map(|token| token.id).collect()
}

#[test]
fn a_steady_step_launches_only_attention_outside_a_graph_and_allocates_nothing() {
    on(SOCS[0], || {
        let engine = start("qwen3-moe", emulator::settings()).unwrap();
        let counters = Counters::open();
        let prompt = Expected::of("qwen3-moe").prompt;
        generate(&engine, greedy(&prompt[..40], 3));
        let symbols = [
            "*GetWorkspaceSize",
            "aclnnFusedInferAttentionScoreV4",
            "aclrtMalloc",
            "aclrtMallocHost",
            "aclCreateTensor",
            "aclrtMemsetAsync",
        ];
        let before = symbols.map(|symbol| counters.calls(symbol));
        generate(&engine, greedy(&prompt[1..41], 6));
        let during: Vec<_> = zip(symbols, before).map(|(symbol, before)| counters.calls(symbol) - before).collect();
        assert_eq!(during, [12, 12, 0, 0, 0, 0], "six steps of two layers");
        assert!(counters.calls("aclrtCmoAsync") > 0, "the decode graphs prefetch");
    });
}

/// Replies of different lengths under different rules, one of them with a grammar.
fn replies(change: impl FnOnce(&mut Settings)) -> Vec<Vec<TokenId>> {
    let mut settings = emulator::settings();
    settings.parallel.tensor_parallel = 2;
    change(&mut settings);
    let engine = start("qwen3", settings).unwrap();
    let prompt = Expected::of("qwen3").prompt;
    let mut requests = [(9, 14), (30, 5), (2, 11), (4, 9)].map(|(length, tokens)| {
        let mut request = greedy(&prompt[..length], tokens).temperature(1.5).seed(5);
        request.sampling.top_k = Some(20);
        request
    });
    requests[1].sampling.frequency_penalty = 1.5;
    requests[2].logprobs = Some(2);
    requests[3] = requests[3].clone().format(Format::Regex("[a-z]{40}".into()));
    requests[3].stopping.ignore_eos = false;
    let requests = requests.map(|request| engine.prepare(request).unwrap());
    let choices = engine.submit(requests).unwrap().wait().unwrap().choices;
    choices.iter().map(|choice| choice.tokens.iter().map(|token| token.id).collect()).collect()
}

#[test]
fn chained_steps_that_sample_on_the_device_give_the_tokens_of_single_steps_on_the_host() {
    on(SOCS[0], || {
        let plain = replies(|s| (s.device.sampling, s.scheduling.asynchronous) = (Switch::Off, false));
        assert_eq!(Counters::open().calls("aclnnCumsumV2"), 0);
        assert_eq!(replies(|s| s.device.sampling = Switch::On), plain);
    });
}

#[test]
fn an_idle_replica_lends_its_experts() {
    on(SOCS[0], || {
        let mut settings = emulator::settings();
        settings.parallel.data_parallel = 3;
        settings.parallel.expert_parallel = true;
        let engine = start("qwen3-moe", settings).unwrap();
        let expected = Expected::of("qwen3-moe");
        expected.assert_matches(&score(&engine, &expected.prompt), "three replicas");
        assert_eq!(generate(&engine, greedy(&expected.prompt[..5], 4)).len(), 4);
    });
}

#[test]
fn a_checkpoint_that_is_quantised_at_load_runs_in_int8() {
    for (soc, fixture) in [(SOCS[0], "qwen3-moe"), (SOCS[3], "qwen3")] {
        on(soc, || {
            let mut options = LoadOptions::default();
            let mut settings = emulator::settings();
            options.quantization = Some("w8a8".into());
            settings.parallel.tensor_parallel = 2;
            let engine = start_with(fixture, settings, options).unwrap();
            let expected = Expected::of(fixture);
            let errors = expected.errors(&score(&engine, &expected.prompt));
            assert!(errors.median < 0.15, "{errors:?}");
        });
    }
}
