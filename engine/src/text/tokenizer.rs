//! The public face of a checkpoint's tokenizer.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use serde_json::{Map, Value};

use super::TokenizerFiles;
use super::assembly::assemble;
use super::vocabulary::Vocabulary;
use crate::{Error, LoadOptions, Result, TokenId};

/// The library needs over a hundred bytes of memory for each byte of text, so a long text is given to it in pieces.
const PIECE_BYTES: usize = 16 << 10;

/// Turns text into tokens and back. An [`Engine`](crate::Engine) has one, and one can be opened alone.
pub struct Tokenizer {
    encoder: tokenizers::Tokenizer,
    vocabulary: Vocabulary,
    config: Map<String, Value>,
}

impl Tokenizer {
    /// Opens the tokenizer of a folder, a GGUF file or a hub id, without its weights.
    ///
    /// # Errors
    /// [`Error::Startup`] if its files cannot be fetched or read.
    pub fn open(model: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        Self::new(TokenizerFiles::read(&options.locate_tokenizer(model.as_ref())?)?)
    }

    pub(crate) fn new(files: TokenizerFiles) -> Result<Self> {
        // The library panics on some malformed files.
        let assembled = catch_unwind(|| assemble(&files)).unwrap_or_else(|_| Err("it is malformed".into()));
        let encoder = assembled.map_err(|problem| files.blame(problem))?;
        let vocabulary = Vocabulary::new(&encoder).map_err(|problem| files.blame(problem))?;
        Ok(Self { encoder, vocabulary, config: files.config })
    }

