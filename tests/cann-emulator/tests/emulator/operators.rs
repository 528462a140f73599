//! The two-phase convention, the dense operators and weights in FRACTAL_NZ.

use cann_emulator::aclnn::descriptor::{aclDestroyTensor, aclDestroyTensorList};
use cann_emulator::aclnn::elementwise::{
    aclnnAbs, aclnnAbsGetWorkspaceSize, aclnnAdd, aclnnAddGetWorkspaceSize, aclnnCast, aclnnCastGetWorkspaceSize,
    aclnnClampMin, aclnnClampMinGetWorkspaceSize, aclnnGeScalar, aclnnGeScalarGetWorkspaceSize, aclnnInplaceCopy,
    aclnnInplaceCopyGetWorkspaceSize, aclnnMul, aclnnMulGetWorkspaceSize,
};
use cann_emulator::aclnn::layer::{
    aclnnAddRmsNorm, aclnnAddRmsNormGetWorkspaceSize, aclnnApplyRotaryPosEmbV2,
    aclnnApplyRotaryPosEmbV2GetWorkspaceSize, aclnnRmsNorm, aclnnRmsNormGetWorkspaceSize, aclnnSwiGlu,
    aclnnSwiGluGetWorkspaceSize,
};
use cann_emulator::aclnn::matmul::{
    aclnnMatmul, aclnnMatmulGetWorkspaceSize, aclnnMatmulWeightNz, aclnnMatmulWeightNzGetWorkspaceSize,
};
use cann_emulator::aclnn::rank::{aclnnTopk, aclnnTopkGetWorkspaceSize};
use cann_emulator::aclnn::reduce::{aclnnSoftmax, aclnnSoftmaxGetWorkspaceSize};
use cann_emulator::aclnn::select::{
    aclnnEmbedding, aclnnEmbeddingGetWorkspaceSize, aclnnIndexSelect, aclnnIndexSelectGetWorkspaceSize,
};
use cann_emulator::aclnn::weight::{aclnnNpuFormatCast, aclnnNpuFormatCastGetWorkspaceSize};
use cann_emulator::runtime::copy::aclrtCmoAsync;

use crate::rig::Type::{BF16, Bool, F16, F32, I32, I64};
use crate::rig::*;

#[test]
fn executors_and_descriptors_are_used_once() {
    let rig = Rig::new();
    let x = Buffer::new(F32, &[16], &[-1.0; 16]);
    let plan = |tensor| made(|executor| aclnnAbsGetWorkspaceSize(tensor, x.tensor(), Some(&mut 0), executor));
    let tensor = x.tensor();
    let run = |executor| aclnnAbs(0, 0, executor, rig.stream);
    let executor = plan(tensor);
    ok(run(executor));
    refused(run(executor), BAD, "already run");
    refused(rig.abs(rig.stream, tensor, x.tensor()), BAD, "fresh descriptor");

    let tensor = x.tensor();
    let executor = plan(tensor);
    ok(aclDestroyTensorList(list(tensor)));
    refused(run(executor), BAD, "destroyed before the second phase");
    refused(aclDestroyTensor(tensor), BAD, "with its list");
}

#[test]
fn tensors_must_be_aligned_within_bounds_and_apart() {
    let rig = Rig::new();
    let x = Buffer::empty(F32, &[16]);
    assert_eq!(Buffer { address: x.address + 16, ..x.clone() }.tensor(), NULL);
    refused(rig.abs(rig.stream, x.view(&[16], &[], 1), x.tensor()), BAD, "past its storage");
    let longer = Buffer { dims: vec![17], ..x.clone() };
    refused(rig.abs(rig.stream, longer.tensor(), longer.tensor()), 107_000, "past the end");
    refused(rig.abs(rig.stream, x.view(&[8], &[], 0), x.view(&[8], &[], 4)), BAD, "overlaps");
}

#[test]
fn the_310p_refuses_what_it_lacks() {
    let rig = Rig::on("Ascend310P3");
    let brain = Buffer::empty(BF16, &[16]);
    let x = Buffer::empty(F16, &[16]);
    let rstd = Buffer::empty(F32, &[1]);
    refused(rig.abs(rig.stream, brain.tensor(), brain.tensor()), BAD, "bf16");
    refused(aclrtCmoAsync(x.address, 32, 0, rig.stream), 207_000, "prefetch");
    let add = launch!(rig, aclnnAddGetWorkspaceSize, aclnnAdd, x.tensor(), x.tensor(), scalar(1.0), x.tensor());
    refused(add, 561_003, "no kernel");
    refused(launch!(rig, aclnnSwiGluGetWorkspaceSize, aclnnSwiGlu, x.tensor(), -1, NULL), BAD, "64 bytes");
    ok(launch!(
        rig,
        aclnnRmsNormGetWorkspaceSize,
        aclnnRmsNorm,
        x.tensor(),
        x.tensor(),
        1e-6,
        x.tensor(),
        rstd.tensor()
    ));
    refused(rig.sync(), 507_015, "NaN");
}

