//! Adapters on every family, in recorded steps, with fewer slots than adapters.

use jumar::{ActivationType, AdapterSettings, Engine, Settings, Token};
use jumar_tests::emulator::{self, SOCS};
use jumar_tests::fixtures::{self, Expected};

use super::{greedy, on, on_every_family};

on_every_family!(adapters_take_turns_in_their_slots);

const REPLY: usize = 3;

fn start(model: &str, adapters: &[&str], slots: usize, mut settings: Settings) -> Engine {
    let mut room = AdapterSettings::default();
    room.max_active = slots;
    settings.adapters = Some(room);
    settings.execution.batch_buckets = Some(vec![4]);
    let folder = fixtures::copy(model);
    let builder = Engine::builder(folder.path()).settings(settings);
    adapters.iter().fold(builder, |builder, name| builder.adapter(*name, fixtures::path(name))).build().unwrap()
}

/// Runs a request for each of `fixtures` in one batch. Those that are no adapter go to the model itself.
fn assert_match_peft(engine: &Engine, fixtures: &[&str]) {
    let logprobs =
        |tokens: &[Token]| Vec::from_iter(tokens.iter().filter_map(|it| Some(it.logprobs.as_ref()?.logprob)));
    let run = |prompts: &[Vec<u32>], reply| {
        let requests = fixtures.iter().zip(prompts).map(|(&name, prompt)| {
            let mut request = greedy(prompt, reply).logprobs(0);
            request.adapter = name.starts_with("adapters/").then(|| name.into());
            request.prompt_logprobs = Some(0);
            engine.prepare(request).unwrap()
        });
        engine.submit(requests).unwrap().wait().unwrap().choices
    };
    let mut prompts: Vec<_> = fixtures.iter().map(|name| Expected::of(name).prompt).collect();
    let decoded = run(&prompts, REPLY);
    for ((name, choice), prompt) in fixtures.iter().zip(&decoded).zip(&mut prompts) {
        Expected::of(name).assert_matches(&logprobs(choice.scored_prompt.as_ref().unwrap()), name);
        prompt.extend(choice.tokens.iter().map(|token| token.id));
    }
    // Decode steps have recordings of their own, and must agree with a prefill of the same tokens.
    for (decoded, prefilled) in decoded.iter().zip(run(&prompts, 1)) {
        let prefilled = logprobs(&prefilled.scored_prompt.unwrap());
        for (a, b) in logprobs(&decoded.tokens).iter().zip(&prefilled[prefilled.len() - REPLY..]) {
            assert!((a - b).abs() < 0.15, "{a} in decode, and {b} in prefill");
        }
    }
}

fn adapters_take_turns_in_their_slots(_soc: &str) {
    let adapters = ["adapters/qwen3-all", "adapters/qwen3-patterns"];
    let engine = start("qwen3", &adapters, 1, emulator::settings());
    assert_match_peft(&engine, &[adapters[0], "qwen3", adapters[1]]);
}

#[test]
fn a_hybrid_with_a_shared_expert_takes_an_adapter_over_shards_and_stages() {
    on(SOCS[0], || {
        let mut settings = emulator::settings();
        // The prompt is too short to average out a token that bfloat16's rounding sends to other experts.
        settings.device.activation_type = ActivationType::Float16;
        settings.parallel.tensor_parallel = 2;
        settings.parallel.pipeline_parallel = 2;
        let engine = start("hybrid/qwen3-next", &["adapters/qwen3-next"], 2, settings);
        assert_match_peft(&engine, &["adapters/qwen3-next"]);
    });
}
