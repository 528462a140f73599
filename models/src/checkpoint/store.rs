//! The tensors of a checkpoint's safetensors files, by name.
//!
//! Only headers are kept. Data is read at its position into the caller's buffer, never mapped, so none of the file
//! stays resident, and a file that is cut short under us is an error, not a signal.

use std::cell::Cell;
use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::bands::Bands;
use super::matrix::Matrix;
use super::{Names, shards};
use crate::error::At;
use crate::{Error, Result, text_file};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The tensors that a checkpoint has, and which of them a reader has asked for.
pub(super) struct Store {
    folder: PathBuf,
    tensors: HashMap<String, (Arc<Stored>, Cell<bool>)>,
}

pub(super) struct Shard {
    path: PathBuf,
    pub file: File,
    /// Shared by all the shards of a checkpoint.
    pub bands: Arc<Bands>,
}

/// A tensor in a file.
pub(super) struct Stored {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub shard: Arc<Shard>,
    pub start: u64,
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self> {
        Self::of_files(folder, shards::list(folder)?)
    }

    pub fn of_files(folder: &Path, files: Vec<String>) -> Result<Self> {
        let mut tensors = HashMap::new();
        let bands = Arc::<Bands>::default();
        for name in files {
            let path = folder.join(name);
            let shard = Arc::new(Shard { file: text_file::open(&path)?, path, bands: bands.clone() });
            let (header, data_start) = shard.header()?;
            for (name, info) in header.tensors() {
                let shape = info.shape.clone();
                let start = data_start + info.data_offsets.0 as u64;
                let stored = Stored { name: name.clone(), dtype: info.dtype, shape, shard: shard.clone(), start };
                if let Some((twin, _)) = tensors.insert(name, (Arc::new(stored), Cell::new(false))) {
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

    pub fn stored_name(&self, name: &str) -> Option<&str> {
        self.tensors.get(name).map(|(stored, _)| stored.name.as_str())
    }

    pub fn has_any_under(&self, prefix: &str) -> bool {
        self.tensors.keys().any(|name| name.starts_with(prefix))
    }

    /// From now on, the `chosen` tensors are found as if their names began with `prefix`. Errors keep the file's names.
    pub fn move_under(&mut self, prefix: &str, chosen: impl Fn(&str) -> bool) {
        for (name, tensor) in std::mem::take(&mut self.tensors) {
            let name = if chosen(&name) { format!("{prefix}{name}") } else { name };
            self.tensors.insert(name, tensor);
        }
    }

    /// From now on, the tensors of a text model are found under the names that a graph gives them.
    pub fn open_text_model(&mut self, names: Names) {
        self.rename(&names.within_text_model(names.body), names.body);
    }

    /// From now on, the tensors whose names start with `old` are found as if they started with `new`.
    pub fn rename(&mut self, old: &str, new: &str) {
        for name in self.tensors.keys().filter(|name| name.starts_with(old)).cloned().collect::<Vec<_>>() {
            let flat = name.replacen(old, new, 1);
            // Of two tensors for one place, the second stays unread, and is refused for that.
            if !self.has(&flat) {
                let tensor = self.tensors.remove(&name).expect("it was listed");
                self.tensors.insert(flat, tensor);
            }
        }
    }

    /// A tensor that may be absent. From now on it counts as used.
    pub fn find(&self, name: &str) -> Option<&Arc<Stored>> {
        self.tensors.get(name).inspect(|(_, used)| used.set(true)).map(|(stored, _)| stored)
    }

    pub fn get(&self, name: &str) -> Result<&Arc<Stored>> {
        self.find(name).ok_or_else(|| self.missing(name, "check that the weights are complete and fit config.json"))
    }

    /// The tensors that nobody has asked for, by name.
    pub fn unused(&self) -> Vec<(&str, &Arc<Stored>)> {
        let unused = self.tensors.iter().filter(|(_, (_, used))| !used.get());
        let mut unused: Vec<_> = unused.map(|(name, (stored, _))| (name.as_str(), stored)).collect();
        unused.sort_by_key(|&(name, _)| name);
        unused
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
        text_file::refuse_lfs_pointer(&self.path, &start)?;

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
    /// Dimensions of 1 do not count, so vectors and scalars are matrices too.
    pub fn fits(&self, shape: [usize; 2]) -> bool {
        let significant = |size: &&usize| **size != 1;
        self.shape.iter().filter(significant).eq(shape.iter().filter(significant))
    }

    pub fn matrix(self: &Arc<Self>, shape: [usize; 2]) -> Result<Matrix> {
        if !self.fits(shape) {
            return Err(self.misshapen(if shape[1] == 1 { &shape[..1] } else { &shape }));
        }
        Ok(Matrix::new(self.clone(), shape, 0))
    }

    /// One of the matrices along the tensor's first dimension.
    pub fn stacked(self: &Arc<Self>, index: usize, shape: [usize; 2]) -> Result<Matrix> {
        let count = self.shape.first().copied().unwrap_or(0);
        if index >= count || self.shape[1..] != shape {
            return Err(self.misshapen(&[count.max(index + 1), shape[0], shape[1]]));
        }
        Ok(Matrix::new(self.clone(), shape, index * shape[0]))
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
