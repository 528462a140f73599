//! Times each request, for the histograms and for its line in the log. As in vLLM, each choice counts on its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use jumar::{Event, Finish};

use super::Metrics;
use super::series::Series;

impl Metrics {
    /// Requests that have been submitted and have not ended.
    pub fn live(&self) -> usize {
        self.live.load(Relaxed)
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
        self.live.fetch_add(1, Relaxed);
        Tracker {
            series: Arc::clone(&self.series),
            live: Arc::clone(&self.live),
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
    /// A choice that never left the queue counts under the first.
    replica: usize,
    started: Option<Instant>,
    /// When the first token came, and the latest.
    span: Option<(Instant, Instant)>,
    tokens: usize,
    finish: Option<&'static str>,
}

/// Follows one request. Dropping it ends the request: what has not finished by then was aborted.
pub struct Tracker {
    series: Arc<Series>,
    live: Arc<AtomicUsize>,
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

    /// Notes that every prompt has been pooled. They count under the first replica.
    pub fn finish_pooled(&mut self, cached_tokens: usize) {
        let latency = seconds(self.arrived, Instant::now());
        self.cached_tokens = cached_tokens;
        for (progress, &(tokens, _)) in self.choices.iter_mut().zip(&self.prompts) {
            self.series.end(0, progress.finish.insert("stop"), 1);
            self.series.latency.observe(0, latency);
            self.series.prompt_tokens.observe(0, tokens as f64);
        }
    }

    /// Notes an event as it comes.
    pub fn observe(&mut self, event: &Event) {
        let now = Instant::now();
        let series = &self.series;
        let per_prompt = self.choices.len() / self.prompts.len();
        let progress = &mut self.choices[event.choice()];
        let started = *progress.started.get_or_insert(now);
        let delta = match event {
            Event::Delta(delta) => delta,
            Event::Started { choice, cached_tokens, replica, .. } => {
                progress.replica = *replica;
                self.cached_tokens += if choice.is_multiple_of(per_prompt) { *cached_tokens } else { 0 };
                return;
            }
            _ => return,
        };
        let replica = progress.replica;
        match progress.span {
            None => series.first_token.observe(replica, seconds(self.arrived, now)),
            Some((_, latest)) => series.between_tokens.observe(replica, seconds(latest, now)),
        }
        let first = progress.span.map_or(now, |(first, _)| first);
        progress.span = Some((first, now));
        progress.tokens += delta.tokens.len();

        let Some(finish) = &delta.finish else { return };
        series.end(replica, progress.finish.insert(if *finish == Finish::Length { "length" } else { "stop" }), 1);
        series.latency.observe(replica, seconds(self.arrived, now));
        series.queue.observe(replica, seconds(self.submitted, started));
        series.inference.observe(replica, seconds(started, now));
        series.prefill.observe(replica, seconds(started, first));
        series.decode.observe(replica, seconds(first, now));
        if progress.tokens > 1 {
            series.per_token.observe(replica, seconds(first, now) / (progress.tokens - 1) as f64);
        }
        let (prompt_tokens, max_tokens) = self.prompts[delta.choice / per_prompt];
        series.prompt_tokens.observe(replica, prompt_tokens as f64);
        series.generated_tokens.observe(replica, progress.tokens as f64);
        series.max_tokens.observe(replica, max_tokens as f64);
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        let cut_short = if self.failed { "error" } else { "abort" };
        for choices in self.choices.chunks(self.choices.len() / self.prompts.len()) {
            let replica = choices[0].replica;
            let longest = choices.iter().map(|choice| choice.tokens).max().unwrap_or(0);
            self.series.choices.observe(replica, choices.len() as f64);
            self.series.longest_choice.observe(replica, longest as f64);
            self.series.end(replica, cut_short, choices.iter().filter(|choice| choice.finish.is_none()).count() as u64);
        }
        self.live.fetch_sub(1, Relaxed);

        let Some(id) = &self.log_as else { return };
        let since_arrival = |time: Instant| time.duration_since(self.arrived).as_millis() as u64;
        // The id is the client's text. As a field it is quoted and escaped, so it cannot forge a line.
        tracing::info!(
            id = id.as_str(),
            finish = self.choices.iter().map(|choice| choice.finish).min().flatten().unwrap_or(cut_short),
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
