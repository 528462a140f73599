//! The paged cache and fused attention, eagerly and inside graphs.

use std::time::{Duration, Instant};

use cann_emulator::abi::{Handle, Out, Status};
use cann_emulator::aclnn::attention::*;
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
    version: u8,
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

#[rustfmt::skip]
fn plan(
    version: u8, max: bool, tensors: [Handle; 8], sizes: [i64; 3], size: Out<u64>, executor: Out<Handle>,
) -> Status {
    let [q, k, v, mask, queries, lengths, table, out] = tensors;
    let [heads, kv_heads, block] = sizes;
    let (n, all, tnd, sparse) = (NULL, i32::MAX.into(), c"TND".into(), if mask == NULL { 0 } else { 3 });
    macro_rules! call {
        ($first:ident, $max:ident, [$($tensor:expr),*], [$($mode:expr),*]) => {
            (if max { $max } else { $first })(
                q, k, v, n, mask, queries, lengths, n, n, n, n, n, n, n, table, n, n, n, n, n, n, n, n, n, n, n, n,
                $($tensor,)* heads, 0.5, all, all, tnd, kv_heads, sparse, 0, block, 0, false, 0, 0, $($mode,)*
                out, n, size, executor,
            )
        };
    }
    match version {
        3 => call!(aclnnFusedInferAttentionScoreV3GetWorkspaceSize, aclnnFusedInferAttentionScoreV3GetMaxWorkspaceSize,
            [], []),
        4 => call!(aclnnFusedInferAttentionScoreV4GetWorkspaceSize, aclnnFusedInferAttentionScoreV4GetMaxWorkspaceSize,
            [n, n], [0]),
        _ => call!(aclnnFusedInferAttentionScoreV5GetWorkspaceSize, aclnnFusedInferAttentionScoreV5GetMaxWorkspaceSize,
            [n, n, n, n], [0, 0]),
    }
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
        Self { rig, version: if soc.contains("950") { 5 } else { 3 }, query, caches, table, mask, out }
    }

    fn plan(&self, max: bool, queries: &[i64], lengths: &[i64], size: Out<u64>, executor: Out<Handle>) -> Status {
        let [k, v] = self.caches.each_ref().map(|cache| list(cache.view(&[4, 16, 256], &[], 0)));
        let [q, mask, table, out] = [&self.query, &self.mask, &self.table, &self.out].map(Buffer::tensor);
        let tensors = [q, k, v, mask, integers(queries), integers(lengths), table, out];
        plan(self.version, max, tensors, [4, 2, 16], size, executor)
    }

    fn attend(&self, stream: Handle, queries: &[i64], lengths: &[i64]) -> Status {
        let seconds =
            [aclnnFusedInferAttentionScoreV3, aclnnFusedInferAttentionScoreV4, aclnnFusedInferAttentionScoreV5];
        let second = seconds[usize::from(self.version) - 3];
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
        for version in 3..=5 {
            scene.version = version;
            let status = scene.attend(scene.rig.stream, &[3, 4], &[20, 5]);
            if (version == 5) == soc.contains("950") {
                ok(status);
                close(&scene.rig.read(&scene.out), &expected(CACHED));
                ok(scene.out.set(0, scene.rig.stream));
            } else {
                refused(status, 561_003, "no kernel");
            }
        }
    }
}

#[test]
fn head_and_block_sizes_depend_on_the_version_and_the_release() {
    for (release, version, [tokens, heads, size, block], offered) in [
        ("8.5", 3, [1, 2, 256, 128], true),
        ("8.5", 3, [1, 2, 128, 64], false),
        ("8.5", 4, [1, 2, 128, 64], true),
        ("8.5", 4, [1, 2, 64, 128], false),
        ("9.0", 3, [1, 2, 64, 64], true),
        ("9.1", 3, [1, 2, 128, 256], false),
        ("9.1", 4, [1, 1, 64, 256], true),
        ("9.1", 4, [1, 2, 256, 128], true),
        ("9.1", 4, [1, 2, 256, 256], false),
        ("9.1", 4, [1, 1, 256, 128], false),
        ("9.1", 5, [1, 2, 256, 64], true),
        ("9.1", 5, [2, 2, 256, 64], false),
    ] {
        let _rig = Rig::release(SOCS[if version == 5 { 3 } else { 1 }], release);
        let [q, out] = [(); 2].map(|()| Buffer::empty(BF16, &[tokens, heads, size]).tensor());
        let [k, v] = [(); 2].map(|()| list(Buffer::empty(BF16, &[1, block, size]).tensor()));
        let tensors = [q, k, v, NULL, integers(&[tokens]), integers(&[2]), Buffer::empty(I32, &[1, 1]).tensor(), out];
        // Twice, since attention leaves its descriptors as they were.
        for _ in 0..2 {
            let status = plan(version, false, tensors, [heads, 1, block], Some(&mut 0), Some(&mut { NULL }));
            assert_eq!(status, if offered { 0 } else { 561_002 }, "V{version} of {release}: {heads} {size} {block}");
        }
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
fn a_replay_stalls_for_its_update() {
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
        close(&scene.rig.read(&scene.out), &expected(lengths));
    }
}

#[test]
fn an_update_must_wait_for_the_previous_replay_if_only_on_the_device() {
    for (waits, replays_first) in [(true, true), (false, true), (false, false)] {
        let scene = Scene::new("Ascend910B3");
        let (main, side, gate) = (scene.rig.stream, stream(), external_event());
        let (graph, group) = scene.capture(Some(gate));
        for lengths in [[11, 3], CACHED] {
            if waits {
                order(main, side);
            }
            if replays_first {
                ok(aclmdlRIExecuteAsync(graph, main));
            }
            scene.update(side, group, lengths);
            ok(aclrtRecordEvent(gate, side));
        }
        if waits {
            close(&scene.rig.read(&scene.out), &expected(CACHED));
        } else {
            refused(aclrtSynchronizeStreamWithTimeout(side, 5000), 507_015, "race");
        }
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

#[test]
fn a_copy_races_only_with_the_blocks_that_an_operator_is_sent_to() {
    let rig = Rig::new();
    let side = stream();
    let caches = [(); 2].map(|()| Buffer::empty(BF16, &[4, 16, 2, 128]));
    let copy = Buffer::empty(BF16, &[16, 2, 128]);
    for block in [0, 2, 1] {
        ok(scatter(&rig, &caches, &[16.0, 31.0, 48.0]));
        ok(copy.copy_from(caches[1].address + block * copy.bytes(), 3, side));
        if block == 1 { refused(aclrtSynchronizeDevice(), 507_015, "race") } else { ok(aclrtSynchronizeDevice()) }
    }
}
