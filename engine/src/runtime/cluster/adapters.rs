//! Adapters as they cross a link. Frames name an adapter by its digest, and its numbers go ahead of the first that does.
//!
//! So only a host that takes requests reads adapters, and the others cannot differ from it.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::{Arc, Weak};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jumar_devices::{Adapter, Change, DType, Digest};
use serde::{Deserialize, Serialize};

/// A frame about an adapter.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum AdapterPart {
    /// One change of the adapter that is on its way, with its factors in base64.
    Change { tensor: Arc<str>, rank: usize, down: String, up: String },
    /// The changes since the last such frame make this adapter.
    Whole { digest: Digest, float16: bool },
    /// No later frame names this one, unless it is sent again.
    Forget(Digest),
}

/// The adapters that the other end of a link has been given.
#[derive(Default)]
pub(super) struct Sent(BTreeMap<Digest, Weak<Adapter>>);

impl Sent {
    /// Sends what must go before a frame that names these adapters, and takes back those that this host has dropped.
    pub(super) fn announce<'a>(
        &mut self,
        named: impl IntoIterator<Item = &'a Arc<Adapter>>,
        mut send: impl FnMut(AdapterPart) -> io::Result<()>,
    ) -> io::Result<()> {
        for (digest, _) in self.0.extract_if(.., |_, adapter| adapter.strong_count() == 0) {
            send(AdapterPart::Forget(digest))?;
        }
        for adapter in named {
            if self.0.insert(adapter.digest, Arc::downgrade(adapter)).is_some() {
                continue;
            }
            for (tensor, Change { rank, down, up }) in &adapter.changes {
                send(AdapterPart::Change { tensor: tensor.clone(), rank: *rank, down: pack(down), up: pack(up) })?;
            }
            send(AdapterPart::Whole { digest: adapter.digest, float16: adapter.dtype == DType::F16 })?;
        }
        Ok(())
    }
}

/// The adapters that have come over a link.
#[derive(Default)]
pub(super) struct Received {
    whole: HashMap<Digest, Arc<Adapter>>,
    arriving: BTreeMap<Arc<str>, Change>,
}

impl Received {
    pub(super) fn take(&mut self, part: AdapterPart) -> io::Result<()> {
        match part {
            AdapterPart::Change { tensor, rank, down, up } => {
                self.arriving.insert(tensor, Change { rank, down: unpack(&down)?, up: unpack(&up)? });
            }
            AdapterPart::Whole { digest, float16 } => {
                let dtype = if float16 { DType::F16 } else { DType::BF16 };
                let changes = std::mem::take(&mut self.arriving);
                self.whole.insert(digest, Arc::new(Adapter { digest, dtype, changes }));
            }
            AdapterPart::Forget(digest) => _ = self.whole.remove(&digest),
        }
        Ok(())
    }

    /// The adapter that a frame names, if it names one.
    pub(super) fn get(&self, digest: Option<Digest>) -> io::Result<Option<Arc<Adapter>>> {
        let unsent = || io::Error::other("it named an adapter that it had not sent");
        digest.map(|digest| self.whole.get(&digest).cloned().ok_or_else(unsent)).transpose()
    }
}

fn pack(factor: &[u16]) -> String {
    BASE64_STANDARD.encode(Vec::from_iter(factor.iter().map(|bits| bits.to_le_bytes())).as_flattened())
}

fn unpack(text: &str) -> io::Result<Box<[u16]>> {
    let bytes = BASE64_STANDARD.decode(text).map_err(io::Error::other)?;
    Ok(bytes.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_adapter_crosses_once_and_is_forgotten_when_it_is_dropped() {
        let digest = Digest([3; 32]);
        let changes = [("w".into(), Change { rank: 1, down: [1, 0xfffe].into(), up: [7].into() })].into();
        let adapter = Arc::new(Adapter { digest, dtype: DType::F16, changes });
        let mut sent = Sent::default();
        let mut received = Received::default();
        sent.announce([&adapter], |part| received.take(part)).unwrap();
        sent.announce([&adapter], |part| panic!("{part:?} is sent again")).unwrap();

        let arrived = received.get(Some(digest)).unwrap().unwrap();
        assert_eq!((arrived.dtype, &*arrived.changes["w"].down), (DType::F16, &[1, 0xfffe][..]));
        drop(adapter);
        sent.announce([], |part| received.take(part)).unwrap();
        assert!(received.get(Some(digest)).is_err());
    }
}
