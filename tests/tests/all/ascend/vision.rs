//! Vision towers.

use jumar::{LoadOptions, Settings, Switch};
use jumar_devices::Topology;
use jumar_devices::ascend::Options;
use jumar_devices::conformance::Spec;
use jumar_tests::emulator::{self, Counters, SOCS};
use jumar_tests::fixtures::Expected;
use jumar_tests::seeing::{Cuts, score};
use serde_json::json;

use super::ops::{assert_conforms, backend, spec};
use super::{greedy, on_every_family, start, start_with};

const DENSE: &str = "vision/qwen3-vl";

on_every_family!(the_ops_match_the_reference, models_give_the_numbers_of_transformers);

fn the_ops_match_the_reference(soc: &str) {
    let spec = Spec { tower_head_dim: Some(72), experts: false, recorded: true, ..spec(soc) };
    assert_conforms(Options::default(), &Topology::SINGLE, &spec, 0.015);
}

fn models_give_the_numbers_of_transformers(soc: &str) {
    for (name, shards, flashcomm, rows) in
        [(DENSE, 1, Switch::Off, 1), (DENSE, 2, Switch::On, 32), ("vision/qwen3.5", 2, Switch::Off, 24)]
    {
        let topology = Topology { shards, ..Topology::SINGLE };
        let mut settings = Settings::default();
        settings.parallel.flashcomm = flashcomm;
        let cuts = Cuts { rows, effort: 100, place: 16 };
        let scores = score(name, &backend(Options::default(), &topology), &topology, &settings, cuts);
        Expected::of(name).assert_matches(&scores, &format!("{name} on {shards} of {soc}"));
    }
}

/// Generates, and says whether the step made room for pictures among its rows.
fn serves_with_tower(engine: jumar::Result<jumar::Engine>) -> bool {
    let engine = engine.unwrap();
    let before = Counters::open().calls("aclnnSWhere");
    engine.generate(greedy(&[1, 2, 3], 1)).unwrap().wait().unwrap();
    Counters::open().calls("aclnnSWhere") > before
}

fn walked() -> Settings {
    let mut settings = emulator::settings();
    settings.execution.mode = jumar::ExecutionMode::Eager;
    settings.device.sampling = Switch::Off;
    settings
}

#[test]
fn a_cann_without_the_operators_serves_text() {
    for (release, sees) in [("8.5", false), ("9.0", true)] {
        emulator::isolated(&[("SOC", SOCS[3]), ("RELEASE", release)], || {
            assert_eq!(serves_with_tower(start(DENSE, walked())), sees);
        });
    }
}

#[test]
fn a_model_that_fits_only_without_its_tower_starts_without_it() {
    emulator::isolated(&[("MEMORY_MIB", "512")], || {
        let tower = json!({"patch_size": 4, "out_hidden_size": 64});
        let mut load = LoadOptions::default();
        load.dummy_weights = true;
        load.config_overrides.insert("vision_config".into(), tower);
        assert!(!serves_with_tower(start_with(DENSE, walked(), load)));
    });
}
