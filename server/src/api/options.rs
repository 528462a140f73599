//! The fields that chats and completions share.

use hyper::{HeaderMap, StatusCode};
use jumar::{Format, Request, Sampling, Stopping, TokenId, Truncation};
use serde_json::{Map, Value};

use super::error::excerpt;
use super::fields::{CountOrAll, Fields, FromJson};
use super::{ApiError, Result, Service};

/// Fields that would change the reply and are not implemented, with what to use in their place.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("use_beam_search", "sample with n"),
    ("logprob_token_ids", "ask for the most likely tokens with logprobs"),
    ("thinking_token_budget", "limit the reply with max_tokens, or turn thinking off with reasoning_effort"),
    ("repetition_detection", "use repetition_penalty"),
    ("kv_transfer_params", "send the whole request to one server"),
    ("vllm_xargs", "leave it out"),
    ("logits_processors", "use logit_bias or structured_outputs"),
    ("structural_tag", "use tool_choice or structured_outputs"),
    ("suffix", "write the model's fill-in-the-middle tokens into the prompt"),
    ("prompt_embeds", "send text or token ids"),
    ("functions", "use tools"),
    ("function_call", "use tool_choice"),
    ("audio", "the models write text only"),
];

/// The most bytes of an id that a client chooses.
const MAX_ID: usize = 256;

/// Reads the shared fields into a request whose prompt is still empty.
pub fn request(service: &Service, headers: &HeaderMap, fields: &mut Fields) -> Result<Request> {
    let mut request = Request::new("");
    request.choices = fields.take("n")?.unwrap_or(1);
    refuse_unsupported(fields, request.choices)?;
    // Each of a request's prompts gets a copy of these.
    let vocabulary = service.engine.info().vocabulary;
    for name in ["allowed_token_ids", "stop_token_ids", "logit_bias"] {
        let length = |value: &Value| value.as_array().map(Vec::len).or(value.as_object().map(Map::len));
        if fields.peek(name).and_then(length).is_some_and(|length| length > vocabulary) {
            return Err(fields.invalid(name, format!("has more entries than the vocabulary, which has {vocabulary}")));
        }
    }
    request.sampling = sampling(fields)?;
    request.stopping = stopping(fields)?;
    request.format = format(fields)?;
    request.truncation = truncation(fields)?;
    request.add_special_tokens = fields.take("add_special_tokens")?;
    request.skip_special_tokens = fields.take("skip_special_tokens")?.unwrap_or(true);
    request.priority = fields.take_or_default("priority")?;
    request.cache_salt = fields.take("cache_salt")?;
    request.prompt_logprobs = alternatives(service, fields, "prompt_logprobs")?;
    if let Some(rank) = headers.get("x-data-parallel-rank") {
        let rank = String::from_utf8_lossy(rank.as_bytes()).into();
        request.replica = Some(usize::from_json(rank, &|| "X-data-parallel-rank".to_owned())?);
    }
    Ok(request)
}

/// A number of most likely tokens, where -1 is all.
pub fn alternatives(service: &Service, fields: &mut Fields, name: &str) -> Result<Option<usize>> {
    Ok(fields.take(name)?.map(|CountOrAll(count)| count.unwrap_or(service.engine.info().vocabulary)))
}

fn refuse_unsupported(fields: &mut Fields, choices: usize) -> Result<()> {
    let asks_nothing = |value: &Value| match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.is_empty(),
        value => value == false || value == "",
    };
    for (name, advice) in UNSUPPORTED {
        if fields.peek(name).is_some_and(|value| !asks_nothing(value)) {
            return Err(fields.invalid(name, format!("is not supported; {advice}")));
        }
    }
    if fields.take::<f32>("length_penalty")?.is_some_and(|penalty| penalty != 1.0) {
        return Err(fields.invalid("length_penalty", "is not supported, as there is no beam search"));
    }
    if fields.take::<usize>("best_of")?.is_some_and(|count| count > choices) {
        return Err(fields.invalid("best_of", "is not supported; ask for n choices with logprobs, and pick one"));
    }
    Ok(())
}

