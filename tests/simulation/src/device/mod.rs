//! A device whose queues run late and at their own pace, ordered by nothing but events and collectives.
//!
//! It refuses whatever the [`Command`] protocol and the [`Step`] forbid. Its [`Memory`] refuses to read what was not
//! written.

mod drafter;
mod memory;
mod states;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, mpsc};

use jumar_devices::sampling::{MaskInbox, SpanMasks};
use jumar_devices::{Collective, Command, Op, Program, Rank, SegmentId, Shape, SpanOutput, Step, Stream};

use self::drafter::Drafter;
pub use self::memory::{Contents, Memory};
use crate::deployment::Deployment;
use crate::model::{Clairvoyant, Digest};
use crate::scenario::Scenario;

pub struct Device<'a> {
    deployment: &'a Deployment,
    scenario: &'a Scenario,
    program: &'a Program,
    pub rank: Rank,
    /// It gives its replica's results.
    answers: bool,
    pub memory: Memory<'a>,
    /// On the rank that samples, if the device makes the drafts.
    drafter: Option<Drafter>,
    /// The step that is running, as it was submitted.
    running: Arc<Step>,
    /// It is dead or paused: it still takes commands, and runs none.
    pub frozen: bool,
    queues: [VecDeque<Item<'a>>; Stream::ALL.len()],
    /// The step or the recording that is being submitted.
    open: Option<Submission>,
    recordings: BTreeMap<Shape, Vec<Command>>,
    /// For each record that was ever queued: it has been reached.
    reached: Vec<bool>,
    /// How many steps have been begun, and how many of them have run to their end.
    begun: u64,
    ended: u64,
    /// A step never waits for its masks here, since the delays on both sides are random anyway.
    masks: MaskInbox,
    to_masks: mpsc::Sender<SpanMasks>,
}

struct Submission {
    shape: Shape,
    /// The commands so far, if this is a recording.
    recording: Option<Vec<Command>>,
    /// By event: its record, as an index into [`Device::reached`].
    records: Vec<Option<usize>>,
    /// By segment.
    warmed_bytes: BTreeMap<SegmentId, usize>,
}

enum Item<'a> {
    Begin(Arc<Step>, Shape),
    /// An op of the step with this number; none for a prefetch.
    Op(u64, Option<&'a Op>),
    Record(usize),
    Wait(usize),
    End,
}

/// A step that has run to its end, and what the rank reports of it.
pub type Completed = (Arc<Step>, Vec<SpanOutput>);

impl<'a> Device<'a> {
    pub fn new(deployment: &'a Deployment, scenario: &'a Scenario, rank: Rank) -> Self {
        let program = &*deployment.programs[deployment.topology.local_index(rank)];
        let (to_masks, masks) = MaskInbox::open();
        // Only the rank that samples would have the kept tokens.
        let keeps = scenario.keeps_guesses && deployment.topology.ranks_per_replica() == 1;
        let answers = rank.shard == 0 && rank.stage + 1 == deployment.topology.stages;
        let drafter = (scenario.guesser.is_device() && answers)
            .then(|| Drafter::new(Clairvoyant { layers: deployment.layers.clone() }, keeps));
        Self {
            deployment,
            scenario,
            program,
            rank,
            answers,
            memory: Memory::new(program, deployment.capabilities.float_bytes, scenario),
            drafter,
            running: Arc::default(),
            frozen: false,
            queues: Default::default(),
            open: None,
            recordings: BTreeMap::new(),
            reached: Vec::new(),
            begun: 0,
            ended: 0,
            masks,
            to_masks,
        }
    }

    pub fn recordings(&self) -> usize {
        self.recordings.len()
    }

    pub fn is_idle(&self) -> bool {
        self.open.is_none() && self.queues.iter().all(VecDeque::is_empty)
    }

    pub fn submit(&mut self, command: Command) {
        match command {
            Command::Begin { step, shape } => {
                self.check_step(&step, shape);
                self.start(shape, None);
                self.begun += 1;
                let most = self.deployment.topology.stages.max(2) as u64;
                assert!(self.begun - self.ended <= most, "more than {most} steps are in flight");
                self.queues[Stream::Main as usize].push_back(Item::Begin(step, shape));
            }
            Command::Masks(masks) => {
                assert!(self.answers, "masks went to a rank that does not sample");
                self.to_masks.send(masks).expect("the device holds the inbox");
            }
            Command::BeginRecording(shape) => self.start(shape, Some(Vec::new())),
            Command::End => {
                assert!(self.open.take().is_some_and(|open| open.recording.is_none()), "no step is open");
                self.queues[Stream::Main as usize].push_back(Item::End);
            }
            Command::EndRecording => {
                let Submission { shape, recording, .. } = self.open.take().expect("a recording is open");
                self.recordings.insert(shape, recording.expect("a recording is open"));
            }
            Command::Replay(recorded) => {
                let shape = self.open.as_ref().expect("a step is open").shape;
                let unpadded = !self.deployment.capabilities.fixed_shapes && shape.rows < recorded.rows;
                let rows = if unpadded { recorded.rows } else { shape.rows };
                assert_eq!(Shape { rows, ..shape }, recorded, "a step does not fit its recording");
                let commands = self.recordings.get(&recorded).expect("what is replayed was recorded").clone();
                for command in commands {
                    self.enqueue(command);
                }
            }
            _ => match &mut self.open.as_mut().expect("a step or a recording is open").recording {
                Some(commands) => commands.push(command),
                None => self.enqueue(command),
            },
        }
    }

