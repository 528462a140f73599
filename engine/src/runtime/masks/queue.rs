//! Which mask job runs next, and on which kind of thread.
//!
//! Each submission is charged for the processor time of its masks, and the one that owes least goes first. One that
//! keeps using more than its share of a core moves to the slow lane, whose threads give way to the steps.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use jumar_actors::{SubmissionId, Time};

/// A submission may use one part in this many of a core. A JSON schema takes a few parts in a hundred.
const CORE_PARTS: u32 = 10;
/// It may run this far ahead of its share, which is 50 ms of work: a grammar's first masks are its slowest.
const BURST: Duration = Duration::from_millis(500);
/// Debts end here, so that an old offender still gets turns beside a new one.
const MOST_DEBT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Lane {
    #[default]
    Quick,
    Slow,
}

/// What waits here is bounded by the sequences that have been admitted, which have one job at a time.
pub(super) struct Queue<T> {
    accounts: BTreeMap<SubmissionId, Account<T>>,
}

struct Account<T> {
    jobs: VecDeque<T>,
    running: usize,
    /// When its share will have paid for the time that it has used.
    paid_at: Time,
    lane: Lane,
}

impl<T> Account<T> {
    fn choose_lane(&mut self, now: Time) -> Lane {
        self.lane = if self.paid_at > now + BURST { Lane::Slow } else { Lane::Quick };
        self.lane
    }
}

impl<T> Queue<T> {
    pub(super) fn new() -> Self {
        Self { accounts: BTreeMap::new() }
    }

    /// Gives the lane that now has work.
    pub(super) fn push(&mut self, submission: SubmissionId, job: T, now: Time) -> Lane {
        let fresh = || Account { jobs: VecDeque::new(), running: 0, paid_at: now, lane: Lane::Quick };
        let account = self.accounts.entry(submission).or_insert_with(fresh);
        account.jobs.push_back(job);
        account.choose_lane(now)
    }

    /// The next job for one of a lane's `threads`. No submission gets more than half of those.
    pub(super) fn pop(&mut self, lane: Lane, threads: usize) -> Option<T> {
        let may_run = |account: &&mut Account<T>| {
            account.lane == lane && !account.jobs.is_empty() && account.running < threads.div_ceil(2)
        };
        let account = self.accounts.values_mut().filter(may_run).min_by_key(|account| account.paid_at)?;
        account.running += 1;
        account.jobs.pop_front()
    }

    /// Charges for a job that has run. Gives the submission's lane, if it has more jobs.
    pub(super) fn charge(&mut self, submission: SubmissionId, cost: Duration, now: Time) -> Option<Lane> {
        let account = self.accounts.get_mut(&submission).expect("an account with a running job is kept");
        account.running -= 1;
        account.paid_at = (account.paid_at.max(now) + cost * CORE_PARTS).min(now + MOST_DEBT);
        Some(account.choose_lane(now)).filter(|_| !account.jobs.is_empty())
    }

    /// Takes out the job that `is_unwanted`, if it still waits.
    pub(super) fn remove(&mut self, is_unwanted: impl Fn(&T) -> bool) -> Option<T> {
        self.accounts.values_mut().find_map(|account| account.jobs.remove(account.jobs.iter().position(&is_unwanted)?))
    }

    /// Forgets the submissions that have no jobs and no debt.
    pub(super) fn tidy(&mut self, now: Time) {
        self.accounts.retain(|_, account| account.running > 0 || !account.jobs.is_empty() || account.paid_at > now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MANY: SubmissionId = SubmissionId(0);
    const ONE: SubmissionId = SubmissionId(1);

    #[test]
    fn many_choices_leave_a_thread_free_and_go_behind_whoever_has_used_less() {
        let mut queue = Queue::new();
        for _ in 0..9 {
            _ = queue.push(MANY, "many", Time::ZERO);
        }
        assert_eq!([(); 2].map(|()| queue.pop(Lane::Quick, 2)), [Some("many"), None]);
        queue.charge(MANY, Duration::from_millis(1), Time::ZERO);
        queue.push(ONE, "one", Time::ZERO);
        assert_eq!([(); 2].map(|()| queue.pop(Lane::Quick, 2)), [Some("one"), Some("many")]);
    }

    #[test]
    fn a_costly_grammar_stays_in_the_slow_lane_until_its_debt_is_paid() {
        let mut queue = Queue::new();
        for _ in 0..2 {
            _ = queue.push(MANY, "many", Time::ZERO);
        }
        queue.pop(Lane::Quick, 2);
        assert_eq!(queue.charge(MANY, Duration::from_millis(200), Time::ZERO), Some(Lane::Slow));
        assert_eq!([Lane::Quick, Lane::Slow].map(|lane| queue.pop(lane, 1)), [None, Some("many")]);
        queue.charge(MANY, Duration::ZERO, Time::ZERO);
        queue.tidy(Time::from_secs(1));
        assert_eq!([1, 2].map(|now| queue.push(MANY, "many", Time::from_secs(now))), [Lane::Slow, Lane::Quick]);
    }
}
