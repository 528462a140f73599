//! Makes the requests. A prompt is a run of consecutive ordinary tokens from a random offset, as in vLLM.

use jumar::{TokenId, Tokenizer};
use serde_json::{Value, json};

use crate::cli::{BenchArgs, BenchRoute};
use crate::commands::Outcome;

/// Decoded tokens may encode to more or to fewer, so a prompt's length is corrected up to this many times.
const CORRECTIONS: usize = 10;

/// A source of requests.
pub struct Workload<'a> {
    args: &'a BenchArgs,
    model: &'a str,
    tokenizer: &'a Tokenizer,
    /// The tokens that are not special.
    ordinary: Vec<TokenId>,
    prefix: Vec<TokenId>,
}

impl<'a> Workload<'a> {
    /// The workload that `args` describe, for the model of this name.
    pub fn new(args: &'a BenchArgs, model: &'a str, tokenizer: &'a Tokenizer) -> Outcome<Self> {
        let ordinary: Vec<_> = (0..tokenizer.size() as TokenId).filter(|&token| !tokenizer.is_special(token)).collect();
        if ordinary.is_empty() {
            return Err("the tokenizer has only special tokens".into());
        }
        let mut workload = Self { args, model, tokenizer, ordinary, prefix: Vec::new() };
        workload.prefix = workload.run().take(args.workload.random_prefix_len).collect();
        Ok(workload)
    }

    /// One short request, which is not timed.
    pub fn warm_up(&self) -> Outcome<Value> {
        Ok(self.request(self.text(16)?, 4))
    }

    /// The bodies of `count` requests.
    pub fn requests(&self, count: usize) -> Outcome<Vec<Value>> {
        let args = &self.args.workload;
        let mut random = fastrand::Rng::with_seed(args.seed);
        let mut length = |mean| random.usize(lengths(mean, args.random_range_ratio));
        (0..count)
            .map(|_| Ok(self.request(self.text(length(args.random_input_len))?, length(args.random_output_len))))
            .collect()
    }

    fn request(&self, prompt: String, output: usize) -> Value {
        let args = &self.args.workload;
        let mut body = match self.args.endpoint {
            BenchRoute::Chat => {
                let messages = json!([{"role": "user", "content": [{"type": "text", "text": prompt}]}]);
                json!({"messages": messages, "max_completion_tokens": output})
            }
            BenchRoute::Completions => json!({"prompt": prompt, "max_tokens": output}),
        };
        let members = [
            ("model", json!(self.model)),
            ("stream", json!(true)),
            ("stream_options", json!({"include_usage": true})),
            ("ignore_eos", json!(true)),
            ("temperature", json!(args.temperature)),
            ("top_k", json!(args.top_k)),
            ("top_p", json!(args.top_p)),
        ];
        for (name, value) in members.into_iter().filter(|(_, value)| !value.is_null()) {
            body[name] = value;
        }
        body
    }

    fn run(&self) -> impl Iterator<Item = TokenId> {
        self.ordinary.iter().copied().cycle().skip(fastrand::usize(..self.ordinary.len()))
    }

    /// The prefix, and text of `length` more tokens.
    fn text(&self, length: usize) -> Outcome<String> {
        let length = self.prefix.len() + length;
        let mut tokens = self.prefix.clone();
        let mut text = String::new();
        for _ in 0..CORRECTIONS {
            tokens.truncate(length);
            tokens.extend(self.run().take(length - tokens.len()));
            text = self.tokenizer.decode(&tokens, false);
            tokens = self.tokenizer.encode(&text, false)?;
            if tokens.len() == length {
                break;
            }
        }
        Ok(text)
    }
}

fn lengths(mean: usize, ratio: f64) -> std::ops::RangeInclusive<usize> {
    ((mean as f64 * (1.0 - ratio)).floor() as usize).max(1)..=(mean as f64 * (1.0 + ratio)).ceil() as usize
}

#[test]
fn lengths_span_what_vllms_do() {
    assert_eq!((lengths(512, 0.2), lengths(64, 0.0), lengths(1, 0.5)), (409..=615, 64..=64, 1..=2));
}
