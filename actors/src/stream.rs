//! The actor that feeds one of a device's queues.
//!
//! A step is either replayed by one command, or *walked*: each stream queues its own segments of the plan, and stops
//! at a wait until it hears that the event's record has been queued. On an NPU, a wait that is queued before its
//! record succeeds and orders nothing, so that message is what makes the event mean something.
//!
//! The main stream leads. It numbers the walks, and since every plan ends by joining the side streams, it starts one
//! only when all streams have queued the one before.

use std::collections::VecDeque;
use std::sync::Arc;

use jumar_devices::sampling::SpanMasks;
use jumar_devices::{Command, EventId, Plan, Program, SegmentId, Shape, Step, Stream, WeightId};

use crate::{Launch, Machine, Time};

/// One pass over a plan's segments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Walk {
    /// Counted from 1.
    pub number: u64,
    /// What is walked.
    pub shape: Shape,
}

/// The first `bytes` of a weight, to be warmed as part of a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Warming {
    /// A segment of the prefetch stream.
    pub segment: SegmentId,
    /// The weight.
    pub weight: WeightId,
    /// Never zero.
    pub bytes: usize,
}

/// Work for the main stream.
#[derive(Clone, Debug)]
pub enum StreamJob {
    /// Run a step.
    Step(Arc<Step>, Launch),
    /// Record a shape for later replays.
    Record(Shape),
}

/// What a stream can be told.
#[derive(Clone, Debug)]
pub enum Message {
    /// To the main stream.
    Job(StreamJob),
    /// To the main stream of the rank that samples. They are passed on at once, since their step may be waiting.
    Masks(SpanMasks),
    /// From a peer: the record is queued, so a wait may be. It does not say that the work has finished.
    EventRecorded(Walk, EventId),
    /// From the Prefetcher to the prefetch stream: what to warm in this walk.
    Warm(Walk, Arc<[Warming]>),
}

/// What a stream asks for.
#[derive(Clone, Debug)]
pub enum Effect {
    /// Queue this on the device.
    Submit(Command),
    /// Tell another stream of the rank.
    Tell(Stream, Message),
    /// Tell the Prefetcher that a walk with prefetches has begun.
    Announce(Walk),
}

/// The state of one stream.
pub struct StreamActor {
    stream: Stream,
    program: Arc<Program>,
    /// By plan.
    parts: Vec<Part>,
    /// By event: the latest walk in which its record is known to be queued.
    recorded: Vec<u64>,
    /// The number of the latest walk that has begun here.
    walks: u64,
    cursor: Option<Cursor>,
    /// Main stream only. The scheduler keeps it to two steps.
    jobs: VecDeque<StreamJob>,
    /// Prefetch stream only: the number of a walk, and what to warm in it.
    warming: (u64, Arc<[Warming]>),
}

/// This stream's part in a plan.
struct Part {
    /// Each of its segments, with the streams that wait for that segment's record.
    segments: Vec<(SegmentId, Vec<Stream>)>,
    plan_prefetches: bool,
}

struct Cursor {
    walk: Walk,
    /// Into [`Part::segments`].
    next: usize,
    /// What the main stream submits after its last segment.
    closing: Option<Command>,
}

impl StreamActor {
    /// The actor of `stream`, for a rank that runs `program`.
    pub fn new(stream: Stream, program: Arc<Program>) -> Self {
        Self {
            stream,
            parts: program.plans.iter().map(|plan| Part::new(plan, stream)).collect(),
            recorded: vec![0; program.events()],
            program,
            walks: 0,
            cursor: None,
            jobs: VecDeque::new(),
            warming: (0, Arc::new([])),
        }
    }

    fn start(&mut self, job: StreamJob, effects: &mut Vec<Effect>) {
        let (shape, opening, closing, replay) = match job {
            StreamJob::Step(step, Launch { shape, replay }) => {
                (shape, Command::Begin { step, shape }, Command::End, replay)
            }
            StreamJob::Record(shape) => (shape, Command::BeginRecording(shape), Command::EndRecording, None),
        };
        effects.push(Effect::Submit(opening));
        if let Some(recording) = replay {
            effects.extend([Command::Replay(recording), closing].map(Effect::Submit));
            return;
        }
        let walk = Walk { number: self.walks + 1, shape };
        if self.parts[shape.plan.index()].plan_prefetches {
            effects.push(Effect::Announce(walk));
        }
        self.join(walk, Some(closing));
    }

    /// A side stream joins a walk with the first message that mentions it.
    fn join(&mut self, walk: Walk, closing: Option<Command>) {
        if walk.number > self.walks {
            assert!(self.cursor.is_none(), "walk {} began before the {} stream was done", walk.number, self.stream);
            self.walks = walk.number;
            self.cursor = Some(Cursor { walk, next: 0, closing });
        }
    }

    /// Queues segments until one has to wait for a message. Returns whether the stream is free for another walk.
    fn advance(&mut self, effects: &mut Vec<Effect>) -> bool {
        let Some(Cursor { walk, next, closing }) = &mut self.cursor else { return true };
        let stream = self.stream;
        let plan = self.program.plan(walk.shape.plan);
        if stream == Stream::Prefetch && self.warming.0 != walk.number {
            return false;
        }
        for &(id, ref listeners) in &self.parts[walk.shape.plan.index()].segments[*next..] {
            let segment = plan.segment(id);
            if segment.waits.iter().any(|event| self.recorded[event.index()] != walk.number) {
                return false;
            }
            effects.extend(segment.waits.iter().map(|&event| Effect::Submit(Command::Wait { stream, event })));
            if stream == Stream::Prefetch {
                let from = self.warming.1.partition_point(|warming| warming.segment < id);
                let here = self.warming.1[from..].iter().take_while(|warming| warming.segment == id);
                effects.extend(here.map(|&Warming { segment, weight, bytes }| {
                    Effect::Submit(Command::Prefetch { segment, weight, bytes })
                }));
            } else if !segment.nodes.is_empty() {
                effects.push(Effect::Submit(Command::Run(id)));
            }
            if let Some(event) = segment.record {
                effects.push(Effect::Submit(Command::Record { stream, event }));
                effects.extend(listeners.iter().map(|&peer| Effect::Tell(peer, Message::EventRecorded(*walk, event))));
            }
            *next += 1;
        }
        effects.extend(closing.take().map(Effect::Submit));
        self.cursor = None;
        true
    }
}

