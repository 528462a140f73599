//! Sends one request and times its stream.

use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::cli::{BenchArgs, BenchRoute};
use crate::commands::Outcome;
use crate::remote::{self, Remote};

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
    /// The way to it.
    pub server: Remote,
    route: &'static str,
}

impl Client {
    /// A client of the server that `args` name.
    pub fn new(args: &BenchArgs) -> Outcome<Self> {
        let clients = args.workload.concurrency.iter().max().map_or(1, |&clients| clients.into());
        let route = if args.endpoint == BenchRoute::Chat { "chat/completions" } else { "completions" };
        Ok(Self { server: Remote::new(&args.base_url, &args.caller, clients, Some(args.timeout))?, route })
    }

    /// Sends a request, and reads its stream to the end.
    pub fn time(&self, request: &Value) -> Outcome<Timing> {
        let body = request.to_string();
        let sent = Instant::now();
        let asked = request["max_tokens"].as_u64().or(request["max_completion_tokens"].as_u64()).unwrap_or(0);
        time_stream(BufReader::new(self.server.call(self.route, Some(body))?.into_reader()), sent, asked as usize)
    }
}

fn time_stream(stream: impl BufRead, sent: Instant, asked: usize) -> Outcome<Timing> {
    let mut was_cut = false;
    let mut first_token = None;
    let mut latency = Duration::ZERO;
    let mut tokens = None;
    for chunk in remote::chunks(stream) {
        let chunk = chunk?;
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
