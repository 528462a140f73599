//! The files that belong with a model's weights, whatever their format: the tokenizer, the chat templates, the
//! defaults for sampling, how an embedding is pooled, and how pictures are prepared for a vision tower.

use std::path::{Path, PathBuf};

use crate::pooling;

/// Where transformers saves every chat template but the default one, each as `NAME.jinja`.
pub(crate) const TEMPLATE_FOLDER: &str = "additional_chat_templates";

pub(crate) const FIXED_NAMES: [&str; 17] = [
    pooling::MODULES,
    pooling::USUAL_POOLING,
    pooling::TRANSFORMER,
    pooling::GENERAL,
    "generation_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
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

/// Whether `name`, a path below a model's folder, is one of them.
pub(crate) fn includes(name: &str) -> bool {
    FIXED_NAMES.contains(&name) || template_name(name).is_some()
}

/// Those that `folder` holds, as paths below it.
pub(crate) fn in_folder(folder: &Path) -> Vec<String> {
    let names = FIXED_NAMES.map(String::from).into_iter().chain(template_files(folder));
    names.filter(|name| folder.join(name).is_file()).collect()
}

/// The name and the path of each chat template that `folder` holds beside the default one.
pub fn named_templates(folder: &Path) -> Vec<(String, PathBuf)> {
    let named = |file: &String| Some((template_name(file)?.to_owned(), folder.join(file)));
    template_files(folder).iter().filter_map(named).collect()
}

fn template_files(folder: &Path) -> Vec<String> {
    let entries = folder.join(TEMPLATE_FOLDER).read_dir().into_iter().flatten().flatten();
    let files = entries.map(|entry| format!("{TEMPLATE_FOLDER}/{}", entry.file_name().display()));
    let mut files: Vec<_> = files.filter(|file| template_name(file).is_some()).collect();
    files.sort();
    files
}

fn template_name(file: &str) -> Option<&str> {
    let name = file.strip_prefix(TEMPLATE_FOLDER)?.strip_prefix('/')?.strip_suffix(".jinja")?;
    // macOS leaves `._` twins in archives.
    (!name.starts_with('.') && !name.contains('/')).then_some(name)
}
