//! The files of a model folder that describe its tokenizer, with the precedence that transformers gives them.
//!
//! They are read at once, so that a missing one is reported before the weights load. Parsing is slow and comes later.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use jumar_models::{Gguf, Location, named_templates, read_json, read_text};
use serde_json::{Map, Value, json};

use super::class::Class;
use super::gguf;
use super::special_tokens::SpecialTokens;
use super::vocabulary::byte_alphabet;
use crate::{Error, Result, TokenId};

/// The member of the config that lists the added tokens by id.
pub(super) const ADDED_TOKENS: &str = "added_tokens_decoder";

pub(crate) struct TokenizerFiles {
    /// The file to blame for `json`.
    pub path: PathBuf,
    /// The text of `tokenizer.json`, or the same made of `vocab.json` and `merges.txt`, or of a GGUF file.
    pub json: String,
    /// `tokenizer_config.json`, with its special tokens as strings and the folder's chat templates.
    pub config: Map<String, Value>,
    pub(super) class: Option<Class>,
    pub(super) special_tokens: SpecialTokens,
    /// `added_tokens.json`.
    pub(super) added_ids: BTreeMap<String, TokenId>,
}

impl TokenizerFiles {
    pub fn read(location: &Location) -> Result<Self> {
        match location {
            Location::Folder(folder) => Self::of_folder(folder),
            Location::Gguf(gguf) => Self::of_gguf(gguf),
        }
    }

    fn of_gguf(file: &Gguf) -> Result<Self> {
        let path = file.path().to_owned();
        let translated = gguf::translate(&file.vocabulary()?);
        let (json, config) = translated.map_err(|problem| Error::Startup(format!("{}: {problem}", path.display())))?;
        Ok(Self {
            path,
            json,
            config,
            class: None,
            special_tokens: SpecialTokens::default(),
            added_ids: BTreeMap::new(),
        })
    }

    fn of_folder(folder: &Path) -> Result<Self> {
        let mut config: Map<_, _> = read_optional(folder, "tokenizer_config.json")?;
        // A tokenizer's folder needs no model, and a model's own config has been checked.
        let model: Value = read_json(&folder.join("config.json")).unwrap_or_default();

        let (path, json) = read_vocabulary(folder, Class::choose(&config, &model, true))?;
        let class = Class::choose(&config, &model, path.ends_with("vocab.json") || json.contains("\"ByteLevel\""));

        // The config's list of added tokens took the place of two older files, which may have been left behind.
        let mut special_map = Map::new();
        let mut added_ids = BTreeMap::new();
        if !config.contains_key(ADDED_TOKENS) {
            special_map = read_optional(folder, "special_tokens_map.json")?;
            added_ids = read_optional(folder, "added_tokens.json")?;
        }
        for (name, token) in class.into_iter().flat_map(Class::default_tokens) {
            config.entry(name).or_insert(token.into());
        }
        let special_tokens = SpecialTokens::gather(&mut config, special_map);
        if let Some(templates) = read_templates(folder, config.get("chat_template"))? {
            config.insert("chat_template".into(), templates);
        }
        Ok(Self { path, json, config, class, special_tokens, added_ids })
    }

    /// A tokenizer with a token for each byte, for made-up weights that came without one.
    pub fn bytes_only() -> Self {
        let vocabulary = byte_alphabet().iter().zip(0..).map(|(letter, id)| (letter.to_string(), id.into())).collect();
        Self {
            path: PathBuf::new(),
            json: byte_pairs(vocabulary, Vec::new()),
            config: Map::new(),
            class: Some(Class::Qwen2),
            special_tokens: SpecialTokens::default(),
            added_ids: BTreeMap::new(),
        }
    }

    pub fn blame(&self, problem: impl Display) -> Error {
        let problem = problem.to_string().replace(char::is_control, " ");
        Error::Startup(format!("{}: is not a usable tokenizer: {problem:.300}; download it again", self.path.display()))
    }
}

/// A link that leads nowhere counts as a file, so that reading it says what is wrong.
fn find(folder: &Path, name: &str) -> Option<PathBuf> {
    Some(folder.join(name)).filter(|path| path.symlink_metadata().is_ok())
}

fn read_optional<T: serde::de::DeserializeOwned + Default>(folder: &Path, name: &str) -> Result<T> {
    Ok(find(folder, name).map(|path| read_json(&path)).transpose()?.unwrap_or_default())
}

/// The text of `tokenizer.json` and its path. Given a `class`, `vocab.json` and `merges.txt` can stand in for it.
fn read_vocabulary(folder: &Path, class: Option<Class>) -> Result<(PathBuf, String)> {
    if find(folder, "tokenizer.json").is_none() {
        if let Some(path) = find(folder, "vocab.json").filter(|_| class.is_some()) {
            let merges = read_text(&folder.join("merges.txt"))?;
            let merges = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
            let json = byte_pairs(read_json(&path)?, merges.collect());
            return Ok((path, json));
        }
        if let Some(path) = find(folder, "tokenizer.model") {
            return Err(needs_converting(&path));
        }
    }
    let path = folder.join("tokenizer.json");
    let json = read_text(&path)?;
    Ok((path, json))
}

fn byte_pairs(vocabulary: Map<String, Value>, merges: Vec<&str>) -> String {
    json!({"model": {"type": "BPE", "vocab": vocabulary, "merges": merges}}).to_string()
}

fn needs_converting(path: &Path) -> Error {
    Error::Startup(format!(
        "{}: Jumar does not read this format, and there is no tokenizer.json beside it; make one with transformers: \
         AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)",
        path.display()
    ))
}

/// The templates that have files of their own, spelled as in a config. They replace the config's, `configured`.
fn read_templates(folder: &Path, configured: Option<&Value>) -> Result<Option<Value>> {
    let default = find(folder, "chat_template.jinja").map(|path| read_text(&path)).transpose()?.map(Value::from);
    let others = named_templates(folder);
    if others.is_empty() {
        return Ok(default);
    }
    // Where the files have no default, transformers would refuse plain chats. The config's template can serve them.
    let default = default.or(configured.filter(|template| template.is_string()).cloned());
    let mut templates = Vec::from_iter(default.map(|template| json!({"name": "default", "template": template})));
    for (name, path) in others {
        templates.push(json!({"name": name, "template": read_text(&path)?}));
    }
    Ok(Some(templates.into()))
}
