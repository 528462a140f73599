//! Every op against the reference, in every weight encoding and layout.

use std::sync::Arc;

use jumar_devices::ascend::{Ascend, Options};
use jumar_devices::conformance::{self, Spec};
use jumar_devices::*;
use jumar_tests::emulator::{self, Counters, SOCS};
use jumar_tests::tap::Tapped;

use super::{on, on_every_family};

on_every_family!(
    walked_and_replayed_ops_match_the_reference,
    quantised_weights_match_the_reference,
    chained_steps_match_single_ones_with_any_heads,
    a_page_holds_what_was_written
);

const fn int8(input: InputScale) -> Encoding {
    Encoding::Integer { bits: 8, group: Grouping::Row, zero_points: false, input }
}

pub(super) fn spec(soc: &str) -> Spec {
    Spec {
        hidden: 128,
        inner: 64,
        query_heads: 2,
        kv_heads: 1,
        block_size: Some(64),
        expert_ranges: soc != SOCS[3],
        ..Spec::default()
    }
}

pub fn backend(options: Options, topology: &Topology) -> Ascend {
    Ascend::new(Options { library: Some(emulator::library()), ..options }, topology).unwrap()
}

#[track_caller]
pub(super) fn assert_conforms(options: Options, topology: &Topology, spec: &Spec, tolerance: f32) {
    let outcomes = conformance::check(&backend(options, topology), topology, spec).unwrap();
    // An adapted product is rounded several times.
    let bound = |case: &str| if case == "adapt" { 2.0 * tolerance } else { tolerance };
    let failed: Vec<_> = outcomes
        .iter()
        .filter(|outcome| !matches!(outcome.error, Ok(error) if error <= bound(&outcome.case)))
        .collect();
    assert!(failed.is_empty() && outcomes.len() > 10, "{failed:#?}");
}

fn walked_and_replayed_ops_match_the_reference(soc: &str) {
    assert_conforms(Options::default(), &Topology::SINGLE, &spec(soc), 0.015);
    let pair = Topology { shards: 2, ..Topology::SINGLE };
    let tiled = Options { nz: Some(true), ..Options::default() };
    assert_conforms(tiled, &pair, &Spec { recorded: true, dtype: DType::F16, ..spec(soc) }, 0.003);
}

fn a_page_holds_what_was_written(soc: &str) {
    let spec = Spec { query_heads: 4, kv_heads: 2, ..spec(soc) };
    conformance::check_pages(&backend(Options::default(), &Topology::SINGLE), &spec).unwrap();
}

/// A start would hide a failure of this check behind a slower setting.
fn chained_steps_match_single_ones_with_any_heads(soc: &str) {
    for (shards, recorded, sampling, head_dim) in [(1, false, true, 64), (2, true, true, 256), (2, true, false, 96)] {
        let topology = Topology { shards, ..Topology::SINGLE };
        let options = Options { sampling: Some(sampling), chained: true, decode_mask: !sampling, ..Options::default() };
        let spec = Spec { recorded, head_dim, block_size: None, ..spec(soc) };
        conformance::check_generation(&backend(options, &topology), &topology, &spec).unwrap();
    }
}

fn quantised_weights_match_the_reference(soc: &str) {
    let encodings = vec![
        int8(InputScale::Dynamic),
        int8(Spec::STATIC_INPUT),
        Encoding::Integer { bits: 4, group: Grouping::Columns(32), zero_points: true, input: InputScale::Dynamic },
        Encoding::Fp8 { group: Grouping::Columns(32) },
    ];
    // A3 is A2 to the back end, so it takes the other type.
    let dtype = if soc == SOCS[1] { DType::F16 } else { DType::BF16 };
    assert_conforms(Options::default(), &Topology::SINGLE, &Spec { encodings, dtype, ..spec(soc) }, 0.03);
    let counters = Counters::open();
    let experts = if soc == SOCS[3] { "aclnnQuantGroupedMatmulDequantWeightNZ" } else { "aclnnGroupedMatmulWeightNz" };
    for operator in ["aclnnQuantMatmulWeightNz", "aclnnDynamicQuant", "aclnnAscendQuantV3", experts] {
        assert!(counters.calls(operator) > 0, "{operator} never ran");
    }
}

