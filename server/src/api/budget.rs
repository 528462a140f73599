//! One budget for the memory of all requests, from the first byte of a body to the last byte of its reply.

use std::cell::Cell;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use hyper::StatusCode;

use super::{ApiError, Result};

/// A request that holds no more than this is small. Large ones leave an eighth of the budget to the small.
const SMALL: usize = 1 << 20;

/// The memory that requests may hold together.
pub struct Budget {
    limit: usize,
    /// The most that one request may hold.
    share: usize,
    held: AtomicUsize,
}

impl Budget {
    /// One request may hold half of `limit`, and at least `least_share`.
    pub fn new(limit: usize, least_share: usize) -> Arc<Self> {
        Arc::new(Self { limit, share: least_share.max(limit / 2), held: AtomicUsize::new(0) })
    }

    /// The account of a new request.
    pub fn hold(self: &Arc<Self>) -> Hold {
        Hold { budget: Arc::clone(self), bytes: Cell::new(0), running: false }
    }
}

/// What one request holds. Dropping it gives that back.
pub struct Hold {
    budget: Arc<Budget>,
    bytes: Cell<usize>,
    /// A small request that has been submitted is never refused, as only so many run at once.
    running: bool,
}

impl Hold {
    /// What it holds.
    pub fn bytes(&self) -> usize {
        self.bytes.get()
    }

    /// Counts more bytes, or refuses the request.
    pub fn grow(&self, more: usize) -> Result<()> {
        let Budget { limit, share, ref held } = *self.budget;
        let own = self.bytes().saturating_add(more);
        if own > share {
            let message = format!(
                "the request and its reply need more than the {share} bytes that one may hold (--max-total-body-bytes); \
                 ask for less at once, or stream the reply"
            );
            return Err(ApiError::bad_request(message));
        }
        self.bytes.set(own);
        let all = held.fetch_add(more, Relaxed) + more;
        let most = match own {
            ..=SMALL if self.running => usize::MAX,
            ..=SMALL => limit,
            _ => limit - limit / 8,
        };
        // A request that is allowed on its own must be able to get in.
        if all > most.max(own) {
            let message = format!("requests hold the server's limit of {limit} bytes (--max-total-body-bytes)");
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message));
        }
        Ok(())
    }

    /// Counts this many bytes from now on.
    pub fn set(&self, bytes: usize) -> Result<()> {
        match self.bytes().checked_sub(bytes) {
            Some(less) => {
                self.bytes.set(bytes);
                self.budget.held.fetch_sub(less, Relaxed);
                Ok(())
            }
            None => self.grow(bytes - self.bytes()),
        }
    }

    /// Moves what it holds to a new account.
    pub fn take(&self) -> Self {
        Self { budget: Arc::clone(&self.budget), bytes: Cell::new(self.bytes.take()), running: self.running }
    }

    /// Notes that the request has been submitted.
    pub fn run(&mut self) {
        self.running = true;
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.budget.held.fetch_sub(self.bytes(), Relaxed);
    }
}

/// The bytes of a body or a reply, which count until they are dropped.
pub struct Held {
    /// What has been written.
    pub bytes: Vec<u8>,
    /// The account of their request.
    pub hold: Hold,
}

impl Held {
    /// No bytes yet.
    pub fn new(hold: Hold) -> Self {
        Self { bytes: Vec::new(), hold }
    }

    /// Appends bytes, or refuses the request.
    pub fn extend(&mut self, more: &[u8]) -> Result<()> {
        self.hold.grow(more.len())?;
        self.bytes.extend_from_slice(more);
        Ok(())
    }
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl io::Write for Held {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.extend(bytes).map(|()| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(outcome: Result<()>) -> u16 {
        outcome.map_or_else(|error| error.response().status().as_u16(), |()| 200)
    }

    #[test]
    fn large_requests_leave_room_for_small_ones() {
        let budget = Budget::new(16 * SMALL, 0);
        let [first, second, third, small] = [(); 4].map(|()| budget.hold());
        assert_eq!(status(first.grow(8 * SMALL + 1)), 400);
        assert_eq!([first.grow(8 * SMALL), second.grow(6 * SMALL)].map(status), [200, 200]);
        assert_eq!(status(third.grow(SMALL + 1)), 429);
        drop(third);
        assert_eq!(status(small.grow(SMALL)), 200);
        first.set(0).unwrap();
        assert_eq!(status(budget.hold().grow(6 * SMALL)), 200);
    }

    #[test]
    fn a_small_request_that_runs_is_never_refused() {
        let budget = Budget::new(10, 100);
        let mut running = budget.hold();
        let other = budget.hold();
        assert_eq!(status(other.grow(50)), 200);
        running.run();
        assert_eq!([running.grow(1), budget.hold().grow(1)].map(status), [200, 429]);
    }
}
