//! Choosing experts, and sorting rows by them.

use std::ops::Range;

use super::Frame;
use super::rows::GRAIN;
use crate::Op;
use crate::cpu::kernels;
use crate::cpu::workers::Pool;
use crate::simd::Level;

/// [`Op::Route`] for one row. The experts are distinct and in range, even if logits are NaN.
pub(super) fn route(level: Level, logits: &[f32], renormalise: bool, experts: &mut [i32], weights: &mut [f32]) {
    let mut chosen = 0;
    for (expert, &logit) in (0..).zip(logits) {
        let place = chosen - weights[..chosen].iter().rev().take_while(|&&other| logit > other).count();
        if place < experts.len() {
            chosen = experts.len().min(chosen + 1);
            experts[place..chosen].rotate_right(1);
            weights[place..chosen].rotate_right(1);
            experts[place] = expert;
            weights[place] = logit;
        }
    }
    let largest = weights[0];
    let total = kernels::exp_sum(level, if renormalise { weights } else { logits }, largest);
    for weight in weights.iter_mut() {
        *weight = (*weight - largest).exp() / total;
    }
}

/// A counting sort of the choices that fall among `held`, which keeps each expert's tokens in order.
fn sort(experts: &[i32], held: &Range<usize>, places: &mut [i32], counts: &mut [i64]) {
    let local = |&expert: &i32| held.contains(&(expert as usize)).then(|| expert as usize - held.start);
    counts.fill(0);
    for expert in experts.iter().filter_map(local) {
        counts[expert] += 1;
    }
    let mut next: Vec<i64> = counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count))).collect();
    for (place, expert) in places.iter_mut().zip(experts) {
        *place = local(expert).map_or(-1, |expert| {
            next[expert] += 1;
            next[expert] as i32 - 1
        });
    }
}

impl Frame<'_> {
    /// # Safety
    /// No other op runs meanwhile.
    pub(super) unsafe fn dispatch(&self, pool: &Pool, node: usize) {
        let Op::Dispatch { x, experts, ref held, out, places, counts } = *self.op(node) else { unreachable!() };
        let values = &self.values;
        let tokens = self.values.height(x);
        // SAFETY: these are outputs of this op, and no worker has started on it.
        unsafe { sort(values.all(experts), held, values.rows_mut(places, 0..tokens), values.rows_mut(counts, 0..1)) };
        if self.shortcuts.is_uncopied(node) {
            return;
        }
        pool.split(tokens, GRAIN.div_ceil(values.width(x)), &|tokens| {
            for token in tokens {
                for place in values.row::<i32>(places, token).iter().filter_map(|&place| usize::try_from(place).ok()) {
                    // SAFETY: the sort gave every choice a place of its own.
                    unsafe { values.rows_mut::<f32>(out, place..place + 1) }.copy_from_slice(values.row(x, token));
                }
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(logits: &[f32]) -> [i32; 3] {
        let mut experts = [-1; 3];
        route(Level::Portable, logits, true, &mut experts, &mut [0.0; 3]);
        experts
    }

    #[test]
    fn ties_go_to_the_lower_expert_and_nan_still_chooses_real_experts() {
        assert_eq!(chosen(&[1.0, 2.0, 1.0, 2.0, 1.0]), [1, 3, 0]);
        assert_eq!(chosen(&[f32::NAN; 5]), [0, 1, 2]);
    }
}
