//! Operators that treat each element by itself, one to a row of the table.

use super::descriptor::dtype;
use super::formula::Term::{self, Bound, Factor, Mask, Scalar, Tensor};
use super::formula::Yields::{self, Float, Promoted, Same, Truth};
use super::formula::apply;
use super::prelude::*;

const BITS: &[DType] = &[Bool, U8, I8, I16, I32, I64];

const ARITHMETIC: (&[DType], Yields) = (REALS, Promoted);
const REAL: (&[DType], Yields) = (REALS, Float);
const EXPONENTIAL: (&[DType], Yields) = (&[F16, BF16, F32, Bool, I64], Float);
const TEST: (&[DType], Yields) = (REALS, Truth);

operators! { call;
    aclnnAbs, aclnnAbsGetWorkspaceSize(x, out) => apply(call, (NUMBERS, Same), one(x), out, |[x]| x.abs());
    aclnnExp, aclnnExpGetWorkspaceSize(x, out) => apply(call, EXPONENTIAL, one(x), out, |[x]| x.exp());
    aclnnExpm1, aclnnExpm1GetWorkspaceSize(x, out) => apply(call, EXPONENTIAL, one(x), out, |[x]| x.exp_m1());

    aclnnSigmoid, aclnnSigmoidGetWorkspaceSize(x, out) => apply(call, (FLOATS, Float), one(x), out, |[x]| sigmoid(x));
    aclnnSilu, aclnnSiluGetWorkspaceSize(x, out) => apply(call, (FLOATS, Same), one(x), out, |[x]| x * sigmoid(x));
    aclnnGeluV2, aclnnGeluV2GetWorkspaceSize(x, approximate: i64, out) => {
        check!(matches!(approximate, 0 | 1), "approximate is {approximate}; it must be 0 or 1");
        apply(call, (FLOATS, Same), one(x), out, if approximate == 0 { gelu } else { gelu_by_tanh })
    };
    aclnnLogSigmoid, aclnnLogSigmoidGetWorkspaceSize(x, out) =>
        apply(call, (FLOATS, Same), one(x), out, |[x]| x.min(0.0) - (-x.abs()).exp().ln_1p());
    aclnnSoftplus, aclnnSoftplusGetWorkspaceSize(x, beta, threshold, out) => {
        let terms = [Tensor("self", x), Factor("beta", beta), Factor("threshold", threshold)];
        apply(call, (FLOATS, Float), terms, out, softplus)
    };

    aclnnAdd, aclnnAddGetWorkspaceSize(x, y, alpha, out) =>
        apply(call, ARITHMETIC, scaled(two(x, y), alpha), out, |[x, y, alpha]| x + alpha * y);
    aclnnMul, aclnnMulGetWorkspaceSize(x, y, out) => apply(call, ARITHMETIC, two(x, y), out, |[x, y]| x * y);
    aclnnDiv, aclnnDivGetWorkspaceSize(x, y, out) => apply(call, REAL, two(x, y), out, |[x, y]| x / y);
    aclnnMaximum, aclnnMaximumGetWorkspaceSize(x, y, out) =>
        apply(call, ARITHMETIC, two(x, y), out, |[x, y]| if x > y || x.is_nan() { x } else { y });
    aclnnAddcmul, aclnnAddcmulGetWorkspaceSize(x, y, z, value, out) => {
        let terms = [Tensor("self", x), Tensor("tensor1", y), Tensor("tensor2", z), Factor("value", value)];
        apply(call, (&[F16, BF16, F32, U8, I8, I32, I64], Promoted), terms, out, |[x, y, z, value]| x + value * y * z)
    };
    aclnnLerp, aclnnLerpGetWorkspaceSize(x, end, weight, out) => {
        let terms = [Tensor("self", x), Tensor("end", end), Tensor("weight", weight)];
        apply(call, (FLOATS, Same), terms, out, |[x, end, weight]| x + weight * F32.round(end - x))
    };
    // The documents warn that these two lose the low bits of large integers.
    aclnnAdds, aclnnAddsGetWorkspaceSize(x, y, alpha, out) =>
        apply(call, ARITHMETIC, scaled(with(x, y), alpha), out, |[x, y, alpha]| x + F32.round(alpha * y));
    aclnnMuls, aclnnMulsGetWorkspaceSize(x, y, out) =>
        apply(call, (REALS, Same), with(x, y), out, |[x, y]| F32.round(F32.round(x) * y));

    aclnnGeTensor, aclnnGeTensorGetWorkspaceSize(x, y, out) => apply(call, TEST, two(x, y), out, |[x, y]| bit(x >= y));
    aclnnGtTensor, aclnnGtTensorGetWorkspaceSize(x, y, out) => apply(call, TEST, two(x, y), out, |[x, y]| bit(x > y));
    aclnnGeScalar, aclnnGeScalarGetWorkspaceSize(x, y, out) => apply(call, TEST, with(x, y), out, |[x, y]| bit(x >= y));

    aclnnBitwiseAndTensor, aclnnBitwiseAndTensorGetWorkspaceSize(x, y, out) =>
        apply(call, (BITS, Promoted), two(x, y), out, bitwise_and);

    aclnnClampMin, aclnnClampMinGetWorkspaceSize(x, min, out) => {
        let terms = [Tensor("self", x), Bound("clipValueMin", min)];
        apply(call, (NUMBERS, Promoted), terms, out, |[x, min]| if x.is_nan() { x } else { x.max(min) })
    };
    aclnnSWhere, aclnnSWhereGetWorkspaceSize(condition, x, y, out) => {
        let terms = [Mask("condition", condition, &[Bool, U8]), Tensor("self", x), Tensor("other", y)];
        apply(call, ARITHMETIC, terms, out, choose)
    };

    aclnnInplaceCopy, aclnnInplaceCopyGetWorkspaceSize(to, from) => {
        let to = call.output("selfRef", to, ANY)?;
        let from = call.input("src", from, ANY)?.broadcast(&to.dims)?;
        convert(call, from, to)
    };
    aclnnCast, aclnnCastGetWorkspaceSize(x, data_type: i32, out) => {
        let x = call.input("self", x, ANY)?;
        let x = if x.dtype == Bool { x.contiguous()? } else { x };
        let out = call.output("out", out, &[dtype(data_type)?])?.shaped(&x.dims)?;
        convert(call, x, out)
    };
}

