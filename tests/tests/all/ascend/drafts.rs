//! Drafts that the NPU makes and keeps: they are right as often as the CPU's, and change no number.

use std::path::Path;

use jumar::{
    DeviceKind, DraftSource, Drafts, Engine, ExecutionMode, Format, Request, Settings, Stats, Switch, TokenId,
};
use jumar_tests::drafts::Headed;
use jumar_tests::emulator::{self, Counters, SOCS};
use jumar_tests::fixtures;

use super::serving::assert_the_cpu_agrees;
use super::{greedy, on, on_every_family};

on_every_family!(eagle3_is_right_as_on_the_cpu, mtp_is_right_as_on_the_cpu, a_model_drafts_for_itself);

fn start(model: &Path, drafts: Drafts, mut settings: Settings) -> Engine {
    settings.scheduling.drafts = Some(drafts);
    Engine::builder(model.to_str().unwrap()).settings(settings).build().unwrap()
}

/// Serves requests of different lengths together, so that their drafts come to differ in depth.
fn serve(engine: &Engine, prompts: &[&[TokenId]]) -> (Vec<jumar::Choice>, Stats) {
    let request = |(prompt, tokens): (&&[TokenId], usize)| engine.prepare(greedy(prompt, tokens).logprobs(0)).unwrap();
    let requests: Vec<_> = prompts.iter().zip([30, 13, 22]).map(request).collect();
    (engine.submit(requests).unwrap().wait().unwrap().choices, engine.stats().remove(0))
}

fn check(fixture: &str, model: &Path, drafts: Drafts, prompts: &[Vec<TokenId>], settings: Settings) {
    let prompts: Vec<&[TokenId]> = prompts.iter().take(3).map(Vec::as_slice).collect();
    let mut on_the_cpu = Settings::default();
    on_the_cpu.scheduling = settings.scheduling.clone();
    on_the_cpu.device.kind = DeviceKind::Cpu;
    on_the_cpu.device.threads = Some(1);
    on_the_cpu.cache.blocks = Some(64);
    on_the_cpu.cache.max_model_len = Some(512);
    let (wanted_choices, wanted) = serve(&start(model, drafts.clone(), on_the_cpu), &prompts);
    let (choices, found) = serve(&start(model, drafts, settings), &prompts);

    // In 16 bits a reply may take another turn, after which a head knows nothing of it.
    let alike = |(one, other): (&jumar::Choice, &jumar::Choice)| {
        one.tokens.iter().zip(&other.tokens).take_while(|(one, other)| one.id == other.id).count()
    };
    let alike: usize = choices.iter().zip(&wanted_choices).map(alike).sum();
    let share = alike as f64 / wanted.generated_tokens as f64;
    let [found, wanted] = [found, wanted].map(|stats| stats.accepted_tokens_by_position);
    let is_close = |(&found, &wanted): (&u64, &u64)| found > 0 && found as f64 >= 0.8 * share * wanted as f64;
    assert!(found.len() == 3 && found.iter().zip(&wanted).all(is_close), "{found:?} of {wanted:?}, {share} alike");
    assert_the_cpu_agrees(fixture, &prompts, choices);
}

fn check_head(name: &str, fixture: &str, settings: Settings) {
    let headed = Headed::of(name);
    check(fixture, headed.model.path(), headed.drafts(), &headed.lessons, settings);
}

/// Each family takes one way of running, and `turn` passes the ways on from test to test.
fn settings(soc: &str, turn: usize) -> Settings {
    let mut settings = emulator::settings();
    match (SOCS.iter().position(|&known| known == soc).unwrap() + turn) % 4 {
        0 => settings.cache.block_size = Some(64),
        1 => settings.parallel.tensor_parallel = 2,
        2 => (settings.execution.mode, settings.scheduling.asynchronous) = (ExecutionMode::Eager, false),
        _ => (settings.device.sampling, settings.scheduling.max_step_tokens) = (Switch::Off, Some(16)),
    }
    settings
}

