//! Pages that leave an NPU and enter one, while its steps go on.

use std::path::Path;

use jumar::{DraftSource, Drafts, Engine, Settings};
use jumar_tests::drafts::Headed;
use jumar_tests::emulator::{self, SOCS};
use jumar_tests::fixtures::{self, Expected};

use super::{greedy, on, on_every_family, start};
use crate::api::transfers::{assert_scores_alike, both_roles, hand_over, replies, request, take_over};

const DENSE: &str = "qwen3";
const HYBRID: &str = "hybrid/qwen3.5";

on_every_family!(
    a_prompt_passes_between_other_ranks_and_blocks,
    a_prefix_comes_back_from_the_second_tier,
    a_heads_cache_passes_with_the_prompt
);

fn engine(fixture: &str, adjust: impl FnOnce(&mut Settings)) -> Engine {
    let mut settings = emulator::settings();
    settings.execution.batch_buckets = Some(vec![2]);
    adjust(&mut settings);
    start(fixture, settings).unwrap()
}

fn a_prompt_passes_between_other_ranks_and_blocks(soc: &str) {
    // Only the dense model has two KV heads to split, and that differs only on the 310P.
    if soc != SOCS[1] {
        pass_a_prompt_both_ways(HYBRID);
    }
    if soc == SOCS[1] || soc == SOCS[3] {
        pass_a_prompt_both_ways(DENSE);
    }
}

fn pass_a_prompt_both_ways(fixture: &str) {
    let engines = [(1, None), (2, Some(256))].map(|(shards, block_size)| {
        engine(fixture, |s| {
            (s.transfer, s.parallel.tensor_parallel, s.cache.block_size) = (both_roles(None), shards, block_size)
        })
    });
    // So that every copy has steps beside it.
    let _company = engines.each_ref().map(|engine| engine.generate(request(fixture, 5..9).max_tokens(40)).unwrap());
    let request = request(fixture, 0..135);
    for (giver, taker) in [(&engines[0], &engines[1]), (&engines[1], &engines[0])] {
        let reply = take_over(taker, &request, hand_over(giver, &request)).remove(0);
        assert_eq!(taker.stats()[0].peer_hits, 134);
        assert_scores_alike(taker, &request, &reply, 3.0 * Expected::of(fixture).bf16.median);
    }
}

fn a_prefix_comes_back_from_the_second_tier(soc: &str) {
    let fixture = if soc == SOCS[1] { DENSE } else { HYBRID };
    let engine = engine(fixture, |settings| {
        settings.cache.block_size = Some(128);
        settings.cache.blocks = Some(2);
        settings.cache.max_model_len = Some(256);
        settings.cache.host_bytes = Some(64 << 20);
    });
    let [first, second] = [0..135, 1..136].map(|tokens| request(fixture, tokens));
    replies(&engine, first.clone());
    replies(&engine, second);
    let reply = replies(&engine, first.clone()).remove(0);
    assert_eq!(engine.stats()[0].tier_hits, 128);
    assert_scores_alike(&engine, &first, &reply, 3.0 * Expected::of(fixture).bf16.median);
}

fn drafting(model: &Path, drafts: Drafts, adjust: impl FnOnce(&mut Settings)) -> jumar::Result<Engine> {
    let mut settings = emulator::settings();
    settings.execution.batch_buckets = Some(vec![4]);
    settings.scheduling.drafts = Some(drafts);
    adjust(&mut settings);
    Engine::builder(model).settings(settings).build()
}

/// The emulator faults if a copy is not ordered with the pass that writes the head's keys and values.
fn a_heads_cache_passes_with_the_prompt(soc: &str) {
    let (head, fixture) = if soc == SOCS[1] { ("drafts/eagle3", DENSE) } else { ("drafts/mtp-dense", HYBRID) };
    let headed = Headed::of(head);
    let [giver, taker] = [2, 1].map(|shards| {
        let adjust = |s: &mut Settings| (s.transfer, s.parallel.tensor_parallel) = (both_roles(None), shards);
        drafting(headed.model.path(), headed.drafts(), adjust).unwrap()
    });
    let _company = giver.generate(request(fixture, 5..9).max_tokens(40)).unwrap();
    let lesson = &headed.lessons[0];
    let request = greedy(lesson, 16).logprobs(0);
    let reply = take_over(&taker, &request, hand_over(&giver, &request)).remove(0);
    let stats = taker.stats().remove(0);
    assert!(stats.peer_hits == lesson.len() as u64 - 1 && stats.accepted_tokens > 0, "{stats:?}");
    assert_scores_alike(&taker, &request, &reply, 3.0 * Expected::of(fixture).bf16.median);
}

/// A model that drafts for itself is right only if the drafter's keys and values have come too.
#[test]
fn a_draft_models_cache_comes_from_a_peer_and_from_the_second_tier() {
    on(SOCS[0], || {
        let model = fixtures::copy(DENSE);
        let [giver, taker] = [(); 2].map(|()| {
            let adjust = |settings: &mut Settings| {
                settings.transfer = both_roles(None);
                settings.cache.block_size = Some(128);
                settings.cache.blocks = Some(2);
                settings.cache.max_model_len = Some(256);
                settings.cache.host_bytes = Some(64 << 20);
            };
            drafting(model.path(), Drafts::new(DraftSource::Model(model.path().into())), adjust).unwrap()
        });
        let [first, second] = [0..135, 1..136].map(|tokens| request(DENSE, tokens).max_tokens(12));
        let assert_mostly_right = |engine: &Engine| {
            let stats = engine.stats().remove(0);
            assert!(2 * stats.accepted_tokens > stats.draft_tokens, "{stats:?}");
        };
        take_over(&taker, &first, hand_over(&giver, &first));
        assert_eq!(taker.stats()[0].peer_hits, 134);
        assert_mostly_right(&taker);

        // Neither of these prompts drafts, and the second evicts the first.
        replies(&giver, first.clone().max_tokens(1));
        replies(&giver, second.max_tokens(1));
        replies(&giver, first);
        assert_eq!(giver.stats()[0].tier_hits, 128);
        assert_mostly_right(&giver);
    });
}

#[test]
fn a_drafters_cache_does_not_move_without_chained_steps() {
    on(SOCS[0], || {
        let headed = Headed::of("drafts/eagle3");
        let unchained = |s: &mut Settings| (s.transfer, s.scheduling.asynchronous) = (both_roles(None), false);
        let refusal = drafting(headed.model.path(), headed.drafts(), unchained).err().unwrap().to_string();
        assert!(refusal.contains("--no-async-scheduling") && refusal.contains("--kv-transfer-config"), "{refusal}");
    });
}
