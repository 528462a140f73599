//! The gated delta rule: from a step's rows to its terms, and the states out of the pool and back.

use super::algebra::Algebra;
use super::chunks::Chunks;
use super::constants::Constants;
use super::lists::{List, Pick};
use super::schedule::{Form, Group, Schedule, StockCall, Wave};
use super::tokens::Tokens;
use crate::ascend::cann::operators::{RecurrentGatedDeltaRule, Sigmoid};
use crate::ascend::cann::{Address, DataType, Tensor};
use crate::{DeltaHeads, Result};

/// One layer's delta rule.
pub struct DeltaRule<'a> {
    pub heads: DeltaHeads,
    /// `qkv`, `a` and `b`.
    pub inputs: [Tensor; 3],
    /// For each value head, `-exp(log_rate)`.
    pub rate: Tensor,
    pub bias: Tensor,
    /// `[slots, value heads, value width, key width]`.
    pub pool: Tensor,
    pub constants: &'a Constants,
    /// The step's lists.
    pub lists: Address,
    pub out: Tensor,
}

/// What the rule needs of some stretches of rows, each as `[stretches, heads, rows, width]`.
#[derive(Clone, Copy)]
pub struct Terms {
    /// Normalised and scaled.
    pub queries: Tensor,
    /// Normalised.
    pub keys: Tensor,
    pub values: Tensor,
    /// The logarithm of the share of the state that a row keeps. It is always f32.
    pub log_decay: Tensor,
    /// How strongly a row writes.
    pub strength: Tensor,
}

/// A [`Form`] at work on the stretches of one wave.
pub trait Recurrence {
    /// Takes `states` through one stretch each.
    fn advance(&self, algebra: &mut Algebra, states: Tensor, stretches: std::ops::Range<usize>) -> Result<()>;

    /// The results, in the shape of the values, once every stretch has been advanced through.
    fn results(&self, algebra: &mut Algebra) -> Result<Tensor>;
}

