//! The responses that the server remembers, within a limit on their memory.
//!
//! Each holds its whole conversation, so none depends on another, and the oldest can always be forgotten.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use hyper::StatusCode;
use serde_json::json;

use crate::api::error::excerpt;
use crate::api::{self, ApiError, Response, Result};

/// What the id of every response starts with.
const PREFIX: &str = "resp_";
/// What a text takes beside its bytes, in its allocation and in the lists that lead to it.
const OVERHEAD: usize = 128;

/// The responses that can be retrieved and continued.
pub struct Store {
    /// 0 if the store is off.
    limit: usize,
    shelf: Mutex<Shelf>,
}

#[derive(Default)]
struct Shelf {
    /// By id, each with its key in `ages`.
    responses: HashMap<String, (u64, Arc<Stored>)>,
    /// The ids, oldest first.
    ages: BTreeMap<u64, String>,
    bytes: usize,
}

/// A response that has ended.
pub(super) struct Stored {
    /// As its client got it.
    pub body: Bytes,
    /// The JSON of every item that led to it.
    pub input: Vec<Arc<str>>,
    /// The JSON of its own items.
    pub output: Vec<Arc<str>>,
}

impl Stored {
    /// Items that responses share count for each of them.
    fn bytes(&self) -> usize {
        let items = self.input.iter().chain(&self.output).map(|item| item.len());
        items.chain([self.body.len()]).map(|bytes| bytes + OVERHEAD).sum()
    }
}

impl Store {
    /// A store of at most `limit` bytes.
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, shelf: Mutex::default() })
    }

    /// The answer to `GET /v1/responses/ID`.
    pub fn retrieve(&self, id: &str) -> Result<Response> {
        Ok(api::whole("application/json", self.find(id)?.body.clone()))
    }

    /// The answer to `DELETE /v1/responses/ID`.
    pub fn delete(&self, id: &str) -> Result<Response> {
        self.shelf().remove(id).ok_or_else(|| self.missing(id))?;
        Ok(api::json(&json!({"id": id, "object": "response", "deleted": true})))
    }

    pub(super) fn is_on(&self) -> bool {
        self.limit > 0
    }

    pub(super) fn find(&self, id: &str) -> Result<Arc<Stored>> {
        self.shelf().responses.get(id).map(|(_, stored)| Arc::clone(stored)).ok_or_else(|| self.missing(id))
    }

    /// The JSON of the output item that [`item_id`] named.
    pub(super) fn find_item(&self, id: &str) -> Result<Arc<str>> {
        let item = || {
            let (secret, index) = id.split_once('_')?.1.split_once('_')?;
            self.find(&format!("{PREFIX}{secret}")).ok()?.output.get(index.parse::<usize>().ok()?).cloned()
        };
        item().ok_or_else(|| self.missing(id))
    }

    /// Remembers a response in place of the oldest ones, unless it is larger than the whole store.
    pub(super) fn insert(&self, id: &str, stored: Stored) {
        let bytes = stored.bytes();
        let Some(room) = self.limit.checked_sub(bytes) else {
            tracing::warn!("a response of {bytes} bytes is too large to be stored; see --response-store-bytes");
            return;
        };
        let mut shelf = self.shelf();
        while shelf.bytes > room
            && let Some((_, oldest)) = shelf.ages.pop_first()
        {
            shelf.remove(&oldest);
        }
        let age = shelf.ages.last_key_value().map_or(0, |(newest, _)| newest + 1);
        shelf.ages.insert(age, id.to_owned());
        shelf.responses.insert(id.to_owned(), (age, Arc::new(stored)));
        shelf.bytes += bytes;
    }

    fn missing(&self, id: &str) -> ApiError {
        let cause = if self.is_on() {
            "it was never stored, was deleted, or has made room for newer ones (--response-store-bytes)"
        } else {
            "this server stores no responses; send the whole conversation with `store: false`, or start the server \
             with --response-store-bytes"
        };
        ApiError::new(StatusCode::NOT_FOUND, format!("{:?} is not known: {cause}", excerpt(id)))
    }

    fn shelf(&self) -> MutexGuard<'_, Shelf> {
        self.shelf.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Shelf {
    fn remove(&mut self, id: &str) -> Option<()> {
        let (age, stored) = self.responses.remove(id)?;
        self.ages.remove(&age);
        self.bytes -= stored.bytes();
        Some(())
    }
}

/// The id of a new response. Whoever knows it can read the conversation, so nobody may be able to guess it.
pub(super) fn new_id() -> String {
    let secret = ring::rand::generate(&ring::rand::SystemRandom::new()).expect("the system has randomness");
    format!("{PREFIX}{:032x}", u128::from_ne_bytes(secret.expose()))
}

/// The id of an item of this `kind` in a response's output, which leads back to it.
pub(super) fn item_id(kind: &str, response: &str, index: usize) -> String {
    format!("{kind}_{}_{index}", response.trim_start_matches(PREFIX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_make_room_and_one_that_is_too_large_evicts_nothing() {
        let store = Store::new(3 * 1000);
        let add = |id: &str, bytes: usize| {
            store.insert(id, Stored { body: vec![0; bytes - OVERHEAD].into(), input: Vec::new(), output: Vec::new() });
            String::from_iter(store.shelf().ages.values().cloned())
        };
        assert_eq!(["a", "b", "c", "d"].map(|id| add(id, 1000)), ["a", "ab", "abc", "bcd"]);
        assert_eq!(add("e", 3001), "bcd");
        assert!(store.delete("d").is_ok() && store.delete("d").is_err());
        assert_eq!([add("f", 1000), add("g", 2000)], ["bcf", "fg"]);
        assert!(store.find("c").is_err() && store.find("f").is_ok());
    }
}
