//! The histograms and counters that requests add to.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::{Family, MetricConstructor};
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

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

/// A histogram for each replica.
pub struct Histograms(Vec<Histogram>);

impl Histograms {
    /// Adds a value to a replica's.
    pub fn observe(&self, replica: usize, value: f64) {
        self.0[replica].observe(value);
    }
}

#[derive(Clone)]
struct Bounds(Vec<f64>);

impl MetricConstructor<Histogram> for Bounds {
    fn new_metric(&self) -> Histogram {
        Histogram::new(self.0.iter().copied())
    }
}

/// All of them. [`Series::new`] says what each holds.
pub struct Series {
    ended: Family<[(&'static str, String); 2], Counter>,
    pub first_token: Histograms,
    pub between_tokens: Histograms,
    pub per_token: Histograms,
    pub latency: Histograms,
    pub queue: Histograms,
    pub inference: Histograms,
    pub prefill: Histograms,
    pub decode: Histograms,
    pub prompt_tokens: Histograms,
    pub generated_tokens: Histograms,
    pub longest_choice: Histograms,
    pub max_tokens: Histograms,
    pub choices: Histograms,
}

impl Series {
    /// Registers them for a model with this context.
    pub fn new(registry: &mut Registry, replicas: usize, context: usize) -> Self {
        let ended = Family::default();
        registry.register("vllm:request_success", "Choices that have ended, by the reason", ended.clone());
        let sizes = (0..9).flat_map(|power| [1, 2, 5].map(|digit| f64::from(digit * 10u32.pow(power))));
        let sizes: Vec<f64> = sizes.take_while(|size| *size <= context as f64).collect();
        let mut histograms = |name: &str, help: &str, bounds: &[f64]| {
            let family = Family::new_with_constructor(Bounds(bounds.to_vec()));
            registry.register(format!("vllm:{name}"), help, family.clone());
            if name == "inter_token_latency_seconds" {
                registry.register(
                    "vllm:time_per_output_token_seconds",
                    format!("The former name of {name}"),
                    family.clone(),
                );
            }
            Histograms((0..replicas).map(|replica| family.get_or_create_owned(&[("engine", replica)])).collect())
        };
        let series = Self {
            ended,
            first_token: histograms("time_to_first_token_seconds", "From arrival to the first token", FIRST_TOKEN),
            between_tokens: histograms("inter_token_latency_seconds", "From one token to the next", PER_TOKEN),
            per_token: histograms("request_time_per_output_token_seconds", "Its mean over a choice", PER_TOKEN),
            latency: histograms("e2e_request_latency_seconds", "From arrival to the last token", PER_REQUEST),
            queue: histograms("request_queue_time_seconds", "In the queue", PER_REQUEST),
            inference: histograms("request_inference_time_seconds", "From the queue to the last token", PER_REQUEST),
            prefill: histograms("request_prefill_time_seconds", "From the queue to the first token", PER_REQUEST),
            decode: histograms("request_decode_time_seconds", "From the first token to the last", PER_REQUEST),
            prompt_tokens: histograms("request_prompt_tokens", "Tokens in a prompt", &sizes),
            generated_tokens: histograms("request_generation_tokens", "Tokens in a choice", &sizes),
            longest_choice: histograms("request_max_num_generation_tokens", "Tokens in the longest choice", &sizes),
            max_tokens: histograms("request_params_max_tokens", "The most tokens asked for", &sizes),
            choices: histograms("request_params_n", "Choices asked for", &[1.0, 2.0, 5.0, 10.0, 20.0]),
        };
        // A rate can only be taken of a counter that was there at zero.
        for replica in 0..replicas {
            for reason in ["stop", "length", "abort", "error"] {
                series.end(replica, reason, 0);
            }
        }
        series
    }

    /// Counts choices that have ended.
    pub fn end(&self, replica: usize, reason: &str, choices: u64) {
        self.ended
            .get_or_create(&[("engine", replica.to_string()), ("finished_reason", reason.to_owned())])
            .inc_by(choices);
    }
}
