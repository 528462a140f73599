//! Each op as calls of CANN's operators. The same code serves a step and a capture.

mod adapt;
mod experts;
mod matmul;
mod merge;
mod rope;

pub use self::rope::compose as compose_rope;
use super::adapters::Adapters;
use super::angles::Angles;
use super::attention::{Attend, Attention, Captured, Site};
use super::batch::Batch;
use super::cache::Cache;
use super::cann::operators::*;
use super::cann::{Communicator, DataType, Queue, Scalar, Tensor};
use super::feed::Feed;
use super::inputs::{Inputs, Vector};
use super::model::Model;
use super::pictures::Shelf;
use super::recurrent::Recurrent;
use crate::{Activation, Collective, Error, Extent, Group, Norm, Op, Plan, Resource, Result, StoreId, ValueId};

/// Queues the ops of one plan on one stream.
pub struct Launcher<'a> {
    /// The weights and the arena.
    pub model: &'a Model,
    /// The paged stores.
    pub cache: &'a Cache,
    /// The stores that have slots, if the program has any.
    pub recurrent: Option<&'a Recurrent>,
    /// The adapters' slots, if the program has any.
    pub adapters: Option<&'a Adapters>,
    /// The pictures, if the program has a tower.
    pub shelf: Option<&'a Shelf>,
    /// The step's inputs.
    pub inputs: &'a Inputs,
    /// Its tokens, as rows of the embedding tables.
    pub feed: &'a Feed,
    /// The angles of the plan's rope, if it rotates.
    pub angles: Option<&'a Angles>,
    /// The family's attention, if the program has any.
    pub attention: Option<&'a mut (dyn Attention + 'static)>,
    /// The groups that have more than this rank.
    pub groups: &'a [(Group, Communicator)],
    /// The stream.
    pub queue: &'a mut Queue,
    /// The step's lengths.
    pub batch: &'a Batch,
    /// The step's sizes.
    pub extent: Extent,
    /// Set while the stream is capturing.
    pub captured: Option<&'a mut Captured>,
}

impl<'a> Launcher<'a> {
    /// Queues one op.
    pub fn run(&mut self, op: &Op) -> Result<()> {
        let empty =
            |&(resource, _): &(Resource, _)| matches!(resource, Resource::Value(id) if self.value(id).elements() == 0);
        // Only a step without rows or outputs has empty values.
        if self.extent.rows.min(self.extent.outputs) == 0 && op.accesses().iter().any(empty) {
            return Ok(());
        }
        self.queue.recycle();
        self.lower(op).map_err(|error| Self::blame(op, error))
    }

    pub(super) fn blame(op: &Op, error: Error) -> Error {
        match error {
            Error::Fault(text) => Error::Fault(format!("in the op {}: {text}", op.name())),
            other => other,
        }
    }

