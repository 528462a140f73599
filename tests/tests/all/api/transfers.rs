//! Prompts that another engine has computed, and prefixes that come back from the host's memory.

use std::io::{Read, Write};
use std::iter::zip;
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use jumar::{
    AdapterSettings, CacheType, Choice, Engine, Error, Format, Handover, LoadOptions, ParallelSettings, Request,
    Settings, Stats, Transfer, TransferSettings,
};
use jumar_tests::fixtures::{self, Expected};

use super::{builder_at, endless, ids, with};

const DENSE: &str = "qwen3";
const HYBRID: &str = "hybrid/qwen3-next";
const ODD_HYBRID: &str = "hybrid/qwen3-next-mixed-odd";

/// Both roles, on a free port of loopback.
pub(crate) fn both_roles(key: Option<&str>) -> Option<TransferSettings> {
    let mut settings = TransferSettings::default();
    settings.port = 0;
    settings.key = key.map(Into::into);
    Some(settings)
}

fn start(fixture: &str, adjust: impl FnOnce(&mut Settings)) -> Engine {
    let with_transfers = |settings: &mut Settings| {
        settings.transfer = both_roles(None);
        adjust(settings);
    };
    builder_at(fixtures::copy(fixture).path(), with_transfers).build().unwrap()
}

/// A greedy request for the fixture's prompt, from one token to another.
pub(crate) fn request(fixture: &str, tokens: std::ops::Range<usize>) -> Request {
    endless(Expected::of(fixture).prompt[tokens].to_vec(), 6).temperature(0.0).logprobs(0)
}

pub(crate) fn replies(engine: &Engine, request: Request) -> Vec<Choice> {
    engine.generate(request).unwrap().wait().unwrap().choices
}

pub(crate) fn hand_over(engine: &Engine, request: &Request) -> Handover {
    let request = with(request.clone(), |request| request.transfer = Some(Transfer::HandOver));
    let response = engine.generate(request).unwrap().wait().unwrap();
    assert!(response.choices.iter().all(|choice| choice.tokens.len() == 1));
    response.handover.unwrap()
}

pub(crate) fn take_over(engine: &Engine, request: &Request, handover: Handover) -> Vec<Choice> {
    replies(engine, with(request.clone(), |request| request.transfer = Some(Transfer::TakeOver(handover))))
}

/// A reply after a transfer between other ranks, or on an NPU, is held to the scores of its own tokens.
#[track_caller]
pub(crate) fn assert_scores_alike(engine: &Engine, request: &Request, reply: &Choice, tolerance: f32) {
    let prompt = engine.tokenize(request.clone()).unwrap();
    let mut scoring = Request::new([&prompt[..], &ids(reply)].concat()).max_tokens(0);
    scoring.prompt_logprobs = Some(0);
    let scored = replies(engine, scoring).remove(0).scored_prompt.unwrap();
    let logprob = |token: &jumar::Token| token.logprobs.as_ref().unwrap().logprob;
    let mut errors =
        Vec::from_iter(zip(&scored[prompt.len()..], &reply.tokens).map(|(a, b)| (logprob(a) - logprob(b)).abs()));
    errors.sort_by(f32::total_cmp);
    assert!(errors[errors.len() / 2] <= tolerance, "{errors:?}");
}

