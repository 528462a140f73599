//! Every reply here is parsed whole, cut in two at every position, and a character at a time.

use serde_json::{Value, json};

use super::*;
use crate::{Choice, Event, Tool};

fn parse<'a>(syntax: &Syntax, pieces: impl IntoIterator<Item = &'a str>) -> Choice {
    let (mut parser, mut choice) = (Parser::new(syntax.clone()), Choice::empty());
    for piece in pieces.into_iter().map(Some).chain([None]) {
        let mut delta = Delta::default();
        match piece {
            Some(piece) => parser.push(piece, &mut delta),
            None => parser.finish(&mut delta),
        }
        let last = delta.tool_calls.last().map(|call| call.index + 1);
        choice.add(Event::Delta(delta));
        assert!(last.is_none_or(|calls| calls == choice.tool_calls.len()));
    }
    choice
}

fn parse_every_way(syntax: &Syntax, reply: &str) -> Choice {
    let whole = parse(syntax, [reply]);
    for (at, _) in reply.char_indices() {
        assert_eq!(parse(syntax, [&reply[..at], &reply[at..]]), whole, "{reply:?} cut at {at}");
    }
    assert_eq!(parse(syntax, reply.split_inclusive(|_| true)), whole, "{reply:?}");
    whole
}

#[track_caller]
fn check(syntax: &Syntax, reply: &str, reasoning: &str, text: &str, calls: &[(&str, &str)]) {
    let choice = parse_every_way(syntax, reply);
    let found: Vec<_> = choice.tool_calls.iter().map(|call| (&*call.name, &*call.arguments)).collect();
    assert_eq!((&*choice.reasoning, &*choice.text, &*found), (reasoning, text, calls));
}

fn hermes() -> Syntax {
    Syntax { thoughts: Thoughts::Maybe, calls: Some(CallSyntax::Json), ..Syntax::default() }
}

