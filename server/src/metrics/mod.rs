//! `/metrics` under vLLM's names, and the log's lines on requests and throughput.
//!
//! The engine's counts are read from it at each scrape. Times are measured here, where a client would feel them.

mod engine;
mod series;
mod tracker;

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use jumar::{Engine, Settings, Stats};
use prometheus_client::encoding::prometheus_text;
pub use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use prometheus_client::registry::Registry;

use series::Series;
pub use tracker::Tracker;

/// All of a server's metrics.
pub struct Metrics {
    registry: Registry,
    series: Arc<Series>,
    live: Arc<AtomicUsize>,
}

impl Metrics {
    /// The metrics of an engine that serves under the name `model`.
    pub fn new(engine: &Engine, model: &str, settings: &Settings) -> Self {
        let mut registry = Registry::with_labels([(Cow::from("model_name"), Cow::from(model.to_owned()))].into_iter());
        registry.register_collector(Box::new(engine::EngineCollector::new(engine, settings)));
        let series = Arc::new(Series::new(&mut registry, engine.info().replicas, engine.info().max_model_len));
        Self { registry, series, live: Arc::default() }
    }

    /// The text that Prometheus scrapes.
    pub fn encode(&self) -> String {
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.registry).expect("a String takes any write");
        text
    }
}

/// Logs the throughput every 10 seconds, unless nothing is happening.
pub async fn log_throughput(engine: Engine) {
    const PERIOD: Duration = Duration::from_secs(10);
    let total = |stats: &[Stats], count: fn(&Stats) -> u64| stats.iter().map(count).sum::<u64>() as f64;
    let mut before = engine.stats();
    loop {
        let start = std::time::Instant::now();
        tokio::time::sleep(PERIOD).await;
        let now = engine.stats();
        if now != before {
            let gain = |count| total(&now, count) - total(&before, count);
            let seconds = start.elapsed().as_secs_f64();
            let drafts =
                [gain(|stats| stats.drafts), gain(|stats| stats.draft_tokens), gain(|stats| stats.accepted_tokens)];
            tracing::info!(
                "prompt {:.1} tokens/s, generation {:.1} tokens/s, {} running, {} waiting, KV cache {:.1}% used, \
                 prefix cache {:.1}% hits{}",
                gain(|stats| stats.prompt_tokens) / seconds,
                gain(|stats| stats.generated_tokens) / seconds,
                total(&now, |stats| stats.running as u64),
                total(&now, |stats| stats.waiting as u64),
                100.0 * total(&now, |stats| stats.used_blocks as u64)
                    / total(&now, |stats| stats.total_blocks as u64).max(1.0),
                100.0 * gain(|stats| stats.prefix_hits) / gain(|stats| stats.prefix_queries).max(1.0),
                acceptance(drafts),
            );
        }
        before = now;
    }
}

/// The end of the log's line, for a period with so many drafts, tokens in them, and tokens that were right.
fn acceptance([drafts, drafted, accepted]: [f64; 3]) -> String {
    if drafts == 0.0 {
        return String::new();
    }
    format!(
        ", drafts {:.1}% accepted ({:.2} tokens for each draft)",
        100.0 * accepted / drafted,
        1.0 + accepted / drafts
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_speaks_of_drafts_only_if_there_were_some() {
        assert_eq!(acceptance([0.0; 3]), "");
        assert_eq!(acceptance([4.0, 12.0, 9.0]), ", drafts 75.0% accepted (3.25 tokens for each draft)");
    }
}
