//! Sends one request and times its stream.

use std::io::{BufRead, BufReader};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::Value;
use ureq::http::{Request, Uri, header};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::cli::{BenchArgs, BenchRoute};
use crate::commands::Outcome;

/// How long one request took.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// From sending to the first event with a choice.
    pub first_token: Duration,
    /// From sending to the last event.
    pub latency: Duration,
    /// The reply's tokens, as the server counts them.
    pub tokens: usize,
}

/// A server under test.
pub struct Client {
    agent: Agent,
    /// Ends in `/v1`.
    base: String,
    key: Option<String>,
    route: &'static str,
}

#[derive(Deserialize)]
struct Chunk {
    choices: Option<Vec<Choice>>,
    usage: Option<Usage>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Choice {
    finish_reason: Option<String>,
}

#[derive(Deserialize)]
struct Usage {
    completion_tokens: usize,
}

impl Client {
    /// A client of the server that `args` name.
    pub fn new(args: &BenchArgs) -> Outcome<Self> {
        let scheme = if args.base_url.contains("://") { "" } else { "http://" };
        let base = format!("{scheme}{}/v1", args.base_url.trim_end_matches('/').trim_end_matches("/v1"));
        base.parse::<Uri>().map_err(|error| format!("--base-url {}: {error}", args.base_url))?;
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds without CMake")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let clients = args.workload.concurrency.iter().max().map_or(1, |&clients| clients.into());
        let config = Agent::config_builder()
            .tls_config(tls.build())
            // A proxy that is set for downloads would be measured along with the server.
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .max_idle_connections(clients)
            .max_idle_connections_per_host(clients)
            .timeout_connect(Some(args.timeout))
            .timeout_per_read(Some(args.timeout));
        let route = if args.endpoint == BenchRoute::Chat { "chat/completions" } else { "completions" };
        Ok(Self { agent: config.build().new_agent(), base, key: args.api_key.clone(), route })
    }

    /// The name and the checkpoint of the model called `wanted`, or else of the first.
    pub fn model(&self, wanted: Option<&str>) -> Outcome<(String, String)> {
        let list: Value = serde_json::from_reader(self.call("models", None)?.into_reader()).unwrap_or_default();
        let mut cards =
            list["data"].as_array().into_iter().flatten().filter_map(|card| Some((card["id"].as_str()?, card)));
        let (name, card) = cards
            .find(|(name, _)| wanted.is_none_or(|wanted| wanted == *name))
            .ok_or_else(|| format!("{}/models does not list the model; give --model and --tokenizer", self.base))?;
        Ok((name.to_owned(), card["root"].as_str().unwrap_or(name).to_owned()))
    }

    /// Sends a request, and reads its stream to the end.
    pub fn time(&self, request: &Value) -> Outcome<Timing> {
        let body = request.to_string();
        let sent = Instant::now();
        let asked = request["max_tokens"].as_u64().or(request["max_completion_tokens"].as_u64()).unwrap_or(0);
        time_stream(BufReader::new(self.call(self.route, Some(body))?.into_reader()), sent, asked as usize)
    }

    fn call(&self, route: &str, body: Option<String>) -> Outcome<Body> {
        let url = format!("{}/{route}", self.base);
        let mut request = Request::builder().uri(&url);
        if let Some(key) = &self.key {
            request = request.header(header::AUTHORIZATION, format!("Bearer {key}"));
        }
        let answer = match body {
            Some(body) => {
                self.agent.run(request.method("POST").header(header::CONTENT_TYPE, "application/json").body(body)?)
            }
            None => self.agent.run(request.body(())?),
        };
        let (head, mut body) = answer.map_err(|error| format!("cannot reach {url}: {error}"))?.into_parts();
        if !head.status.is_success() {
            let text: String =
                body.read_to_string().unwrap_or_default().chars().filter(|c| !c.is_control()).take(500).collect();
            return Err(format!("{url} answered {}: {text}", head.status).into());
        }
        Ok(body)
    }
}

fn time_stream(stream: impl BufRead, sent: Instant, asked: usize) -> Outcome<Timing> {
    let mut was_cut = false;
    let mut first_token = None;
    let mut latency = Duration::ZERO;
    let mut tokens = None;
    for line in stream.lines() {
        let line = line.map_err(|error| format!("a stream broke off: {error}"))?;
        let Some(data) = line.strip_prefix("data:").map(str::trim).filter(|data| *data != "[DONE]") else { continue };
        let chunk: Chunk = serde_json::from_str(data).map_err(|error| format!("an event is not a chunk: {error}"))?;
        if let Some(error) = chunk.error {
            return Err(format!("a stream ended with an error: {error}").into());
        }
        latency = sent.elapsed();
        for choice in chunk.choices.unwrap_or_default() {
            was_cut |= choice.finish_reason.as_deref() == Some("length");
            first_token.get_or_insert(latency);
        }
        tokens = chunk.usage.map(|usage| usage.completion_tokens).or(tokens);
    }
    let (first_token, tokens) = first_token.zip(tokens).ok_or("a stream ended without tokens or without its usage")?;
    // Servers clamp the length in silence, and the figures would then be those of another workload.
    if was_cut && tokens < asked {
        let cause = "the server's maximum context length, or its cap on replies, is too small for the workload";
        return Err(format!("a reply was cut at {tokens} of its {asked} tokens: {cause}").into());
    }
    Ok(Timing { first_token, latency, tokens })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens(stream: &str) -> Result<usize, String> {
        time_stream(stream.as_bytes(), Instant::now(), 9).map(|timing| timing.tokens).map_err(|error| error.to_string())
    }

    #[test]
    fn any_legal_framing_is_read() {
        let usage = r#"{"choices": [], "usage": {"completion_tokens": 7}}"#;
        assert_eq!(
            tokens(&format!(": ping\r\n\r\ndata:{{\"choices\": [{{}}]}}\r\n\r\ndata: {usage}\n\ndata: [DONE]\n\n")),
            Ok(7)
        );
    }

    #[test]
    fn a_stream_that_fails_or_breaks_off_is_no_success() {
        assert!(tokens("data: {\"choices\": [{}]}\n\ndata: {\"error\": \"boom\"}\n\n").unwrap_err().contains("boom"));
        assert!(tokens("data: {\"choices\": [{}]}\n\n").unwrap_err().contains("without its usage"));
    }
}
