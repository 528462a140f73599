//! ATB's operations for a program's paged stores.

use std::rc::Rc;
use std::sync::Arc;

use super::Site;
use crate::ascend::atb::{self, Kind, Operation, RawTensor, Shim};
use crate::ascend::cann::{Context, Tensor};
use crate::{Heads, Program, Result, Store, StoreId};

/// Those for calls outside a graph. A call that is captured gets one of its own.
pub struct Operations {
    /// By [`Kind`], for each of the program's kinds of heads.
    uncaptured: Vec<(Heads, Vec<Operation>)>,
    context: Rc<atb::Context>,
    stores: Vec<Store>,
}

impl Operations {
    /// Creates one of each kind.
    pub fn new(shim: &'static Shim, program: &Program, device: &Arc<Context>) -> Result<Self> {
        let context = atb::Context::new(shim, device)?;
        let kinds = [Kind::Write, Kind::Decode, Kind::Mixed, Kind::Uncached];
        let of_each_kind = |heads: Heads| {
            Ok((heads, kinds.iter().map(|&kind| Operation::new(&context, kind, heads)).collect::<Result<_>>()?))
        };
        let uncaptured = Heads::distinct(&program.stores).into_iter().map(of_each_kind).collect::<Result<_>>()?;
        Ok(Self { uncaptured, context, stores: program.stores.clone() })
    }

    /// Those of a store.
    pub fn heads(&self, store: StoreId) -> Heads {
        self.stores[store.index()].paged().expect("attention has a paged store")
    }

    /// Stores the rows of `k` and `v` in their `slots`.
    pub fn write(&self, site: Site, [k, v]: [Tensor; 2], slots: Tensor, store: StoreId) -> Result<()> {
        let cache = site.cache.store(store);
        let [k, v, slots] = [k, v, slots].map(RawTensor::device);
        let [keys, values] = cache.map(RawTensor::tiled);
        self.launch(site, (Kind::Write, store), &[k, v, keys, values, slots], &cache.map(RawTensor::tiled))
    }

    /// Queues an operation of that kind, for that store's heads.
    pub fn launch(
        &self,
        site: Site,
        (kind, store): (Kind, StoreId),
        inputs: &[RawTensor],
        outputs: &[RawTensor],
    ) -> Result<()> {
        let heads = self.heads(store);
        let Some(captured) = site.captured else {
            let (_, operations) = self.uncaptured.iter().find(|(own, _)| *own == heads).expect("all heads have some");
            return operations[kind as usize].launch(site.queue, inputs, outputs);
        };
        let operation = Operation::new(&self.context, kind, heads)?;
        let outcome = operation.launch(site.queue, inputs, outputs);
        captured.operations.push(operation);
        outcome
    }
}
