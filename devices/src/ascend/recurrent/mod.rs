//! The recurrent layers of hybrid models: a causal convolution, and the gated delta rule with its state in f32.
//!
//! Short spans go to CANN's own delta rule where that keeps f32. All else is composed of general operators, which
//! pick their rows and slots by lists that the host makes for each step. Nothing is ever masked by a product with zero
//! but a span's own numbers, so a NaN stays within its sequence.

mod algebra;
mod chunks;
mod constants;
mod convolution;
mod delta;
mod lists;
mod pool;
mod schedule;
mod sizes;
mod tokens;

use self::algebra::Algebra;
use self::constants::Constants;
use self::convolution::Convolution;
use self::delta::{DeltaRule, Terms, stock_operator};
use self::pool::Pool;
use self::schedule::{Limits, Schedule, Windows};
pub use self::sizes::{Sizes, reserved_bytes};
use super::cann::{Buffer, DataType, Pinned, Prepared, Queue, Stream, Tensor, Workspace};
use super::family::Family;
use super::model::Model;
use super::weights::{Constant, Uploader};
use crate::{DeltaHeads, Input, Plan, Result, Shape, Step, StoreId};

/// The slots of all recurrent layers, and what their ops work with. Those run on the main stream alone.
pub struct Recurrent {
    family: &'static Family,
    sizes: Sizes,
    limits: Limits,
    /// For each store that has slots, its layer.
    layers: Vec<usize>,
    /// For each plan, whether it has recurrent ops.
    has_work: Vec<bool>,
    convolutions: Pool,
    states: Pool,
    constants: Constants,
    _constants: Vec<Constant>,
    lists: Buffer,
    scratch: Buffer,
    /// Of the step or the recording that is being queued.
    schedule: Schedule,
}

impl Recurrent {
    /// Allocates that many of the scheduler's slots, and all that steps need.
    pub fn new(model: &Model, sizes: Sizes, uploader: &mut Uploader, slots: usize) -> Result<Self> {
        let context = &uploader.context();
        let mut owned = Vec::new();
        let constants = Constants::new(sizes.heads, |dims, numbers| {
            let constant = uploader.floats(dims, numbers, "a constant")?;
            owned.push(constant.clone());
            Ok(constant.tensor)
        })?;
        let mut stores_before = 0;
        let layers = model.program.stores.iter().map(|store| {
            let layer = stores_before / 2;
            stores_before += usize::from(store.state().is_some());
            layer
        });
        let has_work = |plan: &Plan| plan.nodes.iter().any(|node| node.op.inputs().contains(&Input::States));
        let limits = sizes.limits(slots, false);
        let mut recurrent = Self {
            family: model.family,
            sizes,
            limits,
            layers: layers.collect(),
            has_work: model.program.plans.iter().map(has_work).collect(),
            convolutions: Pool::new(uploader, slots, sizes.layers, model.float(), &sizes.convolution_dims())?,
            states: Pool::new(uploader, slots, sizes.layers, DataType::F32, &sizes.delta_dims())?,
            constants,
            _constants: owned,
            lists: Buffer::new(context, limits.list_bytes(sizes.rows), "the recurrent layers' indices")?,
            scratch: Buffer::new(context, sizes.scratch_bytes(model.family)?, "the recurrent layers' scratch")?,
            schedule: Schedule::default(),
        };
        if model.family.delta_rule && model.float() == DataType::BF16 {
            let stock = Prepared::new(context.api(), &recurrent.trial_call());
            if let Err(refusal) = &stock {
                tracing::debug!("The delta rule is composed, since CANN's own refuses f32 states: {refusal}");
            }
            recurrent.limits = sizes.limits(slots, stock.is_ok());
        }
        Ok(recurrent)
    }

    /// CANN's operator for one row. Nothing but its first phase tells whether this release takes an f32 state.
    fn trial_call(&self) -> impl super::cann::Operator {
        let DeltaHeads { key, value, key_width, value_width } = self.sizes.heads;
        let mut algebra = self.algebra(None);
        let mut row = |dtype, heads, width| algebra.fresh(dtype, &[1, heads, 1, width]);
        let terms = Terms {
            queries: row(DataType::BF16, key, key_width),
            keys: row(DataType::BF16, key, key_width),
            values: row(DataType::BF16, value, value_width),
            log_decay: row(DataType::F32, value, 1),
            strength: row(DataType::BF16, value, 1),
        };
        let out = row(DataType::BF16, value, value_width);
        let [lengths, slots] = [(); 2].map(|()| row(DataType::I32, 1, 1).flat());
        stock_operator(terms, self.states.layer(0), lengths, slots, out)
    }

    /// The pools of the convolutions and of the delta rules, and how many rows a slot has in each.
    pub fn pools(&self) -> (Vec<Constant>, usize) {
        (vec![self.convolutions.states.clone(), self.states.states.clone()], self.sizes.layers)
    }

    /// The pinned memory that [`Self::upload`] needs.
    pub fn list_bytes(&self) -> usize {
        self.lists.bytes()
    }

    /// Decides how the ops will run `step`. For a recording, that is a step without spans.
    pub fn schedule(&mut self, step: &Step, shape: Shape) -> Result<()> {
        let has_work = self.has_work[shape.plan.index()];
        self.schedule = if has_work { Schedule::new(step, shape, &self.limits)? } else { Schedule::default() };
        Ok(())
    }

    /// Queues what must come before the scheduled step.
    ///
    /// # Safety
    /// `host` must be neither used nor dropped until the stream has passed the copy from it.
    pub unsafe fn upload(&self, host: &mut Pinned, main: &Stream) -> Result<()> {
        let host = &mut host.bytes_mut()[..self.schedule.lists.bytes()];
        self.schedule.lists.write(host);
        // SAFETY: the caller's promise.
        unsafe { main.upload(host, self.lists.address()) }?;
        self.schedule.copies.iter().try_for_each(|&slots| self.states.copy(main, slots))
    }

    /// Queues an [`Op::Convolve`](crate::Op::Convolve). If it is `recorded`, it serves any step of this shape.
    pub fn convolve(
        &self,
        queue: &mut Queue,
        [x, taps]: [Tensor; 2],
        store: StoreId,
        out: Tensor,
        recorded: bool,
    ) -> Result<()> {
        let mut windows = self.schedule.windows;
        if recorded {
            windows = Windows { spans: windows.from.len, saves: windows.to.len, ..windows };
        }
        let pool = self.convolutions.layer(self.layers[store.index()]);
        Convolution { x, taps, pool, lists: self.lists.address(), out }.run(&mut self.algebra(Some(queue)), windows)
    }

    /// Queues an [`Op::DeltaRule`](crate::Op::DeltaRule). It can be recorded only in a decode step.
    pub fn delta_rule(
        &self,
        queue: &mut Queue,
        inputs: [Tensor; 3],
        [rate, bias]: [Tensor; 2],
        store: StoreId,
        out: Tensor,
    ) -> Result<()> {
        let rule = DeltaRule {
            heads: self.sizes.heads,
            inputs,
            rate,
            bias,
            pool: self.states.layer(self.layers[store.index()]),
            constants: &self.constants,
            lists: self.lists.address(),
            out,
        };
        rule.run(&mut self.algebra(Some(queue)), &self.schedule)
    }

    fn algebra<'a>(&self, queue: Option<&'a mut Queue>) -> Algebra<'a> {
        let scratch = Workspace { address: self.scratch.address(), bytes: self.scratch.bytes() };
        Algebra::new(self.family, queue, self.constants.half, scratch)
    }
}
