//! Ranking, and the fused operators for sampling.

use cann_emulator::aclnn::rank::*;
use cann_emulator::aclnn::sample::*;

use crate::rig::Type::{F32, I32, I64, U64};
use crate::rig::*;

/// Three rows of the logits of these probabilities.
fn logits() -> Buffer {
    Buffer::new(F32, &[3, 4], &[0.1, 0.4, 0.2, 0.3].map(f32::ln).repeat(3))
}

fn finite(values: Vec<f32>) -> Vec<u8> {
    values.into_iter().map(|value| value.is_finite().into()).collect()
}

#[test]
fn only_a_stable_sort_keeps_the_order_of_ties() {
    let rig = Rig::new();
    let x = Buffer::new(F32, &[16, 4], &[1.0, 2.0, 0.0, 2.0].repeat(16));
    let (values, ids) = (Buffer::empty(F32, &x.dims), Buffer::empty(I64, &x.dims));
    let sort = |stable| {
        let [x, values, out] = [&x, &values, &ids].map(Buffer::tensor);
        ok(launch!(rig, aclnnSortGetWorkspaceSize, aclnnSort, x, stable, 1, true, values, out));
        rig.read(&ids)
    };
    assert_eq!(sort(true), [1.0, 3.0, 0.0, 2.0].repeat(16));
    assert_ne!(sort(false), sort(true));
    assert_eq!(values.read(), [2.0, 2.0, 1.0, 0.0].repeat(16));
    let best = Buffer::empty(I32, &[16]);
    ok(launch!(rig, aclnnArgMaxGetWorkspaceSize, aclnnArgMax, x.tensor(), -1, false, best.tensor()));
    let best = rig.read(&best);
    assert!(best.contains(&1.0) && best.contains(&3.0) && best.iter().all(|id| id % 2.0 == 1.0));
}

#[test]
fn a_search_finds_either_end_of_a_run() {
    let rig = Rig::new();
    let sorted = Buffer::new(F32, &[2, 3], &[1.0, 2.0, 2.0, 0.0, 5.0, 9.0]);
    let (x, out) = (Buffer::new(F32, &[2, 1], &[2.0, 6.0]), Buffer::empty(I32, &[2, 1]));
    for (right, expected) in [(false, [1.0, 2.0]), (true, [3.0, 2.0])] {
        let [sorted, x, places] = [&sorted, &x, &out].map(Buffer::tensor);
        ok(launch!(rig, aclnnSearchSortedGetWorkspaceSize, aclnnSearchSorted, sorted, x, true, right, NULL, places));
        assert_eq!(rig.read(&out), expected);
    }
}

#[test]
fn the_filter_applies_top_p_to_what_top_k_left() {
    let rig = Rig::new();
    let out = Buffer::empty(F32, &[3, 4]);
    let filter = |k: [f32; 3]| {
        let (p, k) = (Buffer::new(F32, &[3], &[1.0, 0.75, 0.75]), Buffer::new(I32, &[3], &k));
        let [logits, p, k, out] = [&logits(), &p, &k, &out].map(Buffer::tensor);
        ok(launch!(rig, aclnnApplyTopKTopPGetWorkspaceSize, aclnnApplyTopKTopP, logits, p, k, out));
    };
    filter([1.0, 4.0, 3.0]);
    assert_eq!(finite(rig.read(&out)), [0, 1, 0, 0, 0, 1, 1, 1, 0, 1, 0, 1]);
    filter([0.0; 3]);
    refused(rig.sync(), 507_015, "k holds 0");
}

#[test]
fn the_fused_draw_indexes_its_noise_by_rank_among_survivors() {
    let rig = Rig::new();
    let k = Buffer::new(I32, &[3], &[3.0, 2000.0, 0.0]);
    let p = Buffer::new(F32, &[3], &[1.0, 1.0, 0.5]);
    let min_p = Buffer::new(F32, &[3], &[0.0, 0.4, 0.0]);
    let noise = Buffer::new(F32, &[3, 4], &[1.0, 0.1, 1.0, 1e-6].repeat(3));
    let chosen = Buffer::empty(I64, &[3]);
    let [kept, ids, ranked] = [F32, I64, F32].map(|dtype| Buffer::empty(dtype, &[3, 4]));
    ok(rig.launch(rig.stream, aclnnTopKTopPSampleV2, |size, executor| {
        let [x, k, p, q, min_p] = [&logits(), &k, &p, &noise, &min_p].map(Buffer::tensor);
        let [chosen, kept, ids, ranked] = [&chosen, &kept, &ids, &ranked].map(Buffer::tensor);
        aclnnTopKTopPSampleV2GetWorkspaceSize(
            x, k, p, q, min_p, 1e-8, true, 32, 1024, true, false, chosen, kept, ids, ranked, size, executor,
        )
    }));
    assert_eq!(rig.read(&chosen), [3.0, 2.0, 3.0]);
    assert_eq!(finite(kept.read()), [0, 1, 1, 1, 0, 1, 1, 1, 0, 1, 0, 1]);
}

#[test]
fn uniform_numbers_follow_the_seed_and_the_offset() {
    let rig = Rig::on("Ascend950PR_9579");
    let x = Buffer::empty(F32, &[1000]);
    let draw = |offset, skip| {
        let [seed, offset] = [7.0, offset].map(|value| Buffer::new(U64, &[1], &[value]).tensor());
        let (first, second) = (aclnnInplaceUniformTensorGetWorkspaceSize, aclnnInplaceUniformTensor);
        (launch!(rig, first, second, x.tensor(), 2.0, 4.0, seed, offset, skip), rig.read(&x))
    };
    assert_eq!(draw(4.0, 4), draw(8.0, 0));
    assert_ne!(draw(4.0, 0), draw(8.0, 0));
    assert!((x.read().iter().sum::<f32>() / 1000.0 - 3.0).abs() < 0.1);
    refused(draw(0.0, 1).0, BAD, "multiple of 4");
}
