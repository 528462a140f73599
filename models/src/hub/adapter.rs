//! From an adapter's name to its folder.

use std::path::PathBuf;

use super::{HubVariables, Hubs, hugging_face, is_hub_id};
use crate::adapter::{CONFIG, WEIGHTS};
use crate::error::bail;
use crate::{OpenOptions, Result};

/// Finds `adapter`, which is a folder or a hub id. A hub id is downloaded unless a cache has it.
pub(crate) fn locate_adapter(adapter: &str, options: &OpenOptions) -> Result<PathBuf> {
    // The revision is the model's.
    locate_in(&HubVariables::of_process(), adapter, &OpenOptions { revision: None, ..options.clone() })
}

pub(super) fn locate_in(variables: &HubVariables, adapter: &str, options: &OpenOptions) -> Result<PathBuf> {
    let path = variables.expand_home(adapter);
    if path.is_dir() {
        return Ok(hugging_face::snapshot_within(&path, None).unwrap_or(path));
    }
    if path.exists() || !is_hub_id(adapter) {
        bail!("\"{adapter}\" is neither a folder with {CONFIG} nor a hub id of the form owner/name");
    }

    let files = [WEIGHTS, CONFIG];
    let hubs = Hubs::new(variables, adapter, options)?;
    let is_whole = |folder: &PathBuf| files.iter().all(|name| folder.join(name).is_file());
    if let Some(folder) = hubs.cached().into_iter().find(is_whole) {
        return Ok(folder);
    }
    let snapshot = hubs.list()?;
    if let Some(name) = files.iter().find(|name| !snapshot.names().contains(name)) {
        bail!("{adapter} has no {name}, so it is no adapter that peft has saved as safetensors");
    }
    snapshot.fetch(&files)
}
