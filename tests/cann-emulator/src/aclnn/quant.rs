//! W8A8: quantising activations, and int8 products.

use super::prelude::*;
use super::weight::Weight;
use crate::math::{add_scaled, quantize};

second_phase!(aclnnDynamicQuant, aclnnAscendQuantV3, aclnnQuantMatmulV5, aclnnQuantMatmulWeightNz);

/// The bits of an f32 that a packed 64-bit scale keeps.
const PACKED_BITS: u32 = 0xFFFF_E000;

/// Multiplies each row by its own scale, and each column by its own.
pub(super) fn dequantize(values: &mut [f32], row_scales: &[f32], column_scales: &[f32]) {
    for (row, row_scale) in values.chunks_mut(column_scales.len()).zip(row_scales) {
        for (value, scale) in row.iter_mut().zip(column_scales) {
            *value *= scale * row_scale;
        }
    }
}

/// Checks that an operand has one value, or one for each of `width` columns, and views it as the latter.
fn per_column(operand: Operand, width: usize) -> Result<Operand> {
    operand.shape::<1>()?;
    operand.broadcast(&[width])
}

/// Plans symmetric int8 quantisation with a scale for each row.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnDynamicQuantGetWorkspaceSize(
    x: Handle,
    smooth_scales: Handle,
    y: Handle,
    scales: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnDynamicQuantGetWorkspaceSize", size, executor, |call| {
        call.absent(&named![smooth_scales])?;
        let x = call.input("x", x, HALVES)?;
        check!(x.dims.len() >= 2, "x is {:?}; it must have 2 dimensions or more", x.dims);
        check!(x.width().is_multiple_of(32) || !call.family.is_310p(), "on 310P a row must be a multiple of 32 long");
        let y = call.output("yOut", y, &[I8])?.shaped(&x.dims)?;
        let scales = call.output("scaleOut", scales, &[F32])?.shaped(&x.dims[..x.dims.len() - 1])?;
        call.kernel(move |memory| {
            let mut values = memory.floats(&x);
            memory.put_floats(&scales, &values.chunks_mut(x.width()).map(quantize).collect::<Vec<_>>());
            memory.put_floats(&y, &values);
            Ok(())
        })
    })
}

/// Plans `round(x * scale + offset)` as int8. Note that the scale multiplies.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnAscendQuantV3GetWorkspaceSize(
    x: Handle,
    scale: Handle,
    offset: Handle,
    sqrt_mode: bool,
    round_mode: Text,
    data_type: i32,
    axis: i32,
    y: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnAscendQuantV3GetWorkspaceSize", size, executor, |call| {
        let x = call.input("x", x, FLOATS)?;
        check!(x.axis(axis.into())? == x.dims.len() - 1, "axis is {axis}; only the last is emulated");
        check!(DType::from_acl(data_type) == Some(I8), "dstType is {data_type}; only int8 (2) is emulated");
        check!(
            !sqrt_mode && round_mode.get().as_deref() == Some("round"),
            "only \"round\" without sqrtMode is emulated"
        );
        let scale = call.input("scale", scale, &[x.dtype])?;
        let offset = call.optional("offset", offset, &[x.dtype], &scale.dims)?;
        let scale = per_column(scale, x.width())?;
        let offset = offset.map(|offset| per_column(offset, x.width())).transpose()?;
        let y = call.output("y", y, &[I8])?.shaped(&x.dims)?;
        call.kernel(move |memory| {
            let mut values = memory.floats(&x);
            let scales = memory.floats(&scale);
            let offsets = offset.as_ref().map_or(vec![0.0; x.width()], |offset| memory.floats(offset));
            for (value, (scale, offset)) in values.iter_mut().zip(scales.iter().zip(&offsets).cycle()) {
                *value = (*value * scale + offset).round_ties_even();
            }
            memory.put_floats(&y, &values);
            Ok(())
        })
    })
}

/// The dtypes of `x2Scale` and of the bias, from the tables of combinations in the operators' documentation.
fn combination(family: Family, per_token: bool, out: DType) -> (&'static [DType], &'static [DType]) {
    match (out, per_token, family) {
        (BF16, false, Family::Ascend950) => (&[F32, BF16, U64, I64], &[I32, BF16, F32]),
        (BF16, ..) => (&[F32, BF16], &[I32, BF16, F32]),
        (_, false, _) => (&[U64, I64], &[I32]),
        (_, true, Family::Ascend310P) => (&[F32], &[I32]),
        (_, true, _) => (&[F32], &[I32, F16, F32]),
    }
}

