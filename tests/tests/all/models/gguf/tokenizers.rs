//! The tokenizer in a GGUF file splits text in the way that the file names, and in no other.

use std::fs;

use jumar::{LoadOptions, Tokenizer};
use jumar_tests::fixtures;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::file;

const ORDINARY: u32 = 1;
const SPECIAL: u32 = 3;
const ADDED: u32 = 4;
const UNUSED: u32 = 5;

/// A value's type in GGUF, and its bytes.
fn encode(value: &Value) -> (u32, Vec<u8>) {
    let counted = |count: usize, bytes: &[u8]| [&(count as u64).to_le_bytes(), bytes].concat();
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(text) => (8, counted(text.len(), text.as_bytes())),
        Value::Array(items) => {
            let bytes: Vec<u8> = items.iter().flat_map(|item| encode(item).1).collect();
            (9, [&encode(&items[0]).0.to_le_bytes()[..], &counted(items.len(), &bytes)].concat())
        }
        number => (5, (number.as_i64().unwrap() as i32).to_le_bytes().into()),
    }
}

/// Opens a file with these tokens and `settings`, whose keys start with `tokenizer.`. Its name has no extension.
fn open(tokens: &[(&str, u32)], mut settings: Value) -> Result<Tokenizer, String> {
    settings["ggml.tokens"] = tokens.iter().map(|token| token.0).collect();
    settings["ggml.token_type"] = tokens.iter().map(|token| token.1).collect();
    let settings: Vec<_> = settings.as_object().unwrap().iter().filter(|(_, value)| !value.is_null()).collect();
    let mut bytes = [&b"GGUF\x03\0\0\0"[..], &[0; 8], &(settings.len() as u64).to_le_bytes()].concat();
    for (key, value) in settings {
        let (type_id, value) = encode(value);
        bytes.extend([encode(&format!("tokenizer.{key}").into()).1, type_id.to_le_bytes().into(), value].concat());
    }
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("blob"), bytes).unwrap();
    Tokenizer::open(folder.path().join("blob"), &LoadOptions::default()).map_err(|error| error.to_string())
}

/// A byte-level tokenizer that merges whatever the split leaves together. U+0301 is `Ìģ`, and `é` is `Ã©`.
fn byte_pairs(mut settings: Value) -> Result<Tokenizer, String> {
    let words = ["1", "11", "111", "1111", "Ġ", "Ġ1", "a", "B", "aB", "aaa", "e", "Ì", "ģ", "Ìģ", "aÌģ", "Ã", "©"];
    let mut tokens = words.map(|word| (word, ORDINARY)).to_vec();
    tokens.extend([("<s>", SPECIAL), ("<é>", ADDED), ("[PAD19]", UNUSED)]);
    settings["ggml.model"] = "gpt2".into();
    settings["ggml.merges"] = json!(["1 1", "11 11", "11 1", "Ġ 1", "a B", "Ì ģ", "a Ìģ"]);
    settings.as_object_mut().unwrap().entry("ggml.bos_token_id").or_insert(17.into());
    open(&tokens, settings)
}

