//! Products of floating-point matrices.

use super::descriptor::scalar;
use super::prelude::*;
use super::weight::Weight;

second_phase!(aclnnMatmul, aclnnMatmulWeightNz, aclnnAddmm, aclnnAddmmWeightNz);

struct Product {
    x: Operand,
    weight: Weight,
    out: Operand,
}

impl Product {
    fn new(call: &mut Call, [x, weight, out]: [Handle; 3], cube_math_type: i8, nz: bool) -> Result<Self> {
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
        Ok(Self { x, weight, out })
    }

    fn values(&self, memory: &Memory) -> Result<Vec<f32>> {
        self.weight.apply(memory, 0, &memory.floats(&self.x))
    }
}

fn matmul(call: &mut Call, operands: [Handle; 3], cube_math_type: i8, nz: bool) -> Result<Planned> {
    let product = Product::new(call, operands, cube_math_type, nz)?;
    call.kernel(move |memory| product.values(memory).map(|values| memory.put_floats(&product.out, &values)))
}

fn addmm(
    call: &mut Call,
    [bias, x, weight, beta, alpha, out]: [Handle; 6],
    cube_math_type: i8,
    nz: bool,
) -> Result<Planned> {
    let product = Product::new(call, [x, weight, out], cube_math_type, nz)?;
    let bias = call.input("the addend", bias, &[product.x.dtype, F32])?.broadcast(&product.out.shape::<2>()?)?;
    let (beta, alpha) = (scalar("beta", beta)?, scalar("alpha", alpha)?);
    call.kernel(move |memory| {
        let mut values = product.values(memory)?;
        values.iter_mut().zip(memory.floats(&bias)).for_each(|(value, bias)| *value = alpha * *value + beta * bias);
        memory.put_floats(&product.out, &values);
        Ok(())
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

/// Plans `beta * bias + alpha * (x times an ND matrix)`.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnAddmmGetWorkspaceSize(
    bias: Handle,
    x: Handle,
    weight: Handle,
    beta: Handle,
    alpha: Handle,
    out: Handle,
    cube_math_type: i8,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnAddmmGetWorkspaceSize", size, executor, |call| {
        addmm(call, [bias, x, weight, beta, alpha, out], cube_math_type, false)
    })
}

/// [`aclnnAddmmGetWorkspaceSize`] with a FRACTAL_NZ matrix.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnAddmmWeightNzGetWorkspaceSize(
    bias: Handle,
    x: Handle,
    weight: Handle,
    beta: Handle,
    alpha: Handle,
    out: Handle,
    cube_math_type: i8,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnAddmmWeightNzGetWorkspaceSize", size, executor, |call| {
        call.offered(!call.family.is_310p())?;
        addmm(call, [bias, x, weight, beta, alpha, out], cube_math_type, true)
    })
}