fn xml() -> Syntax {
    let properties = json!({
        "s": {"type": "string"}, "n": {"type": "integer"}, "b": {"type": "boolean"}, "o": {"$ref": "#/$defs/o"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "e": {"enum": ["1", "2"]},
    });
    let tools = [Tool::new("f").parameters(json!({"properties": properties}))];
    Syntax { calls: Some(CallSyntax::Xml(Arc::new(Signatures::new(&tools)))), ..hermes() }
}

#[test]
fn thoughts_are_told_from_text_by_the_prompt_and_the_opening() {
    let maybe = Syntax { thoughts: Thoughts::Maybe, ..Syntax::default() };
    check(&maybe, "\n<think>\na<b</think>\n\nc</think>d", "\na<b", "\n\ncd", &[]);
    check(&maybe, " <thin king <think>a</think>", "", " <thin king <think>a</think>", &[]);
    check(&maybe, "<think>cut <tool_call> </thi", "cut <tool_call> </thi", "", &[]);
    check(&maybe, "<thi", "", "<thi", &[]);
    check(&Syntax { verbatim: true, ..maybe }, "<think></think>\"</think>\"", "", "\"</think>\"", &[]);
    let begun = Syntax { thoughts: Thoughts::Begun, ..Syntax::default() };
    check(&begun, "a</think>b", "a", "b", &[]);
    check(&begun, "</think>b", "", "b", &[]);
    check(&begun, "<think>a</think>b", "a", "b", &[]);
    check(&Syntax::default(), "<think>a</think><tool_call>", "", "<think>a</think><tool_call>", &[]);
}

#[test]
fn json_calls_are_recovered_block_by_block() {
    let call = |body: &str| format!("<tool_call>\n{body}\n</tool_call>");
    let (f, empty) = (call(r#"{"name": "f", "arguments": {"a": 1}}"#), call(r#"{"name": "g"}"#));
    let both = [("f", r#"{"a": 1}"#), ("g", "{}")];
    check(&hermes(), &format!("Hi\n{f}\n{empty}\n Bye"), "", "Hi\nBye", &both);
    check(&Syntax { single_call: true, ..hermes() }, &format!("{f}\n{empty}"), "", "", &both[..1]);
    check(&hermes(), &format!("<think>a{f}</think>"), "a", "", &both[..1]);
    for body in [
        r#"{"arguments": {"a": 1}, "id": 7, "name": "\u0066"}"#,
        r#"{"name": "f", "arguments": "{\"a\": 1}"}"#,
        r#"{"name":"f","parameters":{"a": 1},"arguments":{}}}"#,
        r#"{"name": "f", "arguments": {"a": 1}"#,
    ] {
        check(&hermes(), &call(body), "", "", &both[..1]);
    }
    check(&hermes(), &call(r#"{"name": "g", "arguments": null}"#), "", "", &both[1..]);
    for broken in [call("no"), call(r#"{"name": 3}"#), call(r#"{"arguments": {}}"#), "<tool_call>".into()] {
        check(&hermes(), &format!("{broken}{f}"), "", &broken, &both[..1]);
    }
    check(&hermes(), &f[..f.len() - 4], "", "", &both[..1]);
    check(&hermes(), r#"<tool_call>{"name": "f", "arguments": {"a"#, "", "", &[("f", r#"{"a"#)]);
    check(&hermes(), r#"<tool_call>{"name": "f"#, "", r#"<tool_call>{"name": "f"#, &[]);
}

#[test]
fn xml_values_take_their_types_from_the_schema() {
    for (key, value, expected) in [
        ("s", "12", r#""12""#),
        ("s", "\n a\"\\\n", r#""\n a\"\\\n""#),
        ("s", "", r#""""#),
        ("n", "12", "12"),
        ("n", "many", r#""many""#),
        ("b", "True", "true"),
        ("o", r#"{"k": [1]}"#, r#"{"k": [1]}"#),
        ("maybe", "12", r#""12""#),
        ("maybe", "None", "null"),
        ("e", "1", r#""1""#),
        ("unknown", "1", r#""1""#),
    ] {
        let reply =
            format!("<tool_call>\n<function=f>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>");
        check(&xml(), &reply, "", "", &[("f", &format!(r#"{{"{key}": {expected}}}"#))]);
    }
}

#[test]
fn xml_calls_are_forgiven_a_missing_tag() {
    let one = [("f", r#"{"s": "a", "n": 1}"#)];
    let start = "<function=f><parameter=s>a</parameter> <parameter=n>1";
    for end in ["</parameter></function>", "</parameter>", "</parameter></tool_call>\n", "\n</function>\n</tool_call>"]
    {
        check(&xml(), &format!("<tool_call>{start}{end}"), "", "", &one);
        check(&xml(), &format!("So {start}{end}"), "", "So ", &one);
    }
    check(
        &xml(),
        "<tool_call><function=g></function></tool_call> <function=g></tool_call>x",
        "",
        "x",
        &[("g", "{}"); 2],
    );
    check(&xml(), "<tool_call>\nno</tool_call><function=\n", "", "<tool_call>\nno</tool_call><function=\n", &[]);
    check(&xml(), "<function=f><parameter=s>cut <", "", "", &[("f", r#"{"s": "cut <"#)]);
}

const FRAGMENTS: [&str; 18] = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<function=f>",
    "<parameter=s>",
    "</parameter>x",
    "</function>x",
    "{",
    "}",
    "\"",
    "\\",
    "\n",
    "<",
    "北",
    "\"name\": \"f\"",
    "\"arguments\": ",
    "\u{1}",
];

fn jumble(rng: &mut fastrand::Rng) -> String {
    (0..rng.usize(..12)).map(|_| FRAGMENTS[rng.usize(..FRAGMENTS.len())]).collect()
}

#[test]
fn tags_braces_and_escapes_inside_an_argument_stay_there() {
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..100 {
        let value = jumble(&mut rng);
        let arguments = json!({"s": value});
        let in_json = format!(r#"{{"name": "f", "arguments": {arguments}}}"#);
        let in_xml = format!("<function=f>\n<parameter=s>\n{value}\n</parameter>\n</function>");
        for (syntax, body) in [(hermes(), in_json), (xml(), in_xml)] {
            let choice = parse_every_way(&syntax, &format!("<think>a</think><tool_call>\n{body}\n</tool_call>"));
            assert_eq!((&*choice.reasoning, &*choice.text, choice.tool_calls.len()), ("a", "", 1), "{body}");
            assert_eq!(serde_json::from_str::<Value>(&choice.tool_calls[0].arguments).unwrap(), arguments);
        }
    }
}

#[test]
fn any_jumble_of_tags_parses_the_same_however_it_is_cut() {
    let mut rng = fastrand::Rng::with_seed(4);
    for _ in 0..300 {
        let reply = jumble(&mut rng);
        parse_every_way(&hermes(), &reply);
        parse_every_way(&xml(), &reply);
    }
}
