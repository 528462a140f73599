//! The messages of the fork, the join and the prefetch, delivered by hand: in order, late and out of order.

use std::sync::Arc;

use jumar::{ExecutionMode, Settings, Switch};
use jumar_actors::prefetcher::{self, Budget, Prefetcher};
use jumar_actors::stream::{Effect, Message, StreamActor, StreamJob};
use jumar_actors::{Demand, Launch, Time};
use jumar_devices::reference::Reference;
use jumar_devices::{Backend, Command, Graph, Op, Program, Shape, Stream, Topology};

use crate::deployment::{DENSE, Deployment, MOE};
use crate::world::effects_of;

/// One rank's actors on a decode plan of two layers, with messages that wait until a test delivers them.
struct Bench {
    program: Arc<Program>,
    shape: Shape,
    streams: [StreamActor; 3],
    prefetcher: Prefetcher,
    /// Each with its name: `e0 to alternate`, or `warm to prefetch`.
    mail: Vec<(String, Stream, Message)>,
}

/// Every weight counts as this many bytes.
const WEIGHT_BYTES: usize = 100;

impl Bench {
    fn new(graph: &Graph, prefetch: Switch, cache_bytes: usize) -> Self {
        let mut settings = Settings::default();
        settings.execution.mode = ExecutionMode::Eager;
        settings.execution.multi_stream = Switch::On;
        settings.execution.prefetch = prefetch;
        let capabilities = Reference::new(&Topology::SINGLE).capabilities().clone();
        let Deployment { mut programs, routes, .. } = Deployment::new(graph, capabilities, Topology::SINGLE, settings);
        let program = programs.remove(0);
        let budget = Budget { cache_bytes, max_rows: 4, read_ahead_bytes: 0 };
        Self {
            shape: routes.launch(Demand { rows: 4, decode: true }).shape,
            streams: Stream::ALL.map(|stream| StreamActor::new(stream, program.clone())),
            prefetcher: Prefetcher::new(&program, vec![WEIGHT_BYTES; program.weights.len()], budget),
            program,
            mail: Vec::new(),
        }
    }

    fn step(&mut self, replay: Option<Shape>) -> String {
        self.tell(Stream::Main, Message::Job(StreamJob::Step(Arc::default(), Launch { shape: self.shape, replay })))
    }

    fn deliver(&mut self, name: &str) -> String {
        let at = self.mail.iter().position(|(known, ..)| known == name).unwrap_or_else(|| panic!("no `{name}`"));
        let (_, stream, message) = self.mail.remove(at);
        self.tell(stream, message)
    }

    /// Delivers these messages, and gives what the last one caused.
    fn deliver_all(&mut self, names: &[&str]) -> String {
        names.iter().fold(String::new(), |_, name| self.deliver(name))
    }

    /// What the stream does, in order.
    fn tell(&mut self, stream: Stream, message: Message) -> String {
        let effects = effects_of(&mut self.streams[stream as usize], message, Time::ZERO);
        effects.into_iter().map(|effect| self.perform(effect)).collect::<Vec<_>>().join(", ")
    }

    fn perform(&mut self, effect: Effect) -> String {
        let (name, stream, message) = match effect {
            Effect::Submit(command) => return self.name(&command),
            Effect::Tell(peer, Message::EventRecorded(walk, event)) => {
                (format!("e{} to {peer}", event.0), peer, Message::EventRecorded(walk, event))
            }
            Effect::Announce(walk) => {
                match &effects_of(&mut self.prefetcher, prefetcher::Message::Walk(walk), Time::ZERO)[..] {
                    [prefetcher::Effect::Warm(walk, what)] => {
                        ("warm to prefetch".into(), Stream::Prefetch, Message::Warm(*walk, what.clone()))
                    }
                    other => panic!("{other:?}"),
                }
            }
            Effect::Tell(..) => panic!("{effect:?}"),
        };
        self.mail.push((name.clone(), stream, message));
        name
    }

    /// A run of a segment goes by its last op, and a norm by what it reads.
    fn name(&self, command: &Command) -> String {
        let plan = self.program.plan(self.shape.plan);
        match *command {
            Command::Begin { .. } => "begin".into(),
            Command::Run(segment) => match &plan.nodes_of(segment).last().unwrap().op {
                Op::RmsNorm { x, .. } => format!("norm {}", plan.value(*x).name),
                Op::Matmul { weight, .. } if self.program.weights[weight.index()].name == "qkv" => "run to qkv".into(),
                _ => "run to logits".into(),
            },
            Command::Prefetch { weight, bytes, .. } => {
                format!("{bytes} of {}", self.program.weights[weight.index()].name)
            }
            Command::Record { event, .. } => format!("record e{}", event.0),
            Command::Wait { event, .. } => format!("wait e{}", event.0),
            Command::Replay(_) => "replay".into(),
            Command::End => "end".into(),
            Command::BeginRecording(_) => "begin recording".into(),
            Command::EndRecording => "end recording".into(),
            Command::Masks(_) => "masks".into(),
        }
    }
}

