//! What goes over a control link: JSON values, each after its length in four big-endian bytes.

use std::io::{self, Read, Write};

use jumar_actors::scheduler::Intent;
use jumar_actors::{SequenceId, Stats, Update};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::portable::Portable;
use crate::runtime::switchboard::{Order, Outcome};

/// A message after the handshake.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Frame {
    /// Nothing to say, but alive.
    Ping,
    Notice(String, Vec<u8>),
    Intent(Intent),
    /// From the leader, for a replica.
    Submit(usize, Portable),
    /// From the leader, for a replica.
    Order(usize, Order),
    /// To the leader.
    Updates(Vec<(SequenceId, Update)>),
    /// To the leader, of a replica.
    Stats(usize, Box<Stats>),
    /// The last frame.
    Stop(Outcome),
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
    fn a_cut_frame_is_never_taken_for_a_whole_one() {
        let mut bytes = Vec::new();
        write(&mut bytes, &Frame::Notice("key".into(), vec![1, 2, 3])).unwrap();
        assert!(read_frame(&mut &bytes[..]).is_ok());
        assert!((0..bytes.len()).all(|cut| read_frame(&mut &bytes[..cut]).is_err()));
    }
}
