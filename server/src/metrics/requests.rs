//! Times each request, for the histograms and for its line in the log. As in vLLM, each choice counts on its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use jumar::{Event, Finish};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::Metrics;

// vLLM's bounds, in seconds, so that dashboards can add up both kinds of server.
const FIRST_TOKEN: &[f64] = &[
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0,
    160.0, 640.0, 2560.0,
];
const PER_TOKEN: &[f64] =
    &[0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0];
const PER_REQUEST: &[f64] = &[
    0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0, 120.0, 240.0, 480.0, 960.0,
    1920.0, 7680.0,
];

/// The metrics that requests add to.
pub struct Requests {
    live: AtomicUsize,
    ended: Family<[(&'static str, &'static str); 1], Counter>,
    first_token: Histogram,
    between_tokens: Histogram,
    per_token: Histogram,
    latency: Histogram,
    queue: Histogram,
    inference: Histogram,
    prefill: Histogram,
    decode: Histogram,
    prompt_tokens: Histogram,
    generated_tokens: Histogram,
    longest_choice: Histogram,
    max_tokens: Histogram,
    choices: Histogram,
}

impl Requests {
    /// Registers them for a model with this context.
    pub fn new(registry: &mut Registry, context: usize) -> Self {
        let ended = Family::default();
        for reason in ["stop", "length", "abort", "error"] {
            drop(ended.get_or_create(&[("finished_reason", reason)]));
        }
        registry.register("vllm:request_success", "Choices that have ended, by the reason", ended.clone());
        let sizes = (0..9).flat_map(|power| [1, 2, 5].map(|digit| f64::from(digit * 10u32.pow(power))));
        let sizes: Vec<f64> = sizes.take_while(|size| *size <= context as f64).collect();
        let mut histogram = |name: &str, help: &str, bounds: &[f64]| {
            let histogram = Histogram::new(bounds.iter().copied());
            registry.register(format!("vllm:{name}"), help, histogram.clone());
            histogram
        };
        let requests = Self {
            live: AtomicUsize::new(0),
            ended,
            first_token: histogram("time_to_first_token_seconds", "From arrival to the first token", FIRST_TOKEN),
            between_tokens: histogram("inter_token_latency_seconds", "From one token to the next", PER_TOKEN),
            per_token: histogram("request_time_per_output_token_seconds", "Its mean over a choice", PER_TOKEN),
            latency: histogram("e2e_request_latency_seconds", "From arrival to the last token", PER_REQUEST),
            queue: histogram("request_queue_time_seconds", "In the queue", PER_REQUEST),
            inference: histogram("request_inference_time_seconds", "From the queue to the last token", PER_REQUEST),
            prefill: histogram("request_prefill_time_seconds", "From the queue to the first token", PER_REQUEST),
            decode: histogram("request_decode_time_seconds", "From the first token to the last", PER_REQUEST),
            prompt_tokens: histogram("request_prompt_tokens", "Tokens in a prompt", &sizes),
            generated_tokens: histogram("request_generation_tokens", "Tokens in a choice", &sizes),
            longest_choice: histogram(
                "request_max_num_generation_tokens",
                "Tokens in a prompt's longest choice",
                &sizes,
            ),
            max_tokens: histogram("request_params_max_tokens", "The most tokens asked for", &sizes),
            choices: histogram("request_params_n", "Choices asked for", &[1.0, 2.0, 5.0, 10.0, 20.0]),
        };
        let help = "The former name of inter_token_latency_seconds";
        registry.register("vllm:time_per_output_token_seconds", help, requests.between_tokens.clone());
        requests
    }

    fn end(&self, reason: &'static str, choices: usize) {
        self.ended.get_or_create(&[("finished_reason", reason)]).inc_by(choices as u64);
    }
}

impl Metrics {
    /// Requests that have been submitted and have not ended.
    pub fn live(&self) -> usize {
        self.requests.live.load(Relaxed)
    }