fn eagle3_is_right_as_on_the_cpu(soc: &str) {
    check_head("drafts/eagle3", "qwen3", settings(soc, 0));
}

fn mtp_is_right_as_on_the_cpu(soc: &str) {
    check_head("drafts/mtp-dense", "hybrid/qwen3.5", settings(soc, 1));
}

fn a_model_drafts_for_itself(soc: &str) {
    check_draft_model(settings(soc, 2));
}

fn check_draft_model(settings: Settings) {
    let model = fixtures::copy("qwen3");
    let drafts = Drafts::new(DraftSource::Model(model.path().into()));
    check("qwen3", model.path(), drafts, &Headed::of("drafts/eagle3").lessons, settings);
}

#[test]
fn a_drafters_positions_are_spread_like_the_models() {
    on(SOCS[0], || {
        let mut settings = emulator::settings();
        settings.parallel.tensor_parallel = 4;
        settings.parallel.decode_context_parallel = 2;
        check_draft_model(settings);
    });
}

#[test]
fn the_last_stage_names_a_heads_first_guess() {
    on(SOCS[0], || {
        let headed = Headed::of("drafts/mtp-dense");
        let mut settings = emulator::settings();
        settings.parallel.pipeline_parallel = 2;
        let prompts: Vec<&[TokenId]> = headed.lessons.iter().take(3).map(Vec::as_slice).collect();
        let (choices, stats) = serve(&start(headed.model.path(), headed.drafts(), settings), &prompts);
        assert!(stats.accepted_tokens >= 5 && stats.draft_tokens == stats.drafts, "{stats:?}");
        assert_the_cpu_agrees("hybrid/qwen3.5", &prompts, choices);
    });
}

#[test]
fn a_rank_whose_recordings_fail_takes_the_drafters_with_them() {
    emulator::isolated(&[("FAIL_CAPTURE", "all@1")], || {
        let mut settings = emulator::settings();
        settings.parallel.tensor_parallel = 2;
        check_head("drafts/eagle3", "qwen3", settings);
    });
}

#[test]
fn a_heads_passes_are_replayed_and_a_grammar_gets_its_first_guess() {
    on(SOCS[0], || {
        let headed = Headed::of("drafts/eagle3");
        let engine = start(headed.model.path(), headed.drafts(), emulator::settings());
        let run = |request: Request| engine.generate(request).map(|reply| reply.wait().unwrap()).unwrap();
        let mut guided = Request::new(headed.lessons[0].clone()).temperature(0.0).max_tokens(16);
        guided.format = Some(Format::Regex("[^e]{200}".into()));
        run(guided);
        let before = engine.stats().remove(0);
        assert!(before.accepted_tokens > 0 && before.draft_tokens == before.drafts, "{before:?}");

        let counters = Counters::open();
        let launched = counters.calls("aclnnMatmul");
        run(greedy(&headed.lessons[1], 32));
        let after = engine.stats().remove(0);
        assert!(after.accepted_tokens_by_position[2] > 0, "{after:?}");
        // Only the last steps, after which nothing is guessed, take their rows in op by op.
        assert!(counters.calls("aclnnMatmul") - launched < after.steps - before.steps);
    });
}

/// What it guesses is not allowed, so it is soon left out, and comes back for a trial after 48 steps.
#[test]
fn a_draft_model_rests_and_catches_up_in_chained_steps() {
    on(SOCS[0], || {
        let model = fixtures::copy("qwen3");
        let engine = start(model.path(), Drafts::new(DraftSource::Model(model.path().into())), emulator::settings());
        let mut request = greedy(&[5, 9, 7], 70).logprobs(0);
        request.sampling.allowed_tokens = Some([5, 9].into());
        let choices = engine.generate(request).unwrap().wait().unwrap().choices;
        let stats = engine.stats().remove(0);
        assert!(stats.drafts < 40, "{stats:?}");
        assert_the_cpu_agrees("qwen3", &[&[5, 9, 7]], choices);
    });
}
