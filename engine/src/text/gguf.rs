//! Makes a `tokenizer.json` of the vocabulary in a GGUF file.
//!
//! The file has the tokens and the merges, but only a name for the way in which text is split. A wrong way gives other
//! tokens without any error, so a name that is not listed here is refused.

use std::collections::HashMap;

use jumar_models::{TokenKind, Vocabulary};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::class::{Class, QWEN_SPLIT, QWEN3_5_SPLIT, byte_level_stages};

const LLAMA3_SPLIT: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const TEKKEN_SPLIT: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const GPT2_SPLIT: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

const WAY_OUT: &str = "name the original model's tokenizer with --tokenizer";
/// Far longer than any piece of SentencePiece. Finding the merges that make a piece takes the square of its length.
const MAX_PIECE_BYTES: usize = 256;

/// How a byte-level tokenizer works, beyond its tokens and merges.
#[derive(Clone, Copy)]
struct PreTokenizer {
    /// What llama.cpp calls it.
    names: &'static [&'static str],
    /// Each pattern cuts what the one before has left.
    splits: &'static [&'static str],
    /// Text is brought into Unicode's form NFC, unless the file says otherwise.
    composes: bool,
    /// A word that is a token is taken as that, whatever the merges would make of it.
    whole_words: bool,
    /// A text starts with the opening token, unless the file says otherwise.
    opens: bool,
}

const GPT2: PreTokenizer =
    PreTokenizer { names: &["gpt-2"], splits: &[GPT2_SPLIT], composes: false, whole_words: false, opens: false };
const LLAMA3: PreTokenizer = PreTokenizer {
    names: &["llama-bpe", "llama3", "llama-v3"],
    splits: &[LLAMA3_SPLIT],
    whole_words: true,
    opens: true,
    ..GPT2
};
const PRE_TOKENIZERS: [PreTokenizer; 7] = [
    PreTokenizer { names: &["qwen2", "deepseek-r1-qwen"], splits: &[QWEN_SPLIT], composes: true, ..GPT2 },
    PreTokenizer { names: &["qwen35"], splits: &[QWEN3_5_SPLIT], composes: true, ..GPT2 },
    LLAMA3,
    PreTokenizer { names: &["smaug-bpe", "dbrx"], splits: &[LLAMA3_SPLIT], ..GPT2 },
    PreTokenizer { names: &["tekken"], splits: &[TEKKEN_SPLIT], ..LLAMA3 },
    PreTokenizer { names: &["smollm"], splits: &[r"\p{N}", GPT2_SPLIT], ..GPT2 },
    GPT2,
];

#[derive(Serialize)]
struct Saved<'a> {
    model: Pairs<'a>,
    added_tokens: Vec<Value>,
    #[serde(flatten)]
    stages: Value,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "BPE")]
struct Pairs<'a> {
    byte_fallback: bool,
    ignore_merges: bool,
    vocab: Ids<'a>,
    merges: Vec<(&'a str, &'a str)>,
}

type Ids<'a> = HashMap<&'a str, usize>;

/// The text of `tokenizer.json` and the members of `tokenizer_config.json`, or what is wrong.
pub(super) fn translate(vocabulary: &Vocabulary) -> Result<(String, Map<String, Value>), String> {
    let mut config = vocabulary.config.clone();
    let vocab = ids(vocabulary)?;
    let (model, stages, opens) = match vocabulary.model {
        "gpt2" => {
            let PreTokenizer { splits, composes, whole_words, opens, .. } = pre_tokenizer(vocabulary.pre_tokenizer)?;
            let merges = listed_merges(vocabulary.merges)?;
            let stages = byte_level_stages(splits, vocabulary.composes.unwrap_or(composes), false);
            (Pairs { byte_fallback: false, ignore_merges: whole_words, vocab, merges }, stages, opens)
        }
        "llama" => {
            let merges = merges_by_score(vocabulary, &vocab)?;
            (Pairs { byte_fallback: true, ignore_merges: false, vocab, merges }, sentence_piece_stages(&config), true)
        }
        other => return Err(format!("its tokenizer is of the kind {other:.80?}, which is not supported; {WAY_OUT}")),
    };
    config.entry("add_bos_token").or_insert(opens.into());
    let saved = Saved { model, added_tokens: added_tokens(vocabulary), stages };
    Ok((serde_json::to_string(&saved).map_err(|error| error.to_string())?, config))
}

