//! The fused operators for sampling.

use super::prelude::*;
use crate::math::{scramble, softmax, top, top_by};

operators! { call;
    aclnnApplyTopKTopP, aclnnApplyTopKTopPGetWorkspaceSize(logits, p, k, out) => filter(call, [logits, p, k, out]);
    aclnnTopKTopPSampleV2, aclnnTopKTopPSampleV2GetWorkspaceSize(
        logits, k, p, noise, min_p, epsilon: f64, wants_logits: bool, _guess: i64, max_k: i64, are_logits: bool,
        wants_ranking: bool, chosen, kept, ranked_ids, ranked
    ) => {
        check!(are_logits && !wants_ranking, "only inputIsLogits without isNeedSampleResult is emulated");
        check!((1..=1024).contains(&max_k), "ksMax is {max_k}; it must be 1 to 1024");
        let mode = Mode { epsilon: epsilon as f32, wants_logits, max_k: (max_k as usize).next_multiple_of(8) };
        sample(call, [logits, k, p, noise, min_p], mode, [chosen, kept, ranked_ids, ranked])
    };
    aclnnInplaceUniformTensor, aclnnInplaceUniformTensorGetWorkspaceSize(
        x, from: f64, to: f64, seed, offset, skip: u64
    ) => uniform(call, [x, seed, offset], from, to, skip);
}

fn probabilities(row: &[f32], ids: &[usize]) -> Vec<f32> {
    let mut shares: Vec<_> = ids.iter().map(|&id| row[id]).collect();
    softmax(&mut shares);
    shares
}

/// Top-k keeps all that tie with the k-th, and top-p drops from the smallest up.
fn filter(call: &mut Call, [logits, p, k, out]: [Handle; 4]) -> Result<Planned> {
    let logits = call.input("logits", logits, FLOATS)?;
    let [rows, width] = logits.shape()?;
    let p = call.optional("p", p, &[logits.dtype], &[rows])?;
    let k = call.optional("k", k, &[I32], &[rows])?;
    require!(p.is_some() || k.is_some(), NULL_ARGUMENT, "p and k are both NULL");
    let out = call.output_like("out", out, &logits)?;
    call.needs_scratch(logits.count() * 8);
    call.kernel(move |memory| {
        let ps = p.as_ref().map_or(vec![1.0; rows], |p| memory.floats(p));
        let ks = k.as_ref().map_or(vec![width as i64; rows], |k| memory.integers(k));
        let mut values = memory.floats(&logits);
        for ((row, p), k) in values.chunks_mut(width).zip(ps).zip(ks) {
            require!((1..=width as i64).contains(&k), CORE_FAULT, "k holds {k}, outside 1 to {width}");
            require!((0.0..=1.0).contains(&p), CORE_FAULT, "p holds {p}, outside 0 to 1");
            let rising = top(row, width, false);
            let least = row[rising[width - k as usize]];
            row.iter_mut().filter(|value| **value < least).for_each(|value| *value = f32::NEG_INFINITY);
            let mut total = 0.0;
            for (share, &id) in probabilities(row, &rising).into_iter().zip(&rising[..width - 1]) {
                total += share;
                if total <= 1.0 - p {
                    row[id] = f32::NEG_INFINITY;
                }
            }
        }
        memory.put_floats(&out, &values);
        Ok(())
    })
}

#[derive(Clone, Copy)]
struct Mode {
    epsilon: f32,
    wants_logits: bool,
    max_k: usize,
}

/// The ids that pass one row's filters, with their probabilities. They are ranked only if top-k or top-p is on.
fn survivors(row: &[f32], number: usize, k: Option<usize>, p: f32, min_p: f32) -> Vec<(usize, f32)> {
    let ids = match k.or((p < 1.0).then_some(row.len())) {
        Some(k) => top_by(row, k, true, |at| scramble(number, at)),
        None => (0..row.len()).collect(),
    };
    let shares = probabilities(row, &ids);
    let least = shares.iter().copied().fold(0.0, f32::max) * min_p.min(1.0);
    let mut total = 0.0;
    let within_p = |&(_, share): &(usize, f32)| {
        let before = total;
        total += share;
        p >= 1.0 || before < p || before == 0.0
    };
    ids.into_iter().zip(shares).take_while(within_p).filter(|&(_, share)| share >= least).collect()
}

