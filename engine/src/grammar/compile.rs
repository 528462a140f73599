//! From a [`Source`] to llguidance's matcher, in its first state.
//!
//! A schema that llguidance cannot compile is loosened until it can. The check of the finished reply makes up for that.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use super::explain;
use super::lark::{literal, one_of};
use super::source::{Answer, Calls, Source, any_object};
use crate::Cancellation;
use crate::reply::tags::{CALL, END_CALL, FUNCTION, PYTHON_TAG};
use crate::reply::{CallStyle, Thoughts};
use crate::schema::{Check, Detail, Schema};

/// Says what is wrong if there is none. It gives up between two attempts once it is `abandoned`.
pub(super) fn first_state(
    source: &Source,
    factory: &ParserFactory,
    abandoned: &Cancellation,
) -> Result<Matcher, String> {
    let compiler = Compiler { factory, abandoned };
    let whole = |answer| compiler.compile(grammar(source, answer, &[]));
    match &source.answer {
        Some(Answer::Json(schema)) => {
            Check::verify(schema)?;
            loosen_until(schema, |loose| whole(Some(GrammarWithLexer::from_json_schema(loose)))).map_err(without_quotes)
        }
        Some(Answer::Lark(lark)) => whole(Some(GrammarWithLexer::from_lark(lark.clone()))).map_err(explain),
        Some(Answer::Translated(lark)) => {
            whole(Some(GrammarWithLexer::from_lark(lark.clone()))).map_err(without_quotes)
        }
        None => compiler.forced_calls(source).map_err(without_quotes),
    }
}

struct Compiler<'a> {
    factory: &'a ParserFactory,
    abandoned: &'a Cancellation,
}

impl Compiler<'_> {
    fn compile(&self, grammar: TopLevelGrammar) -> Result<Matcher, String> {
        self.abandoned.check().map_err(|error| error.to_string())?;
        let mut matcher = Matcher::new(self.factory.create_parser(grammar));
        // The first mask shows a grammar that allows nothing, and does work that every choice would repeat.
        matcher.compute_mask_or_eos().map_err(|error| error.to_string())?;
        Ok(matcher)
    }

    /// An awkward schema is loosened on its own, and leaves the other tools' as they are.
    fn forced_calls(&self, source: &Source) -> Result<Matcher, String> {
        let schemas = source.calls.iter().flat_map(|calls| calls.schemas.iter().flatten());
        let compile = |arguments: Vec<Value>| self.compile(grammar(source, None, &arguments));
        compile(schemas.clone().map(|schema| schema.loosened(Detail::Full)).collect()).or_else(|_| {
            let alone = |loose: Value| self.compile(TopLevelGrammar::from_json_schema(loose.clone())).map(|_| loose);
            let usable = |schema| loosen_until(schema, alone).unwrap_or_else(|_| any_object().loosened(Detail::Full));
            compile(schemas.map(usable).collect())
        })
    }
}

/// The first that `attempt` makes of ever looser forms of a schema.
fn loosen_until<T>(schema: &Schema, attempt: impl Fn(Value) -> Result<T, String>) -> Result<T, String> {
    let mut outcome = attempt(schema.loosened(Detail::Full));
    for detail in Detail::LOOSER {
        // If nothing fits a looser schema, nothing fits the client's.
        if outcome.as_ref().is_err_and(|problem| !problem.contains("Unsatisfiable")) {
            outcome = attempt(schema.loosened(detail));
        }
    }
    outcome
}

/// The grammar of a source, given that of its answer and the schemas of its functions' arguments.
fn grammar(source: &Source, answer: Option<GrammarWithLexer>, arguments: &[Value]) -> TopLevelGrammar {
    let Some(calls) = &source.calls else {
        return TopLevelGrammar { grammars: Vec::from_iter(answer), max_tokens: None };
    };
    let start = match &source.answer {
        None => "calls",
        // A model chooses between the two only after the blank line that it writes after its thoughts.
        Some(Answer::Json(_)) if source.thoughts != Thoughts::Never => r#"/\n\n?/? (calls | @answer)"#,
        Some(_) => "calls | @answer",
    };
    let mut grammar = TopLevelGrammar::from_lark(format!("start: {start}\n{}", rules(calls, arguments)));
    grammar.grammars.extend(answer.map(|answer| GrammarWithLexer { name: Some("answer".into()), ..answer }));
    grammar
}

/// The rule `calls`, and those that it needs. Without `arguments`, a function takes any object.
fn rules(calls: &Calls, arguments: &[Value]) -> String {
    let more = |separator: &str| if calls.several { format!("({separator} call)*") } else { String::new() };
    let names = |after: &str| one_of(calls.names.iter().map(|name| format!("{name}{after}")));
    let python_tag = literal(PYTHON_TAG);
    match calls.style {
        CallStyle::Hermes => {
            let (open, close) = (literal(CALL), literal(END_CALL));
            let object = objects(calls, "arguments", arguments);
            format!("calls: call {}\ncall: {open} \"\\n\"? object \"\\n\"? {close}\n{object}", more(r#""\n""#))
        }
        CallStyle::Llama => {
            format!(
                "calls: {python_tag}? call {}\ncall: object\n{}",
                more(r#""; ""#),
                objects(calls, "parameters", arguments)
            )
        }
        // What follows the name is left to the model, and to the reply's parser.
        CallStyle::Xml => {
            format!("calls: ({} \"\\n\"?)? {} NAME /(?s:.*)/\nNAME: {}", literal(CALL), literal(FUNCTION), names(">"))
        }
        CallStyle::Python => format!("calls: {python_tag}? \"[\" NAME /(?s:.*)/\nNAME: {}", names("(")),
    }
}

/// The rule `object`: a call in JSON, whose arguments are the member `member`.
fn objects(calls: &Calls, member: &str, arguments: &[Value]) -> String {
    if arguments.is_empty() {
        // As a schema it has the lexemes of an answer in JSON, which may start alike.
        let call = json!({
            "type": "object",
            "properties": {"name": {"enum": calls.names}, member: {"type": "object"}},
            "required": ["name", member],
            "additionalProperties": false,
        });
        return format!("object: %json {}", Schema::read(&call).0.loosened(Detail::Full));
    }
    let cases: Vec<String> = (0..arguments.len()).map(|index| format!("function{index}")).collect();
    let mut lark = format!("object: {} ({}) \"}}\"\n", literal("{\"name\": "), cases.join(" | "));
    for ((case, name), schema) in cases.iter().zip(&calls.names).zip(arguments) {
        lark += &format!("{case}: {} %json {schema}\n", literal(&format!("{}, \"{member}\": ", literal(name))));
    }
    lark
}

/// An error without its place in a grammar that the client never saw, and without what it quotes of that grammar.
fn without_quotes(error: String) -> String {
    let is_in_place = |letter: char| letter.is_ascii_digit() || "(): ".contains(letter);
    let problem = error.trim_start_matches("at ").trim_start_matches(is_in_place);
    if problem.starts_with("invalid regex") {
        return "it has an assertion such as `\\b`, or a class of characters that does not exist".into();
    }
    let problem = problem.replace("Regex is empty: ", "no string fits its `pattern`, `format` and lengths\n");
    let end = ["\n", " (at "].iter().filter_map(|quote| problem.find(quote)).min();
    explain(&problem[..end.unwrap_or(problem.len())])
}
