//! Products of floating-point matrices.

use super::prelude::*;
use super::weight::Weight;

second_phase!(aclnnMatmul, aclnnMatmulWeightNz);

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

/// Plans `x` times an ND matrix, which may be transposed by its strides.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnMatmulGetWorkspaceSize(
    x: Handle,
    weight: Handle,
    out: Handle,
    cube_math_type: i8,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnMatmulGetWorkspaceSize", size, executor, |call| matmul(call, [x, weight, out], cube_math_type, false))
}

/// Plans `x` times a FRACTAL_NZ matrix.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnMatmulWeightNzGetWorkspaceSize(
    x: Handle,
    weight: Handle,
    out: Handle,
    cube_math_type: i8,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnMatmulWeightNzGetWorkspaceSize", size, executor, |call| {
        matmul(call, [x, weight, out], cube_math_type, true)
    })
}
