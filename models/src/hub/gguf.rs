//! From a name such as `FILE.gguf` or `owner/repository:Q4_K_M` to a GGUF model.
//!
//! A repository holds many such models, so only the parts of the chosen one are fetched. Their headers are read first.
//! Those are all that a plan or a tokenizer needs, and they show whether the rest is worth downloading.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{HubVariables, Hubs, is_hub_id};
use crate::error::At;
use crate::gguf::{Header, files};
use crate::{Gguf, OpenOptions, Result};

/// The ways of naming a GGUF model.
pub(super) enum Name<'a> {
    File(PathBuf),
    InFolder { folder: PathBuf, tag: &'a str },
    OnHub { repository: &'a str, tag: &'a str },
}

impl<'a> Name<'a> {
    /// None if `model` can only be meant as a folder or a plain hub id.
    pub fn parse(variables: &HubVariables, model: &'a str) -> Option<Self> {
        let path = variables.expand_home(model);
        if let Some((repository, tag)) = model.rsplit_once(':').filter(|(_, tag)| !tag.is_empty() && !path.exists()) {
            let folder = variables.expand_home(repository);
            if folder.is_dir() {
                return Some(Name::InFolder { folder, tag });
            } else if is_hub_id(repository) {
                return Some(Name::OnHub { repository, tag });
            }
        }
        (files::has_extension(model) && !path.is_dir() || Gguf::is_at(&path)).then_some(Name::File(path))
    }

    /// Opens the model. No weights are downloaded unless `check` accepts its headers.
    pub fn open(self, variables: &HubVariables, options: &OpenOptions, check: Check) -> Result<Arc<Gguf>> {
        let path = match self {
            Name::File(path) => path,
            Name::InFolder { folder, tag } => choose_in(&folder, tag)?,
            Name::OnHub { repository, tag } => {
                return fetch(&Hubs::new(variables, repository, options)?, tag, options.wants_weights(), check);
            }
        };
        Gguf::open(&path).map(Arc::new)
    }
}

type Check<'a> = &'a dyn Fn(Arc<Gguf>) -> Result<()>;

/// The first part of the model that `tag` means, if `folder` has all its parts.
fn choose_in(folder: &Path, tag: &str) -> Result<PathBuf> {
    let names = files::in_folder(folder);
    let parts = files::choose(&Vec::from_iter(names.iter().map(String::as_str)), tag).at(folder)?;
    Ok(folder.join(&parts[0]))
}

fn fetch(hubs: &Hubs, tag: &str, weights: bool, check: Check) -> Result<Arc<Gguf>> {
    if let Some(path) = hubs.cached().iter().find_map(|folder| choose_in(folder, tag).ok()) {
        return Gguf::open(&path).map(Arc::new);
    }
    let snapshot = hubs.list()?;
    let repository = Path::new(hubs.model);
    let parts = files::choose(&snapshot.names(), tag).at(repository)?;
    let read_header = |part: &String| {
        let path = repository.join(part);
        Header::read(snapshot.stream(part)).at(&path).map(|header| (path, header))
    };
    let headers = Arc::new(Gguf::from_headers(parts.iter().map(read_header).collect::<Result<_>>()?)?);
    if !weights {
        return Ok(headers);
    }
    check(headers)?;
    let folder = snapshot.fetch(&Vec::from_iter(parts.iter().map(String::as_str)))?;
    Gguf::open(&folder.join(&parts[0])).map(Arc::new)
}
