//! From a [`ScoreRequest`] to what the scheduler takes.

use std::iter::zip;

use super::{Pooler, Preparer};
use crate::embedding::Scoring;
use crate::{Chat, ChatEnding, Error, Message, Prompt, Request, Result, ScoreRequest};

/// A query is tokenised anew with each document. All its copies may have as much text as this many of the largest
/// prompts.
const REPEATED_PROMPTS: usize = 8;

impl Preparer {
    /// The requests for the prompts, and how their rows become scores.
    pub fn prepare_pairs(
        &self,
        pooler: &Pooler,
        request: ScoreRequest,
    ) -> Result<(Vec<jumar_actors::Request>, Scoring)> {
        let ScoreRequest { queries, documents, template_arguments, raw, options, .. } = &request;
        let most = self.limits.prompts;
        if !(1..=most).contains(&documents.len()) {
            return Err(Error::invalid(
                "documents",
                format_args!("must have 1 to {most} texts, not {}", documents.len()),
            ));
        }
        if ![1, documents.len()].contains(&queries.len()) {
            return Err(Error::invalid("queries", "must have one text, or one for each document"));
        }
        if !template_arguments.is_empty() && !matches!(pooler, Pooler::Reranker { templated: true, .. }) {
            let complaint = "or `instruction` is given, but only a reranker with a --chat-template could use it";
            return Err(Error::invalid("chat_template_kwargs", complaint));
        }
        let queries = queries.iter().map(|query| self.shortened(query, request.max_query_tokens, &request));
        let queries = queries.collect::<Result<Vec<_>>>()?;
        let texts = documents.iter().map(|document| self.shortened(document, request.max_document_tokens, &request));

        let Pooler::Reranker { head, templated } = pooler else {
            let scoring = Scoring::Cosine { queries: queries.len() };
            let prompts = queries.into_iter().map(Ok).chain(texts).map(|text| text.map(Prompt::Text));
            return Ok((self.prepare_pooled(documents.len(), prompts, options)?, scoring));
        };
        let repeated: usize = queries.iter().cycle().take(documents.len()).map(String::len).sum();
        let limit = REPEATED_PROMPTS.saturating_mul(self.limits.prompt_bytes);
        if repeated > limit {
            return Err(Error::invalid(
                "query",
                format_args!("has {repeated} bytes over all pairs, and the limit is {limit}"),
            ));
        }
        let pair = |(query, document): (&String, Result<String>)| {
            if !templated {
                return Ok(Prompt::Text(query.clone() + &document?));
            }
            let chat = Chat::new([Message::new("query", query), Message::new("document", document?)]);
            Ok(Prompt::Chat(Chat {
                ending: ChatEnding::Closed,
                template_arguments: template_arguments.clone(),
                ..chat
            }))
        };
        let requests = self.prepare_pooled(documents.len(), zip(queries.iter().cycle(), texts).map(pair), options)?;
        Ok((requests, Scoring::Reranker { head: head.clone(), raw: *raw }))
    }

    /// The start of a text, as far as its first `most` tokens reach.
    fn shortened(&self, text: &str, most: Option<usize>, request: &ScoreRequest) -> Result<String> {
        let Some(most) = most else { return Ok(text.to_owned()) };
        let cancellation = request.options.cancellation.clone();
        let tokens = self.tokenize(Request { add_special_tokens: Some(false), cancellation, ..Request::new(text) })?;
        if tokens.len() <= most {
            return Ok(text.to_owned());
        }
        // The cut may fall within a character.
        Ok(self.tokenizer.decode(&tokens[..most], false).trim_end_matches('\u{fffd}').to_owned())
    }
}