/// SentencePiece puts a space before every stretch of text, even one that starts with a space. Only a file that was
/// made from transformers' own class says otherwise.
fn sentence_piece_stages(config: &Map<String, Value>) -> Value {
    let mut stages = Class::Llama.stages(config);
    if !config.contains_key("legacy") && config.get("add_prefix_space").is_none_or(|prefix| prefix == true) {
        stages["normalizer"] = json!({"type": "Prepend", "prepend": "▁"});
    }
    stages
}

fn pre_tokenizer(name: Option<&str>) -> Result<PreTokenizer, String> {
    let name = name.ok_or_else(|| format!("does not say how text is split (`tokenizer.ggml.pre`); {WAY_OUT}"))?;
    PRE_TOKENIZERS.into_iter().find(|known| known.names.contains(&name)).ok_or_else(|| {
        let known = PRE_TOKENIZERS.map(|known| known.names).concat().join(", ");
        format!("its pre-tokenizer {name:.80?} is not supported (Jumar knows {known}); {WAY_OUT}")
    })
}

/// The tokens up to the last that cannot be added by its text. An added token takes the next free id, so those beyond
/// keep theirs, and are plain text as in the original.
fn ids<'a>(vocabulary: &Vocabulary<'a>) -> Result<Ids<'a>, String> {
    let Vocabulary { tokens, kinds, .. } = vocabulary;
    let used = kinds.iter().rposition(|&kind| kind != TokenKind::Unused).map_or(0, |last| last + 1);
    let is_added = |id: usize| matches!(kinds[id], TokenKind::Added | TokenKind::Special) && !tokens[id].is_empty();
    let first_added = (0..used).rfind(|&id| !is_added(id)).map_or(0, |last| last + 1);

    let mut ids = Ids::with_capacity(used);
    for (id, token) in tokens[..used].iter().enumerate() {
        if let Some(twin) = ids.insert(token, id) {
            return Err(format!("has the token {token:.80?} twice, as {twin} and {id}; {WAY_OUT}"));
        }
    }
    ids.retain(|_, id| *id < first_added);
    Ok(ids)
}

fn added_tokens(vocabulary: &Vocabulary) -> Vec<Value> {
    let entry = |(id, (token, &kind)): (usize, (&String, &TokenKind))| {
        let is_added = matches!(kind, TokenKind::Added | TokenKind::Special);
        is_added
            .then(|| json!({"id": id, "content": token, "special": kind == TokenKind::Special, "normalized": false}))
    };
    vocabulary.tokens.iter().zip(&vocabulary.kinds).enumerate().filter_map(entry).collect()
}

fn listed_merges(merges: &[String]) -> Result<Vec<(&str, &str)>, String> {
    if merges.is_empty() {
        return Err(format!("its tokenizer has no merges (`tokenizer.ggml.merges`); {WAY_OUT}"));
    }
    let pairs = merges.iter().map(|merge| merge.split_once(' ').ok_or(merge));
    pairs.collect::<Result<_, _>>().map_err(|merge| format!("the merge {merge:.80?} is no pair of tokens"))
}

/// SentencePiece joins any two neighbours that make a piece, the piece with the highest score first.
fn merges_by_score<'a>(vocabulary: &Vocabulary<'a>, ids: &Ids) -> Result<Vec<(&'a str, &'a str)>, String> {
    let Vocabulary { tokens, kinds, scores, .. } = vocabulary;
    if scores.is_empty() {
        return Err(format!("its tokenizer has no scores (`tokenizer.ggml.scores`); {WAY_OUT}"));
    }
    let is_piece = |&id: &usize| kinds[id] == TokenKind::Ordinary && tokens[id].len() <= MAX_PIECE_BYTES;
    let mut pieces: Vec<usize> = (0..tokens.len()).filter(is_piece).collect();
    pieces.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let cuts = pieces.into_iter().flat_map(|id| {
        let piece: &'a str = &vocabulary.tokens[id];
        piece.char_indices().skip(1).map(move |(cut, _)| piece.split_at(cut))
    });
    Ok(cuts.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right)).collect())
}