fn sampling(fields: &mut Fields) -> Result<Sampling> {
    let mut sampling = Sampling::default();
    sampling.temperature = fields.take("temperature")?;
    sampling.top_p = fields.take("top_p")?;
    sampling.top_k = fields.take("top_k")?.map(|CountOrAll(count)| count.unwrap_or(0));
    sampling.min_p = fields.take("min_p")?;
    sampling.repetition_penalty = fields.take("repetition_penalty")?;
    sampling.presence_penalty = fields.take_or_default("presence_penalty")?;
    sampling.frequency_penalty = fields.take_or_default("frequency_penalty")?;
    sampling.seed = fields.take::<i64>("seed")?.filter(|seed| *seed != -1).map(i64::cast_unsigned);
    sampling.allowed_tokens = fields.take("allowed_token_ids")?;
    sampling.bad_words = fields.take_or_default("bad_words")?;
    let name = || "logit_bias".to_owned();
    for (token, bias) in fields.take_or_default::<Map<_, _>>("logit_bias")? {
        sampling.logit_bias.push((TokenId::from_json(token.into(), &name)?, f32::from_json(bias, &name)?));
    }
    Ok(sampling)
}

fn stopping(fields: &mut Fields) -> Result<Stopping> {
    let mut stopping = Stopping::default();
    stopping.max_tokens = fields.take("max_completion_tokens")?.or(fields.take("max_tokens")?);
    stopping.min_tokens = fields.take_or_default("min_tokens")?;
    stopping.strings = match fields.peek("stop") {
        Some(Value::String(_)) => vec![fields.require("stop")?],
        _ => fields.take_or_default("stop")?,
    };
    stopping.tokens = fields.take_or_default("stop_token_ids")?;
    stopping.include_stop = fields.take_or_default("include_stop_str_in_output")?;
    stopping.ignore_eos = fields.take_or_default("ignore_eos")?;
    Ok(stopping)
}

fn truncation(fields: &mut Fields) -> Result<Option<Truncation>> {
    let keep = match fields.take::<String>("truncation_side")?.as_deref() {
        None | Some("left") => Truncation::KeepLast,
        Some("right") => Truncation::KeepFirst,
        Some(_) => return Err(fields.invalid("truncation_side", "must be left or right")),
    };
    Ok(fields.take("truncate_prompt_tokens")?.map(|CountOrAll(count)| keep(count.unwrap_or(usize::MAX))))
}

/// The one form that the reply must have. vLLM's former `guided_` fields still count: ignored, they would leave a
/// client with unchecked output.
fn format(fields: &mut Fields) -> Result<Option<Format>> {
    let mut formats = constraints(fields, "guided_")?;
    if let Some(mut outputs) = fields.take::<Fields>("structured_outputs")? {
        refuse_unsupported(&mut outputs, 1)?;
        let given = constraints(&mut outputs, "")?;
        if given.len() != 1 {
            let complaint = "must have exactly one of json, regex, choice, grammar and json_object";
            return Err(fields.invalid("structured_outputs", complaint));
        }
        formats.extend(given);
    }
    if let Some(mut response) = fields.take::<Fields>("response_format")? {
        match response.require::<String>("type")?.as_str() {
            "text" => {}
            "json_object" => formats.push(Format::JsonObject),
            "json_schema" => {
                let schema = schema(&mut response.require("json_schema")?, "schema")?;
                formats.push(schema.ok_or_else(|| response.invalid("json_schema.schema", "is required"))?);
            }
            other => {
                let complaint = format!("{:?} is not supported; use text, json_object or json_schema", excerpt(other));
                return Err(response.invalid("type", complaint));
            }
        }
    }
    // Older clients ask for any object and for a schema at once.
    if formats.iter().any(|format| matches!(format, Format::JsonSchema(_))) {
        formats.retain(|format| *format != Format::JsonObject);
    }
    formats.dedup();
    if formats.len() > 1 {
        return Err(fields.invalid("structured_outputs", "and response_format may name only one form between them"));
    }
    Ok(formats.pop())
}

