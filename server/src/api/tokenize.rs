//! `/tokenize` and `/detokenize`.

use jumar::{Request, TokenId};
use serde::Serialize;

use super::fields::Fields;
use super::lazy::List;
use super::{Incoming, Response, Result, chat, held_json};

#[derive(Serialize)]
struct Tokenized<'a, S> {
    count: usize,
    max_model_len: usize,
    tokens: &'a [TokenId],
    token_strs: Option<S>,
}

#[derive(Serialize)]
struct Detokenized {
    prompt: String,
}

/// The tokens of a prompt or a conversation.
pub fn tokenize(incoming: &Incoming, fields: &Fields) -> Result<Response> {
    let engine = &incoming.service.engine;
    let mut request = match fields.peek("messages") {
        Some(_) => Request::new(chat::input::chat(incoming, fields)?),
        None => Request::new(fields.require::<String>("prompt")?),
    };
    request.add_special_tokens = fields.take("add_special_tokens")?;
    request.cancellation = incoming.cancellation.clone();
    let spell: bool = fields.take_or_default("return_token_strs")?;
    let tokens = engine.tokenize(request)?;
    let token_strs = spell.then(|| List(tokens.iter().map(|&token| engine.tokenizer().spelling(token))));
    let reply =
        Tokenized { count: tokens.len(), max_model_len: engine.info().max_model_len, tokens: &tokens, token_strs };
    held_json(&reply, incoming.hold.take())
}

/// The text of tokens, special ones included.
pub fn detokenize(incoming: &Incoming, fields: &Fields) -> Result<Response> {
    let engine = &incoming.service.engine;
    let tokens: Vec<TokenId> = fields.require("tokens")?;
    let vocabulary = engine.info().vocabulary;
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
        return Err(fields.invalid("tokens", format!("has the id {token}, but the vocabulary has only {vocabulary}")));
    }
    // An id of a few digits may stand for a hundred bytes, which are held as bytes and then as text.
    incoming.hold.grow(2 * tokens.iter().map(|&token| engine.tokenizer().bytes(token).len()).sum::<usize>())?;
    held_json(&Detokenized { prompt: engine.tokenizer().decode(&tokens, false) }, incoming.hold.take())
}
