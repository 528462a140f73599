//! What each op means.

use std::iter::{repeat, zip};
use std::ops::Range;

use super::exchange::Exchange;
use super::mover::Stores;
use super::pictures::Shelf;
use crate::sampling::Samplers;
use crate::{
    Activation, Collective, Error, Extent, Heads, Norm, Op, Pass, Plan, Program, Purpose, Rank, Result, Spread, Step,
    StoreId, ValueId, WeightId,
};

/// Rows of numbers. Indices and counts are small, so f32 holds them exactly too.
pub(super) type Matrix = Vec<Vec<f32>>;

#[derive(Default)]
pub(super) struct State {
    pub(super) arena: Vec<f32>,
    /// How many of its first numbers are carries.
    carried: usize,
    pub(super) weights: Vec<Vec<f32>>,
    pub(super) stores: Stores,
    pub(super) block_size: usize,
    pub(super) shelf: Shelf,
}

impl State {
    pub(super) fn new(program: &Program, block_size: usize) -> Self {
        let arena = vec![f32::NAN; program.arena_bytes().div_ceil(size_of::<f32>())];
        let carried = program.carried_bytes() / size_of::<f32>();
        Self { arena, carried, weights: vec![Vec::new(); program.weights.len()], block_size, ..Self::default() }
    }

    /// Spoils all that does not outlive a plan.
    pub(super) fn clear_arena(&mut self) {
        self.arena[self.carried..].fill(f32::NAN);
    }
}

/// Where a value's numbers stand in the arena.
pub(super) fn place(plan: &Plan, id: ValueId, extent: Extent) -> Range<usize> {
    let value = plan.value(id);
    let start = plan.offsets[id.index()] / size_of::<f32>();
    start..start + value.rows.count(extent) * value.width
}

pub(super) struct Context<'a> {
    pub(super) state: &'a mut State,
    pub(super) program: &'a Program,
    pub(super) plan: &'a Plan,
    pub(super) step: &'a Step,
    pub(super) samplers: &'a Samplers,
    pub(super) extent: Extent,
    pub(super) rank: Rank,
    pub(super) exchange: &'a Exchange,
    /// Given while the tower runs.
    pub(super) pass: Option<&'a Pass<'a>>,
}

