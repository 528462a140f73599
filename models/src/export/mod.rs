//! `jumar quantize`: saves what `--quantization` computes while loading, as a compressed-tensors folder.
//!
//! The config is written first, under a name that nothing loads, and renamed last. So a folder is either whole or
//! has no `config.json`, and one that an interrupted run left is known by that draft and can be taken up again.

mod calibration;
mod layout;
mod shard;

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use jumar_devices::TokenId;
use jumar_devices::quantize::Scheme;
use serde_json::{Value, json};

use crate::checkpoint::Unserved;
use crate::checkpoint::shards::{INDEX, SINGLE};
use crate::companions::{self, TEMPLATE_FOLDER};
use crate::config::{self, TEXT, TIED};
use crate::error::{At, bail, is_full};
use crate::json::{Fields, Object, read_json};
use crate::progress::Progress;
use crate::quantizing::quantizer;
use crate::{Error, Model, OpenOptions, Result, Task, hub};
use layout::Item;

const DRAFT: &str = "config.json.incomplete";
const MAX_SHARD_BYTES: u64 = 4 << 30;

/// Quantises `model`, a folder or a hub id with float weights, into the new or empty folder `out`.
///
/// Serving `out` gives the same bits as serving `model` with that scheme. Progress is shown on standard error.
pub fn quantize(model: &str, options: &OpenOptions, out: &Path, scheme: Scheme) -> Result<()> {
    save_whole(model, options, out, Recipe::new(scheme))
}

/// Like [`quantize`] with [`Scheme::W4A8`], but first runs the model on the `tokens` of a text, and then loses less.
pub fn quantize_calibrated(model: &str, options: &OpenOptions, out: &Path, tokens: &[TokenId]) -> Result<()> {
    save_whole(model, options, out, Recipe { calibration: Some(tokens), ..Recipe::new(Scheme::W4A8) })
}

#[derive(Clone, Copy)]
struct Recipe<'a> {
    scheme: Scheme,
    calibration: Option<&'a [TokenId]>,
    max_shard_bytes: u64,
}

impl Recipe<'_> {
    fn new(scheme: Scheme) -> Self {
        Self { scheme, calibration: None, max_shard_bytes: MAX_SHARD_BYTES }
    }
}

fn save_whole(model: &str, options: &OpenOptions, out: &Path, recipe: Recipe) -> Result<()> {
    let draft = Draft::claim(out)?;
    let saved = save(model, options, &draft, recipe);
    saved.and_then(|()| draft.publish()).inspect_err(|_| draft.discard())
}

fn save(name: &str, options: &OpenOptions, draft: &Draft, recipe: Recipe) -> Result<()> {
    if hub::names_gguf(name) {
        bail!(
            "{name} is a GGUF model, which `jumar quantize` does not take; quantise the safetensors original, or serve \
             a GGUF file of floats with --quantization"
        );
    }
    // The copy must be what the original is, even if the caller would use only a part of it.
    let task = if options.task == Task::Generate { Task::Generate } else { Task::Auto };
    // A tower stays floats, so it is copied with all else that the graph leaves unread.
    let text =
        OpenOptions { task, quantization: None, config_only: false, language_model_only: true, ..options.clone() };
    let model = Model::open(name, &text)?;
    if let Some(format) = model.format() {
        bail!("{name} is already quantised ({format}); serve it as it is, or quantise the 16-bit original");
    }
    if model.classifier().is_some() {
        bail!("{name} is a classifier, whose head `jumar quantize` would lose; serve it with --quantization");
    }
    let folder = model.location().path();
    let blueprint = model.blueprint();
    let mut source = quantizer(model.stored_weights(&blueprint)?, recipe.scheme, &blueprint.graph, &blueprint.views);
    if let Some(tokens) = recipe.calibration {
        source = source.calibrated(calibration::measure(&model, &blueprint, tokens)?);
    }
    let original: Object = read_json(&folder.join("config.json"))?;
    let names = model.names();
    let has_tower = Fields(&original).get(TEXT).is_some();
    let served = blueprint.stored.iter().map(|tensor| {
        let name = if has_tower { names.within_text_model(&tensor.name) } else { tensor.name.to_string() };
        Item::new(tensor, &source, name, blueprint.graph.dtype)
    });
    let unserved = (!options.dummy_weights).then(|| Unserved::open(folder, names)).transpose()?;
    let copies = unserved.iter().flat_map(Item::copies);
    let items = served.chain(copies).collect::<Result<Vec<_>>>()?;

    // Without overrides the config keeps its own spelling, for the sake of other readers.
    let mut config =
        if options.hf_overrides.is_empty() { original } else { config::nested_like(&original, model.config().clone()) };
    config.extend(model.config().get(TIED).map(|tied| (TIED.into(), tied.clone())));
    config.insert("quantization_config".into(), layout::settings(&items, names.unserved));
    (&draft.config).write_all(pretty(&config.into()).as_bytes()).map_err(|error| unwritable(&draft.folder, error))?;
    for name in companions::in_folder(folder) {
        let path = folder.join(&name);
        draft.write(&name, &fs::read(&path).at(&path)?)?;
    }

    let total: u64 = items.iter().map(Item::bytes).sum();
    let progress = Progress::start(format!("quantising {name} into {}", draft.folder.display()), total);
    let shards = shard::split(&items, recipe.max_shard_bytes);
    let mut files = Object::new();
    for (index, items) in shards.iter().enumerate() {
        let file = match shards.len() {
            1 => SINGLE.to_owned(),
            count => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
        };
        shard::write(&draft.folder.join(&file), items, &progress)?;
        files.extend(items.iter().flat_map(|item| &item.outputs).map(|output| (output.name.clone(), json!(file))));
    }
    if shards.len() > 1 {
        draft.write(INDEX, pretty(&json!({"metadata": {"total_size": total}, "weight_map": files})).as_bytes())?;
    }
    Ok(())
}