    /// The tokens of `text`, between the tokenizer's opening and closing tokens if `add_special_tokens`.
    ///
    /// # Errors
    /// [`Error::InvalidRequest`] if the tokenizer cannot encode the text.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<TokenId>> {
        self.encode_watched(text, add_special_tokens, |_| Ok(()))
    }

    /// The same, but `watch` is told the bytes of each piece before it is tokenised, and may end the work.
    pub(crate) fn encode_watched(
        &self,
        text: &str,
        add_special_tokens: bool,
        watch: impl Fn(usize) -> Result<()>,
    ) -> Result<Vec<TokenId>> {
        if text.len() <= PIECE_BYTES || !self.vocabulary.byte_level {
            watch(text.len())?;
            return self.encode_whole(text, add_special_tokens);
        }
        let mut tokens = self.encode_in_pieces(text, PIECE_BYTES, watch)?;
        if add_special_tokens {
            let [opening, closing] = self.wrapping()?;
            tokens.splice(..0, opening);
            tokens.extend(closing);
        }
        Ok(tokens)
    }

    /// The opening and the closing tokens, which stand around any text.
    pub(crate) fn wrapping(&self) -> Result<[Vec<TokenId>; 2]> {
        let bare = self.encode_whole("a", false)?;
        let wrapped = self.encode_whole("a", true)?;
        let opening = (0..wrapped.len()).find(|&at| wrapped[at..].starts_with(&bare)).unwrap_or(0);
        Ok([wrapped[..opening].to_vec(), wrapped.iter().skip(opening + bare.len()).copied().collect()])
    }

    fn encode_in_pieces(
        &self,
        text: &str,
        piece_bytes: usize,
        watch: impl Fn(usize) -> Result<()>,
    ) -> Result<Vec<TokenId>> {
        let encode = |piece: &str| watch(piece.len()).and_then(|()| self.encode_whole(piece, false));
        let mut tokens = Vec::new();
        let mut start = 0;
        let mut next = piece_bytes;
        while let Some(cut) = (next..text.len()).find(|&at| starts_word(text, at)) {
            if self.splits_at(text, cut)? {
                tokens.extend(encode(&text[start..cut])?);
                start = cut;
            }
            next = cut + piece_bytes;
        }
        tokens.extend(encode(&text[start..])?);
        Ok(tokens)
    }

    /// Whether the text around `cut` has the same tokens in two parts as in one. An added token may span a space.
    fn splits_at(&self, text: &str, cut: usize) -> Result<bool> {
        let reach = 2 * self.longest_token();
        let start = text.floor_char_boundary(cut.saturating_sub(reach));
        let end = text.ceil_char_boundary(cut + reach);
        let encode = |part: &str| self.encode_whole(part, false);
        Ok([encode(&text[start..cut])?, encode(&text[cut..end])?].concat() == encode(&text[start..end])?)
    }

    fn encode_whole(&self, text: &str, add_special_tokens: bool) -> Result<Vec<TokenId>> {
        let encoding = catch_unwind(AssertUnwindSafe(|| self.encoder.encode_fast(text, add_special_tokens)));
        match encoding.unwrap_or_else(|_| Err("the tokenizer is malformed".into())) {
            Ok(encoding) => Ok(encoding.get_ids().to_vec()),
            Err(error) => Err(Error::invalid("prompt", format_args!("cannot be tokenised: {error}"))),
        }
    }

    /// The text of `tokens`. An id that the tokenizer lacks gives none, and bytes that are no character give `�`.
    pub fn decode(&self, tokens: &[TokenId], skip_special_tokens: bool) -> String {
        let shown = tokens.iter().filter(|&&token| !(skip_special_tokens && self.is_special(token)));
        let bytes: Vec<u8> = shown.flat_map(|&token| self.bytes(token)).copied().collect();
        String::from_utf8_lossy(self.trim_first_space(&bytes)).into_owned()
    }

    /// A token's true bytes, which may be part of a character. An id that the tokenizer lacks has none.
    pub fn bytes(&self, token: TokenId) -> &[u8] {
        self.vocabulary.bytes(token)
    }

    /// A token as the vocabulary spells it, such as `Ġthe`.
    pub fn spelling(&self, token: TokenId) -> Option<String> {
        self.encoder.id_to_token(token)
    }

    /// The token that the vocabulary spells this way.
    pub fn id(&self, spelling: &str) -> Option<TokenId> {
        self.encoder.token_to_id(spelling)
    }

    /// Whether a token is a marker, such as the end of a turn, rather than text.
    pub fn is_special(&self, token: TokenId) -> bool {
        self.vocabulary.special.get(token as usize).is_some_and(|&special| special)
    }

    /// One more than its largest id.
    pub fn size(&self) -> usize {
        self.vocabulary.special.len()
    }

    /// The members of `tokenizer_config.json`, with special tokens as strings and the chat template in use.
    pub fn config(&self) -> &Map<String, Value> {
        &self.config
    }

    pub(crate) fn end_token(&self) -> Option<TokenId> {
        self.id(self.config.get("eos_token")?.as_str()?)
    }

    /// Bytes of the longest token.
    pub(crate) fn longest_token(&self) -> usize {
        self.vocabulary.longest
    }

    /// Takes from the first bytes of a text the space that a SentencePiece encoder would have put there.
    pub(crate) fn trim_first_space<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        bytes.strip_prefix(b" ").filter(|_| self.vocabulary.strips_first_space).unwrap_or(bytes)
    }
}

