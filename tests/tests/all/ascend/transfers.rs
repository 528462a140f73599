//! Pages that leave an NPU and enter one, while its steps go on.

use jumar::{Engine, Settings};
use jumar_tests::emulator::{self, SOCS};
use jumar_tests::fixtures::Expected;

use super::{on_every_family, start};
use crate::api::transfers::{assert_scores_alike, both_roles, hand_over, replies, request, take_over};

const DENSE: &str = "qwen3";
const HYBRID: &str = "hybrid/qwen3.5";

on_every_family!(a_prompt_passes_between_other_ranks_and_blocks, a_prefix_comes_back_from_the_second_tier);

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
