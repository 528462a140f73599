//! Grammars over a tokenizer with a token for each byte, and a few more.

use std::time::Duration;

use jumar_actors::grammar::Grammar as _;
use serde_json::{Value, json};

use super::*;
use crate::reply::{CallStyle, Thoughts};
use crate::text::TokenizerFiles;
use crate::{Format, Tool};

const END: TokenId = 256;
const THINK: TokenId = 257;
const VOCABULARY: usize = 270;

fn grammars(limits: Limits) -> Grammars {
    let mut files = TokenizerFiles::bytes_only();
    let added =
        json!({"256": {"content": "<end>", "special": true}, "257": {"content": "<think>"}, "258": {"content": ">!"}});
    files.config.insert("added_tokens_decoder".into(), added);
    Grammars::new(Arc::new(Tokenizer::new(files).unwrap()), VOCABULARY, vec![END], limits)
}

fn compile(grammars: &Grammars, source: Source) -> Result<Arc<Grammar>> {
    grammars.compile(source, "response_format", &Cancellation::default())
}

fn of_format(format: &Format, thoughts: Thoughts) -> Source {
    Source { answer: Some(Answer::new(format, usize::MAX).unwrap()), calls: None, thoughts, budget: None }
}

fn of_calls(tools: &[&Tool], style: CallStyle, several: bool) -> Source {
    Source { answer: None, calls: Some(Calls::forced(tools, style, several)), thoughts: Thoughts::Maybe, budget: None }
}

/// Whether a model that wants to write `reply` and end is let to, by a constraint that was rebuilt from its source.
fn allows(source: Source, reply: &str) -> bool {
    let grammars = grammars(Limits::default());
    let text = compile(&grammars, source).unwrap().source().to_owned();
    let mut constraint = grammars.rebuild(&text).unwrap().start().unwrap();
    let mut tokens = grammars.tokenizer.encode(reply, false).unwrap().into_iter().chain([END, END]);
    tokens.all(|token| constraint.mask().unwrap().may_allow(token) && constraint.accept(token).is_ok())
}

#[track_caller]
fn check(format: Format, thoughts: Thoughts, good: &[&str], bad: &[&str]) {
    for reply in good.iter().chain(bad) {
        assert_eq!(allows(of_format(&format, thoughts), reply), good.contains(reply), "{reply:?}");
    }
}

fn refusal(format: Format, limits: Limits) -> String {
    let compiled = Answer::new(&format, limits.grammar_bytes)
        .and_then(|_| compile(&grammars(limits), of_format(&format, Thoughts::Never)));
    compiled.expect_err("it should be refused").to_string()
}

