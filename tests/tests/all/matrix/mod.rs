//! Every feature with every other: an engine with many of them must answer as a plain one does for each request alone.

mod engines;
mod features;
mod parts;

use std::iter::zip;

use jumar::{Chat, Choice, Engine, Format, Message, Picture, Request, Stats, Token, Transfer};
use jumar_tests::emulator::{self, SOCS};
use jumar_tests::fixtures::{self, Expected};

use self::engines::{ADAPTERS, fixtures_of, has_pictures, is_pressed, start};
use self::features::{Case, FEATURES, REFUSED, covering};

/// What decides a reply on any device. The other features may change it only by rounding.
const MEANING: [&str; 5] = ["Family", "Weights", "Adapters", "Grammars", "Sampling"];
/// What decides its bits on a CPU, beside those.
const BITS: [&str; 3] = ["Cache type", "Ranks of a layer", "Replicas"];

const REPLY_TOKENS: usize = 12;

/// Four requests whose replies cross the edge of their second block. Two pairs of them begin alike, and the first and
/// the last differ only in their adapter, their picture and their grammar.
fn requests(case: &Case, engine: &Engine) -> Vec<Request> {
    let request = |index: usize| {
        let mut message = Message::user("");
        if has_pictures(case) {
            let file = ["rgb.png", "alpha.png"][index / 2];
            message =
                message.attach(Picture::from_bytes(std::fs::read(fixtures::path("pictures").join(file)).unwrap()));
        }
        let chat = |digits: usize| {
            let digit = |at: usize| if at + 3 < digits { at * (1 + index % 3) } else { at + index % 3 } % 10;
            Chat::new([message.clone().text(&String::from_iter((0..digits).map(|at| digit(at).to_string())))])
        };
        let digits = 2 * engine.info().block_size - 4 - engine.tokenize(chat(0)).unwrap().len();
        let mut request = Request::new(chat(digits)).max_tokens(REPLY_TOKENS).logprobs(0).seed(index as u64);
        request = request.temperature(if case.has("seeded") { 0.8 } else { 0.0 });
        // Among hundreds of tokens that are about as likely, rounding would change nearly every draw.
        request.sampling.top_k = Some(3);
        request.stopping.ignore_eos = true;
        request.replica = Some(0);
        request.adapter = ADAPTERS.get(index % 4).filter(|_| case.has("adapters")).map(|&name| name.to_owned());
        request.format = (case.has("grammar") && index.is_multiple_of(2)).then(|| Format::Regex("[0-9a-f]{60}".into()));
        request
    };
    (0..4).map(request).collect()
}

fn scoring(request: &Request) -> Request {
    let mut request = request.clone().max_tokens(1);
    request.prompt_logprobs = Some(0);
    request
}

fn together(engine: &Engine, requests: impl IntoIterator<Item = Request>) -> Vec<Choice> {
    let prepared = Vec::from_iter(requests.into_iter().map(|request| engine.prepare(request).unwrap()));
    engine.submit(prepared).unwrap().wait().unwrap().choices
}

/// The replies to requests whose prompts the `giver` has computed.
fn taken_over(engine: &Engine, giver: &Engine, requests: &[Request]) -> Vec<Choice> {
    let handed_over = |request: &Request| {
        let mut request = request.clone();
        request.transfer = Some(Transfer::HandOver);
        let handover = giver.generate(request.clone()).unwrap().wait().unwrap().handover.unwrap();
        request.transfer = Some(Transfer::TakeOver(handover));
        request
    };
    let requests = Vec::from_iter(requests.iter().map(handed_over));
    let running = Vec::from_iter(requests.into_iter().map(|request| engine.generate(request).unwrap()));
    running.into_iter().map(|generation| generation.wait().unwrap().choices.remove(0)).collect()
}

/// For each request: its reply from a cold cache, its reply from a warm one, and the scores of its prompt.
type Replies = Vec<[Vec<Token>; 3]>;

fn in_company(engine: &Engine, giver: Option<&Engine>, requests: &[Request]) -> Replies {
    let cold =
        giver.map_or_else(|| together(engine, requests.iter().cloned()), |giver| taken_over(engine, giver, requests));
    if giver.is_some() {
        // What a peer sent without a proof serves no other request, so the cache is still cold.
        together(engine, requests.iter().cloned());
    }
    let warm = together(engine, requests.iter().cloned());
    let scored = together(engine, requests.iter().map(scoring));
    zip(zip(cold, warm), scored).map(|((a, b), c)| [a.tokens, b.tokens, c.scored_prompt.unwrap()]).collect()
}

fn alone(case: &Case, requests: &[Request]) -> Replies {
    let engine = start(case).unwrap();
    let replies = |request: &Request| {
        let reply = together(&engine, [request.clone()]).remove(0).tokens;
        [reply.clone(), reply, together(&engine, [scoring(request)]).remove(0).scored_prompt.unwrap()]
    };
    requests.iter().map(replies).collect()
}

