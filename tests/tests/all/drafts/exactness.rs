//! Replies have the same tokens and log-probabilities, in every bit, with drafts and without.

use std::path::Path;

use jumar::{Choice, DraftSource, Drafts, Engine, ExecutionMode, Format, LoadOptions, Request, Settings, TokenId};
use jumar_tests::drafts::{Headed, add_head};
use jumar_tests::fixtures;

use super::builder;
use crate::api::transfers::{both_roles, hand_over, replies, take_over};
use crate::models::tensors::edit_tensors;

fn likeliest(prompt: &[TokenId]) -> Request {
    let mut request = Request::new(prompt.to_vec()).max_tokens(24).logprobs(2);
    request.stopping.ignore_eos = true;
    request.sampling.temperature = Some(0.0);
    request
}

/// Requests that mostly keep to the replies that a head knows, under every feature that could take them elsewhere.
fn requests(prompts: &[Vec<TokenId>], plain: &Engine) -> Vec<Request> {
    let text = together(plain, &[likeliest(&prompts[1])]).remove(0).text;
    let request = |n: usize| {
        let mut request = likeliest(&prompts[n % prompts.len()]).seed(n as u64);
        match n {
            0 => (request.sampling.temperature, request.choices) = (Some(0.2), 2),
            1 => request.stopping.strings = vec![text.chars().skip(20).take(3).collect()],
            2 => (request.sampling.repetition_penalty, request.sampling.frequency_penalty) = (Some(1.1), 0.2),
            3 => request.format = Some(Format::Regex("[^e]{200}".into())),
            4 => (request.prompt_logprobs, request.sampling.temperature) = (Some(1), Some(0.9)),
            _ => request.logprobs = None,
        }
        request
    };
    (0..prompts.len().max(6)).map(request).collect()
}

fn together(engine: &Engine, requests: &[Request]) -> Vec<Choice> {
    let prepared = requests.iter().map(|request| engine.prepare(request.clone()).unwrap());
    engine.submit(prepared).unwrap().wait().unwrap().choices
}

/// The tokens that were drafted, and those of them that were right.
fn counts(engine: &Engine) -> (u64, u64) {
    let stats = engine.stats();
    (stats.iter().map(|it| it.draft_tokens).sum(), stats.iter().map(|it| it.accepted_tokens).sum())
}

type Adjust = fn(&mut Settings);

/// Compares an engine that drafts under each of the `variants` with one that does not draft, both laid out by `ranks`.
fn check(model: &Path, drafts: &Drafts, prompts: &[Vec<TokenId>], ranks: Adjust, variants: &[(&str, Adjust)]) {
    let plain = builder(model, None, ranks).build().unwrap();
    let requests = requests(prompts, &plain);
    let expected = together(&plain, &requests);
    for &(what, adjust) in variants {
        let both = |settings: &mut Settings| [ranks, adjust].iter().for_each(|change| change(settings));
        let engine = builder(model, Some(drafts.clone()), both).build().unwrap();
        assert!(together(&engine, &requests) == expected, "drafts changed a reply with {what}");
        let (drafted, accepted) = counts(&engine);
        assert!(accepted >= 10 && accepted < drafted, "{accepted} of {drafted} were right with {what}");
        if what == "cache hits" {
            assert!(together(&engine, &requests) == expected, "drafts changed a reply from the cache");
            assert!(engine.stats()[0].prefix_hits > 0);
        }
        assert!(what != "preemption" || engine.stats()[0].preemptions > 0);
    }
}

const USUAL: &[(&str, Adjust)] = &[("the usual settings", |_| {})];

const SCHEDULES: &[(&str, Adjust)] = &[
    ("cache hits", |s| s.cache.block_size = Some(16)),
    ("small steps", |s| (s.scheduling.max_step_tokens, s.scheduling.max_sequences) = (Some(11), 3)),
    ("preemption", |s| (s.cache.block_size, s.cache.blocks, s.cache.max_model_len) = (Some(8), Some(13), Some(72))),
    ("eager mode", |s| (s.execution.mode, s.scheduling.asynchronous) = (ExecutionMode::Eager, false)),
];

fn check_head(name: &str, ranks: Adjust, variants: &[(&str, Adjust)]) {
    let headed = Headed::of(name);
    check(headed.model.path(), &headed.drafts(), &headed.lessons, ranks, variants);
}

/// A model that drafts for itself, at four bits so that it is sometimes wrong.
fn check_draft_model(ranks: Adjust, variants: &[(&str, Adjust)]) {
    let model = fixtures::copy("forms/moe-mixed");
    let mut drafts = Drafts::new(DraftSource::Model(model.path().into()));
    drafts.quantization = Some("w4a8".into());
    check(model.path(), &drafts, &Headed::of("drafts/eagle3").lessons, ranks, variants);
}

#[test]
fn mtp_changes_no_bit_of_a_model_with_recurrent_state() {
    check_head("drafts/mtp-next", |_| {}, SCHEDULES);
}

#[test]
fn eagle3_changes_no_bit() {
    check_head("drafts/eagle3", |_| {}, &SCHEDULES[..1]);
}

#[test]
fn a_draft_model_changes_no_bit_even_if_it_alone_is_quantised() {
    check_draft_model(|_| {}, SCHEDULES);
}

