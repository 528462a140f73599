//! The causal convolution. Only the 950 has an operator for it, so all families pick each row's window by index.

use super::algebra::Algebra;
use super::schedule::Windows;
use crate::Result;
use crate::ascend::cann::operators::Silu;
use crate::ascend::cann::{Address, DataType, Tensor};

/// The products of a slab of rows stay within this, so that they are summed while they are in the L2 cache.
const SLAB_BYTES: usize = 64 << 20;

/// One layer's convolution.
pub struct Convolution {
    /// `[rows, channels]`.
    pub x: Tensor,
    /// `[taps, channels]`.
    pub taps: Tensor,
    /// `[slots, taps - 1, channels]`.
    pub pool: Tensor,
    /// The step's lists.
    pub lists: Address,
    pub out: Tensor,
}

impl Convolution {
    pub fn run(&self, algebra: &mut Algebra, windows: Windows) -> Result<()> {
        let Windows { spans, saves, .. } = windows;
        let [rows, channels] = [self.x.size(0), self.x.size(1)];
        let taps = self.taps.size(0);
        let kept = taps - 1;
        let [from, under_taps, tails, to] =
            [windows.from, windows.taps, windows.tails, windows.to].map(|list| list.at(self.lists, DataType::I32));

        let table = algebra.fresh(self.x.dtype, &[rows + spans * kept, channels]);
        algebra.copy(self.x, table.narrowed(0, 0..rows))?;
        if spans > 0 {
            let remembered = table.narrowed(0, rows..table.size(0)).reshaped(&[spans, kept, channels]);
            algebra.select_into(self.pool, from.narrowed(0, 0..spans), remembered)?;
        }

        let slab = (SLAB_BYTES / self.taps.bytes()).max(1).next_multiple_of(16);
        for first in (0..rows).step_by(slab) {
            let end = rows.min(first + slab);
            algebra.scope(|algebra| {
                let inputs = algebra.select(table, under_taps.narrowed(0, first * taps..end * taps))?;
                self.weigh(algebra, inputs, self.out.narrowed(0, first..end))
            })?;
        }
        for first in (0..saves).step_by(slab) {
            let end = saves.min(first + slab);
            algebra.scope(|algebra| {
                let tails = algebra.select(table, tails.narrowed(0, first * kept..end * kept))?;
                algebra.put(self.pool, to.narrowed(0, first..end), tails.reshaped(&[end - first, kept, channels]))
            })?;
        }
        Ok(())
    }

    /// `inputs` has the rows under the taps of each row of `out`.
    fn weigh(&self, algebra: &mut Algebra, inputs: Tensor, out: Tensor) -> Result<()> {
        let [rows, channels] = [out.size(0), out.size(1)];
        let taps = self.taps.size(0);
        let terms =
            algebra.product(inputs.reshaped(&[rows, taps, channels]), self.taps.reshaped(&[1, taps, channels]))?;
        let sums = algebra.fresh(DataType::F32, &[rows, 1, channels]);
        algebra.sum_into(terms, 1, sums)?;
        algebra.launch(Silu { this: sums, out: sums })?;
        algebra.copy(sums.reshaped(&[rows, channels]), out)
    }
}
