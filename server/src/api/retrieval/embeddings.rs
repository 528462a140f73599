//! `/v1/embeddings`.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jumar::{ChatEnding, EmbedRequest, Prompt};
use serde::Serialize;

use super::{Listing, Pooling, Tokens, Writer, blaming, defaults, pooling_options, use_activation};
use crate::api::dialect::Heading;
use crate::api::fields::Fields;
use crate::api::lazy::List;
use crate::api::{Incoming, Result, chat, held_json, options};

#[derive(Serialize)]
struct Item<'a> {
    index: usize,
    object: &'static str,
    embedding: Vector<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector<'a> {
    Floats(&'a [f32]),
    Base64(String),
}

/// Understands a request, and submits it. It blocks.
pub fn embed(incoming: &Incoming, fields: &Fields) -> Result<Pooling> {
    let service = incoming.service;
    let heading = Heading::read(incoming, fields, "embd-")?;
    let in_base64 = in_base64(fields)?;
    let mut request = EmbedRequest::new(prompts(incoming, fields)?);
    request.dimensions = fields.take("dimensions")?.or(defaults(incoming).dimensions);
    request.normalise = use_activation(incoming, fields)?;
    request.options = pooling_options(incoming, fields)?;

    let pending = service.engine.embed(request).map_err(|error| blaming("input", error))?;
    let lengths = pending.prompt_lengths().to_vec();
    let with_details = service.args.enable_prompt_tokens_details;
    let outcome = async move {
        let embeddings = pending.response().await?;
        let usage = embeddings.usage;
        let write: Writer = Box::new(move |heading, hold| {
            let items = embeddings.vectors.iter().enumerate().map(|(index, vector)| item(index, vector, in_base64));
            held_json(&Listing::new(heading, List(items), Tokens::new(usage, with_details)), hold)
        });
        Ok((usage, write))
    };
    Ok(Pooling { heading, lengths, kept_bytes: 0, outcome: Box::pin(outcome) })
}

fn item(index: usize, vector: &[f32], in_base64: bool) -> Item<'_> {
    let bytes = || Vec::from_iter(vector.iter().flat_map(|number| number.to_le_bytes()));
    let embedding = if in_base64 { Vector::Base64(BASE64_STANDARD.encode(bytes())) } else { Vector::Floats(vector) };
    Item { index, object: "embedding", embedding }
}

fn prompts(incoming: &Incoming, fields: &Fields) -> Result<Vec<Prompt>> {
    if fields.peek("messages").is_none() {
        return options::prompts(fields, "input");
    }
    let mut chat = chat::input::chat(incoming, fields)?;
    if chat.ending == ChatEnding::NewTurn && fields.peek("add_generation_prompt").is_none() {
        chat.ending = ChatEnding::Closed;
    }
    Ok(vec![Prompt::Chat(chat)])
}

fn in_base64(fields: &Fields) -> Result<bool> {
    let forms: [(&str, &[&str]); 3] = [
        ("encoding_format", &["float", "base64"]),
        ("embed_dtype", &["float32"]),
        ("endianness", &["little", "native"]),
    ];
    for (name, offered) in forms {
        if fields.take::<String>(name)?.is_some_and(|form| !offered.contains(&form.as_str())) {
            return Err(fields.invalid(name, format!("must be {}", offered.join(" or "))));
        }
    }
    Ok(fields.take::<String>("encoding_format")?.is_some_and(|form| form == "base64"))
}