/// The messages that take the main stream through both layers.
const FORKS_AND_JOINS: [&str; 4] = ["e0 to alternate", "e1 to main", "e2 to alternate", "e4 to main"];

#[test]
fn q_is_normed_beside_k_and_no_wait_is_queued_before_its_record() {
    for graph in [&DENSE, &MOE] {
        let mut bench = Bench::new(graph, Switch::Off, 0);
        assert_eq!(bench.step(None), "begin, run to qkv, record e0, e0 to alternate, norm k");
        assert_eq!(bench.deliver("e0 to alternate"), "wait e0, norm q, record e1, e1 to main");
        assert_eq!(bench.deliver("e1 to main"), "wait e1, run to qkv, record e2, e2 to alternate, norm k");
        assert_eq!(bench.deliver("e2 to alternate"), "wait e2, norm q, record e3, e3 to main");
        assert_eq!(bench.deliver("e3 to main"), "wait e3, run to logits, end");
    }
}

#[test]
fn the_next_step_waits_for_a_late_join_and_does_not_take_the_old_records_for_its_own() {
    let mut bench = Bench::new(&DENSE, Switch::Off, 0);
    bench.step(None);
    assert_eq!(bench.step(None), "");
    assert_eq!(
        bench.deliver_all(&["e0 to alternate", "e1 to main", "e2 to alternate", "e3 to main"]),
        "wait e3, run to logits, end, begin, run to qkv, record e0, e0 to alternate, norm k"
    );
    assert_eq!(bench.deliver("e0 to alternate"), "wait e0, norm q, record e1, e1 to main");
}

#[test]
fn gate_and_up_are_warmed_first_and_down_gets_what_is_left_of_the_budget() {
    let mut bench = Bench::new(&DENSE, Switch::On, 130);
    assert_eq!(
        bench.step(None),
        "begin, warm to prefetch, run to qkv, record e0, e0 to prefetch, e0 to alternate, norm k"
    );
    assert_eq!(bench.deliver("warm to prefetch"), "");
    assert_eq!(bench.deliver("e0 to prefetch"), "wait e0, 100 of gate_up, 30 of down");
}

#[test]
fn a_late_prefetch_holds_up_nothing_but_the_end_of_the_step() {
    let mut bench = Bench::new(&MOE, Switch::On, 1000);
    bench.step(None);
    assert_eq!(bench.deliver_all(&FORKS_AND_JOINS), "wait e4, run to logits");
    assert_eq!(bench.deliver("e2 to prefetch"), "");
    assert_eq!(bench.deliver("e0 to prefetch"), "");
    assert_eq!(
        bench.deliver("warm to prefetch"),
        "wait e0, 100 of gate, 100 of qkv, wait e2, 100 of gate, record e3, e3 to main"
    );
    assert_eq!(bench.deliver("e3 to main"), "wait e3, end");
}

#[test]
fn an_event_that_overtakes_an_earlier_one_waits_its_turn() {
    let mut bench = Bench::new(&DENSE, Switch::On, 60);
    bench.step(None);
    bench.deliver_all(&FORKS_AND_JOINS[..2]);
    assert_eq!(bench.deliver_all(&["warm to prefetch", "e2 to prefetch"]), "");
    assert_eq!(
        bench.deliver("e0 to prefetch"),
        "wait e0, 60 of gate_up, wait e2, 60 of gate_up, record e3, e3 to main"
    );
    assert_eq!(bench.deliver("e3 to main"), "");
    assert_eq!(bench.deliver_all(&FORKS_AND_JOINS[2..]), "wait e4, run to logits, wait e3, end");
}

#[test]
fn a_step_above_the_limit_warms_nothing_and_still_joins() {
    let mut bench = Bench::new(&DENSE, Switch::On, 1000);
    bench.shape.rows += 1;
    bench.step(None);
    bench.deliver_all(&FORKS_AND_JOINS);
    assert_eq!(
        bench.deliver_all(&["e0 to prefetch", "e2 to prefetch", "warm to prefetch"]),
        "wait e0, wait e2, record e3, e3 to main"
    );
}

#[test]
fn the_side_streams_take_part_in_a_recording_and_a_replay_needs_no_messages() {
    let mut bench = Bench::new(&DENSE, Switch::On, 1000);
    assert!(
        bench.tell(Stream::Main, Message::Job(StreamJob::Record(bench.shape))).starts_with("begin recording, warm")
    );
    bench.deliver_all(&FORKS_AND_JOINS);
    bench.deliver_all(&["warm to prefetch", "e0 to prefetch", "e2 to prefetch"]);
    assert_eq!(bench.deliver("e3 to main"), "wait e3, end recording");
    assert_eq!(bench.step(Some(bench.shape)), "begin, replay, end");
    assert!(bench.mail.is_empty());
}
