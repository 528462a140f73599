//! What ranks and their hub say to each other: frames of five words and a payload.

use std::fmt;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use crate::error::{Error, Result};
use crate::math::dtype::DType;
use crate::settings::Family;

pub(super) type Words = [u64; 5];

pub(super) fn send(mut link: &UnixStream, words: &Words, payload: &[u8]) -> io::Result<()> {
    let header = words.iter().copied().chain([payload.len() as u64]).flat_map(u64::to_le_bytes);
    let mut frame: Vec<u8> = header.collect();
    frame.extend_from_slice(payload);
    link.write_all(&frame)
}

pub(super) fn receive(mut link: &UnixStream) -> io::Result<(Words, Vec<u8>)> {
    let mut header = [[0; 8]; 6];
    link.read_exact(header.as_flattened_mut())?;
    let [words @ .., len] = header.map(u64::from_le_bytes);
    let mut payload = vec![0; len as usize];
    link.read_exact(&mut payload)?;
    Ok((words, payload))
}

/// A rank that has gone does not matter here: the hub notices when it next reads.
pub(super) fn send_reply(link: &UnixStream, reply: std::result::Result<&[u8], &Error>) {
    let (code, payload) = reply.map_or_else(|error| (error.code, error.text.as_bytes()), |data| (0, data));
    let _ = send(link, &[code as u64, 0, 0, 0, 0], payload);
}

pub(super) fn receive_reply(link: &UnixStream) -> Result<Vec<u8>> {
    match receive(link) {
        Ok(([0, ..], data)) => Ok(data),
        Ok(([code, ..], text)) => Err(Error { code: code as i32, text: String::from_utf8_lossy(&text).into_owned() }),
        Err(_) => Err(error!(HCCL_REMOTE, "the link to the rank that made the root info is lost")),
    }
}

/// A rank's first frame.
#[derive(Clone, Copy)]
pub(super) struct Member {
    pub rank: u32,
    pub ranks: u32,
    pub process: u32,
    pub device: u32,
}

impl Member {
    pub fn words(self) -> Words {
        [self.rank, self.ranks, self.process, self.device, 0].map(u64::from)
    }

    pub fn from_words(words: Words) -> Self {
        let [rank, ranks, process, device, _] = words.map(|word| word as u32);
        Self { rank, ranks, process, device }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    Broadcast,
}

/// Everything about a collective on which the ranks must agree.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Request {
    pub collective: Collective,
    pub count: u64,
    /// An `HcclDataType`, whose values are not those of `aclDataType`.
    pub dtype: u32,
    /// An `HcclReduceOp`, or a broadcast's root.
    pub detail: u32,
    /// Its number among the collectives captured on this communicator, or 0 outside a graph.
    pub capture: u64,
}

impl Request {
    pub fn new(collective: Collective, count: u64, dtype: u32, detail: u32) -> Self {
        Self { collective, count, dtype, detail, capture: 0 }
    }

    pub fn words(self) -> Words {
        [self.collective as u64, self.count, self.dtype.into(), self.detail.into(), self.capture]
    }

    pub fn from_words([collective, count, dtype, detail, capture]: Words) -> Self {
        use Collective::{AllGather, AllReduce, Broadcast, ReduceScatter};
        let collective = [AllReduce, AllGather, ReduceScatter, Broadcast][collective as usize % 4];
        Self { collective, count, dtype: dtype as u32, detail: detail as u32, capture }
    }

    pub fn dtype(self) -> Result<DType> {
        use DType::{BF16, F16, F32, I8, I16, I32, I64, U8, U64};
        let known = [I8, I16, I32, F16, F32, I64, U64, U8].get(self.dtype as usize).copied();
        let dtype = known.or((self.dtype == 11).then_some(BF16));
        dtype.ok_or_else(|| error!(HCCL_UNSUPPORTED, "HcclDataType {} is not emulated", self.dtype))
    }

    pub fn check(self, family: Family, ranks: u32) -> Result {
        let dtype = self.dtype()?;
        let detail = self.detail;
        require!(dtype != DType::BF16 || !family.is_310p(), HCCL_UNSUPPORTED, "310P has no bf16");
        match self.collective {
            Collective::Broadcast => {
                require!(detail < ranks, HCCL_PARAMETER, "the root is {detail}, of {ranks} ranks");
            }
            Collective::AllReduce | Collective::ReduceScatter => {
                require!(detail <= 3, HCCL_PARAMETER, "there is no HcclReduceOp {detail}");
                let offered = match dtype {
                    DType::U8 => false,
                    DType::U64 => family == Family::Ascend950,
                    DType::I64 => !family.is_310p(),
                    _ => true,
                };
                require!(offered, HCCL_UNSUPPORTED, "{dtype:?} cannot be reduced on {family:?}");
            }
            Collective::AllGather => {}
        }
        Ok(())
    }

    /// What each rank sends, and what it receives.
    pub fn bytes(self, ranks: u32) -> Result<[usize; 2]> {
        let part = (self.count as usize).saturating_mul(self.dtype()?.size());
        let whole = part.saturating_mul(ranks as usize);
        Ok(match self.collective {
            Collective::AllGather => [part, whole],
            Collective::ReduceScatter => [whole, part],
            Collective::AllReduce | Collective::Broadcast => [part, part],
        })
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { collective, count, dtype, detail, capture } = self;
        write!(f, "{collective:?} of {count} elements of type {dtype} with op or root {detail}, ")?;
        if *capture == 0 { write!(f, "outside a graph") } else { write!(f, "captured as number {capture}") }
    }
}