#[test]
fn int8_weights_also_run_in_the_plain_layout() {
    on(SOCS[0], || {
        let spec = Spec { encodings: vec![int8(InputScale::Dynamic), int8(Spec::STATIC_INPUT)], ..spec(SOCS[0]) };
        assert_conforms(Options { nz: Some(false), ..Options::default() }, &Topology::SINGLE, &spec, 0.03);
        assert_eq!(Counters::open().calls("*WeightNz"), 0);
    });
}

#[test]
fn blocks_that_attention_does_not_take_are_cut_into_those_that_it_does() {
    for soc in [SOCS[0], SOCS[3]] {
        on(soc, || {
            let spec = Spec { head_dim: 256, block_size: Some(384), experts: false, recorded: true, ..spec(soc) };
            assert_conforms(Options::default(), &Topology::SINGLE, &spec, 0.015);
            let chained = Options { sampling: Some(true), chained: true, ..Options::default() };
            conformance::check_generation(&backend(chained, &Topology::SINGLE), &Topology::SINGLE, &spec).unwrap();
        });
    }
}

#[test]
fn collectives_run_on_a_grid_of_ranks() {
    on(SOCS[0], || {
        let grid = Topology { shards: 2, replicas: 2, expert_parallel: true, local_replicas: 0..2, ..Topology::SINGLE };
        assert_conforms(Options::default(), &grid, &Spec { experts: false, ..spec(SOCS[0]) }, 0.015);
    });
}

#[test]
fn each_release_attends_with_the_version_that_takes_the_heads() {
    for (release, wanted) in [("8.5", ["V4", "V3", "V3", "V3"]), ("9.0", ["V4", "V4", "V4", "V3"])] {
        emulator::isolated(&[("RELEASE", release)], || {
            let counters = Counters::open();
            for ((head_dim, query_heads), version) in [(128, 2), (64, 2), (256, 2), (256, 1)].into_iter().zip(wanted) {
                let calls = || counters.calls(&format!("aclnnFusedInferAttentionScore{version}"));
                let before = calls();
                let spec = Spec { head_dim, query_heads, block_size: None, ..spec(SOCS[0]) };
                let ascend = backend(Options { sampling: Some(true), ..Options::default() }, &Topology::SINGLE);
                conformance::check_generation(&ascend, &Topology::SINGLE, &spec).unwrap();
                assert!(calls() > before, "{version} for {query_heads} heads of {head_dim}");
            }
        });
    }
}

#[test]
fn the_310p_attends_with_narrow_heads() {
    on(SOCS[3], || {
        let spec = Spec { head_dim: 64, block_size: Some(128), experts: false, recorded: true, ..spec(SOCS[3]) };
        assert_conforms(Options::default(), &Topology::SINGLE, &spec, 0.003);
    });
}

/// The back end, asking for the fused ops that it would rather not have.
struct FusingAll(Ascend, Capabilities);

impl Backend for FusingAll {
    fn describe(&self) -> String {
        self.0.describe()
    }

    fn capabilities(&self) -> &Capabilities {
        &self.1
    }

    fn open(&self, rank: Rank, rendezvous: &dyn Rendezvous) -> Result<Box<dyn Device>> {
        self.0.open(rank, rendezvous)
    }
}

#[test]
fn fused_ops_without_an_operator_run_as_their_parts() {
    on(SOCS[0], || {
        let ascend = backend(Options::default(), &Topology::SINGLE);
        let capabilities = Capabilities { fusions: Fusions::ALL, ..ascend.capabilities().clone() };
        let outcomes = conformance::check(&FusingAll(ascend, capabilities), &Topology::SINGLE, &spec(SOCS[0])).unwrap();
        assert!(outcomes.iter().any(|outcome| outcome.case.starts_with("grouped_matmul_swiglu")));
        assert!(outcomes.iter().all(|outcome| outcome.passed()), "{outcomes:#?}");
    });
}

#[test]
fn the_self_check_notices_a_broken_chain() {
    on(SOCS[0], || {
        let forget_pending_tokens = |command: &mut Command| {
            if let Command::Begin { step, .. } = command {
                for span in &mut Arc::make_mut(step).spans {
                    span.pending = false;
                }
            }
        };
        let ascend = backend(Options { chained: true, ..Options::default() }, &Topology::SINGLE);
        let ascend = Tapped::new(ascend, forget_pending_tokens);
        let error = conformance::check_generation(&ascend, &Topology::SINGLE, &spec(SOCS[0])).unwrap_err();
        assert!(error.to_string().contains("a chained step differs"), "{error}");
    });
}
