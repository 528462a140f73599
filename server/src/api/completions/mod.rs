//! `/v1/completions`.

mod output;

use jumar::{Prompt, Usage};

use super::choices::{Delivery, Envelope};
use super::dialect::{Dialect, Heading, Outlet};
use super::fields::{Fields, Kind};
use super::job::Job;
use super::part::Part;
use super::{Incoming, Response, Result, options};

/// OpenAI's default.
const MAX_TOKENS: usize = 16;

/// Writes the choices of a completion.
pub(super) struct Completions {
    envelope: Envelope,
    logprobs: bool,
    /// Each prompt as the client wrote it, if its choices open with that and not with the text of its tokens.
    texts: Vec<String>,
    /// For each streamed choice that has begun, the characters in its tokens so far.
    offsets: Vec<Option<usize>>,
}

impl Dialect for Completions {
    fn read(incoming: &Incoming, fields: &Fields) -> Result<Job> {
        let service = incoming.service;
        let heading = Heading::read(incoming, fields, "cmpl-")?;
        options::refuse(fields, &[("thinking_token_budget", "only a chat has thoughts")])?;
        let mut request = options::request(incoming, fields)?;
        let delivery = Delivery::read(service, fields, &request, heading.stream)?;
        if *request.stopping.max_tokens.get_or_insert(MAX_TOKENS) == 0 && !delivery.echo {
            return Err(fields.invalid("max_tokens", "must be at least 1, unless echo is set"));
        }
        request.logprobs = match fields.kind("logprobs") {
            // Clients that share their code with chats send a switch.
            Some(Kind::Switch) => fields.require::<bool>("logprobs")?.then_some(1),
            _ => options::alternatives(service, fields, "logprobs")?,
        };
        if delivery.echo {
            request.prompt_logprobs = request.prompt_logprobs.or(request.logprobs);
        }

        let prompts = options::prompts(fields, "prompt")?;
        let verbatim = |prompt: &Prompt| if let Prompt::Text(text) = prompt { Some(text.clone()) } else { None };
        let texts =
            prompts.iter().filter(|_| delivery.echo && request.truncation.is_none()).filter_map(verbatim).collect();
        let prepared = service.engine.prepare_batch(&request, prompts)?;
        let offsets = vec![None; prepared.len() * request.choices];
        let envelope = Envelope::new(service, heading, &prepared, request.choices, delivery)?;
        let dialect = Self { envelope, logprobs: request.logprobs.is_some(), texts, offsets };
        Ok(Job::new(service, &request, prepared, dialect))
    }

    fn heading(&self) -> &Heading {
        &self.envelope.heading
    }

    fn bytes(&self) -> usize {
        self.texts.iter().map(String::len).sum()
    }

    fn shows_token(&self, _is_thought: bool) -> bool {
        self.logprobs || self.envelope.delivery.token_ids
    }

    fn write_events(&mut self, choice: usize, part: &Part, usage: Usage, out: &mut Vec<u8>) {
        self.write_chunk(choice, part, self.envelope.delivery.continuous_usage.then_some(usage), out);
    }

    fn write_end(&mut self, outcome: Result<Usage>, out: &mut Vec<u8>) {
        self.envelope.write_end(output::OBJECT, outcome, out);
    }

    fn whole(&mut self, parts: &[Part], usage: Usage, outlet: Outlet) -> Result<Response> {
        outlet.json(&self.reply(parts, usage))
    }
}
