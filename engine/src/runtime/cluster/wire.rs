//! What goes over a control link: JSON values, each after its length in four big-endian bytes. Activations follow
//! their frame as little-endian floats, after their own length.

use std::io::{self, Read, Write};
use std::sync::Arc;

use jumar_actors::scheduler::Intent;
use jumar_actors::{SequenceId, Stats, Update};
use jumar_devices::sampling::SpanMasks;
use jumar_devices::{Adapter, Parcel, Rank, SpanOutput};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::adapters::AdapterPart;
use super::portable::Portable;
use super::steps::Shipment;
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
    /// From a scheduler, for the host whose first rank this is.
    Step(Rank, Shipment),
    /// From a scheduler, for the rank that samples for its replica.
    Masks(usize, SpanMasks),
    /// From a rank, for its scheduler.
    Completed(Rank, Vec<SpanOutput>),
    /// From one CPU rank to another.
    Rows(Parcel),
    /// The link's own threads send and take these.
    Adapter(AdapterPart),
    /// The last frame.
    Stop(Outcome),
}

impl Frame {
    /// The adapters that it names, which the other host must have first.
    pub(super) fn adapters(&self) -> Vec<&Arc<Adapter>> {
        match self {
            Self::Submit(_, submission) => submission.adapters().collect(),
            Self::Step(_, shipment) => shipment.adapters().collect(),
            _ => Vec::new(),
        }
    }
}

pub(super) fn write(stream: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    write_counted(stream, |bytes| Ok(serde_json::to_writer(bytes, message)?))
}

pub(super) fn write_frame(stream: &mut impl Write, frame: &Frame) -> io::Result<()> {
    write(stream, frame)?;
    let Frame::Rows(parcel) = frame else { return Ok(()) };
    write_counted(stream, |bytes| {
        bytes.extend(parcel.numbers.iter().flat_map(|number| number.to_le_bytes()));
        Ok(())
    })
}

fn write_counted(stream: &mut impl Write, fill: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> io::Result<()> {
    let mut bytes = vec![0; size_of::<u32>()];
    fill(&mut bytes)?;
    let length = u32::try_from(bytes.len() - size_of::<u32>()).map_err(io::Error::other)?;
    bytes[..size_of::<u32>()].copy_from_slice(&length.to_be_bytes());
    stream.write_all(&bytes)
}

pub(super) fn read<T: DeserializeOwned>(stream: &mut impl Read, most_bytes: u32) -> io::Result<T> {
    Ok(serde_json::from_slice(&read_counted(stream, most_bytes)?)?)
}

/// Only a host that has passed the handshake sends frames, so any size goes. Memory is taken as the bytes arrive.
pub(crate) fn read_frame(stream: &mut impl Read) -> io::Result<Frame> {
    let mut frame = read(stream, u32::MAX)?;
    if let Frame::Rows(parcel) = &mut frame {
        let bytes = read_counted(stream, u32::MAX)?;
        parcel.numbers = bytes.as_chunks().0.iter().map(|&number| f32::from_le_bytes(number)).collect();
    }
    Ok(frame)
}

fn read_counted(stream: &mut impl Read, most_bytes: u32) -> io::Result<Vec<u8>> {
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
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_frame_is_never_taken_for_a_whole_one() {
        let parcel = Parcel { from: Rank::default(), to: Rank::default(), numbers: vec![0.1, f32::NAN, -0.0] };
        for frame in [Frame::Notice("key".into(), vec![1, 2, 3]), Frame::Rows(parcel)] {
            let mut bytes = Vec::new();
            write_frame(&mut bytes, &frame).unwrap();
            assert_eq!(format!("{:?}", read_frame(&mut &bytes[..]).unwrap()), format!("{frame:?}"));
            assert!((0..bytes.len()).all(|cut| read_frame(&mut &bytes[..cut]).is_err()));
        }
    }
}
