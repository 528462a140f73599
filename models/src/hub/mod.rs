//! From a model's name to its files: the user's own, those in a hub's cache, or a fresh download.
//!
//! A cache that holds the whole model is used without asking the network. A download takes the small files first and
//! the weights last, so one that is cut short never looks whole. Other clients take only what they are asked for, so
//! the small files of a cached model are checked, and completed if the hub can be reached.

mod adapter;
mod download;
mod gguf;
mod http;
mod hugging_face;
mod modelscope;
mod proxy;
mod retry;
mod small_files;
mod stream;
#[cfg(test)]
mod tests;
mod variables;

use std::path::{Path, PathBuf};

use crate::checkpoint::shards;
use crate::error::bail;
use crate::gguf::files;
use crate::{Location, OpenOptions, Result};
pub(crate) use adapter::locate_adapter;
pub use http::http_config;
use hugging_face::HuggingFace;
use modelscope::ModelScope;
use retry::Retries;
use stream::Stream;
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

    /// One of its files, to be read from the start without entering the cache.
    fn stream(&self, name: &str) -> Stream<'_>;
}

/// One model on both hubs. Both caches are searched, but only the hub that the user chose is ever asked.
struct Hubs<'a> {
    model: &'a str,
    chosen: Box<dyn Hub + 'a>,
    other: Box<dyn Hub + 'a>,
    /// The variable that forbids downloads, if one does.
    offline: Option<&'static str>,
}

impl<'a> Hubs<'a> {
    fn new(variables: &'a HubVariables, model: &'a str, options: &'a OpenOptions) -> Result<Self> {
        if let Some(revision) = options.revision.as_ref().filter(|revision| !shards::stays_inside(revision)) {
            bail!("the revision \"{revision}\" is not the name of a branch, a tag or a commit");
        }
        let mut hubs: [Box<dyn Hub + 'a>; 2] = [
            Box::new(HuggingFace::new(variables, model, options)),
            Box::new(ModelScope::new(variables, model, options)),
        ];
        if options.modelscope || variables.flag("VLLM_USE_MODELSCOPE") {
            hubs.reverse();
        }
        let [chosen, other] = hubs;
        let offline = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| variables.flag(name));
        Ok(Self { model, chosen, other, offline })
    }

    fn cached(&self) -> Vec<PathBuf> {
        [self.chosen.cached(), self.other.cached()].concat()
    }

    /// For a model that no cache holds.
    fn list(&self) -> Result<Box<dyn Snapshot + '_>> {
        if let Some(offline) = self.offline {
            bail!(
                "{} is not a folder, no cache holds all of it, and {offline} forbids a download; unset it, or copy the \
                 model here and name its folder",
                self.model
            );
        }
        self.chosen.list(None, Retries::PATIENT)
    }
}

/// Finds `model`, which is a folder, a GGUF file or a hub id. A hub id is downloaded unless a cache has it.
pub fn locate(model: &str, options: &OpenOptions) -> Result<Location> {
    locate_checked(model, options, &|_| Ok(()))
}

/// Like [`locate`], but downloads no weights unless `check` accepts all that describes them.
pub(crate) fn locate_checked(
    model: &str,
    options: &OpenOptions,
    check: &dyn Fn(Location) -> Result<()>,
) -> Result<Location> {
    let variables = &HubVariables::of_process();
    match gguf::Name::parse(variables, model) {
        Some(name) => name.open(variables, options, &|gguf| check(Location::Gguf(gguf))).map(Location::Gguf),
        None => {
            let check = |folder: &Path| check(Location::Folder(folder.into()));
            locate_in(variables, model, options, &check).map(Location::Folder)
        }
    }
}

/// Whether [`locate`] would take `model` for a GGUF model.
pub(crate) fn names_gguf(model: &str) -> bool {
    gguf::Name::parse(&HubVariables::of_process(), model).is_some()
}

type Check<'a> = &'a dyn Fn(&Path) -> Result<()>;

fn locate_in(variables: &HubVariables, model: &str, options: &OpenOptions, check: Check) -> Result<PathBuf> {
    let path = variables.expand_home(model);
    if path.is_dir() {
        let folder = hugging_face::snapshot_within(&path, options.revision.as_deref()).unwrap_or(path);
        if !folder.join("config.json").exists() {
            refuse_only_gguf(model, &Vec::from_iter(files::in_folder(&folder).iter().map(String::as_str)))?;
        }
        return Ok(folder);
    } else if path.exists() {
        bail!("{model} is a file, and not in GGUF; name the folder that holds config.json and the weights");
    } else if !is_hub_id(model) {
        bail!("there is no folder \"{model}\", and it is not a hub id of the form owner/name");
    }

    let hubs = Hubs::new(variables, model, options)?;
    let hub = &*hubs.chosen;
    let weights = options.wants_weights();
    let usable: Vec<_> = hubs.cached().into_iter().filter(|path| is_usable(path, weights)).collect();
    let cached = usable.iter().find(|folder| small_files::has_tokenizer(folder)).or(usable.first());
    if let Some(folder) = cached {
        if hub.cached().contains(folder) {
            small_files::complete(hub, model, folder, hubs.offline);
            return Ok(folder.clone());
        }
        if small_files::has_tokenizer(folder) {
            return Ok(folder.clone());
        }
    }

    match hubs.list() {
        Ok(snapshot) => fetch(hub, model, &*snapshot, weights, check),
        // The tokenizer may be coming from elsewhere.
        Err(error) => cached.cloned().ok_or(error),
    }
}

fn fetch(hub: &dyn Hub, model: &str, snapshot: &dyn Snapshot, weights: bool, check: Check) -> Result<PathBuf> {
    let names = snapshot.names();
    if !names.contains(&"config.json") {
        refuse_only_gguf(model, &names)?;
    }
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

/// Fails if a folder or a repository without a config has GGUF models among its `names`, and no tokenizer of its own.
fn refuse_only_gguf(model: &str, names: &[&str]) -> Result<()> {
    match files::advice(names).filter(|_| !names.contains(&"tokenizer.json")) {
        Some(advice) => bail!("{model} {advice}"),
        None => Ok(()),
    }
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
