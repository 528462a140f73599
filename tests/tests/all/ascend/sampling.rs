//! The device's sampling against the host's, on a model whose logits are the rows of a table.

use std::iter::zip;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use jumar_devices::ascend::Options;
use jumar_devices::conformance::Rig;
use jumar_devices::reference::MemoryWeights;
use jumar_devices::sampling::{Logits, Mask, MaskInbox, Params, Sampler, Samplers, Sampling, SpanMasks, Tokens};
use jumar_devices::*;
use jumar_tests::emulator::{Counters, SOCS};

use super::ops::backend;
use super::{on, on_every_family};

on_every_family!(draws_follow_the_hosts_distribution, any_mixture_of_rules_gives_the_hosts_tokens);

/// Above the number of candidates, and no multiple of a mask's word.
const VOCABULARY: usize = 300;
/// The logits have padding, whose numbers must never be chosen.
const WIDTH: usize = 304;
/// More than one slice of either kind.
const ROWS: usize = 80;

type Row = [f32; VOCABULARY];

/// A device on which the logits after a token are that token's row of the table.
struct Table {
    rig: Rig,
    rows: Vec<Row>,
}

impl Table {
    fn new(rows: Vec<Row>, sampling: Option<bool>) -> Self {
        let mut graph = Graph::new(Rope::new(Vec::new()), DType::F16);
        let tensor = Tensor::whole("logits", Role::Table, [rows.len(), WIDTH]);
        let padded: Vec<f32> = rows.iter().flat_map(|row| [&row[..], &[99.0; WIDTH - VOCABULARY]].concat()).collect();
        let mut source = MemoryWeights::default();
        source.insert(tensor.name.clone(), Slab::from_f32(&padded, WIDTH, DType::F16));
        let table = graph.add_weight(Weight { name: "logits", parts: vec![tensor], matrices: 1 });
        let [x, value] = [Rows::TOKENS, Rows::OUTPUTS].map(|rows| graph.add_value(Value::floats("x", rows, WIDTH)));
        let ops = [Op::Embed { table, first_token: 0, out: x }, Op::Select { x, out: value }];
        graph.nodes.extend(ops.map(|op| Node::new(op, None)));
        graph.results.push(GraphResult::Logits(LogitRows { value, vocabulary: VOCABULARY }));

        let ascend = backend(Options { sampling, chained: true, ..Options::default() }, &Topology::SINGLE);
        let max_extent = Extent { rows: ROWS, outputs: ROWS };
        let plans = vec![Plan::sequential("logits", &graph, max_extent, ascend.capabilities())];
        let program = Program::new(&graph, plans, max_extent, ROWS);
        let device = ascend.open(Rank::default(), &Notices::new(Duration::ZERO)).unwrap();
        Self { rig: Rig::new(device, program, &source, 64, 1).unwrap(), rows }
    }

    fn run(&mut self, step: &Step) -> Vec<SpanOutput> {
        let shape = Shape { plan: PlanId(0), rows: step.tokens.len(), decode: step.tokens.len() == step.spans.len() };
        self.rig.run(step.clone(), shape, None).unwrap().spans
    }

    /// Runs the first step of sequences that each have a prompt of one token.
    fn first_step(&mut self, sequences: impl IntoIterator<Item = (TokenId, Params)>) -> Vec<SpanOutput> {
        let mut step = Step::default();
        for (index, (token, params)) in sequences.into_iter().enumerate() {
            push(&mut step, &[token], 0, Sampling::start(index, [token], params));
        }
        self.run(&step)
    }
}

fn push(step: &mut Step, tokens: &[TokenId], position: usize, sampling: Sampling) {
    let rows = step.tokens.len()..step.tokens.len() + tokens.len();
    step.tokens.extend(tokens);
    step.blocks = vec![BlockId(0)];
    let state = SpanState::default();
    step.spans.push(Span { state, outputs: tokens.len(), ..Span::plain(rows, position, 0..1, sampling) });
}

fn token(output: &SpanOutput) -> TokenId {
    output.as_ref().unwrap().sampled()[0].token
}

