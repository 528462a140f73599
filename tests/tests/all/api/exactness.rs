//! A request's tokens and log-probabilities are the same in every bit, however it is scheduled.

use jumar::{Choice, Engine, ExecutionMode, Format, LoadOptions, PromptLookup, Request, Settings, Switch};
use jumar_tests::fixtures::{self, Expected};

use super::{builder_at, endless, reply, shared, with};

/// Prompts of many lengths that share prefixes, under each kind of sampler.
fn requests(fixture: &str) -> Vec<Request> {
    let prompt = Expected::of(fixture).prompt;
    let request = |n: usize| {
        let mut request = endless(prompt[n % 2..3 + 13 * n].to_vec(), 28).seed(n as u64).logprobs(2);
        match n % 6 {
            0 => request.sampling.temperature = Some(0.0),
            1 => (request.sampling.top_k, request.sampling.top_p) = (Some(20), Some(0.9)),
            2 => (request.sampling.repetition_penalty, request.sampling.frequency_penalty) = (Some(1.2), 0.5),
            3 => request.format = Some(Format::Regex("(ab|c[0-9]){40}".into())),
            4 => request.prompt_logprobs = Some(1),
            _ => request.choices = 2,
        }
        request
    };
    (0..7).map(request).collect()
}

fn together(engine: &Engine, requests: &[Request]) -> Vec<Choice> {
    let prepared = requests.iter().map(|request| engine.prepare(request.clone()).unwrap());
    engine.submit(prepared).unwrap().wait().unwrap().choices
}

fn check(fixture: &str) {
    let folder = fixtures::copy(fixture);
    let start = |adjust: fn(&mut Settings)| builder_at(folder.path(), adjust).build().unwrap();
    let requests = requests(fixture);
    let plain = start(|settings| settings.cache.prefix_caching = false);
    let alone: Vec<Choice> = requests.chunks(1).flat_map(|request| together(&plain, request)).collect();
    let same = |what: &str, engine: &Engine| assert!(together(engine, &requests) == alone, "{what} changed a reply");

    same("company", &plain);
    same("chunking", &start(|s| (s.scheduling.max_step_tokens, s.scheduling.max_sequences) = (Some(17), 4)));
    same("threads", &start(|s| s.device.threads = Some(3)));
    same("eager mode", &start(|s| (s.execution.mode, s.scheduling.asynchronous) = (ExecutionMode::Eager, false)));
    same("decode-only mode", &start(|s| s.execution.mode = ExecutionMode::DecodeOnly));
    same("side streams", &start(|s| (s.execution.multi_stream, s.execution.prefetch) = (Switch::On, Switch::On)));

    let mut lookup = PromptLookup::default();
    lookup.min_match = 1;
    let staged = |settings: &mut Settings| {
        settings.parallel.pipeline_parallel = 2;
        settings.scheduling.max_step_tokens = Some(17);
    };
    same("stages", &start(staged));
    let staged_and_drafting = |settings: &mut Settings| {
        staged(settings);
        settings.scheduling.prompt_lookup = Some(lookup);
    };
    same("stages with speculation", &builder_at(folder.path(), staged_and_drafting).build().unwrap());

    let drafting = builder_at(folder.path(), |s| s.scheduling.prompt_lookup = Some(lookup)).build().unwrap();
    same("speculation", &drafting);
    assert!(drafting.stats()[0].drafts > 0);

    let cached = start(|s| s.cache.block_size = Some(16));
    same("small blocks", &cached);
    same("cache hits", &cached);
    assert!(cached.stats()[0].prefix_hits > 0);

    let tight =
        start(|s| (s.cache.block_size, s.cache.blocks, s.cache.max_model_len) = (Some(16), Some(10), Some(112)));
    same("preemption", &tight);
    assert!(tight.stats()[0].preemptions > 0);
}

#[test]
fn scheduling_changes_no_bit_of_a_dense_model() {
    check("qwen3");
}

#[test]
fn scheduling_changes_no_bit_of_a_mixture_of_experts() {
    check("qwen3-moe");
}

#[test]
fn scheduling_changes_no_bit_of_a_model_with_recurrent_state() {
    check("hybrid/qwen3-next-mixed-odd");
}

#[test]
fn uneven_stages_change_no_bit_with_a_tied_table_or_with_one_kind_of_store_each() {
    for (fixture, layers) in [("forms/moe-mixed", vec![2, 3, 1]), ("hybrid/qwen3-next-mixed-odd", vec![1, 1, 1])] {
        let folder = fixtures::copy(fixture);
        let requests = requests(fixture);
        let staged = builder_at(folder.path(), |settings| {
            settings.parallel.pipeline_parallel = layers.len();
            settings.parallel.stage_layers = Some(layers);
        });
        let [whole, staged] = [builder_at(folder.path(), |_| {}), staged].map(|builder| builder.build().unwrap());
        assert!(together(&staged, &requests) == together(&whole, &requests), "{fixture}");
    }
}

#[test]
fn stages_keep_the_cache_type_that_a_quantised_model_gets_as_a_whole() {
    let mut load = LoadOptions::default();
    load.quantization = Some("w8a8".into());
    let [whole, staged] = [1, 2].map(|stages| {
        let builder = super::builder("qwen3", |settings| settings.parallel.pipeline_parallel = stages);
        reply(&builder.load_options(load.clone()).build().unwrap(), endless(vec![5, 9, 7], 8).seed(1).logprobs(2))
    });
    assert!(staged == whole);
}

#[test]
fn a_scored_prompt_has_the_numbers_of_transformers() {
    let expected = Expected::of("qwen3");
    let request = with(Request::new(expected.prompt.clone()).max_tokens(0), |r| r.prompt_logprobs = Some(0));
    let choice = reply(shared(), request);
    let scored = choice.scored_prompt.unwrap();
    assert!(choice.tokens.is_empty() && scored[0].logprobs.is_none());
    assert!(scored.iter().map(|token| token.id).eq(expected.prompt.iter().copied()));
    let logprobs: Vec<f32> = scored[1..].iter().map(|token| token.logprobs.as_ref().unwrap().logprob).collect();
    expected.assert_matches(&logprobs, "through the API");
}

#[test]
fn a_reply_read_back_as_a_prompt_scores_the_same() {
    let generated = reply(shared(), endless(vec![5], 20).seed(1).logprobs(3));
    let prompt = [vec![5], super::ids(&generated)].concat();
    let scored = reply(shared(), with(Request::new(prompt).max_tokens(0), |r| r.prompt_logprobs = Some(3)));
    assert_eq!(scored.scored_prompt.unwrap()[1..], generated.tokens);
}
