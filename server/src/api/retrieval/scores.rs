//! `/v1/score`, and `/v1/rerank` as Jina and Cohere have it.

use jumar::{ScoreRequest, Scores};
use serde::Serialize;

use super::{Listing, Pooling, Tokens, Writer, blaming, pooling_options, use_activation};
use crate::api::dialect::Heading;
use crate::api::fields::{Fields, FromJson, Json, Kind, Name};
use crate::api::lazy::List;
use crate::api::{ApiError, Hold, Incoming, Response, Result, held_json};

/// The names under which vLLM's releases have taken the queries and the documents of `/v1/score`.
const SIDES: [[&str; 2]; 4] =
    [["queries", "documents"], ["queries", "items"], ["data_1", "data_2"], ["text_1", "text_2"]];

#[derive(Serialize)]
struct Score {
    index: usize,
    object: &'static str,
    score: f32,
}

#[derive(Serialize)]
struct Ranking<'a, T> {
    id: &'a str,
    model: &'a str,
    usage: Tokens,
    results: T,
}

#[derive(Serialize)]
struct Ranked<'a> {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Document<'a>>,
    relevance_score: f32,
}

#[derive(Serialize)]
struct Document<'a> {
    text: &'a str,
}

/// A string, or an object with a `text`.
struct Text(String);

impl<'a> FromJson<'a> for Text {
    fn from_json(json: Json<'a>, name: Name) -> Result<Self> {
        if json.kind() == Kind::Object {
            return Fields::from_json(json, name)?.require("text").map(Self);
        }
        String::from_json(json, name).map(Self)
    }
}

/// Understands a request for scores, and submits it. It blocks.
pub fn score(incoming: &Incoming, fields: &Fields) -> Result<Pooling> {
    let given = SIDES.into_iter().find(|[_, documents]| fields.peek(documents).is_some());
    let sides = given.unwrap_or(SIDES[0]);
    let request = request(incoming, fields, sides)?;
    submit(incoming, fields, request, sides[1], 0, |scores, tokens, heading, hold| {
        let items = scores.scores.iter().enumerate().map(|(index, &score)| Score { index, object: "score", score });
        held_json(&Listing::new(heading, List(items), tokens), hold)
    })
}

/// Understands a request to rank documents, and submits it. It blocks.
pub fn rerank(incoming: &Incoming, fields: &Fields) -> Result<Pooling> {
    if fields.kind("query") == Some(Kind::List) {
        return Err(fields.invalid("query", "must be one text; /v1/score takes several"));
    }
    if fields.peek("rank_fields").is_some_and(|names| !names.is_blank()) {
        return Err(fields.invalid("rank_fields", "is not supported; send each document as one text"));
    }
    let request = request(incoming, fields, ["query", "documents"])?;
    let most = fields.take("top_n")?.filter(|&count| count > 0).unwrap_or(usize::MAX);
    let texts = if fields.take("return_documents")?.unwrap_or(true) { request.documents.clone() } else { Vec::new() };
    let kept_bytes = texts.iter().map(String::len).sum();
    submit(incoming, fields, request, "documents", kept_bytes, move |scores, usage, heading, hold| {
        let ranked = |index: usize| Ranked {
            index,
            document: texts.get(index).map(|text| Document { text }),
            relevance_score: scores.scores[index],
        };
        let results = List(scores.ranking().into_iter().take(most).map(ranked));
        held_json(&Ranking { id: &heading.id, model: &heading.model, usage, results }, hold)
    })
}

fn request(incoming: &Incoming, fields: &Fields, [queries, documents]: [&str; 2]) -> Result<ScoreRequest> {
    let limit = |name| Ok::<_, ApiError>(fields.take::<usize>(name)?.filter(|&tokens| tokens > 0));
    let mut request = ScoreRequest::new("", texts(fields, documents)?);
    request.queries = texts(fields, queries)?;
    request.max_query_tokens = limit("max_tokens_per_query")?;
    request.max_document_tokens = limit("max_tokens_per_doc")?;
    request.template_arguments = fields.take_or_default("chat_template_kwargs")?;
    if let Some(instruction) = fields.take::<String>("instruction")? {
        request.template_arguments.entry("instruction").or_insert(instruction.into());
    }
    request.raw = use_activation(incoming, fields)? == Some(false);
    request.options = pooling_options(incoming, fields)?;
    Ok(request)
}

/// One text, or a list of them.
fn texts(fields: &Fields, name: &str) -> Result<Vec<String>> {
    let texts = if fields.kind(name) == Some(Kind::List) { fields.require(name)? } else { vec![fields.require(name)?] };
    Ok(texts.into_iter().map(|Text(text)| text).collect())
}

/// `field` is the client's name for the documents.
fn submit(
    incoming: &Incoming,
    fields: &Fields,
    request: ScoreRequest,
    field: &str,
    kept_bytes: usize,
    write: impl FnOnce(Scores, Tokens, &Heading, Hold) -> Result<Response> + Send + 'static,
) -> Result<Pooling> {
    let service = incoming.service;
    let heading = Heading::read(incoming, fields, "score-")?;
    let pending = service.engine.score(request).map_err(|error| blaming(field, error))?;
    let lengths = pending.prompt_lengths().to_vec();
    let with_details = service.args.enable_prompt_tokens_details;
    let outcome = async move {
        let scores = pending.response().await?;
        let usage = scores.usage;
        let write: Writer =
            Box::new(move |heading, hold| write(scores, Tokens::new(usage, with_details), heading, hold));
        Ok((usage, write))
    };
    Ok(Pooling { heading, lengths, kept_bytes, outcome: Box::pin(outcome) })
}
