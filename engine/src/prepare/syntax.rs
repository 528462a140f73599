//! What to look for in a request's replies, and the grammar that binds them.

use std::sync::Arc;

use super::Preparer;
use crate::grammar::{Grammar, Source};
use crate::reply::tags::{END_THINK, THINK};
use crate::reply::{CallSyntax, Signatures, Syntax, Thoughts};
use crate::text::Rendered;
use crate::{Chat, ChatEnding, Error, Prompt, ReasoningParser, Request, Result, Tool, ToolChoice, ToolParser};

impl Preparer {
    pub(super) fn syntax(
        &self,
        request: &Request,
        rendered: Option<&Rendered>,
    ) -> Result<(Syntax, Option<Arc<Grammar>>)> {
        let mut syntax = Syntax::default();
        if let (Prompt::Chat(chat), Some(rendered)) = (&request.prompt, rendered) {
            syntax.thoughts = self.thoughts(chat, rendered);
            syntax.single_call = chat.single_tool_call;
            if let Some(tools) = forced_tools(chat, request.format.is_some())? {
                let several = chat.tool_choice == ToolChoice::Required && !chat.single_tool_call;
                let grammar = self.grammars.compile(Source::of_calls(&tools, several, syntax.thoughts)?, "tools")?;
                return Ok((Syntax { calls: Some(CallSyntax::Json), ..syntax }, Some(grammar)));
            }
            if !chat.tools.is_empty() && chat.tool_choice == ToolChoice::Auto {
                let xml = self.tool_parser == ToolParser::Qwen3Xml
                    || self.tool_parser == ToolParser::Auto && rendered.xml_calls;
                syntax.calls =
                    Some(if xml { CallSyntax::Xml(Arc::new(Signatures::new(&chat.tools))) } else { CallSyntax::Json });
            }
        }
        let Some(format) = &request.format else { return Ok((syntax, None)) };
        let grammar = self.grammars.compile(Source::of_format(format, syntax.thoughts)?, "response_format")?;
        Ok((Syntax { calls: None, verbatim: true, ..syntax }, Some(grammar)))
    }

    /// The end of the prompt decides: hybrid, thinking and instruct models differ only there and in their first token.
    fn thoughts(&self, chat: &Chat, rendered: &Rendered) -> Thoughts {
        let parsed = match self.reasoning_parser {
            ReasoningParser::Auto => !chat.tools.is_empty() && rendered.knows_thoughts,
            ReasoningParser::Off => false,
            ReasoningParser::Qwen3 => true,
        };
        let prompt = rendered.text.trim_end();
        let continued = chat.messages.last().filter(|_| chat.ending == ChatEnding::Continue);
        match continued.map_or("", |message| message.content.trim()) {
            _ if !parsed || prompt.ends_with(END_THINK) => Thoughts::Never,
            _ if prompt.ends_with(THINK) => Thoughts::Begun,
            "" => Thoughts::Maybe,
            start if start.starts_with(THINK) && !start.contains(END_THINK) => Thoughts::Begun,
            _ => Thoughts::Never,
        }
    }
}

/// The tools of which the reply must call one, if it must.
fn forced_tools(chat: &Chat, has_format: bool) -> Result<Option<Vec<&Tool>>> {
    if chat.tools.iter().any(|tool| tool.name.is_empty()) {
        return Err(Error::invalid("tools", "must all have names"));
    }
    let refuse = |problem: &str| Err(Error::invalid("tool_choice", problem));
    match &chat.tool_choice {
        ToolChoice::Auto | ToolChoice::None => Ok(None),
        _ if chat.tools.is_empty() => refuse("demands a call, but there are no `tools`"),
        ToolChoice::Required => Ok(Some(chat.tools.iter().collect())),
        ToolChoice::Function(_) if has_format => refuse("cannot name a function when the reply also has a format"),
        ToolChoice::Function(name) => match chat.tools.iter().find(|tool| tool.name == *name) {
            Some(tool) => Ok(Some(vec![tool])),
            None => refuse(&format!("names {:?}, which is not among the `tools`", format!("{name:.100}"))),
        },
    }
}
