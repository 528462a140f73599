//! The ops of a gated delta net, which carry a state from each token to the next.
//!
//! Both go token by token, and a slot holds the state in full precision. So no bit depends on where a prompt is cut
//! into chunks, or on where a snapshot is taken. Work is divided between sequences and between columns.

mod convolution;
mod delta;
mod slots;

pub(super) use self::convolution::Convolution;
pub(super) use self::delta::DeltaRule;
pub(super) use self::slots::Slots;
use super::workers::Pool;
use crate::{Span, Step};

/// Runs `work` for each of `shares` of each span.
fn share_out(pool: &Pool, step: &Step, shares: usize, work: &(dyn Fn(&Span, usize) + Sync)) {
    let (decoding, longer) = step.spans.split_at(step.spans.iter().take_while(|span| span.rows.len() == 1).count());
    pool.each(longer.len() * shares, &|task| work(&longer[task / shares], task % shares));
    // These are bound by memory, so a worker takes states that lie end to end.
    pool.split(decoding.len() * shares, 1, &|tasks| {
        for task in tasks {
            work(&decoding[task / shares], task % shares);
        }
    });
}
