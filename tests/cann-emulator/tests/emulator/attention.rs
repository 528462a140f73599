//! The paged cache and fused attention, eagerly and inside graphs.

use std::time::{Duration, Instant};

use cann_emulator::abi::{Handle, Out, Status};
use cann_emulator::aclnn::attention::{
    aclnnFusedInferAttentionScoreV3, aclnnFusedInferAttentionScoreV3GetMaxWorkspaceSize,
    aclnnFusedInferAttentionScoreV3GetWorkspaceSize, aclnnFusedInferAttentionScoreV5,
    aclnnFusedInferAttentionScoreV5GetMaxWorkspaceSize, aclnnFusedInferAttentionScoreV5GetWorkspaceSize,
};
use cann_emulator::aclnn::kv_cache::{aclnnScatterPaKvCache, aclnnScatterPaKvCacheGetWorkspaceSize};
use cann_emulator::meter::{cannEmulatorBusyNanos, cannEmulatorBytesToHost, cannEmulatorIdleNanos};
use cann_emulator::runtime::capture::{aclmdlRICaptureTaskGrpBegin, aclmdlRICaptureTaskGrpEnd};
use cann_emulator::runtime::event::{aclrtRecordEvent, aclrtResetEvent, aclrtStreamWaitEvent};
use cann_emulator::runtime::graph::{
    aclmdlRICaptureTaskUpdateBegin, aclmdlRICaptureTaskUpdateEnd, aclmdlRIExecuteAsync,
};
use cann_emulator::runtime::stream::{aclrtSynchronizeDevice, aclrtSynchronizeStreamWithTimeout};

use crate::rig::Type::{BF16, I8, I32};
use crate::rig::*;

const D: usize = 128;
const HEADS: usize = 4;
const KV_HEADS: usize = 2;
/// Two sequences, in blocks of 16, the first of them in two blocks that are out of order.
const TABLE: [f32; 4] = [3.0, 1.0, 0.0, -1.0];
const CACHED: [usize; 2] = [20, 5];

struct Scene {
    rig: Rig,
    v5: bool,
    /// Three queries for the first sequence and one for the second.
    query: Buffer,
    caches: [Buffer; 2],
    table: Buffer,
    mask: Buffer,
    out: Buffer,
}

fn rows(seed: u64) -> Vec<f32> {
    noise(seed, (CACHED[0] + CACHED[1]) * KV_HEADS * D)
}

fn scatter(rig: &Rig, caches: &[Buffer; 2], slots: &[f32]) -> Status {
    let tokens = slots.len() as i64;
    let [key, value] = [1, 2].map(|seed| Buffer::new(BF16, &[tokens, 2, 128], &rows(seed)[..slots.len() * 256]));
    let slots = Buffer::new(I32, &[tokens], slots);
    rig.launch(rig.stream, aclnnScatterPaKvCache, |size, executor| {
        let [k, k_cache, slots, v, v_cache] = [&key, &caches[0], &slots, &value, &caches[1]].map(Buffer::tensor);
        let cache = c"Norm".into();
        let mode = c"None".into();
        let strides = integers(&[1, 1]);
        let offsets = integers(&[0, 0]);
        aclnnScatterPaKvCacheGetWorkspaceSize(
            k, k_cache, slots, v, v_cache, NULL, NULL, NULL, cache, mode, strides, offsets, size, executor,
        )
    })
}

fn expected(lengths: [usize; 2]) -> Vec<f32> {
    let queries = noise(0, 4 * HEADS * D);
    let keys = rows(1);
    let values = rows(2);
    let visible = [0..lengths[0] - 2, 0..lengths[0] - 1, 0..lengths[0], CACHED[0]..CACHED[0] + lengths[1]];
    let mut result = Vec::new();
    for (at, query) in queries.chunks(D).enumerate() {
        let starts: Vec<_> = visible[at / HEADS].clone().map(|row| (row * KV_HEADS + at % HEADS / 2) * D).collect();
        let weights: Vec<_> =
            starts.iter().map(|&start| (product(query, &keys[start..][..D], D)[0] / 2.0).exp()).collect();
        let mix = |d| starts.iter().zip(&weights).map(|(start, weight)| weight * values[start + d]).sum::<f32>();
        result.extend((0..D).map(|d| mix(d) / weights.iter().sum::<f32>()));
    }
    result
}

impl Scene {
    fn new(soc: &str) -> Self {
        Self::on(Rig::on(soc), soc)
    }

