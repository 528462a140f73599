//! Computing a prompt in one engine, and its reply in another.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use crate::Secret;

/// A request's part in a transfer between engines that have [`TransferSettings`].
///
/// ```no_run
/// # fn serve(prefill: &jumar::Engine, decode: &jumar::Engine) -> jumar::Result<()> {
/// use jumar::{Request, Transfer};
///
/// let mut request = Request::new("Once upon a time");
/// request.transfer = Some(Transfer::HandOver);
/// let handover = prefill.generate(request.clone())?.wait()?.handover;
/// request.transfer = handover.map(Transfer::TakeOver);
/// println!("{}", decode.generate(request)?.wait()?.text());
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transfer {
    /// Computes the prompt and one token, and keeps the prompt's cache for another engine to fetch.
    HandOver,
    /// Fetches the cache of the same prompt from the engine that gave this out. If that fails for any reason, the prompt
    /// is computed here.
    TakeOver(Handover),
}

/// What an engine needs to fetch a prompt's cache from another. It may pass through clients, who can change it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Handover {
    /// The IP address of the host that has the cache.
    pub host: String,
    /// Its port for transfers.
    pub port: u16,
    /// Names the model, its weights and the types of its cache.
    pub engine_id: String,
    /// Nobody can fetch the cache without it.
    pub secret: String,
    /// Of all the above, by the cluster's key. It is empty if there is no key.
    pub signature: String,
}

/// How an engine exchanges prompts with others that serve the same model.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransferSettings {
    /// It takes requests with [`Transfer::HandOver`].
    pub hands_over: bool,
    /// It takes requests with [`Transfer::TakeOver`].
    pub takes_over: bool,
    /// Where it listens if it hands over, and where its handovers send their takers.
    pub address: IpAddr,
    /// The port there, to which each host adds the number of its first replica. With 0 the system chooses.
    pub port: u16,
    /// A secret of all the engines, which no client may know. Without one, transfers keep to loopback, and what they
    /// bring stays out of the prefix cache.
    pub key: Option<Secret>,
    /// The host's memory for caches that wait to be fetched. By default a quarter of what is free at the start.
    pub buffer_bytes: Option<usize>,
    /// How long such a cache waits.
    pub lifetime: Duration,
    /// A transfer fails if a peer takes longer than this over one block.
    pub stall_timeout: Duration,
}

impl Default for TransferSettings {
    /// Both ways, on loopback.
    fn default() -> Self {
        Self {
            hands_over: true,
            takes_over: true,
            address: Ipv4Addr::LOCALHOST.into(),
            port: 14_579,
            key: None,
            buffer_bytes: None,
            lifetime: Duration::from_secs(480),
            stall_timeout: Duration::from_secs(10),
        }
    }
}
