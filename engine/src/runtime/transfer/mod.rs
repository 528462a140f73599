//! Prefill apart from decode, between engines that know of each other only through their clients.
//!
//! The engine that computes a prompt exports its bundle to the host's memory at once, and answers with a handover. A
//! router passes that on to another engine, which fetches the bundle once it has given the request its blocks.

mod dock;
mod identity;
mod notary;
#[cfg(any(test, feature = "internals"))]
pub(crate) mod rehearsal;
mod wire;

use std::net::SocketAddr;

use jumar_actors::Request;
use jumar_devices::{Rank, StoreTypes};

pub(super) use self::dock::Dock;
pub(super) use self::identity::ModelId;
use self::notary::Notary;
pub(super) use self::wire::Bundle;
use super::switchboard::Switchboard;
use super::{Runtime, cluster};
use crate::{Error, Handover, Result, Secret, Transfer, TransferSettings};

/// What an engine needs to turn a request's [`Transfer`] into the scheduler's.
pub(super) struct Transfers {
    notary: Notary,
    /// By replica: where its bundles wait. Empty unless this engine hands over.
    addresses: Vec<SocketAddr>,
    takes_over: bool,
}

/// What the ranks of all hosts have told one another.
pub(super) struct Roster {
    /// Of their pages, in words.
    types: String,
    /// As in [`Transfers`].
    addresses: Vec<SocketAddr>,
}

/// Refuses settings under which no transfer could succeed. It needs nothing to be loaded.
pub(crate) fn check(settings: &TransferSettings) -> Result<()> {
    let TransferSettings { hands_over, address, .. } = *settings;
    let has_key = !settings.key.as_ref().is_none_or(Secret::is_blank);
    let is_local = address.to_canonical().is_loopback();
    let fault = if settings.lifetime.is_zero() || settings.stall_timeout.is_zero() {
        "--kv-transfer-lifetime and --kv-transfer-timeout must be above 0".to_owned()
    } else if hands_over && address.is_unspecified() {
        format!("kv_ip is where decoders are sent, so it must be one of this host's addresses, and not {address}")
    } else if hands_over && !is_local && !has_key {
        format!(
            "a client could send a decoder anywhere, so none dials {address} without a key; set JUMAR_CLUSTER_KEY to \
             the same secret on every server. The API key cannot stand in for it, since clients know that"
        )
    } else {
        if !has_key {
            tracing::warn!("JUMAR_CLUSTER_KEY is not set, so transfers keep to loopback and bypass the prefix cache");
        } else if hands_over && is_local {
            tracing::warn!("Only decoders on this host can fetch from {address}; give kv_ip in --kv-transfer-config");
        }
        return Ok(());
    };
    Err(Error::Startup(fault))
}

/// Has every rank say where its bundles wait and what they are made of, if the engine has transfers.
pub(super) fn enrol(board: &Switchboard, rank: Rank, types: StoreTypes) -> Result<()> {
    let Some(dock) = &board.dock else { return Ok(()) };
    let types = format!("{types:?}");
    let everyone = board.gather("transfers", rank, &(types.clone(), dock.address))?;
    if everyone.iter().any(|(other, _)| *other != types) {
        return Err(Error::Startup("transfers need one type of cache on all ranks; give --kv-cache-dtype".to_owned()));
    }
    let by_replica = everyone.into_iter().step_by(board.topology.ranks_per_replica());
    let served = by_replica.skip(board.served.start).take(board.served.len());
    dock.roster.get_or_init(|| Roster { types, addresses: served.filter_map(|(_, address)| address).collect() });
    Ok(())
}

impl Transfers {
    pub(super) fn new(settings: &TransferSettings, model_id: ModelId, dock: &Dock) -> Self {
        let roster = dock.roster.get().expect("the ranks have enrolled");
        let engine_id = cluster::digest(&format!("{} {}", model_id.text, roster.types));
        let addresses = roster.addresses.clone();
        let notary = Notary::new(settings.key.as_ref(), engine_id, model_id.sight);
        Self { notary, addresses, takes_over: settings.takes_over }
    }
}

impl Runtime {
    /// Gives requests that are about to be submitted together their parts in a transfer.
    ///
    /// One handover serves them all, so if there is one they are also given one `replica`.
    pub(crate) fn arrange(
        &self,
        transfer: &Transfer,
        requests: &mut [Request],
        replica: &mut Option<usize>,
    ) -> Result<Option<Handover>> {
        let lacks = |role: &str| {
            let problem = format!("needs a server that has the role {role} or kv_both in --kv-transfer-config");
            Error::invalid("kv_transfer_params", problem)
        };
        match transfer {
            Transfer::HandOver => {
                let transfers = self.transfers.as_ref().filter(|transfers| !transfers.addresses.is_empty());
                let Transfers { notary, addresses, .. } = transfers.ok_or_else(|| lacks("kv_producer"))?;
                let handover = notary.issue(addresses[*replica.get_or_insert_with(|| self.place(&requests[0]))]);
                for request in requests {
                    request.terms.transfer =
                        Some(jumar_actors::Transfer::HandOver(notary.bundle_key(&handover, request)));
                }
                Ok(Some(handover))
            }
            Transfer::TakeOver(handover) => {
                let transfers = self.transfers.as_ref().filter(|transfers| transfers.takes_over);
                let Transfers { notary, .. } = transfers.ok_or_else(|| lacks("kv_consumer"))?;
                let mut refusal = None;
                for request in requests {
                    let claim = notary.claim(handover, request).inspect_err(|&reason| refusal = Some(reason));
                    request.terms.transfer =
                        Some(claim.map_or(jumar_actors::Transfer::Declined, jumar_actors::Transfer::TakeOver));
                }
                if let Some(reason) = refusal {
                    tracing::warn!("A prompt is computed here, since its kv_transfer_params cannot be used: {reason}");
                }
                Ok(None)
            }
        }
    }
}
