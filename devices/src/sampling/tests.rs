//! The chain against a plain reference, which sorts the row and works in f64.

use super::draw::Dice;
use super::sampler::score;
use super::*;

const MASKED: f32 = f32::NEG_INFINITY;

/// Logits in steps of a quarter, so that many tie.
fn coarse_row(seed: u64, length: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| ((rng.f32() + rng.f32() + rng.f32()) * 16.0).round() / 4.0 - 6.0).collect()
}

fn ranked(row: &[f32]) -> Vec<(TokenId, f32)> {
    let mut tokens: Vec<_> = (0..).zip(row.iter().copied()).collect();
    tokens.sort_by(|a, b| b.1.partial_cmp(&a.1).unwrap());
    tokens
}

fn reference_probabilities(row: &[f32], params: &Params) -> Vec<f64> {
    let tokens = ranked(row);
    let weight = |logit: f32| (f64::from(logit - tokens[0].1) / f64::from(params.temperature)).exp();
    let least = params.top_k.checked_sub(1).and_then(|last| tokens.get(last)).map_or(MASKED, |token| token.1);
    let kept: Vec<_> = tokens.iter().filter(|t| t.1 >= least && weight(t.1) >= f64::from(params.min_p)).collect();
    let total: f64 = kept.iter().map(|token| weight(token.1)).sum();
    let mut weights = vec![0.0; row.len()];
    let mut sum = 0.0;
    for &(token, logit) in kept {
        if sum < f64::from(params.top_p) * total {
            weights[token as usize] = weight(logit);
            sum += weight(logit);
        }
    }
    weights.iter().map(|weight| weight / sum).collect()
}

fn sampler(prompt: &[TokenId]) -> Sampler {
    Sampler::new(Tokens::new(prompt.into()))
}

/// The token that follows the prompt `[0]`.
fn first(params: &Params, logits: Logits<'_>, mask: Option<&Mask>) -> Result<TokenId, SampleError> {
    sampler(&[0]).sample(params, 1, logits, mask).map(|sampled| sampled.token)
}

/// The next tokens when every position has the same logits.
fn go_on(sampler: &mut Sampler, params: &Params, row: &[f32], count: usize) -> Vec<TokenId> {
    let positions = (sampler.tokens().end()..).take(count);
    positions.map(|at| sampler.sample(params, at, Logits::Full(&mut row.to_vec()), None).unwrap().token).collect()
}

fn generate(params: Params, row: &[f32], count: usize) -> Vec<TokenId> {
    go_on(&mut sampler(&[0]), &params, row, count)
}

#[test]
fn draws_follow_the_reference_distribution() {
    const DRAWS: usize = 20_000;
    let row = coarse_row(1, 1100);
    let cases = [
        (1.0, 0, 1.0, 0.0),
        (0.6, 20, 0.95, 0.0),
        (1.5, 0, 0.7, 0.0),
        (1.0, 0, 0.05, 0.0),
        (1.0, 0, 0.9, 0.1),
        (2.0, 600, 0.9, 0.0),
        (0.8, 50, 1.0, 0.3),
        (0.01, 5000, 1.0, 0.0),
    ];
    for (temperature, top_k, top_p, min_p) in cases {
        let params = Params { temperature, top_k, top_p, min_p, seed: 7, ..Params::default() };
        let mut counts = vec![0.0; row.len()];
        for token in generate(params.clone(), &row, DRAWS) {
            counts[token as usize] += 1.0;
        }
        for (token, (count, share)) in counts.iter().zip(reference_probabilities(&row, &params)).enumerate() {
            let expected = share * DRAWS as f64;
            let slack = if share == 0.0 { 0.0 } else { 4.5 * expected.sqrt() + 3.0 };
            assert!((count - expected).abs() <= slack, "token {token}: {count}, not {expected}, with {params:?}");
        }
    }
}

#[test]
fn every_level_finds_what_a_sort_finds() {
    for (level, length) in Level::available().into_iter().flat_map(|level| [1, 7, 257, 3001].map(|n| (level, n))) {
        let row = coarse_row(length as u64, length);
        let tokens = ranked(&row);
        assert_eq!(row::peak(level, &row), Some(tokens[0]));

        let total: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
        let (token, logit) = tokens[length / 2];
        let scored = score(level, &row, token, 20).unwrap();
        assert!((f64::from(scored.chosen) - f64::from(logit) + total.ln()).abs() < 1e-5);
        assert_eq!(scored.rank as usize, 1 + row.iter().filter(|&&other| other > logit).count());
        assert!(scored.top.iter().map(|top| top.0).eq(tokens.iter().take(20).map(|token| token.0)));

        let params = Params { temperature: 1.0, top_p: 1e-9, ..Params::default() };
        let kept = MASKED..=tokens[0].1;
        assert_eq!(draw::from_row(level, &params, &mut row.clone(), kept, Dice::new(1, 1), &mut vec![]), tokens[0].0);
    }
}