    #[deny(clippy::wildcard_enum_match_arm)]
    fn lower(&mut self, op: &Op) -> Result<()> {
        let Self { model, extent, .. } = *self;
        let plan = self.plan();
        let at = |id| model.value(plan, id, extent);
        match *op {
            Op::Embed { table, first_token, out } => {
                let weight = model.weight(table)?.plain()?;
                let out = at(out);
                let first = first_token as usize;
                let window =
                    model.needs.windows.iter().take_while(|&window| *window != (first..first + weight.size(0) - 1));
                let indices = self.feed.rows(window.count(), out.size(0));
                self.queue.launch(Embedding { weight, indices, out })
            }
            Op::RmsNorm { x, norm, out } => self.norm(at(x), norm, at(out)),
            Op::Add { a, b, out } => self.add(at(a), at(b), at(out)),
            Op::Join { a, b, out } => {
                let middle = at(a).size(1);
                self.queue.launch(InplaceCopy { self_ref: at(out).narrowed(1, 0..middle), src: at(a) })?;
                self.queue.launch(InplaceCopy { self_ref: at(out).narrowed(1, middle..at(out).size(1)), src: at(b) })
            }
            Op::Matmul { x, weight, bias, ref outs } => {
                self.matmul(at(x), weight, bias, &outs.iter().map(|&out| at(out)).collect::<Vec<_>>())
            }
            Op::Adapt { x, weight, ref outs } => self.adapt(x, weight, outs),
            Op::Rope { q, k, head_width } => self.rope(at(q), at(k), head_width),
            Op::Convolve { x, taps, store, out } => {
                let taps = model.weight(taps)?.plain()?;
                self.recurrent()?.convolve(self.queue, [at(x), taps], store, at(out), self.captured.is_some())
            }
            Op::DeltaRule { qkv, a, b, decay, store, out } => {
                let decay = [model.weight(decay.log_rate)?.plain()?, model.weight(decay.bias)?.plain()?];
                self.recurrent()?.delta_rule(self.queue, [qkv, a, b].map(at), decay, store, at(out))
            }
            Op::Gate { x, gate, activation, out } => self.gate(at(x), at(gate), activation, at(out)),
            Op::KvWrite { k, v, store } => self.write(at(k), at(v), store),
            Op::Attention { q, store, out } => self.attend(at(q), store, at(out)),
            Op::SwiGlu { x, out } => self.swiglu(at(x), at(out)),
            Op::Select { x, out } => {
                let index = self.inputs.vector(Vector::Outputs, at(out).size(0));
                self.queue.launch(IndexSelect { this: at(x), dim: 0, index, out: at(out) })
            }
            Op::Route { logits, renormalise, experts, weights } => {
                self.route(at(logits), renormalise, at(experts), at(weights))
            }
            Op::Dispatch { x, experts, ref held, out, places, counts } => {
                self.dispatch(at(x), at(experts), held, at(out), at(places).flat(), at(counts).flat())
            }
            Op::GroupedMatmul { x, counts, weight, out } => {
                self.grouped_matmul(at(x), at(counts).flat(), weight, at(out))
            }
            Op::Combine { x, places, weights, out } => self.combine(at(x), at(places), at(weights), at(out)),
            Op::Collective { kind, group, x, out } => self.collective(kind, group, at(x), at(out)),
            Op::Send { x } => self.hand_over(Group::Downstream, at(x)).map(drop),
            Op::Receive { out } => {
                let sent = self.hand_over(Group::Upstream, at(out))?;
                self.queue.stream.copy(sent.address, at(out).address, sent.bytes())
            }
            Op::Prefetch { .. } => Ok(()),
            Op::Picture(op) => self.show(op),
            Op::AddRmsNorm { a, b, norm, sum, out } => {
                let gain = model.weight(norm.gain)?.plain()?;
                if gain.dtype == model.float() {
                    return self.add_norm([at(a), at(b)], gain, norm.epsilon, at(sum), at(out));
                }
                // Only the plain norm takes an f32 gain.
                self.add(at(a), at(b), at(sum))?;
                self.norm(at(sum), norm, at(out))
            }
            Op::NormRopeKvWrite { q, k, v, norms, store } => {
                for (x, norm) in [at(q), at(k)].into_iter().zip(norms.into_iter().flatten()) {
                    let normed = self.temporary_like(x)?;
                    self.norm(x, norm, normed)?;
                    self.queue.stream.copy(normed.address, x.address, x.bytes())?;
                }
                self.rope(at(q), at(k), self.by_head(at(k), store).size(2))?;
                self.write(at(k), at(v), store)
            }
            Op::MatmulSwiGlu { x, weight, out } => {
                let both = self.queue.temporary(model.float(), &[at(out).size(0), 2 * at(out).size(1)])?;
                self.matmul(at(x), weight, None, &[both])?;
                self.swiglu(both, at(out))
            }
            Op::GroupedMatmulSwiGlu { x, counts, weight, out } => {
                let both = self.queue.temporary(model.float(), &[at(out).size(0), 2 * at(out).size(1)])?;
                self.grouped_matmul(at(x), at(counts).flat(), weight, both)?;
                self.swiglu(both, at(out))
            }
        }
    }

