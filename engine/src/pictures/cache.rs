//! Resized pictures, by a digest of what they were made from. A conversation brings all its pictures in every turn.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use jumar_devices::{Digest, Picture};

pub(super) struct Cache {
    most_bytes: usize,
    bytes: usize,
    /// Each with its key in `by_use`.
    pictures: HashMap<Digest, (Arc<Picture>, u64)>,
    by_use: BTreeMap<u64, Digest>,
    uses: u64,
}

/// The memory of a picture's pixels.
pub(crate) fn bytes_of(picture: &Picture) -> usize {
    picture.frames.iter().map(|frame| frame.len()).sum()
}

impl Cache {
    pub fn new(most_bytes: usize) -> Self {
        Self { most_bytes, bytes: 0, pictures: HashMap::new(), by_use: BTreeMap::new(), uses: 0 }
    }

    pub fn get(&mut self, key: Digest) -> Option<Arc<Picture>> {
        let picture = self.remove(key)?;
        self.insert(key, picture.clone());
        Some(picture)
    }

    /// Makes room by dropping those that were used longest ago.
    pub fn insert(&mut self, key: Digest, picture: Arc<Picture>) {
        let Some(room) = self.most_bytes.checked_sub(bytes_of(&picture)) else { return };
        self.remove(key);
        while let Some((_, &oldest)) = self.by_use.first_key_value().filter(|_| self.bytes > room) {
            self.remove(oldest);
        }
        self.uses += 1;
        self.bytes += bytes_of(&picture);
        self.by_use.insert(self.uses, key);
        self.pictures.insert(key, (picture, self.uses));
    }

    fn remove(&mut self, key: Digest) -> Option<Arc<Picture>> {
        let (picture, used) = self.pictures.remove(&key)?;
        self.by_use.remove(&used);
        self.bytes -= bytes_of(&picture);
        Some(picture)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_give_way_but_not_to_one_that_could_never_fit() {
        let key = |number: u8| Digest([number; 32]);
        let picture = |bytes: usize| {
            Arc::new(Picture { digest: key(0), width: 1, height: 1, tile: 1, frames: vec![vec![0; bytes].into()] })
        };
        let mut cache = Cache::new(10);
        cache.insert(key(1), picture(5));
        cache.insert(key(2), picture(5));
        cache.get(key(1));
        cache.insert(key(3), picture(4));
        cache.insert(key(4), picture(11));
        assert_eq!([1, 2, 3, 4].map(|number| cache.get(key(number)).is_some()), [true, false, true, false]);
    }
}
