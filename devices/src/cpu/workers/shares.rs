//! Cuts a job's items into the shares that workers claim, by their number alone.

use std::ops::Range;

/// Long shares first, for locality, and then shorter ones, so that all workers end together.
#[derive(Clone, Copy)]
pub(super) struct Shares {
    pub(super) items: usize,
    /// The fewest items in any share but the last. Zero makes every share one item.
    pub(super) grain: usize,
    pub(super) workers: usize,
}

/// Shares of one length, which start at an item.
struct Round {
    first: usize,
    length: usize,
    shares: usize,
}

impl Shares {
    pub(super) fn count(self) -> usize {
        self.rounds().map(|round| round.shares).sum()
    }

    pub(super) fn get(self, mut index: usize) -> Range<usize> {
        for Round { first, length, shares } in self.rounds() {
            if index < shares {
                return first + index * length..self.items.min(first + (index + 1) * length);
            }
            index -= shares;
        }
        unreachable!("the share is past the last")
    }

    /// A round gives each worker two thirds of its fair part of what is left, which leaves room for a core that is
    /// slower than the others. The last round deals out the rest in grains.
    fn rounds(self) -> impl Iterator<Item = Round> {
        let mut next = 0;
        std::iter::from_fn(move || {
            let left = self.items.checked_sub(next).filter(|&left| left > 0)?;
            let least = self.grain.max(1);
            let round = match 2 * left / (3 * self.workers) {
                length if length > least && self.grain > 0 => Round { first: next, length, shares: self.workers },
                _ => Round { first: next, length: least, shares: left.div_ceil(least) },
            };
            next += round.length * round.shares;
            Some(round)
        })
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn shares_cover_the_items_in_order_and_are_few() {
        for (items, grain, workers) in [(1, 0, 2), (9, 0, 2), (7, 3, 2), (1000, 1, 3), (1 << 30, 500, 64)] {
            let shares = Shares { items, grain, workers };
            let end = (0..shares.count()).map(|index| shares.get(index)).fold(0, |end, share| {
                assert!(share.start == end && !share.is_empty(), "{share:?} after {end}");
                share.end
            });
            assert_eq!(end, items);
            assert!(shares.count() <= 12 * workers, "{} shares of {items}", shares.count());
        }
    }
}
