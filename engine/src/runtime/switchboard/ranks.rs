//! The way between a replica's scheduler and its ranks. The scheduler is on the host of the first stage, and later
//! stages may be on others.

use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use jumar_actors::Launch;
use jumar_actors::scheduler::Message;
use jumar_actors::shell::Address;
use jumar_actors::stream::{self, StreamActor, StreamJob};
use jumar_devices::sampling::SpanMasks;
use jumar_devices::{Parcel, Rank, SpanOutput, Step};

use super::Switchboard;
use crate::runtime::cluster::{Frame, Shipment};

impl Switchboard {
    /// Notes where a local rank takes its steps.
    pub(in crate::runtime) fn enrol(&self, rank: Rank, main_stream: Address<StreamActor>) {
        self.main_streams[self.topology.local_index(rank)].get_or_init(|| main_stream);
    }

    /// Gives a step to every rank of a replica whose scheduler is here.
    pub(in crate::runtime) fn launch(&self, replica: usize, step: &Arc<Step>, launch: Launch) {
        self.launch_here(replica, step, launch);
        // Every host has equally many stages.
        for stage in (0..self.topology.stages).step_by(self.topology.local_stages.len()).skip(1) {
            let first = Rank { replica, stage, shard: 0 };
            let link = self.link_to(first).expect("a stage that is not here has a link");
            link.send(Frame::Step(first, Shipment::new(step, launch)));
        }
    }

    /// Gives a step to those of a replica's ranks that are on this host.
    pub(in crate::runtime) fn launch_here(&self, replica: usize, step: &Arc<Step>, launch: Launch) {
        for rank in self.topology.local_ranks().filter(|rank| rank.replica == replica) {
            self.steps_in_flight.fetch_add(1, Release);
            self.main_stream(rank).send(stream::Message::Job(StreamJob::Step(step.clone(), launch)));
        }
    }

    /// Gives masks to the rank that samples for a replica, wherever it is.
    pub(in crate::runtime) fn send_masks(&self, replica: usize, masks: SpanMasks) {
        let sampler = Rank { replica, stage: self.topology.stages - 1, shard: 0 };
        match self.link_to(sampler) {
            Some(link) => link.send(Frame::Masks(replica, masks)),
            None => self.main_stream(sampler).send(stream::Message::Masks(masks)),
        }
    }

    /// Tells a rank's scheduler, wherever it is, that the rank has finished its oldest step.
    pub(in crate::runtime) fn complete(&self, rank: Rank, spans: Vec<SpanOutput>) {
        match self.link_to_scheduler(rank.replica) {
            Some(link) => link.send(Frame::Completed(rank, spans)),
            None => self.tell(rank.replica, Message::Completed { rank: self.topology.place(rank), spans }),
        }
    }

    /// Gives rows from another host to the rank that they are for, wherever it is.
    pub(in crate::runtime) fn deliver(&self, parcel: Parcel) {
        match self.link_to(parcel.to) {
            Some(link) => link.send(Frame::Rows(parcel)),
            None => self.backend.deliver(parcel),
        }
    }

    fn main_stream(&self, rank: Rank) -> &Address<StreamActor> {
        self.main_streams[self.topology.local_index(rank)].get().expect("no step comes before all ranks have loaded")
    }
}