fn on_the_host(row: &Row, params: &Params) -> TokenId {
    Sampler::new(Tokens::new([0].into())).sample(params, 1, Logits::Full(&mut row.clone()), None).unwrap().token
}

/// Multiples of an eighth, so that many tie.
fn random_row(rng: &mut Rng) -> Row {
    std::array::from_fn(|_| (rng.i32(-12..=12) + rng.i32(-12..=12)) as f32 / 8.0)
}

/// The two sides draw with different seeds. Tokens are counted in bins by their rank, the later bins wider.
fn draws_follow_the_hosts_distribution(_: &str) {
    const BIN_ENDS: [usize; 12] = [1, 2, 4, 7, 12, 20, 40, 70, 128, 170, 220, VOCABULARY];
    const DRAWS: usize = 15 * ROWS;
    const HOST_DRAWS: usize = 4 * DRAWS;
    /// With 11 degrees of freedom, chance exceeds this once in 10,000 times.
    const CHI_SQUARED: f64 = 37.4;

    let row = random_row(&mut Rng::with_seed(1));
    let mut ranked: Vec<TokenId> = (0..VOCABULARY as TokenId).collect();
    ranked.sort_by(|&a, &b| row[b as usize].total_cmp(&row[a as usize]));
    let rank = |token| ranked.iter().position(|&other| other == token).unwrap();
    let count = |tokens: &[TokenId]| {
        let mut bins = [0.0; BIN_ENDS.len()];
        for &token in tokens {
            bins[BIN_ENDS.partition_point(|&end| end <= rank(token))] += 1.0;
        }
        bins
    };

    let mut table = Table::new(vec![row], Some(true));
    let plain = Params { temperature: 1.0, ..Params::default() };
    for params in [
        Params { temperature: 1.5, ..plain.clone() },
        Params { top_p: 0.9, ..plain.clone() },
        Params { min_p: 0.1, temperature: 0.8, ..plain.clone() },
        Params { top_k: 20, top_p: 0.8, temperature: 0.6, ..plain.clone() },
        Params { top_k: 90, ..plain },
    ] {
        let seeded = |seed: usize| Params { seed: seed as u64, ..params.clone() };
        let bytes = Counters::open().bytes_to_host();
        let steps = (0..DRAWS).step_by(ROWS).map(|first| (first..first + ROWS).map(|seed| (0, seeded(seed))));
        let device: Vec<_> = steps.flat_map(|step| table.first_step(step)).map(|output| token(&output)).collect();
        assert!(Counters::open().bytes_to_host() - bytes < 100 * DRAWS as u64, "the host drew for {params:?}");
        let host: Vec<_> = (DRAWS..DRAWS + HOST_DRAWS).map(|seed| on_the_host(&row, &seeded(seed))).collect();

        let ratio = (HOST_DRAWS / DRAWS) as f64;
        let bins = zip(count(&device), count(&host)).filter(|(ours, theirs)| ours + theirs > 0.0);
        let distance: f64 =
            bins.map(|(ours, theirs)| (ratio * ours - theirs).powi(2) / (ratio * (ours + theirs))).sum();
        assert!(distance < CHI_SQUARED, "{distance} with {params:?}: {:?} for {:?}", count(&device), count(&host));
        let last_rank = |tokens: &[TokenId]| tokens.iter().map(|&token| rank(token)).max();
        assert!(last_rank(&device) <= last_rank(&host), "a token that {params:?} excludes was drawn");
    }
}

