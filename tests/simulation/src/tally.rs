//! Counts what happened, to show that the seeds reach the cases that they are meant to.

use std::collections::BTreeMap;
use std::fmt;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tally(pub BTreeMap<&'static str, u64>);

impl Tally {
    /// Lists `what` even if it did not happen, so that a case which no seed reaches shows as a zero.
    pub fn add(&mut self, what: &'static str, times: impl Into<u64>) {
        *self.0.entry(what).or_default() += times.into();
    }

    pub fn merge(&mut self, other: Tally) {
        for (what, times) in other.0 {
            self.add(what, times);
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(what, times)| writeln!(f, "{times:>12}  {what}"))
    }
}