impl Machine for StreamActor {
    type Message = Message;
    type Effect = Effect;

    fn handle(&mut self, message: Message, _: Time, effects: &mut Vec<Effect>) {
        match message {
            Message::Job(job) => self.jobs.push_back(job),
            Message::Masks(masks) => effects.push(Effect::Submit(Command::Masks(masks))),
            Message::EventRecorded(walk, event) => {
                self.recorded[event.index()] = walk.number;
                self.join(walk, None);
            }
            Message::Warm(walk, warming) => {
                self.warming = (walk.number, warming);
                self.join(walk, None);
            }
        }
        while self.advance(effects) {
            let Some(job) = self.jobs.pop_front() else { break };
            self.start(job, effects);
        }
    }
}

impl Part {
    fn new(plan: &Plan, stream: Stream) -> Self {
        let mut listeners = vec![Vec::new(); plan.events];
        for segment in &plan.segments {
            for event in &segment.waits {
                if !listeners[event.index()].contains(&segment.stream) {
                    listeners[event.index()].push(segment.stream);
                }
            }
        }
        let own = plan.segments.iter().enumerate().filter(|(_, segment)| segment.stream == stream);
        let segments = own.map(|(index, segment)| {
            (SegmentId::new(index), segment.record.map(|event| listeners[event.index()].clone()).unwrap_or_default())
        });
        let plan_prefetches = plan.segments.iter().any(|segment| segment.stream == Stream::Prefetch);
        Self { segments: segments.collect(), plan_prefetches }
    }
}

#[cfg(test)]
mod tests {
    use jumar_devices::Stream::{Alternate, Main, Prefetch};
    use jumar_devices::WeightId;

    use super::*;
    use crate::testing::{SHAPE, effects_of, program};

    /// The actor of `stream` in a plan that forks to `side` and joins it, as a function from a message to what it does.
    fn actor(stream: Stream, side: Stream) -> impl FnMut(Message) -> String {
        let program = program(&[
            (Main, &[], &[0], Some(0)),
            (side, &[0], &[1], None),
            (side, &[0], &[2], Some(1)),
            (Main, &[1], &[], None),
        ]);
        let name = |effect: Effect| match effect {
            Effect::Submit(Command::Begin { .. }) => "begin".into(),
            Effect::Submit(Command::Run(segment)) => format!("run {}", segment.0),
            Effect::Submit(Command::Prefetch { segment, bytes, .. }) => format!("warm {bytes} in {}", segment.0),
            Effect::Submit(Command::Record { event, .. }) => format!("record {}", event.0),
            Effect::Submit(Command::Wait { event, .. }) => format!("wait {}", event.0),
            Effect::Submit(Command::End) => "end".into(),
            Effect::Tell(peer, _) => format!("tell {peer}"),
            Effect::Announce(walk) => format!("announce {}", walk.number),
            other => panic!("{other:?}"),
        };
        let mut actor = StreamActor::new(stream, Arc::new(program));
        move |message| effects_of(&mut actor, message).into_iter().map(name).collect::<Vec<_>>().join(", ")
    }

    fn step() -> Message {
        Message::Job(StreamJob::Step(Arc::default(), Launch { shape: SHAPE, replay: None }))
    }

    fn recorded(number: u64, event: u32) -> Message {
        Message::EventRecorded(Walk { number, shape: SHAPE }, EventId(event))
    }

    #[test]
    fn the_main_stream_starts_a_walk_only_once_the_last_has_joined() {
        let mut main = actor(Main, Alternate);
        assert_eq!(main(step()), "begin, run 0, record 0, tell alternate");
        assert_eq!(main(step()), "");
        assert_eq!(main(recorded(1, 1)), "wait 1, end, begin, run 0, record 0, tell alternate");
        assert_eq!(main(recorded(2, 1)), "wait 1, end");
    }

    #[test]
    fn a_side_stream_joins_every_walk_that_it_hears_of() {
        let mut alternate = actor(Alternate, Alternate);
        for walk in [1, 3] {
            assert_eq!(alternate(recorded(walk, 0)), "wait 0, run 1, wait 0, run 2, record 1, tell main");
        }
    }

    #[test]
    fn the_prefetch_stream_waits_to_be_told_what_to_warm() {
        assert_eq!(actor(Main, Prefetch)(step()), "begin, announce 1, run 0, record 0, tell prefetch");
        let mut prefetch = actor(Prefetch, Prefetch);
        assert_eq!(prefetch(recorded(1, 0)), "");
        let warming = |(segment, bytes)| Warming { segment: SegmentId(segment), weight: WeightId(segment), bytes };
        assert_eq!(
            prefetch(Message::Warm(Walk { number: 1, shape: SHAPE }, [(1, 30), (2, 50)].map(warming).into())),
            "wait 0, warm 30 in 1, wait 0, warm 50 in 2, record 1, tell main"
        );
    }
}