fn pretty(json: &Value) -> String {
    format!("{json:#}\n")
}

fn unwritable(path: &Path, error: io::Error) -> Error {
    let advice = if is_full(&error) {
        "the disk is full: free some space, or choose another folder"
    } else {
        "choose another folder"
    };
    Error::at(path, format_args!("cannot be written ({error}); {advice}"))
}

/// The output folder while it is being written.
struct Draft {
    folder: PathBuf,
    /// Locked for as long as this run lives.
    config: File,
    made_folder: bool,
}

impl Draft {
    fn claim(folder: &Path) -> Result<Self> {
        let taken = || Error::at(folder, "already exists, and nothing is overwritten; choose a new or empty folder");
        let made_folder = !folder.exists();
        let path = folder.join(DRAFT);
        if !made_folder && !folder.is_dir() {
            return Err(taken());
        }
        fs::create_dir_all(folder).map_err(|error| unwritable(folder, error))?;
        let names = names(folder);
        let interrupted = path.is_file() && names.iter().all(|name| is_ours(name));
        if !names.is_empty() && !interrupted {
            return Err(taken());
        }
        let config = File::options().create(true).append(true).open(&path).map_err(|error| unwritable(&path, error))?;
        if let Err(TryLockError::WouldBlock) = config.try_lock() {
            return Err(Error::at(folder, "is being written by another run; wait for it, or choose another folder"));
        } else if folder.join("config.json").exists() {
            // The other run finished just now.
            drop(fs::remove_file(path));
            return Err(taken());
        }
        config.set_len(0).at(&path)?;
        let draft = Self { folder: folder.into(), config, made_folder };
        draft.remove(|name| name != DRAFT);
        Ok(draft)
    }

    fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let path = self.folder.join(name);
        fs::create_dir_all(path.parent().unwrap_or(&self.folder)).map_err(|error| unwritable(&path, error))?;
        let written = File::create_new(&path).and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_all()));
        written.map_err(|error| unwritable(&path, error))
    }

    fn publish(&self) -> Result<()> {
        let renamed =
            self.config.sync_all().and_then(|()| fs::rename(self.folder.join(DRAFT), self.folder.join("config.json")));
        renamed.map_err(|error| unwritable(&self.folder, error))
    }

    fn discard(&self) {
        self.remove(|_| true);
        if self.made_folder {
            drop(fs::remove_dir(&self.folder));
        }
    }

    /// Removes some of the files that a run writes. One that stays is reported when its name is next needed.
    fn remove(&self, which: impl Fn(&str) -> bool) {
        for name in names(&self.folder).iter().filter(|name| is_ours(name) && which(name)) {
            drop(fs::remove_file(self.folder.join(name)));
        }
        drop(fs::remove_dir(self.folder.join(TEMPLATE_FOLDER)));
    }
}

/// What a folder holds, with the folder of templates opened.
fn names(folder: &Path) -> Vec<String> {
    let list = |folder: &Path| {
        let entries = folder.read_dir().into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
    };
    let templates = folder.join(TEMPLATE_FOLDER);
    let is_opened = |name: &String| name == TEMPLATE_FOLDER && templates.is_dir() && !templates.is_symlink();
    let inner = list(&templates).map(|name| format!("{TEMPLATE_FOLDER}/{name}"));
    list(folder).filter(|name| !is_opened(name)).chain(inner).collect()
}

fn is_ours(name: &str) -> bool {
    [DRAFT, INDEX].contains(&name)
        || companions::includes(name)
        || name.starts_with("model") && name.ends_with(".safetensors")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_small_shards(scheme: Scheme) -> Recipe<'static> {
        Recipe { max_shard_bytes: 20_000, ..Recipe::new(scheme) }
    }

    fn tiny_model() -> (tempfile::TempDir, OpenOptions) {
        let folder = tempfile::tempdir().unwrap();
        let config = json!({
            "model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 72,
            "num_attention_heads": 2, "vocab_size": 99,
        });
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        fs::create_dir(folder.path().join(TEMPLATE_FOLDER)).unwrap();
        fs::write(folder.path().join(TEMPLATE_FOLDER).join("tool_use.jinja"), "tools").unwrap();
        (folder, OpenOptions { dummy_weights: true, ..OpenOptions::default() })
    }

    #[test]
    fn a_run_that_was_interrupted_does_not_load_and_can_be_repeated() {
        let (source, options) = tiny_model();
        let name = source.path().to_str().unwrap();
        let out = source.path().join("out");
        let draft = Draft::claim(&out).unwrap();
        save(name, &options, &draft, in_small_shards(Scheme::W8A8)).unwrap();
        assert!(Model::open(out.to_str().unwrap(), &OpenOptions::default()).is_err());
        assert!(quantize(name, &options, &out, Scheme::W8A8).unwrap_err().to_string().contains("another run"));

        drop(draft);
        quantize(name, &options, &out, Scheme::W4A8).unwrap();
        let mut names = names(&out);
        names.sort();
        assert_eq!(names, ["additional_chat_templates/tool_use.jinja", "config.json", "model.safetensors"]);
    }

    #[test]
    fn a_large_model_is_saved_in_shards_that_load() {
        let (source, options) = tiny_model();
        let draft = Draft::claim(&source.path().join("out")).unwrap();
        save(source.path().to_str().unwrap(), &options, &draft, in_small_shards(Scheme::W4A8)).unwrap();
        draft.publish().unwrap();
        assert!(names(&draft.folder).len() > 3);
        Model::open(draft.folder.to_str().unwrap(), &OpenOptions::default()).unwrap().weights().unwrap();
    }
}