#[test]
fn norms_divide_by_the_root_mean_square() {
    let rig = Rig::new();
    let x = Buffer::new(BF16, &[2, 2], &[1.0, 7.0, 2.0, -2.0]);
    let other = Buffer::new(BF16, &[2, 2], &[6.0, -6.0, 2.0, 6.0]);
    let gamma = Buffer::new(BF16, &[2], &[5.0, 10.0]);
    let y = Buffer::empty(BF16, &[2, 2]);
    let rstd = Buffer::empty(F32, &[2, 1]);
    ok(launch!(
        rig,
        aclnnRmsNormGetWorkspaceSize,
        aclnnRmsNorm,
        x.tensor(),
        gamma.tensor(),
        1e-6,
        y.tensor(),
        rstd.tensor()
    ));
    close(&rig.read(&y), &[1.0, 14.0, 5.0, -10.0]);
    close(&rstd.read(), &[0.2, 0.5]);
    let [x1, x2, gamma, normed, rstd, sum] = [&x, &other, &gamma, &x, &rstd, &other].map(Buffer::tensor);
    ok(launch!(rig, aclnnAddRmsNormGetWorkspaceSize, aclnnAddRmsNorm, x1, x2, gamma, 1e-6, normed, rstd, sum));
    close(&rig.read(&x), &[7.0, 2.0, 5.0, 10.0]);
    assert_eq!(other.read(), [7.0, 1.0, 4.0, 4.0]);
}

#[test]
fn the_rotary_embedding_turns_halves_and_has_a_limit_on_heads() {
    let rig = Rig::new();
    let rotate = |heads: i64| {
        let values = noise(1, 2 * heads as usize * 128);
        let q = Buffer::new(BF16, &[1, 2, heads, 128], &values);
        let k = Buffer::empty(BF16, &[1, 2, 1, 128]);
        // The first token stays, and the second turns by a quarter.
        let angles = |values: [f32; 2]| Buffer::new(BF16, &k.dims, values.map(|value| [value; 128]).as_flattened());
        let [query, key, cos, sin] = [&q, &k, &angles([1.0, 0.0]), &angles([0.0, 1.0])].map(Buffer::tensor);
        let mode = c"half".into();
        (
            launch!(
                rig,
                aclnnApplyRotaryPosEmbV2GetWorkspaceSize,
                aclnnApplyRotaryPosEmbV2,
                query,
                key,
                cos,
                sin,
                1,
                mode
            ),
            q,
            values,
        )
    };
    let (status, q, mut expected) = rotate(75);
    ok(status);
    for head in expected[75 * 128..].chunks_mut(128) {
        head.rotate_left(64);
        for value in &mut head[..64] {
            *value = -*value;
        }
    }
    assert_eq!(rig.read(&q), expected);
    refused(rotate(76).0, 561_002, "77 heads");
}

#[test]
fn elementwise_operators_broadcast_and_follow_strides() {
    let rig = Rig::new();
    let x = Buffer::new(F32, &[2, 4], &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]);
    let out = Buffer::empty(F32, &[2, 2]);
    ok(launch!(rig, aclnnSwiGluGetWorkspaceSize, aclnnSwiGlu, x.tensor(), -1, out.tensor()));
    close(&rig.read(&out), &[0.0, 2.193, 23.568, 34.766]);
    ok(launch!(rig, aclnnInplaceCopyGetWorkspaceSize, aclnnInplaceCopy, out.tensor(), x.view(&[2, 2], &[4, 1], 1)));
    ok(launch!(rig, aclnnAddGetWorkspaceSize, aclnnAdd, out.tensor(), x.view(&[2], &[], 2), scalar(2.0), out.tensor()));
    ok(launch!(rig, aclnnMulGetWorkspaceSize, aclnnMul, out.tensor(), x.view(&[2, 1], &[], 1), out.tensor()));
    let whole = Buffer::empty(I64, &[2, 2]);
    ok(launch!(rig, aclnnCastGetWorkspaceSize, aclnnCast, out.tensor(), I64 as i32, whole.tensor()));
    assert_eq!(rig.read(&whole), [5.0, 8.0, 18.0, 24.0]);
}

#[test]
fn negative_rows_can_be_masked_out_and_clamped() {
    let rig = Rig::new();
    let rows = Buffer::new(I32, &[3], &[2.0, -1.0, 0.0]);
    let kept = Buffer::empty(Bool, &[3]);
    let shares = Buffer::new(BF16, &[3], &[0.5; 3]);
    ok(launch!(rig, aclnnGeScalarGetWorkspaceSize, aclnnGeScalar, rows.tensor(), scalar(0.0), kept.tensor()));
    ok(launch!(rig, aclnnMulGetWorkspaceSize, aclnnMul, shares.tensor(), kept.tensor(), shares.tensor()));
    ok(launch!(rig, aclnnClampMinGetWorkspaceSize, aclnnClampMin, rows.tensor(), scalar(0.0), rows.tensor()));
    assert_eq!((rig.read(&shares), rows.read()), (vec![0.5, 0.0, 0.5], vec![2.0, 0.0, 0.0]));
}

