//! From a model's name to a folder: the user's own, one in a hub's cache, or a fresh download.
//!
//! A cache that holds the whole model is used without asking the network. A download takes the small files first and
//! the weights last, so one that is cut short never looks whole.

mod download;
mod environment;
mod http;
mod hugging_face;
mod modelscope;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use crate::checkpoint::shards;
use crate::error::bail;
use crate::{Error, OpenOptions, Result};
use environment::Environment;
use hugging_face::HuggingFace;
use modelscope::ModelScope;

/// The files that belong with a model's weights, whatever their format.
pub(crate) const COMPANIONS: [&str; 10] = [
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "merges.txt",
    "vocab.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "tokenizer.json",
];

/// One model on one hub.
trait Hub {
    /// Where the hub's own clients would have put it.
    fn cached(&self) -> Vec<PathBuf>;

    /// Asks the hub what the model's revision holds.
    fn list(&self) -> Result<Box<dyn Snapshot + '_>>;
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
    locate_in(&Environment::of_process(), model, options, check)
}

type Check<'a> = &'a dyn Fn(&Path) -> Result<()>;

fn locate_in(environment: &Environment, model: &str, options: &OpenOptions, check: Check) -> Result<PathBuf> {
    let path = environment.expand_home(model);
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

    let (hugging_face, modelscope) =
        (HuggingFace::new(environment, model, options), ModelScope::new(environment, model, options));
    let hubs: [&dyn Hub; 2] = match options.modelscope || environment.flag("VLLM_USE_MODELSCOPE") {
        true => [&modelscope, &hugging_face],
        false => [&hugging_face, &modelscope],
    };
    let weights = !options.config_only && !options.dummy_weights;
    let usable: Vec<_> = hubs.iter().flat_map(|hub| hub.cached()).filter(|path| is_usable(path, weights)).collect();
    let has_tokenizer =
        |folder: &&PathBuf| ["tokenizer.json", "tokenizer_config.json"].iter().all(|name| folder.join(name).is_file());
    if let Some(folder) = usable.iter().find(has_tokenizer) {
        return Ok(folder.clone());
    }

    let listed = match ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| environment.flag(name)) {
        Some(offline) => Err(Error::new(format_args!(
            "{model} is not a folder, no cache holds all of it, and {offline} forbids a download; unset it, or copy \
             the model here and name its folder"
        ))),
        None => hubs[0].list(),
    };
    match listed {
        Ok(snapshot) => fetch(model, &*snapshot, weights, check),
        // The tokenizer may be coming from elsewhere.
        Err(error) => usable.into_iter().next().ok_or(error),
    }
}

fn fetch(model: &str, snapshot: &dyn Snapshot, weights: bool, check: Check) -> Result<PathBuf> {
    let names = snapshot.names();
    let (whole, index) = shards::candidates(&names);
    let describes_format = |name: &&str| name.contains("quant") && name.ends_with(".json") && is_plain(name);
    let mut small: Vec<&str> = names.iter().copied().filter(describes_format).chain(index).collect();
    small.sort_unstable();
    small.dedup();
    small.extend(COMPANIONS.iter().filter(|name| names.contains(name)));
    small.retain(|name| shards::stays_inside(name));
    let mut folder = snapshot.fetch(&small)?;
    // Last, because a cached folder that has it is taken to have the others.
    if names.contains(&"config.json") {
        folder = snapshot.fetch(&["config.json"])?;
    }
    if !weights {
        return Ok(folder);
    }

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