#[test]
fn the_largest_logits_give_the_token_that_the_whole_row_gives() {
    let mut compared = 0;
    for seed in 0..400 {
        let row = coarse_row(seed, 2000);
        let mut top = ranked(&row);
        let mut params = Params { temperature: (seed % 2) as f32, top_k: 20, top_p: 0.9, seed, ..Params::default() };
        if seed % 3 == 0 {
            params.min_tokens = 1;
            params.stop_tokens = Arc::new([top[0].0]);
            params.bad_words = Arc::new([vec![top[1].0]]);
        }
        // A device may order ties as it likes.
        top.sort_by(|a, b| b.1.total_cmp(&a.1).then(b.0.cmp(&a.0)));
        let sampling = Sampling::start(0, [0], params.clone());
        top.truncate(sampling.candidates().unwrap());
        if sampling.suffices(&top) {
            assert_eq!(first(&params, Logits::Top(&top), None).unwrap(), generate(params, &row, 1)[0]);
            compared += 1;
        }
    }
    assert!(compared > 380, "{compared}");
    assert!(!Sampling::start(0, [0], Params::default()).suffices(&ranked(&[1.0; 10])));
}

#[test]
fn a_sampler_that_may_reach_far_down_asks_for_the_whole_row() {
    for params in [
        Params { temperature: 1.0, ..Params::default() },
        Params { logprobs: Some(0), ..Params::default() },
        Params { repetition_penalty: 1.05, ..Params::default() },
        Params { logit_bias: Arc::new([(3, 1.0)]), ..Params::default() },
        Params { allowed_tokens: Some(Arc::new([3])), ..Params::default() },
    ] {
        assert!(first(&params, Logits::Top(&[(0, 1.0)]), None).is_err());
        assert_eq!(Sampling::start(0, [0], params).candidates(), None);
    }
    assert_eq!(Sampling { masked: true, ..Sampling::start(0, [0], Params::default()) }.candidates(), None);
}

#[test]
fn a_logit_that_is_not_finite_is_an_error_on_every_path() {
    let restricted = Params { allowed_tokens: Some(Arc::new([5])), ..Params::default() };
    let scored = Params { prompt_logprobs: Some(0), ..Params::default() };
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        for at in [0, 100, 1023, 1030] {
            let mut row = coarse_row(3, 1031);
            row[at] = bad;
            assert!(Level::available().into_iter().all(|level| row::finite_peak(level, &row).is_none()));
            assert_eq!(first(&restricted, Logits::Full(&mut row.clone()), None), Err(not_finite()));
            for params in [&scored, &Params::default()] {
                assert_eq!(sampler(&[0, 1]).sample(params, 1, Logits::Full(&mut row), None), Err(not_finite()));
            }
        }
        assert_eq!(first(&Params::default(), Logits::Top(&[(1, bad), (2, 0.0)]), None), Err(not_finite()));

        let sampling = Sampling { masked: true, ..Sampling::start(0, [0], Params::default()) };
        let span = crate::Span::plain(0..1, 0, 0..0, sampling);
        let unmasked = crate::Step { tokens: vec![0], spans: vec![span], ..Default::default() };
        let mut samplers = Samplers::default();
        samplers.begin(&unmasked);
        assert_eq!(samplers.sample_all(&unmasked, &StepMasks::default(), [&mut [0.0, bad][..]]), [Err(not_finite())]);
    }
    assert_eq!(first(&Params::default(), Logits::Full(&mut [f32::MAX; 99]), None), Ok(0), "only their sum overflows");
}

#[test]
fn a_drafted_row_in_which_nothing_is_allowed_fails_only_once_it_comes_first() {
    let params = Params { bad_words: Arc::new([vec![1, 0], vec![1, 1]]), ..Params::default() };
    let step = |position, tokens: Vec<TokenId>, sampling| {
        let span =
            crate::Span { outputs: tokens.len(), ..crate::Span::plain(0..tokens.len(), position, 0..0, sampling) };
        crate::Step { tokens, spans: vec![span], ..Default::default() }
    };
    let mut samplers = Samplers::default();
    let mut run = |step: crate::Step| {
        samplers.begin(&step);
        let outputs = samplers.sample_all(&step, &StepMasks::default(), [&mut [0.0, 99.0][..], &mut [0.0, 99.0][..]]);
        outputs[0].clone().map(|answer| answer.sampled().len())
    };
    let sampling = Sampling::start(0, [0], params);
    assert_eq!(run(step(0, vec![0, 1], sampling.clone())), Ok(1));
    assert_eq!(run(step(1, vec![1], Sampling { history: None, ..sampling })), Err(SampleError::NothingAllowed));
}

