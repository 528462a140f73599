//! Each replica's gauges and counters.

use std::fmt;

use jumar::{Engine, Settings, Stats};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;

/// A metric's name, its help, and how it is read.
type Reading<T> = (&'static str, &'static str, fn(&Stats) -> T);

const GAUGES: &[Reading<f64>] = &[
    ("vllm:num_requests_running", "Sequences that hold blocks.", |stats| stats.running as f64),
    ("vllm:num_requests_waiting", "Sequences in the queue.", |stats| stats.waiting as f64),
    ("vllm:kv_cache_usage_perc", "The share of the KV cache that live sequences hold, from 0 to 1.", cache_usage),
    ("vllm:gpu_cache_usage_perc", "The former name of kv_cache_usage_perc.", cache_usage),
];

const COUNTERS: &[Reading<u64>] = &[
    ("vllm:prompt_tokens", "Prompt tokens processed.", |stats| stats.prompt_tokens),
    ("vllm:prompt_tokens_cached", "Prompt tokens that came from the cache.", |stats| stats.prefix_hits),
    ("vllm:generation_tokens", "Tokens generated.", |stats| stats.generated_tokens),
    ("vllm:num_preemptions", "Times that a sequence gave up its blocks.", |stats| stats.preemptions),
    ("jumar:pictures_encoded", "Pictures that the vision tower has encoded.", |stats| stats.encoded_pictures),
    ("vllm:prefix_cache_queries", "Prompt tokens looked up in the prefix cache.", |stats| stats.prefix_queries),
    ("vllm:prefix_cache_hits", "Prompt tokens found in the prefix cache.", |stats| stats.prefix_hits),
    ("vllm:gpu_prefix_cache_queries", "The former name of prefix_cache_queries.", |stats| stats.prefix_queries),
    ("vllm:gpu_prefix_cache_hits", "The former name of prefix_cache_hits.", |stats| stats.prefix_hits),
    ("vllm:spec_decode_num_drafts", "Speculative drafts verified.", |stats| stats.drafts),
    ("vllm:spec_decode_num_draft_tokens", "Tokens in those drafts.", |stats| stats.draft_tokens),
    ("vllm:spec_decode_num_accepted_tokens", "Drafted tokens that were right.", |stats| stats.accepted_tokens),
    ("vllm:spec_decode_num_verified_tokens", "Drafted tokens that were verified, as all are.", |stats| {
        stats.draft_tokens
    }),
];

/// These have a series for each place in a draft. They are left out without speculation.
const POSITION_COUNTERS: &[Reading<Vec<u64>>] = &[
    ("vllm:spec_decode_num_verified_tokens_per_pos", "Drafted tokens at each position.", |stats| {
        stats.draft_tokens_by_position.clone()
    }),
    ("vllm:spec_decode_num_accepted_tokens_per_pos", "Those of them that were right.", |stats| {
        stats.accepted_tokens_by_position.clone()
    }),
];

/// These two lists are left out for a model without recurrent state.
const STATE_GAUGES: &[Reading<f64>] = &[
    ("jumar:state_slots_used", "Slots of recurrent state that live sequences hold.", |stats| {
        stats.used_state_slots as f64
    }),
    ("jumar:state_slots", "Slots that there are for them.", |stats| stats.total_state_slots as f64),
    ("jumar:state_snapshots", "Snapshots of recurrent state in the prefix cache.", |stats| stats.snapshots as f64),
    ("jumar:state_snapshots_limit", "The most snapshots that it can have.", |stats| stats.max_snapshots as f64),
];

const STATE_COUNTERS: &[Reading<u64>] = &[
    ("jumar:state_snapshots_taken", "Snapshots that have entered the prefix cache.", |stats| stats.snapshots_taken),
    ("jumar:state_snapshots_evicted", "Snapshots that were given up to make room.", |stats| stats.snapshots_evicted),
    ("jumar:state_recomputed_tokens", "Cached tokens computed again for lack of a snapshot.", |stats| {
        stats.recomputed_tokens
    }),
];

/// These two are left out for an engine that has neither a second tier nor transfers.
const EXTERNAL_GAUGES: &[Reading<f64>] = &[
    ("jumar:kv_offload_bytes", "What the second tier holds.", |stats| stats.tier_bytes as f64),
    ("jumar:kv_handover_bytes", "The caches that wait for a decoder.", |stats| stats.handover_bytes as f64),
];

