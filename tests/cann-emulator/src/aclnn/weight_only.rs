//! Products of 16-bit activations with narrower weights: `x . ((weight + offset) * scale)`.

use super::blocks::Blocks;
use super::descriptor::{only, tensor};
use super::prelude::*;
use super::weight::Weight;
use crate::math::add_scaled;

operators! { call;
    aclnnWeightQuantBatchMatmulV2, aclnnWeightQuantBatchMatmulV2GetWorkspaceSize(
        x, weight, scale, offset, quant_scale, quant_offset, bias, group: i32, y
    ) => {
        call.absent(&named![quant_scale, quant_offset])?;
        dense(call, [x, weight, scale, offset, bias, y], group)
    };
}

fn dense(call: &mut Call, [x, weight, scale, offset, bias, y]: [Handle; 6], group: i32) -> Result<Planned> {
    let x = call.input("x", x, HALVES)?.contiguous()?;
    let dtypes: &[DType] = if call.family.is_310p() { &[I8] } else { &[I8, I4, F8] };
    // The 310P's FRACTAL_NZ weight is viewed as `[N, K]`, and so are its scales.
    let nz = tensor("weight", weight)?.nz;
    check!(!nz || call.family.is_310p(), "a FRACTAL_NZ weight is emulated only on 310P");
    let mut weight = Weight::take(call, "weight", weight, dtypes, 2, nz)?;
    let dense = weight.operand.is_dense(weight.transposed && !nz);
    check!(dense, "weight must be dense, or in ND the transpose of a dense matrix");
    let [rows, inputs] = x.shape()?;
    let outputs = weight.outputs;
    check!(inputs == weight.inputs && rows > 0, "x {:?} does not fit a weight of {} inputs", x.dims, weight.inputs);
    check!(inputs.max(outputs) <= 65535 || call.family == Family::Ascend950, "K or N is above 65535");
    check!(weight.operand.dtype != F8 || (group == 0 && offset == Handle::NULL), "FP8 has no groups and no offset");
    let scale = call.input("antiquantScale", scale, &[x.dtype])?;
    let by_outputs = scale.dims.len() == 2 && (nz || (group == 0 && call.family.is_310p()));
    let view = |operand: Operand| if by_outputs { operand.axis_last(0) } else { operand };
    let offset = call.optional("antiquantOffset", offset, &[x.dtype], &scale.dims)?.map(view);
    let scale = view(scale);
    let blocks = match (group as usize, scale.dims.len()) {
        (0, 1) => Blocks::per_column(&weight, scale)?,
        (0, _) => Blocks::laid_like(&weight, scale, [inputs, 1])?,
        (group, _) => {
            check!(group < inputs && group.is_multiple_of(32), "a group of {group} must be a multiple of 32 below K");
            Blocks::laid_like(&weight, scale, [group, 1])?
        }
    };
    weight.blocks = Some(blocks.with_offsets(offset)?);
    let bias = call.optional("bias", bias, &[if x.dtype == BF16 { F32 } else { F16 }], &[outputs])?;
    let y = call.output("y", y, &[x.dtype])?.contiguous()?.shaped(&[rows, outputs])?;
    call.needs_scratch(0);
    call.kernel(move |memory| {
        let mut values = weight.apply(memory, 0, &memory.floats(&x))?;
        if let Some(bias) = bias.as_ref().map(|bias| memory.floats(bias)) {
            values.chunks_mut(outputs).for_each(|row| add_scaled(row, 1.0, &bias));
        }
        memory.put_floats(&y, &values);
        Ok(())
    })
}

/// Takes the lists of scales and offsets of a grouped product whose activations are `dtype`.
pub(super) fn expert_blocks(call: &mut Call, weight: &Weight, dtype: DType, lists: [Handle; 2]) -> Result<Blocks> {
    let [scale, offset] = lists;
    let on_950 = call.family == Family::Ascend950;
    let stored = weight.operand.dtype;
    check!(!weight.operand.nz, "a weight that is narrower than x must be ND");
    check!(stored != F8 || (weight.transposed && offset == Handle::NULL), "FP8 must be transposed, with no offset");
    let offset = if on_950 && offset == Handle::NULL { offset } else { only("antiquantOffset", offset)? };
    let scale = call.input("antiquantScale", only("antiquantScale", scale)?, &[dtype])?;
    let offset = call.optional("antiquantOffset", offset, &[dtype], &scale.dims)?;
    let &[_, groups, _] = &scale.dims[..] else { return Blocks::per_column(weight, scale)?.with_offsets(offset) };
    check!(stored == I4, "only INT4 has groups; {stored:?} takes a scale for each column");
    check!(weight.inputs.is_multiple_of(groups), "{groups} groups do not divide K, which is {}", weight.inputs);
    let size = weight.inputs / groups;
    check!(!weight.transposed || size.is_multiple_of(2), "a group of a transposed weight must be even, not {size}");
    check!(!on_950 || call.release >= Release::V9_2, "on 950 INT4 has groups only from CANN 9.2");
    check!(!on_950 || matches!(size, 32 | 64 | 128 | 256), "on 950 a group is 32, 64, 128 or 256 long, not {size}");
    let mut blocks = Blocks::new(weight, scale, [size, 1])?.with_offsets(offset)?;
    blocks.symmetric = !on_950;
    Ok(blocks)
}