#[test]
fn lookups_pick_rows_and_fault_outside_the_table() {
    let rig = Rig::new();
    let table = Buffer::new(F16, &[2, 2], &[1.0, 2.0, 3.0, 4.0]);
    let out = Buffer::empty(F16, &[2, 2]);
    let ids = |dims: &[i64], values: &[f32]| Buffer::new(I32, dims, values).tensor();
    let embed = |ids| launch!(rig, aclnnEmbeddingGetWorkspaceSize, aclnnEmbedding, table.tensor(), ids, out.tensor());
    ok(embed(ids(&[2], &[1.0, 0.0])));
    assert_eq!(rig.read(&out), [3.0, 4.0, 1.0, 2.0]);
    ok(launch!(
        rig,
        aclnnIndexSelectGetWorkspaceSize,
        aclnnIndexSelect,
        table.tensor(),
        1,
        ids(&[2], &[1.0, 1.0]),
        out.tensor()
    ));
    assert_eq!(rig.read(&out), [2.0, 2.0, 4.0, 4.0]);
    ok(embed(ids(&[2], &[0.0, 2.0])));
    refused(rig.sync(), 507_015, "indices holds 2");
}

#[test]
fn sampling_operators_rank_and_normalise_rows() {
    let rig = Rig::new();
    let shares = [0.1, 0.4, 0.2, 0.3];
    let logits = shares.map(|share: f32| share.ln() + 3.0);
    let x = Buffer::new(F32, &[1, 4], &logits);
    let out = Buffer::empty(F32, &[1, 4]);
    let values = Buffer::empty(F32, &[1, 2]);
    let ids = Buffer::empty(I64, &[1, 2]);
    ok(launch!(
        rig,
        aclnnTopkGetWorkspaceSize,
        aclnnTopk,
        x.tensor(),
        2,
        -1,
        true,
        true,
        values.tensor(),
        ids.tensor()
    ));
    assert_eq!((rig.read(&values), ids.read()), (vec![logits[1], logits[3]], vec![1.0, 3.0]));
    ok(launch!(rig, aclnnSoftmaxGetWorkspaceSize, aclnnSoftmax, x.tensor(), -1, out.tensor()));
    close(&rig.read(&out), &shares);
}

#[test]
fn every_layout_of_a_weight_gives_the_same_product() {
    let rig = Rig::new();
    let values = noise(1, 3 * 40);
    let rows = noise(2, 20 * 40);
    let columns: Vec<_> = (0..800).map(|at| rows[at % 20 * 40 + at / 20]).collect();
    let x = Buffer::new(F16, &[3, 40], &values);
    let out = Buffer::empty(F16, &[3, 20]);
    let expected = product(&values, &rows, 40);
    let nd = |weight| launch!(rig, aclnnMatmulGetWorkspaceSize, aclnnMatmul, x.tensor(), weight, out.tensor(), 0);
    let nz = |weight| {
        launch!(rig, aclnnMatmulWeightNzGetWorkspaceSize, aclnnMatmulWeightNz, x.tensor(), weight, out.tensor(), 0)
    };
    let agrees = |status| {
        ok(status);
        assert_eq!(rig.read(&out), expected);
        ok(out.set(0, rig.stream));
    };
    let plain = Buffer::new(F16, &[20, 40], &rows);
    let packed = Buffer::new(F16, &[3, 2, 16, 16], &tiled(&rows, 20, 40, 16));
    agrees(nd(plain.view(&[40, 20], &[1, 40], 0)));
    agrees(nz(packed.describe(29, &[40, 20], &[1, 40], 0)));
    refused(nz(packed.describe(29, &[40, 20], &[20, 1], 0)), BAD, "[2, 3, 16, 16]");
    refused(nd(packed.describe(29, &[40, 20], &[1, 40], 0)), BAD, "must be ND");

    agrees(nd(Buffer::new(F16, &[40, 20], &columns).tensor()));
    agrees(nz(Buffer::new(F16, &[2, 3, 16, 16], &tiled(&columns, 40, 20, 16)).describe(29, &[40, 20], &[20, 1], 0)));

    let cast = Buffer::empty(F16, &packed.dims);
    ok(nz(cast.describe(29, &[40, 20], &[1, 40], 0)));
    refused(rig.sync(), 507_015, "padding");
    ok(launch!(
        rig,
        aclnnNpuFormatCastGetWorkspaceSize,
        aclnnNpuFormatCast,
        plain.tensor(),
        cast.describe(29, &[20, 40], &[], 0)
    ));
    assert_eq!(rig.read(&cast), packed.read());
}