impl Context<'_> {
    #[deny(clippy::wildcard_enum_match_arm)]
    pub(super) fn run(&mut self, op: &Op) -> Result<()> {
        match *op {
            Op::Embed { table, first_token, out } => {
                let rows = self.samplers.tokens(self.step).into_iter().map(|token| {
                    let row = token.checked_sub(first_token).and_then(|row| self.rows(table, 0).nth(row as usize));
                    row.map_or_else(|| vec![0.0; self.plan.value(out).width], <[f32]>::to_vec)
                });
                self.write(out, rows.collect());
            }
            Op::RmsNorm { x, norm, out } => self.write(out, self.norm(self.read(x), norm)),
            Op::Add { a, b, out } => self.write(out, sum(&[self.read(a), self.read(b)])),
            Op::Join { a, b, out } => {
                self.write(out, zip(self.read(a), self.read(b)).map(|(a, b)| [a, b].concat()).collect())
            }
            Op::Matmul { x, weight, bias, ref outs } => {
                let mut product: Matrix = self.read(x).iter().map(|row| self.project(row, weight, 0)).collect();
                if let Some(bias) = bias {
                    for row in product.iter_mut() {
                        accumulate(row, 1.0, &self.state.weights[bias.index()]);
                    }
                }
                for &out in outs {
                    let width = self.plan.value(out).width;
                    self.write(out, product.iter_mut().map(|row| row.drain(..width).collect()).collect());
                }
            }
            Op::Adapt { x, weight, ref outs } => {
                let mut changes = self.changes(x, weight);
                for &out in outs {
                    let width = self.plan.value(out).width;
                    let own = changes.iter_mut().map(|row| row.drain(..width).collect()).collect();
                    self.write(out, sum(&[self.read(out), own]));
                }
            }
            Op::Rope { q, k, head_width } => {
                self.write(q, self.rotate(self.read(q), head_width));
                self.write(k, self.rotate(self.read(k), head_width));
            }
            Op::KvWrite { k, v, store } => {
                for (slot, (k, v)) in zip(self.step.slots(self.state.block_size), zip(self.read(k), self.read(v))) {
                    if self.program.spread.holds(slot) {
                        self.state.stores.lock().cache.insert((store, slot), [k, v]);
                    }
                }
            }
            Op::Attention { q, store, out } => self.write(out, self.attend(&self.read(q), store)?),
            Op::Convolve { x, taps, store, out } => {
                let rows = self.convolve(x, taps, store)?;
                self.write(out, rows);
            }
            Op::DeltaRule { qkv, a, b, decay, store, out } => {
                let rows = self.delta_rule([qkv, a, b], decay, store)?;
                self.write(out, rows);
            }
            Op::Gate { x, gate, activation, out } => {
                self.write(out, gated(&self.read(x), &self.read(gate), activation));
            }
            Op::SwiGlu { x, out } => self.write(out, swiglu(&self.read(x))),
            Op::Select { x, out } => {
                let x = self.read(x);
                let wanted = self.step.spans.iter().flat_map(|span| span.output_rows());
                self.write(out, wanted.map(|row| x[row].clone()).collect());
            }
            Op::Route { logits, renormalise, experts, weights } => {
                let count = self.plan.value(experts).width;
                let (chosen, shares) = self.read(logits).iter().map(|row| route(row, count, renormalise)).unzip();
                self.write(experts, chosen);
                self.write(weights, shares);
            }
            Op::Dispatch { x, experts, ref held, out, places, counts } => {
                let [rows, row_of_choice, rows_of_expert] = dispatch(&self.read(x), &self.read(experts), held.clone());
                self.write(out, rows);
                self.write(places, row_of_choice);
                self.write(counts, rows_of_expert);
            }
            Op::GroupedMatmul { x, counts, weight, out } => self.write(out, self.grouped(x, counts, weight)),
            Op::Combine { x, places, weights, out } => {
                let x = self.read(x);
                let rows = zip(self.read(places), self.read(weights)).map(|(places, weights)| {
                    let mut row = vec![0.0; self.plan.value(out).width];
                    for (place, weight) in zip(places, weights).filter(|&(place, _)| place >= 0.0) {
                        accumulate(&mut row, weight, &x[place as usize]);
                    }
                    row
                });
                self.write(out, rows.collect());
            }
            Op::Collective { kind, group, x, out } => {
                let all = self.exchange.share(self.rank, group, &self.read(x))?;
                self.write(out, collect(kind, &all, self.rank.within(group)));
            }
            Op::Send { x } => self.exchange.send(self.rank, self.rank.downstream(), self.read(x)),
            Op::Receive { out } => self.write(out, self.exchange.receive(self.rank.upstream(), self.rank)?),
            Op::Prefetch { .. } => {}
            Op::Picture(op) => self.picture_op(op)?,
            Op::AddRmsNorm { a, b, norm, sum, out } => {
                self.run(&Op::Add { a, b, out: sum })?;
                self.run(&Op::RmsNorm { x: sum, norm, out })?;
            }
            Op::NormRopeKvWrite { q, k, v, norms, store } => {
                for (x, norm) in zip([q, k], norms.into_iter().flatten()) {
                    self.run(&Op::RmsNorm { x, norm, out: x })?;
                }
                self.run(&Op::Rope { q, k, head_width: self.heads(store).width })?;
                self.run(&Op::KvWrite { k, v, store })?;
            }
            Op::MatmulSwiGlu { x, weight, out } => {
                let product: Matrix = self.read(x).iter().map(|row| self.project(row, weight, 0)).collect();
                self.write(out, swiglu(&product));
            }
            Op::GroupedMatmulSwiGlu { x, counts, weight, out } => {
                self.write(out, swiglu(&self.grouped(x, counts, weight)));
            }
        }
        Ok(())
    }

    pub(super) fn read(&self, id: ValueId) -> Matrix {
        let numbers = &self.state.arena[place(self.plan, id, self.extent)];
        numbers.chunks(self.plan.value(id).width).map(<[f32]>::to_vec).collect()
    }

    /// Rows that are left out are padding or unspecified, and become zeros.
    pub(super) fn write(&mut self, id: ValueId, rows: Matrix) {
        assert!(rows.iter().all(|row| row.len() == self.plan.value(id).width), "{:?}", self.plan.value(id));
        let numbers = &mut self.state.arena[place(self.plan, id, self.extent)];
        for (to, from) in zip(numbers, rows.into_iter().flatten().chain(repeat(0.0))) {
            *to = from;
        }
    }

    pub(super) fn rows(&self, id: WeightId, matrix: usize) -> impl Iterator<Item = &[f32]> {
        let weight = &self.program.weights[id.index()];
        self.state.weights[id.index()].chunks(weight.columns()).skip(matrix * weight.rows()).take(weight.rows())
    }

    fn project(&self, row: &[f32], weight: WeightId, matrix: usize) -> Vec<f32> {
        self.rows(weight, matrix).map(|weights| dot(row, weights)).collect()
    }

    fn grouped(&self, x: ValueId, counts: ValueId, weight: WeightId) -> Matrix {
        let counts = self.read(counts).concat();
        let experts = counts.iter().enumerate().flat_map(|(expert, &count)| vec![expert; count as usize]);
        zip(self.read(x), experts).map(|(row, expert)| self.project(&row, weight, expert)).collect()
    }

    pub(super) fn norm(&self, mut x: Matrix, norm: Norm) -> Matrix {
        let gain = &self.state.weights[norm.gain.index()];
        for run in x.iter_mut().flat_map(|row| row.chunks_mut(gain.len())) {
            let root_mean_square = (dot(run, run) / gain.len() as f32 + norm.epsilon).sqrt();
            for (x, gain) in zip(run, gain) {
                *x = *x / root_mean_square * gain;
            }
        }
        x
    }

    fn rotate(&self, mut x: Matrix, head_width: usize) -> Matrix {
        let rope = &self.plan.rope;
        for (row, coordinates) in zip(&mut x, self.step.coordinates()) {
            for head in row.chunks_mut(head_width) {
                turn(&mut head[..rope.width()], rope.at(coordinates));
            }
        }
        x
    }

    fn heads(&self, store: StoreId) -> Heads {
        self.program.stores[store.index()].paged().expect("attention has a paged store")
    }

    fn attend(&self, q: &Matrix, store: StoreId) -> Result<Matrix> {
        let heads = self.heads(store);
        let size = heads.width;
        let heads_per_kv = heads.group();
        let block_size = self.state.block_size;
        let stores = self.state.stores.lock();
        // A draft model rests while its guesses fail, and what it has missed is anything.
        let may_skip = self.plan.purpose != Purpose::Step && self.plan.inputs.is_empty();
        let missed = may_skip.then(|| [(); 2].map(|()| vec![0.0; heads.kv * size]));
        let spread = self.program.spread;
        let mut out = Matrix::new();
        for span in &self.step.spans {
            let slot = |at: usize| self.step.table(span)[at / block_size].index() * block_size + at % block_size;
            let held = (0..span.end()).filter(|&at| spread.holds(at));
            let history: Option<Vec<_>> =
                held.map(|at| stores.cache.get(&(store, slot(at))).or(missed.as_ref())).collect();
            let history = history.ok_or_else(|| Error::Fault("attention read a slot that was never written".into()))?;
            for (row, position) in zip(span.rows.clone(), span.position..) {
                let heads = q[row].chunks(size).enumerate().flat_map(|(head, query)| {
                    let columns = head / heads_per_kv * size..(head / heads_per_kv + 1) * size;
                    let score = |[k, _]: &&[Vec<f32>; 2]| dot(query, &k[columns.clone()]) / (size as f32).sqrt();
                    let scores: Vec<f32> = history[..spread.held(position + 1)].iter().map(score).collect();
                    let mut mix = vec![0.0; size];
                    for (share, [_, v]) in zip(softmax(&scores), &history) {
                        accumulate(&mut mix, share, &v[columns.clone()]);
                    }
                    let total: f64 = scores.iter().map(|&score| f64::from(score).exp()).sum();
                    mix.extend((spread != Spread::NONE).then_some(total.ln() as f32));
                    mix
                });
                out.push(heads.collect());
            }
        }
        Ok(out)
    }
}

