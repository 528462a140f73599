//! Grouped products: consecutive rows, each run with its own expert's matrix.

use super::blocks::{scale_rows, take_f8_scales};
use super::descriptor::only;
use super::prelude::*;
use super::quant::dequantize;
use super::weight::Weight;
use super::weight_only::expert_blocks;
use crate::math::quantize;

operators! { call;
    aclnnGroupedMatmulV5, aclnnGroupedMatmulV5GetWorkspaceSize(
        x, weight, bias, scale, offset, antiquant_scale, antiquant_offset, row_scale, groups, act_input, act_scale,
        act_offset, split: i64, group_type: i64, list_type: i64, act: i64, _tuning, out, act_out, scale_out
    ) => {
        call.absent(&named![bias, offset, act_input, act_scale, act_offset, act_out, scale_out])?;
        let operands = [x, weight, scale, row_scale, groups, out];
        let modes = [split, group_type, list_type, act];
        let product = grouped(call, operands, [antiquant_scale, antiquant_offset], modes)?;
        call.kernel(move |memory| product.run(memory))
    };
    aclnnGroupedMatmulWeightNz, aclnnGroupedMatmulWeightNzGetWorkspaceSize(
        x, weight, bias, scale, offset, antiquant_scale, antiquant_offset, row_scale, groups, act_input, act_scale,
        act_offset, split: i64, group_type: i64, list_type: i64, act: i64, _tuning, group_size: i64, out, act_out,
        scale_out
    ) => {
        call.absent(&named![bias, offset, act_input, act_scale, act_offset, act_out, scale_out])?;
        check!(group_size == 0, "quantGroupSize is {group_size}; only 0 is emulated");
        let operands = [x, weight, scale, row_scale, groups, out];
        let modes = [split, group_type, list_type, act];
        let product = grouped(call, operands, [antiquant_scale, antiquant_offset], modes)?;
        check_nz(call.family, &product)?;
        call.kernel(move |memory| product.run(memory))
    };
    aclnnQuantGroupedMatmulDequantWeightNZ, aclnnQuantGroupedMatmulDequantWeightNZGetWorkspaceSize(
        x, weight, weight_scale, groups, bias, x_scale, x_offset, smooth_scale, mode: Text, transposed: bool, out
    ) => {
        call.absent(&named![bias, x_scale, x_offset, smooth_scale])?;
        quantising(call, [x, weight, weight_scale, groups, out], mode, transposed)
    };
}

struct Grouped {
    x: Operand,
    weight: Weight,
    groups: Operand,
    running_totals: bool,
    /// Whether rows may be left over, and then stay unwritten.
    spare_rows: bool,
    out: Operand,
    /// For int8: `[experts, outputs]` and `[rows]`.
    scales: Option<Operand>,
    row_scales: Option<Operand>,
    /// For FP8: the scales of `x`, and how many values each covers.
    input_scales: Option<(Operand, usize)>,
}

impl Grouped {
    fn new(
        call: &mut Call,
        x: Operand,
        weight: Weight,
        [groups, out]: [Handle; 2],
        running_totals: bool,
    ) -> Result<Self> {
        let [rows, inputs] = x.shape()?;
        let experts = weight.operand.dims[0];
        check!(inputs == weight.inputs, "x {:?} does not fit weight {:?}", x.dims, weight.operand.dims);
        check!(experts <= 1024, "{experts} groups are more than 1024");
        check!(inputs.max(weight.outputs) < 65536, "weight {:?} has a side above 65535", weight.operand.dims);
        let on_310p = call.family.is_310p();
        check!(!on_310p || weight.outputs.is_multiple_of(16), "on 310P, N must be a multiple of 16");
        let groups = call.input("groupList", groups, &[I64])?.shaped(&[experts])?;
        let dtypes = if matches!(x.dtype, I8 | F8) { HALVES } else { &[x.dtype] };
        let out = call.output("out", out, dtypes)?.contiguous()?.shaped(&[rows, weight.outputs])?;
        call.needs_scratch(0);
        Ok(Self {
            x,
            weight,
            groups,
            running_totals,
            spare_rows: !on_310p,
            out,
            scales: None,
            row_scales: None,
            input_scales: None,
        })
    }

    fn run(&self, memory: &Memory) -> Result {
        let mut x = memory.floats(&self.x);
        let rows = self.x.dims[0];
        let Weight { inputs, outputs, .. } = &self.weight;
        if let Some((scales, block)) = &self.input_scales {
            scale_rows(&mut x, *inputs, *block, &memory.floats(scales));
        }
        let row_scales = match &self.row_scales {
            Some(scales) => memory.floats(scales),
            None if self.scales.is_some() && self.x.dtype != I8 => x.chunks_mut(*inputs).map(quantize).collect(),
            None => vec![1.0; rows],
        };
        let scales = self.scales.as_ref().map(|scales| memory.floats(scales));
        let groups = memory.integers(&self.groups);
        let mut start = 0;
        let mut result = Vec::new();
        for (expert, &entry) in groups.iter().enumerate() {
            let end = if self.running_totals { entry } else { entry.saturating_add(start as i64) };
            let kind = if self.running_totals { "running totals" } else { "counts" };
            require!(
                (start as i64..=rows as i64).contains(&end),
                CORE_FAULT,
                "groupList {groups:?} is not {kind} of {rows} rows"
            );
            let end = end as usize;
            if end > start {
                let mut values = self.weight.apply(memory, expert, &x[start * inputs..end * inputs])?;
                if let Some(scales) = &scales {
                    dequantize(&mut values, &row_scales[start..], &scales[expert * outputs..][..*outputs]);
                }
                result.append(&mut values);
            }
            start = end;
        }
        require!(
            self.spare_rows || start == rows,
            CORE_FAULT,
            "on 310P groups must cover all {rows} rows, not {start}"
        );
        memory.put_floats(&self.out, &result);
        Ok(())
    }
}

