//! Which files of a folder make up its checkpoint.

use std::collections::BTreeSet;
use std::path::{Component, Path};

use crate::error::At;
use crate::json::{self, Fields, Object, required};
use crate::{Error, Result, gguf};

pub(crate) const SINGLE: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";

/// The weight files and the index among the `names` of a folder, less those of other copies of the model.
pub(crate) fn candidates<'a>(names: &[&'a str]) -> (Vec<&'a str>, Option<&'a str>) {
    // ModelSlim copies the original's index next to its own files. macOS leaves `._` twins in archives.
    let slim = |name: &str| name.starts_with("quant_model_weight");
    let is_slim = names.iter().any(|name| slim(name) && name.ends_with(".safetensors"));
    let own = |name: &&str| !name.starts_with('.') && !name.contains('/') && (slim(name) || !is_slim);
    let ending = |end| names.iter().copied().filter(own).filter(move |name| name.ends_with(end));
    let index = ending(".safetensors.index.json").min_by_key(|&name| (name != INDEX, name));
    let mut files: Vec<_> = ending(".safetensors").collect();
    if files.contains(&SINGLE) {
        files = vec![SINGLE];
    }
    files.sort_unstable();
    (files, index)
}

/// The names of the checkpoint's files, none of which leads out of `folder` other than by the user's own links.
pub(crate) fn list(folder: &Path) -> Result<Vec<String>> {
    let entries = folder.read_dir().at(folder)?.flatten();
    let names: Vec<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    let (whole, index) = candidates(&names);
    let indexed = index.map(|index| indexed(&folder.join(index))).transpose()?;
    let files = choose(whole, indexed, |name| folder.join(name).symlink_metadata().is_ok());
    if files.is_empty() { Err(Error::at(folder, no_weights(&names))) } else { Ok(files) }
}

/// The files of the index if there is one, unless the model was saved whole over its shards and left it behind.
pub(crate) fn choose(found: Vec<&str>, indexed: Option<Vec<String>>, exists: impl Fn(&str) -> bool) -> Vec<String> {
    let current = indexed.filter(|shards| found != [SINGLE] || shards.iter().any(|shard| exists(shard)));
    let numbered = |name| siblings(name, ".safetensors");
    current.unwrap_or_else(|| found.into_iter().flat_map(numbered).collect::<BTreeSet<_>>().into_iter().collect())
}

/// All the shards that `model-00001-of-00003.safetensors` speaks of; any other name stands alone.
pub(crate) fn siblings(name: &str, extension: &str) -> Vec<String> {
    let numbered = || {
        let (start, total) = name.strip_suffix(extension)?.rsplit_once("-of-")?;
        let (stem, own) = start.rsplit_once('-')?;
        let count = total.parse::<u16>().ok()?;
        let digits = own.len();
        let shard = |index| format!("{stem}-{index:0digits$}-of-{total}{extension}");
        (1..=count).contains(&own.parse().ok()?).then(|| (1..=count).map(shard).collect())
    };
    numbered().unwrap_or_else(|| vec![name.into()])
}

/// The files that an index names.
pub(crate) fn indexed(path: &Path) -> Result<Vec<String>> {
    let index: Object = json::read_json(path)?;
    let map = Fields(&index).object("weight_map").and_then(|map| required("weight_map", map)).at(path)?;
    let mut shards = BTreeSet::new();
    for (tensor, file) in map.0 {
        let Some(file) = file.as_str().filter(|file| stays_inside(file)) else {
            return Err(Error::at(path, format_args!("puts `{tensor}` in {file}, which is not a file in its folder")));
        };
        shards.insert(file.trim_start_matches("./"));
    }
    Ok(shards.into_iter().map(String::from).collect())
}

/// Whether `name`, joined to a folder, names something below that folder.
pub(crate) fn stays_inside(name: &str) -> bool {
    let parts = || Path::new(name).components().filter(|part| *part != Component::CurDir);
    parts().next().is_some() && parts().all(|part| matches!(part, Component::Normal(_))) && !name.contains(['\\', '\0'])
}

/// What to tell someone whose folder has only these `names`.
pub(crate) fn no_weights(names: &[&str]) -> String {
    let has = |end| names.iter().any(|name| name.ends_with(end));
    if let Some(advice) = gguf::files::advice(names) {
        advice
    } else if has(".bin") || has(".pt") || has(".pth") {
        "holds PyTorch pickles, which Jumar does not read; save the model as safetensors with transformers".into()
    } else {
        "holds no *.safetensors file; download the weights, or pass --load-format dummy for random ones".into()
    }
}
