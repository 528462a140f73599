//! The ops of a mixture of experts. Routing never leaves the device.
//!
//! On the 310P a `counts` value holds running totals, which is all that its operators give and take.

use std::ops::Range;

use super::Launcher;
use crate::ascend::cann::operators::*;
use crate::ascend::cann::{DataType, List, Scalar, Tensor};
use crate::ascend::math::Math;
use crate::ascend::weights::{Antiquant, Kernel};
use crate::{Result, WeightId};

/// What a grouped matmul multiplies.
#[derive(Clone, Copy, Default)]
struct Factors<'a> {
    x: Tensor,
    weight: Tensor,
    /// Those of the weight and of `x`, if both are quantised.
    scales: Option<Tensor>,
    x_scales: Option<Tensor>,
    /// Set if only the weight is.
    antiquant: Option<&'a Antiquant>,
}

impl Launcher<'_> {
    pub(super) fn route(&mut self, logits: Tensor, renormalise: bool, experts: Tensor, weights: Tensor) -> Result<()> {
        let k = experts.dims[1];
        if self.model.family.full_moe {
            // A softmax over the chosen logits equals the renormalised share of one over all.
            let x = logits;
            let renorm = renormalise.into();
            let gating =
                MoeGatingTopKSoftmaxV2 { x, k, renorm, y_out: weights, expert_idx_out: experts, ..Default::default() };
            return self.queue.launch(gating);
        }
        let indices_out = self.queue.temporary(DataType::I64, &[experts.size(0), experts.size(1)])?;
        let largest =
            |this, values_out| Topk { this, k, dim: -1, largest: true, sorted: true, values_out, indices_out };
        if renormalise {
            let chosen = self.temporary_like(weights)?;
            self.queue.launch(largest(logits, chosen))?;
            self.queue.launch(Softmax { this: chosen, dim: -1, out: weights })?;
        } else {
            let shares = self.temporary_like(logits)?;
            self.queue.launch(Softmax { this: logits, dim: -1, out: shares })?;
            self.queue.launch(largest(shares, weights))?;
        }
        self.queue.launch(Cast { this: indices_out, dtype: DataType::I32, out: experts })
    }

    pub(super) fn dispatch(
        &mut self,
        x: Tensor,
        experts: Tensor,
        held: &Range<usize>,
        out: Tensor,
        places: Tensor,
        counts: Tensor,
    ) -> Result<()> {
        const COUNTS: i64 = 1;
        const UNQUANTISED: i64 = -1;
        if self.model.family.full_moe {
            let expanded_scale_out = self.queue.temporary(DataType::F32, &[places.size(0)])?;
            return self.queue.launch(MoeInitRoutingV3 {
                x,
                expert_idx: experts,
                active_num: places.dims[0],
                expert_num: self.model.needs.experts as i64,
                expert_tokens_num_type: COUNTS,
                expert_tokens_num_flag: true,
                quant_mode: UNQUANTISED,
                active_expert_range: Some([held.start as i64, held.end as i64].into()),
                expanded_x_out: out,
                expanded_row_idx_out: places,
                expert_tokens_count_or_cumsum_out: counts,
                expanded_scale_out,
                ..Default::default()
            });
        }
        if !self.model.needs.some_experts {
            return self.dispatch_all(x, experts, out, places, counts);
        }
        // The groups must cover all rows, so the first expert also gets those of other ranks' experts, in vain.
        let own = self.own_numbers(experts, held)?;
        let is_held = self.queue.temporary(DataType::Bool, &own.shape())?;
        let [taken, all_places] = [self.temporary_like(own)?, self.temporary_like(places)?];
        self.queue.launch(GeScalar { this: own, other: Scalar(0), out: is_held })?;
        self.queue.launch(ClampMin { this: own, clip_value_min: Scalar(0), out: taken })?;
        self.dispatch_all(x, taken, out, all_places, counts)?;
        self.queue.launch(SWhere { condition: is_held.flat(), this: all_places, other: own.flat(), out: places })
    }

    /// Each expert's number among the `held`, or a negative one if it is on another rank.
    fn own_numbers(&mut self, experts: Tensor, held: &Range<usize>) -> Result<Tensor> {
        let [shifted, negated] = [self.temporary_like(experts)?, self.temporary_like(experts)?];
        let is_later = self.queue.temporary(DataType::Bool, &experts.shape())?;
        self.queue.launch(Adds { this: experts, other: Scalar(held.start as i64), alpha: Scalar(-1), out: shifted })?;
        self.queue.launch(Muls { this: shifted, other: Scalar(-1), out: negated })?;
        self.queue.launch(GeScalar { this: experts, other: Scalar(held.end as i64), out: is_later })?;
        Math::new(self.queue, self.model.family).choose(is_later, negated, shifted)
    }

    /// The 310P's operator, which knows no range of experts.
    fn dispatch_all(&mut self, x: Tensor, experts: Tensor, out: Tensor, places: Tensor, counts: Tensor) -> Result<()> {
        const RUNNING_TOTALS: i64 = 1;
        let totals = self.queue.temporary(DataType::I32, &counts.shape())?;
        let unused = self.temporary_like(totals)?;
        self.queue.launch(MoeInitRoutingV2 {
            x,
            expert_idx: experts,
            active_num: places.dims[0],
            expert_num: counts.dims[0],
            expert_tokens_count_or_cumsum_flag: RUNNING_TOTALS,
            expanded_x_out: out,
            expanded_row_idx_out: places,
            expert_tokens_count_or_cumsum_out: totals,
            expert_tokens_before_capacity_out: unused,
            ..Default::default()
        })?;
        self.queue.launch(Cast { this: totals, dtype: DataType::I64, out: counts })
    }

    pub(super) fn grouped_matmul(&mut self, x: Tensor, counts: Tensor, weight: WeightId, out: Tensor) -> Result<()> {
        let matrix = &self.model.weight(weight)?.matrices[0];
        let plain = Factors { x, weight: matrix.weight.tensor, ..Factors::default() };
        let (input, scales) = match &matrix.kernel {
            Kernel::Floats => return self.multiply_groups(plain, counts, out),
            Kernel::WeightOnly(antiquant) => return self.weight_only_groups(plain, antiquant, counts, out),
            Kernel::Int8 { scales, .. } if !self.model.family.full_moe => {
                return self.queue.launch(QuantGroupedMatmulDequantWeightNZ {
                    x,
                    weight: plain.weight,
                    weight_scale: scales.tensor,
                    group_list: counts,
                    x_quant_mode: c"pertoken",
                    transpose_weight: true,
                    out,
                    ..Default::default()
                });
            }
            Kernel::Int8 { scales, .. } => (self.quantise(x, None)?, scales),
            Kernel::Fp8Blocks { scales } => (self.quantise_to_fp8(x)?, scales),
        };
        let factors = Factors { x: input.steps, scales: Some(scales.tensor), x_scales: input.scales, ..plain };
        self.multiply_groups(factors, counts, out)
    }

    fn weight_only_groups(&mut self, plain: Factors, antiquant: &Antiquant, counts: Tensor, out: Tensor) -> Result<()> {
        let factors = Factors { antiquant: Some(antiquant), ..plain };
        let Some(shift) = &antiquant.shift else { return self.multiply_groups(factors, counts, out) };
        let summing = shift.summing.tensor;
        let sums = self.queue.temporary(out.dtype, &[out.size(0), summing.size(1)])?;
        let product = self.temporary_like(out)?;
        let shifts = self.temporary_like(out)?;
        self.multiply_groups(factors, counts, product)?;
        self.multiply_floats(plain.x, summing, sums)?;
        self.multiply_groups(Factors { x: sums, weight: shift.weights.tensor, ..plain }, counts, shifts)?;
        self.add(product, shifts, out)
    }

    fn multiply_groups(&mut self, factors: Factors, counts: Tensor, out: Tensor) -> Result<()> {
        const ONE_OUTPUT: i64 = 2;
        let Factors { x, weight, scales, x_scales, antiquant } = factors;
        if let Some(zeros) = &self.model.zero_row {
            // `combine` weighs the first row by zero for other ranks' experts, so it must not be a stale NaN. CANN's
            // memset would not do: it copies from unpinned host memory, which a capture forbids.
            self.queue.stream.copy(zeros.tensor.address, out.address, out.narrowed(0, 0..1).bytes())?;
        }
        macro_rules! arguments {
            ($operator:ident) => {
                $operator {
                    x: List(x),
                    weight: List(weight),
                    scale: scales.map(List),
                    per_token_scale: x_scales.map(List),
                    antiquant_scale: antiquant.map(|antiquant| List(antiquant.scales.tensor)),
                    antiquant_offset: antiquant.and_then(|antiquant| Some(List(antiquant.offsets.as_ref()?.tensor))),
                    group_list: counts,
                    split_item: ONE_OUTPUT,
                    // One is counts and zero is running totals. A single count is refused, and is its own total.
                    group_list_type: (self.model.family.full_moe && counts.size(0) > 1).into(),
                    out: List(out),
                    ..Default::default()
                }
            };
        }
        if weight.is_tiled() {
            self.queue.launch(arguments!(GroupedMatmulWeightNz))
        } else {
            self.queue.launch(arguments!(GroupedMatmulV5))
        }
    }

    pub(super) fn combine(&mut self, x: Tensor, mut places: Tensor, mut weights: Tensor, out: Tensor) -> Result<()> {
        if self.model.needs.some_experts {
            // The operator would read before `x` for a negative place. Those go to the first row, with a weight of zero.
            let held = self.queue.temporary(DataType::Bool, &[places.size(0), places.size(1)])?;
            let held_weights = self.temporary_like(weights)?;
            let held_places = self.temporary_like(places)?;
            self.queue.launch(GeScalar { this: places, other: Scalar(0), out: held })?;
            self.queue.launch(Mul { this: weights, other: held, out: held_weights })?;
            self.queue.launch(ClampMin { this: places, clip_value_min: Scalar(0), out: held_places })?;
            places = held_places;
            weights = held_weights;
        }
        let sorted_indices = places.flat();
        let probs = Some(weights);
        self.queue.launch(MoeTokenUnpermute { permuted_tokens: x, sorted_indices, probs, out, ..Default::default() })
    }
}