#[track_caller]
fn wait_for(engine: &Engine, holds: impl Fn(&Stats) -> bool) {
    let start = Instant::now();
    while !holds(&engine.stats()[0]) {
        assert!(start.elapsed() < Duration::from_secs(120), "{:?}", engine.stats());
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn a_transfer_changes_no_bit_and_leaves_the_taker_one_token_of_the_prompt() {
    for (fixture, cache) in [(DENSE, CacheType::Int8), (DENSE, CacheType::Int16), (ODD_HYBRID, CacheType::Float16)] {
        let giver = start(fixture, |s| (s.cache.dtype, s.cache.block_size) = (cache, Some(16)));
        let taker = start(fixture, |s| (s.cache.dtype, s.cache.block_size) = (cache, Some(6)));
        // The longer ones find their beginnings in the giver's cache, and 33 ends at an edge of its blocks.
        let lengths = [1, 2, 40, 33, 19];
        for length in lengths {
            let request = request(fixture, 0..length);
            assert!(take_over(&taker, &request, hand_over(&giver, &request)) == replies(&giver, request), "{length}");
        }
        wait_for(&taker, |stats| stats.peer_hits == 90);
        assert_eq!((taker.stats()[0].step_tokens, taker.stats()[0].failed_transfers), (6 * 5, 0));
        wait_for(&giver, |stats| (stats.used_blocks, stats.handover_bytes, stats.handovers_fetched) == (0, 0, 4));

        let several =
            request(fixture, 3..30).temperature(1.0).seed(3).choices(2).format(Format::Regex("[a-z]{40}".into()));
        assert!(take_over(&taker, &several, hand_over(&giver, &several)) == replies(&giver, several));
        wait_for(&taker, |stats| stats.peer_hits == 90 + 26);
    }
}

#[test]
fn text_passes_between_an_engine_with_its_vision_tower_and_one_without() {
    let [seeing, blind] = [false, true].map(|language_model_only| {
        let mut load = LoadOptions::default();
        load.language_model_only = language_model_only;
        load.tokenizer = Some(fixtures::path("pictures"));
        let builder = builder_at(&fixtures::path("vision/qwen3-vl"), |settings| settings.transfer = both_roles(None));
        builder.load_options(load).build().unwrap()
    });
    assert!(seeing.info().sees_pictures && !blind.info().sees_pictures);
    for (giver, taker, tokens) in [(&seeing, &blind, 0..20), (&blind, &seeing, 5..25)] {
        let request = request(DENSE, tokens);
        assert!(take_over(taker, &request, hand_over(giver, &request)) == replies(giver, request));
        wait_for(taker, |stats| stats.peer_hits == 19);
    }
}

#[test]
fn a_prompt_passes_between_engines_that_differ_in_their_room_for_adapters() {
    let giver = start(DENSE, |settings| settings.adapters = Some(AdapterSettings::default()));
    let taker = start(DENSE, |_| {});
    let request = request(DENSE, 0..20);
    assert!(take_over(&taker, &request, hand_over(&giver, &request)) == replies(&giver, request));
    wait_for(&taker, |stats| stats.peer_hits == 19);
}

#[test]
fn a_prompt_passes_between_engines_that_split_the_model_otherwise() {
    type Layout = fn(&mut ParallelSettings);
    let layouts: [(&str, Layout); 4] = [
        (DENSE, |parallel| parallel.tensor_parallel = 4),
        (DENSE, |parallel| (parallel.tensor_parallel, parallel.decode_context_parallel) = (4, 2)),
        (ODD_HYBRID, |parallel| parallel.tensor_parallel = 3),
        (ODD_HYBRID, |parallel| parallel.pipeline_parallel = 3),
    ];
    for (fixture, layout) in layouts {
        let engines = [start(fixture, |_| {}), start(fixture, |settings| layout(&mut settings.parallel))];
        for (giver, taker) in [(&engines[0], &engines[1]), (&engines[1], &engines[0])] {
            let request = request(fixture, 0..36);
            let reply = take_over(taker, &request, hand_over(giver, &request)).remove(0);
            wait_for(taker, |stats| stats.peer_hits == 35);
            assert_scores_alike(taker, &request, &reply, 2e-3);
        }
    }
}

#[test]
fn one_handover_serves_all_the_prompts_of_a_submission_on_any_replica() {
    let giver = start(DENSE, |s| s.parallel.data_parallel = 2);
    let taker = start(DENSE, |_| {});
    let submit = |engine: &Engine, transfer| {
        let prepare = |tokens| {
            engine.prepare(with(request(DENSE, tokens), |request| request.transfer = Option::clone(&transfer)))
        };
        engine.submit([0..9, 1..21].map(|tokens| prepare(tokens).unwrap())).unwrap().wait().unwrap()
    };
    for round in 1..=2 {
        let handover = submit(&giver, Some(Transfer::HandOver)).handover;
        assert!(submit(&taker, handover.map(Transfer::TakeOver)).choices == submit(&taker, None).choices);
        wait_for(&taker, |stats| stats.peer_hits == round * (8 + 19));
    }
}

#[test]
fn a_peer_that_dies_stalls_or_sends_rubbish_costs_only_a_prefill() {
    let giver = start(ODD_HYBRID, |_| {});
    let taker = start(ODD_HYBRID, |s| s.transfer.as_mut().unwrap().stall_timeout = Duration::from_millis(200));
    let request = request(ODD_HYBRID, 0..70);
    let wanted = replies(&giver, request.clone());
    let handover = hand_over(&giver, &request);
    // Each gets the taker's connection, and one to the giver to which the taker's words have been passed on.
    let peers: [fn(&mut TcpStream, TcpStream); 4] = [
        |_, _| {},
        |taker, _| _ = taker.read_to_end(&mut Vec::new()),
        |taker, _| _ = taker.write_all(&[7; 1 << 20]),
        |taker, mut giver| {
            let mut answer = Vec::new();
            giver.read_to_end(&mut answer).unwrap();
            assert!(answer.pop().is_some());
            _ = taker.write_all(&answer);
        },
    ];
    for peer in peers {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut handover = hand_over(&giver, &request);
        let port = std::mem::replace(&mut handover.port, listener.local_addr().unwrap().port());
        let mock = std::thread::spawn(move || {
            let (mut taker, _) = listener.accept().unwrap();
            let mut giver = TcpStream::connect(("127.0.0.1", port)).unwrap();
            std::io::copy(&mut Read::by_ref(&mut taker).take(80), &mut giver).unwrap();
            peer(&mut taker, giver);
        });
        assert!(take_over(&taker, &request, handover) == wanted);
        mock.join().unwrap();
    }
    let mut guessed = handover;
    guessed.secret.push('A');
    assert!(take_over(&taker, &request, guessed) == wanted);
    wait_for(&taker, |stats| (stats.failed_transfers, stats.peer_hits, stats.used_blocks) == (5, 0, 0));
}

#[test]
fn a_handover_is_of_no_use_for_another_prompt_model_or_cache_type_and_expires() {
    let giver = start(DENSE, |s| s.transfer.as_mut().unwrap().lifetime = Duration::from_millis(500));
    let request = request(DENSE, 0..20);
    let salted = with(request.clone(), |request| request.cache_salt = Some("salt".into()));
    let takers = [
        (start(DENSE, |_| {}), &salted),
        (start("qwen3-moe", |_| {}), &request),
        (start(DENSE, |s| s.cache.dtype = CacheType::Int16), &request),
    ];
    for (taker, asked) in takers {
        assert!(take_over(&taker, asked, hand_over(&giver, &request)) == replies(&taker, asked.clone()));
        wait_for(&taker, |stats| (stats.failed_transfers, stats.peer_hits) == (1, 0));
    }
    wait_for(&giver, |stats| (stats.handovers, stats.handovers_dropped, stats.handover_bytes) == (3, 3, 0));
}

#[test]
fn only_what_a_member_of_the_cluster_sends_enters_the_prefix_cache() {
    for (key, shared) in [(None, 0), (Some("key"), 32)] {
        let [giver, taker] = [(); 2].map(|()| start(ODD_HYBRID, |s| s.transfer = both_roles(key)));
        let request = request(ODD_HYBRID, 0..33);
        let wanted = take_over(&taker, &request, hand_over(&giver, &request));
        let again = taker.generate(request).unwrap().wait().unwrap();
        assert!(again.choices == wanted);
        assert_eq!((again.usage.cached_tokens, taker.stats()[0].peer_hits), (shared, 32));
    }
}

#[test]
fn a_role_that_an_engine_lacks_is_refused_by_name() {
    let taker = start(DENSE, |s| s.transfer.as_mut().unwrap().hands_over = false);
    let take = Transfer::TakeOver(Handover::default());
    for (engine, transfer, role) in
        [(&taker, Transfer::HandOver, "kv_producer"), (super::shared(), take, "kv_consumer")]
    {
        let refusal = engine.generate(with(request(DENSE, 0..3), |request| request.transfer = Some(transfer)));
        assert!(
            matches!(refusal, Err(Error::InvalidRequest { field: "kv_transfer_params", message, .. }) if message.contains(role))
        );
    }
}

#[test]
fn a_prefix_that_comes_back_from_the_second_tier_changes_no_bit() {
    for (fixture, shards) in [(DENSE, 1), (ODD_HYBRID, 1), (HYBRID, 2)] {
        let engine = start(fixture, |settings| {
            settings.transfer = None;
            settings.parallel.tensor_parallel = shards;
            settings.cache.block_size = Some(16);
            settings.cache.blocks = Some(4);
            settings.cache.host_bytes = Some(64 << 20);
        });
        let requests = [request(fixture, 0..55), request(fixture, 1..56)];
        let cold = requests.clone().map(|request| replies(&engine, request));
        for (request, cold) in zip(requests, cold) {
            let response = engine.generate(request).unwrap().wait().unwrap();
            assert!(response.choices == cold);
            assert_eq!(response.usage.cached_tokens, 48);
        }
        assert_eq!(engine.stats()[0].tier_hits, 2 * 48);
    }
}