#[test]
fn a_sampler_that_starts_from_a_history_goes_on_as_the_first_would_have() {
    let row = coarse_row(9, 200);
    let bad_words = Arc::new([generate(Params::default(), &row, 2)]);
    let params = Params { repetition_penalty: 1.1, frequency_penalty: 0.2, bad_words, ..Params::default() };
    let mut unbroken = sampler(&[3, 64, 199, 64]);
    go_on(&mut unbroken, &params, &row, 20);
    let mut resumed = Sampler::new(unbroken.tokens().clone());
    assert_eq!(go_on(&mut resumed, &params, &row, 20), go_on(&mut unbroken, &params, &row, 20));
}

#[test]
fn repetition_counts_the_prompt_and_the_other_penalties_do_not() {
    let row = [3.0, 2.0, 1.2, -1.0];
    assert_eq!(generate(Params { repetition_penalty: 2.0, ..Params::default() }, &row, 3), [1, 0, 0]);
    assert_eq!(generate(Params { repetition_penalty: 2.0, ..Params::default() }, &[-1.0, -1.5], 2), [1, 0]);
    assert_eq!(generate(Params { repetition_penalty: 1e-44, ..Params::default() }, &[1.0, 2.0], 1), [0]);
    assert_eq!(generate(Params { presence_penalty: 1.5, ..Params::default() }, &row, 4), [0, 1, 0, 0]);
    assert_eq!(generate(Params { frequency_penalty: 0.7, ..Params::default() }, &row, 6), [0, 0, 1, 0, 1, 2]);
}

#[test]
fn masks_and_biases_steer_the_choice() {
    let row = [4.0, 3.0, 2.0, 1.0];
    let allowed = Params { allowed_tokens: Some(Arc::new([1, 3])), ..Params::default() };
    assert_eq!(generate(allowed.clone(), &row, 1), [1]);
    assert_eq!(generate(Params { logit_bias: Arc::new([(0, 100.0), (3, 2.5)]), ..allowed }, &row, 1), [3]);
    let words = Params { bad_words: Arc::new([vec![1], vec![0, 0, 0]]), ..Params::default() };
    assert_eq!(generate(words, &row, 4), [0, 0, 2, 0]);
    let long = Params { min_tokens: 2, stop_tokens: Arc::new([0]), ..Params::default() };
    assert_eq!(generate(long.clone(), &row, 3), [1, 1, 0]);
    let only_the_first = Mask { bits: vec![1], exception: None };
    assert_eq!(first(&long, Logits::Full(&mut [1.0, 2.0]), Some(&only_the_first)), Ok(0));
    let nothing = Params { bad_words: Arc::new([vec![0]]), ..Params::default() };
    assert_eq!(first(&nothing, Logits::Full(&mut [1.0, 2.0]), Some(&only_the_first)), Err(SampleError::NothingAllowed));
}

#[test]
fn a_masks_exception_is_taken_only_as_the_first_wish() {
    let mask = Mask { bits: vec![0b001], exception: Some(1) };
    let chosen = |mut row: [f32; 3]| first(&Params::default(), Logits::Full(&mut row), Some(&mask));
    assert_eq!([chosen([1.0, 3.0, 2.0]), chosen([1.0, 2.0, 3.0])], [Ok(1), Ok(0)]);
}

#[test]
fn logprobs_are_the_raw_ones_and_never_below_the_floor() {
    let bias = Arc::new([(1, 100.0)]);
    let params = Params { temperature: 0.5, logit_bias: bias, logprobs: Some(1), ..Params::default() };
    let params = Params { prompt_logprobs: Some(0), ..params };
    let mut sampler = sampler(&[0, 2]);
    let row = [0.75f32.ln(), 0.25f32.ln(), -1e6];
    let scored = sampler.sample(&params, 1, Logits::Full(&mut row.clone()), None).unwrap();
    assert_eq!((scored.token, *scored.logprobs.unwrap()), (2, Logprobs { chosen: -9999.0, rank: 3, top: vec![] }));
    let sampled = sampler.sample(&params, 2, Logits::Full(&mut row.clone()), None).unwrap();
    let logprobs = sampled.logprobs.unwrap();
    assert_eq!((sampled.token, logprobs.rank, logprobs.top[0].0), (1, 2, 0));
    assert!((logprobs.chosen - row[1]).abs() < 1e-6 && (logprobs.top[0].1 - row[0]).abs() < 1e-6);
}

#[test]
fn a_seed_repeats_and_a_position_keeps_its_token() {
    let row = coarse_row(5, 300);
    let seeded = |seed| Params { temperature: 1.0, seed, ..Params::default() };
    let tokens = generate(seeded(1), &row, 30);
    assert_eq!(tokens, generate(seeded(1), &row, 30));
    assert_ne!(tokens, generate(seeded(2), &row, 30));
    let mut resumed = sampler(&[&[0], &tokens[..9]].concat());
    let mut sample = |position, mut row: Vec<f32>| resumed.sample(&seeded(1), position, Logits::Full(&mut row), None);
    assert_eq!(sample(10, row.clone()).unwrap().token, tokens[9]);
    assert_eq!(sample(10, vec![0.0; 300]).unwrap().token, tokens[9]);
    assert!(sample(12, row).is_err());
}
