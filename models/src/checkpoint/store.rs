//! The tensors of a checkpoint's safetensors files, by name.
//!
//! Only headers are kept. Data is read at its position into the caller's buffer, never mapped, so none of the file
//! stays resident, and a file that is cut short under us is an error, not a signal.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jumar_devices::DType;
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::shards;
use crate::error::At;
use crate::{Error, Result, json};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// Up to this many unwanted bytes between two rows cost less to copy than another system call does.
const MAX_SKIPPED_BYTES: usize = 4096;
/// How much is read at once where only some columns are kept.
const BAND_BYTES: usize = 256 << 10;

pub(super) struct Store {
    folder: PathBuf,
    tensors: HashMap<String, Stored>,
}

struct Shard {
    path: PathBuf,
    file: File,
}

/// A tensor in a file.
pub(super) struct Stored {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    shard: Arc<Shard>,
    start: u64,
}

/// Consecutive rows of a [`Stored`] tensor, whose shape has been checked.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    pub stored: &'a Stored,
    pub shape: [usize; 2],
    first_row: usize,
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut tensors = HashMap::new();
        for name in shards::list(folder)? {
            let path = folder.join(name);
            let shard = Arc::new(Shard { file: json::open(&path)?, path });
            let (header, data_start) = shard.header()?;
            for (name, info) in header.tensors() {
                let (shape, start) = (info.shape.clone(), data_start + info.data_offsets.0 as u64);
                let stored = Stored { name: name.clone(), dtype: info.dtype, shape, shard: shard.clone(), start };
                if let Some(twin) = tensors.insert(name, stored) {
                    let other = shard.path.display();
                    return Err(twin.error(format_args!("is also in {other}; remove the file that does not belong")));
                }
            }
        }
        Ok(Self { folder: folder.into(), tensors })
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn get(&self, name: &str) -> Result<&Stored> {
        let advice = "check that the weights are complete and belong to this config.json";
        self.tensors.get(name).ok_or_else(|| self.missing(name, advice))
    }

    pub fn missing(&self, name: &str, advice: &str) -> Error {
        Error::at(&self.folder, format_args!("the checkpoint has no tensor `{name}`; {advice}"))
    }
}

impl Shard {
    /// The header, and where the data starts.
    fn header(&self) -> Result<(Metadata, u64)> {
        let damaged = |problem: &dyn Display| Error::at(&self.path, format_args!("{problem}; download it again"));
        let size = self.file.metadata().at(&self.path)?.len();
        let mut start = [0; 32];
        self.file.read_exact_at(&mut start[..size.min(32) as usize], 0).at(&self.path)?;
        json::refuse_lfs_pointer(&self.path, &start)?;

        let length = u64::from_le_bytes(start.as_chunks().0[0]);
        if size > 8 && length > MAX_HEADER_BYTES {
            return Err(damaged(&"is not a safetensors file"));
        }
        if size <= 8 || size - 8 < length {
            return Err(damaged(&format_args!("is truncated: it ends within its header, after {size} bytes")));
        }
        let mut header = vec![0; length as usize];
        self.file.read_exact_at(&mut header, 8).at(&self.path)?;
        let header: Metadata = serde_json::from_slice(&header)
            .map_err(|error| damaged(&format_args!("has a damaged safetensors header ({error})")))?;

        let expected = (8 + length).saturating_add(header.data_len() as u64);
        if size != expected {
            let problem = if size < expected { "is truncated" } else { "is too long" };
            return Err(damaged(&format_args!("{problem}: it has {size} bytes where its header says {expected}")));
        }
        Ok((header, 8 + length))
    }
}

