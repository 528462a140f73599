//! The general operators from which sampling and recurrent layers are composed.

use cann_emulator::aclnn::descriptor::aclCreateTensorList;
use cann_emulator::aclnn::elementwise::*;
use cann_emulator::aclnn::matmul::*;
use cann_emulator::aclnn::reduce::*;
use cann_emulator::aclnn::select::*;

use crate::rig::Type::{BF16, Bool, F16, F32, I32, I64};
use crate::rig::*;

/// Runs each operator on its arguments and `out`, which must then hold the values.
macro_rules! cases {
    ($rig:ident, $out:expr; $($second:ident, $first:ident($($argument:expr),+) => $expected:expr;)+) => {$(
        let out = &$out;
        ok(launch!($rig, $first, $second, $($argument),+, out.tensor()));
        close(&$rig.read(out), &$expected);
    )+};
}

#[test]
fn functions_of_one_value() {
    let rig = Rig::new();
    let x = Buffer::new(F32, &[2], &[4.0, 0.25]);
    let x = || x.tensor();
    cases! { rig, Buffer::empty(F32, &[2]);
        aclnnExp, aclnnExpGetWorkspaceSize(x()) => [54.598, 1.284];
        aclnnExpm1, aclnnExpm1GetWorkspaceSize(x()) => [53.598, 0.284];
        aclnnAddcmul, aclnnAddcmulGetWorkspaceSize(x(), x(), x(), scalar(2.0)) => [36.0, 0.375];
        aclnnLerp, aclnnLerpGetWorkspaceSize(x(), Buffer::new(F32, &[1], &[2.0]).tensor(), x()) => [-4.0, 0.6875];
        aclnnCumsumV2, aclnnCumsumV2GetWorkspaceSize(x(), 0, false, true) => [4.25, 0.25];
        aclnnCumsumV2, aclnnCumsumV2GetWorkspaceSize(x(), 0, true, false) => [0.0, 4.0];
        aclnnSigmoid, aclnnSigmoidGetWorkspaceSize(x()) => [0.982, 0.562];
        aclnnSilu, aclnnSiluGetWorkspaceSize(x()) => [3.928, 0.141];
        aclnnLogSigmoid, aclnnLogSigmoidGetWorkspaceSize(x()) => [-0.018, -0.576];
        aclnnSoftplus, aclnnSoftplusGetWorkspaceSize(x(), scalar(0.5), scalar(1.0)) => [4.0, 1.515];
        aclnnAdds, aclnnAddsGetWorkspaceSize(x(), scalar(3.0), scalar(2.0)) => [10.0, 6.25];
        aclnnMuls, aclnnMulsGetWorkspaceSize(x(), scalar(3.0)) => [12.0, 0.75];
        aclnnClampMin, aclnnClampMinGetWorkspaceSize(x(), scalar(1.0)) => [4.0, 1.0];
    }
}

#[test]
fn functions_of_two_values_broadcast_and_mix_dtypes() {
    let rig = Rig::new();
    let (x, y) = (Buffer::new(I32, &[3], &[0.0, 3.0, 6.0]), Buffer::new(BF16, &[1], &[3.0]));
    let (bits, mask) = (Buffer::new(I64, &[1], &[5.0]), Buffer::new(Bool, &[3], &[1.0, 0.0, 1.0]));
    let (x, y) = (|| x.tensor(), || y.tensor());
    cases! { rig, Buffer::empty(F32, &[3]);
        aclnnAdd, aclnnAddGetWorkspaceSize(x(), y(), scalar(2.0)) => [6.0, 9.0, 12.0];
        aclnnDiv, aclnnDivGetWorkspaceSize(x(), bits.tensor()) => [0.0, 0.6, 1.2];
        aclnnMaximum, aclnnMaximumGetWorkspaceSize(x(), y()) => [3.0, 3.0, 6.0];
        aclnnBitwiseAndTensor, aclnnBitwiseAndTensorGetWorkspaceSize(x(), bits.tensor()) => [0.0, 1.0, 4.0];
        aclnnSWhere, aclnnSWhereGetWorkspaceSize(mask.tensor(), y(), bits.tensor()) => [3.0, 5.0, 3.0];
    }
    cases! { rig, Buffer::empty(Bool, &[3]);
        aclnnGeTensor, aclnnGeTensorGetWorkspaceSize(x(), y()) => [0.0, 1.0, 1.0];
        aclnnGtTensor, aclnnGtTensorGetWorkspaceSize(x(), y()) => [0.0, 0.0, 1.0];
        aclnnGeScalar, aclnnGeScalarGetWorkspaceSize(x(), typed_scalar(I32, 3.0)) => [0.0, 1.0, 1.0];
    }
}