/// Reads a product in 16 bits, 8 bits, or with narrower weights. List type 0 is running totals, and 1 is counts.
fn grouped(
    call: &mut Call,
    [x, weight, scale, row_scale, groups, out]: [Handle; 6],
    antiquant: [Handle; 2],
    modes: [i64; 4],
) -> Result<Grouped> {
    let [split_item, group_type, list_type, activation] = modes;
    check!(matches!(split_item, 2 | 3), "splitItem is {split_item}; only one output (2 or 3) is emulated");
    check!(group_type == 0, "groupType is {group_type}; only groups of rows (0) are emulated");
    check!(matches!(list_type, 0 | 1), "groupListType is {list_type}; 0 and 1 are emulated");
    check!(activation == 0, "actType is {activation}; only 0 is emulated");
    let x = call.input("x", only("x", x)?, if call.family.is_310p() { &[F16] } else { &[F16, BF16, I8, F8] })?;
    let takes_narrow = HALVES.contains(&x.dtype) && !call.family.is_310p();
    let dtypes: &[DType] = if takes_narrow { &[x.dtype, I8, I4, F8] } else { &[x.dtype] };
    let mut weight = Weight::take(call, "weight", only("weight", weight)?, dtypes, 3, false)?;
    if weight.operand.dtype == x.dtype {
        call.absent(&[("antiquantScale", antiquant[0]), ("antiquantOffset", antiquant[1])])?;
    } else {
        weight.blocks = Some(expert_blocks(call, &weight, x.dtype, antiquant)?);
    }
    let mut product = Grouped::new(call, x, weight, [groups, only("out", out)?], list_type == 0)?;
    if product.x.dtype == F8 {
        check!(!product.weight.operand.nz, "an FP8 weight must be ND");
        let scales = call.input("scale", only("scale", scale)?, &[F32])?;
        let (rows, row_scale) = (product.x.dims[0], only("perTokenScale", row_scale)?);
        product.input_scales = Some(take_f8_scales(call, &mut product.weight, rows, row_scale, scales)?);
        return Ok(product);
    }
    if product.x.dtype != I8 {
        return call.absent(&named![scale, row_scale]).map(|()| product);
    }
    let dtypes: &[DType] = match (product.out.dtype, call.family) {
        (BF16, Family::Ascend950) => &[BF16, F32],
        (BF16, _) => &[BF16],
        _ => &[F32],
    };
    let dims = [product.groups.count(), product.weight.outputs];
    product.scales = Some(call.input("scale", only("scale", scale)?, dtypes)?.shaped(&dims)?);
    if row_scale != Handle::NULL {
        let row_scale = only("perTokenScale", row_scale)?;
        product.row_scales = call.optional("perTokenScale", row_scale, &[F32], &product.x.dims[..1])?;
    }
    Ok(product)
}

fn check_nz(family: Family, product: &Grouped) -> Result {
    check!(product.weight.operand.nz, "weight must be FRACTAL_NZ");
    let aligned = product.weight.inputs.is_multiple_of(16) && product.weight.outputs.is_multiple_of(16);
    let exempt = family != Family::Ascend950 || product.x.dtype == I8;
    check!(aligned || exempt, "on 950 the K and N of a 16-bit weight must be multiples of 16");
    let single = !product.running_totals && product.groups.count() == 1 && matches!(family, Family::A2 | Family::A3);
    check!(!single, "a groupList of counts must have more than one entry");
    Ok(())
}

/// Plans 310P's grouped int8 product, which quantises each fp16 row itself. `groups` holds running totals.
fn quantising(
    call: &mut Call,
    [x, weight, scale, groups, out]: [Handle; 5],
    mode: Text,
    transposed: bool,
) -> Result<Planned> {
    check!(mode.get().as_deref() == Some("pertoken"), "only xQuantMode \"pertoken\" is emulated");
    check!(transposed, "transposeWeight must be true");
    let x = call.input("x", x, &[F16])?;
    let weight = Weight::take(call, "weight", weight, &[I8], 3, true)?;
    check!(weight.operand.nz, "weight must be FRACTAL_NZ");
    check!(weight.operand.is_contiguous(), "weight must be a contiguous [experts, N, K]");
    check!(weight.inputs.is_multiple_of(16), "K is {}; it must be a multiple of 16", weight.inputs);
    let scales = call.input("weightScale", scale, &[F32])?.shaped(&[weight.operand.dims[0], weight.outputs])?;
    let product = Grouped { scales: Some(scales), ..Grouped::new(call, x, weight, [groups, out], true)? };
    call.kernel(move |memory| product.run(memory))
}