fn constraints(fields: &mut Fields, prefix: &str) -> Result<Vec<Format>> {
    let name = |kind: &str| format!("{prefix}{kind}");
    let given = [
        schema(fields, &name("json"))?,
        fields.take(&name("regex"))?.map(Format::Regex),
        fields.take(&name("choice"))?.map(Format::Choice),
        fields.take(&name("grammar"))?.map(Format::Grammar),
        fields.take_or_default::<bool>(&name("json_object"))?.then_some(Format::JsonObject),
    ];
    Ok(given.into_iter().flatten().collect())
}

/// A JSON schema, which may come as a string.
fn schema(fields: &mut Fields, name: &str) -> Result<Option<Format>> {
    let schema = match fields.take(name)? {
        Some(Value::String(text)) => Some(
            serde_json::from_str(&text).map_err(|error| fields.invalid(name, format!("is not valid JSON: {error}")))?,
        ),
        schema => schema,
    };
    Ok(schema.map(Format::JsonSchema))
}

/// How the client wants its reply delivered.
#[derive(Clone, Debug)]
pub struct Delivery {
    /// The client's name for the request, or a random one.
    pub request_id: String,
    /// As server-sent events.
    pub stream: bool,
    /// Ends a stream with its usage.
    pub include_usage: bool,
    /// Adds the usage so far to every chunk.
    pub continuous_usage: bool,
    /// Adds the ids of the prompt's tokens and the reply's.
    pub token_ids: bool,
    /// Spells tokens as `token_id:N`.
    pub tokens_as_ids: bool,
    /// Adds the member `prompt_logprobs`.
    pub prompt_logprobs: bool,
}

impl Delivery {
    /// Reads the fields that shape the reply to `request`.
    pub fn read(service: &Service, headers: &HeaderMap, fields: &mut Fields, request: &Request) -> Result<Self> {
        let stream: bool = fields.take_or_default("stream")?;
        let (mut include_usage, mut continuous_usage) = (false, false);
        if let Some(mut options) = fields.take::<Fields>("stream_options")? {
            include_usage = options.take_or_default("include_usage")?;
            continuous_usage = options.take_or_default("continuous_usage_stats")?;
        }
        if !stream && (include_usage || continuous_usage) {
            return Err(fields.invalid("stream_options", "needs stream to be true"));
        }
        if stream && request.prompt_logprobs.is_some_and(|count| count > 0) {
            return Err(fields.invalid("prompt_logprobs", "cannot be streamed"));
        }
        let from_header = headers.get("x-request-id").map(|id| String::from_utf8_lossy(id.as_bytes()).into_owned());
        let request_id = from_header.or(fields.take("request_id")?).unwrap_or_else(random_id);
        if request_id.len() > MAX_ID {
            let message = format!("a request's id may have at most {MAX_ID} bytes");
            return Err(ApiError::new(StatusCode::BAD_REQUEST, message).about("request_id"));
        }
        include_usage |= service.args.enable_force_include_usage;
        Ok(Self {
            request_id,
            stream,
            include_usage,
            continuous_usage: include_usage && continuous_usage,
            token_ids: fields.take_or_default("return_token_ids")?,
            tokens_as_ids: fields
                .take("return_tokens_as_token_ids")?
                .unwrap_or(service.args.return_tokens_as_token_ids),
            prompt_logprobs: request.prompt_logprobs.is_some(),
        })
    }

    /// An optional member of the reply. Unused, it is null in a whole reply and left out of a chunk.
    pub fn member<T>(&self, value: Option<T>) -> Option<Option<T>> {
        (value.is_some() || !self.stream).then_some(value)
    }
}

/// A name that nothing else has. It need not be secret.
pub fn random_id() -> String {
    format!("{:016x}", fastrand::u64(..))
}
