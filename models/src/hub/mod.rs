//! From a model's name to a folder: the user's own, one in a hub's cache, or a fresh download.
//!
//! A cache that holds the whole model is used without asking the network. A download takes the small files first and
//! the weights last, so one that is cut short never looks whole. Other clients take only what they are asked for, so
//! the small files of a cached model are checked, and completed if the hub can be reached.

mod download;
mod http;
mod hugging_face;
mod modelscope;
mod proxy;
mod retry;
mod small_files;
#[cfg(test)]
mod tests;
mod variables;

use std::path::{Path, PathBuf};

use crate::checkpoint::shards;
use crate::error::bail;
use crate::{Error, OpenOptions, Result};
use hugging_face::HuggingFace;
use modelscope::ModelScope;
use retry::Retries;
use variables::HubVariables;

/// One model on one hub.
trait Hub {
    /// Where the hub's own clients would have put it.
    fn cached(&self) -> Vec<PathBuf>;

    /// A folder with an empty file for each file that the hub is known not to have for `cached`.
    fn absence_marks(&self, cached: &Path) -> PathBuf;

    /// The names of all the model's files, if a client has stored them for `cached`.
    fn stored_listing(&self, cached: &Path) -> Option<Vec<String>>;

    /// Asks the hub what the model holds: at the revision that was asked for, or for the folder `cached`.
    fn list(&self, cached: Option<&Path>, retries: Retries) -> Result<Box<dyn Snapshot + '_>>;
}

/// A revision of a model on a hub.
trait Snapshot {
    fn names(&self) -> Vec<&str>;

    /// Brings files into the cache, and gives the folder that holds them. The names stay inside that folder.
    fn fetch(&self, names: &[&str]) -> Result<PathBuf>;
}

/// The folder of `model`, which is a folder or a hub id. A hub id is downloaded unless a cache has it.
pub fn locate(model: &str, options: &OpenOptions) -> Result<PathBuf> {
    locate_checked(model, options, &|_| Ok(()))
}

/// Like [`locate`], but downloads no weights unless `check` accepts the folder with the small files.
pub(crate) fn locate_checked(model: &str, options: &OpenOptions, check: Check) -> Result<PathBuf> {
    locate_in(&HubVariables::of_process(), model, options, check)
}

type Check<'a> = &'a dyn Fn(&Path) -> Result<()>;

fn locate_in(variables: &HubVariables, model: &str, options: &OpenOptions, check: Check) -> Result<PathBuf> {
    let path = variables.expand_home(model);
    if path.is_dir() {
        return Ok(hugging_face::snapshot_within(&path, options.revision.as_deref()).unwrap_or(path));
    } else if model.to_lowercase().ends_with(".gguf") {
        bail!("{model} is a GGUF file, which Jumar does not read; use the model's safetensors checkpoint");
    } else if path.exists() {
        bail!("{model} is a file; name the folder that holds config.json and the weights");
    } else if !is_hub_id(model) {
        bail!("there is no folder \"{model}\", and it is not a hub id of the form owner/name");
    } else if let Some(revision) = options.revision.as_ref().filter(|revision| !shards::stays_inside(revision)) {
        bail!("the revision \"{revision}\" is not the name of a branch, a tag or a commit");
    }

    let hugging_face = HuggingFace::new(variables, model, options);
    let modelscope = ModelScope::new(variables, model, options);
    let mut hubs: [&dyn Hub; 2] = [&hugging_face, &modelscope];
    if options.modelscope || variables.flag("VLLM_USE_MODELSCOPE") {
        hubs.reverse();
    }
    let [hub, _] = hubs;
    let weights = !options.config_only && !options.dummy_weights;
    let offline = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| variables.flag(name));

    let usable: Vec<_> = hubs.iter().flat_map(|hub| hub.cached()).filter(|path| is_usable(path, weights)).collect();
    let cached = usable.iter().find(|folder| small_files::has_tokenizer(folder)).or(usable.first());
    if let Some(folder) = cached {
        // The hub that the user did not choose is never asked.
        if hub.cached().contains(folder) {
            small_files::complete(hub, model, folder, offline);
            return Ok(folder.clone());
        }
        if small_files::has_tokenizer(folder) {
            return Ok(folder.clone());
        }
    }

    let listed = match offline {
        Some(offline) => Err(Error::new(format_args!(
            "{model} is not a folder, no cache holds all of it, and {offline} forbids a download; unset it, or copy \
             the model here and name its folder"
        ))),
        None => hub.list(None, Retries::PATIENT),
    };
    match listed {
        Ok(snapshot) => fetch(hub, model, &*snapshot, weights, check),
        // The tokenizer may be coming from elsewhere.
        Err(error) => cached.cloned().ok_or(error),
    }
}

fn fetch(hub: &dyn Hub, model: &str, snapshot: &dyn Snapshot, weights: bool, check: Check) -> Result<PathBuf> {
    let names = snapshot.names();
    let folder = snapshot.fetch(&small_files::among(&names))?;
    small_files::mark_absent(hub, &folder, &names);
    // Last, because only a folder that has it counts as cached.
    if names.contains(&"config.json") {
        snapshot.fetch(&["config.json"])?;
    }
    if !weights {
        return Ok(folder);
    }

    let (whole, index) = shards::candidates(&names);
    let indexed = index.map(|index| shards::indexed(&folder.join(index))).transpose()?;
    let files = shards::choose(whole, indexed, |name| names.contains(&name));
    if files.is_empty() {
        bail!("{model} {}", shards::no_weights(&names));
    } else if let Some(name) = files.iter().find(|name| !names.contains(&name.as_str()) || !shards::stays_inside(name))
    {
        bail!("{model} needs the file \"{name}\", which the hub does not offer; try another --revision");
    }
    check(&folder)?;
    snapshot.fetch(&files.iter().map(String::as_str).collect::<Vec<_>>())
}

fn is_usable(folder: &Path, weights: bool) -> bool {
    let has = |name: &str| folder.join(name).is_file();
    let has_weights = || shards::list(folder).is_ok_and(|files| files.iter().all(|name| has(name)));
    has("config.json") && (!weights || has_weights() && !download::awaits_weights(folder))
}

fn is_hub_id(model: &str) -> bool {
    model.split_once('/').is_some_and(|(owner, name)| is_plain(owner) && is_plain(name))
}

/// Whether `name` is safe as one part of a path or of a URL.
fn is_plain(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
    (1..=128).contains(&name.len()) && !name.starts_with('.') && name.chars().all(allowed)
}
