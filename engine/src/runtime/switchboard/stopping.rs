//! Whether the engine still runs. The first reason to stop wins, and reaches everyone.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use jumar_actors::scheduler::Message;
use jumar_actors::shell;
use jumar_devices::Rank;

use super::{Outcome, Switchboard};
use crate::runtime::cluster::Frame;
use crate::runtime::trace::Track;
use crate::runtime::transfer::Dock;

impl Switchboard {
    /// Stops the engine on every host, unless it has stopped already.
    pub(in crate::runtime) fn stop(&self, outcome: Outcome) {
        if self.outcome.set(outcome.clone()).is_err() {
            return;
        }
        let reason = reason(&outcome);
        self.notices.close(reason);
        for scheduler in &self.schedulers {
            scheduler.send(Message::Stop(reason.to_owned()));
        }
        self.masks.close();
        self.dock.iter().for_each(Dock::close);
        self.callers.fail_all(reason);
        for link in self.links() {
            link.send(Frame::Stop(outcome.clone()));
        }
        self.has_stopped.send_replace(true);
    }

    /// Stops the engine because of what happened on a rank.
    pub(in crate::runtime) fn fail(&self, rank: Rank, error: impl std::fmt::Display) {
        let alone = self.topology.ranks_per_replica() * self.topology.replicas == 1;
        self.stop(Err(if alone { error.to_string() } else { format!("{rank}: {error}") }));
    }

    pub(in crate::runtime) fn stop_reason(&self) -> Option<&str> {
        self.outcome.get().map(reason)
    }

    pub(in crate::runtime) async fn stopped(&self) -> Outcome {
        // The sender is `self`'s own, so the wait cannot fail.
        _ = self.has_stopped.subscribe().wait_for(|&has_stopped| has_stopped).await;
        self.outcome.get().cloned().unwrap_or(Ok(()))
    }

    /// What the shell of one actor reports to.
    pub(in crate::runtime) fn host(self: &Arc<Self>, rank: Rank, track: Track) -> impl shell::Host + use<> {
        Host { board: self.clone(), rank, track }
    }
}

fn reason(outcome: &Outcome) -> &str {
    outcome.as_ref().err().map_or("the engine was shut down", String::as_str)
}

struct Host {
    board: Arc<Switchboard>,
    rank: Rank,
    track: Track,
}

impl shell::Host for Host {
    fn epoch(&self) -> Instant {
        self.board.epoch
    }

    fn handled(&self, span: Range<Instant>) {
        if let Some(trace) = &self.board.trace {
            trace.message(self.rank, self.track, span);
        }
    }

    fn panicked(&self, message: &str) {
        self.board.fail(self.rank, format!("the {} panicked: {message}. This is a bug in Jumar", self.track));
    }
}