#[test]
fn each_format_allows_its_own_texts_and_no_others() {
    let never = Thoughts::Never;
    check(
        Format::JsonObject,
        never,
        &["{}", "{\n  \"a\": [1, \"北\"]\n}"],
        &["[]", "{", "{} x", "{\n\n\n}", "{\"<end>"],
    );
    let schema = json!({"type": "object", "properties": {"n": {"type": "integer", "maximum": 9}}, "required": ["n"]});
    check(Format::JsonSchema(schema), never, &[r#"{"n": 9}"#], &["{}", r#"{"n": 10}"#]);
    check(Format::Regex(r"^\d{2}/[a-c]+$".into()), never, &["12/abc"], &["12/", "1/a"]);
    check(Format::Choice(vec!["a\"\x7f".into(), "a".into(), "".into()]), never, &["a\"\x7f", "a", ""], &["aa"]);
    check(Format::Grammar("start: \"(\" start \")\" | \"::=\"".into()), never, &["((::=))"], &["(::="]);
}

#[test]
fn one_of_allows_a_text_that_fits_two_of_its_cases() {
    let cases = json!([{"type": "integer", "maximum": 5}, {"type": "integer", "minimum": 3, "maximum": 8}]);
    check(Format::JsonSchema(json!({"oneOf": cases})), Thoughts::Never, &["1", "4", "8"], &["9"]);
}

#[test]
fn a_grammar_is_compiled_once_while_it_is_in_use_and_is_not_kept() {
    let grammars = grammars(Limits::default());
    let compile =
        |pattern: &str, thoughts| compile(&grammars, of_format(&Format::Regex(pattern.into()), thoughts)).unwrap();
    let first = compile("ab", Thoughts::Never);
    assert!(Arc::ptr_eq(&first, &compile("ab", Thoughts::Never)));
    assert!(!Arc::ptr_eq(&first, &compile("ac", Thoughts::Never)));
    assert!(!Arc::ptr_eq(&first, &compile("ab", Thoughts::Begun)));

    let mut rebuilt = grammars.rebuild(&first.text).unwrap().start().unwrap();
    assert_eq!(Arc::strong_count(&first), 2);
    rebuilt.accept(b'a'.into()).unwrap();
    assert!(first.clone().start().unwrap().accept(b'a'.into()).is_ok(), "each reply starts from the first state");

    let gone = Arc::downgrade(&first);
    drop((first, rebuilt));
    assert!(gone.upgrade().is_none());
}

#[test]
fn gbnf_means_what_it_means_elsewhere() {
    let sums = "# sums\r\nroot ::= term (ws \"+\" ws term)*\r\nterm ::= big-Number # so\n | \"(\" root \")\"\n\
                big-Number ::= [-0-9]{1,3}\nws ::= | \" \"";
    check(Format::Grammar(sums.into()), Thoughts::Never, &["1 + (-23+4)", "7"], &["1234", "1  + 2", "(1"]);
    let escapes = r##"root ::= [^"\]/\n]+ "\x41\"#" ."##;
    check(Format::Grammar(escapes.into()), Thoughts::Never, &["北aA\"#\n"], &["]A\"#x", "aA\"#"]);
    for (grammar, problem) in [("root ::= a", "`a`"), ("a ::= \"x\"", "`root`"), ("root ::= \"x", "closing")] {
        assert!(refusal(Format::Grammar(grammar.into()), Limits::default()).contains(problem));
    }
}

#[test]
fn a_grammar_starts_after_the_thoughts() {
    let format = || Format::Regex("!?yes".into());
    check(
        format(),
        Thoughts::Maybe,
        &["yes", "<think>no <tool_call> no</think>yes"],
        &["no", "<think>no", "<think></think>no"],
    );
    check(format(), Thoughts::Begun, &["no</think>yes"], &["yes", "no</think>!yes"]);
    check(format(), Thoughts::Never, &["yes"], &["<think></think>yes"]);

    let source = of_format(&Format::Regex(".*".into()), Thoughts::Maybe);
    let mut mask = compile(&grammars(Limits::default()), source).unwrap().start().unwrap().mask().unwrap();
    assert_eq!(mask.exception.take(), Some(THINK));
    assert!(!mask.may_allow(THINK), "thoughts open only as the model's first wish");
}

#[test]
fn thoughts_end_at_their_budget_and_nothing_else_is_bound() {
    let call = "<tool_call>\n{\"a\": \"long\"}</tool_call>";
    for (thoughts, reply, expected) in [
        (Thoughts::Maybe, "no thoughts, and <think> is text here".to_owned(), true),
        (Thoughts::Maybe, "<think>a".into(), true),
        (Thoughts::Maybe, "<think>ab</think>and a long answer".into(), true),
        (Thoughts::Maybe, "\n<think>abc</think><think>in the answer".into(), true),
        (Thoughts::Maybe, "\n<think>abcd</think>".into(), false),
        (Thoughts::Maybe, "<think>abc".into(), false),
        (Thoughts::Begun, "abc</think>x".into(), true),
        (Thoughts::Begun, "ab<</think>x".into(), false),
        (Thoughts::Begun, "abcd</think>x".into(), false),
    ] {
        let source = Source { answer: None, calls: None, thoughts, budget: Some(3) };
        assert_eq!(allows(source, &reply), expected, "{reply:?}");
    }
    for (reply, expected) in [
        (format!("{call}</think>"), true),
        (format!("{call} and</think>"), false),
        ("<tool_call> is a tag</think>".into(), false),
    ] {
        let source = Source { answer: None, calls: None, thoughts: Thoughts::Begun, budget: Some(12) };
        assert_eq!(allows(source, &reply), expected, "{reply:?}");
    }
}

#[test]
fn a_grammar_follows_thoughts_that_its_budget_has_ended() {
    let answer = || Source { budget: Some(2), ..of_format(&Format::Regex("yes".into()), Thoughts::Maybe) };
    let replies = ["yes", "<think>ab</think>yes", "<think>abc</think>yes", "<think>ab</think>no"];
    assert_eq!(replies.map(|reply| allows(answer(), reply)), [true, true, false, false]);

    let f = Tool::new("f").parameters(json!({"properties": {"a": {"type": "string"}}}));
    let calls = Source { budget: Some(12), ..of_calls(&[&f], CallStyle::Hermes, false) };
    let call = "<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": \"</tool_call> x\"}}</tool_call>";
    assert!(allows(calls, &format!("<think>{call}")), "a forced call ends the thoughts by itself");
}

#[test]
fn a_constraint_can_be_interrupted_and_its_fork_goes_its_own_way() {
    let source = of_format(&Format::Regex("ab".into()), Thoughts::Never);
    let mut constraint = compile(&grammars(Limits::default()), source).unwrap().start().unwrap();
    let mut fork = constraint.fork();
    fork.accept(b'a'.into()).unwrap();
    fork.interrupter()();
    assert!(fork.mask().is_err());
    assert!(constraint.mask().unwrap().may_allow(b'a'.into()));
}

#[test]
fn forced_calls_name_a_tool_and_fit_its_schema() {
    let schema =
        json!({"properties": {"n": {"$ref": "#/$defs/n"}}, "required": ["n"], "$defs": {"n": {"type": "integer"}}});
    let f = Tool::new("f").parameters(schema);
    let g = Tool::new("fg");
    let call = |name: &str, arguments: &str| {
        format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
    };
    let two = format!("{}\n{}", call("f", r#"{"n": 1}"#), call("fg", "{}"));
    for (reply, several, expected) in [
        (two.clone(), true, true),
        (format!("<think>so{two}"), true, true),
        (format!("<think>so</think>{two}"), true, true),
        (two, false, false),
        (call("f", "{}"), true, false),
        (call("h", "{}"), true, false),
        (String::new(), true, false),
    ] {
        assert_eq!(allows(of_calls(&[&f, &g], CallStyle::Hermes, several), &reply), expected, "{reply}");
    }
}

#[test]
fn a_grammar_that_is_wrong_or_past_a_limit_is_refused() {
    let usual = Limits::default;
    assert!(refusal(Format::Regex("(".into()), usual()).contains("cannot be enforced"));
    assert!(refusal(Format::JsonSchema(json!({"$ref": "other.json"})), usual()).contains("`$ref`"));
    assert!(refusal(Format::JsonSchema(json!({"pattern": "("})), usual()).contains("`pattern`"));
    assert!(
        refusal(Format::JsonSchema(json!({"type": "integer", "minimum": 2, "maximum": 1})), usual())
            .contains("minimum")
    );
    for format in [Format::Regex(r"a\bb".into()), Format::Grammar("root ::= \"a\"{3,1} ) root".into())] {
        let message = refusal(format, usual());
        assert!(!message.contains("start:") && !message.contains("r0"), "{message}");
    }
    assert!(refusal(Format::Grammar("root ::= root".into()), usual()).ends_with("no text can fit it"));
    assert!(refusal(Format::JsonSchema(json!(3)), usual()).contains("object"));
    assert!(refusal(Format::Regex("abcde".into()), Limits { grammar_bytes: 4, ..usual() }).contains("limit is 4"));
    let many = Format::Choice((0..20_000).map(|n| n.to_string()).collect());
    assert!(refusal(many, Limits { grammar_time: Duration::ZERO, ..usual() }).contains("took longer"));
}

#[test]
fn every_ordinary_schema_is_enforced_as_far_as_a_grammar_can() {
    let text = |more: Value| json!({"allOf": [{"type": "string"}, more]});
    let uuid = |version| format!("\"12345678-1234-{version}234-8234-123456789012\"");
    let keyed = |names: Value| json!({"type": "object", "propertyNames": names, "additionalProperties": {"type": "null"}, "$defs": {"k": {"enum": ["a.", "b"]}}});
    let tree = json!({"type": "object", "properties": {"next": {"$ref": "#/$defs/tree", "required": []}}});
    let knot = json!({"type": "object", "properties": {"next": {"$ref": "#/$defs/knot", "minProperties": 0}}});
    for (schema, good, bad) in [
        (json!({"type": "array", "items": {"type": "null"}, "uniqueItems": true}), "[null]", "[1]"),
        (text(json!({"format": "path", "maxLength": 2})), "\"/a\"", "\"/ab\""),
        (text(json!({"format": "uuid4"})), &uuid(4), &uuid(1)),
        (text(json!({"pattern": r"^(?=.*\d)(?!x)\w+\b$"})), "\"a1\"", "\"ab\""),
        (text(json!({"maxLength": i64::MAX, "minLength": 1})), "\"a\"", "\"\""),
        (keyed(json!({"$ref": "#/$defs/k"})), r#"{"b": null, "a.": null}"#, r#"{"ax": null}"#),
        (keyed(json!({"pattern": "^[0-9]+$"})), r#"{"1": null}"#, r#"{"1": 1}"#),
        (keyed(json!({"maxLength": 1})), r#"{"a": null}"#, r#"{"ab": null}"#),
        (json!({"type": "integer", "minimum": 3, "maximum": u64::MAX}), "12345678901234567890", "2"),
        (json!({"type": "integer", "minimum": -9007199254740991i64, "maximum": 9007199254740991i64}), "-5", "1.5"),
        (json!({"type": "number", "exclusiveMinimum": 0, "maximum": f64::MAX, "multipleOf": 1e-9}), "0.5", "-1"),
        (json!({"type": "number", "minimum": 1e-300}), "0.5", "0"),
        (json!({"type": "integer", "maximum": -1e19}), "-20000000000000000000", "-5"),
        (text(json!({"format": "time"})), "\"10:00:59Z\"", "\"10:00:60Z\""),
        (text(json!({"pattern": r"^{a}{2}[^\0]$"})), "\"{a}}b\"", "\"{a}b\""),
        (json!({"type": "object", "properties": [], "additionalProperties": false}), "{}", r#"{"a": 1}"#),
        (json!({"type": "object", "patternProperties": {"a": {"type": "null"}, "b": {}}}), r#"{"ab": null}"#, "[]"),
        (json!({"$ref": "#/$defs/tree", "$defs": {"tree": tree}}), r#"{"next": {}}"#, r#"{"next": 1}"#),
        (json!({"$ref": "#/$defs/knot", "$defs": {"knot": knot}}), r#"{"next": {}}"#, r#"{"next": 1}"#),
        (json!({"type": "object", "if": {"required": ["a"]}, "then": {"required": ["b"]}}), "{}", "1"),
    ] {
        println!("{schema}");
        check(Format::JsonSchema(schema), Thoughts::Never, &[good], &[bad]);
    }
}

#[test]
fn a_forced_call_has_only_the_arguments_that_its_schema_asks_for() {
    let flag = json!({"type": "boolean"});
    let named = |name: &str| json!({"properties": {name: flag}});
    let impossible =
        Tool::new("g").parameters(json!({"properties": {"a": false}, "required": ["a"], "$ref": "other.json"}));
    for (schema, good, bad) in [
        (named("a"), r#"{"a": true}"#, r#"{"a": true, "b": true}"#),
        (json!({"type": "object"}), "{}", r#"{"b": true}"#),
        (json!({"required": ["a"]}), r#"{"a": 1}"#, r#"{"a": 1, "b": 1}"#),
        (json!({"additionalProperties": flag}), r#"{"b": true}"#, r#"{"b": 1}"#),
        (json!({"properties": {"o": named("a"), "m": {"type": "object"}}}), r#"{"m": {"b": 1}}"#, r#"{"o": {"b": 1}}"#),
        (json!({"allOf": [named("a"), named("b")]}), r#"{"a": true, "b": true}"#, r#"{"c": true}"#),
        (
            json!({"properties": {"o": named("a")}, "anyOf": [{"required": ["o"]}]}),
            r#"{"o": {}}"#,
            r#"{"o": {"b": 1}}"#,
        ),
        (json!({"required": ["k"], "if": {}, "then": named("z")}), r#"{"k": 1, "z": true}"#, r#"{"k": 1, "b": 1}"#),
        (
            json!({"properties": {"o": {"$ref": "#/$defs/a", "properties": {"b": flag}}}, "$defs": {"a": named("a")}}),
            r#"{"o": {"a": true, "b": true}}"#,
            r#"{"c": true}"#,
        ),
        (json!({"$ref": "#/$defs/a", "$defs": {"a": named("a")}}), r#"{"a": true}"#, r#"{"b": true}"#),
    ] {
        let f = Tool::new("f").parameters(schema.clone());
        for arguments in [good, bad] {
            let reply = format!("{{\"name\": \"f\", \"parameters\": {arguments}}}");
            assert_eq!(
                allows(of_calls(&[&f, &impossible], CallStyle::Llama, false), &reply),
                arguments == good,
                "{schema} {reply}"
            );
        }
    }
}

#[test]
fn with_tools_and_a_format_the_reply_is_a_call_in_the_models_style_or_the_answer() {
    let schema = json!({"type": ["object", "array"], "properties": {"name": {"const": "Bob"}}, "required": ["name"]});
    for (style, call) in [
        (CallStyle::Hermes, "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"b\": 1, \"a\": 2}}\n</tool_call>"),
        (CallStyle::Xml, "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"),
        (CallStyle::Llama, "{\"name\": \"f\", \"parameters\": {\"a\": 1}}"),
        (CallStyle::Python, "[f(a=1)]"),
    ] {
        let allowed = |format: &Format, reply: &str| {
            let calls = Some(Calls::free(&[Tool::new("f")], style, true));
            allows(Source { calls, ..of_format(format, Thoughts::Maybe) }, reply)
        };
        let json = Format::JsonSchema(schema.clone());
        assert!(allowed(&json, "<think>no <tool_call> is needed</think>[]"), "{style:?}");
        for reply in [call, r#"{"name": "Bob"}"#, "[false]"] {
            assert!(
                allowed(&json, reply) && allowed(&json, &format!("<think>so</think>\n\n{reply}")),
                "{style:?} {reply}"
            );
        }
        for reply in ["Hello", "{}", &call.replace("f(", "h(").replace("=f", "=h").replace("\"f\"", "\"h\"")] {
            assert!(!allowed(&json, reply), "{style:?} {reply}");
        }
        for format in [Format::Regex("yes|no".into()), Format::Grammar("start: \"yes\"".into())] {
            assert!(allowed(&format, call) && allowed(&format, "yes") && !allowed(&format, "maybe"), "{style:?}");
        }
    }
}

#[test]
fn a_cancelled_request_does_not_wait_for_its_grammar() {
    let (release, blocked) = flume::bounded::<()>(0);
    let cancellation = Cancellation::default();
    cancellation.cancel();
    assert!(Workshop::new(Duration::MAX).run(0, &cancellation, move |_| blocked.recv()).is_err());
    drop(release);
}
