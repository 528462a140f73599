//! Every token's bytes, worked out once, so that decoding is a copy.

use std::collections::HashMap;

use serde_json::Value;
use tokenizers::Model;

use crate::TokenId;

/// Far above any real vocabulary. A larger id would make the tables huge.
const MAX_TOKENS: usize = 1 << 24;

pub(super) struct Vocabulary {
    bytes: Vec<u8>,
    /// Token `i` is `bytes[bounds[i]..bounds[i + 1]]`.
    bounds: Vec<u32>,
    pub special: Vec<bool>,
    pub byte_level: bool,
    /// The encoder puts a space before a text, and the decoder takes it away.
    pub strips_first_space: bool,
    /// Bytes of the longest token.
    pub longest: usize,
}

impl Vocabulary {
    pub fn new(tokenizer: &tokenizers::Tokenizer) -> Result<Self, String> {
        let mut decoder = Decoder::default();
        decoder.add(&serde_json::to_value(tokenizer.get_decoder()).map_err(|error| error.to_string())?)?;
        let size = tokenizer.get_vocab(true).into_values().max().ok_or("it has no tokens")? as usize + 1;
        if size > MAX_TOKENS {
            return Err(format!("it has the id {}", size - 1));
        }
        let added = tokenizer.get_added_tokens_decoder();
        let mut bytes = Vec::new();
        let mut bounds = vec![0];
        let mut special = Vec::new();
        let mut longest = 1;
        for id in 0..size as TokenId {
            let start = bytes.len();
            match added.get(&id) {
                // A token beyond the byte-level vocabulary is plain text, and is not spelled in its letters.
                Some(token) if decoder.letters.is_some() && tokenizer.get_model().id_to_token(id).is_none() => {
                    bytes.extend(token.content.bytes())
                }
                _ => decoder.decode(tokenizer.id_to_token(id).unwrap_or_default(), &mut bytes),
            }
            longest = longest.max(bytes.len() - start);
            bounds.push(u32::try_from(bytes.len()).map_err(|_| "its tokens are too long")?);
            special.push(added.get(&id).is_some_and(|token| token.special));
        }
        let Decoder { letters, strips_first_space, .. } = decoder;
        Ok(Self { bytes, bounds, special, byte_level: letters.is_some(), strips_first_space, longest })
    }

    pub fn bytes(&self, token: TokenId) -> &[u8] {
        match self.bounds.get(token as usize..) {
            Some(&[start, end, ..]) => &self.bytes[start as usize..end as usize],
            _ => &[],
        }
    }
}

/// What the `decoder` of `tokenizer.json` does to one token.
#[derive(Default)]
struct Decoder {
    /// The byte that each letter stands for, in a byte-level vocabulary.
    letters: Option<HashMap<char, u8>>,
    replacements: Vec<(String, String)>,
    /// `<0x41>` is a byte.
    byte_fallback: bool,
    strips_first_space: bool,
}

impl Decoder {
    fn add(&mut self, step: &Value) -> Result<(), String> {
        let text = |value: &Value| value.as_str().map(str::to_owned).ok_or_else(|| unknown(step));
        match step["type"].as_str() {
            None | Some("Fuse") => {}
            Some("Sequence") => {
                step["decoders"].as_array().into_iter().flatten().try_for_each(|step| self.add(step))?
            }
            Some("ByteLevel") => self.letters = Some(byte_alphabet().into_iter().zip(0..=255).collect()),
            Some("ByteFallback") => self.byte_fallback = true,
            Some("Replace") => self.replacements.push((text(&step["pattern"]["String"])?, text(&step["content"])?)),
            Some("Metaspace") => {
                self.replacements.push((text(&step["replacement"])?, " ".into()));
                self.strips_first_space = step["prepend_scheme"] != "never";
            }
            Some("Strip") if step["content"] == " " && step["stop"] == 0 => {
                self.strips_first_space = step["start"] != 0
            }
            Some(_) => return Err(unknown(step)),
        }
        Ok(())
    }

    fn decode(&self, spelling: String, bytes: &mut Vec<u8>) {
        let spelling = self.replacements.iter().fold(spelling, |text, (from, to)| text.replace(from, to));
        let hex = spelling.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')).filter(|hex| hex.len() == 2);
        match (hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()), &self.letters) {
            (Some(byte), _) if self.byte_fallback => bytes.push(byte),
            (_, Some(letters)) if spelling.chars().all(|letter| letters.contains_key(&letter)) => {
                bytes.extend(spelling.chars().map(|letter| letters[&letter]));
            }
            _ => bytes.extend(spelling.bytes()),
        }
    }
}

fn unknown(step: &Value) -> String {
    format!("its decoder {} is neither byte-level nor SentencePiece-style", step["type"])
}

/// The letter that spells each byte in a byte-level vocabulary: itself if printable, else the next from U+0100 on.
pub(super) fn byte_alphabet() -> [char; 256] {
    let mut spare = '\u{100}'..;
    std::array::from_fn(|byte| match byte as u8 {
        byte @ (b'!'..=b'~' | 0xA1..=0xAC | 0xAE..) => char::from(byte),
        _ => spare.next().expect("the range is open"),
    })
}