/// Turns each column of the first half together with its peer in the second.
pub(super) fn turn(columns: &mut [f32], angles: impl Iterator<Item = (f32, f32)>) {
    let (first, second) = columns.split_at_mut(columns.len() / 2);
    for ((a, b), (cos, sin)) in zip(first, second).zip(angles) {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    }
}

pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    zip(a, b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

pub(super) fn accumulate(total: &mut [f32], factor: f32, row: &[f32]) {
    for (total, x) in zip(total, row) {
        *total += factor * x;
    }
}

fn sum(terms: &[Matrix]) -> Matrix {
    let mut total = terms[0].clone();
    for term in &terms[1..] {
        for (total, row) in zip(&mut total, term) {
            accumulate(total, 1.0, row);
        }
    }
    total
}

pub(super) fn softmax(row: &[f32]) -> Vec<f32> {
    let largest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f32 = row.iter().map(|x| (x - largest).exp()).sum();
    row.iter().map(|x| (x - largest).exp() / total).collect()
}

pub(super) fn activate(activation: Activation, x: f32) -> f32 {
    match activation {
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::Silu => x / (1.0 + (-x).exp()),
    }
}

fn gated(x: &Matrix, gate: &Matrix, activation: Activation) -> Matrix {
    let product = |(x, &gate): (&f32, &f32)| x * activate(activation, gate);
    zip(x, gate).map(|(x, gate)| zip(x, gate.iter().cycle()).map(product).collect()).collect()
}

fn swiglu(x: &Matrix) -> Matrix {
    let gated = |(&gate, up): (&f32, &f32)| activate(Activation::Silu, gate) * up;
    x.iter().map(|row| zip(row, &row[row.len() / 2..]).map(gated).collect()).collect()
}

fn route(logits: &[f32], count: usize, renormalise: bool) -> (Vec<f32>, Vec<f32>) {
    let mut ranked: Vec<_> = softmax(logits).into_iter().enumerate().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    ranked.truncate(count);
    let total = if renormalise { ranked.iter().map(|(_, share)| share).sum() } else { 1.0 };
    ranked.iter().map(|&(expert, share)| (expert as f32, share / total)).unzip()
}

fn dispatch(x: &Matrix, experts: &Matrix, held: Range<usize>) -> [Matrix; 3] {
    let mut rows = Matrix::new();
    let mut counts = Vec::new();
    let mut places: Matrix = experts.iter().map(|choices| vec![-1.0; choices.len()]).collect();
    for expert in held {
        let first = rows.len();
        for (token, choices) in experts.iter().enumerate() {
            if let Some(choice) = choices.iter().position(|&chosen| chosen == expert as f32) {
                places[token][choice] = rows.len() as f32;
                rows.push(x[token].clone());
            }
        }
        counts.push((rows.len() - first) as f32);
    }
    [rows, places, vec![counts]]
}

fn collect(kind: Collective, all: &[Matrix], rank: usize) -> Matrix {
    let rows = all[0].len();
    match kind {
        Collective::AllReduce => sum(all),
        Collective::ReduceScatter => {
            sum(all).into_iter().skip(rank * rows / all.len()).take(rows / all.len()).collect()
        }
        Collective::MergeAttention { head_width } => {
            let heads = all[0].first().map_or(0, Vec::len) / (head_width + 1) / all.len();
            let merge = |row: usize, head: usize| {
                let parts = all.iter().map(|matrix| &matrix[row][head * (head_width + 1)..][..=head_width]);
                let totals: Vec<f32> = parts.clone().map(|part| part[head_width]).collect();
                let mut mix = vec![0.0; head_width];
                for (share, part) in zip(softmax(&totals), parts) {
                    accumulate(&mut mix, share, part);
                }
                mix
            };
            (0..rows)
                .map(|row| (rank * heads..(rank + 1) * heads).flat_map(|head| merge(row, head)).collect())
                .collect()
        }
        Collective::AllGather => all.concat(),
        Collective::AllGatherColumns => {
            (0..rows).map(|row| all.iter().flat_map(|matrix| matrix[row].clone()).collect()).collect()
        }
    }
}