/// Whether a byte-level tokenizer starts a word at `at`: at a lone space or at punctuation that follows a word, or at a
/// letter that follows a line break.
fn starts_word(text: &str, at: usize) -> bool {
    let Some((before, after)) = text.split_at_checked(at) else { return false };
    match after.strip_prefix(' ') {
        Some(word) => before.ends_with(|last: char| !last.is_whitespace()) && word.starts_with(char::is_alphanumeric),
        None if before.ends_with('\n') => after.starts_with(char::is_alphabetic),
        None => before.ends_with(char::is_alphanumeric) && after.starts_with([',', '.', '"', '/', '，', '。']),
    }
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tokenizer").field("size", &self.size()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn open(files: &[(&str, String)]) -> Result<Tokenizer> {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        Tokenizer::new(TokenizerFiles::read(&jumar_models::Location::Folder(folder.path().into()))?)
    }

    fn sentence_piece() -> Value {
        let words = ["<s>", "▁", "a", "b", "▁a"].map(String::from).into_iter();
        let words = words.chain((0..=255).map(|byte| format!("<0x{byte:02X}>")));
        let vocabulary: Map<_, _> = words.zip((0..).map(Value::from)).collect();
        json!({
            "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
            "normalizer": {"type": "Sequence", "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ]},
            "decoder": {"type": "Sequence", "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ]},
            "model": {"type": "BPE", "byte_fallback": true, "vocab": vocabulary, "merges": ["▁ a"]},
        })
    }

    #[test]
    fn text_comes_back_as_the_library_decodes_it() {
        let pieces = open(&[("tokenizer.json", format!("\u{feff}{}\r\n", sentence_piece()))]).unwrap();
        for tokenizer in [pieces, Tokenizer::new(TokenizerFiles::bytes_only()).unwrap()] {
            for text in ["a b", "  ab a", "你好 👩‍🚀\n\0\u{ad}ÿ", ""] {
                let tokens = tokenizer.encode(text, true).unwrap();
                assert_eq!(tokenizer.decode(&tokens, true), text);
                assert_eq!(tokenizer.encoder.decode(&tokens, true).unwrap(), text);
            }
            assert_eq!(tokenizer.decode(&[9999, TokenId::MAX], false), "");
        }
    }

    #[test]
    fn a_text_has_the_same_tokens_in_pieces() {
        let mut files = TokenizerFiles::bytes_only();
        let mut json: Value = serde_json::from_str(&files.json).unwrap();
        let merges = ["Ġ a", "Ġ Ġ", "Ċ Ċ", ". Ċ", "a a", "a Ġa", "Ċ a"];
        for (id, merge) in (256..).zip(merges) {
            json["model"]["vocab"][merge.replace(' ', "")] = id.into();
        }
        json["model"]["merges"] = json!(merges);
        files.json = json.to_string();
        files.config.insert("added_tokens_decoder".into(), json!({"263": {"content": "<a a>"}}));
        let tokenizer = Tokenizer::new(files).unwrap();
        let mut rng = fastrand::Rng::with_seed(5);
        let words = ["a", " a", " ", "\n", ".", "北", "e\u{301}", "<a a>", "'s", "1", ",", "。"];
        let text: String = (0..1500).map(|_| words[rng.usize(..words.len())]).collect();
        assert_eq!(tokenizer.encode_in_pieces(&text, 3, |_| Ok(())), tokenizer.encode_whole(&text, false));
    }

    #[test]
    fn the_config_names_and_adds_special_tokens() {
        let think = json!({"content": "<think>", "normalized": false});
        let config = json!({"bos_token": {"content": "<s>"}, "added_tokens_decoder": {"261": think}});
        let files = [("tokenizer.json", sentence_piece().to_string()), ("tokenizer_config.json", config.to_string())];
        let tokenizer = open(&files).unwrap();
        assert_eq!(tokenizer.config()["bos_token"], "<s>");
        assert_eq!(tokenizer.decode(&[0, 4, 261, 4], true), "a<think> a");
        assert_eq!(tokenizer.decode(&[0, 4], false), "<s> a");
    }

    #[test]
    fn a_qwen_vocabulary_and_its_merges_stand_in_for_the_tokenizer_file() {
        let tokenizer = open(&[
            ("tokenizer_config.json", json!({"tokenizer_class": "Qwen2Tokenizer"}).to_string()),
            ("vocab.json", json!({"a": 0, "Ġ": 1, "Ġa": 2}).to_string()),
            ("merges.txt", "#version: 0.2\r\nĠ a\r\n".into()),
        ]);
        assert_eq!(tokenizer.unwrap().encode("a a", true).unwrap(), [0, 2]);
    }

    #[test]
    fn an_unusable_tokenizer_is_named() {
        let mut word_piece = sentence_piece();
        word_piece["decoder"] = json!({"type": "WordPiece", "prefix": "##", "cleanup": true});
        for files in
            [vec![], vec![("tokenizer.json", "{\"model\"".into())], vec![("tokenizer.json", word_piece.to_string())]]
        {
            assert!(open(&files).unwrap_err().to_string().contains("tokenizer.json"));
        }
        let error = open(&[("tokenizer.model", String::new())]).unwrap_err().to_string();
        assert!(error.contains("tokenizer.model") && error.contains("save_pretrained"), "{error}");
    }
}
