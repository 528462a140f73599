//! Mixture-of-experts routing: choosing experts, sorting rows by expert, and summing the results.

use std::ops::Range;

use super::prelude::*;
use crate::math::{add_scaled, quantize, softmax, top};

second_phase!(aclnnMoeGatingTopKSoftmaxV2, aclnnMoeInitRoutingV2, aclnnMoeInitRoutingV3, aclnnMoeTokenUnpermute);

struct Gating {
    logits: Operand,
    weights: Operand,
    ids: Operand,
    /// Whether the softmax is over the chosen experts only.
    renormalise: bool,
}

impl Gating {
    fn new(call: &mut Call, [logits, finished, weights, ids]: [Handle; 4], k: i64, renormalise: bool) -> Result<Self> {
        call.absent(&named![finished])?;
        let logits = call.input("x", logits, FLOATS)?;
        check!(matches!(logits.dims.len(), 2 | 3), "x is {:?}; it must have 2 or 3 dimensions", logits.dims);
        check!((1..=logits.width().min(1024) as i64).contains(&k), "k is {k} with {} experts", logits.width());
        let dims = logits.dims_with(logits.dims.len() - 1, Some(k as usize));
        let weights = call.output("yOut", weights, &[logits.dtype])?.shaped(&dims)?;
        let ids = call.output("expertIdxOut", ids, &[I32])?.shaped(&dims)?;
        call.needs_scratch(0);
        Ok(Self { logits, weights, ids, renormalise })
    }

    fn run(&self, memory: &Memory) {
        let mut weights = Vec::new();
        let mut ids = Vec::new();
        for row in memory.floats(&self.logits).chunks_mut(self.logits.width()) {
            let chosen = top(row, self.ids.width(), true);
            if !self.renormalise {
                softmax(row);
            }
            weights.extend(chosen.iter().map(|&expert| row[expert]));
            ids.extend(chosen.iter().map(|&expert| expert as i64));
        }
        if self.renormalise {
            for row in weights.chunks_mut(self.ids.width()) {
                softmax(row);
            }
        }
        memory.put_floats(&self.weights, &weights);
        memory.put_integers(&self.ids, &ids);
    }
}

/// Plans a softmax and the top `k`: in that order for `renorm` 0, and in the other for 1.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnMoeGatingTopKSoftmaxV2GetWorkspaceSize(
    logits: Handle,
    finished: Handle,
    k: i64,
    renorm: i64,
    wants_softmax: bool,
    weights: Handle,
    ids: Handle,
    _softmax: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnMoeGatingTopKSoftmaxV2GetWorkspaceSize", size, executor, |call| {
        call.offered(!call.family.is_310p())?;
        check!(matches!(renorm, 0 | 1), "renorm is {renorm}; it must be 0 or 1");
        check!(!wants_softmax, "outputSoftmaxResultFlag is not emulated");
        let gating = Gating::new(call, [logits, finished, weights, ids], k, renorm == 1)?;
        call.kernel(move |memory| {
            gating.run(memory);
            Ok(())
        })
    })
}

/// Sorts the (token, choice) pairs by expert, without dropping or padding.
struct Routing {
    x: Operand,
    ids: Operand,
    experts: usize,
    /// The experts whose pairs get a row; the others get -1.
    active: Range<usize>,
    sorted: Operand,
    rows: Operand,
    /// The rows of each active expert, and whether they are running totals.
    counts: Option<(Operand, bool)>,
    /// Set if the rows are quantised.
    scales: Option<Operand>,
}

