//! Every reply here is parsed whole, cut in two at every position, and a character at a time.

use serde_json::{Value, json};

use super::*;
use crate::text::TokenizerFiles;
use crate::{Choice, Event, Tool, ToolCall};

/// `cut`: the limit on tokens ended the reply.
fn parse<'a>(syntax: &Syntax, pieces: impl IntoIterator<Item = &'a str>, cut: bool) -> Choice {
    let mut parser = Parser::new(syntax.clone());
    let mut choice = Choice::empty();
    for piece in pieces.into_iter().map(Some).chain([None]) {
        let mut delta = Delta::default();
        match piece {
            Some(piece) => parser.push(piece, &mut delta),
            None => parser.finish(cut, &mut delta),
        }
        let last = delta.tool_calls.last().map(|call| call.index + 1);
        choice.add(Event::Delta(delta));
        assert!(last.is_none_or(|calls| calls == choice.tool_calls.len()));
    }
    choice
}

fn parse_every_way(syntax: &Syntax, reply: &str) -> Choice {
    let whole = parse(syntax, [reply], false);
    for (at, _) in reply.char_indices() {
        assert_eq!(parse(syntax, [&reply[..at], &reply[at..]], false), whole, "{reply:?} cut at {at}");
    }
    assert_eq!(parse(syntax, reply.split_inclusive(|_| true), false), whole, "{reply:?}");
    for call in &whole.tool_calls {
        assert!(
            serde_json::from_str::<Value>(&call.arguments).is_ok_and(|json| json.is_object()),
            "{reply:?}: {call:?}"
        );
    }
    whole
}

#[track_caller]
fn check(syntax: &Syntax, reply: &str, reasoning: &str, text: &str, calls: &[(&str, &str)]) {
    let choice = parse_every_way(syntax, reply);
    let found: Vec<_> = choice.tool_calls.iter().map(|call| (&*call.name, &*call.arguments)).collect();
    assert_eq!((&*choice.reasoning, &*choice.text, &*found), (reasoning, text, calls));
}

/// Demands that a reply stays text, all of it.
#[track_caller]
fn check_text(syntax: &Syntax, reply: &str) {
    check(syntax, reply, "", reply, &[]);
}