impl DeltaRule<'_> {
    pub fn run(&self, algebra: &mut Algebra, schedule: &Schedule) -> Result<()> {
        for call in &schedule.stock_calls {
            algebra.scope(|algebra| self.call_stock(algebra, call))?;
        }
        for group in &schedule.groups {
            algebra.scope(|algebra| self.compose(algebra, group))?;
        }
        if schedule.padding.is_empty() {
            return Ok(());
        }
        algebra.copy(self.constants.zero, self.out.narrowed(0, schedule.padding.clone()))
    }

    fn call_stock(&self, algebra: &mut Algebra, call: &StockCall) -> Result<()> {
        let terms = self.terms(algebra, &call.rows, 1, self.out.dtype)?;
        let out = self.room(algebra, &call.rows);
        algebra.launch(stock_operator(terms, self.pool, self.indices(call.lengths), self.indices(call.slots), out))?;
        self.deliver(algebra, &call.rows, out)
    }

    fn compose(&self, algebra: &mut Algebra, group: &Group) -> Result<()> {
        let states = algebra.select(self.pool, self.indices(group.from))?;
        for wave in &group.waves {
            algebra.scope(|algebra| {
                let terms = self.terms(algebra, &wave.rows, group.form.rows(), DataType::F32)?;
                match group.form {
                    Form::Tokens => {
                        let tokens = Tokens::new(algebra, terms)?;
                        self.run_wave(algebra, wave, states, &tokens)
                    }
                    Form::Chunks => {
                        let counted = wave.counted.at(self.lists, DataType::F32);
                        let chunks = Chunks::new(algebra, terms, counted, self.constants)?;
                        self.run_wave(algebra, wave, states, &chunks)
                    }
                }
            })?;
        }
        Ok(())
    }

    fn run_wave(&self, algebra: &mut Algebra, wave: &Wave, states: Tensor, form: &dyn Recurrence) -> Result<()> {
        for round in &wave.rounds {
            let advancing = states.narrowed(0, 0..round.stretches.len());
            algebra.scope(|algebra| form.advance(algebra, advancing, round.stretches.clone()))?;
            let Some((saved, slots)) = &round.saves else { continue };
            algebra.scope(|algebra| {
                let saved = self.picked(algebra, states, saved)?;
                algebra.put(self.pool, self.indices(*slots), saved)
            })?;
        }
        let by_row = form.results(algebra)?.swapped(1, 2);
        let out = self.room(algebra, &wave.rows);
        algebra.copy(by_row, out.reshaped(&by_row.shape()))?;
        self.deliver(algebra, &wave.rows, out)
    }

    /// The terms of `rows` in stretches of `length`.
    fn terms(&self, algebra: &mut Algebra, rows: &Pick, length: usize, dtype: DataType) -> Result<Terms> {
        let heads = self.heads;
        let [qkv, a, b] = self.inputs;
        let qkv = self.picked(algebra, qkv, rows)?;
        let a = self.picked(algebra, a, rows)?;
        let b = self.picked(algebra, b, rows)?;
        let by_head = |x: Tensor, width: usize| x.unflattened(1, width).unflattened(0, length).swapped(1, 2);

        let key_columns = heads.key * heads.key_width;
        let mut normalised = |first: usize, gain: Tensor| {
            let x = algebra.dense(by_head(qkv.narrowed(1, first..first + key_columns), heads.key_width), dtype)?;
            algebra.norm(x, gain, DeltaHeads::EPSILON / heads.key_width as f32)
        };
        let queries = normalised(0, self.constants.query_gain)?;
        let keys = normalised(key_columns, self.constants.key_gain)?;
        let values = by_head(qkv.narrowed(1, 2 * key_columns..heads.channels()), heads.value_width);
        let values = algebra.dense(values, dtype)?;

        let log_decay = algebra.dense(by_head(a, 1), DataType::F32)?;
        algebra.add(log_decay, self.bias.reshaped(&[heads.value, 1, 1]))?;
        algebra.softplus(log_decay)?;
        algebra.scale(log_decay, self.rate.reshaped(&[heads.value, 1, 1]))?;

        let strength = algebra.dense(by_head(b, 1), dtype)?;
        algebra.launch(Sigmoid { this: strength, out: strength })?;
        Ok(Terms { queries, keys, values, log_decay, strength })
    }

    fn indices(&self, list: List) -> Tensor {
        list.at(self.lists, DataType::I32)
    }

    fn picked(&self, algebra: &mut Algebra, x: Tensor, rows: &Pick) -> Result<Tensor> {
        match rows {
            Pick::Run(rows) => Ok(x.narrowed(0, rows.clone())),
            Pick::Listed(rows) => algebra.select(x, self.indices(*rows)),
        }
    }

    /// Where to write the results of `rows`, before they are delivered.
    fn room(&self, algebra: &mut Algebra, rows: &Pick) -> Tensor {
        match rows {
            Pick::Run(rows) => self.out.narrowed(0, rows.clone()),
            Pick::Listed(rows) => algebra.fresh(self.out.dtype, &[rows.len, self.out.size(1)]),
        }
    }

    /// A repeated row neither decays nor writes, so it has the result of the row that it repeats.
    fn deliver(&self, algebra: &mut Algebra, rows: &Pick, results: Tensor) -> Result<()> {
        match rows {
            Pick::Run(_) => Ok(()),
            Pick::Listed(rows) => algebra.put(self.out, self.indices(*rows), results),
        }
    }
}

/// CANN's operator, for `terms` in stretches of one row.
pub fn stock_operator(
    terms: Terms,
    pool: Tensor,
    lengths: Tensor,
    slots: Tensor,
    out: Tensor,
) -> RecurrentGatedDeltaRule {
    let [query, key, value] =
        [terms.queries, terms.keys, terms.values].map(|x| x.reshaped(&[x.size(0), x.size(1), x.size(3)]));
    let [beta, g] = [terms.strength, terms.log_decay].map(|x| x.reshaped(&[x.size(0), x.size(1)]));
    RecurrentGatedDeltaRule {
        query,
        key,
        value,
        beta,
        state_ref: pool,
        actual_seq_lengths: lengths,
        ssm_state_indices: slots,
        g: Some(g),
        gk: None,
        num_accepted_tokens: None,
        scale_value: 1.0,
        out: out.reshaped(&value.shape()),
    }
}
