//! `/tokenize` and `/detokenize`.

use jumar::{Request, TokenId};
use serde_json::{Value, json};

use super::fields::Fields;
use super::{Result, Service, messages};

/// The tokens of a prompt or a conversation.
pub fn tokenize(service: &Service, mut fields: Fields) -> Result<Value> {
    let mut request = match fields.peek("messages") {
        Some(_) => Request::new(messages::chat(service, &mut fields)?),
        None => Request::new(fields.require::<String>("prompt")?),
    };
    request.add_special_tokens = fields.take("add_special_tokens")?;
    let spell: bool = fields.take_or_default("return_token_strs")?;
    let engine = &service.engine;
    let tokens = engine.tokenize(request)?;
    let spellings = spell.then(|| tokens.iter().map(|&token| engine.tokenizer().spelling(token)).collect::<Value>());
    Ok(json!({
        "count": tokens.len(), "max_model_len": engine.info().max_model_len, "tokens": tokens, "token_strs": spellings,
    }))
}

/// The text of tokens, special ones included.
pub fn detokenize(service: &Service, mut fields: Fields) -> Result<Value> {
    let tokens: Vec<TokenId> = fields.require("tokens")?;
    let vocabulary = service.engine.info().vocabulary;
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
        return Err(fields.invalid("tokens", format!("has the id {token}, but the vocabulary has only {vocabulary}")));
    }
    Ok(json!({"prompt": service.engine.tokenizer().decode(&tokens, false)}))
}
