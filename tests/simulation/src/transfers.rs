//! What a seed decides of the second tier, and of the requests whose prompts another replica computes.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use fastrand::Rng;
use jumar_actors::blocks::TierSize;
use jumar_actors::{BundleKey, Claim, Request, Transfer};

use crate::deployment::{Deployment, pick};
use crate::scenario::Arrival;

/// How long a peer may take over a page: far above any queue of copies.
pub const PATIENCE: Duration = Duration::from_secs(2);

/// What each replica has beyond its devices.
#[derive(Debug)]
pub struct Beyond {
    pub tier: Option<TierSize>,
    pub depot_pages: usize,
    /// Of a bundle.
    pub lifetime: Duration,
    /// The longest that one copy takes. It may dwarf a step, or a step it.
    pub copy_nanos: u64,
}

impl Beyond {
    pub fn random(rng: &mut Rng, deployment: &Deployment) -> Self {
        let slot_bytes = if deployment.whole.has_state() { 3 } else { 0 };
        let tier = TierSize { bytes: pick(rng, [2, 8, 30, 1000, 1000]), block_bytes: 1, slot_bytes };
        Self {
            tier: rng.bool().then_some(tier),
            depot_pages: pick(rng, [10, 1000, 1000, 1000]),
            lifetime: Duration::from_millis(pick(rng, [1, 10_000, 10_000, 10_000])),
            copy_nanos: pick(rng, [1_000, 100_000, 1_000_000]),
        }
    }
}

/// In some runs, splits some requests as a router does. The second half may come too early, or name nothing of use.
pub fn split(rng: &mut Rng, deployment: &Deployment, arrivals: Vec<Arrival>) -> Vec<Arrival> {
    if deployment.pools() || rng.u8(..3) > 0 {
        return arrivals;
    }
    let trusted = rng.bool();
    let mut all = Vec::new();
    for (number, mut arrival) in (0..).zip(arrivals) {
        if rng.bool() {
            let key = BundleKey([number; 32]);
            let mut giver = arrival.clone();
            giver.replica = rng.usize(..deployment.topology.replicas);
            giver.request.terms.max_tokens = 1;
            giver.request.terms.transfer = Some(Transfer::HandOver(key));
            let claim = Claim { peer: SocketAddr::from((Ipv4Addr::LOCALHOST, giver.replica as u16)), key, trusted };
            arrival.request.terms.transfer =
                Some(if rng.u8(..12) == 0 { Transfer::Declined } else { Transfer::TakeOver(claim) });
            arrival.pause = Duration::from_millis(pick(rng, [1, 20, 500, 500]));
            all.push(giver);
        }
        all.push(arrival);
    }
    all
}

/// Whether a request names a peer who may be anybody.
pub fn is_suspect(request: &Request) -> bool {
    matches!(request.terms.transfer, Some(Transfer::TakeOver(claim)) if !claim.trusted)
}

pub fn hands_over(request: &Request) -> bool {
    matches!(request.terms.transfer, Some(Transfer::HandOver(_)))
}
