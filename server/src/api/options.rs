//! The fields that say what to generate, which every dialect takes.

use hyper::HeaderMap;
use jumar::{Prompt, Request, Sampling, Stopping, TokenId, Truncation};

use super::fields::{CountOrAll, Fields, FromJson, Kind};
use super::{ApiError, Incoming, Result, Service, format, transfer};

/// Fields that would change the reply and are not implemented, with what to use in their place.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("use_beam_search", "sample with n"),
    ("logprob_token_ids", "ask for the most likely tokens with logprobs"),
    ("repetition_detection", "use repetition_penalty"),
    ("vllm_xargs", "leave it out"),
    ("logits_processors", "use logit_bias or structured_outputs"),
    ("structural_tag", "use tool_choice or structured_outputs"),
    ("suffix", "write the model's fill-in-the-middle tokens into the prompt"),
    ("prompt_embeds", "send text or token ids"),
    ("functions", "use tools"),
    ("function_call", "use tool_choice"),
    ("audio", "the models write text only"),
];

/// Reads the shared fields into a request whose prompt is still empty.
pub fn request(incoming: &Incoming, fields: &Fields) -> Result<Request> {
    let Incoming { service, headers, cancellation, .. } = *incoming;
    let mut request = service.engine.request("");
    request.cancellation = cancellation.clone();
    request.choices = fields.take("n")?.unwrap_or(1);
    refuse_unsupported(fields, request.choices)?;
    read_sampling(fields, &mut request.sampling)?;
    request.stopping = stopping(fields)?;
    request.format = format::read(fields)?;
    request.truncation = truncation(fields, Truncation::KeepLast)?;
    request.add_special_tokens = fields.take("add_special_tokens")?;
    request.skip_special_tokens = fields.take("skip_special_tokens")?.unwrap_or(request.skip_special_tokens);
    request.priority = fields.take_or_default("priority")?;
    request.cache_salt = fields.take("cache_salt")?;
    request.transfer = transfer::read(fields)?;
    request.prompt_logprobs = alternatives(service, fields, "prompt_logprobs")?;
    request.replica = replica(headers)?;
    request.adapter = incoming.adapter.map(str::to_owned);
    let vocabulary = service.engine.info().vocabulary;
    let lengths = [
        ("allowed_token_ids", request.sampling.allowed_tokens.as_ref().map_or(0, Vec::len)),
        ("stop_token_ids", request.stopping.tokens.len()),
        ("logit_bias", request.sampling.logit_bias.len()),
    ];
    if let Some((name, _)) = lengths.into_iter().find(|&(_, length)| length > vocabulary) {
        return Err(fields.invalid(name, format!("has more entries than the vocabulary, which has {vocabulary}")));
    }
    Ok(request)
}

/// The replica that a header asks for.
pub fn replica(headers: &HeaderMap) -> Result<Option<usize>> {
    let Some(rank) = headers.get("x-data-parallel-rank") else { return Ok(None) };
    let rank = rank.to_str().ok().and_then(|rank| rank.trim().parse().ok());
    rank.map(Some).ok_or_else(|| ApiError::invalid("X-data-parallel-rank", "must be a whole number from 0"))
}

/// A field with a text, with token ids, or with a list of either.
pub fn prompts(fields: &Fields, name: &str) -> Result<Vec<Prompt>> {
    let Some(list) = fields.peek(name).filter(|prompt| prompt.kind() == Kind::List) else {
        return Ok(vec![Prompt::Text(fields.require(name)?)]);
    };
    Ok(match list.first_kind() {
        None => return Err(fields.invalid(name, "is empty")),
        Some(Kind::Text) => fields.require::<Vec<_>>(name)?.into_iter().map(Prompt::Text).collect(),
        Some(Kind::List) => fields.require::<Vec<_>>(name)?.into_iter().map(Prompt::Tokens).collect(),
        Some(_) => vec![Prompt::Tokens(fields.require(name)?)],
    })
}

