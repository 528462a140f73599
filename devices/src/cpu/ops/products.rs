//! Matmuls, plain and grouped: the input is prepared once, and then the weight's panels are shared out by their cost.

use std::ops::Range;
use std::slice;

use super::Frame;
use super::rows::GRAIN;
use crate::cpu::matmul::{Epilogue, Matrix, Product};
use crate::cpu::workers::Pool;
use crate::{Factors, Op, ValueId};

/// Panels are shared out in strides of this many: enough for a single row's sums to hide their latency.
pub(super) const STRIDE: usize = 2;
/// Reading a weight from memory takes about as long as multiplying it by so many rows.
const READ_COST: usize = 8;
/// Products that a worker takes at least, the reading counted in: a few microseconds.
pub(super) const MIN_PRODUCTS: usize = 1 << 19;
/// More rows than this gain nothing from sharing a pass over the weights, and would make the last task a long one.
const MAX_ROWS: usize = 288;

/// Where the products of one part of a matrix go.
#[derive(Clone, Copy)]
struct Target<'a> {
    part: usize,
    epilogue: Epilogue<'a>,
    out: ValueId,
    column: usize,
}

/// Some rows times one part of one matrix. Stripes lie end to end on an axis of cost, which the workers split.
struct Stripe<'a> {
    matrix: usize,
    target: Target<'a>,
    rows: Range<usize>,
    cost: Range<usize>,
}

impl Stripe<'_> {
    /// The panels of the strides that start within `share` of the axis.
    fn panels(&self, share: &Range<usize>, panels: usize) -> Range<usize> {
        let panel = |cost: usize| cost.saturating_sub(self.cost.start).div_ceil(self.rows.len() + READ_COST) * STRIDE;
        panel(share.start).min(panels)..panel(share.end).min(panels)
    }
}

impl<'a> Frame<'a> {
    /// Runs an op that has [`Factors`].
    ///
    /// # Safety
    /// No other op runs meanwhile.
    pub(super) unsafe fn multiply(&self, pool: &Pool, node: usize) {
        let Factors { x, weight, counts } = self.op(node).factors().expect("the op is a matmul");
        let matrix = self.weights.matrix(weight);
        let values = &self.values;
        // The rows of each matrix, one run after another.
        let counts = match counts {
            Some(counts) => values.all(counts),
            None => &[values.height(x) as i64][..],
        };
        let stripes = stripes(matrix, counts, &self.targets(self.op(node), matrix));
        let Some(last) = stripes.last() else { return };
        // SAFETY: passed on from the caller.
        let prepared = unsafe { self.prepare(pool, node, last.rows.end) };

        let grain = (MIN_PRODUCTS / (STRIDE * matrix.panel_width() * values.width(x))).max(last.rows.len() + READ_COST);
        pool.split(last.cost.end, grain, &|share| {
            let first = stripes.partition_point(|stripe| stripe.cost.end <= share.start);
            for stripe in stripes[first..].iter().take_while(|stripe| stripe.cost.start < share.end) {
                let Target { part, epilogue, out, column } = stripe.target;
                let width = values.width(out);
                let product = Product {
                    matrix: stripe.matrix,
                    part,
                    panels: stripe.panels(&share, matrix.panels(part)),
                    epilogue,
                };
                let inputs =
                    &prepared[stripe.rows.start * matrix.input_bytes()..stripe.rows.end * matrix.input_bytes()];
                assert!(column + matrix.outputs(part) <= width, "the output is narrower than the weight");
                let out = values.locate::<f32>(out, stripe.rows.start * width + column..stripe.rows.end * width);
                // SAFETY: the outputs lie within the value, and each stride of a stripe starts within just one share.
                unsafe { matrix.multiply(&product, inputs, out.cast(), width) };
            }
        });
    }

    fn targets(&self, op: &Op, matrix: &Matrix) -> Vec<Target<'a>> {
        let (outs, bias) = match op {
            Op::Matmul { outs, bias, .. } => (&outs[..], bias.map(|bias| self.weights.vector(bias))),
            Op::GroupedMatmul { out, .. } => (slice::from_ref(out), None),
            &(Op::MatmulSwiGlu { out, .. } | Op::GroupedMatmulSwiGlu { out, .. }) => {
                return vec![Target { part: 0, epilogue: Epilogue::SwiGlu, out, column: 0 }];
            }
            _ => unreachable!("{} is not a matmul", op.name()),
        };
        let mut first = 0;
        let mut filled = 0;
        let mut column = 0;
        let target = |part: usize| {
            let epilogue = bias.map_or(Epilogue::None, |bias| Epilogue::Bias(&bias[first..][..matrix.outputs(part)]));
            let target = Target { part, epilogue, out: outs[filled], column };
            first += matrix.outputs(part);
            column += matrix.outputs(part);
            if column == self.values.width(target.out) {
                filled += 1;
                column = 0;
            }
            target
        };
        (0..matrix.parts()).map(target).filter(|target| !self.shortcuts.idle.contains(&target.out)).collect()
    }

    /// Puts the first `rows` of a matmul's input into the form that its kernel reads.
    ///
    /// # Safety
    /// No other op runs, and nothing else is prepared, while the result is in use.
    pub(super) unsafe fn prepare(&self, pool: &Pool, node: usize, rows: usize) -> &'a [u8] {
        let Factors { x, weight, .. } = self.op(node).factors().expect("the op is a matmul");
        let matrix = self.weights.matrix(weight);
        let values = &self.values;
        let grain = GRAIN.div_ceil(values.width(x));
        let bytes = matrix.input_bytes();
        assert!(rows * bytes <= self.prepared.len());
        let prepared = |row: usize| {
            assert!(row < rows);
            // SAFETY: the row lies within the mapping, and each is taken once: it has one source, and one worker has it.
            unsafe { slice::from_raw_parts_mut(self.prepared.as_ptr().add(row * bytes), bytes) }
        };
        match node.checked_sub(1).filter(|&before| self.shortcuts.is_uncopied(before)).map(|before| self.op(before)) {
            Some(&Op::Dispatch { x, places, .. }) => pool.split(values.height(x), grain, &|tokens| {
                for token in tokens {
                    let places = values.row::<i32>(places, token).iter();
                    let mut copies = places.filter_map(|&place| usize::try_from(place).ok()).map(prepared);
                    if let Some(first) = copies.next() {
                        matrix.prepare(values.row(x, token), first);
                        for copy in copies {
                            copy.copy_from_slice(first);
                        }
                    }
                }
            }),
            _ => {
                pool.split(rows, grain, &|rows| rows.for_each(|row| matrix.prepare(values.row(x, row), prepared(row))))
            }
        }
        &self.prepared.bytes()[..rows * bytes]
    }
}

/// A matrix without rows gets no stripe, and so is never read.
fn stripes<'a>(weight: &Matrix, counts: &[i64], targets: &[Target<'a>]) -> Vec<Stripe<'a>> {
    let mut stripes = Vec::new();
    let mut first_row = 0;
    let mut cost = 0;
    for (matrix, &count) in counts.iter().enumerate() {
        let count = count as usize;
        let blocks = count.div_ceil(MAX_ROWS);
        for &target in targets {
            for block in 0..blocks {
                let rows = first_row + block * count / blocks..first_row + (block + 1) * count / blocks;
                let start = cost;
                cost += weight.panels(target.part).div_ceil(STRIDE) * (rows.len() + READ_COST);
                stripes.push(Stripe { matrix, target, rows, cost: start..cost });
            }
        }
        first_row += count;
    }
    stripes
}
