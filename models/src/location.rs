//! The two forms in which a model is stored, and what each says about it before any weight is read.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::At;
use crate::json::{self, Object};
use crate::{Gguf, Pooling, Result};

/// Where a model, or only its tokenizer, was found.
#[derive(Clone, Debug)]
pub enum Location {
    /// A folder as transformers saves it.
    Folder(PathBuf),
    /// A GGUF file, with its other parts.
    Gguf(Arc<Gguf>),
}

impl Location {
    /// The folder or the file.
    pub fn path(&self) -> &Path {
        match self {
            Location::Folder(folder) => folder,
            Location::Gguf(gguf) => gguf.path(),
        }
    }

    /// The config, and the file to blame for it.
    pub(crate) fn config(&self) -> Result<(PathBuf, Object)> {
        match self {
            Location::Folder(folder) => {
                let path = folder.join("config.json");
                json::read_json(&path).map(|config| (path, config))
            }
            Location::Gguf(gguf) => Ok((gguf.path().into(), gguf.config()?)),
        }
    }

    /// The generation config, which may be empty, and the file to blame for it.
    pub(crate) fn generation_config(&self) -> Result<(PathBuf, Object)> {
        match self {
            Location::Folder(folder) => {
                let path = folder.join("generation_config.json");
                json::read_optional(&path).map(|config| (path, config.unwrap_or_default()))
            }
            Location::Gguf(gguf) => Ok((gguf.path().into(), gguf.generation_config())),
        }
    }

    pub(crate) fn pooling(&self) -> Result<Option<Pooling>> {
        match self {
            Location::Folder(folder) => Pooling::read(folder),
            Location::Gguf(gguf) => gguf.pooling().at(gguf.path()),
        }
    }
}