    pub(super) fn plan(&self) -> &'a Plan {
        self.model.program.plan(self.batch.shape.plan)
    }

    pub(super) fn value(&self, id: ValueId) -> Tensor {
        self.model.value(self.plan(), id, self.extent)
    }

    fn temporary_like(&mut self, tensor: Tensor) -> Result<Tensor> {
        self.queue.temporary(tensor.dtype, &tensor.shape())
    }

    fn by_head(&self, x: Tensor, store: StoreId) -> Tensor {
        let heads = self.model.program.stores[store.index()].paged().expect("attention has a paged store");
        x.reshaped(&[x.size(0), x.size(1) / heads.width, heads.width])
    }

    fn norm(&mut self, x: Tensor, norm: Norm, out: Tensor) -> Result<()> {
        let gamma = self.model.weight(norm.gain)?.plain()?;
        let runs = [x.elements() / gamma.size(0), gamma.size(0)];
        let rstd_out = self.queue.temporary(DataType::F32, &[runs[0], 1])?;
        let x = x.reshaped(&runs);
        let y_out = out.reshaped(&runs);
        self.queue.launch(RmsNorm { x, gamma, epsilon: norm.epsilon.into(), y_out, rstd_out })
    }

    fn add_norm(&mut self, [a, b]: [Tensor; 2], gamma: Tensor, epsilon: f32, sum: Tensor, out: Tensor) -> Result<()> {
        let runs = [a.elements() / gamma.size(0), gamma.size(0)];
        let rstd_out = self.queue.temporary(DataType::F32, &[runs[0], 1])?;
        let [x1, x2, x_out, y_out] = [a, b, sum, out].map(|tensor| tensor.reshaped(&runs));
        self.queue.launch(AddRmsNorm { x1, x2, gamma, epsilon: epsilon.into(), y_out, rstd_out, x_out })
    }

    /// `b` has the shape of `a`, or is one row for all of its rows.
    pub(super) fn add(&mut self, a: Tensor, mut b: Tensor, out: Tensor) -> Result<()> {
        let Some(idle_gain) = &self.model.idle_gain else {
            return self.queue.launch(Add { this: a, other: b, alpha: Scalar(1), out });
        };
        // CANN lists no aclnnAdd for the 310P, so the sum comes from the fused norm, whose other result is dropped.
        if b.dims != a.dims {
            let repeated = self.temporary_like(a)?;
            self.queue.launch(InplaceCopy { self_ref: repeated, src: b })?;
            b = repeated;
        }
        let dropped = self.temporary_like(a)?;
        self.add_norm([a, b], idle_gain.tensor.narrowed(0, 0..a.size(1)), 1.0, out, dropped)
    }

    fn swiglu(&mut self, x: Tensor, out: Tensor) -> Result<()> {
        self.queue.launch(SwiGlu { x, dim: -1, out })
    }

    fn gate(&mut self, x: Tensor, gate: Tensor, activation: Activation, out: Tensor) -> Result<()> {
        let factor = self.temporary_like(gate)?;
        match activation {
            Activation::Sigmoid => self.queue.launch(Sigmoid { this: gate, out: factor }),
            Activation::Silu => self.queue.launch(Silu { this: gate, out: factor }),
        }?;
        self.queue.launch(Mul { this: x, other: factor, out })
    }

    fn recurrent(&self) -> Result<&'a Recurrent> {
        self.recurrent.ok_or_else(|| Error::Fault("the program has no recurrent state".into()))
    }

    fn attention(&mut self) -> Result<(&mut dyn Attention, Site<'_>)> {
        let attention =
            self.attention.as_deref_mut().ok_or_else(|| Error::Fault("the program has no KV cache".into()))?;
        Ok((
            attention,
            Site {
                queue: self.queue,
                cache: self.cache,
                inputs: self.inputs,
                batch: self.batch,
                captured: self.captured.as_deref_mut(),
            },
        ))
    }

    fn write(&mut self, k: Tensor, v: Tensor, store: StoreId) -> Result<()> {
        let [k, v] = [k, v].map(|x| self.by_head(x, store));
        let (attention, site) = self.attention()?;
        attention.write(site, k, v, store)
    }

    fn attend(&mut self, q: Tensor, store: StoreId, out: Tensor) -> Result<()> {
        let q = self.by_head(q, store);
        let call = Attend { q, out: out.reshaped(&[q.size(0), q.size(1), out.size(1) / q.size(1)]), store };
        let (attention, site) = self.attention()?;
        attention.attend(site, call)
    }

    /// Gives the sender's rows. The pair of ranks gathers them, and the receiver's own are dropped: the 310P has neither
    /// HcclSend nor HcclBroadcast, and nothing says that a graph can hold a send.
    fn hand_over(&mut self, pair: Group, own: Tensor) -> Result<Tensor> {
        let both = self.queue.temporary(own.dtype, &[2 * own.size(0), own.size(1)])?;
        self.collective(Collective::AllGather, pair, own, both)?;
        Ok(both.narrowed(0, 0..own.size(0)))
    }

    fn collective(&mut self, kind: Collective, group: Group, x: Tensor, out: Tensor) -> Result<()> {
        let Some((_, ranks)) = self.groups.iter().find(|joined| joined.0 == group) else {
            return self.queue.stream.copy(x.address, out.address, x.bytes());
        };
        match kind {
            Collective::AllReduce => ranks.all_reduce(x, out, &self.queue.stream),
            Collective::ReduceScatter => ranks.reduce_scatter(x, out, &self.queue.stream),
            Collective::AllGather => ranks.all_gather(x, out, &self.queue.stream),
            Collective::MergeAttention { head_width } => self.merge_attention(ranks, x, head_width, out),
            Collective::AllGatherColumns => {
                let rows = x.size(0);
                let width = x.size(1);
                let size = out.size(1) / x.size(1);
                let stacked = self.queue.temporary(x.dtype, &[size, rows, width])?;
                ranks.all_gather(x, stacked, &self.queue.stream)?;
                self.queue
                    .launch(InplaceCopy { self_ref: out.reshaped(&[rows, size, width]), src: stacked.swapped(0, 1) })
            }
        }
    }
}