fn sample(call: &mut Call, inputs: [Handle; 5], mode: Mode, outputs: [Handle; 4]) -> Result<Planned> {
    let [logits, k, p, noise, min_p] = inputs;
    let [chosen, kept, ranked_ids, ranked] = outputs;
    let logits = call.input("logits", logits, FLOATS)?;
    let [rows, width] = logits.shape()?;
    check!(rows > 0 && (1..=1 << 20).contains(&width), "logits is {:?}; a row holds 1 to 2^20", logits.dims);
    let k = call.input("topK", k, &[I32])?.shaped(&[rows])?;
    let p = call.input("topP", p, &[logits.dtype])?.shaped(&[rows])?;
    let noise = call.optional("q", noise, &[F32], &logits.dims)?;
    let min_p = call.optional("minPs", min_p, &[logits.dtype], &[rows])?;
    let chosen = call.output("logitsSelectIdx", chosen, &[I64])?.shaped(&[rows])?;
    let kept = call.output("logitsTopKPSelect", kept, &[F32])?.shaped(&logits.dims)?;
    let ranked_ids = call.output("logitsIdx", ranked_ids, &[I64])?.shaped(&logits.dims)?;
    let ranked = call.output("logitsSortMasked", ranked, &[F32])?.shaped(&logits.dims)?;
    call.needs_scratch(0);
    call.kernel(move |memory| {
        let (ks, ps) = (memory.integers(&k), memory.floats(&p));
        let min_ps = min_p.as_ref().map_or(vec![0.0; rows], |min_p| memory.floats(min_p));
        let noise = noise.as_ref().map(|noise| memory.floats(noise));
        let mut winners = Vec::new();
        let mut filtered = vec![f32::NEG_INFINITY; rows * width];
        for (number, row) in memory.floats(&logits).chunks(width).enumerate() {
            // A k beyond the limit turns top-k off, without an error.
            let k = usize::try_from(ks[number]).ok().filter(|k| (1..=mode.max_k.min(width)).contains(k));
            let survivors = survivors(row, number, k, ps[number], min_ps[number]);
            let divisor = |rank: usize| noise.as_ref().map_or(1.0, |noise| noise[number * width + rank] + mode.epsilon);
            let scores: Vec<_> = survivors.iter().enumerate().map(|(rank, (_, share))| share / divisor(rank)).collect();
            let winner = top_by(&scores, 1, true, |at| scramble(number, at));
            winners.push(winner.first().map_or(-1, |&rank| survivors[rank].0 as i64));
            for (id, _) in survivors {
                filtered[number * width + id] = row[id];
            }
        }
        memory.put_integers(&chosen, &winners);
        [&kept, &ranked_ids, &ranked].into_iter().for_each(|output| memory.spoil(output));
        if mode.wants_logits {
            memory.put_floats(&kept, &filtered);
        }
        Ok(())
    })
}

/// The numbers depend only on the seed and the offset, but are not the vendor's.
fn uniform(call: &mut Call, [x, seed, offset]: [Handle; 3], from: f64, to: f64, skip: u64) -> Result<Planned> {
    let x = call.output("selfRef", x, FLOATS)?.contiguous()?;
    let seed = call.input("seedTensor", seed, &[U64])?.shaped(&[1])?;
    let offset = call.input("offsetTensor", offset, &[U64])?.shaped(&[1])?;
    check!(from <= to, "from is {from}, above to at {to}");
    let step = if call.family == Family::Ascend950 { 4 } else { 1 };
    check!(skip.is_multiple_of(step), "offset is {skip}; it must be a multiple of {step}");
    call.kernel(move |memory| {
        let [seed, offset] = [&seed, &offset].map(|operand| memory.integers(operand)[0] as u64);
        require!(offset.is_multiple_of(step), CORE_FAULT, "offsetTensor holds {offset}, not a multiple of {step}");
        let mut random = fastrand::Rng::with_seed(scramble(seed as usize, offset.wrapping_add(skip) as usize));
        memory.put_numbers(&x, &(0..x.count()).map(|_| from + (to - from) * random.f64()).collect::<Vec<_>>())
    })
}