/// Rounding may turn a reply another way, so two are compared as far as they have the same tokens.
fn assert_close(case: &Case, found: &Replies, wanted: &Replies) {
    let slack = if case.has("floats") && case.has("16-bit cache") { 3.0 } else { 12.0 };
    let bound = slack * Expected::of(fixtures_of(case).0).bf16.median;
    let mut pooled = [Vec::new(), Vec::new(), Vec::new()];
    for (found, wanted) in zip(found, wanted) {
        for (round, errors) in pooled.iter_mut().enumerate() {
            let same = zip(&found[round], &wanted[round]).take_while(|(a, b)| a.id == b.id);
            let distance =
                |(a, b): (&Token, &Token)| Some((a.logprobs.as_ref()?.logprob - b.logprobs.as_ref()?.logprob).abs());
            errors.push(Vec::from_iter(same.filter_map(distance)));
        }
    }
    // A reply is too short to be judged by itself, but a prompt is not.
    let [cold, warm, prompts] = pooled;
    for mut errors in [cold.concat(), warm.concat()].into_iter().chain(prompts) {
        errors.sort_by(f32::total_cmp);
        assert!(errors.len() >= 6 && errors[errors.len() / 2] <= bound, "{case:?}: above {bound}: {errors:?}");
    }
}

/// A feature that never came into play would pass by default.
fn assert_exercised(case: &Case, stats: &Stats) {
    let counts = [
        (case.has("preemption"), stats.preemptions, "preemptions"),
        (case.has("draft head") || case.has("draft model"), stats.draft_tokens, "drafts"),
        (case.has("prefix cache") && !is_pressed(case), stats.prefix_hits, "hits"),
        (case.has("second tier"), stats.tier_hits, "hits in the second tier"),
        (case.has("prefill apart"), stats.peer_hits, "tokens from the other engine"),
        (has_pictures(case), stats.encoded_pictures, "pictures"),
    ];
    for (is_wanted, count, name) in counts {
        assert!(!is_wanted || count > 0, "{case:?} had no {name}");
    }
}

fn check(case: &Case) {
    let engine = start(case).unwrap_or_else(|error| panic!("{case:?}: {error}"));
    let giver = case.has("prefill apart").then(|| start(case).unwrap());
    let requests = requests(case, &engine);
    let found = in_company(&engine, giver.as_ref(), &requests);
    assert_exercised(case, &engine.stats()[0]);
    // An NPU makes other draws of the same seed than a CPU does.
    let draws: &[&str] = if case.has("seeded") { &["Device"] } else { &[] };
    assert_close(case, &found, &alone(&case.keeping(&[&MEANING, draws].concat()), &requests));
    if case.has("CPU") {
        let same_ranks = case.keeping(&[&MEANING[..], &BITS].concat());
        assert!(found == alone(&same_ranks, &requests), "{case:?} changed a bit");
    }
}

/// Runs `body` for each of the cases that have this device, and reports all that fail.
fn on_device(device: &str, cases: Vec<Case>, body: fn(&Case)) {
    let run = || {
        let own = cases.iter().filter(|case| case.has(device));
        let failed = Vec::from_iter(own.filter(|case| std::panic::catch_unwind(|| body(case)).is_err()));
        assert!(failed.is_empty(), "{failed:#?}");
    };
    match FEATURES[0].1[1..].iter().position(|&npu| npu == device) {
        Some(family) => emulator::isolated(&[("SOC", SOCS[family]), ("DEVICES", "16")], run),
        None => run(),
    }
}

macro_rules! on_each_device {
    ($($test:ident $device:literal),*) => {
        mod every_pair {$(
            #[test]
            fn $test() {
                super::on_device($device, super::covering(2, 0), super::check);
            }
        )*}

        mod every_triple {$(
            #[test]
            #[ignore = "it starts several hundred engines"]
            fn $test() {
                super::on_device($device, super::covering(3, 0), super::check);
            }
        )*}
    };
}
on_each_device!(cpu "CPU", a2 "A2", a3 "A3", a950 "950", a310p "310P");

#[test]
fn what_cannot_work_together_is_refused_by_name() {
    let is_refused = |case: &Case| {
        let (_, reason) = REFUSED.iter().find(|(choices, _)| Case::of(choices) == *case).unwrap();
        let refusal = start(case).err().unwrap_or_else(|| panic!("{case:?} started")).to_string();
        assert!(refusal.contains(reason), "{case:?}: {refusal}");
    };
    for device in FEATURES[0].1 {
        on_device(device, REFUSED.iter().map(|(choices, _)| Case::of(choices)).collect(), is_refused);
    }
}
