//! W8A8: quantising activations, and products in int8 or FP8.

use super::blocks::{F8_BLOCK, scale_rows, take_f8_scales};
use super::descriptor::{dtype, tensor};
use super::prelude::*;
use super::weight::Weight;
use crate::math::dtype::F8_MAX;
use crate::math::{add_scaled, quantize, rescale};

second_phase!(aclnnAscendQuantV3);

operators! { call;
    aclnnDynamicQuant, aclnnDynamicQuantGetWorkspaceSize(x, smooth_scales, y, scales) => {
        call.absent(&named![smooth_scales])?;
        dynamic(call, [x, y, scales], I8, None)
    };
    aclnnDynamicQuantV2, aclnnDynamicQuantV2GetWorkspaceSize(
        x, smooth_scales, group_index, data_type: i64, y, scales, offsets
    ) => {
        call.absent(&named![smooth_scales, group_index, offsets])?;
        dynamic(call, [x, y, scales], dtype(data_type as i32)?, None)
    };
    aclnnDynamicBlockQuant, aclnnDynamicBlockQuantGetWorkspaceSize(
        x, min_scale: f64, round_mode: Text, data_type: i64, rows: i64, columns: i64, y, scales
    ) => {
        check!(min_scale == 0.0 && (rows, columns) == (1, 128), "only blocks of 1 by 128 with minScale 0 are emulated");
        check!(round_mode.get().is_none_or(|mode| mode == "rint"), "roundMode must be \"rint\"");
        let offered = if call.family == Family::Ascend950 { F8 } else { I8 };
        check!(dtype(data_type as i32)? == offered, "dstType is {data_type}; {:?} takes {offered:?}", call.family);
        dynamic(call, [x, y, scales], offered, Some(F8_BLOCK))
    };
    aclnnQuantMatmulV5, aclnnQuantMatmulV5GetWorkspaceSize(
        x1, x2, x1_scale, x2_scale, y_scale, x1_offset, x2_offset, y_offset, bias, flip_x1: bool, flip_x2: bool,
        group_size: i64, out
    ) => {
        call.absent(&named![y_scale, x1_offset, x2_offset, y_offset])?;
        let operands = [x1, x2, x1_scale, x2_scale, bias, out];
        match tensor("x1", x1)?.dtype {
            F8 => f8_product(call, operands, [flip_x1, flip_x2], group_size),
            _ => int8_product(call, operands, [flip_x1, flip_x2], group_size, false),
        }
    };
    aclnnQuantMatmulWeightNz, aclnnQuantMatmulWeightNzGetWorkspaceSize(
        x1, x2, x1_scale, x2_scale, y_scale, x1_offset, x2_offset, y_offset, bias, flip_x1: bool, flip_x2: bool,
        group_size: i64, out
    ) => {
        call.absent(&named![y_scale, x1_offset, x2_offset, y_offset])?;
        int8_product(call, [x1, x2, x1_scale, x2_scale, bias, out], [flip_x1, flip_x2], group_size, true)
    };
}

/// `groupSize` for blocks of 1 row, 128 outputs and 128 inputs.
const F8_GROUP_SIZE: i64 = 1 << 32 | 128 << 16 | 128;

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

/// Plans symmetric quantisation with a scale for each row, or for each `block` of a row.
fn dynamic(call: &mut Call, [x, y, scales]: [Handle; 3], dtype: DType, block: Option<usize>) -> Result<Planned> {
    let x = call.input("x", x, HALVES)?;
    check!(x.dims.len() >= 2, "x is {:?}; it must have 2 dimensions or more", x.dims);
    check!(x.width().is_multiple_of(32) || !call.family.is_310p(), "on 310P a row must be a multiple of 32 long");
    check!(matches!(dtype, I8 | F8), "quantising to {dtype:?} is not emulated");
    let y = call.output("yOut", y, &[dtype])?.shaped(&x.dims)?;
    let dims = x.dims_with(x.dims.len() - 1, block.map(|block| x.width().div_ceil(block)));
    let scales = call.output("scaleOut", scales, &[F32])?.shaped(&dims)?;
    call.kernel(move |memory| {
        let mut values = memory.floats(&x);
        let blocks = values.chunks_mut(x.width()).flat_map(|row| row.chunks_mut(block.unwrap_or(x.width())));
        let narrow = |block: &mut [f32]| if dtype == F8 { rescale(block, F8_MAX) } else { quantize(block) };
        memory.put_floats(&scales, &blocks.map(narrow).collect::<Vec<_>>());
        memory.put_floats(&y, &values);
        Ok(())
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

fn f8_product(call: &mut Call, operands: [Handle; 6], [flip_x, flip]: [bool; 2], group_size: i64) -> Result<Planned> {
    let [x, weight, row_scales, scales, bias, out] = operands;
    call.absent(&named![bias])?;
    check!(!flip_x, "transposeX1 is not emulated");
    let x = call.input("x1", x, &[F8])?.contiguous()?;
    let mut weight = Weight::take(call, "x2", weight, &[F8], 2, flip)?.in_format(false)?;
    let [rows, inputs] = x.shape()?;
    check!(inputs == weight.inputs && rows > 0, "x1 {:?} does not fit x2 {:?}", x.dims, weight.operand.dims);
    let scales = call.input("x2Scale", scales, &[F32])?;
    let in_blocks = scales.dims.len() == 2;
    let expected = if in_blocks { F8_GROUP_SIZE } else { 0 };
    check!(group_size == expected, "groupSize is {group_size}; for these scales it must be {expected}");
    let scales = if in_blocks && flip { scales.axis_last(0) } else { scales };
    let (row_scales, block) = take_f8_scales(call, &mut weight, rows, row_scales, scales)?;
    let out = call.output("out", out, FLOATS)?.shaped(&[rows, weight.outputs])?;
    call.needs_scratch(0);
    call.kernel(move |memory| {
        let mut values = memory.floats(&x);
        scale_rows(&mut values, inputs, block, &memory.floats(&row_scales));
        weight.apply(memory, 0, &values).map(|products| memory.put_floats(&out, &products))
    })
}