impl Stored {
    /// The tensor as a matrix of that shape. Dimensions of 1 do not count, so vectors and scalars are matrices too.
    pub fn matrix(&self, shape: [usize; 2]) -> Result<Matrix<'_>> {
        let significant = |size: &&usize| **size != 1;
        if !self.shape.iter().filter(significant).eq(shape.iter().filter(significant)) {
            return Err(self.misshapen(if shape[1] == 1 { &shape[..1] } else { &shape }));
        }
        Ok(Matrix { stored: self, shape, first_row: 0 })
    }

    /// One of the matrices along the tensor's first dimension.
    pub fn stacked(&self, index: usize, shape: [usize; 2]) -> Result<Matrix<'_>> {
        let count = self.shape.first().copied().unwrap_or(0);
        if index >= count || self.shape[1..] != shape {
            return Err(self.misshapen(&[count.max(index + 1), shape[0], shape[1]]));
        }
        Ok(Matrix { stored: self, shape, first_row: index * shape[0] })
    }

    pub fn error(&self, problem: impl Display) -> Error {
        Error::at(&self.shard.path, format_args!("the tensor `{}` {problem}", self.name))
    }

    fn misshapen(&self, expected: &[usize]) -> Error {
        self.error(format_args!(
            "has the shape {:?} where config.json implies {expected:?}; check that the two belong together",
            self.shape
        ))
    }
}

impl Matrix<'_> {
    pub fn rows_from(self, first: usize, rows: usize) -> Self {
        Self { shape: [rows, self.shape[1]], first_row: self.first_row + first, ..self }
    }

    pub fn float_type(&self) -> Result<DType> {
        match self.stored.dtype {
            Dtype::BF16 => Ok(DType::BF16),
            Dtype::F16 => Ok(DType::F16),
            Dtype::F32 => Ok(DType::F32),
            other => Err(self.stored.error(format_args!(
                "holds {other} where BF16, F16 or F32 is expected; if it is quantised, the folder does not say how"
            ))),
        }
    }

    /// The bytes of a rectangle, row by row.
    pub fn read(&self, rows: &Range<usize>, columns: &Range<usize>) -> Result<Vec<u8>> {
        if rows.end > self.shape[0] || columns.end > self.shape[1] {
            return Err(self.stored.error(format_args!("has no rows {rows:?} and columns {columns:?}")));
        }
        let (pitch, wanted) = (self.shape[1] * self.item_bytes(), columns.len() * self.item_bytes());
        let mut data = vec![0; rows.len() * wanted];
        if data.is_empty() {
            return Ok(data);
        }
        let fill = |buffer: &mut [u8], row| {
            let read = self.stored.shard.file.read_exact_at(buffer, self.position(row, columns.start));
            read.map_err(|error| self.stored.error(format_args!("cannot be read: {error}")))
        };
        if wanted == pitch {
            fill(&mut data, rows.start)?;
            return Ok(data);
        }

        let band_rows = if pitch - wanted > MAX_SKIPPED_BYTES { 1 } else { BAND_BYTES.div_ceil(pitch) };
        let mut band = vec![0; band_rows.min(rows.len()) * pitch];
        for (kept, row) in data.chunks_mut(band_rows * wanted).zip(rows.clone().step_by(band_rows)) {
            fill(&mut band[..(kept.len() / wanted - 1) * pitch + wanted], row)?;
            for (to, from) in kept.chunks_mut(wanted).zip(band.chunks(pitch)) {
                to.copy_from_slice(&from[..wanted]);
            }
        }
        Ok(data)
    }

    /// Asks the kernel to read `rows` ahead.
    pub fn page_in(&self, rows: &Range<usize>) {
        read_ahead(&self.stored.shard.file, self.position(rows.start, 0)..self.position(rows.end, 0));
    }

    fn item_bytes(&self) -> usize {
        self.stored.dtype.bitsize() / 8
    }

    fn position(&self, row: usize, column: usize) -> u64 {
        self.stored.start + (((self.first_row + row) * self.shape[1] + column) * self.item_bytes()) as u64
    }
}

#[cfg(target_os = "linux")]
fn read_ahead(file: &File, bytes: Range<u64>) {
    use std::os::fd::AsRawFd;
    // Linux cuts each request down to the disk's own read-ahead size, which is seldom less than this.
    const REQUEST: u64 = 128 << 10;
    for start in bytes.clone().step_by(REQUEST as usize) {
        let length = REQUEST.min(bytes.end - start);
        // SAFETY: the call takes no pointers, and `file` keeps the descriptor open.
        unsafe { libc::posix_fadvise(file.as_raw_fd(), start as _, length as _, libc::POSIX_FADV_WILLNEED) };
    }
}

#[cfg(not(target_os = "linux"))]
fn read_ahead(_file: &File, _bytes: Range<u64>) {}
