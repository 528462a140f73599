//! The form of a request's replies: what to look for in them, the grammar that binds them, and the check at their end.

use std::sync::Arc;

use super::Preparer;
use crate::grammar::{Answer, Calls, Grammar, Source};
use crate::reply::tags::{END_THINK, THINK};
use crate::reply::{CallStyle, CallSyntax, Syntax, Thoughts};
use crate::schema::Check;
use crate::text::Rendered;
use crate::{Chat, ChatEnding, Error, ReasoningParser, Request, Result, Tool, ToolChoice};

/// About how many bytes a compiled grammar takes for each byte of its source.
const GRAMMAR_GROWTH: usize = 100;

#[derive(Clone, Default)]
pub(super) struct Form {
    pub syntax: Syntax,
    pub grammar: Option<Arc<Grammar>>,
    pub check: Option<Arc<Check>>,
}

impl Form {
    /// About how many bytes it holds.
    pub fn size(&self) -> usize {
        self.grammar.as_ref().map_or(0, |grammar| GRAMMAR_GROWTH * grammar.source_bytes())
            + self.check.as_ref().map_or(0, |check| check.size())
            + self.syntax.calls.as_ref().map_or(0, CallSyntax::size)
    }
}

impl Preparer {
    pub(super) fn plain_form(&self, request: &Request) -> Result<Form> {
        self.bind_format(request, Syntax::default(), None, None)
    }

    /// For replies of up to `max_tokens`.
    pub(super) fn chat_form(
        &self,
        request: &Request,
        chat: &Chat,
        rendered: &Rendered,
        max_tokens: usize,
    ) -> Result<Form> {
        let forced = forced_tools(chat)?;
        self.templates.check_tools_are_shown(chat)?;
        let thoughts = thoughts(chat, rendered);
        // A budget costs a mask for every token, and agents send one that leaves no room for an answer to mean none.
        let budget = chat.thinking_budget.filter(|&tokens| tokens < max_tokens.saturating_sub(1));
        let mut syntax = Syntax {
            thoughts: if self.parses_thoughts(chat, rendered) { thoughts } else { Thoughts::Never },
            single_call: chat.single_tool_call,
            streams_calls: chat.stream_tool_calls,
            ..Syntax::default()
        };
        let style = CallStyle::choose(self.tool_parser, rendered.call_style);
        if let Some(tools) = forced {
            let several = chat.tool_choice == ToolChoice::Required && !chat.single_tool_call;
            return self.bind_calls(request, syntax, Calls::forced(&tools, style, several), &chat.tools, budget);
        }
        let mut calls = None;
        if !chat.tools.is_empty() && chat.tool_choice == ToolChoice::Auto {
            syntax.calls = Some(CallSyntax::new(style, &chat.tools));
            calls = Some(Calls::free(&chat.tools, style, !chat.single_tool_call));
        }
        if request.format.is_none() && budget.is_some() && thoughts != Thoughts::Never {
            let source = Source { answer: None, calls: None, thoughts, budget };
            let grammar = self.grammars.compile(source, "thinking_token_budget", &request.cancellation)?;
            return Ok(Form { syntax, grammar: Some(grammar), check: None });
        }
        self.bind_format(request, syntax, calls, budget)
    }

    /// Binds a reply to the request's format, if it has one. The model may make `calls` in place of that answer.
    fn bind_format(
        &self,
        request: &Request,
        syntax: Syntax,
        calls: Option<Calls>,
        budget: Option<usize>,
    ) -> Result<Form> {
        let Some(format) = &request.format else { return Ok(Form { syntax, ..Form::default() }) };
        let answer = Answer::new(format, self.limits.grammar_bytes)?;
        let check = answer.schema().map(|schema| Arc::new(Check::new(schema, self.limits.grammar_time)));
        let source = Source { answer: Some(answer), calls, thoughts: syntax.thoughts, budget };
        let grammar = self.grammars.compile(source, "response_format", &request.cancellation)?;
        Ok(Form { syntax: Syntax { bound: true, ..syntax }, grammar: Some(grammar), check })
    }

    /// A tool's schema never fails a request: if the schemas are too much, only the names are enforced.
    fn bind_calls(
        &self,
        request: &Request,
        syntax: Syntax,
        calls: Calls,
        tools: &[Tool],
        budget: Option<usize>,
    ) -> Result<Form> {
        let compile = |calls| {
            let source = Source { answer: None, calls: Some(calls), thoughts: syntax.thoughts, budget };
            self.grammars.compile(source, "tools", &request.cancellation)
        };
        let names_only = calls.without_schemas();
        let call_syntax = CallSyntax::new(calls.style, tools);
        let fits = calls.size() <= self.limits.grammar_bytes;
        let grammar = match fits.then(|| compile(calls)) {
            None | Some(Err(Error::InvalidRequest { .. })) => compile(names_only)?,
            Some(compiled) => compiled?,
        };
        let syntax = Syntax { calls: Some(call_syntax), bound: true, ..syntax };
        Ok(Form { syntax, grammar: Some(grammar), check: None })
    }

    /// Whether a reply's thoughts are taken out of its text.
    fn parses_thoughts(&self, chat: &Chat, rendered: &Rendered) -> bool {
        match self.reasoning_parser {
            _ if chat.separate_reasoning => true,
            ReasoningParser::Auto => !chat.tools.is_empty() && rendered.knows_thoughts,
            ReasoningParser::Off => false,
            ReasoningParser::Qwen3 => true,
        }
    }
}

/// The end of the prompt decides: hybrid, thinking and instruct models differ only there and in their first token.
fn thoughts(chat: &Chat, rendered: &Rendered) -> Thoughts {
    let prompt = rendered.text.trim_end();
    let continued = chat.messages.last().filter(|_| chat.ending == ChatEnding::Continue);
    match continued.map_or("", |message| message.content.trim()) {
        _ if prompt.ends_with(END_THINK) => Thoughts::Never,
        _ if prompt.ends_with(THINK) => Thoughts::Begun,
        "" => Thoughts::Maybe,
        start if start.starts_with(THINK) && !start.contains(END_THINK) => Thoughts::Begun,
        _ => Thoughts::Never,
    }
}

/// The tools of which the reply must call one, if it must.
fn forced_tools(chat: &Chat) -> Result<Option<Vec<&Tool>>> {
    if chat.tools.iter().any(|tool| tool.name.is_empty()) {
        return Err(Error::invalid("tools", "must all have names"));
    }
    let refuse = |problem: &str| Err(Error::invalid("tool_choice", problem));
    match &chat.tool_choice {
        ToolChoice::Auto | ToolChoice::None => Ok(None),
        _ if chat.tools.is_empty() => refuse("demands a call, but there are no `tools`"),
        ToolChoice::Required => Ok(Some(chat.tools.iter().collect())),
        ToolChoice::Function(name) => match chat.tools.iter().find(|tool| tool.name == *name) {
            Some(tool) => Ok(Some(vec![tool])),
            None => refuse(&format!("names {:?}, which is not among the `tools`", format!("{name:.100}"))),
        },
    }
}
