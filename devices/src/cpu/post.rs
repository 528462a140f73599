//! Rows that one rank copies out for another: for the next stage, or for a replica in another process.
//!
//! A sender never waits, so a stage goes on to its next step at once. The steps in flight bound what is on its way.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use super::arena::Values;
use super::exchange;
use super::workers::Pool;
use crate::simd::Level;
use crate::{Collective, Courier, Error, Group, Parcel, Rank, Rendezvous, Result, Topology, ValueId};

/// What waits for the ranks of this process.
#[derive(Default)]
pub(super) struct Post {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// By sender and receiver, oldest first.
    parcels: BTreeMap<(Rank, Rank), VecDeque<Vec<f32>>>,
    /// The ranks that have failed or stopped.
    gone: BTreeSet<Rank>,
}

impl Post {
    pub(super) fn deliver(&self, Parcel { from, to, numbers }: Parcel) {
        self.lock().parcels.entry((from, to)).or_default().push_back(numbers);
        self.changed.notify_all();
    }

    /// Ends every wait by `rank` and for it, now or later.
    pub(super) fn dismiss(&self, rank: Rank) {
        self.lock().gone.insert(rank);
        self.changed.notify_all();
    }

    fn take(&self, from: Rank, to: Rank) -> Option<Vec<f32>> {
        let may_come = |state: &mut State| {
            !state.gone.contains(&from)
                && !state.gone.contains(&to)
                && state.parcels.get(&(from, to)).is_none_or(VecDeque::is_empty)
        };
        let mut state = self.changed.wait_while(self.lock(), may_come).unwrap_or_else(PoisonError::into_inner);
        state.parcels.get_mut(&(from, to))?.pop_front()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One rank's use of the [`Post`].
pub(super) struct Postbox {
    post: Arc<Post>,
    rank: Rank,
    topology: Topology,
    /// For its peers in other processes.
    couriers: BTreeMap<Rank, Courier>,
}

impl Postbox {
    pub(super) fn new(post: Arc<Post>, topology: &Topology, rank: Rank, rendezvous: &dyn Rendezvous) -> Result<Self> {
        let mut couriers = BTreeMap::new();
        let peers = topology.groups(rank).flat_map(|group| topology.members(rank, group));
        for peer in peers.filter(|&peer| !topology.is_local(peer)) {
            let unreachable = || Error::Fault(format!("there is no way to the host of {peer}"));
            couriers.insert(peer, rendezvous.courier(peer).ok_or_else(unreachable)?);
        }
        Ok(Self { post, rank, topology: topology.clone(), couriers })
    }

    /// Whether some rank of the group is in another process, so that its memory cannot be read.
    pub(super) fn carries(&self, group: Group) -> bool {
        !self.couriers.is_empty() && self.topology.members(self.rank, group).any(|peer| !self.topology.is_local(peer))
    }

    pub(super) fn send_downstream(&self, numbers: &[f32]) {
        self.send(self.rank.downstream(), numbers);
    }

    pub(super) fn receive_from_upstream(&self, numbers: &mut [f32]) -> Result<()> {
        numbers.copy_from_slice(&self.receive(self.rank.upstream(), numbers.len())?);
        Ok(())
    }

    /// Runs a collective from `x` into `out`, to the same bits as within one process.
    ///
    /// # Safety
    /// Nothing else uses `out`, or writes `x`, meanwhile.
    pub(super) unsafe fn exchange(
        &self,
        workers: (&Pool, Level),
        (kind, group): (Collective, Group),
        values: Values<'_>,
        [x, out]: [ValueId; 2],
    ) -> Result<()> {
        let peers = self.topology.members(self.rank, group);
        let own = values.all::<f32>(x);
        // Each rank is sent only the rows that it is to sum.
        let scatters = kind == Collective::ReduceScatter;
        let length = if scatters { own.len() / self.topology.size(group) } else { own.len() };
        for (number, peer) in peers.clone().enumerate() {
            self.send(peer, if scatters { &own[number * length..][..length] } else { own });
        }
        let parcels = peers.map(|peer| self.receive(peer, length)).collect::<Result<Vec<_>>>()?;
        let inputs: Vec<&[f32]> = parcels.iter().map(Vec::as_slice).collect();
        let kind = if scatters { Collective::AllReduce } else { kind };
        // SAFETY: the caller has `out` to itself.
        unsafe { exchange::combine(workers, kind, &inputs, self.rank.within(group), values, [x, out]) };
        Ok(())
    }

    pub(super) fn leave(&self) {
        self.post.dismiss(self.rank);
    }

    fn send(&self, to: Rank, numbers: &[f32]) {
        let parcel = Parcel { from: self.rank, to, numbers: numbers.to_vec() };
        match self.couriers.get(&to) {
            Some(courier) => courier(parcel),
            None => self.post.deliver(parcel),
        }
    }

    fn receive(&self, from: Rank, length: usize) -> Result<Vec<f32>> {
        match self.post.take(from, self.rank) {
            Some(numbers) if numbers.len() == length => Ok(numbers),
            Some(numbers) => Err(Error::Fault(format!("{from} sent {} numbers instead of {length}", numbers.len()))),
            None => Err(Error::Fault(format!("{from} has failed or stopped, so this rank gave up waiting for it"))),
        }
    }
}
