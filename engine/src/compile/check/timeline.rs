//! What happens before what, in two consecutive steps.

use jumar_devices::{Plan, Stream};

use super::{Flaw, name_op};

/// One run of a segment, or of what the device does around a plan.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub what: What,
    pub step: usize,
    pub stream: Stream,
    /// For each stream, how many of its moments come no later than this one.
    seen: [usize; Stream::ALL.len()],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum What {
    /// The step's inputs are put in place.
    Begin,
    Segment(usize),
    /// The results are read.
    End,
}

impl Moment {
    /// Whether the events make this moment end before `later` starts, or the two are the same.
    pub fn precedes(&self, later: &Moment) -> bool {
        self.seen[self.stream as usize] <= later.seen[self.stream as usize]
    }
}

/// The moments of two steps, in the order of the plan's list.
pub struct Timeline(pub Vec<Moment>);

impl Timeline {
    /// Fails unless every wait follows its one record in the list. The list is then an order in which all segments
    /// can run, which proves that there is no cycle.
    pub fn of(plan: &Plan) -> Result<Self, Flaw> {
        let mut moments: Vec<Moment> = Vec::new();
        let mut seen = [[0; Stream::ALL.len()]; Stream::ALL.len()];
        for step in 0..2 {
            let mut records: Vec<Option<Moment>> = vec![None; plan.events];
            let segments = (0..plan.segments.len()).map(What::Segment);
            for what in [What::Begin].into_iter().chain(segments).chain([What::End]) {
                let What::Segment(index) = what else {
                    let main = &mut seen[Stream::Main as usize];
                    main[Stream::Main as usize] += 1;
                    moments.push(Moment { what, step, stream: Stream::Main, seen: *main });
                    continue;
                };
                let segment = &plan.segments[index];
                let own = &mut seen[segment.stream as usize];
                for event in &segment.waits {
                    let record = records.get(event.index()).copied().flatten();
                    let record = record.filter(|record| record.stream != segment.stream).ok_or_else(|| {
                        format!("segment {index} waits for event {}, which no other stream has recorded", event.0)
                    })?;
                    *own = std::array::from_fn(|stream| own[stream].max(record.seen[stream]));
                }
                own[segment.stream as usize] += 1;
                let moment = Moment { what, step, stream: segment.stream, seen: *own };
                moments.push(moment);
                if let Some(event) = segment.record {
                    match records.get_mut(event.index()) {
                        Some(record @ None) => *record = Some(moment),
                        _ => return Err(format!("segment {index} records event {}, which is not free", event.0)),
                    }
                }
            }
        }
        Ok(Self(moments))
    }

    /// Checks that side streams work only between a step's beginning and its end, and not across a cut.
    pub fn check_forks_and_joins(&self, plan: &Plan, has_cuts: bool) -> Result<(), Flaw> {
        let mut cut = (&self.0[0], None);
        let mut forked: Vec<&Moment> = Vec::new();
        let name = |cutter: Option<usize>, or: &str| cutter.map_or(or.into(), |node| name_op(plan, node));
        for moment in &self.0 {
            let cutter = match moment.what {
                What::Segment(index) if has_cuts => {
                    plan.segments[index].nodes.clone().find(|&node| plan.nodes[node].op.cuts_recordings())
                }
                _ => None,
            };
            if moment.stream != Stream::Main {
                if cutter.is_some() || !cut.0.precedes(moment) {
                    let cut = name(cutter.or(cut.1), "the step's beginning");
                    return Err(format!("the {} stream is not forked from the main one after {cut}", moment.stream));
                }
                forked.push(moment);
            } else if cutter.is_some() || !matches!(moment.what, What::Segment(_)) {
                if let Some(loose) = forked.drain(..).find(|side| !side.precedes(moment)) {
                    let cut = name(cutter, "the step's end");
                    return Err(format!("the {} stream is not joined before {cut}", loose.stream));
                }
                cut = (moment, cutter);
            }
        }
        Ok(())
    }
}