const EXTERNAL_COUNTERS: &[Reading<u64>] = &[
    ("vllm:external_prefix_cache_queries", "Tokens asked of the second tier or a peer.", |stats| {
        stats.external_queries
    }),
    ("vllm:external_prefix_cache_hits", "Tokens that came from either.", |stats| stats.tier_hits + stats.peer_hits),
    ("jumar:kv_offload_tokens", "Tokens that came from the second tier.", |stats| stats.tier_hits),
    ("jumar:kv_offload_saved_bytes", "What has been copied to the second tier.", |stats| stats.tier_saved_bytes),
    ("jumar:kv_transfer_tokens", "Tokens that came from a peer.", |stats| stats.peer_hits),
    ("jumar:kv_transfer_failures", "Prompts computed because their transfer failed.", |stats| stats.failed_transfers),
    ("jumar:kv_handovers", "Caches that were kept for a decoder.", |stats| stats.handovers),
    ("jumar:kv_handovers_fetched", "Those that a decoder came for.", |stats| stats.handovers_fetched),
    ("jumar:kv_handovers_dropped", "Those that ran out of time or room.", |stats| stats.handovers_dropped),
];

fn cache_usage(stats: &Stats) -> f64 {
    stats.used_blocks as f64 / stats.total_blocks.max(1) as f64
}

/// Reads the engine at each scrape.
#[derive(Debug)]
pub struct EngineCollector {
    engine: Engine,
    /// The labels of `cache_config_info`.
    cache_config: Vec<(&'static str, String)>,
    /// Whether the engine has a second tier or transfers.
    reaches_out: bool,
    /// The most tokens in a draft.
    draft_tokens: usize,
}

impl EngineCollector {
    /// The collector for an engine that was built with `settings`.
    pub fn new(engine: &Engine, settings: &Settings) -> Self {
        let cache_config = vec![
            ("block_size", engine.info().block_size.to_string()),
            ("num_gpu_blocks", engine.info().blocks.to_string()),
            ("enable_prefix_caching", if settings.cache.prefix_caching { "True" } else { "False" }.to_owned()),
            ("gpu_memory_utilization", settings.cache.memory_utilization.to_string()),
        ];
        let draft_tokens = settings.scheduling.draft_tokens();
        let reaches_out = settings.cache.host_bytes.is_some() || settings.transfer.is_some();
        Self {
            engine: engine.clone(),
            cache_config,
            reaches_out,
            draft_tokens: draft_tokens.min(engine.info().max_model_len),
        }
    }
}

impl Collector for EngineCollector {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let replicas = self.engine.stats();
        for (name, help, read) in POSITION_COUNTERS.iter().filter(|_| self.draft_tokens > 0) {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            for (replica, stats) in replicas.iter().enumerate() {
                let counts = read(stats).into_iter().chain(std::iter::repeat(0)).take(self.draft_tokens);
                for (position, count) in counts.enumerate() {
                    let labels = [("engine", replica), ("position", position)];
                    family.encode_family(&labels)?.encode_counter::<NoLabelSet, _, u64>(&count, None)?;
                }
            }
        }
        let mut each = |name, help, kind, labels: &[_], write: &dyn Fn(&Stats, MetricEncoder) -> fmt::Result| {
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            replicas.iter().enumerate().try_for_each(|(replica, stats)| {
                write(stats, family.encode_family(&[&[("engine", replica.to_string())], labels].concat())?)
            })
        };
        let has_state = replicas.iter().any(|stats| stats.total_state_slots > 0);
        let gauges = GAUGES.iter().chain(STATE_GAUGES.iter().filter(|_| has_state));
        for (name, help, read) in gauges.chain(EXTERNAL_GAUGES.iter().filter(|_| self.reaches_out)) {
            each(*name, *help, MetricType::Gauge, &[], &|stats, mut metric| metric.encode_gauge(&read(stats)))?;
        }
        let counters = COUNTERS.iter().chain(STATE_COUNTERS.iter().filter(|_| has_state));
        for (name, help, read) in counters.chain(EXTERNAL_COUNTERS.iter().filter(|_| self.reaches_out)) {
            each(name, help, MetricType::Counter, &[], &|stats, mut metric| {
                metric.encode_counter::<NoLabelSet, _, u64>(&read(stats), None)
            })?;
        }
        let help = "The KV cache's settings, as labels.";
        each("vllm:cache_config_info", help, MetricType::Gauge, &self.cache_config, &|_, mut metric| {
            metric.encode_gauge(&1.0)
        })?;
        each("vllm:iteration_tokens_total", "Tokens in a step.", MetricType::Histogram, &[], &|stats, mut metric| {
            let bounds = (0..stats.steps_by_tokens.len() - 1).map(|power| f64::from(1 << power)).chain([f64::INFINITY]);
            let buckets: Vec<_> = bounds.zip(stats.steps_by_tokens.iter().copied()).collect();
            let steps = stats.steps_by_tokens.iter().sum();
            metric.encode_histogram::<NoLabelSet>(stats.step_tokens as f64, steps, &buckets, None)
        })
    }
}
