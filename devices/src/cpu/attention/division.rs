//! Cuts a step's attention into tasks: by sequence, by KV head, by query tokens, and along a long sequence by tiles.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::tile::TILE;
use crate::cpu::workers::Pool;
use crate::{Heads, Spread, Step};

/// Query rows that pass over a tile together. Their queries and totals stay in a core's second-level cache.
const MAX_QUERY_ROWS: usize = 96;
/// Up to this many query rows, a long sequence may be split by tiles, at the cost of keeping every tile's partial.
const MAX_SPLIT_ROWS: usize = 16;
/// Reading a tile from memory takes about as long as attending to it with so many query rows.
const READ_COST: usize = 2;
/// Tasks for each worker, so that all end at about the same time.
const TASKS_PER_WORKER: usize = 4;

/// How a step's attention is shared among the workers. Every layer with the same heads does the same.
pub(in crate::cpu) struct Division {
    /// The costliest first. Each is a task for every KV head.
    pieces: Vec<Piece>,
    /// Where each task starts on an axis of cost, and then where the last one ends.
    starts: Vec<usize>,
    kv_heads: usize,
    /// Which positions the tiles are made of.
    pub(super) spread: Spread,
    /// The tokens whose tiles are in several pieces.
    pub(super) splits: Vec<Piece>,
    /// For each piece that is part of a split, and each KV head: `[tile][query row]` of partials.
    kept: Vec<Mutex<Vec<f32>>>,
}

/// Consecutive tokens of a span, over some of their tiles.
#[derive(Clone)]
pub(super) struct Piece {
    pub(super) span: usize,
    pub(super) rows: Range<usize>,
    /// Of the first row.
    pub(super) position: usize,
    pub(super) tiles: Range<usize>,
    /// Which parts of splits it is, or consists of; empty for a piece that covers all its tiles.
    pub(super) parts: Range<usize>,
}

impl Division {
    pub(in crate::cpu) fn new(step: &Step, heads: Heads, spread: Spread, workers: usize) -> Self {
        let group = heads.group();
        let wanted = if workers == 1 { 1 } else { (TASKS_PER_WORKER * workers).div_ceil(heads.kv) };
        let tokens = step.tokens.len().div_ceil(wanted).max(MAX_SPLIT_ROWS / group).min(MAX_QUERY_ROWS / group).max(1);
        let mut whole = Vec::new();
        for (index, span) in step.spans.iter().enumerate() {
            for first in span.rows.clone().step_by(tokens) {
                let rows = first..span.rows.end.min(first + tokens);
                let position = span.position + first - span.rows.start;
                let tiles = 0..spread.held(position + rows.len()).div_ceil(TILE);
                whole.push(Piece { span: index, rows, position, tiles, parts: 0..0 });
            }
        }

        let tile_cost = |piece: &Piece| piece.rows.len() * group + READ_COST;
        // Rows that see no tile still have their results to write.
        let cost = |piece: &Piece| tile_cost(piece) * piece.tiles.len().max(1);
        let share = whole.iter().map(cost).sum::<usize>().div_ceil(wanted);
        let mut pieces = Vec::new();
        let mut splits = Vec::new();
        let mut parts = 0;
        for piece in whole {
            let tiles = share.div_ceil(tile_cost(&piece));
            if tiles >= piece.tiles.len() || piece.rows.len() * group > MAX_SPLIT_ROWS.max(group) {
                pieces.push(piece);
                continue;
            }
            let first_part = parts;
            for first in piece.tiles.clone().step_by(tiles) {
                let tiles = first..piece.tiles.end.min(first + tiles);
                pieces.push(Piece { tiles, parts: parts..parts + 1, ..piece.clone() });
                parts += 1;
            }
            splits.push(Piece { parts: first_part..parts, ..piece });
        }
        pieces.sort_by_key(|piece| Reverse(cost(piece)));
        let kv_heads = heads.kv;
        let mut starts = vec![0];
        for cost in pieces.iter().flat_map(|piece| std::iter::repeat_n(cost(piece), kv_heads)) {
            starts.push(starts[starts.len() - 1] + cost);
        }
        Self {
            pieces,
            starts,
            kv_heads,
            spread,
            splits,
            kept: (0..parts * kv_heads).map(|_| Mutex::default()).collect(),
        }
    }

    /// Calls `attend` once for each piece and KV head. A worker gets neighbouring heads, which follow one another in
    /// memory.
    pub(super) fn share_out(&self, pool: &Pool, attend: &(dyn Fn(&Piece, usize) + Sync)) {
        let [.., last, end] = self.starts[..] else { return };
        let task_at = |cost: usize| self.starts.partition_point(|&start| start < cost);
        pool.split(end, end - last, &|share| {
            for task in task_at(share.start)..task_at(share.end) {
                attend(&self.pieces[task / self.kv_heads], task % self.kv_heads);
            }
        });
    }

    /// The partials of one part of a split.
    pub(super) fn kept(&self, part: usize, kv_head: usize) -> MutexGuard<'_, Vec<f32>> {
        self.kept[part * self.kv_heads + kv_head].lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Span;
    use crate::sampling::{Params, Sampling};

    #[test]
    fn one_long_sequence_gives_every_worker_several_tasks() {
        let heads = Heads { query: 8, kv: 1, width: 2 };
        let sampling = Sampling::start(0, [0], Params::default());
        let span = Span::plain(0..1, 128 * TILE - 1, 0..0, sampling);
        let division =
            Division::new(&Step { tokens: vec![0], spans: vec![span], ..Step::default() }, heads, Spread::NONE, 16);
        assert_eq!(division.pieces.len(), 16 * TASKS_PER_WORKER);
        assert!(division.pieces.iter().flat_map(|piece| piece.tiles.clone()).eq(0..128));
    }
}
