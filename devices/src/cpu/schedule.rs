//! From a walk over a plan's streams to phases: sets of ops that may run at the same time.
//!
//! Each stream has a clock, which is the phase of its next op. A record notes the clock and a wait moves it forward,
//! so events cost nothing when the step runs, and ops that no event orders share a phase and its one barrier.

use crate::{Command, Error, Plan, Result, SegmentId, Stream, WeightId};

/// The work of a step, in an order in which it can run.
#[derive(Debug, Default)]
pub(super) struct Schedule {
    /// By rising phase.
    pub(super) ops: Vec<Scheduled>,
    /// By rising phase.
    pub(super) prefetches: Vec<Prefetch>,
}

/// An op in its phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Scheduled {
    pub(super) phase: usize,
    pub(super) segment: SegmentId,
    /// An index into [`Plan::nodes`].
    pub(super) node: usize,
}

/// The start of a weight, to be warmed from a phase on. Nothing ever waits for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Prefetch {
    pub(super) phase: usize,
    pub(super) segment: SegmentId,
    pub(super) weight: WeightId,
    pub(super) bytes: usize,
}

/// A schedule in the making.
#[derive(Default)]
pub(super) struct Walk {
    schedule: Schedule,
    clocks: [usize; Stream::ALL.len()],
    records: Vec<Option<usize>>,
}

impl Walk {
    /// Takes the next command of a walk over `plan`.
    pub(super) fn follow(&mut self, plan: &Plan, command: Command) -> Result<()> {
        self.records.resize(plan.events, None);
        match command {
            Command::Run(segment) => {
                let clock = &mut self.clocks[plan.segment(segment).stream as usize];
                for node in plan.segment(segment).nodes.clone() {
                    self.schedule.ops.push(Scheduled { phase: *clock, segment, node });
                    *clock += 1;
                }
            }
            Command::Prefetch { segment, weight, bytes } => {
                let phase = self.clocks[Stream::Prefetch as usize];
                self.schedule.prefetches.push(Prefetch { phase, segment, weight, bytes });
            }
            Command::Record { stream, event } => self.records[event.index()] = Some(self.clocks[stream as usize]),
            Command::Wait { stream, event } => {
                let unrecorded = || Error::Fault(format!("the {stream} stream waits for {event:?} before its record"));
                let clock = &mut self.clocks[stream as usize];
                *clock = self.records[event.index()].ok_or_else(unrecorded)?.max(*clock);
            }
            _ => return Err(Error::Fault("a step or a recording was not ended before the next command".into())),
        }
        Ok(())
    }

    pub(super) fn finish(mut self) -> Schedule {
        self.schedule.ops.sort_by_key(|op| op.phase);
        self.schedule
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::capabilities;
    use crate::{CacheType, DType, EventId, Extent, Graph, Rope, Segment};

    /// A projection; then the keys' norm beside the queries' norm; then the rest.
    fn forked_plan() -> Plan {
        let streams = [Stream::Main, Stream::Main, Stream::Alternate, Stream::Main];
        let segment = |(at, stream)| Segment { stream, waits: Vec::new(), nodes: at..at + 1, record: None };
        let graph = Graph::new(Rope::new(Vec::new()), DType::F32);
        let empty = Plan::sequential("", &graph, Extent { rows: 1, outputs: 1 }, &capabilities(CacheType::Auto));
        Plan { segments: streams.into_iter().enumerate().map(segment).collect(), events: 2, ..empty }
    }

    #[test]
    fn the_two_sides_of_a_fork_share_a_phase_and_a_prefetch_adds_none() {
        let plan = forked_plan();
        let mut walk = Walk::default();
        let [fork, join] = [EventId(0), EventId(1)];
        for command in [
            Command::Run(SegmentId(0)),
            Command::Record { stream: Stream::Main, event: fork },
            Command::Run(SegmentId(1)),
            Command::Wait { stream: Stream::Prefetch, event: fork },
            Command::Prefetch { segment: SegmentId(4), weight: WeightId(0), bytes: 1 },
            Command::Wait { stream: Stream::Alternate, event: fork },
            Command::Run(SegmentId(2)),
            Command::Record { stream: Stream::Alternate, event: join },
            Command::Wait { stream: Stream::Main, event: join },
            Command::Run(SegmentId(3)),
        ] {
            walk.follow(&plan, command).unwrap();
        }
        let schedule = walk.finish();
        assert_eq!(schedule.ops.iter().map(|op| op.phase).collect::<Vec<_>>(), [0, 1, 1, 2]);
        assert_eq!(schedule.prefetches[0].phase, 1);
    }

    #[test]
    fn a_wait_before_its_record_is_a_fault() {
        let wait = Command::Wait { stream: Stream::Main, event: EventId(1) };
        assert!(matches!(Walk::default().follow(&forked_plan(), wait), Err(Error::Fault(_))));
    }
}
