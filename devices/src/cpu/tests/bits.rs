//! No bit of a sequence's logits depends on how, or beside what, it is computed.

use super::model::*;
use super::{cpu, cpu_with};
use crate::conformance::Rig;
use crate::reference::Reference;
use crate::sampling::Params;
use crate::simd::Level;
use crate::{Backend, CacheType, Extent, PlanId, Save, SlotId, SpanState, Step, Topology};

/// Over three tiles.
const LENGTH: usize = 300;
/// A token that the sequence under test does not have.
const POISON: usize = 1;

/// A way to run the sequence.
#[derive(Clone, Copy, Debug)]
struct Way {
    plan: PlanId,
    threads: usize,
    block_size: usize,
    /// The sizes of its chunks, over and over.
    chunks: &'static [usize],
    /// Rows of another sequence that come before it in each step.
    company: usize,
    padding: usize,
    /// Rows that run on after each chunk and are thrown away, so that the next starts from a snapshot.
    overrun: usize,
}

const ALONE: Way =
    Way { plan: PLAIN, threads: 1, block_size: 32, chunks: &[LENGTH], company: 0, padding: 0, overrun: 0 };

fn logits(rig: &mut Rig, way: Way) -> Vec<Vec<f32>> {
    let blocks = LENGTH.div_ceil(way.block_size);
    let sequence = Sequence::new((0..LENGTH).map(|at| 2 + at * 37 % 499), 0..blocks, Params::default());
    let other = Sequence::new(500..500 + LENGTH, blocks..2 * blocks, Params::default());
    let mut rows = Vec::new();
    let mut chunks = way.chunks.iter().cycle();
    let mut from = None;
    while rows.len() < LENGTH {
        let mut step = Step::default();
        if way.company > 0 {
            other.add_to(&mut step, 0..way.company);
        }
        let chunk = *chunks.next().unwrap().min(&(LENGTH - rows.len()));
        let computed = (chunk + way.overrun).min(LENGTH - rows.len());
        sequence.add_to(&mut step, rows.len()..rows.len() + computed);
        // Without an overrun the state stays in one slot.
        let slot = SlotId::new(usize::from(way.overrun > 0 && from == Some(SlotId::new(0))));
        let mut saves = vec![Save { rows: chunk, slot }];
        if computed > chunk {
            saves.push(Save { rows: computed, slot: SlotId::new(2) });
        }
        step.spans.last_mut().unwrap().state = SpanState { from: from.replace(slot), saves };
        let shape = shape(way.plan, &step, way.padding);
        let extent = Extent { rows: shape.rows, outputs: step.outputs() };
        rig.run(step, shape, None).unwrap();
        let logits = rig.program().plan(way.plan).logits().unwrap().value;
        rows.extend(rig.rows(way.plan, logits, extent).unwrap().into_iter().skip(way.company).take(chunk));
    }
    rows
}

fn first_difference(a: &[Vec<f32>], b: &[Vec<f32>]) -> Option<usize> {
    a.iter().zip(b).position(|(a, b)| a.iter().zip(b).any(|(a, b)| a.to_bits() != b.to_bits()))
}

fn caches_and_levels() -> impl Iterator<Item = (CacheType, Level)> {
    let caches = [CacheType::Float16, CacheType::Int16, CacheType::Int8];
    Level::available().into_iter().flat_map(move |level| caches.map(|cache| (cache, level)))
}

fn assert_same_bits(ways: &[Way]) {
    let model = Model::hybrid();
    for (cache, level) in caches_and_levels() {
        let run = |way: Way| logits(&mut model.rig(&cpu_with(cache, level, way.threads), way.block_size), way);
        let alone = run(ALONE);
        for &way in ways.iter() {
            assert_eq!(first_difference(&alone, &run(way)), None, "{cache:?} at {level}: {way:?}");
        }
    }
}

#[test]
fn a_sequence_of_several_tiles_agrees_with_the_reference() {
    let model = Model::hybrid();
    let run = |backend: &dyn Backend| logits(&mut model.rig(backend, ALONE.block_size), ALONE);
    let wanted = run(&Reference::new(&Topology::SINGLE));
    let error = |(a, b): (&Vec<f32>, &Vec<f32>)| a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    for level in Level::available() {
        let found = run(&cpu(level, 2, &Topology::SINGLE));
        // Rounding may tip the odd row to another expert.
        let wrong = found.iter().zip(&wanted).map(error).filter(|&error| error > 0.1).count();
        assert!(wrong <= 6 && found.concat().iter().all(|logit| logit.is_finite()), "{level}: {wrong} rows are wrong");
    }
}

#[test]
fn chunking_changes_no_bit() {
    assert_same_bits(&[Way { chunks: &[1], ..ALONE }, Way { chunks: &[125, 5, 2, 121, 3, 1, 16], ..ALONE }]);
}

#[test]
fn snapshots_change_no_bit() {
    assert_same_bits(&[Way { chunks: &[64, 1, 63, 2, 65], overrun: 3, threads: 2, ..ALONE }]);
}

#[test]
fn threads_change_no_bit_even_when_they_split_a_sequence() {
    let chunks = &[126, 4, 1, 1, 122, 5, 1, 1, 30, 1, 2];
    assert_same_bits(&[2, 7].map(|threads| Way { threads, chunks, ..ALONE }));
}

#[test]
fn block_size_changes_no_bit() {
    assert_same_bits(&[1, 12, 16, 48, 256].map(|block_size| Way { block_size, chunks: &[77, 1], ..ALONE }));
}

#[test]
fn company_and_padding_change_no_bit() {
    assert_same_bits(&[Way { company: 33, padding: 3, threads: 3, chunks: &[1, 100], ..ALONE }]);
}

#[test]
fn fusions_and_streams_change_no_bit() {
    assert_same_bits(&[FUSED, FORKED].map(|plan| Way { plan, threads: 3, chunks: &[1, 100], ..ALONE }));
}

#[test]
fn nan_left_in_reused_blocks_and_slots_never_leaks() {
    let mut model = Model::hybrid();
    model.edit("table", |table| table[POISON * table.len() / VOCAB] = f32::NAN);
    for ((cache, level), block_size) in caches_and_levels().flat_map(|both| [(both, 32), (both, 8)]) {
        let way = Way { block_size, chunks: &[1, 1, 70], ..ALONE };
        let mut rig = model.rig(&cpu_with(cache, level, 2), block_size);
        let clean = logits(&mut rig, way);

        let mut poisoned =
            Sequence::new([POISON; 384].into_iter(), 0..384 / block_size, Params::default()).step(0..384);
        poisoned.spans[0].state.saves = vec![Save { rows: 384, slot: SlotId::new(0) }];
        let shape = shape(PLAIN, &poisoned, 0);
        assert!(rig.run(poisoned, shape, None).unwrap().spans[0].is_err(), "NaN logits must fail their sequence");
        assert_eq!(first_difference(&clean, &logits(&mut rig, way)), None, "{level}");
    }
}
