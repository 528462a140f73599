//! Where a reply ends, and the parts into which it is split.

use jumar::{Chat, Event, Finish, Format, Message, Request, TokenId, Tool, ToolChoice, Truncation};
use serde_json::{Value, json};

use super::{endless, ids, reply, shared, with};

fn id(spelling: &str) -> TokenId {
    shared().tokenizer().id(spelling).unwrap()
}

/// A request whose reply is `text`, in whichever tokens the model likes.
fn recite(text: &str) -> Request {
    Request::new("a").seed(1).format(Format::Choice(vec![text.into()]))
}

/// A chat whose prompt is `prompt`, and whose reply is these distinct tokens: each is the likeliest until it is spent.
fn scripted(prompt: &str, tokens: &[&str]) -> Request {
    let mut chat = Chat::new([Message::user(prompt)]);
    chat.template = Some("{{ messages[0].content }}".into());
    with(Request::new(chat).temperature(0.0).max_tokens(tokens.len()), |request| {
        request.sampling.logit_bias =
            (0..).zip(tokens).map(|(n, token)| (id(token), 100.0 - 20.0 * n as f32)).collect();
        request.sampling.repetition_penalty = Some(1e4);
    })
}

#[test]
fn characters_that_span_tokens_are_never_split() {
    let text = "你好 👩‍🚀 naïve";
    let events: Vec<Event> = shared().generate(recite(text)).unwrap().into_iter().map(Result::unwrap).collect();
    assert_eq!(events.iter().map(Event::text).collect::<String>(), text);
    let choice = reply(shared(), recite(text));
    let tokens = ids(&choice);
    let bytes = tokens[..tokens.len() - 1].iter().flat_map(|&token| shared().tokenizer().bytes(token));
    assert!(bytes.eq(text.as_bytes()) && tokens.len() > text.chars().count());
}

#[test]
fn a_stop_string_ends_the_reply_inside_a_token() {
    let request = recite("one two three four").stop("four").stop("ee fo");
    let choice = reply(shared(), request.clone());
    assert_eq!((&*choice.text, choice.finish), ("one two thr", Finish::StopString("ee fo".into())));
    assert_eq!(reply(shared(), with(request, |r| r.stopping.include_stop = true)).text, "one two three fo");
    assert_eq!(reply(shared(), recite("one two").stop("two!")).text, "one two");
}

#[test]
fn stop_tokens_are_counted_but_not_shown() {
    let ended = |token: &str, change: fn(&mut Request)| {
        let choice = reply(shared(), with(scripted("x", &["a", token, "b"]), change));
        (choice.text, choice.tokens.len(), choice.finish)
    };
    assert_eq!(ended("<|im_end|>", |_| {}), ("a".into(), 2, Finish::End));
    assert_eq!(ended("<|endoftext|>", |_| {}), ("a".into(), 2, Finish::StopToken(id("<|endoftext|>"))));
    assert_eq!(ended("<|im_end|>", |r| r.stopping.ignore_eos = true), ("ab".into(), 3, Finish::Length));
    assert_eq!(ended("<|im_end|>", |r| r.stopping.min_tokens = 2), ("ab".into(), 3, Finish::End));
    assert_eq!(ended("<|im_start|>", |r| r.skip_special_tokens = false).0, "a<|im_start|>b");
    assert_eq!(ended("c", |r| r.stopping.tokens = vec![id("c")]), ("a".into(), 2, Finish::StopToken(id("c"))));
    assert_eq!(ended("c", |r| (r.stopping.tokens, r.stopping.include_stop) = (vec![id("c")], true)).0, "ac");
    assert!(ended("c", |r| r.sampling.bad_words = vec!["c".into()]).0.starts_with("ab"));
}

#[test]
fn the_prompt_and_the_first_token_decide_whether_a_reply_has_thoughts() {
    let parts = |prompt, tokens: &[&str]| {
        let response = shared().generate(scripted(prompt, tokens)).unwrap().wait().unwrap();
        (response.choices[0].reasoning.clone(), response.text().to_owned(), response.usage.reasoning_tokens)
    };
    assert_eq!(parts("x", &["<think>", "a", "</think>", "b"]), ("a".into(), "b".into(), 3));
    assert_eq!(parts("x", &["<think>", "a"]), ("a".into(), "".into(), 2));
    assert_eq!(parts("x", &["a", "b"]), ("".into(), "ab".into(), 0));
    assert_eq!(parts("x<think>\n", &["a", "</think>", "b"]), ("a".into(), "b".into(), 2));
    assert_eq!(parts("x</think>\n\n", &["<think>", "a"]), ("".into(), "<think>a".into(), 0));
}

#[test]
fn a_schema_binds_every_choice_after_its_thoughts() {
    let schema = json!({"properties": {"colour": {"enum": ["red", "blue"]}}, "required": ["colour"], "type": "object", "additionalProperties": false});
    let request = scripted("x<think>", &["a", "</think>"]).temperature(1.0).seed(5).choices(3).max_tokens(200);
    for choice in shared().generate(request.format(Format::JsonSchema(schema))).unwrap().wait().unwrap().choices {
        let value: Value = serde_json::from_str(&choice.text).unwrap();
        assert!(choice.reasoning == "a" && (value == json!({"colour": "red"}) || value == json!({"colour": "blue"})));
    }
}

#[test]
fn a_forced_call_can_be_answered_in_the_next_turn() {
    let schema = json!({"properties": {"city": {"const": "北京 </tool_call>"}}, "required": ["city"], "additionalProperties": false});
    let mut chat = Chat::new([Message::user("Weather?")])
        .tool(Tool::new("time"))
        .tool(Tool::new("weather").parameters(schema))
        .tool_choice(ToolChoice::Function("weather".into()))
        .template_argument("enable_thinking", false);
    let choice = reply(shared(), Request::new(chat.clone()).seed(1));
    let [call] = &choice.tool_calls[..] else { panic!("{choice:?}") };
    assert_eq!((&*choice.text, &*call.name), ("", "weather"));
    assert_eq!(serde_json::from_str::<Value>(&call.arguments).unwrap(), json!({"city": "北京 </tool_call>"}));

    chat.messages.extend([choice.into(), Message::tool("snow")]);
    let prompt = shared().tokenizer().decode(&shared().tokenize(chat).unwrap(), false);
    assert!(prompt.contains(r#"{"name": "weather", "arguments": {"city": "北京 </tool_call>"}}"#), "{prompt}");
}

#[test]
fn truncation_keeps_the_end_that_was_asked_for() {
    let kept = |truncation| {
        let request =
            with(endless((0..3000).map(|n| n % 300).collect::<Vec<_>>(), 48), |r| r.truncation = Some(truncation));
        shared().prepare(request).unwrap().prompt_tokens().to_vec()
    };
    assert_eq!(kept(Truncation::KeepFirst(2)), [0, 1]);
    assert_eq!(kept(Truncation::KeepLast(2)), [298, 299]);
    assert_eq!(kept(Truncation::KeepLast(usize::MAX)).len(), 2000);
    let generous = with(endless(vec![1; 3000], 9999), |r| r.truncation = Some(Truncation::KeepLast(usize::MAX)));
    assert_eq!(shared().prepare(generous).unwrap().prompt_tokens().len(), 1024);
}

#[test]
fn an_id_beyond_the_tokenizer_is_legal_and_has_no_text() {
    let last = shared().info().vocabulary as TokenId - 1;
    let choice = reply(shared(), with(endless(vec![last], 2), |r| r.sampling.allowed_tokens = Some(vec![last])));
    assert_eq!((ids(&choice), &*choice.text), (vec![last, last], ""));
}