#[test]
fn a_draft_model_may_pad_the_same_vocabulary_to_another_size() {
    let model = fixtures::path("qwen3");
    // The last two ids are beyond the smaller drafter's table.
    let requests = [likeliest(&[5, 6, 7]), likeliest(&[5, 382, 383])];
    for (tokens, shards) in [(382, 1), (382, 2), (387, 1), (387, 2)] {
        let drafter = fixtures::copy("qwen3");
        fixtures::edit_json(&drafter.path().join("config.json"), |config| config["vocab_size"] = tokens.into());
        edit_tensors(drafter.path(), |tensors| {
            for name in ["model.embed_tokens.weight", "lm_head.weight"] {
                let table = tensors.get_mut(name).unwrap();
                // In bf16, two such bytes are about 48. Rows of those would often be the likeliest.
                table.data.resize(table.data.len() / table.shape[0] * tokens, 0x42);
                table.shape[0] = tokens;
            }
        });
        let ranks = |s: &mut Settings| (s.parallel.tensor_parallel, s.device.threads) = (shards, Some(shards));
        let drafts = Drafts::new(DraftSource::Model(drafter.path().into()));
        let [plain, drafting] = [None, Some(drafts)].map(|drafts| builder(&model, drafts, ranks).build().unwrap());
        assert!(together(&drafting, &requests) == together(&plain, &requests), "{tokens} tokens over {shards} ranks");
        assert!(counts(&drafting).1 > 0, "{tokens} tokens over {shards} ranks");
    }
}

#[test]
fn drafts_change_no_bit_over_ranks() {
    let shards: Adjust = |s| (s.parallel.tensor_parallel, s.device.threads) = (3, Some(3));
    check_head("drafts/mtp-next", shards, USUAL);
    let replicas: Adjust =
        |s| (s.parallel.data_parallel, s.parallel.expert_parallel, s.device.threads) = (2, true, Some(2));
    check_head("drafts/mtp-next", replicas, USUAL);
    let experts: Adjust =
        |s| (s.parallel.tensor_parallel, s.parallel.expert_parallel, s.device.threads) = (2, true, Some(2));
    check_draft_model(experts, USUAL);
}

#[test]
fn drafts_change_no_bit_over_stages() {
    let stages: Adjust = |s| (s.parallel.pipeline_parallel, s.device.threads) = (2, Some(2));
    check_head("drafts/mtp-next", stages, USUAL);
    check_draft_model(stages, USUAL);
}

#[test]
fn a_head_is_as_often_right_when_its_taps_lie_in_other_stages() {
    let headed = Headed::of("drafts/eagle3");
    let replies = [1, 2].map(|stages| {
        let split = |s: &mut Settings| (s.parallel.pipeline_parallel, s.device.threads) = (stages, Some(stages));
        let engine = builder(headed.model.path(), Some(headed.drafts()), split).build().unwrap();
        (together(&engine, &[likeliest(&headed.lessons[0])]), counts(&engine))
    });
    assert_eq!(replies[0], replies[1]);
    let (_, (_, accepted)) = replies[0];
    assert!(accepted >= 8);
}

#[test]
fn a_head_may_be_quantised_in_its_checkpoint_or_left_in_floats_there() {
    let headed = Headed::of("drafts/mtp-next");
    // Rounding soon takes a quantised model off a reply that the head knows, so it is put back on at many places.
    let in_floats = builder(headed.model.path(), None, |_| {}).build().unwrap();
    let mut prompts = Vec::new();
    for lesson in &headed.lessons {
        let reply = together(&in_floats, &[likeliest(lesson)]).remove(0).tokens;
        let known = Vec::from_iter(lesson.iter().copied().chain(reply.iter().map(|token| token.id)));
        prompts.extend((lesson.len()..known.len()).step_by(4).map(|end| known[..end].to_vec()));
    }
    for file in ["mtp-int8.safetensors", "mtp.safetensors"] {
        let quantized = tempfile::tempdir().unwrap();
        let mut load = LoadOptions::default();
        load.quantization = Some("w8a8".into());
        let model = fixtures::copy("hybrid/qwen3-next-mixed-odd");
        Engine::builder(model.path()).load_options(load).quantize(quantized.path()).unwrap();
        add_head(quantized.path(), &headed.head.join(file));
        check(quantized.path(), &headed.drafts(), &prompts, |_| {}, USUAL);
    }
}

#[test]
fn a_head_is_as_often_right_after_a_cache_hit_that_goes_on_with_another_token() {
    let headed = Headed::of("drafts/eagle3");
    let prompt = &headed.lessons[2];
    let accepted = |earlier: &[TokenId]| {
        let engine = builder(headed.model.path(), Some(headed.drafts()), |s| s.cache.block_size = Some(16));
        let engine = engine.build().unwrap();
        together(&engine, &[likeliest(earlier).max_tokens(1)]);
        together(&engine, &[likeliest(prompt)]);
        (counts(&engine).1, engine.stats()[0].prefix_hits)
    };
    let (cold, _) = accepted(&[1]);
    let (warm, hits) = accepted(&[&prompt[..32], &[prompt[32] + 1, 1]].concat());
    assert_eq!(hits, 32);
    assert!(cold >= 8 && warm + 2 >= cold, "{warm} were right after the hit, and {cold} without it");
}

#[test]
fn a_head_is_as_often_right_after_a_transfer() {
    for name in ["drafts/eagle3", "drafts/mtp-next"] {
        let headed = Headed::of(name);
        let start = || builder(headed.model.path(), Some(headed.drafts()), |s| s.transfer = both_roles(None)).build();
        let (giver, taker) = (start().unwrap(), start().unwrap());
        let request = likeliest(&headed.lessons[2]);
        let wanted = replies(&giver, request.clone());
        let (_, cold) = counts(&giver);
        assert!(take_over(&taker, &request, hand_over(&giver, &request)) == wanted, "{name}");
        let (_, taken) = counts(&taker);
        assert_eq!(taker.stats()[0].peer_hits as usize, headed.lessons[2].len() - 1);
        assert!(cold >= 8 && taken + 2 >= cold, "{taken} were right after the transfer, and {cold} without it");
    }
}
