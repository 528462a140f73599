//! Where a replica's bundles wait in the host's memory until they are fetched, once, or are given up.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use jumar_devices::Digest;

use crate::{DepotStats, Time};

/// Bundles of any type, each under a label. If room is short, the oldest gives way.
pub struct Depot<T> {
    capacity: usize,
    lifetime: Duration,
    /// In their order of arrival.
    bundles: BTreeMap<u64, Stored<T>>,
    /// Only looked up, never iterated, so its order cannot affect a run.
    arrivals: HashMap<Digest, u64>,
    stats: DepotStats,
}

struct Stored<T> {
    label: Digest,
    bundle: T,
    bytes: usize,
    expires: Time,
}

impl<T> Depot<T> {
    /// It holds up to `capacity` bytes, and each bundle for up to `lifetime`.
    pub fn new(capacity: usize, lifetime: Duration) -> Self {
        Self { capacity, lifetime, bundles: BTreeMap::new(), arrivals: HashMap::new(), stats: DepotStats::default() }
    }

    /// What it holds now, and what became of the others.
    pub fn stats(&self) -> DepotStats {
        self.stats
    }

    /// Stores a bundle in place of any with its label. Returns false if it is larger than the whole depot.
    pub fn put(&mut self, label: Digest, bundle: T, bytes: usize, now: Time) -> bool {
        self.stats.offered += 1;
        self.stats.dropped += u64::from(self.remove(&label).is_some());
        if bytes > self.capacity {
            self.stats.dropped += 1;
            return false;
        }
        while self.stats.bytes + bytes > self.capacity {
            self.drop_oldest();
        }
        self.stats.bytes += bytes;
        self.arrivals.insert(label, self.stats.offered);
        self.bundles
            .insert(self.stats.offered, Stored { label, bundle, bytes, expires: now.saturating_add(self.lifetime) });
        true
    }

    /// Hands a bundle out.
    pub fn take(&mut self, label: &Digest) -> Option<T> {
        self.remove(label).inspect(|_| self.stats.fetched += 1)
    }

    /// Gives up the bundles whose time is over.
    pub fn expire(&mut self, now: Time) {
        while self.bundles.first_key_value().is_some_and(|(_, oldest)| oldest.expires <= now) {
            self.drop_oldest();
        }
    }

    fn drop_oldest(&mut self) {
        let (_, &Stored { label, .. }) = self.bundles.first_key_value().expect("bytes are counted only for bundles");
        self.remove(&label);
        self.stats.dropped += 1;
    }

    fn remove(&mut self, label: &Digest) -> Option<T> {
        let stored = self.bundles.remove(&self.arrivals.remove(label)?)?;
        self.stats.bytes -= stored.bytes;
        Some(stored.bundle)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn depot_with(sizes: &[usize]) -> Depot<u8> {
        let mut depot = Depot::new(10, 5 * SECOND);
        for (number, &bytes) in (0..).zip(sizes) {
            assert_eq!(depot.put(Digest([number; 32]), number, bytes, SECOND * u32::from(number)), bytes <= 10);
        }
        depot
    }

    fn take_all(depot: &mut Depot<u8>) -> Vec<u8> {
        (0..9).filter_map(|number| depot.take(&Digest([number; 32]))).collect()
    }

    #[test]
    fn the_oldest_bundles_make_room_but_not_for_one_that_could_never_fit() {
        let mut depot = depot_with(&[3, 3, 4, 6, 11]);
        assert_eq!(depot.stats(), DepotStats { bytes: 10, offered: 5, fetched: 0, dropped: 3 });
        assert_eq!(take_all(&mut depot), [2, 3]);
    }

    #[test]
    fn a_bundle_is_handed_out_once_and_only_in_its_time() {
        let mut depot = depot_with(&[1, 1, 1]);
        depot.expire(6 * SECOND);
        assert_eq!([(); 2].map(|()| take_all(&mut depot)), [vec![2], vec![]]);
        assert_eq!(depot.stats(), DepotStats { bytes: 0, offered: 3, fetched: 1, dropped: 2 });
    }
}