fn int8_product(
    call: &mut Call,
    operands: [Handle; 6],
    [flip_x, flip_weight]: [bool; 2],
    group_size: i64,
    nz: bool,
) -> Result<Planned> {
    let [x, weight, row_scale, scale, bias, out] = operands;
    check!(!flip_x && group_size == 0, "transposeX1 and groupSize are not emulated");
    let x = call.input("x1", x, &[I8])?.contiguous()?;
    let weight = Weight::take(call, "x2", weight, &[I8], 2, flip_weight)?.in_format(nz)?;
    let [rows, inputs] = x.shape()?;
    let outputs = weight.outputs;
    check!(inputs == weight.inputs && rows > 0, "x1 {:?} does not fit x2 {:?}", x.dims, weight.operand.dims);
    let last = if weight.transposed { inputs } else { inputs.max(outputs) };
    check!(last <= 65535, "the last dimension in memory of x1 or x2 is {last}, above 65535");
    check!(weight.transposed || !nz || !call.family.is_310p(), "on 310P x2 must be packed from [N, K]");
    let out = call.output("out", out, HALVES)?.shaped(&[rows, outputs])?;
    let row_scale = call.optional("x1Scale", row_scale, &[F32], &[rows])?;
    let (scale_types, bias_types) = combination(call.family, row_scale.is_some(), out.dtype);
    let scale = per_column(call.input("x2Scale", scale, scale_types)?, outputs)?;
    let bias = call.optional("bias", bias, bias_types, &[outputs])?;
    call.needs_scratch(0);
    call.kernel(move |memory| {
        let unpack = |packed: i64| f32::from_bits(packed as u32 & PACKED_BITS);
        let scales = match scale.dtype {
            U64 | I64 => memory.integers(&scale).into_iter().map(unpack).collect(),
            _ => memory.floats(&scale),
        };
        // An integer bias is added before the scales, and a float one after them.
        let add_bias = |values: &mut [f32], float: bool| {
            if let Some(bias) = bias.as_ref().filter(|bias| bias.dtype.is_float() == float) {
                let bias = memory.floats(bias);
                for row in values.chunks_mut(outputs) {
                    add_scaled(row, 1.0, &bias);
                }
            }
        };
        let mut values = weight.apply(memory, 0, &memory.floats(&x))?;
        add_bias(&mut values, false);
        dequantize(&mut values, &row_scale.as_ref().map_or(vec![1.0; rows], |scale| memory.floats(scale)), &scales);
        add_bias(&mut values, true);
        memory.put_floats(&out, &values);
        Ok(())
    })
}

/// Plans an int8 product with an ND matrix, scaled by column and optionally by row.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnQuantMatmulV5GetWorkspaceSize(
    x1: Handle,
    x2: Handle,
    x1_scale: Handle,
    x2_scale: Handle,
    y_scale: Handle,
    x1_offset: Handle,
    x2_offset: Handle,
    y_offset: Handle,
    bias: Handle,
    transpose_x1: bool,
    transpose_x2: bool,
    group_size: i64,
    out: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnQuantMatmulV5GetWorkspaceSize", size, executor, |call| {
        call.absent(&named![y_scale, x1_offset, x2_offset, y_offset])?;
        int8_product(call, [x1, x2, x1_scale, x2_scale, bias, out], [transpose_x1, transpose_x2], group_size, false)
    })
}

/// [`aclnnQuantMatmulV5GetWorkspaceSize`] with a FRACTAL_NZ matrix.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnQuantMatmulWeightNzGetWorkspaceSize(
    x1: Handle,
    x2: Handle,
    x1_scale: Handle,
    x2_scale: Handle,
    y_scale: Handle,
    x1_offset: Handle,
    x2_offset: Handle,
    y_offset: Handle,
    bias: Handle,
    transpose_x1: bool,
    transpose_x2: bool,
    group_size: i64,
    out: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnQuantMatmulWeightNzGetWorkspaceSize", size, executor, |call| {
        call.absent(&named![y_scale, x1_offset, x2_offset, y_offset])?;
        int8_product(call, [x1, x2, x1_scale, x2_scale, bias, out], [transpose_x1, transpose_x2], group_size, true)
    })
}
