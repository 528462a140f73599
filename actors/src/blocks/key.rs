//! What makes two prefixes the same: their [`Realm`], and the [`BlockKey`] of each of their blocks in turn.
//!
//! Whatever else comes to change a block's keys and values must join one of the two. The prefix index and the choice of
//! a replica both go by them.

use std::ops::Range;
use std::sync::Arc;

use jumar_devices::sampling::Tokens;
use jumar_devices::{Digest, Placed, TokenId};
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

use crate::Salt;

/// What all the blocks of a sequence depend on. Sequences share blocks only within one realm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Realm {
    /// The caller's cache salt.
    pub salt: Option<Salt>,
    /// The content of the adapter that changes the model's weights.
    pub adapter: Option<Digest>,
}

/// What one block holds. A clone is cheap.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BlockKey {
    tokens: Arc<[TokenId]>,
    /// The pictures that begin in it, by their offsets. One that began earlier is known from the blocks before.
    pictures: Vec<(usize, Digest)>,
}

/// The keys of some of a sequence's blocks, which must be full.
pub fn keys(
    tokens: &Tokens,
    pictures: &[Placed],
    block_size: usize,
    blocks: Range<usize>,
) -> impl Iterator<Item = BlockKey> {
    blocks.map(move |block| {
        let positions = block * block_size..(block + 1) * block_size;
        let beginning = |placed: &Placed| Some((placed.position.checked_sub(positions.start)?, placed.picture.digest));
        let pictures = Placed::within(pictures, &positions).iter().filter_map(beginning).collect();
        BlockKey { tokens: tokens.slice(positions).into(), pictures }
    })
}

impl Realm {
    /// Names the realm's empty prefix, alike in every process.
    pub fn digest(&self) -> Digest {
        let mut context = Context::new(&SHA256);
        context.update(b"realm");
        for part in [self.salt.map(|salt| salt.0), self.adapter.map(|adapter| adapter.0)] {
            context.update(&[u8::from(part.is_some())]);
            context.update(&part.unwrap_or_default());
        }
        Digest::new(context.finish())
    }
}

impl BlockKey {
    /// The block's tokens.
    pub fn tokens(&self) -> &[TokenId] {
        &self.tokens
    }

    /// Names the prefix that ends with this block, alike in every process. `before` names the one that it follows.
    pub fn digest(&self, before: Digest) -> Digest {
        let mut bytes = Vec::with_capacity(size_of::<u64>() + size_of_val(&*self.tokens));
        bytes.extend((self.tokens.len() as u64).to_le_bytes());
        bytes.extend(self.tokens.iter().flat_map(|token| token.to_le_bytes()));
        for (offset, picture) in &self.pictures {
            bytes.extend((*offset as u64).to_le_bytes());
            bytes.extend(picture.0);
        }
        let mut context = Context::new(&SHA256);
        for part in [&b"block"[..], &before.0, &bytes] {
            context.update(part);
        }
        Digest::new(context.finish())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::testing::placed;

    /// The names of the prefixes of three blocks of 4 equal tokens.
    fn names(realm: Realm, pictures: &[Placed]) -> Vec<Digest> {
        let tokens = Tokens::new([7; 12].into());
        let extend = |prefix: &mut Digest, key: BlockKey| {
            *prefix = key.digest(*prefix);
            Some(*prefix)
        };
        keys(&tokens, pictures, 4, 0..3).scan(realm.digest(), extend).collect()
    }

    #[test]
    fn prefixes_part_at_the_block_in_which_their_pictures_first_differ() {
        let shared = |other: &[Placed]| {
            let [own, other] = [&[placed(5, 4, 1)], other].map(|pictures| names(Realm::default(), pictures));
            own.iter().zip(&other).filter(|(own, other)| own == other).count()
        };
        assert_eq!(shared(&[placed(5, 4, 1)]), 3);
        assert_eq!(shared(&[placed(5, 4, 1), placed(10, 2, 1)]), 2);
        assert_eq!(shared(&[placed(5, 4, 2)]), 1, "another picture");
        assert_eq!(shared(&[placed(6, 4, 1)]), 1, "the same one elsewhere");
        assert_eq!(shared(&[]), 1, "text with the same ids");
    }

    #[test]
    fn no_two_realms_name_a_prefix_alike() {
        let parts = [None, Some([0; 32]), Some([1; 32])];
        let realms = parts
            .iter()
            .flat_map(|salt| parts.iter().map(|adapter| Realm { salt: salt.map(Salt), adapter: adapter.map(Digest) }));
        let all: BTreeSet<Digest> = realms.flat_map(|realm| names(realm, &[])).collect();
        assert_eq!(all.len(), 27);
    }
}