    fn on(rig: Rig, soc: &str) -> Self {
        let caches = [(); 2].map(|()| Buffer::empty(BF16, &[4, 16, 2, 128]));
        ok(scatter(&rig, &caches, &(48..64).chain(16..20).chain(0..5).map(|slot| slot as f32).collect::<Vec<_>>()));
        let mut causal = vec![1; 2048 * 2048];
        for (row, bytes) in causal.chunks_mut(2048).enumerate() {
            bytes[..=row].copy_from_slice(&[0; 2048][..=row]);
        }
        let mask = Buffer::empty(I8, &[2048, 2048]);
        ok(mask.upload(&causal));
        let query = Buffer::new(BF16, &[4, 4, 128], &noise(0, 4 * HEADS * D));
        let table = Buffer::new(I32, &[2, 2], &TABLE);
        let out = Buffer::empty(BF16, &query.dims);
        Self { rig, v5: soc.contains("950"), query, caches, table, mask, out }
    }

    #[rustfmt::skip]
    fn plan(&self, max: bool, queries: &[i64], lengths: &[i64], size: Out<u64>, executor: Out<Handle>) -> Status {
        let [k, v] = self.caches.each_ref().map(|cache| list(cache.view(&[4, 16, 256], &[], 0)));
        let [q, mask, table, out] = [&self.query, &self.mask, &self.table, &self.out].map(Buffer::tensor);
let queries = integers(queries);
let lengths = integers(lengths);
let n = NULL;
let all = i32::MAX.into();
let tnd = c"TND".into();
        if self.v5 {
            let first = if max { aclnnFusedInferAttentionScoreV5GetMaxWorkspaceSize } else { aclnnFusedInferAttentionScoreV5GetWorkspaceSize };
            first(q, k, v, n, mask, queries, lengths, n, n, n, n, n, n, n, table, n, n, n, n, n, n, n, n, n, n, n, n,
                n, n, n, n, 4, 0.5, all, all, tnd, 2, 3, 0, 16, 0, false, 0, 0, 0, 0, out, n, size, executor)
        } else {
            let first = if max { aclnnFusedInferAttentionScoreV3GetMaxWorkspaceSize } else { aclnnFusedInferAttentionScoreV3GetWorkspaceSize };
            first(q, k, v, n, mask, queries, lengths, n, n, n, n, n, n, n, table, n, n, n, n, n, n, n, n, n, n, n, n,
                4, 0.5, all, all, tnd, 2, 3, 0, 16, 0, false, 0, 0, out, n, size, executor)
        }
    }

    fn attend(&self, stream: Handle, queries: &[i64], lengths: &[i64]) -> Status {
        let second = if self.v5 { aclnnFusedInferAttentionScoreV5 } else { aclnnFusedInferAttentionScoreV3 };
        self.rig.launch(stream, second, |size, executor| self.plan(false, queries, lengths, size, executor))
    }

    /// A graph of one task group, captured with lengths 10 and 2, behind `gate` if there is one.
    fn capture(&self, gate: Option<Handle>) -> (Handle, Handle) {
        let main = self.rig.stream;
        let mut group = NULL;
        ok(self.rig.sync());
        let graph = capture(main, || {
            if let Some(gate) = gate {
                ok(aclrtStreamWaitEvent(main, gate));
                ok(aclrtResetEvent(gate, main));
            }
            ok(aclmdlRICaptureTaskGrpBegin(main));
            ok(self.attend(main, &[3, 4], &[10, 2]));
            ok(aclmdlRICaptureTaskGrpEnd(main, Some(&mut group)));
        });
        (graph, group)
    }

    fn update(&self, stream: Handle, group: Handle, lengths: [usize; 2]) {
        ok(aclmdlRICaptureTaskUpdateBegin(stream, group));
        ok(self.attend(stream, &[3, 4], &lengths.map(|length| length as i64)));
        ok(aclmdlRICaptureTaskUpdateEnd(stream));
    }
}

#[test]
fn a_mixed_batch_attends_causally_over_its_blocks_with_the_familys_operator() {
    for soc in &SOCS[1..] {
        let mut scene = Scene::new(soc);
        ok(scene.attend(scene.rig.stream, &[3, 4], &[20, 5]));
        close(&scene.rig.read(&scene.out), &expected(CACHED));
        scene.v5 ^= true;
        refused(scene.attend(scene.rig.stream, &[3, 4], &[20, 5]), 561_003, "no kernel");
    }
}

#[test]
fn a_wrong_length_convention_is_caught() {
    let scene = Scene::new("Ascend910B3");
    let attend = |queries: &[i64], lengths: &[i64]| scene.attend(scene.rig.stream, queries, lengths);
    refused(attend(&[3, 1], &[20, 5]), 561_002, "running totals");
    refused(attend(&[3, 4], &[20]), 561_002, "2 query lengths but 1");
    refused(attend(&[3, 4], &[2, 5]), 561_002, "includes the new tokens");
    refused(attend(&[3, 4], &[20, 45]), 561_002, "blockTable");
    // Running totals of the KV lengths lead into a block that the sequence does not have.
    ok(attend(&[3, 4], &[20, 25]));
    refused(scene.rig.sync(), 507_015, "blockTable holds -1");
    // One token too many is a row of the cache that nobody wrote.
    ok(attend(&[3, 4], &[20, 6]));
    assert!(scene.rig.read(&scene.out)[3 * HEADS * D..].iter().all(|value| value.is_nan()));
}