fn one(x: Handle) -> [Term; 1] {
    [Tensor("self", x)]
}

fn two(x: Handle, other: Handle) -> [Term; 2] {
    [Tensor("self", x), Tensor("other", other)]
}

fn with(x: Handle, scalar: Handle) -> [Term; 2] {
    [Tensor("self", x), Scalar("other", scalar)]
}

fn scaled([x, other]: [Term; 2], alpha: Handle) -> [Term; 3] {
    [x, other, Factor("alpha", alpha)]
}

fn bit(truth: bool) -> f64 {
    u8::from(truth).into()
}

fn sigmoid(x: f64) -> f64 {
    (1.0 + (-x).exp()).recip()
}

fn gelu([x]: [f64; 1]) -> f64 {
    unsafe extern "C" {
        safe fn erfc(x: f64) -> f64;
    }
    x * erfc(-x / std::f64::consts::SQRT_2) / 2.0
}

fn gelu_by_tanh([x]: [f64; 1]) -> f64 {
    x * sigmoid((8.0 / std::f64::consts::PI).sqrt() * x * (1.0 + 0.044715 * x * x))
}

fn softplus([x, beta, threshold]: [f64; 3]) -> f64 {
    if x * beta > threshold { x } else { (x * beta).exp().ln_1p() / beta }
}

fn bitwise_and([x, y]: [f64; 2]) -> f64 {
    (x as i64 & y as i64) as f64
}

fn choose([condition, x, y]: [f64; 3]) -> f64 {
    if condition != 0.0 { x } else { y }
}

fn convert(call: &mut Call, from: Operand, to: Operand) -> Result<Planned> {
    call.allow_in_place();
    call.kernel(move |memory| {
        if from.dtype == to.dtype {
            memory.put_bytes(&to, &Vec::from(memory.bytes(&from)));
        } else if from.dtype.is_float() {
            memory.put_floats(&to, &memory.floats(&from));
        } else {
            memory.put_integers(&to, &memory.integers(&from));
        }
        Ok(())
    })
}