/// A number of most likely tokens, where -1 is all.
pub fn alternatives(service: &Service, fields: &Fields, name: &str) -> Result<Option<usize>> {
    Ok(fields.take(name)?.map(|CountOrAll(count)| count.unwrap_or(service.engine.info().vocabulary)))
}

/// Refuses the fields that would change a reply of this many `choices`, and are not implemented.
pub fn refuse_unsupported(fields: &Fields, choices: usize) -> Result<()> {
    refuse(fields, UNSUPPORTED)?;
    if fields.take::<f32>("length_penalty")?.is_some_and(|penalty| penalty != 1.0) {
        return Err(fields.invalid("length_penalty", "is not supported, as there is no beam search"));
    }
    if fields.take::<usize>("best_of")?.is_some_and(|count| count > choices) {
        return Err(fields.invalid("best_of", "is not supported; ask for n choices with logprobs, and pick one"));
    }
    Ok(())
}

/// Refuses a request that sets one of these fields, with the advice that stands beside it.
pub fn refuse(fields: &Fields, unsupported: &[(&str, &str)]) -> Result<()> {
    for (name, advice) in unsupported {
        if fields.peek(name).is_some_and(|value| !value.is_blank()) {
            return Err(fields.invalid(name, format!("is not supported; {advice}")));
        }
    }
    Ok(())
}

fn read_sampling(fields: &Fields, sampling: &mut Sampling) -> Result<()> {
    sampling.temperature = fields.take("temperature")?;
    sampling.top_p = fields.take("top_p")?;
    sampling.top_k = fields.take("top_k")?.map(|CountOrAll(count)| count.unwrap_or(0));
    sampling.min_p = fields.take("min_p")?;
    sampling.repetition_penalty = fields.take("repetition_penalty")?;
    sampling.presence_penalty = fields.take("presence_penalty")?.unwrap_or(sampling.presence_penalty);
    sampling.frequency_penalty = fields.take("frequency_penalty")?.unwrap_or(sampling.frequency_penalty);
    sampling.seed = fields.take::<i64>("seed")?.filter(|seed| *seed != -1).map(i64::cast_unsigned);
    sampling.allowed_tokens = fields.take("allowed_token_ids")?;
    sampling.bad_words = fields.take_or_default("bad_words")?;
    let Some(biases) = fields.peek("logit_bias").filter(|biases| biases.text() != "[]") else { return Ok(()) };
    let name = || "logit_bias".to_owned();
    biases.each_member(&name, |token, bias| {
        let token = token
            .trim()
            .parse::<TokenId>()
            .map_err(|_| fields.invalid("logit_bias", "must have token ids as its keys"))?;
        sampling.logit_bias.push((token, f32::from_json(bias, &name)?));
        Ok(())
    })
}

fn stopping(fields: &Fields) -> Result<Stopping> {
    let mut stopping = Stopping::default();
    stopping.max_tokens = fields.take("max_completion_tokens")?.or(fields.take("max_tokens")?);
    stopping.min_tokens = fields.take_or_default("min_tokens")?;
    stopping.strings = match fields.kind("stop") {
        Some(Kind::Text) => vec![fields.require("stop")?],
        _ => fields.take_or_default("stop")?,
    };
    stopping.tokens = fields.take_or_default("stop_token_ids")?;
    stopping.include_stop = fields.take_or_default("include_stop_str_in_output")?;
    stopping.ignore_eos = fields.take_or_default("ignore_eos")?;
    Ok(stopping)
}

/// How a long prompt is cut. If the request names no side, it is cut in the `usual` way.
pub fn truncation(fields: &Fields, usual: fn(usize) -> Truncation) -> Result<Option<Truncation>> {
    let keep = match fields.take::<String>("truncation_side")?.as_deref() {
        None => usual,
        Some("left") => Truncation::KeepLast,
        Some("right") => Truncation::KeepFirst,
        Some(_) => return Err(fields.invalid("truncation_side", "must be left or right")),
    };
    Ok(fields.take("truncate_prompt_tokens")?.map(|CountOrAll(count)| keep(count.unwrap_or(usize::MAX))))
}