impl Routing {
    fn new(
        call: &mut Call,
        [x, ids, sorted, rows]: [Handle; 4],
        [limit, experts, drop_pad]: [i64; 3],
        int8: bool,
    ) -> Result<Self> {
        let x = call.input("x", x, &[F16, BF16, F32, I8])?;
        let ids = call.input("expertIdx", ids, &[I32])?;
        let [tokens, width] = x.shape()?;
        let [_, k] = ids.shape()?;
        let ids = ids.shaped(&[tokens, k])?;
        let pairs = tokens * k;
        check!(drop_pad == 0, "dropPadMode is {drop_pad}; only 0 is emulated");
        check!(matches!(limit, -1 | 0) || limit == pairs as i64, "activeNum is {limit}; it must be 0 or {pairs}");
        check!((1..=10240).contains(&experts), "expertNum is {experts}, outside 1..=10240");
        let sorted =
            call.output("expandedXOut", sorted, &[if int8 { I8 } else { x.dtype }])?.shaped(&[pairs, width])?;
        let rows = call.output("expandedRowIdxOut", rows, &[I32])?.shaped(&[pairs])?;
        call.needs_scratch(16 * pairs);
        let experts = experts as usize;
        Ok(Self { x, ids, experts, active: 0..experts, sorted, rows, counts: None, scales: None })
    }

    fn count(&mut self, call: &mut Call, counts: Handle, dtype: DType, running: bool) -> Result {
        let counts = call.output("expertTokensCountOrCumsumOut", counts, &[dtype])?.shaped(&[self.active.len()])?;
        self.counts = Some((counts, running));
        Ok(())
    }

    /// With `may_skip`, an id of -1 stands for no expert.
    fn run(&self, memory: &Memory, may_skip: bool) -> Result {
        let ids = memory.integers(&self.ids);
        let mut members = vec![Vec::new(); self.experts];
        for (pair, &id) in ids.iter().enumerate().filter(|&(_, &id)| !(may_skip && id == -1)) {
            members[self.ids.index_below(id, self.experts)?].push(pair);
        }
        let members = &members[self.active.clone()];
        let x = memory.floats(&self.x);
        let width = self.x.width();
        let mut rows = vec![-1; ids.len()];
        let mut sorted = Vec::new();
        for (row, &pair) in members.iter().flatten().enumerate() {
            rows[pair] = row as i64;
            sorted.extend_from_slice(&x[pair / self.ids.width() * width..][..width]);
        }
        if let Some(scales) = &self.scales {
            memory.spoil(scales);
            memory.put_floats(scales, &sorted.chunks_mut(width).map(quantize).collect::<Vec<_>>());
        }
        memory.spoil(&self.sorted);
        memory.put_floats(&self.sorted, &sorted);
        memory.put_integers(&self.rows, &rows);
        if let Some((counts, running)) = &self.counts {
            let totals = members.iter().scan(0, |total, pairs| {
                *total = pairs.len() as i64 + if *running { *total } else { 0 };
                Some(*total)
            });
            memory.put_integers(counts, &totals.collect::<Vec<_>>());
        }
        Ok(())
    }
}

/// Plans sorting rows by expert. `count_flag` 1 gives int32 running totals, and 2 gives counts.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnMoeInitRoutingV2GetWorkspaceSize(
    x: Handle,
    ids: Handle,
    active_rows: i64,
    _capacity: i64,
    experts: i64,
    drop_pad: i64,
    count_flag: i64,
    before_capacity_flag: bool,
    sorted: Handle,
    rows: Handle,
    counts: Handle,
    _before_capacity: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnMoeInitRoutingV2GetWorkspaceSize", size, executor, |call| {
        check!(active_rows >= 0, "activeNum is {active_rows}");
        check!((0..=2).contains(&count_flag), "expertTokensCountOrCumsumFlag is {count_flag}, outside 0..=2");
        check!(!before_capacity_flag, "expertTokensBeforeCapacityFlag is not emulated");
        let mut routing = Routing::new(call, [x, ids, sorted, rows], [active_rows, experts, drop_pad], false)?;
        let width = routing.x.width();
        check!(
            width.is_multiple_of(16) || !call.family.is_310p(),
            "on 310P the width {width} must be a multiple of 16"
        );
        if count_flag > 0 {
            routing.count(call, counts, I32, count_flag == 1)?;
        }
        call.kernel(move |memory| routing.run(memory, false))
    })
}

