//! What goes over a control link: JSON values, each after its length in eight big-endian bytes, so that nothing is too
//! large to send. Activations follow their frame as little-endian floats, and pixels as they are, after their own length.

use std::io::{self, Read, Write};
use std::sync::Arc;

use jumar_actors::scheduler::Intent;
use jumar_actors::{SequenceId, Stats, Update};
use jumar_devices::sampling::SpanMasks;
use jumar_devices::{Adapter, Digest, Parcel, Picture, Rank, SpanOutput};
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

/// What goes before the frames of a [`Picture`].
#[derive(Serialize, Deserialize)]
struct PictureHead {
    digest: Digest,
    width: usize,
    height: usize,
    tile: usize,
    frames: usize,
}

pub(super) fn write(stream: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    write_counted(stream, |bytes| Ok(serde_json::to_writer(bytes, message)?))
}

pub(crate) fn write_frame(stream: &mut impl Write, frame: &Frame) -> io::Result<()> {
    write(stream, frame)?;
    match frame {
        Frame::Rows(parcel) => write_counted(stream, |bytes| {
            bytes.extend(parcel.numbers.iter().flat_map(|number| number.to_le_bytes()));
            Ok(())
        }),
        Frame::Submit(_, submission) => {
            submission.pictures.iter().try_for_each(|picture| write_picture(stream, picture))
        }
        _ => Ok(()),
    }
}

/// A request may have gigabytes of pixels. To encode or copy them first would leave the link silent for too long.
fn write_picture(stream: &mut impl Write, picture: &Picture) -> io::Result<()> {
    let Picture { digest, width, height, tile, ref frames } = *picture;
    write(stream, &PictureHead { digest, width, height, tile, frames: frames.len() })?;
    for pixels in frames {
        stream.write_all(&(pixels.len() as u64).to_be_bytes())?;
        stream.write_all(pixels)?;
    }
    Ok(())
}

fn write_counted(stream: &mut impl Write, fill: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> io::Result<()> {
    let mut bytes = vec![0; size_of::<u64>()];
    fill(&mut bytes)?;
    let (length, content) = bytes.split_at_mut(size_of::<u64>());
    length.copy_from_slice(&(content.len() as u64).to_be_bytes());
    stream.write_all(&bytes)
}

pub(super) fn read<T: DeserializeOwned>(stream: &mut impl Read, most_bytes: u64) -> io::Result<T> {
    Ok(serde_json::from_slice(&read_counted(stream, most_bytes)?)?)
}

/// Only a host that has passed the handshake sends frames, so any size goes. Memory is taken as the bytes arrive.
pub(crate) fn read_frame(stream: &mut impl Read) -> io::Result<Frame> {
    let mut frame = read(stream, u64::MAX)?;
    match &mut frame {
        Frame::Rows(parcel) => {
            let bytes = read_counted(stream, u64::MAX)?;
            parcel.numbers = bytes.as_chunks().0.iter().map(|&number| f32::from_le_bytes(number)).collect();
        }
        Frame::Submit(_, submission) => {
            for _ in 0..submission.placed_pictures() {
                submission.pictures.push(Arc::new(read_picture(stream)?));
            }
        }
        _ => {}
    }
    Ok(frame)
}

fn read_picture(stream: &mut impl Read) -> io::Result<Picture> {
    let PictureHead { digest, width, height, tile, frames } = read(stream, u64::MAX)?;
    let frames = (0..frames).map(|_| read_counted(stream, u64::MAX).map(Vec::into_boxed_slice));
    Ok(Picture { digest, width, height, tile, frames: frames.collect::<io::Result<_>>()? })
}

fn read_counted(stream: &mut impl Read, most_bytes: u64) -> io::Result<Vec<u8>> {
    let mut length = [0; size_of::<u64>()];
    stream.read_exact(&mut length)?;
    let length = u64::from_be_bytes(length);
    if length > most_bytes {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it does not speak this Jumar's control protocol"));
    }
    let mut bytes = Vec::new();
    if (stream.take(length).read_to_end(&mut bytes)? as u64) < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::super::samples::{frames, showing};
    use super::*;

    #[test]
    fn a_cut_frame_is_never_taken_for_a_whole_one() {
        for frame in frames() {
            let mut bytes = Vec::new();
            write_frame(&mut bytes, &frame).unwrap();
            assert_eq!(format!("{:?}", read_frame(&mut &bytes[..]).unwrap()), format!("{frame:?}"));
            assert!((0..bytes.len()).all(|cut| read_frame(&mut &bytes[..cut]).is_err()));
        }
    }

    /// Keeps only the size of each write.
    struct Sizes(Vec<usize>);

    impl Write for Sizes {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.push(bytes.len());
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn five_gibibytes_of_pixels_go_a_frame_at_a_time() {
        const FRAME: usize = 16 << 20;
        let mut sizes = Sizes(Vec::new());
        write_frame(&mut sizes, &showing(vec![0; FRAME], 320)).unwrap();
        assert!(sizes.0.iter().sum::<usize>() > 5 << 30);
        assert_eq!(sizes.0.iter().max(), Some(&FRAME));
    }
}