    /// Starts to time a request that was just submitted, with `choices` for each of its prompts. `prompts` has each
    /// one's tokens and the most tokens of its reply. With `log_as`, its end is logged under that id.
    pub fn track(
        &self,
        log_as: Option<String>,
        arrived: Instant,
        prompts: Vec<(usize, usize)>,
        choices: usize,
    ) -> Tracker {
        self.requests.live.fetch_add(1, Relaxed);
        Tracker {
            requests: Arc::clone(&self.requests),
            log_as,
            arrived,
            submitted: Instant::now(),
            choices: vec![Progress::default(); prompts.len() * choices],
            prompts,
            cached_tokens: 0,
            failed: false,
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Progress {
    started: Option<Instant>,
    /// When the first token came, and the latest.
    span: Option<(Instant, Instant)>,
    tokens: usize,
    finish: Option<&'static str>,
}

/// Follows one request. Dropping it ends the request: what has not finished by then was aborted.
pub struct Tracker {
    requests: Arc<Requests>,
    log_as: Option<String>,
    arrived: Instant,
    submitted: Instant,
    prompts: Vec<(usize, usize)>,
    choices: Vec<Progress>,
    cached_tokens: usize,
    failed: bool,
}

fn seconds(from: Instant, to: Instant) -> f64 {
    to.duration_since(from).as_secs_f64()
}

impl Tracker {
    /// Notes that the request ends with an error.
    pub fn fail(&mut self) {
        self.failed = true;
    }

    /// Notes an event as it comes.
    pub fn observe(&mut self, event: &Event) {
        let (now, requests) = (Instant::now(), &self.requests);
        let per_prompt = self.choices.len() / self.prompts.len();
        let progress = &mut self.choices[event.choice()];
        let started = *progress.started.get_or_insert(now);
        let delta = match event {
            Event::Delta(delta) => delta,
            Event::Started { choice, cached_tokens, .. } if choice.is_multiple_of(per_prompt) => {
                self.cached_tokens += cached_tokens;
                return;
            }
            _ => return,
        };
        match progress.span {
            None => requests.first_token.observe(seconds(self.arrived, now)),
            Some((_, latest)) => requests.between_tokens.observe(seconds(latest, now)),
        }
        let first = progress.span.map_or(now, |(first, _)| first);
        progress.span = Some((first, now));
        progress.tokens += delta.tokens.len();

        let Some(finish) = &delta.finish else { return };
        requests.end(progress.finish.insert(if *finish == Finish::Length { "length" } else { "stop" }), 1);
        requests.latency.observe(seconds(self.arrived, now));
        requests.queue.observe(seconds(self.submitted, started));
        requests.inference.observe(seconds(started, now));
        requests.prefill.observe(seconds(started, first));
        requests.decode.observe(seconds(first, now));
        if progress.tokens > 1 {
            requests.per_token.observe(seconds(first, now) / (progress.tokens - 1) as f64);
        }
        let (prompt_tokens, max_tokens) = self.prompts[delta.choice / per_prompt];
        requests.prompt_tokens.observe(prompt_tokens as f64);
        requests.generated_tokens.observe(progress.tokens as f64);
        requests.max_tokens.observe(max_tokens as f64);
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        let requests = &self.requests;
        for choices in self.choices.chunks(self.choices.len() / self.prompts.len()) {
            requests.choices.observe(choices.len() as f64);
            requests.longest_choice.observe(choices.iter().map(|choice| choice.tokens).max().unwrap_or(0) as f64);
        }
        let cut_short = if self.failed { "error" } else { "abort" };
        let unfinished = self.choices.iter().filter(|choice| choice.finish.is_none()).count();
        requests.end(cut_short, unfinished);
        requests.live.fetch_sub(1, Relaxed);

        let Some(id) = &self.log_as else { return };
        let since_arrival = |time: Instant| time.duration_since(self.arrived).as_millis() as u64;
        // The id is the client's text. As a field it is quoted and escaped, so it cannot forge a line.
        tracing::info!(
            id = id.as_str(),
            finish = self.choices[0].finish.filter(|_| unfinished == 0).unwrap_or(cut_short),
            prompt_tokens = self.prompts.iter().map(|(tokens, _)| tokens).sum::<usize>(),
            cached_tokens = self.cached_tokens,
            output_tokens = self.choices.iter().map(|choice| choice.tokens).sum::<usize>(),
            queue_ms = self.choices.iter().filter_map(|choice| choice.started).min().map(since_arrival),
            first_token_ms = self.choices.iter().filter_map(|choice| Some(choice.span?.0)).min().map(since_arrival),
            total_ms = since_arrival(Instant::now()),
            "request"
        );
    }
}
