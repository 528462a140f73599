//! How two hosts make sure that they belong to the same engine, before anything else crosses the link.
//!
//! Each proves that it knows the cluster's key by signing both sides' fresh nonces, so the key never travels and a
//! recorded handshake is of no use. The link is not encrypted: like HCCL's own traffic, it needs a trusted network.

use std::io::{self, Read};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use ring::rand::{SystemRandom, generate};
use ring::{digest, hmac};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::holding::Holding;
use super::wire;

/// A stranger can hold the leader up for no longer, and make it read no more.
const LEADER_PATIENCE: Duration = Duration::from_secs(2);
const MESSAGE_BYTES: u64 = 1 << 16;
/// The leader takes its callers one at a time.
const FOLLOWER_PATIENCE: Duration = Duration::from_secs(60);

/// Names and values that must be the same on both hosts.
pub(in crate::runtime) type Terms = Vec<(String, String)>;
type Nonce = [u8; 16];

// Every version of Jumar must be able to read these three, or a difference in version could not be reported.

#[derive(Serialize, Deserialize)]
struct Challenge {
    nonce: Nonce,
}

#[derive(Serialize, Deserialize)]
struct Application {
    nonce: Nonce,
    proof: Vec<u8>,
    terms: Terms,
    #[serde(rename = "replicas")]
    holding: Holding,
}

/// The leader's proof, or why it refuses.
type Verdict = Result<Vec<u8>, String>;

pub(super) struct Handshake {
    key: hmac::Key,
    terms: Terms,
}

impl Handshake {
    pub(super) fn new(key: Option<&str>, terms: Terms) -> Self {
        Self { key: hmac::Key::new(hmac::HMAC_SHA256, key.unwrap_or_default().as_bytes()), terms }
    }

    /// The leader's side. Returns what the host that called has, all of which was `absent`.
    pub(super) fn admit(&self, stream: &mut TcpStream, absent: &[usize]) -> io::Result<Holding> {
        stream.set_nonblocking(false)?;
        let nonce = nonce()?;
        wire::write(stream, &Challenge { nonce })?;
        let application: Application = read(stream, LEADER_PATIENCE)?;
        let nonces = [nonce, application.nonce];
        let verdict: Verdict = self.judge(&application, nonces, absent).map(|()| self.prove("leader", nonces));
        wire::write(stream, &verdict)?;
        verdict.map(|_| application.holding).map_err(io::Error::other)
    }

    /// A follower's side.
    pub(super) fn apply(&self, stream: &mut TcpStream, holding: Holding) -> io::Result<()> {
        let nonces = [read::<Challenge>(stream, FOLLOWER_PATIENCE)?.nonce, nonce()?];
        let proof = self.prove("follower", nonces);
        wire::write(stream, &Application { nonce: nonces[1], proof, terms: self.terms.clone(), holding })?;
        let proof = read::<Verdict>(stream, FOLLOWER_PATIENCE)?.map_err(io::Error::other)?;
        self.verify("leader", nonces, &proof).map_err(io::Error::other)
    }

    fn judge(&self, application: &Application, nonces: [Nonce; 2], absent: &[usize]) -> Result<(), String> {
        self.verify("follower", nonces, &application.proof)?;
        for (name, ours) in &self.terms {
            let theirs =
                application.terms.iter().find(|(other, _)| other == name).map_or("nothing", |(_, value)| value);
            if theirs != ours {
                return Err(format!("the hosts differ in {name}: the leader has {ours}, and the other {theirs}"));
            }
        }
        let mut holding = application.holding.clone();
        if holding.is_empty() || !holding.all(|number| absent.contains(&number)) {
            let advice =
                "check --node-rank, --data-parallel-rank, --data-parallel-start-rank and --data-parallel-size-local";
            return Err(format!("the leader does not wait for this host's replicas or stages; {advice}"));
        }
        Ok(())
    }

    fn prove(&self, role: &str, nonces: [Nonce; 2]) -> Vec<u8> {
        hmac::sign(&self.key, &statement(role, nonces)).as_ref().to_vec()
    }

    fn verify(&self, role: &str, nonces: [Nonce; 2], proof: &[u8]) -> Result<(), String> {
        hmac::verify(&self.key, &statement(role, nonces), proof)
            .map_err(|_| "the hosts differ in JUMAR_CLUSTER_KEY, or in the API key that stands in for it".to_owned())
    }
}

/// A short name for a long text.
pub(in crate::runtime) fn digest(text: &str) -> String {
    digest::digest(&digest::SHA256, text.as_bytes()).as_ref()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

fn statement(role: &str, nonces: [Nonce; 2]) -> Vec<u8> {
    [role.as_bytes(), nonces.as_flattened()].concat()
}

fn nonce() -> io::Result<Nonce> {
    Ok(generate(&SystemRandom::new()).map_err(|_| io::Error::other("the system gives no random numbers"))?.expose())
}

fn read<T: DeserializeOwned>(stream: &TcpStream, patience: Duration) -> io::Result<T> {
    wire::read(&mut Hurried { stream, deadline: Instant::now() + patience }, MESSAGE_BYTES)
}

/// Bounds the time of a whole message, which a socket's own timeout does not.
struct Hurried<'a> {
    stream: &'a TcpStream,
    deadline: Instant,
}

impl Read for Hurried<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut)?;
        self.stream.set_read_timeout(Some(left))?;
        self.stream.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    /// What the follower is told by a leader with the key "secret" and version 1, which waits for replicas 1 and 2.
    fn apply(key: Option<&str>, version: &str, replicas: Holding) -> Result<(), String> {
        let host = |key, version: &str| Handshake::new(key, vec![("the version".to_owned(), version.to_owned())]);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        std::thread::scope(|scope| {
            let leader = scope.spawn(|| host(Some("secret"), "1").admit(&mut listener.accept().unwrap().0, &[1, 2]));
            let result = host(key, version).apply(&mut stream, replicas.clone());
            assert_eq!(leader.join().unwrap().ok(), result.is_ok().then_some(replicas));
            result.map_err(|error| error.to_string())
        })
    }

    #[test]
    fn only_a_host_with_the_same_key_and_terms_and_awaited_replicas_is_admitted() {
        assert_eq!(apply(Some("secret"), "1", 1..3), Ok(()));
        assert!(apply(Some("guess"), "2", 1..3).unwrap_err().contains("JUMAR_CLUSTER_KEY"));
        assert!(apply(None, "1", 1..3).unwrap_err().contains("JUMAR_CLUSTER_KEY"));
        assert!(
            apply(Some("secret"), "2", 1..3).unwrap_err().contains("the version: the leader has 1, and the other 2")
        );
        for replicas in [0..2, 2..usize::MAX, 1..1] {
            assert!(apply(Some("secret"), "1", replicas).unwrap_err().contains("--data-parallel-start-rank"));
        }
    }
}
