//! The special tokens that a tokenizer's config names, such as `eos_token`, and those that it only lists.

use serde_json::{Map, Value};
use tokenizers::AddedToken;

/// Tokens that the vocabulary lacks get their ids in this order, before any other.
const USUAL_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
/// A list of tokens, or an object that names them.
const EXTRA: &str = "extra_special_tokens";
/// That list's name before transformers 5.
const ADDITIONAL: &str = "additional_special_tokens";

#[derive(Default)]
pub(super) struct SpecialTokens {
    pub named: Vec<AddedToken>,
    pub listed: Vec<AddedToken>,
}

impl SpecialTokens {
    /// Lays `map`, the members of `special_tokens_map.json`, over `config`, and leaves there each named token as text.
    pub fn gather(config: &mut Map<String, Value>, mut map: Map<String, Value>) -> Self {
        let list = |file: &Map<String, Value>, key: &str| file.get(key).and_then(Value::as_array).cloned();
        let own = list(config, EXTRA).filter(|list| !list.is_empty()).or(list(config, ADDITIONAL));
        let mut listed = own.or(list(&map, ADDITIONAL)).unwrap_or_default();
        listed.extend(list(&map, EXTRA).unwrap_or_default());

        let extra_names = |file: &Map<String, Value>| file.get(EXTRA).and_then(Value::as_object).cloned();
        config.extend(extra_names(config).unwrap_or_default());
        map.extend(extra_names(&map).unwrap_or_default());
        config.extend(map.into_iter().filter(|(name, _)| name.ends_with("_token")));

        let is_unusual = |name: &&String| name.ends_with("_token") && !USUAL_NAMES.contains(&name.as_str());
        let unusual = config.keys().filter(is_unusual).cloned();
        let names: Vec<String> = USUAL_NAMES.map(String::from).into_iter().chain(unusual).collect();
        let mut named = Vec::new();
        for name in names {
            if let Some(token) = config.get(&name).and_then(|entry| added_token(entry, true)) {
                config.insert(name, token.content.as_str().into());
                named.push(token);
            }
        }
        Self { named, listed: listed.iter().filter_map(|entry| added_token(entry, true)).collect() }
    }

    pub fn all(&self) -> impl Iterator<Item = &AddedToken> {
        self.named.iter().chain(&self.listed)
    }
}

/// A token that is given as its text, or as an object with its text and flags.
pub(super) fn added_token(entry: &Value, special: bool) -> Option<AddedToken> {
    let flag = |name: &str| entry[name].as_bool().unwrap_or(false);
    let special = special || flag("special");
    Some(AddedToken {
        content: entry.as_str().or(entry["content"].as_str())?.into(),
        single_word: flag("single_word"),
        lstrip: flag("lstrip"),
        rstrip: flag("rstrip"),
        normalized: entry["normalized"].as_bool().unwrap_or(!special),
        special,
    })
}
