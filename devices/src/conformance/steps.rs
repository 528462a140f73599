//! The steps that the cases are run with.

use std::sync::Arc;

use crate::sampling::{Params, Sampling};
use crate::{BlockId, Save, SlotId, Span, SpanState, Step, TokenId};

/// The size of the pool.
pub(super) const BLOCKS: usize = 8;

/// A prefill across a block's edge, a step that mixes decodes with a second chunk, and a decode step.
pub(super) fn plain(block_size: usize, vocab_size: usize) -> Vec<Step> {
    let step = |spans: &[(usize, usize, usize)]| {
        let mut step = Step::default();
        for &(sequence, position, length) in spans {
            let prompt = prompt(sequence, position + length, vocab_size);
            push(&mut step, block_size, sequence, position, prompt, SpanState::default());
        }
        step
    };
    vec![
        step(&[(0, 0, 1), (1, 0, block_size + 2), (2, 0, 5)]),
        step(&[(0, 1, 1), (2, 5, 1), (1, block_size + 2, 4), (3, 0, 3)]),
        step(&[(3, 3, 1), (1, block_size + 6, 1), (2, 6, 1)]),
    ]
}

/// One span, with blocks that it does not use.
pub(super) fn lone(block_size: usize, vocab_size: usize, position: usize, length: usize) -> Step {
    let mut step = Step::default();
    push(&mut step, block_size, 0, position, prompt(0, position + length, vocab_size), SpanState::default());
    step
}

/// The position of [`long`]. From 1024 tokens on, an NPU splits a context over its cores, with another kernel.
pub(super) fn long_position(block_size: usize) -> usize {
    1024usize.next_multiple_of(block_size)
}

/// One decode with a long context, after the [`plain`] steps. Its table repeats the block that those have filled.
pub(super) fn long(block_size: usize, vocab_size: usize) -> Step {
    let position = long_position(block_size);
    let mut step = Step::default();
    push(&mut step, block_size, 1, position, prompt(1, position + 1, vocab_size), SpanState::default());
    let [filled, next] = [step.blocks[0], step.blocks[1]];
    step.blocks.fill(filled);
    step.blocks[position / block_size] = next;
    step
}

/// A span's position, its length, the slot that it starts from, and its saves as rows and a slot.
type Stateful<'a> = (usize, usize, Option<u32>, &'a [(usize, u32)]);

/// Steps that use slots in every way that [`SpanState`] allows. Later spans start from the states that earlier ones
/// saved, so a wrong save, or padding that touches a slot, shows in their results.
pub(super) fn stateful(block_size: usize, vocab_size: usize) -> Vec<Step> {
    // Past a chunk of 64 tokens, if the pool has room for so many.
    let long = (BLOCKS * block_size - 8).min(70);
    let step = |spans: &[Stateful]| {
        let mut step = Step::default();
        for (sequence, &(position, length, from, saves)) in spans.iter().enumerate() {
            let saves = saves.iter().map(|&(rows, slot)| Save { rows, slot: SlotId(slot) }).collect();
            let prompt = prompt(sequence, position + length, vocab_size);
            push(&mut step, block_size, sequence, position, prompt, SpanState { from: from.map(SlotId), saves });
        }
        step
    };
    vec![
        // New sequences. The long one leaves two snapshots, the first after fewer rows than a convolution keeps.
        step(&[(0, 1, None, &[(1, 3)]), (0, long, None, &[(2, 7), (16, 5), (long, 0)]), (0, 5, None, &[(5, 6)])]),
        // One goes on in place, two hit the same snapshot, a draft saves every row, and one saves nothing.
        step(&[
            (1, 1, Some(3), &[(1, 3)]),
            (16, 1, Some(5), &[(1, 1)]),
            (16, 11, Some(5), &[(4, 2), (11, 4)]),
            (long, 4, Some(0), &[(1, 0), (2, 8), (3, 9), (4, 11)]),
            (5, 3, Some(6), &[]),
        ]),
        // Decodes: in place, into other slots, and of a new sequence in a slot that was used.
        step(&[
            (long + 2, 1, Some(8), &[(1, 8)]),
            (5, 1, Some(6), &[(1, 6)]),
            (17, 1, Some(1), &[(1, 10)]),
            (2, 1, Some(7), &[(1, 7)]),
            (20, 1, Some(2), &[(1, 2)]),
            (2, 1, Some(3), &[(1, 3)]),
            (0, 1, None, &[(1, 9)]),
        ]),
        // A decode step of the same shape, whose recording must follow the new slots.
        step(&[
            (long + 1, 1, Some(0), &[(1, 0)]),
            (long + 4, 1, Some(11), &[(1, 11)]),
            (long + 3, 1, Some(8), &[(1, 8)]),
            (27, 1, Some(4), &[(1, 4)]),
            (16, 1, Some(5), &[(1, 1)]),
            (18, 1, Some(10), &[(1, 10)]),
            (1, 1, Some(9), &[(1, 9)]),
        ]),
    ]
}

pub(super) fn prompt(sequence: usize, length: usize, vocab_size: usize) -> Arc<[TokenId]> {
    (0..length).map(|at| ((at * 37 + sequence * 11) % vocab_size) as u32).collect()
}

/// Adds a span for the prompt from `position` on.
pub(super) fn push(
    step: &mut Step,
    block_size: usize,
    sequence: usize,
    position: usize,
    prompt: Arc<[TokenId]>,
    state: SpanState,
) {
    // Out of order, as in a pool that has been used. A sequence that attends has two of its own.
    const TABLES: [u32; BLOCKS] = [5, 2, 0, 7, 3, 1, 6, 4];
    let first_row = step.tokens.len();
    let first_block = step.blocks.len();
    let table = TABLES.into_iter().cycle().skip(2 * sequence).take(prompt.len().div_ceil(block_size));
    step.tokens.extend(&prompt[position..]);
    step.blocks.extend(table.map(BlockId));
    let sampling = Sampling::start(sequence, prompt, Params::default());
    let plain = Span::plain(first_row..step.tokens.len(), position, first_block..step.blocks.len(), sampling);
    step.spans.push(Span { state, ..plain });
}
