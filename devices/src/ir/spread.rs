//! How the positions of every sequence are dealt to the ranks that would otherwise hold the same keys and values.

use crate::Step;

/// A rank's share of the positions in the paged stores: every `ranks`-th, from `place` on.
///
/// The size of a block is a multiple of `ranks`, so each of them holds equally many positions of every block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spread {
    /// How many ranks share each KV head.
    pub ranks: usize,
    /// Which of them this is.
    pub place: usize,
}

impl Spread {
    /// The rank holds every position.
    pub const NONE: Self = Self { ranks: 1, place: 0 };

    /// Whether it holds a position.
    pub fn holds(self, position: usize) -> bool {
        position % self.ranks == self.place
    }

    /// How many of the first `length` positions it holds.
    pub fn held(self, length: usize) -> usize {
        (length + self.ranks - 1 - self.place) / self.ranks
    }

    /// The position that it holds after so many others.
    pub fn position(self, held: usize) -> usize {
        held * self.ranks + self.place
    }

    /// Every row's [place](Step::slots) in the rank's own, shorter blocks, unless another rank holds the row.
    pub fn slots(self, step: &Step, block_size: usize) -> impl Iterator<Item = Option<usize>> + '_ {
        step.slots(block_size).map(move |slot| self.holds(slot).then_some(slot / self.ranks))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_rank_holds_is_counted_and_found() {
        for spread in (1..5).flat_map(|ranks| (0..ranks).map(move |place| Spread { ranks, place })) {
            for length in 0..20 {
                let held = (0..spread.held(length)).map(|held| spread.position(held));
                assert!(held.eq((0..length).filter(|&position| spread.holds(position))), "{spread:?}, {length}");
            }
        }
    }
}
