//! transformers' tokenizer classes. A class takes only the vocabulary, the merges and the opening and closing tokens
//! from `tokenizer.json`, and has its own way of preparing and splitting text.

use serde_json::{Map, Value, json};

pub(super) const QWEN_SPLIT: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// The same, except that a mark such as an accent or a vowel sign stays with its letter.
pub(super) const QWEN3_5_SPLIT: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const END_OF_TEXT: &str = "<|endoftext|>";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Qwen2,
    Qwen3_5,
    Gpt2,
    Llama,
}

impl Class {
    /// The class that `AutoTokenizer` chooses, given `tokenizer_config.json` and the model's `config.json`. Without
    /// one, `tokenizer.json` is used as it stands.
    pub fn choose(config: &Map<String, Value>, model: &Value, byte_level: bool) -> Option<Self> {
        let declared = config.get("tokenizer_class").and_then(Value::as_str).or(model["tokenizer_class"].as_str());
        let class = match (model["model_type"].as_str(), declared.map(|name| name.trim_end_matches("Fast"))) {
            // These declare Qwen2's class, but split text in their own way.
            (Some("qwen3_5" | "qwen3_5_moe" | "qwen3_5_moe_text"), _) | (Some("qwen3_5_text"), None) => Self::Qwen3_5,
            (Some("qwen2"), _) | (Some("qwen3" | "qwen3_moe" | "qwen3_next"), None) | (_, Some("Qwen2Tokenizer")) => {
                Self::Qwen2
            }
            (_, Some("Qwen3_5Tokenizer")) => Self::Qwen3_5,
            (_, Some("GPT2Tokenizer")) => Self::Gpt2,
            (_, Some("LlamaTokenizer")) => Self::Llama,
            _ => return None,
        };
        // Checkpoints often declare a class that cannot spell their vocabulary.
        (byte_level == (class != Self::Llama)).then_some(class)
    }

    /// The special tokens that hold unless a file names others.
    pub fn default_tokens(self) -> [(&'static str, &'static str); 3] {
        match self {
            Self::Qwen2 | Self::Qwen3_5 => {
                [("eos_token", END_OF_TEXT), ("unk_token", END_OF_TEXT), ("pad_token", END_OF_TEXT)]
            }
            Self::Gpt2 => [("bos_token", END_OF_TEXT), ("eos_token", END_OF_TEXT), ("unk_token", END_OF_TEXT)],
            Self::Llama => [("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
        }
    }

    /// The `normalizer`, `pre_tokenizer` and `decoder` of the class, as `tokenizer.json` would spell them.
    pub fn stages(self, config: &Map<String, Value>) -> Value {
        let flag = |name: &str| config.get(name).and_then(Value::as_bool);
        let prefix_space = flag("add_prefix_space").unwrap_or(self == Self::Llama);
        match self {
            Self::Qwen2 => byte_level_stages(&[QWEN_SPLIT], true, prefix_space),
            Self::Qwen3_5 => byte_level_stages(&[QWEN3_5_SPLIT], true, prefix_space),
            Self::Gpt2 => byte_level_stages(&[], false, prefix_space),
            Self::Llama => sentence_piece_stages(prefix_space, flag("legacy").unwrap_or(false)),
        }
    }
}

/// Text is cut by one pattern of `splits` after another, or with none by GPT-2's. First it may be `composed` (NFC).
pub(super) fn byte_level_stages(splits: &[&str], composed: bool, prefix_space: bool) -> Value {
    let bytes = json!({
        "type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": false, "use_regex": splits.is_empty(),
    });
    let split =
        |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let steps: Vec<_> = splits.iter().map(split).chain([bytes.clone()]).collect();
    json!({
        "normalizer": composed.then(|| json!({"type": "NFC"})),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": bytes,
    })
}

/// A space goes before the text, and with `legacy` also after each added token.
fn sentence_piece_stages(prefix_space: bool, legacy: bool) -> Value {
    let scheme = match (prefix_space, legacy) {
        (false, _) => "never",
        (true, false) => "first",
        (true, true) => "always",
    };
    json!({
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": u8::from(prefix_space), "stop": 0},
        ]},
    })
}
