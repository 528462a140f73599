//! GGUF, llama.cpp's format: a model's config, tokenizer and weights in one file, or in a few numbered parts.
//!
//! The rest of Jumar knows a model only as transformers saves it, so this module translates. [`config`] makes a
//! `config.json` of the metadata, and [`places`] finds each tensor and undoes what llama.cpp's converter did to it.

mod architecture;
mod config;
pub(crate) mod files;
mod header;
mod matrix;
mod places;
mod types;
mod vocabulary;
mod weights;

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::header::{Listed, MAGIC, Metadata};
use self::types::Type;
use crate::error::{At, bail};
use crate::{Error, Result, text_file};
pub(crate) use header::Header;
pub(crate) use places::draft_layer;
pub(crate) use types::DOUBLED_FP4;
pub use vocabulary::{TokenKind, Vocabulary};
pub(crate) use weights::Weights;

/// What `--quantization` calls the format.
pub(crate) const NAME: &str = "gguf";

/// The headers of a GGUF model, checked against each other and against the sizes of their files.
pub struct Gguf {
    /// The first part, which holds the metadata.
    path: PathBuf,
    metadata: Metadata,
    tensors: BTreeMap<String, Arc<Stored>>,
}

struct Part {
    path: PathBuf,
    /// None if only its header was fetched.
    file: Option<File>,
}

/// A tensor in a part.
struct Stored {
    listed: Listed,
    part: Arc<Part>,
}

impl Gguf {
    /// Whether `path` is a file that starts as GGUF does. Ollama's files have no extension.
    pub(crate) fn is_at(path: &Path) -> bool {
        let mut start = [0; 4];
        text_file::open(path).is_ok_and(|file| file.read_exact_at(&mut start, 0).is_ok()) && start == MAGIC
    }

    /// Opens a file, and the other parts that its name speaks of.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let open_part = |name: String| {
            let path = path.with_file_name(name);
            let file = text_file::open(&path)?;
            let mut start = [0; 32];
            file.read_at(&mut start, 0).at(&path)?;
            text_file::refuse_lfs_pointer(&path, &start)?;
            let header = Header::read(&file).at(&path)?;
            Ok((Part { path, file: Some(file) }, header))
        };
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        Self::join(files::parts(&name).into_iter().map(open_part).collect::<Result<_>>()?)
    }

    /// A model of which only the headers are at hand, each with a name to blame. It cannot give its weights.
    pub(crate) fn from_headers(headers: Vec<(PathBuf, Header)>) -> Result<Self> {
        Self::join(headers.into_iter().map(|(path, header)| (Part { path, file: None }, header)).collect())
    }

    fn join(parts: Vec<(Part, Header)>) -> Result<Self> {
        let count = parts.len();
        let mut first = None;
        let mut tensors = BTreeMap::new();
        for (index, (part, header)) in parts.into_iter().enumerate() {
            check_numbering(&header.metadata, index, count).at(&part.path)?;
            part.check_extents(&header.tensors).at(&part.path)?;
            first.get_or_insert((part.path.clone(), header.metadata));
            let part = Arc::new(part);
            for listed in header.tensors {
                let name = listed.name.clone();
                if let Some(twin) = tensors.insert(name, Arc::new(Stored { listed, part: part.clone() })) {
                    return Err(twin.error(format_args!("is listed again in {}", part.path.display())));
                }
            }
        }
        let (path, metadata) = first.expect("a model has a part");
        let promised = metadata.fields().indices("split.tensors.count").at(&path)?;
        if let Some(promised) = promised.first().filter(|&&promised| count > 1 && promised != tensors.len()) {
            let problem = format!("speaks of {promised} tensors, but its parts hold {}", tensors.len());
            return Err(Error::at(&path, format_args!("{problem}; check that they belong together")));
        }
        Ok(Self { path, metadata, tensors })
    }

    /// The file, or its first part.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The width of its narrowest weights, unless they are all floats.
    pub(crate) fn quantized_bits(&self) -> Option<u8> {
        let types = self.tensors.values().filter_map(|stored| Type::with_id(stored.listed.type_id));
        types.filter(|it| !it.is_float()).map(|it| it.encoding.bits() as u8).min()
    }

    fn has(&self, tensor: &str) -> bool {
        self.tensors.contains_key(tensor)
    }

    fn tensor(&self, name: &str) -> Result<&Arc<Stored>> {
        let missing = || Error::at(&self.path, format_args!("has no tensor `{name}`, which its metadata calls for"));
        self.tensors.get(name).ok_or_else(missing)
    }
}

impl fmt::Debug for Gguf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gguf").field("path", &self.path).finish_non_exhaustive()
    }
}

/// Fails unless a file's metadata gives it the place among the parts that its name does.
fn check_numbering(metadata: &Metadata, index: usize, count: usize) -> Result<()> {
    let number = |key| Ok::<_, Error>(metadata.fields().indices(key)?.first().copied().unwrap_or(0));
    // A file that was merged from parts has a count of 0.
    let own_count = number("split.count")?.max(1);
    let own_index = number("split.no")?;
    if (own_index, own_count) != (index, count) {
        bail!(
            "is part {} of {own_count} by its metadata, but not by its name; the parts of a model must be named \
             NAME-00001-of-{own_count:05}.gguf and so on",
            own_index + 1
        );
    }
    Ok(())
}

impl Part {
    /// Fails unless each tensor has bytes of its own within the file. So the file's size bounds the weights' memory.
    fn check_extents(&self, tensors: &[Listed]) -> Result<()> {
        let mut in_order: Vec<_> = tensors.iter().collect();
        in_order.sort_by_key(|tensor| tensor.start);
        let mut end = 0;
        for tensor in in_order {
            if tensor.start < end {
                bail!("the tensor `{:.80}` overlaps another; download the file again", tensor.name);
            }
            end = tensor.start.saturating_add(stored_bytes(tensor)?);
        }
        let Some(file) = &self.file else { return Ok(()) };
        let size = file.metadata().map_err(Error::new)?.len();
        if size < end {
            bail!("is truncated: it has {size} bytes where its header says {end}; download it again");
        }
        Ok(())
    }
}

/// A type that Jumar does not read counts as none, so that the file's tokenizer can still be used.
fn stored_bytes(tensor: &Listed) -> Result<u64> {
    let Some(known) = Type::with_id(tensor.type_id) else { return Ok(0) };
    let block_columns = known.block_columns as u64;
    let columns = tensor.shape.last().copied().unwrap_or(1);
    if !columns.is_multiple_of(block_columns) {
        bail!("the tensor `{:.80}` has {columns} columns, which are no whole blocks of {}", tensor.name, known.name);
    }
    let numbers = tensor.shape.iter().copied().fold(1, u64::saturating_mul);
    Ok((numbers / block_columns).saturating_mul(known.block_bytes as u64))
}

impl Stored {
    fn error(&self, problem: impl Display) -> Error {
        Error::at(&self.part.path, format_args!("the tensor `{:.80}` {problem}", self.listed.name))
    }
}
