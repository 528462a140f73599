//! A rank's streams and Prefetcher, and the pace of its device.

use std::sync::Arc;

use jumar_actors::prefetcher::{self, Budget, Prefetcher};
use jumar_actors::scheduler;
use jumar_actors::stream::{self, StreamActor, StreamJob};
use jumar_devices::{Command, Program, Stream};

use super::{World, effects_of};
use crate::device;
use crate::network::{Event, Link};
use crate::scenario::Fault;

pub struct RankActors {
    streams: [StreamActor; Stream::ALL.len()],
    prefetcher: Prefetcher,
    /// By stream: an event is on its way to the device's queue.
    awake: [bool; Stream::ALL.len()],
    /// By weight: its bytes, and how far it has come.
    weights: Vec<(usize, Loading)>,
    progress: usize,
    loaded: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Loading {
    OnDisk,
    PagingIn,
    PagedIn,
    Repacking,
    OnDevice,
}

impl RankActors {
    pub fn new(program: &Arc<Program>, budget: Budget) -> Self {
        let sizes: Vec<usize> = program.weights.iter().map(|weight| 2 * weight.elements()).collect();
        Self {
            streams: Stream::ALL.map(|stream| StreamActor::new(stream, program.clone())),
            awake: Default::default(),
            weights: sizes.iter().map(|&size| (size, Loading::OnDisk)).collect(),
            prefetcher: Prefetcher::new(program, sizes, budget),
            progress: 0,
            loaded: false,
        }
    }

    pub fn is_loaded(&self) -> bool {
        self.loaded
    }

    fn advance(&mut self, weight: usize, from: Loading, to: Loading) {
        assert_eq!(std::mem::replace(&mut self.weights[weight].1, to), from, "weight {weight} is loaded out of turn");
    }

    fn sizes(&self, wanted: impl Fn(Loading) -> bool) -> impl Iterator<Item = usize> {
        self.weights.iter().filter(move |(_, loading)| wanted(*loading)).map(|(size, _)| *size)
    }
}

impl World<'_> {
    pub(super) fn tell_stream(&mut self, rank: usize, stream: Stream, message: stream::Message) {
        for effect in effects_of(&mut self.ranks[rank].streams[stream as usize], message, self.network.now) {
            match effect {
                stream::Effect::Submit(command) => {
                    if let Command::Wait { .. } | Command::Prefetch { .. } = command {
                        self.tally.add("prefetches walked", matches!(command, Command::Prefetch { .. }));
                        self.tally.add("forks walked", stream == Stream::Alternate);
                    }
                    self.devices[rank].submit(command);
                }
                stream::Effect::Tell(peer, message) => self.network.post(Event::Stream(rank, peer, message)),
                stream::Effect::Announce(walk) => {
                    self.network.send(Link::Walks { rank }, Event::Prefetcher(rank, prefetcher::Message::Walk(walk)));
                }
            }
        }
        self.wake_devices();
    }

    pub(super) fn tell_prefetcher(&mut self, rank: usize, message: prefetcher::Message) {
        use prefetcher::{Effect, Message};
        let actors = &mut self.ranks[rank];
        match message {
            Message::PagedIn(weight) => actors.advance(weight.index(), Loading::PagingIn, Loading::PagedIn),
            Message::Repacked(weight) => actors.advance(weight.index(), Loading::Repacking, Loading::OnDevice),
            Message::Load | Message::Walk(_) => {}
        }
        for effect in effects_of(&mut actors.prefetcher, message, self.network.now) {
            match effect {
                Effect::PageIn(weight) => {
                    actors.advance(weight.index(), Loading::OnDisk, Loading::PagingIn);
                    let ahead = || actors.sizes(|loading| !matches!(loading, Loading::OnDisk | Loading::OnDevice));
                    let within_budget = ahead().sum::<usize>() <= self.scenario.budget.read_ahead_bytes;
                    assert!(within_budget || ahead().count() == 1, "too much is read ahead");
                    self.network.work(Event::Prefetcher(rank, Message::PagedIn(weight)));
                }
                Effect::Repack(weight) => {
                    actors.advance(weight.index(), Loading::PagedIn, Loading::Repacking);
                    self.network.work(Event::Prefetcher(rank, Message::Repacked(weight)));
                }
                Effect::Progress(bytes) => actors.progress += bytes,
                Effect::Loaded => {
                    assert!(!std::mem::replace(&mut actors.loaded, true), "the model was loaded twice");
                    assert_eq!(actors.sizes(|loading| loading != Loading::OnDevice).count(), 0, "weights are missing");
                    assert_eq!(actors.progress, actors.sizes(|_| true).sum::<usize>(), "the progress bar is wrong");
                    for shape in self.routes.recordings() {
                        let job = stream::Message::Job(StreamJob::Record(shape));
                        self.network.send(Link::Jobs { rank }, Event::Stream(rank, Stream::Main, job));
                    }
                }
                Effect::Warm(walk, warmings) => {
                    self.network.post(Event::Stream(rank, Stream::Prefetch, stream::Message::Warm(walk, warmings)));
                }
            }
        }
    }

    /// Lets a queue do a few items.
    pub(super) fn run_device(&mut self, rank: usize, stream: Stream) {
        self.ranks[rank].awake[stream as usize] = false;
        for _ in 0..self.network.rng.usize(1..12) {
            if !device::can_run(&self.devices, rank, stream) {
                break;
            }
            if let Some((step, spans)) = device::run(&mut self.devices, rank, stream) {
                let replica = self.devices[rank].rank.replica;
                let place = self.deployment.topology.place(self.devices[rank].rank);
                self.replicas[replica].ledger.completed(&step);
                let mut results = step.spans.iter().zip(&spans);
                let late = results.any(|(span, output)| {
                    span.sampling.masked && output.as_ref().is_ok_and(|answer| answer.sampled().is_empty())
                });
                self.tally.add("steps that went on without a mask", late);
                if !matches!(self.fault, Some(Fault::UnheardRank { rank: unheard }) if unheard == rank) {
                    let completed = scheduler::Message::Completed { rank: place, spans };
                    self.network.send(Link::Completions { rank }, Event::Scheduler(replica, completed));
                }
            }
        }
        self.wake_devices();
    }

    /// Gives a turn to every queue that can use one.
    pub(super) fn wake_devices(&mut self) {
        for (rank, actors) in self.ranks.iter_mut().enumerate() {
            for (stream, awake) in Stream::ALL.into_iter().zip(&mut actors.awake) {
                if !*awake && device::can_run(&self.devices, rank, stream) {
                    *awake = true;
                    self.network.work(Event::Device(rank, stream));
                }
            }
        }
    }
}