#[test]
fn a_result_has_the_promoted_dtype_and_the_broadcast_shape() {
    let rig = Rig::new();
    let (whole, one) = (Buffer::new(I32, &[1], &[257.0]), Buffer::new(BF16, &[1], &[1.0]));
    let multiply = |out| launch!(rig, aclnnMulGetWorkspaceSize, aclnnMul, whole.tensor(), one.tensor(), out);
    let wide = Buffer::empty(F32, &[1]);
    ok(multiply(wide.tensor()));
    assert_eq!(rig.read(&wide), [256.0]);
    refused(multiply(whole.tensor()), BAD, "cannot be stored as I32");
    refused(multiply(Buffer::empty(F32, &[2]).tensor()), BAD, "must be [1]");
    let [x, y, out] = [&whole; 3].map(Buffer::tensor);
    refused(launch!(rig, aclnnAddGetWorkspaceSize, aclnnAdd, x, y, scalar(1.0), out), BAD, "alpha is F32");
}

#[test]
fn a_copy_touches_only_its_view() {
    let rig = Rig::new();
    let x = Buffer::new(F16, &[2, 3], &[1.0; 6]);
    let seven = Buffer::new(F16, &[1], &[7.0]);
    let fill = |view| launch!(rig, aclnnInplaceCopyGetWorkspaceSize, aclnnInplaceCopy, view, seven.tensor());
    ok(fill(x.view(&[2, 1], &[3, 1], 1)));
    assert_eq!(rig.read(&x), [1.0, 7.0, 1.0, 1.0, 7.0, 1.0]);
    refused(fill(x.view(&[2], &[0], 0)), BAD, "itself");
}

#[test]
fn reductions_take_any_dimensions() {
    let rig = Rig::on("Ascend310P3");
    let x = Buffer::new(F16, &[2, 2, 2], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]);
    cases! { rig, Buffer::empty(F16, &[2]);
        aclnnReduceSum, aclnnReduceSumGetWorkspaceSize(x.tensor(), integers(&[0, -1]), false, 1) => [14.0, 22.0];
        aclnnAmax, aclnnAmaxGetWorkspaceSize(x.tensor(), integers(&[0, 1]), false) => [7.0, 8.0];
    }
    let square = || x.view(&[2, 2], &[], 0);
    cases! { rig, Buffer::empty(F32, &[2, 2]);
        aclnnCumsum, aclnnCumsumGetWorkspaceSize(square(), 0, 0) => [1.0, 2.0, 4.0, 6.0];
        aclnnLogSoftmax, aclnnLogSoftmaxGetWorkspaceSize(square(), 0) => [-2.127, -2.127, -0.127, -0.127];
    }
    let out = Buffer::empty(F16, &[2]).tensor();
    refused(launch!(rig, aclnnAmaxGetWorkspaceSize, aclnnAmax, square(), integers(&[1]), true, out), BAD, "[2, 1]");
}

#[test]
fn slices_are_written_at_indices() {
    let rig = Rig::new();
    let x = Buffer::new(F32, &[2, 3], &[0.0; 6]);
    let source = Buffer::new(F32, &[2, 2], &[1.0, 2.0, 3.0, 4.0]);
    let index = |values: [f32; 2]| Buffer::new(I32, &[2], &values).tensor();
    let (first, second) = (aclnnInplaceIndexCopyGetWorkspaceSize, aclnnInplaceIndexCopy);
    ok(launch!(rig, first, second, x.tensor(), 1, index([2.0, 0.0]), source.tensor()));
    assert_eq!(rig.read(&x), [2.0, 0.0, 1.0, 4.0, 0.0, 3.0]);
    let pairs = [index([1.0, 1.0]), index([2.0, 2.0])];
    // SAFETY: it is two handles.
    let pairs = unsafe { aclCreateTensorList(pairs.as_ptr(), 2) };
    let (first, second) = (aclnnIndexPutImplGetWorkspaceSize, aclnnIndexPutImpl);
    ok(launch!(rig, first, second, x.tensor(), pairs, source.view(&[2], &[], 2), true, false));
    assert_eq!(rig.read(&x), [2.0, 0.0, 1.0, 4.0, 0.0, 10.0]);
    let (first, second) = (aclnnInplaceIndexCopyGetWorkspaceSize, aclnnInplaceIndexCopy);
    ok(launch!(rig, first, second, x.tensor(), 1, index([-1.0, 0.0]), source.tensor()));
    refused(rig.sync(), 507_015, "index holds -1");
}

#[test]
fn a_batched_product_keeps_f32_only_where_the_cube_can() {
    for (soc, mode, last) in [("Ascend910B3", 0, 8194.0), ("Ascend910B3", 1, 8192.0), ("Ascend310P3", 1, 8192.0)] {
        let rig = Rig::on(soc);
        let x = Buffer::new(F32, &[2, 1, 2], &[1.0, 2.0, 0.0, 4097.0]);
        let y = Buffer::new(F32, &[1, 2, 2], &[1.0, 0.0, 3.0, 2.0]);
        let out = Buffer::empty(F32, &[2, 1, 2]);
        let multiply = |mode| {
            let transposed = y.view(&[1, 2, 2], &[4, 1, 2], 0);
            launch!(rig, aclnnBatchMatMulGetWorkspaceSize, aclnnBatchMatMul, x.tensor(), transposed, out.tensor(), mode)
        };
        ok(multiply(mode));
        assert_eq!(rig.read(&out), [1.0, 7.0, 0.0, last]);
        assert_eq!(multiply(0) == BAD, soc.contains("310P"));
    }
}
