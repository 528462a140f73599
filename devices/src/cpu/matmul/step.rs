//! What the micro-kernel asks of a kind of weight on an instruction set.

use super::layout::Kind;
use super::steps::Lanes;

/// One step along the columns: how to load a panel's weights, and multiply them by one row of input.
pub(super) trait Step {
    /// Half a panel's outputs.
    type Vector: Lanes;
    /// One step's weights, in registers.
    type Weights: Copy;
    /// The running sums of one row.
    type Sums: Copy;

    /// The form of the weights and input.
    const KIND: Kind;
    /// Columns in a step.
    const COLUMNS: usize;
    /// Steps in a turn of the loop: two or four. A turn's columns divide every block.
    const UNROLL: usize;

    /// Whether it has an instruction for two rows at once: see [`Self::add_two`].
    const PAIRS_ROWS: bool = false;

    /// Sums that begin at a [start](super::layout::Header::start).
    fn start(start: i32) -> Self::Sums;

    /// Sums that go on from what [`Self::finish`] gave.
    fn resume(_: [Self::Vector; 2]) -> Self::Sums {
        unreachable!("scaled sums start anew in each block")
    }

    /// # Safety
    /// `from` is one step of a panel in a matrix's memory, where bf16 columns are aligned for their registers.
    unsafe fn load(from: *const u8) -> Self::Weights;

    /// [`Self::load`] for the `INDEX`-th step of a turn, for weights that need more than their own bytes.
    ///
    /// # Safety
    /// As for [`Self::load`]. If the weights have codes, `table` points at their sixteen meanings.
    #[inline(always)]
    unsafe fn decode<const INDEX: usize>(from: *const u8, _table: *const [u8; 16]) -> Self::Weights {
        // SAFETY: as the caller vouches.
        unsafe { Self::load(from) }
    }

    /// # Safety
    /// `x` is valid for one step of prepared input.
    unsafe fn add(sums: Self::Sums, weights: Self::Weights, x: *const u8) -> Self::Sums;

    /// [`Self::add`] for two rows, whose sums are [mingled](Self::mingle).
    ///
    /// # Safety
    /// As for [`Self::add`].
    unsafe fn add_two(_: [Self::Sums; 2], _: Self::Weights, _: [*const u8; 2]) -> [Self::Sums; 2] {
        unreachable!("it takes one row at a time")
    }

    /// Puts two rows' sums into the order of [`Self::add_two`], or back.
    fn mingle(sums: [Self::Sums; 2]) -> [Self::Sums; 2] {
        sums
    }

    fn finish(sums: Self::Sums) -> [Self::Vector; 2];
}
