//! What it costs to choose one token from Qwen3's 151,936 logits.

use std::sync::Arc;

use divan::Bencher;
use jumar_devices::sampling::{Logits, Params, Sampler, Tokens};

fn main() {
    divan::main();
}

#[divan::bench(args = ["greedy", "top-k 20, top-p 0.95", "temperature 1", "top-p 0.9", "greedy, 20 logprobs"])]
fn sample(bencher: Bencher, name: &str) {
    let warm = Params { temperature: 1.0, ..Params::default() };
    let params = match name {
        "top-k 20, top-p 0.95" => Params { top_k: 20, top_p: 0.95, ..warm },
        "temperature 1" => warm,
        "top-p 0.9" => Params { top_p: 0.9, ..warm },
        "greedy, 20 logprobs" => Params { logprobs: Some(20), ..Params::default() },
        _ => Params::default(),
    };
    let mut rng = fastrand::Rng::with_seed(1);
    let row: Vec<f32> = (0..151_936).map(|_| (0..12).map(|_| rng.f32() - 0.5).sum::<f32>() * 3.0).collect();
    bencher
        .with_inputs(|| {
            (Params { seed: rng.u64(..), ..params.clone() }, Sampler::new(Tokens::new(Arc::new([0]))), row.clone())
        })
        .bench_local_refs(|(params, sampler, row)| sampler.sample(params, 1, Logits::Full(row), None));
}
