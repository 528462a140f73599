//! Chooses a replica for a request: the one that has its prefix cached, unless that one is clearly busier.
//!
//! It does not ask the BlockManagers, which may be on other hosts, but remembers where it sent each prefix. A wrong
//! memory costs a prefill and nothing else.

use std::hash::{DefaultHasher, Hash, Hasher};

use jumar_actors::{Request, blocks};
use jumar_devices::sampling::Tokens;

/// Remembered prefixes, of a block each beyond the one before. At 128 tokens a block, that is 33 million tokens.
const SLOTS: usize = 1 << 18;

pub(super) struct Balancer {
    block_size: usize,
    /// A prefix's hash and its replica, at the hash's low bits. Empty where there is nothing to choose or to reuse.
    homes: Vec<(u64, usize)>,
    /// Rotates the choice among replicas that are equally loaded.
    turn: usize,
}

impl Balancer {
    pub(super) fn new(replicas: usize, block_size: usize, prefix_caching: bool) -> Self {
        let slots = if replicas > 1 && prefix_caching { SLOTS } else { 0 };
        Self { block_size, homes: vec![(0, 0); slots], turn: 0 }
    }

    /// `loads` are the live sequences of each replica.
    pub(super) fn choose(&mut self, request: &Request, loads: &[usize]) -> usize {
        self.turn += 1;
        let in_turn = (0..loads.len()).map(|offset| (self.turn + offset) % loads.len());
        let idlest = in_turn.min_by_key(|&replica| loads[replica]).unwrap_or(0);
        if self.homes.is_empty() {
            return idlest;
        }

        let mut hasher = DefaultHasher::new();
        request.terms.realm().hash(&mut hasher);
        let tokens = Tokens::new(request.prompt.clone());
        let keys = blocks::keys(&tokens, &request.pictures, self.block_size, 0..tokens.end() / self.block_size);
        let hashes = keys.map(|key| {
            key.hash(&mut hasher);
            hasher.finish()
        });
        let hashes: Vec<u64> = hashes.collect();
        let home = hashes.iter().rev().find_map(|&hash| {
            let (remembered, replica) = self.homes[hash as usize % SLOTS];
            (remembered == hash).then_some(replica)
        });
        let chosen = home.filter(|&home| !is_clearly_busier(loads[home], loads[idlest])).unwrap_or(idlest);
        for hash in hashes {
            self.homes[hash as usize % SLOTS] = (hash, chosen);
        }
        chosen
    }
}

/// A few more sequences hardly slow a decode step, so the gap must be large both in number and in proportion.
fn is_clearly_busier(load: usize, least: usize) -> bool {
    load > least + least / 4 + 8
}

#[cfg(test)]
mod tests {
    use jumar_actors::Salt;
    use jumar_devices::sampling::Params;
    use jumar_devices::{Digest, Picture, Placed};

    use super::*;

    fn request(prompt: &[u32], salt: Option<Salt>) -> Request {
        let mut request = Request::plain(prompt.iter().copied(), Params::default(), 1);
        request.terms.cache_salt = salt;
        request
    }

    #[test]
    fn a_request_follows_its_longest_prefix_unless_that_replica_is_clearly_busier() {
        let mut balancer = Balancer::new(3, 2, true);
        assert_eq!(balancer.choose(&request(&[1, 2, 3, 4], None), &[1, 0, 1]), 1);
        assert_eq!(balancer.choose(&request(&[1, 2, 9], None), &[0, 8, 1]), 1);
        assert_eq!(balancer.choose(&request(&[1, 2, 5, 6], None), &[1, 9, 0]), 2);
        assert_eq!(balancer.choose(&request(&[1, 2, 3, 4, 5], None), &[0, 3, 3]), 1);
        assert_eq!(balancer.choose(&request(&[1, 2, 3, 4, 5], Some(Salt([1; 32]))), &[0, 3, 3]), 0);
    }

    #[test]
    fn a_request_follows_its_picture_and_no_other() {
        let showing = |number: u8| {
            let picture = Picture { digest: Digest([number; 32]), width: 2, height: 1, tile: 1, frames: Vec::new() };
            Request { pictures: [Placed { position: 0, picture: picture.into() }].into(), ..request(&[9, 9, 1], None) }
        };
        let mut balancer = Balancer::new(2, 2, true);
        assert_eq!(balancer.choose(&showing(1), &[1, 0]), 1);
        assert_eq!([1, 2].map(|number| balancer.choose(&showing(number), &[0, 3])), [1, 0]);
    }

    #[test]
    fn idle_replicas_take_turns() {
        let mut balancer = Balancer::new(3, 2, false);
        assert_eq!([(); 4].map(|()| balancer.choose(&request(&[1, 2], None), &[0, 0, 0])), [1, 2, 0, 1]);
    }
}