#[test]
fn a_wrong_mask_or_slot_is_a_fault() {
    let scene = Scene::new("Ascend910B3");
    let Scene { rig, caches, mask, .. } = &scene;
    for (slots, phrase) in [([7.0, -1.0], "holds -1"), ([7.0, 7.0], "twice")] {
        ok(scatter(rig, caches, &slots));
        refused(rig.sync(), 507_015, phrase);
    }
    ok(mask.set(0, rig.stream));
    ok(scene.attend(rig.stream, &[3, 4], &[20, 5]));
    refused(rig.sync(), 507_015, "attenMask");
}

#[test]
fn host_lengths_are_frozen_in_a_graph_until_it_is_updated() {
    let scene = Scene::new("Ascend910B3");
    let main = scene.rig.stream;
    let (graph, group) = scene.capture(None);
    ok(scene.attend(main, &[3, 4], &[20, 5]));
    ok(aclmdlRIExecuteAsync(graph, main));
    close(&scene.rig.read(&scene.out), &expected([10, 2]));
    scene.update(main, group, CACHED);
    ok(aclmdlRIExecuteAsync(graph, main));
    close(&scene.rig.read(&scene.out), &expected(CACHED));

    scene.update(stream(), group, [11, 3]);
    ok(aclmdlRIExecuteAsync(graph, main));
    refused(aclrtSynchronizeDevice(), 507_015, "a task group's update");
    ok(aclmdlRICaptureTaskUpdateBegin(main, group));
    refused(aclmdlRICaptureTaskUpdateEnd(main), 107_040, "the update issued []");
}

#[test]
fn a_replay_stalls_for_its_update_and_no_update_may_overtake_a_replay() {
    let scene = Scene::new("Ascend950PR_9579");
    let main = scene.rig.stream;
    let side = stream();
    let gate = external_event();
    let (graph, group) = scene.capture(Some(gate));
    for lengths in [[11, 3], [17, 4], CACHED] {
        ok(aclmdlRIExecuteAsync(graph, main));
        assert_eq!(aclrtSynchronizeStreamWithTimeout(main, 2), 507_046);
        scene.update(side, group, lengths);
        ok(aclrtRecordEvent(gate, side));
        refused(aclmdlRICaptureTaskUpdateBegin(side, group), 107_037, "overtake");
        close(&scene.rig.read(&scene.out), &expected(lengths));
    }
}

#[test]
fn only_the_maximum_workspace_fits_every_length() {
    let scene = Scene::new("Ascend910B3");
    let plan = |max, length| {
        let mut executor = NULL;
        (made(|size| scene.plan(max, &[3, 4], &[length, 1], size, Some(&mut executor))), executor)
    };
    let run = |size, executor| aclnnFusedInferAttentionScoreV3(scene.rig.workspace, size, executor, scene.rig.stream);
    refused(run(plan(false, 3).0, plan(false, 20).1), 161_002, "workspace");
    ok(run(plan(true, 3).0, plan(false, 32).1));
    refused(run(WORKSPACE as u64, plan(true, 3).1), 161_002, "GetMaxWorkspaceSize");
}

#[test]
fn layers_take_time_and_the_device_idles_only_while_it_waits_for_the_host() {
    const LAYER: Duration = Duration::from_millis(2);
    let rig = Rig::with(&[("CANN_EMULATOR_LAYER_MICROS", "2000"), ("CANN_EMULATOR_DRY", "2")]);
    let scene = Scene::on(rig, "Ascend910B3");
    let main = scene.rig.stream;
    let counters = || [cannEmulatorBusyNanos(), cannEmulatorIdleNanos(), cannEmulatorBytesToHost()];
    let (start, [busy, idle, bytes]) = (Instant::now(), counters());
    let gate = external_event();
    ok(aclrtStreamWaitEvent(main, gate));
    (0..3).for_each(|_| ok(scene.attend(main, &[3, 4], &[20, 5])));
    ok(aclrtRecordEvent(gate, stream()));
    assert_eq!(scene.rig.read(&scene.out), [0.0; 4 * HEADS * D]);
    assert!(start.elapsed() >= 3 * LAYER);
    assert_eq!(counters(), [busy + 3 * LAYER.as_nanos() as u64, idle, bytes + scene.out.bytes() as u64]);

    std::thread::sleep(LAYER);
    ok(scene.attend(main, &[3, 4], &[20, 5]));
    ok(scene.rig.sync());
    assert!(Duration::from_nanos(cannEmulatorIdleNanos() - idle) >= LAYER);
}
