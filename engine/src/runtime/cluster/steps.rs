//! A step as it goes to the hosts of a replica's later stages.
//!
//! A sequence's sampling parameters may be long lists. They travel once, with its first step, and are then found by
//! its sampler.

use std::collections::BTreeMap;
use std::sync::Arc;

use jumar_actors::Launch;
use jumar_devices::sampling::Params;
use jumar_devices::{SamplerId, Step};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Shipment {
    step: Arc<Step>,
    launch: Launch,
    /// Of the samplers that the step starts.
    params: Vec<(SamplerId, Arc<Params>)>,
}

/// What a host remembers of the shipments that it has had.
pub(super) type KnownParams = BTreeMap<SamplerId, Arc<Params>>;

impl Shipment {
    pub(in crate::runtime) fn new(step: &Arc<Step>, launch: Launch) -> Self {
        let started = step.spans.iter().map(|span| &span.sampling).filter(|sampling| sampling.history.is_some());
        let params = started.map(|sampling| (sampling.sampler, sampling.params.clone())).collect();
        Self { step: step.clone(), launch, params }
    }

    /// None if the step uses a sampler that was never started.
    pub(super) fn unpack(self, known: &mut KnownParams) -> Option<(Arc<Step>, Launch)> {
        let Self { mut step, launch, params } = self;
        known.extend(params);
        for span in &mut Arc::make_mut(&mut step).spans {
            span.sampling.params = known.get(&span.sampling.sampler)?.clone();
        }
        Some((step, launch))
    }
}
