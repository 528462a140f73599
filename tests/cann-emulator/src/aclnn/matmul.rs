//! Products of floating-point matrices.

use super::prelude::*;
use super::weight::Weight;
use crate::math::add_scaled;

operators! { call;
    aclnnMatmul, aclnnMatmulGetWorkspaceSize(x, weight, out, cube_math_type: i8) =>
        matmul(call, [x, weight, out], cube_math_type, false);
    aclnnMatmulWeightNz, aclnnMatmulWeightNzGetWorkspaceSize(x, weight, out, cube_math_type: i8) =>
        matmul(call, [x, weight, out], cube_math_type, true);
    aclnnBatchMatMul, aclnnBatchMatMulGetWorkspaceSize(x, y, out, cube_math_type: i8) =>
        batched(call, [x, y, out], cube_math_type);
}

fn matmul(call: &mut Call, [x, weight, out]: [Handle; 3], cube_math_type: i8, nz: bool) -> Result<Planned> {
    let x = call.input("self", x, if nz { HALVES } else { FLOATS })?;
    let weight = Weight::take(call, "mat2", weight, &[x.dtype], 2, false)?.in_format(nz)?;
    let rank = x.dims.len();
    check!(rank == 2 || (rank > 0 && !nz), "self is {:?}; it must have 2 dimensions", x.dims);
    check!(x.width() == weight.inputs, "self {:?} does not fit mat2 {:?}", x.dims, weight.operand.dims);
    let allowed = match cube_math_type {
        0 => !(call.family.is_310p() && x.dtype == F32),
        1 | 4 => !(nz && call.family == Family::Ascend950),
        2 => x.dtype != BF16,
        3 => x.dtype == F32 && !call.family.is_310p(),
        _ => false,
    };
    check!(allowed, "cubeMathType {cube_math_type} is not offered for {:?} on {:?}", x.dtype, call.family);
    let out = call.output("out", out, FLOATS)?.shaped(&x.dims_with(rank - 1, Some(weight.outputs)))?;
    call.needs_scratch(0);
    call.kernel(move |memory| {
        weight.apply(memory, 0, &memory.floats(&x)).map(|values| memory.put_floats(&out, &values))
    })
}

/// What the cube unit makes of an input before it multiplies.
fn narrowing(family: Family, dtype: DType, cube_math_type: i8) -> Result<fn(f32) -> f32> {
    Ok(match (cube_math_type, dtype == F32, family.is_310p()) {
        (0..=2, false, _) | (3, false, false) | (0, true, false) => |value| value,
        (2, true, _) | (1, true, true) => |value| F16.round(value.into()) as f32,
        // HF32 has the range of f32 and about the precision of f16.
        (1 | 3, true, false) => |value| f32::from_bits(value.to_bits() & !0xFFF),
        _ => {
            return Err(error!(
                BAD_ARGUMENT,
                "cubeMathType {cube_math_type} is not offered for {dtype:?} on {family:?}"
            ));
        }
    })
}

fn batched(call: &mut Call, [x, y, out]: [Handle; 3], cube_math_type: i8) -> Result<Planned> {
    let x = call.input("self", x, FLOATS)?;
    let y = call.input("mat2", y, FLOATS)?;
    let [x_batch, rows, inner] = x.shape()?;
    let [y_batch, y_inner, columns] = y.shape()?;
    check!(inner == y_inner && inner > 0, "self {:?} does not fit mat2 {:?}", x.dims, y.dims);
    let batch = x_batch.max(y_batch);
    let x = x.broadcast(&[batch, rows, inner])?;
    let y = y.broadcast(&[batch, inner, columns])?;
    let narrow = narrowing(call.family, x.dtype.promote(y.dtype), cube_math_type)?;
    let out = call.output("out", out, FLOATS)?.contiguous()?.shaped(&[batch, rows, columns])?;
    call.needs_scratch(0);
    call.kernel(move |memory| {
        let [x, y] = [&x, &y].map(|operand| memory.floats(operand).into_iter().map(narrow).collect::<Vec<_>>());
        let mut products = vec![0.0; out.count()];
        for (row, (sums, x)) in products.chunks_mut(columns).zip(x.chunks(inner)).enumerate() {
            for (&x, y) in x.iter().zip(y[row / rows * inner * columns..].chunks(columns)) {
                add_scaled(sums, x, y);
            }
        }
        memory.put_floats(&out, &products);
        Ok(())
    })
}
