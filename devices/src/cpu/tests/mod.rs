//! The back end as a whole: against the reference, and against itself, bit for bit.

mod bits;
mod model;
mod steps;

use super::*;
use crate::conformance::{self, Spec};
use crate::{DType, DeltaHeads, Encoding, Grouping, InputScale};

fn cpu(level: Level, threads: usize, topology: &Topology) -> Cpu {
    Cpu::at_level(level, Options { threads: Some(threads), ..Options::default() }, topology).unwrap()
}

fn cpu_with(cache: CacheType, level: Level, threads: usize) -> Cpu {
    Cpu::at_level(level, Options { threads: Some(threads), bind: None, cache }, &Topology::SINGLE).unwrap()
}

fn assert_conforms(level: Level, threads: usize, topology: &Topology, spec: &Spec) {
    for outcome in conformance::check(&cpu(level, threads, topology), topology, spec).unwrap() {
        let rounds_inputs =
            outcome.case.contains("int8") || matches!(level, Level::Avx512Bf16 | Level::NeonBf16 | Level::Portable16);
        let tolerance = match outcome.case.contains("kv_write") || outcome.case.contains("write_keys") {
            _ if rounds_inputs => outcome.tolerance,
            true => 2e-3,
            false => 1e-5,
        };
        assert!(outcome.error.as_ref().is_ok_and(|&error| error < tolerance), "{level}: {outcome:?} with {spec:?}");
    }
}

fn small() -> Spec {
    Spec { hidden: 32, inner: 16, head_dim: 8, block_size: Some(16), ..Spec::default() }
}

#[test]
fn every_level_agrees_with_the_reference() {
    let int8 = Encoding::Integer { bits: 8, group: Grouping::Row, zero_points: false, input: InputScale::Dynamic };
    let usual = Spec {
        hidden: 128,
        inner: 64,
        delta_heads: Some(DeltaHeads { key: 2, value: 4, key_width: 128, value_width: 128 }),
        tower_head_dim: Some(64),
        encodings: vec![int8],
        recorded: true,
        ..Spec::default()
    };
    let odd = Spec {
        hidden: 44,
        inner: 27,
        query_heads: 7,
        kv_heads: 1,
        head_dim: 22,
        rope_width: Some(6),
        delta_heads: Some(DeltaHeads { key: 1, value: 1, key_width: 7, value_width: 35 }),
        taps: 3,
        tower_head_dim: Some(20),
        dtype: DType::F32,
        block_size: Some(12),
        ..small()
    };
    for level in Level::available() {
        assert_conforms(level, 3, &Topology::SINGLE, &usual);
        assert_conforms(level, 2, &Topology::SINGLE, &odd);
    }
}

#[test]
fn integer_caches_agree_with_the_reference() {
    let usual = Spec { head_dim: 128, experts: false, ..small() };
    let odd = Spec { query_heads: 7, kv_heads: 1, head_dim: 22, block_size: Some(5), ..usual.clone() };
    for (cache, tolerance) in [(CacheType::Int16, 2e-3), (CacheType::Int8, 5e-2)] {
        for (level, spec) in Level::available().into_iter().flat_map(|level| [(level, &usual), (level, &odd)]) {
            let outcomes = conformance::check(&cpu_with(cache, level, 2), &Topology::SINGLE, spec).unwrap();
            let attending: Vec<_> = outcomes.iter().filter(|outcome| outcome.case.contains("kv_write")).collect();
            let is_close =
                |outcome: &&conformance::Outcome| outcome.error.as_ref().is_ok_and(|&error| error < tolerance);
            assert!(!attending.is_empty() && attending.iter().all(is_close), "{cache:?} at {level}: {attending:?}");
        }
    }
}

#[test]
fn a_block_of_every_type_comes_back_from_its_page() {
    for cache in [CacheType::Float16, CacheType::Int16, CacheType::Int8] {
        for (level, block_size) in Level::available().into_iter().flat_map(|level| [5, 6, 32].map(|size| (level, size)))
        {
            let spec = Spec { head_dim: 22, block_size: Some(block_size), ..small() };
            conformance::check_pages(&cpu_with(cache, level, 1), &spec).unwrap();
        }
    }
}

#[test]
fn collectives_agree_with_the_reference_on_more_ranks_than_cores() {
    let grid = |shards, replicas| Topology {
        shards,
        replicas,
        expert_parallel: true,
        local_replicas: 0..replicas,
        ..Topology::SINGLE
    };
    assert_conforms(Level::current(), 2, &grid(8, 2), &Spec { experts: false, ..small() });
    assert_conforms(Level::current(), 6, &grid(3, 1), &Spec { hidden: 400, experts: false, ..small() });
    let staged = Topology { stages: 3, ..grid(1, 2) }.on_one_host();
    assert_conforms(Level::current(), 2, &staged, &Spec { experts: false, ..small() });
}

#[test]
fn a_cpu_without_threads_is_refused() {
    let refusal = Cpu::new(Options { threads: Some(0), ..Options::default() }, &Topology::SINGLE).err().unwrap();
    assert!(refusal.to_string().contains("--threads"));
}