    fn start(&mut self, shape: Shape, recording: Option<Vec<Command>>) {
        let records = vec![None; self.program.events()];
        let earlier = self.open.replace(Submission { shape, recording, records, warmed_bytes: BTreeMap::new() });
        assert!(earlier.is_none(), "a step began within another");
    }

    fn enqueue(&mut self, command: Command) {
        let open = self.open.as_mut().expect("a step is open");
        let plan = self.program.plan(open.shape.plan);
        match command {
            Command::Run(segment) => {
                let ops = plan.nodes_of(segment).iter().map(|node| Item::Op(self.begun, Some(&node.op)));
                self.queues[plan.segment(segment).stream as usize].extend(ops);
            }
            Command::Prefetch { segment, weight, bytes } => {
                let warmed = open.warmed_bytes.entry(segment).or_default();
                let budget = self.scenario.budget;
                *warmed += bytes;
                assert!(plan.nodes_of(segment).iter().any(|node| node.op == Op::Prefetch { weight }));
                assert!(bytes > 0 && *warmed <= budget.cache_bytes, "a prefetch breaks its budget of bytes");
                assert!(open.shape.decode && open.shape.rows <= budget.max_rows, "a large step prefetches");
                self.queues[Stream::Prefetch as usize].push_back(Item::Op(self.begun, None));
            }
            Command::Record { stream, event } => {
                open.records[event.index()] = Some(self.reached.len());
                self.queues[stream as usize].push_back(Item::Record(self.reached.len()));
                self.reached.push(false);
            }
            Command::Wait { stream, event } => {
                let record =
                    open.records[event.index()].expect("a wait that is queued before its record orders nothing");
                self.queues[stream as usize].push_back(Item::Wait(record));
            }
            other => panic!("{other:?} is no part of a walk"),
        }
    }

    fn check_step(&self, step: &Step, shape: Shape) {
        let Program { max_extent, max_spans, .. } = *self.program;
        let effort: usize = step.encodes.iter().map(|encode| encode.effort.len()).sum();
        assert!(shape.rows + effort > 0, "a step has nothing to do");
        assert!((step.tokens.len()..=max_extent.rows).contains(&shape.rows), "a step has the wrong rows");
        assert!(shape.rows.is_multiple_of(self.program.plan(shape.plan).row_multiple), "rows cannot be sliced");
        assert!(
            Some(step.tokens.len() + effort) <= self.deployment.settings.scheduling.max_step_tokens,
            "too many tokens"
        );
        assert!(step.outputs() <= self.scenario.max_outputs && step.spans.len() <= max_spans, "too many outputs");
        assert!(step.spans.is_sorted_by_key(|span| span.rows.len() > 1), "spans of one row come first");
        let samplers = BTreeSet::from_iter(step.spans.iter().map(|span| span.sampling.sampler));
        assert_eq!(samplers.len(), step.spans.len(), "two spans have the same sampler");
        let adapters = BTreeSet::from_iter(step.spans.iter().filter_map(|span| Some(span.adapter.as_ref()?.digest)));
        assert!(adapters.len() <= self.program.adapters.as_ref().map_or(0, |room| room.slots), "too many adapters");
        let mut next_row = 0;
        for span in &step.spans {
            assert!(span.rows.start == next_row && span.outputs.max(1) <= span.rows.len(), "{span:?} is malformed");
            assert!(!shape.decode || span.rows.len() == 1, "a decode plan is given a prompt");
            assert!(!span.pending || self.deployment.capabilities.chains_steps, "this device cannot chain steps");
            next_row = span.rows.end;
        }
        assert_eq!(next_row, step.tokens.len());
        let missed: usize = step.spans.iter().map(|span| span.drafting.missed.len()).sum();
        assert!(missed <= max_extent.rows, "a draft model has too much to take in");
        if self.program.has_state() {
            states::check_step(step);
        }
    }