/// With a top-k, the host and the device use the seed in the same way.
fn random_params(rng: &mut Rng) -> Params {
    let tokens = |rng: &mut Rng, most: usize| -> Vec<TokenId> {
        let mut tokens = rng.choose_multiple(0..VOCABULARY as TokenId, most);
        tokens.sort_unstable();
        tokens
    };
    let sometimes = |rng: &mut Rng, usual: f32, other: f32| if rng.u8(..3) == 0 { other } else { usual };
    let allowed = tokens(rng, 4);
    let stops = if rng.bool() { allowed.clone() } else { tokens(rng, 100) };
    let words = [vec![allowed[0]], vec![allowed[1], allowed[2]], vec![allowed[3], allowed[3]]];
    let biased = if rng.u8(..4) == 0 { tokens(rng, 200) } else { Vec::new() };
    Params {
        temperature: sometimes(rng, 0.9, 0.0),
        top_k: rng.choice([1, 5, 40, 64, 65, 400]).unwrap(),
        top_p: sometimes(rng, 1.0, 0.71),
        min_p: sometimes(rng, 0.0, 0.3),
        repetition_penalty: rng.choice([1.0, 1.0, 1.0, 1.3, 0.5, 1e9]).unwrap(),
        presence_penalty: sometimes(rng, 0.0, 1.5),
        frequency_penalty: sometimes(rng, 0.0, -1.0),
        seed: rng.u64(..),
        logit_bias: biased.into_iter().rev().map(|token| (token, rng.i8(-2..3).into())).collect(),
        allowed_tokens: (rng.u8(..3) == 0).then(|| allowed.into()),
        bad_words: words.into_iter().filter(|_| rng.bool()).collect(),
        min_tokens: rng.choice([0, 0, 3]).unwrap(),
        stop_tokens: stops.into(),
        logprobs: rng.choice([None, None, Some(0), Some(3), Some(40)]).unwrap(),
        prompt_logprobs: Some(1),
    }
}

#[track_caller]
fn assert_alike(found: &SpanOutput, wanted: &SpanOutput, params: &Params) {
    let outline = |output: &SpanOutput| {
        let mut sampled = output.clone().map(|answer| answer.sampled().to_vec());
        let mut numbers = Vec::new();
        for logprobs in sampled.iter_mut().flatten().filter_map(|sampled| sampled.logprobs.as_mut()) {
            numbers.push(std::mem::take(&mut logprobs.chosen));
            numbers.extend(logprobs.top.iter_mut().map(|(_, logprob)| std::mem::take(logprob)));
        }
        (sampled, numbers)
    };
    let [found, wanted] = [found, wanted].map(outline);
    assert_eq!(found.0, wanted.0, "{params:?}");
    assert!(zip(&found.1, &wanted.1).all(|(a, b)| (a - b).abs() < 1e-4), "{found:?} for {wanted:?}");
}

/// Scored prompts, then steps with drafts, and with masks that come, stay away or have an exception.
fn any_mixture_of_rules_gives_the_hosts_tokens(soc: &str) {
    const SEQUENCES: usize = ROWS / 3;
    let mut rng = Rng::with_seed(soc.len() as u64);
    let mut table = Table::new((0..VOCABULARY).map(|_| random_row(&mut rng)).collect(), Some(true));
    let mut host = Samplers::default();
    let (to_host, mut inbox) = MaskInbox::open();
    let mut sequences: Vec<(Vec<TokenId>, Sampling)> = Vec::new();
    let mut accepted_drafts = 0;

    for number in 0..24 {
        if number % 6 == 0 {
            let start = |index| {
                let prompt = vec![rng.u32(..300), rng.u32(..300)];
                let sampling = Sampling::start(index, prompt.clone(), random_params(&mut rng));
                (prompt, Sampling { masked: rng.u8(..4) == 0, ..sampling })
            };
            sequences = (0..SEQUENCES).map(start).collect();
        }
        let mut step = Step { number, ..Step::default() };
        for (span, (tokens, sampling)) in sequences.iter_mut().enumerate() {
            let position = if sampling.history.is_some() { 0 } else { tokens.len() - 1 };
            let guesses = sampling.params.allowed_tokens.clone().unwrap_or(Arc::new([7]));
            let drafts = (0..rng.usize(..=3 + position - tokens.len())).map(|_| *rng.choice(guesses.iter()).unwrap());
            let rows: Vec<_> = tokens[position..].iter().copied().chain(drafts).collect();
            push(&mut step, &rows, position, sampling.clone());
            sampling.history = None;
            if sampling.masked {
                let count = rng.usize(..4);
                let mask = |_| Mask {
                    bits: (0..9).map(|_| rng.u32(..)).collect(),
                    exception: (rng.u8(..4) == 0).then(|| rng.u32(..300)),
                };
                let masks = SpanMasks { step: number, span, masks: (0..count).map(mask).collect() };
                to_host.send(masks.clone()).unwrap();
                table.rig.send_masks(masks).unwrap();
            }
        }

        host.begin(&step);
        let mut logits: Vec<Row> = step.tokens.iter().map(|&token| table.rows[token as usize]).collect();
        let wanted = host.sample_all(&step, &inbox.take(&step), logits.iter_mut().map(|row| &mut row[..]));
        for (span, (found, wanted)) in zip(table.run(&step), wanted).enumerate() {
            let (tokens, sampling) = &mut sequences[span];
            assert_alike(&found, &wanted, &sampling.params);
            let Ok(answer) = wanted else {
                sampling.history = Some(Tokens::new(tokens[..2].into()));
                tokens.truncate(2);
                continue;
            };
            let scored = tokens.len() - 1 - step.spans[span].position;
            tokens.extend(answer.sampled()[scored..].iter().map(|sampled| sampled.token));
            accepted_drafts += answer.sampled()[scored..].len().saturating_sub(1);
        }
    }
    assert!(accepted_drafts > 10, "only {accepted_drafts} drafts were accepted");
}

