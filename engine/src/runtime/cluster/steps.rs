//! A step as it goes to the hosts of a replica's later stages.
//!
//! A sequence's sampling parameters may be long lists. They travel once, with its first step, and are then found by
//! its sampler.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use jumar_actors::Launch;
use jumar_devices::sampling::Params;
use jumar_devices::{Adapter, Digest, SamplerId, Step};
use serde::{Deserialize, Serialize};

use super::adapters::Received;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Shipment {
    step: Arc<Step>,
    launch: Launch,
    /// Of the samplers that the step starts.
    params: Vec<(SamplerId, Arc<Params>)>,
    /// Each span that has an adapter, by its number.
    adapters: Vec<(usize, Digest)>,
}

/// What a host remembers of the shipments that it has had.
pub(super) type KnownParams = BTreeMap<SamplerId, Arc<Params>>;

impl Shipment {
    pub(in crate::runtime) fn new(step: &Arc<Step>, launch: Launch) -> Self {
        let started = step.spans.iter().map(|span| &span.sampling).filter(|sampling| sampling.history.is_some());
        let params = started.map(|sampling| (sampling.sampler, sampling.params.clone())).collect();
        let spans = step.spans.iter().enumerate();
        let adapters = spans.filter_map(|(index, span)| Some((index, span.adapter.as_ref()?.digest))).collect();
        Self { step: step.clone(), launch, params, adapters }
    }

    pub(super) fn adapters(&self) -> impl Iterator<Item = &Arc<Adapter>> {
        self.step.spans.iter().filter_map(|span| span.adapter.as_ref())
    }

    /// Gives the spans of a shipment that has arrived their adapters again.
    pub(super) fn attach(&mut self, received: &Received) -> io::Result<()> {
        let spans = &mut Arc::make_mut(&mut self.step).spans;
        for &(index, digest) in &self.adapters {
            let span = spans.get_mut(index).ok_or_else(|| io::Error::other("it gave an adapter to no span"))?;
            span.adapter = received.get(Some(digest))?;
        }
        Ok(())
    }

    /// None if the step uses a sampler that was never started.
    pub(super) fn unpack(self, known: &mut KnownParams) -> Option<(Arc<Step>, Launch)> {
        let Self { mut step, launch, params, .. } = self;
        known.extend(params);
        for span in &mut Arc::make_mut(&mut step).spans {
            span.sampling.params = known.get(&span.sampling.sampler)?.clone();
        }
        Some((step, launch))
    }
}
