//! Grammars over a tokenizer with a token for each byte, and a few more.

use std::time::Duration;

use serde_json::json;

use super::*;
use crate::reply::Thoughts;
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

/// Whether a model that wants to write `reply` and end is let to, by a constraint that was rebuilt from its source.
fn allows(source: Source, reply: &str) -> bool {
    let grammars = grammars(Limits::default());
    let text = grammars.compile(source, "response_format").unwrap().constraint().source();
    let mut constraint = grammars.rebuild(&text).unwrap();
    grammars.tokenizer.encode(reply, false).unwrap().into_iter().chain([END, END]).all(|token| {
        let mut logits = [0.0; VOCABULARY];
        logits[token as usize] = 1.0;
        constraint.mask(&mut logits).unwrap();
        logits[token as usize] == 1.0 && constraint.accept(token).is_ok()
    })
}

#[track_caller]
fn check(format: Format, thoughts: Thoughts, good: &[&str], bad: &[&str]) {
    for reply in good.iter().chain(bad) {
        assert_eq!(allows(Source::of_format(&format, thoughts).unwrap(), reply), good.contains(reply), "{reply:?}");
    }
}

fn refusal(format: Format, limits: Limits) -> String {
    let compiled = Source::of_format(&format, Thoughts::Never).and_then(|source| grammars(limits).compile(source, "f"));
    compiled.err().expect("it should be refused").to_string()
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
    let compile = |pattern: &str, thoughts| {
        grammars.compile(Source::of_format(&Format::Regex(pattern.into()), thoughts).unwrap(), "f").unwrap()
    };
    let first = compile("ab", Thoughts::Never);
    assert!(Arc::ptr_eq(&first, &compile("ab", Thoughts::Never)));
    assert!(!Arc::ptr_eq(&first, &compile("ac", Thoughts::Never)));
    assert!(!Arc::ptr_eq(&first, &compile("ab", Thoughts::Begun)));

    let mut rebuilt = grammars.rebuild(&first.text).unwrap();
    assert_eq!(Arc::strong_count(&first), 2);
    rebuilt.accept(b'a'.into()).unwrap();
    assert!(first.constraint().accept(b'a'.into()).is_ok(), "each reply starts from the first state");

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

    let source = Source::of_format(&format(), Thoughts::Maybe).unwrap();
    let mut logits = [0.0; VOCABULARY];
    (logits[THINK as usize], logits[usize::from(b'n')]) = (1.0, 2.0);
    grammars(Limits::default()).compile(source, "f").unwrap().constraint().mask(&mut logits).unwrap();
    assert_eq!(logits[THINK as usize], f32::NEG_INFINITY, "thoughts open only as the model's first wish");
}

#[test]
fn forced_calls_name_a_tool_and_fit_its_schema() {
    let schema =
        json!({"properties": {"n": {"$ref": "#/$defs/n"}}, "required": ["n"], "$defs": {"n": {"type": "integer"}}});
    let (f, g) = (Tool::new("f").parameters(schema), Tool::new("fg"));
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
        assert_eq!(allows(Source::of_calls(&[&f, &g], several, Thoughts::Maybe).unwrap(), &reply), expected, "{reply}");
    }
}

#[test]
fn a_grammar_that_is_wrong_or_past_a_limit_is_refused() {
    let usual = Limits::default;
    assert!(refusal(Format::Regex("(".into()), usual()).contains("cannot be enforced"));
    assert!(
        refusal(Format::JsonSchema(json!({"type": "array", "uniqueItems": true})), usual()).contains("uniqueItems")
    );
    assert!(refusal(Format::JsonSchema(json!({"$ref": "other.json"})), usual()).contains("cannot be enforced"));
    assert!(refusal(Format::Grammar("root ::= root".into()), usual()).ends_with("no text can fit it"));
    assert!(refusal(Format::JsonSchema(json!(3)), usual()).contains("object"));
    assert!(refusal(Format::Regex("abcde".into()), Limits { grammar_bytes: 4, ..usual() }).contains("limit is 4"));
    let many = Format::Choice((0..20_000).map(|n| n.to_string()).collect());
    assert!(refusal(many, Limits { grammar_time: Duration::ZERO, ..usual() }).contains("took longer"));
}
