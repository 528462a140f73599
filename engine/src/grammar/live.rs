//! Finds the grammars that are in use, so that the prompts and the requests which have the same one compile it once.
//!
//! It keeps none alive, so it needs no bound of its own.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::Grammar;

#[derive(Default)]
pub(super) struct Live {
    hasher: RandomState,
    by_hash: Mutex<HashMap<u64, Weak<Grammar>>>,
}

impl Live {
    /// The grammar whose source is `text`.
    pub fn find(&self, text: &str) -> Option<Arc<Grammar>> {
        let hash = self.hasher.hash_one(text);
        let found = self.by_hash().get(&hash)?.upgrade();
        found.filter(|grammar| grammar.text == text)
    }

    pub fn share(&self, grammar: Grammar) -> Arc<Grammar> {
        let hash = self.hasher.hash_one(&grammar.text);
        let grammar = Arc::new(grammar);
        let mut by_hash = self.by_hash();
        by_hash.retain(|_, known| known.strong_count() > 0);
        by_hash.insert(hash, Arc::downgrade(&grammar));
        grammar
    }

    fn by_hash(&self) -> MutexGuard<'_, HashMap<u64, Weak<Grammar>>> {
        self.by_hash.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