fn calling(style: CallStyle) -> Syntax {
    let properties = json!({
        "s": {"type": "string"}, "n": {"type": "integer"}, "b": {"type": "boolean"}, "o": {"$ref": "#/$defs/o"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "e": {"enum": ["1", "2"]},
        "version": {"allOf": [{"$ref": "#/$defs/version"}]}, "later": {"anyOf": [{"$ref": "#/$defs/version"}, {"type": "null"}]},
        "any": {}, "either": {"type": ["string", "integer"]},
    });
    let definitions = json!({"f": {"properties": properties}, "o": {"type": "object"}, "version": {"type": "string"}});
    let tools = [Tool::new("f").parameters(json!({"$ref": "#/$defs/f", "$defs": definitions})), Tool::new("g")];
    Syntax { thoughts: Thoughts::Maybe, calls: Some(CallSyntax::new(style, &tools)), ..Syntax::default() }
}

fn hermes() -> Syntax {
    calling(CallStyle::Hermes)
}

fn xml() -> Syntax {
    calling(CallStyle::Xml)
}

#[test]
fn thoughts_are_told_from_text_by_the_prompt_and_the_opening() {
    let maybe = Syntax { thoughts: Thoughts::Maybe, ..Syntax::default() };
    check(&maybe, "\n<think>\na<b</think>\n\nc</think>d", "\na<b", "\n\nc</think>d", &[]);
    check(&maybe, " <thin king <think>a</think>", "", " <thin king <think>a</think>", &[]);
    check(&maybe, "<think>cut <tool_call> </thi", "cut <tool_call> </thi", "", &[]);
    check(&maybe, "<thi", "", "<thi", &[]);
    let begun = Syntax { thoughts: Thoughts::Begun, ..Syntax::default() };
    check(&begun, "a</think>b", "a", "b", &[]);
    check(&begun, "</think>b", "", "b", &[]);
    check(&begun, "<think>a</think>b", "a", "b", &[]);
    check(&Syntax::default(), "<think>a</think><tool_call>", "", "<think>a</think><tool_call>", &[]);
}

#[test]
fn json_calls_are_recovered_block_by_block() {
    let call = |body: &str| format!("<tool_call>\n{body}\n</tool_call>");
    let f = call(r#"{"name": "f", "arguments": {"a": 1}}"#);
    let empty = call(r#"{"name": "g"}"#);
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
    check(&hermes(), &call(r#"{"name": "f", "arguments": {"a": 1}} {"name": "g"}"#), "", "", &both);
    check_text(&hermes(), r#"<tool_call>{"name": "f"#);
}

#[test]
fn a_call_inside_thoughts_counts_only_if_nothing_else_follows() {
    let call = r#"<tool_call>{"name": "g"}</tool_call>"#;
    let in_xml = "<tool_call><function=g></function></tool_call>";
    for (syntax, call) in [(hermes(), call), (xml(), in_xml)] {
        check(&syntax, &format!("<think>a{call}\n{call}"), "a", "", &[("g", "{}"); 2]);
        check(&syntax, &format!("<think>a{call}\n</think>\n"), "a", "", &[("g", "{}")]);
        check(&syntax, &format!("<think>a{call}</think>\n{call}"), &format!("a{call}"), "\n", &[("g", "{}")]);
        for thoughts in ["Use <tool_call></tool_call> tags.", &format!("Try {call}? No."), "<tool_call>", call] {
            check(&syntax, &format!("<think>{thoughts}</think>Hello."), thoughts, "Hello.", &[]);
        }
        check(&syntax, "<think>a<tool_call>", "a<tool_call>", "", &[]);
    }
}

#[test]
fn a_call_that_the_limit_cuts_stays_a_call_and_one_that_the_model_leaves_is_text() {
    for (syntax, reply, arguments) in [
        (hermes(), r#"<tool_call>{"name": "f", "arguments": {"a"#, r#"{"a"#),
        (xml(), "<function=f><parameter=s>cut <", r#"{"s": "cut <"#),
        (xml(), "<function=f>", "{"),
        (calling(CallStyle::Python), "[f(s='a", r#"{"s": "a"#),
    ] {
        check_text(&syntax, reply);
        assert_eq!(parse(&syntax, [reply], true).tool_calls, [ToolCall::new("f", arguments)]);
    }
}

#[test]
fn arguments_are_mended_where_they_can_mean_only_one_thing() {
    let call = |arguments: &str| format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>");
    for (written, meant) in [
        ("{\"s\": \"\ta\n\"}", r#"{"s": "\ta\n"}"#),
        (r#"{"s": "\d+\.\u12"}"#, r#"{"s": "\\d+\\.\\u12"}"#),
        (r#"{"s": "it\'s \u00e9\/"}"#, r#"{"s": "it's \u00e9\/"}"#),
        (r#"{"a": [1, .5, ], "b": True, "c": None, }"#, r#"{"a": [1, 0.5], "b": true, "c": null}"#),
        (r#"{'s': 'a "b" \x41', 'e': ''}"#, r#"{"s": "a \"b\" A", "e": ""}"#),
        (r#"{"s": "a\nb\nc\n\d\n"}"#, r#"{"s": "a\nb\nc\n\\d\n"}"#),
        (r#""{'a': 1}""#, r#"{"a": 1}"#),
        ("{\"n\": 12345678901234567890123, \"x\": -1.50e+3}", "{\"n\": 12345678901234567890123, \"x\": -1.50e+3}"),
    ] {
        check(&hermes(), &call(written), "", "", &[("f", meant)]);
    }
    for unreadable in [
        r#"{"s": "say "hi""}"#,
        r#"{"s": "C:\new\dir"}"#,
        r#"{"a": 1 "b": 2}"#,
        r#"{"a": NaN}"#,
        r#"{"a": 007}"#,
        r#"{"a": 1+1}"#,
        r#"{"a": [1}"#,
        r#"{"a": {"b": {"c": 1"#,
        r#"{a: 1}"#,
        r#"[1]"#,
        r#""text""#,
        "7",
    ] {
        check_text(&hermes(), &call(unreadable));
    }
    for outside in [r#""city": "Oslo""#, r#""id": 42"#, r#""arguments": {"s": "a"}, "b": true"#] {
        check_text(&hermes(), &format!(r#"<tool_call>{{"name": "f", {outside}}}</tool_call>"#));
    }
}

#[test]
fn llama_calls_are_told_from_answers_in_json() {
    let llama = calling(CallStyle::Llama);
    let f = r#"{"name": "f", "parameters": {"s": "a; b"}}"#;
    let both = [("f", r#"{"s": "a; b"}"#), ("g", "{}")];
    check(
        &llama,
        &format!("<|python_tag|>{f}; {{\"type\": \"function\", \"name\": \"g\", \"arguments\": {{}}}}"),
        "",
        "",
        &both,
    );
    check(&llama, &format!("So<|python_tag|> {f}"), "", "So", &both[..1]);
    check(&llama, "<|python_tag|>print(1)", "", "print(1)", &[]);
    for text in
        [r#"{"name": "f"}"#, r#"{"name": "f", "age": 3}"#, r#"{"name": "Bob", "parameters": {}}"#, &format!("Try {f}")]
    {
        check_text(&llama, text);
    }
}

#[test]
fn pythonic_calls_are_told_from_lists_in_text() {
    let python = calling(CallStyle::Python);
    let reply = r#"[f(s='it\'s', n=-1, o={"k": (1, None,)}, t="""a "b"
c""", e="", p='C:\dir\n',), g()]"#;
    let arguments = r#"{"s": "it's", "n": -1, "o": {"k": [1, null]}, "t": "a \"b\"\nc", "e": "", "p": "C:\\dir\n"}"#;
    check(&python, reply, "", "", &[("f", arguments), ("g", "{}")]);
    check(&python, "<|python_start|>[g( ), ]<|python_end|>", "", "", &[("g", "{}")]);
    for text in ["[1, 2]", "[]", "[a link](b)", "[f(1)]", "[f(s=x)]", "[f(n=1), 2]", "[h(n=1)]", "See [g()]"] {
        check_text(&python, text);
    }
}

#[test]
fn an_answer_under_a_grammar_keeps_the_tags_in_it() {
    let call = r#"<tool_call>{"name": "g"}</tool_call>"#;
    check_text(&Syntax { bound: true, ..hermes() }, &format!("[{call}]"));
    check(&Syntax { bound: true, ..hermes() }, &format!("\n{call}"), "", "\n", &[("g", "{}")]);
}

#[test]
fn only_a_long_call_is_passed_on_before_its_end() {
    let start = |bytes| format!(r#"<tool_call>{{"name": "f", "arguments": {{"s": "{}"#, "a".repeat(bytes));
    for (streams_calls, bytes, broken) in
        [(true, 2000, BrokenCall::Lost), (true, 500, BrokenCall::KeptAsText), (false, 2000, BrokenCall::KeptAsText)]
    {
        let syntax = Syntax { streams_calls, ..hermes() };
        let mut parser = Parser::new(syntax.clone());
        let mut delta = Delta::default();
        parser.push(&start(bytes), &mut delta);
        assert_eq!(delta.tool_calls.is_empty(), broken == BrokenCall::KeptAsText);
        parser.push("\" oops", &mut delta);
        assert_eq!(parser.broken_call, Some(broken));
        let whole = parse(&syntax, format!("{}\"}}}}", start(bytes)).split_inclusive(|_| true), false);
        assert_eq!(whole.tool_calls, [ToolCall::new("f", format!(r#"{{"s": "{}"}}"#, "a".repeat(bytes)))]);
    }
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
        ("o", "{'k': [True]}", r#"{"k": [true]}"#),
        ("version", "2", r#""2""#),
        ("later", "2", r#""2""#),
        ("later", "null", "null"),
        ("any", "2", "2"),
        ("either", "3", "3"),
        ("either", "3.10", r#""3.10""#),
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
    check(&xml(), &format!("{start}\n</tool_call>"), "", "", &one);
    check(
        &xml(),
        &format!("{start}\n</tool_call>\n<tool_call>\n<function=g></function>"),
        "",
        "",
        &[one[0], ("g", "{}")],
    );
    check_text(&xml(), r#"<function=f>{"s": "a"}</function>"#);
}

#[test]
fn one_xml_parameter_never_ends_up_inside_another() {
    let call = |name: &str, body: &str| {
        format!("<tool_call>\n<function={name}>\n<parameter=s>\n{body}\n</parameter>\n</function>")
    };
    for (name, body, arguments) in [
        ("f", "a\n<parameter=n>\n1", r#"{"s": "a", "n": 1}"#),
        ("f", "a<parameter=n>1", r#"{"s": "a", "n": 1}"#),
        ("g", "a\n<parameter=n>\n1", r#"{"s": "a", "n": "1"}"#),
        ("f", "a\n<parameter=other>b", r#"{"s": "a\n<parameter=other>b"}"#),
    ] {
        check(&xml(), &call(name, body), "", "", &[(name, arguments)]);
    }
    for body in ["a\n</parameter>", "a\n</parameter>\n<parameter name=\"n\">\n1"] {
        check_text(&xml(), &call("f", body));
    }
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
    let openings = [
        (hermes(), r#"<tool_call>{"name": "f", "arguments": {"s": "#),
        (xml(), "<function=f>"),
        (calling(CallStyle::Llama), r#"{"name": "f", "parameters": {"#),
        (calling(CallStyle::Python), "[f(s="),
    ];
    for _ in 0..100 {
        let reply = jumble(&mut rng);
        for (syntax, opening) in &openings {
            parse_every_way(syntax, &reply);
            parse_every_way(syntax, &format!("{opening}{reply}\")]}}}}"));
        }
    }
}

/// The reply that a model writes a byte at a time, up to a stop string.
fn stopped(reply: &str, stop: &str) -> Choice {
    let tokenizer = Tokenizer::new(TokenizerFiles::bytes_only()).unwrap();
    let mut reader = Reply::new(Reading {
        syntax: hermes(),
        stops: Stops::new(vec![stop.into()], false, true),
        check: None,
        include_stop: false,
        min_tokens: 0,
        skip_special_tokens: true,
        starts_text: false,
    });
    let mut choice = Choice::empty();
    let tokens = tokenizer.encode(reply, false).unwrap();
    for (place, &id) in tokens.iter().enumerate() {
        let finish = (place + 1 == tokens.len()).then_some(Finish::Length);
        choice.add(Event::Delta(reader.push(&tokenizer, Token { id, logprobs: None }, finish).unwrap()));
        if choice.finish != Finish::Length {
            break;
        }
    }
    choice
}

#[test]
fn a_stop_string_is_for_the_answer_unless_it_names_a_tag() {
    let reply = "<think>a\nb</think>\n\nc b\nd<tool_call>{\"name\": \"f\", \"arguments\": {\"s\": \"z\"}}</tool_call>e";
    for (stop, reasoning, text, calls, fires) in [
        ("b", "a\nb", "\n\nc ", 0, true),
        ("\n", "a\nb", "\n\nc b", 0, true),
        ("a", "a\nb", "\n\nc b\nde", 1, false),
        ("z", "a\nb", "\n\nc b\nde", 1, false),
        ("e!", "a\nb", "\n\nc b\nde", 1, false),
        ("</think>", "a\nb", "", 0, true),
        ("</tool_call>", "a\nb", "\n\nc b\nd", 1, true),
    ] {
        let choice = stopped(reply, stop);
        assert_eq!((&*choice.reasoning, &*choice.text, choice.tool_calls.len()), (reasoning, text, calls), "{stop:?}");
        assert_eq!(choice.finish == Finish::StopString(stop.into()), fires, "{stop:?}");
    }
}
