//! What goes over a control link: JSON values, each after its length in four big-endian bytes.

use std::io::{self, Read, Write};
use std::sync::Arc;

use jumar_actors::scheduler::Intent;
use jumar_actors::{Failure, Request, SequenceId, Stats, Terms, Update};
use jumar_devices::TokenId;
use jumar_devices::sampling::{Params, Sampler};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::runtime::Constraints;
use crate::runtime::switchboard::Outcome;

/// A message after the handshake.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Frame {
    /// Nothing to say, but alive.
    Ping,
    Notice(String, Vec<u8>),
    Intent(Intent),
    /// From the leader, for a replica.
    Submit(usize, Vec<(SequenceId, Portable)>),
    /// From the leader, for a replica.
    Cancel(usize, SequenceId, Failure),
    /// To the leader.
    Updates(Vec<(SequenceId, Update)>),
    /// To the leader, of a replica.
    Stats(usize, Box<Stats>),
    /// The last frame.
    Stop(Outcome),
}

/// A [`Request`] that has not begun to sample. Its choices differ only in their seeds, so all else travels once.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Portable {
    prompt: Arc<[TokenId]>,
    params: Params,
    /// The source of the constraint.
    constraint: Option<String>,
    seeds: Vec<u64>,
    terms: Terms,
}

impl Portable {
    pub(super) fn new(Request { choices, terms }: Request) -> Self {
        let first = choices.first();
        Self {
            prompt: first.map(|sampler| sampler.prompt().clone()).unwrap_or_default(),
            params: first.map(|sampler| sampler.params().clone()).unwrap_or_default(),
            constraint: first.and_then(Sampler::constraint_source),
            seeds: choices.iter().map(|sampler| sampler.params().seed).collect(),
            terms,
        }
    }

    pub(super) fn choices(&self) -> usize {
        self.seeds.len()
    }

    pub(super) fn restore(self, constraints: &Constraints) -> Result<Request> {
        let choices = self.seeds.into_iter().map(|seed| {
            let constraint = self.constraint.as_deref().map(&**constraints).transpose()?;
            Ok(Sampler::new(self.prompt.clone(), Params { seed, ..self.params.clone() }, constraint))
        });
        Ok(Request { choices: choices.collect::<Result<_>>()?, terms: self.terms })
    }
}

pub(super) fn write(stream: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut bytes = vec![0; size_of::<u32>()];
    serde_json::to_writer(&mut bytes, message)?;
    let length = u32::try_from(bytes.len() - size_of::<u32>()).map_err(io::Error::other)?;
    bytes[..size_of::<u32>()].copy_from_slice(&length.to_be_bytes());
    stream.write_all(&bytes)
}

pub(super) fn read<T: DeserializeOwned>(stream: &mut impl Read, most_bytes: u32) -> io::Result<T> {
    let mut length = [0; size_of::<u32>()];
    stream.read_exact(&mut length)?;
    let length = u32::from_be_bytes(length);
    if length > most_bytes {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it does not speak Jumar's control protocol"));
    }
    let mut bytes = Vec::new();
    if stream.take(length.into()).read_to_end(&mut bytes)? < length as usize {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(serde_json::from_slice(&bytes)?)
}

/// Only a host that has passed the handshake sends frames, so any size goes. Memory is taken as the bytes arrive.
pub(crate) fn read_frame(stream: &mut impl Read) -> io::Result<Frame> {
    read(stream, u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_crosses_the_link_unchanged() {
        let params = Params { temperature: 0.7, seed: u64::MAX, logit_bias: [(3, -0.1)].into(), ..Params::default() };
        let terms =
            Terms { max_tokens: 9, stop_tokens: [2].into(), priority: i64::MIN, cache_salt: Some("é\n".into()) };
        let request =
            Request { choices: vec![Sampler::new([5, 6].into(), params.clone(), None)], terms: terms.clone() };
        let mut bytes = Vec::new();
        write(&mut bytes, &Portable::new(request)).unwrap();
        let constraints: Constraints = Arc::new(|_| unreachable!());
        let back = read::<Portable>(&mut &bytes[..], u32::MAX).unwrap().restore(&constraints).unwrap();
        assert_eq!((&**back.choices[0].prompt(), back.choices[0].params(), back.terms), (&[5, 6][..], &params, terms));
    }

    #[test]
    fn a_further_choice_adds_only_its_seed() {
        let params = Params { allowed_tokens: Some((0..1000).collect()), ..Params::default() };
        let sent = |choices| {
            let sampler = |seed| Sampler::new([5].into(), Params { seed, ..params.clone() }, None);
            let terms = Terms { max_tokens: 1, stop_tokens: [].into(), priority: 0, cache_salt: None };
            let mut bytes = Vec::new();
            write(&mut bytes, &Portable::new(Request { choices: (0..choices).map(sampler).collect(), terms })).unwrap();
            bytes
        };
        assert_eq!(sent(3).len(), sent(1).len() + ",1,2".len());
        let constraints: Constraints = Arc::new(|_| unreachable!());
        let back = read::<Portable>(&mut &sent(3)[..], u32::MAX).unwrap().restore(&constraints).unwrap();
        assert_eq!(Vec::from_iter(back.choices.iter().map(|sampler| sampler.params().seed)), [0, 1, 2]);
    }

    #[test]
    fn a_cut_frame_is_never_taken_for_a_whole_one() {
        let mut bytes = Vec::new();
        write(&mut bytes, &Frame::Notice("key".into(), vec![1, 2, 3])).unwrap();
        assert!(read_frame(&mut &bytes[..]).is_ok());
        assert!((0..bytes.len()).all(|cut| read_frame(&mut &bytes[..cut]).is_err()));
    }
}