/// Plans sorting rows by expert, for a range of experts. `count_type` 0 gives int64 running totals, and 1 counts.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnMoeInitRoutingV3GetWorkspaceSize(
    x: Handle,
    ids: Handle,
    scale: Handle,
    offset: Handle,
    active_rows: i64,
    _capacity: i64,
    experts: i64,
    drop_pad: i64,
    count_type: i64,
    count_flag: bool,
    quant_mode: i64,
    range: Handle,
    row_index_type: i64,
    sorted: Handle,
    rows: Handle,
    counts: Handle,
    scales: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnMoeInitRoutingV3GetWorkspaceSize", size, executor, |call| {
        call.offered(!call.family.is_310p())?;
        call.absent(&named![scale, offset])?;
        check!(matches!(count_type, 0 | 1), "expertTokensNumType is {count_type}; 0 and 1 are emulated");
        check!(matches!(quant_mode, -1 | 1), "quantMode is {quant_mode}; none (-1) and dynamic int8 (1) are emulated");
        check!(row_index_type == 0, "rowIdxType is {row_index_type}; only gather indices (0) are emulated");
        require!(scales != Handle::NULL, NULL_ARGUMENT, "expandedScaleOut is NULL; it is needed even when unused");
        let mut routing =
            Routing::new(call, [x, ids, sorted, rows], [active_rows, experts, drop_pad], quant_mode == 1)?;
        if let Some(range) = optional_integers("activeExpertRange", range)? {
            let valid = matches!(range[..], [first, end] if 0 <= first && first < end && end <= experts);
            check!(valid, "activeExpertRange {range:?} is not a range of the {experts} experts");
            routing.active = range[0] as usize..range[1] as usize;
        }
        if count_flag {
            routing.count(call, counts, I64, count_type == 0)?;
        }
        if quant_mode == 1 {
            routing.scales = Some(call.output("expandedScaleOut", scales, &[F32])?.shaped(&routing.rows.dims)?);
        }
        call.kernel(move |memory| routing.run(memory, true))
    })
}

/// Plans each token's weighted sum of its experts' rows. A row index of -1 is a device fault.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnMoeTokenUnpermuteGetWorkspaceSize(
    sorted: Handle,
    rows: Handle,
    weights: Handle,
    padded: bool,
    restore_shape: Handle,
    out: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnMoeTokenUnpermuteGetWorkspaceSize", size, executor, |call| {
        check!(!padded && restore_shape == Handle::NULL, "paddedMode must be false, and restoreShape NULL");
        let sorted = call.input("permutedTokens", sorted, FLOATS)?;
        let rows = call.input("sortedIndices", rows, &[I32])?;
        let [height, width] = sorted.shape()?;
        let [pairs] = rows.shape()?;
        check!(height == pairs, "permutedTokens has {height} rows for {pairs} indices");
        let weights = (weights != Handle::NULL).then(|| call.input("probs", weights, FLOATS)).transpose()?;
        let [tokens, k] = weights.as_ref().map_or(Ok([pairs, 1]), Operand::shape)?;
        check!(tokens * k == pairs && k <= 512, "probs is {:?}, for {pairs} indices and k up to 512", [tokens, k]);
        let out = call.output("out", out, &[sorted.dtype])?.contiguous()?.shaped(&[tokens, width])?;
        call.kernel(move |memory| {
            let values = memory.floats(&sorted);
            let mut sums = vec![0.0; out.count()];
            let weights = weights.as_ref().map_or(vec![1.0; pairs], |weights| memory.floats(weights));
            for (pair, (row, weight)) in memory.integers(&rows).into_iter().zip(weights).enumerate() {
                let row = &values[rows.index_below(row, height)? * width..][..width];
                add_scaled(&mut sums[pair / k * width..], weight, row);
            }
            memory.put_floats(&out, &sums);
            Ok(())
        })
    })
}