#[test]
fn a_seed_gives_the_same_token_in_any_company() {
    on(SOCS[0], || {
        let mut rng = Rng::with_seed(2);
        let mut table = Table::new((0..8).map(|_| random_row(&mut rng)).collect(), Some(true));
        let sequence = |index: usize| {
            let params = Params { top_k: [0, 20][index % 2], allowed_tokens: None, ..random_params(&mut rng) };
            (index as TokenId % 8, params)
        };
        let mut sequences: Vec<_> = (0..ROWS).map(sequence).collect();
        let together = table.first_step(sequences.clone());
        for (sequence, wanted) in zip(&sequences, &together).take(12) {
            assert_eq!(&table.first_step([sequence.clone()])[0], wanted);
        }
        sequences.reverse();
        assert!(table.first_step(sequences).iter().rev().eq(&together));
    });
}

#[test]
fn a_row_with_more_ties_than_candidates_is_sorted_whole_at_its_second_try() {
    on(SOCS[0], || {
        let row = std::array::from_fn(|token| if token >= 20 { 1.0 } else { 0.0 });
        let mut table = Table::new(vec![row], Some(true));
        let mut step = Step::default();
        for seed in 0..8 {
            let params = Params { temperature: seed.min(1) as f32, top_k: 2, seed, ..Params::default() };
            push(&mut step, &[0], 0, Sampling::start(seed as usize, [0], params));
        }
        assert!(table.run(&step).iter().all(|output| output.as_ref().unwrap().sampled().is_empty()));

        // The histories are sent again, as after a preemption.
        let tokens: Vec<_> = table.run(&step).iter().map(token).collect();
        let wanted: Vec<_> = step.spans.iter().map(|span| on_the_host(&row, &span.sampling.params)).collect();
        assert_eq!(tokens, wanted);
        assert!(tokens[0] == 20 && tokens.iter().any(|&token| token > 148), "{tokens:?}");
    });
}

#[test]
fn an_overflow_fails_its_own_sequence_and_no_other() {
    on(SOCS[3], || {
        let mut rows = vec![std::array::from_fn(|token| token as f32); 4];
        rows[1][9] = f32::NAN;
        rows[2][9] = f32::INFINITY;
        rows[3][9] = f32::NEG_INFINITY;
        for on_the_device in [true, false] {
            let mut table = Table::new(rows.clone(), Some(on_the_device));
            for (temperature, logprobs) in [(0.0, None), (1e-3, Some(0)), (1e-44, Some(99))] {
                let params = Params { temperature, logprobs, ..Params::default() };
                let outputs = table.first_step((0..4).map(|row| (row, params.clone())));
                assert_eq!(token(&outputs[0]), 299);
                let names_the_cause = |error: &sampling::SampleError| error.to_string().contains("float16");
                assert!(outputs[1..].iter().all(|output| output.as_ref().is_err_and(names_the_cause)), "{outputs:?}");
            }
        }
    });
}