    /// Whether a queue has something that it may do, unless that is a collective which lacks a peer.
    fn is_unblocked(&self, stream: Stream) -> bool {
        match self.queues[stream as usize].front() {
            _ if self.frozen => false,
            Some(Item::Wait(record)) => self.reached[*record],
            front => front.is_some(),
        }
    }

    /// The op that the main queue has come to, if it needs other ranks. These come with it, in order.
    fn meeting(&self) -> Option<(&'a Op, impl Iterator<Item = usize> + Clone + use<'a>)> {
        let &Item::Op(_, Some(op)) = self.queues[Stream::Main as usize].front()? else { return None };
        let topology = &self.deployment.topology;
        let members = topology.members(self.rank, op.group().filter(|_| !self.frozen)?);
        Some((op, members.map(move |member| topology.local_index(member))))
    }

    fn run_front(&mut self, stream: Stream) -> Option<Completed> {
        match self.queues[stream as usize].pop_front()? {
            Item::Begin(step, shape) => {
                let filled = self.drafter.as_mut().map_or_else(|| step.clone(), |drafter| drafter.begin(&step).into());
                self.memory.begin(filled, shape);
                self.running = step;
            }
            Item::Op(step, op) => {
                assert!(step == self.ended + 1 && self.memory.has_step(), "the {stream} stream works outside its step");
                if let Some(op) = op {
                    self.memory.run(op);
                }
            }
            Item::Record(record) => self.reached[record] = true,
            Item::Wait(_) => {}
            Item::End => {
                self.ended += 1;
                let mut outputs = self.memory.end(self.answers, &mut self.masks);
                if let Some(drafter) = &mut self.drafter {
                    drafter.end(&self.running, &mut outputs);
                }
                return Some((self.running.clone(), outputs));
            }
        }
        None
    }
}

/// Whether a queue of a rank can do its next item. As on an NPU, a send waits for its receive.
pub fn can_run(devices: &[Device], rank: usize, stream: Stream) -> bool {
    let Some((_, peers)) = devices[rank].meeting().filter(|_| stream == Stream::Main) else {
        return devices[rank].is_unblocked(stream);
    };
    peers.clone().all(|peer| devices[peer].meeting().is_some_and(|(_, theirs)| theirs.eq(peers.clone())))
}

/// Does the next item of a queue that [`can_run`]. An exchange is done for all its ranks at once.
pub fn run(devices: &mut [Device], rank: usize, stream: Stream) -> Option<Completed> {
    let Some((_, peers)) = devices[rank].meeting().filter(|_| stream == Stream::Main) else {
        return devices[rank].run_front(stream);
    };
    let arrivals = Vec::from_iter(peers.map(|peer| (peer, devices[peer].meeting().expect("it has arrived").0)));
    if let [(from, &Op::Send { x }), (to, &Op::Receive { out })] = arrivals[..] {
        assert_eq!(devices[from].ended, devices[to].ended, "a stage receives the rows of another step");
        let rows = devices[from].memory.read(x);
        devices[to].memory.write(out, rows);
    } else {
        collect(devices, &arrivals);
    }
    for (peer, _) in arrivals {
        devices[peer].queues[Stream::Main as usize].pop_front();
    }
    None
}

/// Does the collective that each of these ranks has come to.
fn collect(devices: &mut [Device], arrivals: &[(usize, &Op)]) {
    let offer = |&(peer, op): &(usize, &Op)| match *op {
        Op::Collective { kind, x, out, .. } => (kind, devices[peer].memory.read(x), out),
        _ => panic!("{} meets a collective", op.name()),
    };
    let offers: Vec<_> = arrivals.iter().map(offer).collect();
    let (kind, first, _) = &offers[0];
    for (other, rows, _) in &offers {
        assert!((other, rows.len()) == (kind, first.len()), "ranks disagree on a collective");
        // A digest stands for a whole row, of which every rank has its own term or its own columns.
        assert!(*kind == Collective::AllGather || rows == first, "ranks sum the rows of different tokens");
    }
    let share = first.len() / offers.len();
    for (member, (&(peer, _), &(_, _, out))) in arrivals.iter().zip(&offers).enumerate() {
        let rows: Vec<Digest> = match kind {
            Collective::AllReduce | Collective::AllGatherColumns | Collective::MergeAttention { .. } => first.to_vec(),
            Collective::ReduceScatter => first[member * share..][..share].to_vec(),
            Collective::AllGather => offers.iter().flat_map(|(_, rows, _)| rows.iter().copied()).collect(),
        };
        devices[peer].memory.write(out, rows.into());
    }
}
