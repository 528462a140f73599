//! The files of a model folder that describe its tokenizer.
//!
//! They are read at once, so that a missing one is reported before the weights load. Parsing is slow and comes later.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use jumar_models::{read_json, read_text};
use serde_json::{Map, Value, json};
use tokenizers::models::bpe::BPE;
use tokenizers::{
    AddedToken, DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, TokenizerImpl,
};

use super::vocabulary::byte_alphabet;
use crate::{Error, Result};

/// How Qwen's tokenizers split text. `vocab.json` and `merges.txt` do not say.
const QWEN_SPLIT: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// Read as this, a large vocabulary is not first copied into a JSON tree, as it is for a model of unknown kind.
type BpeTokenizer = TokenizerImpl<BPE, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;

pub(crate) struct TokenizerFiles {
    /// The file to blame for `json`.
    pub path: PathBuf,
    /// The text of `tokenizer.json`.
    pub json: String,
    /// `tokenizer_config.json`, with its special tokens as strings and the folder's chat template.
    pub config: Map<String, Value>,
}

impl TokenizerFiles {
    pub fn read(folder: &Path) -> Result<Self> {
        let present = |name: &str| Some(folder.join(name)).filter(|path| path.symlink_metadata().is_ok());
        let object = |name: &str| present(name).map_or(Ok(Map::new()), |path| read_json(&path));
        let mut config = object("tokenizer_config.json")?;
        for (name, token) in object("special_tokens_map.json")? {
            config.entry(name).or_insert(token);
        }
        for (_, token) in config.iter_mut().filter(|(name, _)| name.ends_with("_token")) {
            if let Some(content) = token.get("content") {
                *token = content.clone();
            }
        }
        if let Some(path) = present("chat_template.jinja") {
            config.insert("chat_template".into(), read_text(&path)?.into());
        }

        let is_qwen = config.get("tokenizer_class").and_then(Value::as_str).is_some_and(|c| c.starts_with("Qwen2"));
        let (path, json) = match (present("tokenizer.json"), present("vocab.json")) {
            (None, Some(path)) if is_qwen => {
                let merges = read_text(&folder.join("merges.txt"))?;
                let merges = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
                let json = qwen_tokenizer(read_json(&path)?, merges.collect());
                (path, json)
            }
            _ => (folder.join("tokenizer.json"), read_text(&folder.join("tokenizer.json"))?),
        };
        Ok(Self { path, json, config })
    }

    /// A tokenizer with a token for each byte, for made-up weights that came without one.
    pub fn bytes_only() -> Self {
        let vocabulary = byte_alphabet().iter().zip(0..).map(|(letter, id)| (letter.to_string(), id.into())).collect();
        Self { path: PathBuf::new(), json: qwen_tokenizer(vocabulary, Vec::new()), config: Map::new() }
    }

    pub fn parse(&self) -> Result<tokenizers::Tokenizer> {
        let mut tokenizer = match serde_json::from_str::<BpeTokenizer>(&self.json) {
            Ok(tokenizer) => tokenizer.into(),
            Err(_) => self.json.parse::<tokenizers::Tokenizer>().map_err(|error| self.blame(error))?,
        };
        // A tokenizer saved after training may still have these, and would cut or pad every prompt.
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| self.blame(error))?;

        let listed = self.config.get("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten();
        let mut added: Vec<(u32, AddedToken)> = listed
            .filter_map(|(id, token)| Some((id.parse().ok()?, added_token(token)?)))
            .filter(|(_, token)| tokenizer.token_to_id(&token.content).is_none())
            .collect();
        added.sort_by_key(|&(id, _)| id);
        tokenizer.add_tokens(added.iter().map(|(_, token)| token.clone())).map_err(|error| self.blame(error))?;
        match added.iter().find(|(id, token)| tokenizer.token_to_id(&token.content) != Some(*id)) {
            Some((id, token)) => Err(self.blame(format_args!("it cannot give {:?} the id {id}", token.content))),
            None => Ok(tokenizer),
        }
    }

    pub fn blame(&self, problem: impl Display) -> Error {
        let problem = problem.to_string().replace(char::is_control, " ");
        Error::Startup(format!("{}: is not a usable tokenizer: {problem:.300}; download it again", self.path.display()))
    }
}

fn added_token(entry: &Value) -> Option<AddedToken> {
    let flag = |name: &str| entry[name].as_bool().unwrap_or(false);
    let token = AddedToken::from(entry["content"].as_str()?, flag("special")).normalized(flag("normalized"));
    Some(token.lstrip(flag("lstrip")).rstrip(flag("rstrip")).single_word(flag("single_word")))
}

fn qwen_tokenizer(vocabulary: Map<String, Value>, merges: Vec<&str>) -> String {
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let split = json!({"type": "Split", "pattern": {"Regex": QWEN_SPLIT}, "behavior": "Isolated", "invert": false});
    let tokenizer = json!({
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]},
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    });
    tokenizer.to_string()
}