fn spelled(tokenizer: &Tokenizer, text: &str) -> String {
    let tokens = tokenizer.encode(text, true).unwrap();
    tokens.into_iter().map(|token| tokenizer.spelling(token).unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn each_pre_tokenizer_splits_in_its_own_way() {
    for (name, text, tokens) in [
        ("qwen2", "1111 1", "1 1 1 1 Ġ 1"),
        ("qwen2", "e\u{301}", "Ã ©"),
        ("llama-bpe", "1111 1aaa", "<s> 111 1 Ġ 1 aaa"),
        ("llama-bpe", "e\u{301}aB", "<s> e Ìģ aB"),
        ("smaug-bpe", "1111aaa", "111 1 a a a"),
        ("tekken", "11aB", "<s> 1 1 a B"),
        ("gpt-2", "1111 1", "1111 Ġ1"),
        ("smollm", "11 1", "1 1 Ġ 1"),
    ] {
        assert_eq!(spelled(&byte_pairs(json!({"ggml.pre": name})).unwrap(), text), tokens, "{name}");
    }
    for (name, tokens) in [("qwen2", "a Ìģ"), ("qwen35", "aÌģ")] {
        let tokenizer = byte_pairs(json!({"ggml.pre": name, "ggml.normalizer.nfc": false})).unwrap();
        assert_eq!(spelled(&tokenizer, "a\u{301}"), tokens, "{name}");
    }
}

#[test]
fn added_tokens_are_matched_whole_and_padding_is_no_token() {
    let settings = json!({"ggml.pre": "llama-bpe", "ggml.add_bos_token": false, "ggml.padding_token_id": -1});
    let tokenizer = byte_pairs(settings).unwrap();
    assert_eq!(tokenizer.encode("a<é><s>", true).unwrap(), [6, 18, 17]);
    assert_eq!(tokenizer.decode(&[6, 18, 17, 19], true), "a<é>");
}

#[test]
fn sentence_pieces_are_formed_by_their_scores() {
    let words = ["▁", "a", "b", "▁a", "ab", "▁b"].map(|word| (word, ORDINARY));
    let tokens = [&[("<s>", SPECIAL), ("<0x21>", 6)], &words[..]].concat();
    let mut settings =
        json!({"ggml.model": "llama", "ggml.bos_token_id": 0, "ggml.scores": [0, 0, 0, 0, 0, -2, -1, -3]});
    let tokenizer = open(&tokens, settings.clone()).unwrap();
    assert_eq!(spelled(&tokenizer, "ab a!<s>b"), "<s> ▁ ab ▁a <0x21> <s> ▁b");
    assert_eq!(tokenizer.decode(&tokenizer.encode("ab a!", true).unwrap(), true), "ab a!");
    assert_eq!(spelled(&tokenizer, " b"), "<s> ▁ ▁b");

    let mut only_first = settings.clone();
    only_first["ggml.metaspace.prepend_scheme"] = "first".into();
    assert_eq!(spelled(&open(&tokens, only_first).unwrap(), " b<s>b"), "<s> ▁b <s> b");
    settings["ggml.add_space_prefix"] = false.into();
    assert_eq!(spelled(&open(&tokens, settings).unwrap(), "b b"), "<s> b ▁b");
}

#[test]
fn a_tokenizer_is_never_guessed() {
    for (opened, words) in [
        (byte_pairs(json!({"ggml.pre": "deepseek-coder"})), "\"deepseek-coder\" is not supported"),
        (byte_pairs(json!({"ggml.pre": "default"})), "--tokenizer"),
        (byte_pairs(json!({})), "tokenizer.ggml.pre"),
        (byte_pairs(json!({"ggml.pre": "qwen2", "ggml.normalizer.lowercase": true})), "lowercase"),
        (byte_pairs(json!({"ggml.pre": "qwen2", "ggml.eos_token_id": 20})), "there are 20 tokens"),
        (byte_pairs(json!({"ggml.pre": "qwen2", "ggml.scores": [1]})), "has 1 items"),
        (open(&[("a", ORDINARY)], json!({"ggml.model": "bert"})), "\"bert\""),
        (open(&[("a", ORDINARY); 2], json!({"ggml.model": "llama"})), "twice"),
    ] {
        let error = opened.unwrap_err();
        assert!(error.contains("blob") && error.contains(words), "{error}");
    }
}

#[test]
fn the_chat_templates_and_the_special_tokens_are_those_of_the_original() {
    let [packed, folder] = [file("gguf/qwen3"), fixtures::path("qwen3")]
        .map(|path| Tokenizer::open(path, &LoadOptions::default()).unwrap());
    for key in ["chat_template", "eos_token", "pad_token"] {
        assert_eq!(packed.config()[key], folder.config()[key]);
    }
    let meanings = |tokenizer: &Tokenizer| {
        Vec::from_iter((0..400).map(|token| (tokenizer.bytes(token).to_vec(), tokenizer.is_special(token))))
    };
    assert!(meanings(&packed) == meanings(&folder));

    let several = byte_pairs(json!({"ggml.pre": "qwen2", "chat_template.tool_use": "tools", "chat_template": "plain"}));
    let templates = json!([{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]);
    assert_eq!(several.unwrap().config()["chat_template"], templates);
}
