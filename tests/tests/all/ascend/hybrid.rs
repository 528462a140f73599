//! Hybrid models: their ops against the reference, and whole engines against transformers and the CPU.

use std::iter::zip;

use jumar::{ExecutionMode, PromptLookup, Settings, Switch, TokenId};
use jumar_devices::ascend::Options;
use jumar_devices::conformance::Spec;
use jumar_devices::{DType, DeltaHeads, Topology};
use jumar_tests::emulator::{self, Counters, SOCS};
use jumar_tests::fixtures::Expected;

use super::ops::{assert_conforms, spec};
use super::serving::{assert_numbers_under_load, assert_the_cpu_agrees};
use super::{greedy, on, on_every_family, score, start};

const DENSE: &str = "hybrid/qwen3.5";
const MOE: &str = "hybrid/qwen3-next";
const STOCK: &str = "aclnnRecurrentGatedDeltaRule";

on_every_family!(walked_and_replayed_ops_match_the_reference, a_hybrid_keeps_its_numbers_under_load);

fn hybrid_spec(soc: &str) -> Spec {
    let delta_heads = Some(DeltaHeads { key: 2, value: 4, key_width: 32, value_width: 16 });
    Spec { delta_heads, rope_width: Some(64), experts: false, ..spec(soc) }
}

/// Few recordings, so that an engine starts quickly.
fn settings() -> Settings {
    let mut settings = emulator::settings();
    settings.execution.batch_buckets = Some(vec![2, 8]);
    settings
}

fn walked_and_replayed_ops_match_the_reference(soc: &str) {
    assert_conforms(Options::default(), &Topology::SINGLE, &hybrid_spec(soc), 0.015);
    // No operator rotates so few columns.
    let spec = Spec { recorded: true, dtype: DType::F16, rope_width: Some(24), taps: 3, ..hybrid_spec(soc) };
    assert_conforms(Options::default(), &Topology::SINGLE, &spec, 0.003);
}

#[test]
fn only_a_release_that_keeps_the_state_in_f32_computes_the_rule_itself() {
    for (soc, release) in [(SOCS[0], "8.5"), (SOCS[2], "9.0"), (SOCS[3], "8.5"), (SOCS[2], "9.2")] {
        emulator::isolated(&[("SOC", soc), ("RELEASE", release)], || {
            assert_conforms(Options::default(), &Topology::SINGLE, &Spec { recorded: true, ..hybrid_spec(soc) }, 0.015);
            assert_eq!(Counters::open().calls(STOCK) > 0, release == "9.2");
        });
    }
}

fn a_hybrid_keeps_its_numbers_under_load(soc: &str) {
    let mut settings = settings();
    let is_sharded = soc != SOCS[0];
    if is_sharded {
        settings.parallel.tensor_parallel = 2;
        settings.parallel.expert_parallel = soc != SOCS[1];
    }
    // A3 is A2 to the back end, so it takes the walked path.
    if soc == SOCS[1] {
        settings.execution.mode = ExecutionMode::Eager;
        settings.parallel.flashcomm = Switch::On;
    }
    let fixture = if is_sharded { MOE } else { DENSE };
    if soc != SOCS[2] {
        return assert_numbers_under_load(fixture, settings);
    }

    // The 950 has no blocks of 64 for these heads, so its pool does not run short.
    let engine = start(fixture, settings).unwrap();
    let expected = Expected::of(fixture);
    let prompts = [&expected.prompt[..120], &expected.prompt[7..40], &expected.prompt[3..4]];
    let requests = prompts.map(|prompt| engine.prepare(greedy(prompt, 14).logprobs(0)).unwrap());
    assert_the_cpu_agrees(fixture, &prompts, engine.submit(requests).unwrap().wait().unwrap().choices);
    expected.assert_matches(&score(&engine, &expected.prompt), fixture);
}

#[test]
fn drafts_and_snapshots_keep_the_numbers() {
    const TOKENS: [TokenId; 2] = [5, 9];
    for (soc, release) in [(SOCS[0], "9.2"), (SOCS[3], "9.1")] {
        emulator::isolated(&[("SOC", soc), ("RELEASE", release)], || {
            let mut settings = settings();
            settings.scheduling.prompt_lookup = Some(PromptLookup::default());
            settings.cache.block_size = Some(64);
            let engine = start(DENSE, settings).unwrap();

            // The first reply crosses the end of a block, and the last prompt starts from the second's snapshot.
            let pattern: Vec<TokenId> = (0..80u32).map(|at| TOKENS[at.count_ones() as usize % 2]).collect();
            let prompts = [&pattern[22..], &pattern[..70], &pattern[..]];
            let reply = |prompts: &[&[TokenId]]| {
                let requests = prompts.iter().map(|prompt| {
                    let mut request = greedy(prompt, 14).logprobs(0);
                    request.sampling.allowed_tokens = Some(TOKENS.into());
                    engine.prepare(request).unwrap()
                });
                engine.submit(requests.collect::<Vec<_>>()).unwrap().wait().unwrap().choices
            };
            let mut choices = reply(&prompts[..2]);
            choices.extend(reply(&prompts[2..]));
            let stats = engine.stats().remove(0);
            assert!(0 < stats.accepted_tokens && stats.accepted_tokens < stats.draft_tokens, "{stats:?}");
            assert_eq!(stats.prefix_hits, 64);
            assert_the_cpu_agrees(DENSE, &prompts, choices);
        });
    }
}

#[test]
fn a_steady_decode_step_records_its_recurrent_layers_and_allocates_nothing() {
    on(SOCS[3], || {
        let engine = start(DENSE, settings()).unwrap();
        let counters = Counters::open();
        let prompt = Expected::of(DENSE).prompt;
        let calls = |tokens: usize| {
            let symbols = ["*GetWorkspaceSize", "aclCreateTensor", "aclrtMalloc"];
            let before = symbols.map(|symbol| counters.calls(symbol));
            engine.generate(greedy(&prompt[..20], tokens)).unwrap().wait().unwrap();
            zip(symbols, before).map(|(symbol, before)| counters.calls(symbol) - before).collect::<Vec<_>>()
        };
        calls(3);
        let short = calls(3);
        assert_eq!(calls(12), short, "nine more decode steps");
        assert_eq!(short[2], 0, "allocations");
    });
}

#[test]
fn a_quantised_hybrid_checkpoint_runs() {
    on(SOCS[0], || {
        let fixture = "hybrid-quantized/modelslim-dense";
        let engine = start(fixture, settings()).unwrap();
        let expected = Expected::of(fixture);
        let errors = expected.errors(&score(&engine, &expected.prompt));
        assert!(errors.median < 0.15, "{errors:?}");
    });
}
