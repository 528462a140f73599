//! Every op against the reference, in every weight encoding and layout.

use jumar_devices::ascend::{Ascend, Options};
use jumar_devices::conformance::{self, Spec};
use jumar_devices::{DType, Encoding, Grouping, InputScale, Topology};
use jumar_tests::emulator::{self, Counters, SOCS};

use super::{on, on_every_family};

on_every_family!(walked_and_replayed_ops_match_the_reference, quantised_weights_match_the_reference);

const fn int8(input: InputScale) -> Encoding {
    Encoding::Integer { bits: 8, group: Grouping::Row, zero_points: false, input }
}

fn spec(soc: &str) -> Spec {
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

#[track_caller]
fn assert_conforms(options: Options, topology: &Topology, spec: &Spec, tolerance: f32) {
    let backend = Ascend::new(Options { library: Some(emulator::library()), ..options }, topology).unwrap();
    let outcomes = conformance::check(&backend, topology, spec).unwrap();
    let failed: Vec<_> =
        outcomes.iter().filter(|outcome| !matches!(outcome.error, Ok(error) if error <= tolerance)).collect();
    assert!(failed.is_empty() && outcomes.len() > 10, "{failed:#?}");
}

fn walked_and_replayed_ops_match_the_reference(soc: &str) {
    assert_conforms(Options::default(), &Topology::SINGLE, &spec(soc), 0.015);
    let pair = Topology { shards: 2, ..Topology::SINGLE };
    let tiled = Options { nz: Some(true), ..Options::default() };
    assert_conforms(tiled, &pair, &Spec { recorded: true, dtype: DType::F16, ..spec(soc) }, 0.003);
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
fn collectives_run_on_a_grid_of_ranks() {
    on(SOCS[0], || {
        let grid = Topology { shards: 2, replicas: 2, expert_parallel: true, local_replicas: 0..2 };
        assert_conforms(Options::default(), &grid, &Spec { experts: false, ..spec(SOCS[0]) }, 0.015);
    });
}

#[test]
fn the_310p_attends_with_narrow_heads() {
    on(SOCS[3], || {
        let spec = Spec { head_dim: 64, block_size: Some(128), experts: false, recorded: true, ..spec(SOCS[3]) };
        assert_conforms(Options::default(), &Topology::SINGLE, &spec, 0.003);
    });
}
