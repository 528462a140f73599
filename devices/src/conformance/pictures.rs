//! The cases for a vision tower's ops.
//!
//! A tower's values are gone when its pass ends. So this tower shelves the result of each op as a level of its own, and
//! each case is a plan that shows one level.

use std::sync::Arc;

use fastrand::Rng;

use super::cases::Cases;
use crate::{
    Coordinate, Curve, Digest, Encode, Graph, Grid, Heads, Op, PartCost, Picture, PictureOp, Role, Rope, Rows, Shown,
    Sight, Step, Tower, Value, ValueId,
};

/// What each level shows.
pub(super) const LEVELS: [&str; 8] = [
    "patches, shelve, show",
    "locate, show of deepstack",
    "layer_norm",
    "layer_norm of joined patches",
    "gelu with tanh",
    "gelu with erf",
    "keep, recall",
    "write_keys, attend",
];

/// More patches than the CPU's attention takes at a time.
const STILL: Shown = Shown { start: 0, grid: Grid { rows: 5, columns: 7 }, place: 16 };
const FRAMES: Shown = Shown { start: 0, grid: Grid { rows: 2, columns: 1 }, place: 0 };

/// One with two heads of that width.
pub(super) fn tower(head_width: usize) -> Tower {
    Tower {
        patch: 4,
        merge: 2,
        frames: 2,
        mean: [0.5, 0.4, 0.6],
        deviation: [0.25, 0.3, 0.2],
        room: STILL.place + STILL.grid.room(),
        width: 2 * head_width,
        heads: Heads { query: 2, kv: 2, width: head_width },
        levels: LEVELS.len(),
        level_width: 8 * head_width,
        costs: vec![PartCost { own: 1, per_token: 0 }; 3],
        row_cost: 1,
    }
}

/// Gives a rope's pairs each coordinate in turn.
pub(super) fn interleave(rope: &mut Rope) {
    let axes = [Coordinate::Time, Coordinate::Row, Coordinate::Column];
    rope.axes = axes.into_iter().cycle().take(rope.frequencies.len()).collect();
}

impl Cases {
    /// Adds the cases, and gives the tower's graph.
    pub(super) fn pictures(&mut self, tower: &Tower) -> Graph {
        for (level, name) in LEVELS.into_iter().enumerate() {
            let x = self.input(tower.level_width);
            // Small, so that it does not hide an error in what is added to it.
            let faint: Vec<f32> = (0..self.spec.hidden * tower.level_width).map(|at| (at % 7) as f32 / 64.0).collect();
            self.overwrite(self.last_weight(), 0, &faint);
            let out = self.value(tower.level_width);
            self.finish(name, Op::Picture(PictureOp::Show { x, level, slice: 0, out }), &[out]);
        }

        let head_width = self.spec.head_dim;
        let [q, k] = [(); 2].map(|()| self.input(head_width));
        let x = self.input(tower.level_width);
        let out = self.value(tower.level_width);
        self.push(Op::Picture(PictureOp::Show { x, level: 0, slice: 0, out }));
        self.finish("rope by rows and columns", Op::Rope { q, k, head_width }, &[q, k]);

        let own = Graph::new(Rope::axial(100.0, tower.heads.width), self.graph.dtype);
        let text = std::mem::replace(&mut self.graph, own);
        self.tower_ops(tower);
        std::mem::replace(&mut self.graph, text)
    }

    fn tower_ops(&mut self, tower: &Tower) {
        let width = tower.width;
        let pixels = self.patch_rows(tower.patch_numbers());
        self.push(Op::Picture(PictureOp::Patches { out: pixels }));
        let x = self.project(pixels, width);
        self.push(Op::Picture(PictureOp::Shelve { x, level: 0 }));

        let table = self.plain(Role::Table, &[9], width);
        self.shelved(1, width, |out| PictureOp::Locate { table, out });
        for (level, run) in [(2, width), (3, 4 * width)] {
            let norm = self.norm(run);
            let bias = self.plain(Role::Vector, &[run], 1);
            self.shelved(level, width, |out| PictureOp::LayerNorm { x, norm, bias, out });
            let joined = self.graph.values.last_mut().expect("it was just declared");
            *joined = Value::floats("joined", Rows::TOKENS.over(4), 4 * width);
        }
        self.shelved(4, width, |out| PictureOp::Gelu { x, curve: Curve::Tanh, out });
        self.shelved(5, width, |out| PictureOp::Gelu { x, curve: Curve::Erf, out });
        self.push(Op::Picture(PictureOp::Keep { x }));

        let x = self.shelved(6, width, |out| PictureOp::Recall { out });
        let [k, v] = [(); 2].map(|()| self.project(x, width));
        self.push(Op::Picture(PictureOp::WriteKeys { k, v }));

        let x = self.patch_rows(width);
        self.push(Op::Picture(PictureOp::Recall { out: x }));
        let q = self.project(x, width);
        self.shelved(7, width, |out| PictureOp::Attend { q, out });
    }

    fn patch_rows(&mut self, width: usize) -> ValueId {
        self.graph.add_value(Value::floats("x", Rows::TOKENS.over(4).times(4), width))
    }

    fn project(&mut self, x: ValueId, width: usize) -> ValueId {
        let weight = self.plain(Role::Vision, &[width], self.graph.value(x).width);
        let out = self.patch_rows(width);
        self.push(Op::Matmul { x, weight, bias: None, outs: vec![out] });
        out
    }

    fn shelved(&mut self, level: usize, width: usize, op: impl FnOnce(ValueId) -> PictureOp) -> ValueId {
        let x = self.patch_rows(width);
        self.push(Op::Picture(op(x)));
        self.push(Op::Picture(PictureOp::Shelve { x, level }));
        x
    }
}

/// Steps of one span each, which show the ends of a still and of a pair of frames. Each is made by `span` from its
/// positions. With `encodes` they first encode the two, the still over two steps.
pub(super) fn steps(tower: &Tower, encodes: bool, span: impl Fn(usize, usize) -> Step) -> Vec<Step> {
    let mut rng = Rng::with_seed(0);
    let mut whole = |Shown { grid, place, .. }: Shown, frames: usize| {
        let tile = tower.token_side();
        let mut frame = || (0..3 * grid.tokens() * tile * tile).map(|_| rng.u8(..)).collect();
        let frames = (0..frames).map(|_| frame()).collect();
        let picture =
            Picture { digest: Digest([0; 32]), width: grid.columns * tile, height: grid.rows * tile, tile, frames };
        Encode { picture: Arc::new(picture), place, effort: 0..tower.effort(grid) }
    };
    let still = whole(STILL, 1);
    let cut = still.effort.end - 9;
    let early = vec![Encode { effort: 0..cut, ..still.clone() }, whole(FRAMES, 2)];
    let late = vec![Encode { effort: cut..still.effort.end, ..still }];

    let step = |work: Vec<Encode>, [position, length]: [usize; 2], lag: usize, shown: Shown| {
        let mut step = span(position, length);
        step.spans[0].sight = Sight { lag, pictures: vec![shown] };
        step.encodes = if encodes { work } else { Vec::new() };
        step
    };
    vec![
        step(early, [0, 5], 0, Shown { start: 1, ..FRAMES }),
        step(late, [29, 12], 2, Shown { start: 4, ..STILL }),
        step(Vec::new(), [12, 1], 2, Shown { start: 4, ..STILL }),
    ]
}
