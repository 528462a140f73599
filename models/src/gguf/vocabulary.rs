//! What a GGUF file says about its tokenizer, and about how to generate.

use serde_json::{Map, Value, json};

use super::Gguf;
use crate::Result;
use crate::error::{At, bail};
use crate::json::{Object, required};

const TOKENS: &str = "tokenizer.ggml.tokens";
const TEMPLATE: &str = "tokenizer.chat_template";

/// `(ours, the file's)`.
const SPECIAL_TOKENS: [(&str, &str); 6] = [
    ("bos_token", "bos_token_id"),
    ("eos_token", "eos_token_id"),
    ("unk_token", "unknown_token_id"),
    ("pad_token", "padding_token_id"),
    ("sep_token", "seperator_token_id"),
    ("mask_token", "mask_token_id"),
];

/// `(ours, the file's)`.
const SAMPLING: [(&str, &str); 5] = [
    ("temperature", "temp"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repetition_penalty", "penalty_repeat"),
];

/// A file keeps only one of the end tokens that a generation config lists, so the others are known by their text.
const END_TOKENS: [&str; 5] = ["<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"];

/// The tokenizer of a GGUF file.
pub struct Vocabulary<'a> {
    /// `gpt2` for byte-level pairs, or `llama` for SentencePiece.
    pub model: &'a str,
    /// llama.cpp's name for the way in which text is split before bytes are paired.
    pub pre_tokenizer: Option<&'a str>,
    /// Whether text is brought into Unicode's form NFC, if the file says.
    pub composes: Option<bool>,
    /// By id.
    pub tokens: &'a [String],
    /// One for each token.
    pub kinds: Vec<TokenKind>,
    /// For byte-level pairs: two tokens with a space between them, the first to be merged first.
    pub merges: &'a [String],
    /// For SentencePiece: one for each token, and the higher it is, the sooner the token is formed.
    pub scores: &'a [f64],
    /// The special tokens, the flags and the chat templates, as `tokenizer_config.json` would spell them.
    pub config: Map<String, Value>,
}

/// How a token comes about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    /// From bytes or by merging.
    Ordinary,
    /// It is matched whole, and is text.
    Added,
    /// It is matched whole, and is a marker.
    Special,
    /// Never. It only fills a row of the embedding.
    Unused,
}

impl Gguf {
    /// Its tokenizer, whose lists have been checked against each other.
    pub fn vocabulary(&self) -> Result<Vocabulary<'_>> {
        self.read_vocabulary().at(&self.path)
    }

    fn read_vocabulary(&self) -> Result<Vocabulary<'_>> {
        let fields = self.metadata.fields();
        let Some(tokens) = self.metadata.texts.get(TOKENS) else {
            bail!("holds no tokenizer; name one with --tokenizer");
        };
        for key in ["tokenizer.ggml.normalizer.lowercase", "tokenizer.ggml.normalizer.strip_accents"] {
            if fields.flag(key)? == Some(true) {
                bail!("`{key}` is true, which Jumar does not compute; name the original tokenizer with --tokenizer");
            }
        }
        let for_each_token = |key: &str| match self.metadata.numbers.get(key) {
            Some(list) if list.len() != tokens.len() => {
                bail!("`{key}` has {} items, but there are {} tokens", list.len(), tokens.len())
            }
            list => Ok(list.map(Vec::as_slice)),
        };
        let kinds = required("tokenizer.ggml.token_type", for_each_token("tokenizer.ggml.token_type")?)?;
        Ok(Vocabulary {
            model: required("tokenizer.ggml.model", fields.text("tokenizer.ggml.model")?)?,
            pre_tokenizer: fields.text("tokenizer.ggml.pre")?,
            composes: fields.flag("tokenizer.ggml.normalizer.nfc")?,
            tokens,
            kinds: kinds.iter().copied().map(kind).collect(),
            merges: self.metadata.texts.get("tokenizer.ggml.merges").map_or(&[], Vec::as_slice),
            scores: for_each_token("tokenizer.ggml.scores")?.unwrap_or_default(),
            config: self.tokenizer_config(tokens)?,
        })
    }

    fn tokenizer_config(&self, tokens: &[String]) -> Result<Object> {
        let fields = self.metadata.fields();
        let mut config = Object::new();
        for (name, key) in SPECIAL_TOKENS {
            let key = format!("tokenizer.ggml.{key}");
            let Some(id) = fields.get(&key) else { continue };
            match id.as_u64().and_then(|id| tokens.get(id as usize)) {
                Some(token) => config.insert(name.into(), token.as_str().into()),
                // Writers give -1 for a token that a model lacks.
                None if *id == -1 || *id == u32::MAX => None,
                None => bail!("`{key}` is {:.80}, but there are {} tokens", id.to_string(), tokens.len()),
            };
        }
        for (name, key) in [
            ("add_bos_token", "tokenizer.ggml.add_bos_token"),
            ("add_eos_token", "tokenizer.ggml.add_eos_token"),
            ("add_prefix_space", "tokenizer.ggml.add_space_prefix"),
        ] {
            config.extend(fields.flag(key)?.map(|flag| (name.into(), flag.into())));
        }
        if let Some(scheme) = fields.text("tokenizer.ggml.metaspace.prepend_scheme")? {
            config.insert("legacy".into(), (scheme == "always").into());
            config.entry("add_prefix_space").or_insert((scheme != "never").into());
        }
        config.extend(self.chat_templates().map(|templates| ("chat_template".into(), templates)));
        Ok(config)
    }

    fn chat_templates(&self) -> Option<Value> {
        let default = self.metadata.scalars.get(TEMPLATE);
        let others = self.metadata.scalars.iter().filter_map(|(key, template)| {
            let name = key.strip_prefix(TEMPLATE)?.strip_prefix('.')?;
            Some(json!({"name": name, "template": template}))
        });
        let mut templates: Vec<_> = others.collect();
        if templates.is_empty() {
            return default.cloned();
        }
        templates.splice(..0, default.map(|template| json!({"name": "default", "template": template})));
        Some(templates.into())
    }

    /// The sampling defaults and the end tokens, as `generation_config.json` would spell them.
    pub(crate) fn generation_config(&self) -> Object {
        let fields = self.metadata.fields();
        let mut config = Object::new();
        for (name, key) in SAMPLING {
            config.extend(fields.get(&format!("general.sampling.{key}")).map(|value| (name.into(), value.clone())));
        }
        let declared = ["eos", "eot", "eom"].map(|name| fields.get(&format!("tokenizer.ggml.{name}_token_id")));
        let mut end_tokens: Vec<_> = declared.into_iter().flatten().filter_map(Value::as_u64).collect();
        let tokens = self.metadata.texts.get(TOKENS).into_iter().flatten();
        end_tokens.extend((0..).zip(tokens).filter(|(_, token)| END_TOKENS.contains(&token.as_str())).map(|it| it.0));
        config.insert("eos_token_id".into(), end_tokens.into());
        config
    }
}

fn kind(number: f64) -> TokenKind {
    match number as i32 {
        2 | 3 => TokenKind::Special,
        4 => TokenKind::Added,
        5 => TokenKind::Unused,
        _ => TokenKind::Ordinary,
    }
}
