//! How the ranks of all hosts find one another, and agree at each stage of the start.

use jumar_devices::{Courier, Rank, Rendezvous};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Switchboard;
use crate::runtime::cluster::{Frame, Link};
use crate::{Error, Result};

impl Switchboard {
    /// Puts up a notice that came over a link, or from this host, and passes it on to the hosts that lack it.
    pub(in crate::runtime) fn spread(&self, key: &str, notice: Vec<u8>, from: Option<&Link>) {
        for link in self.links_but(from) {
            link.send(Frame::Notice(key.to_owned(), notice.clone()));
        }
        self.notices.publish(key, notice);
    }

    /// Waits until every rank of every host has said its piece on `topic`, and returns them all.
    pub(in crate::runtime) fn gather<T: Serialize + DeserializeOwned>(
        &self,
        topic: &str,
        rank: Rank,
        piece: &T,
    ) -> Result<Vec<T>> {
        let key = |rank: Rank| format!("{topic} of {rank}");
        let garbled = |error| Error::Startup(format!("the ranks could not agree on {topic}: {error}"));
        self.publish(&key(rank), serde_json::to_vec(piece).map_err(garbled)?);
        let everyone = self.topology.all_ranks();
        everyone.map(|rank| serde_json::from_slice(&self.fetch(&key(rank))?).map_err(garbled)).collect()
    }
}

impl Rendezvous for Switchboard {
    fn publish(&self, key: &str, notice: Vec<u8>) {
        self.spread(key, notice, None);
    }

    fn fetch(&self, key: &str) -> jumar_devices::Result<Vec<u8>> {
        self.notices.fetch(key)
    }

    fn courier(&self, to: Rank) -> Option<Courier> {
        self.link_to(to).map(Link::courier)
    }
}
