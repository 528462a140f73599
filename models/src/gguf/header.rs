//! The start of a GGUF file: its metadata, and the list of its tensors.
//!
//! No count or length is trusted. Memory is taken only for what has been read, and that is limited.

use std::collections::HashMap;
use std::io::{self, BufReader, ErrorKind, Read, Take};

use serde_json::Value;

use crate::error::bail;
use crate::json::{Fields, Object};
use crate::{Error, Result};

pub(super) const MAGIC: [u8; 4] = *b"GGUF";

// Each is several times what the largest vocabulary or model needs.
const MAX_BYTES: u64 = 128 << 20;
const MAX_LIST_ITEMS: u64 = 1 << 22;
const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 18;
/// The format's own limit.
const MAX_DIMENSIONS: u32 = 4;
const USUAL_ALIGNMENT: usize = 32;

// The two types of value that are no number.
const TEXT: u32 = 8;
const LIST: u32 = 9;

pub(crate) struct Header {
    pub(super) metadata: Metadata,
    pub(super) tensors: Vec<Listed>,
}

/// Lists are kept apart, because a vocabulary would be several times as large in JSON.
#[derive(Default)]
pub(super) struct Metadata {
    pub scalars: Object,
    pub numbers: HashMap<String, Vec<f64>>,
    pub texts: HashMap<String, Vec<String>>,
}

/// What the header says of a tensor.
pub(super) struct Listed {
    pub name: String,
    /// In PyTorch's order, which is the reverse of the file's.
    pub shape: Vec<u64>,
    pub type_id: u32,
    /// From the start of the file.
    pub start: u64,
}

impl Header {
    pub fn read(source: impl Read) -> Result<Self> {
        let mut reader = Reader { source: BufReader::new(source).take(MAX_BYTES), items_left: MAX_LIST_ITEMS };
        reader.signature()?;
        let tensor_count = reader.count("tensors", MAX_TENSORS)?;
        let key_count = reader.count("keys", MAX_KEYS)?;
        let mut metadata = Metadata::default();
        for _ in 0..key_count {
            reader.entry(&mut metadata)?;
        }
        let mut tensors = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<Vec<_>>>()?;

        let alignment = metadata.fields().size("general.alignment", 1 << 30)?.unwrap_or(USUAL_ALIGNMENT) as u64;
        let data_start = reader.position().next_multiple_of(alignment);
        for tensor in &mut tensors {
            if !tensor.start.is_multiple_of(alignment) {
                return Err(damaged(format_args!("the tensor `{:.80}` is not aligned", tensor.name)));
            }
            tensor.start = tensor.start.saturating_add(data_start);
        }
        Ok(Self { metadata, tensors })
    }
}

impl Metadata {
    pub fn fields(&self) -> Fields<'_> {
        Fields(&self.scalars)
    }

    fn has(&self, key: &str) -> bool {
        self.scalars.contains_key(key) || self.numbers.contains_key(key) || self.texts.contains_key(key)
    }
}

struct Reader<R> {
    source: Take<R>,
    /// How many more items all the lists together may have.
    items_left: u64,
}

impl<R: Read> Reader<R> {
    fn signature(&mut self) -> Result<()> {
        if self.bytes()? != MAGIC {
            bail!("is not a GGUF file; download it again");
        }
        match self.u32()? {
            2 | 3 => Ok(()),
            version if version.swap_bytes() <= 3 => bail!("is big-endian, which Jumar does not read"),
            version => bail!("has version {version} of GGUF, but Jumar reads only versions 2 and 3"),
        }
    }

    fn entry(&mut self, metadata: &mut Metadata) -> Result<()> {
        let key = self.text()?;
        if metadata.has(&key) {
            return Err(damaged(format_args!("it has the key `{key:.80}` twice")));
        }
        let value = match self.u32()? {
            LIST => return self.list(key, metadata),
            // Tools cut notes such as a path short, even within a character.
            TEXT => String::from_utf8_lossy(&self.text_bytes()?).into(),
            type_id => self.number(type_id)?,
        };
        metadata.scalars.insert(key, value);
        Ok(())
    }

    fn list(&mut self, key: String, metadata: &mut Metadata) -> Result<()> {
        let type_id = self.u32()?;
        let length = self.count("items in a list", self.items_left)?;
        self.items_left -= length;
        if type_id == TEXT {
            metadata.texts.insert(key, (0..length).map(|_| self.text()).collect::<Result<_>>()?);
            return Ok(());
        }
        let as_float = |item: Value| item.as_f64().or(item.as_bool().map(f64::from)).unwrap_or(f64::NAN);
        metadata.numbers.insert(key, (0..length).map(|_| self.number(type_id).map(as_float)).collect::<Result<_>>()?);
        Ok(())
    }

    fn number(&mut self, type_id: u32) -> Result<Value> {
        Ok(match type_id {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => float(as_written(f32::from_le_bytes(self.bytes()?))),
            7 => (self.bytes()? != [0]).into(),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => float(f64::from_le_bytes(self.bytes()?)),
            _ => return Err(damaged(format_args!("a value has the type {type_id}"))),
        })
    }

    fn tensor(&mut self) -> Result<Listed> {
        let name = self.text()?;
        let dimensions = self.u32()?;
        if dimensions > MAX_DIMENSIONS {
            return Err(damaged(format_args!("the tensor `{name:.80}` has {dimensions} dimensions")));
        }
        let mut shape = (0..dimensions).map(|_| self.u64()).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        Ok(Listed { name, shape, type_id: self.u32()?, start: self.u64()? })
    }

    fn text(&mut self) -> Result<String> {
        String::from_utf8(self.text_bytes()?).map_err(|_| damaged("a name or a token is not UTF-8"))
    }

    fn text_bytes(&mut self) -> Result<Vec<u8>> {
        let length = self.count("bytes in a text", self.source.limit())?;
        let mut text = Vec::new();
        match self.source.by_ref().take(length).read_to_end(&mut text) {
            Ok(read) if read as u64 == length => Ok(text),
            Ok(_) => Err(self.failure(ErrorKind::UnexpectedEof.into())),
            Err(error) => Err(self.failure(error)),
        }
    }

    fn count(&mut self, what: &str, most: u64) -> Result<u64> {
        match self.u64()? {
            count if count > most => Err(damaged(format_args!("it speaks of {count} {what}"))),
            count => Ok(count),
        }
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.source.read_exact(&mut bytes).map_err(|error| self.failure(error))?;
        Ok(bytes)
    }

    fn position(&self) -> u64 {
        MAX_BYTES - self.source.limit()
    }

    fn failure(&self, error: io::Error) -> Error {
        match (error.kind(), self.position()) {
            (ErrorKind::UnexpectedEof, MAX_BYTES) => damaged(format_args!("it is over {} MiB long", MAX_BYTES >> 20)),
            (ErrorKind::UnexpectedEof, size) => Error::new(format_args!(
                "is truncated: it ends within its header, after {size} bytes; download it again"
            )),
            _ => Error::new(error),
        }
    }
}

/// A config's 0.6 has become an f32, and reads as 0.6 again.
fn as_written(number: f32) -> f64 {
    number.to_string().parse().unwrap_or(f64::NAN)
}

/// JSON lacks NaN and the infinities. As strings they are refused wherever a number is needed.
fn float(number: f64) -> Value {
    if number.is_finite() { number.into() } else { number.to_string().into() }
}

fn damaged(problem: impl std::fmt::Display) -> Error {
    Error::new(format_args!("has a damaged GGUF header ({problem}); download it again"))
}
