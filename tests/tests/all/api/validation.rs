//! A request that is wrong is refused by name, and disturbs no other.

use jumar::{Chat, Error, Format, Limits, Message, Prepared, Prompt, Request, Tool, ToolChoice, Truncation};

use super::{builder, endless, shared, with};

#[track_caller]
fn blamed<T: std::fmt::Debug>(result: Result<T, Error>) -> (&'static str, String) {
    match result {
        Err(Error::InvalidRequest { field, message, .. }) => (field, message),
        other => panic!("it should be refused: {other:?}"),
    }
}

fn chat(choice: ToolChoice, tools: &[&str]) -> Prompt {
    let chat = Chat::new([Message::user("a")]).tool_choice(choice);
    tools.iter().fold(chat, |chat, name| chat.tool(Tool::new(*name))).into()
}

#[test]
fn each_bad_value_is_named() {
    type Change = fn(&mut Request);
    let cases: &[(&str, Change)] = &[
        ("temperature", |r| r.sampling.temperature = Some(-1.0)),
        ("temperature", |r| r.sampling.temperature = Some(f32::NAN)),
        ("top_p", |r| r.sampling.top_p = Some(0.0)),
        ("min_p", |r| r.sampling.min_p = Some(1.5)),
        ("repetition_penalty", |r| r.sampling.repetition_penalty = Some(f32::INFINITY)),
        ("presence_penalty", |r| r.sampling.presence_penalty = 3.0),
        ("frequency_penalty", |r| r.sampling.frequency_penalty = -3.0),
        ("logit_bias", |r| r.sampling.logit_bias = vec![(384, 1.0)]),
        ("logit_bias", |r| r.sampling.logit_bias = vec![(1, f32::NAN)]),
        ("allowed_token_ids", |r| r.sampling.allowed_tokens = Some(vec![])),
        ("allowed_token_ids", |r| r.sampling.allowed_tokens = Some(vec![384])),
        ("bad_words", |r| r.sampling.bad_words = vec![String::new()]),
        ("n", |r| r.choices = 0),
        ("n", |r| r.choices = usize::MAX),
        ("n", |r| (r.choices, r.sampling.temperature) = (2, Some(0.0))),
        ("stop", |r| r.stopping.strings = vec![String::new()]),
        ("stop", |r| r.stopping.strings = vec!["a".into(); 257]),
        ("stop", |r| r.stopping.strings = vec!["a".repeat(1025)]),
        ("min_tokens", |r| (r.stopping.min_tokens, r.stopping.max_tokens) = (3, Some(2))),
        ("logprobs", |r| r.logprobs = Some(21)),
        ("prompt_logprobs", |r| r.prompt_logprobs = Some(usize::MAX)),
        ("truncate_prompt_tokens", |r| r.truncation = Some(Truncation::KeepLast(0))),
        ("cache_salt", |r| r.cache_salt = Some(String::new())),
        ("data_parallel_rank", |r| r.replica = Some(1)),
        ("prompt", |r| r.prompt = "".into()),
        ("prompt", |r| r.prompt = vec![384].into()),
        ("messages", |r| r.prompt = Chat::default().into()),
        ("response_format", |r| r.format = Some(Format::Regex("[".into()))),
        ("response_format", |r| r.format = Some(Format::Choice(vec![]))),
        ("tools", |r| r.prompt = chat(ToolChoice::Auto, &[""])),
        ("tool_choice", |r| r.prompt = chat(ToolChoice::Required, &[])),
        ("tool_choice", |r| r.prompt = chat(ToolChoice::Function("g".into()), &["f"])),
    ];
    for (expected, change) in cases {
        let (field, message) = blamed(shared().prepare(with(Request::new("a"), change)));
        assert!(field == *expected && message.contains(expected), "{expected}: {field}: {message}");
    }
}

#[test]
fn a_request_that_overruns_the_context_is_told_both_counts() {
    assert_eq!(shared().prepare(vec![1; 2040]).unwrap().max_tokens(), 8);
    assert_eq!(shared().prepare(Request::new(vec![1; 2040]).max_tokens(usize::MAX)).unwrap().max_tokens(), 8);
    for (request, count) in
        [(Request::new(vec![1; 2048]), "2048 tokens, which"), (Request::new("a".repeat(20 << 20)), "at least")]
    {
        let (_, message) = blamed(shared().prepare(request));
        assert!(message.contains("maximum context length is 2048 tokens") && message.contains(count), "{message}");
    }
}

#[test]
fn limits_can_be_set_and_hold_over_a_whole_submission() {
    let mut limits = Limits::default();
    limits.prompts = 2;
    limits.choices = 3;
    limits.prompt_bytes = 4;
    limits.logprobs = usize::MAX;
    let engine = builder("qwen3", |_| {}).limits(limits).build().unwrap();
    let prepared = |choices| engine.prepare(endless("a", 1).choices(choices).logprobs(usize::MAX)).unwrap();
    assert_eq!(blamed(engine.submit([])).0, "prompt");
    assert_eq!(blamed(engine.submit([1, 1, 1].map(prepared))).0, "prompt");
    assert_eq!(blamed(engine.submit([2, 2].map(prepared))).0, "n");
    assert_eq!(blamed(engine.tokenize("abcde")).0, "prompt");
    assert_eq!(blamed(shared().submit([prepared(1)])).0, "prompt");
    let response = engine.submit([1, 2].map(prepared)).unwrap().wait().unwrap();
    let top = &response.choices[2].tokens[0].logprobs.as_ref().unwrap().top;
    assert!(top.len() == 384 && (top.iter().map(|(_, logprob)| logprob.exp()).sum::<f32>() - 1.0).abs() < 1e-4);
}

#[test]
fn a_request_that_leaves_no_token_to_choose_fails_alone() {
    let other = shared().generate(endless("a", 50)).unwrap();
    let request =
        with(Request::new("a").format(Format::Regex("a".into())), |r| r.sampling.bad_words = vec!["a".into()]);
    assert!(matches!(
        shared().generate(request).unwrap().wait(),
        Err(Error::InvalidRequest { field: "bad_words", .. })
    ));
    assert_eq!(other.wait().unwrap().usage.completion_tokens, 50);
}

#[test]
fn a_batch_shares_its_options_and_a_cancelled_one_is_not_prepared() {
    // Each word has two spellings, of a token for each byte.
    let request = with(endless("", 1), |r| r.sampling.bad_words = vec!["\u{1}".repeat(1000); 16]);
    let prompts = || ["a", "b", "c"].map(Prompt::from);
    let memory: usize = shared().prepare_batch(&request, prompts()).unwrap().iter().map(Prepared::memory).sum();
    assert!((100_000..200_000).contains(&memory), "{memory}");
    request.cancellation.cancel();
    assert!(matches!(shared().prepare_batch(&request, prompts()), Err(Error::Generation(_))));
    assert!(matches!(shared().tokenize(request), Err(Error::Generation(_))));
}

#[test]
fn text_that_cannot_be_tokenised_in_parts_is_limited() {
    assert!(blamed(shared().tokenize("a".repeat(600_000))).1.contains("in parts"));
}
