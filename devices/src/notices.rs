//! The [`Rendezvous`] of ranks within one process.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::{Error, Rendezvous, Result};

/// A notice board in memory.
#[derive(Debug)]
pub struct Notices {
    board: Mutex<Board>,
    changed: Condvar,
    patience: Duration,
}

#[derive(Debug, Default)]
struct Board {
    notices: BTreeMap<String, Vec<u8>>,
    closed: Option<String>,
}

impl Notices {
    /// An empty board, on which a fetch waits for at most `patience`.
    pub fn new(patience: Duration) -> Self {
        Self { board: Mutex::default(), changed: Condvar::new(), patience }
    }

    /// Fails every fetch of a notice that is not there yet, now and later.
    pub fn close(&self, reason: &str) {
        self.change(|board| _ = board.closed.get_or_insert_with(|| reason.to_owned()));
    }

    fn change(&self, change: impl FnOnce(&mut Board)) {
        change(&mut self.board.lock().unwrap_or_else(PoisonError::into_inner));
        self.changed.notify_all();
    }
}

impl Rendezvous for Notices {
    fn publish(&self, key: &str, notice: Vec<u8>) {
        self.change(|board| drop(board.notices.insert(key.to_owned(), notice)));
    }

    fn fetch(&self, key: &str) -> Result<Vec<u8>> {
        let board = self.board.lock().unwrap_or_else(PoisonError::into_inner);
        let missing = |board: &mut Board| board.closed.is_none() && !board.notices.contains_key(key);
        let (board, _) =
            self.changed.wait_timeout_while(board, self.patience, missing).unwrap_or_else(PoisonError::into_inner);
        board.notices.get(key).cloned().ok_or_else(|| {
            let late = || format!("no rank sent `{key}` within {} s", self.patience.as_secs());
            Error::Fault(board.closed.clone().unwrap_or_else(late))
        })
    }
}
