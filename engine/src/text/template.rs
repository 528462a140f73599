//! Renders a [`Chat`] through a checkpoint's Jinja template, within limits of work and size.

use std::collections::BTreeMap;
use std::io;

use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value, json};

use super::python;
use crate::{Chat, ChatEnding, Error, Limits, Message, Result, Tool};

/// Put after a message that is to be continued, to find its end in whatever the template makes of it. If the space
/// is gone, the template trims messages.
const END_MARK: &str = "JUMAR_END_OF_MESSAGE ";

/// A checkpoint's chat templates, and the variables that every chat starts with.
pub(crate) struct ChatTemplates {
    default: Result<Template, String>,
    /// The templates of a checkpoint that has several, but for the default. `tool_use` is for chats with tools.
    named: BTreeMap<String, Result<Template, String>>,
    variables: Map<String, Value>,
    limits: Limits,
}

/// A chat as text, with what its template says of the reply to expect.
pub(crate) struct Rendered {
    pub text: String,
    pub knows_thoughts: bool,
    pub xml_calls: bool,
}

impl ChatTemplates {
    pub fn new(tokenizer_config: &Map<String, Value>, arguments: Map<String, Value>, limits: &Limits) -> Self {
        let sources = sources(tokenizer_config.get("chat_template").unwrap_or(&Value::Null));
        let mut named: BTreeMap<_, _> =
            sources.into_iter().map(|(name, source)| (name.to_owned(), Template::new(source, limits))).collect();
        let default = named.remove("default").unwrap_or_else(|| Err(why_no_default(named.keys())));
        let tokens = tokenizer_config.iter().filter(|(name, token)| name.ends_with("_token") && token.is_string());
        let variables = tokens.map(|(name, token)| (name.clone(), token.clone())).chain(arguments).collect();
        Self { default, named, variables, limits: limits.clone() }
    }

    /// Why chats will be refused, if they will.
    pub fn problem(&self) -> Option<&str> {
        self.default.as_ref().err().map(String::as_str)
    }

    pub fn render(&self, chat: &Chat) -> Result<Rendered> {
        let chosen = self.choose(chat);
        let own = chat.template.as_deref().filter(|_| chosen.is_none());
        let own = own.map(|source| Template::new(source, &self.limits));
        let template = own.as_ref().or(chosen).unwrap_or(&self.default).as_ref();
        let template =
            template.map_err(|problem| Error::invalid("chat_template", format_args!("is unusable: {problem}")))?;

        let mut text = template.render(&self.context(chat, template)?, &self.limits)?;
        if chat.ending == ChatEnding::Continue {
            let dropped = || Error::invalid("continue_final_message", "is set, but the template drops that message");
            let end = text.rfind(END_MARK.trim_end()).ok_or_else(dropped)?;
            text.truncate(if text[end..].starts_with(END_MARK) { end } else { text[..end].trim_end().len() });
        }
        Ok(Rendered { text, knows_thoughts: template.knows_thoughts, xml_calls: template.xml_calls })
    }

    /// The checkpoint's template that `chat` names or needs. Nothing if the chat brings the source of its own.
    fn choose(&self, chat: &Chat) -> Option<&Result<Template, String>> {
        match chat.template.as_deref() {
            None if !chat.tools.is_empty() => self.named.get("tool_use").or(Some(&self.default)),
            None | Some("default") => Some(&self.default),
            Some(name) => self.named.get(name),
        }
    }

    fn context(&self, chat: &Chat, template: &Template) -> Result<Value> {
        let last = chat.messages.len().checked_sub(1).ok_or_else(|| Error::invalid("messages", "must not be empty"))?;
        let mut messages = Vec::with_capacity(chat.messages.len());
        for (index, message) in chat.messages.iter().enumerate() {
            let role = if message.role == "developer" && !template.knows_developer { "system" } else { &message.role };
            let mark = if index == last && chat.ending == ChatEnding::Continue { END_MARK } else { "" };
            let mut turn = json!({"role": role, "content": format!("{}{mark}", message.content)});
            add_details(message, &mut turn).map_err(|error| {
                Error::invalid(
                    "messages",
                    format_args!("has a call in turn {index} whose arguments are not JSON: {error}"),
                )
            })?;
            messages.push(turn);
        }
        let tools = Some(chat.tools.iter().map(tool).collect::<Vec<_>>()).filter(|tools| !tools.is_empty());
        let mut context =
            json!({"tools": tools, "documents": null, "add_generation_prompt": chat.ending == ChatEnding::NewTurn});
        for (name, value) in self.variables.iter().chain(&chat.template_arguments) {
            context[name] = value.clone();
        }
        context["messages"] = messages.into();
        Ok(context)
    }
}

/// Each template's name and source. A config has one source, a list of names and sources, or an object of them.
fn sources(configured: &Value) -> Vec<(&str, &str)> {
    match configured {
        Value::String(source) => vec![("default", source)],
        Value::Array(list) => list.iter().filter_map(|it| it["name"].as_str().zip(it["template"].as_str())).collect(),
        Value::Object(map) => map.iter().filter_map(|(name, source)| Some((name.as_str(), source.as_str()?))).collect(),
        _ => Vec::new(),
    }
}

fn why_no_default<'a>(names: impl Iterator<Item = &'a String>) -> String {
    let names: Vec<_> = names.collect();
    if names.is_empty() {
        return "the model has no chat template; give it one, or send a plain prompt".into();
    }
    format!("the model has the chat templates {names:?}, but none named \"default\"; choose one")
}

fn add_details(message: &Message, turn: &mut Value) -> serde_json::Result<()> {
    let Message { reasoning, tool_call_id, name, .. } = message;
    for (key, text) in
        [("reasoning", reasoning), ("reasoning_content", reasoning), ("tool_call_id", tool_call_id), ("name", name)]
    {
        if let Some(text) = text {
            turn[key] = text.as_str().into();
        }
    }
    let calls = message.tool_calls.iter().map(|call| {
        let arguments = match call.arguments.trim() {
            "" | "null" => json!({}),
            text => serde_json::from_str(text)?,
        };
        let id = call.id.as_deref().unwrap_or_default();
        Ok(json!({"id": id, "type": "function", "function": {"name": call.name, "arguments": arguments}}))
    });
    if !message.tool_calls.is_empty() {
        turn["tool_calls"] = calls.collect::<serde_json::Result<Vec<_>>>()?.into();
    }
    Ok(())
}

/// The members and their order are vLLM's, so that a prompt has the same tokens there and here.
fn tool(tool: &Tool) -> Value {
    let mut function = json!({"name": tool.name, "description": tool.description, "parameters": tool.parameters});
    if let Some(strict) = tool.strict {
        function["strict"] = strict.into();
    }
    json!({"type": "function", "function": function})
}

struct Template {
    environment: Environment<'static>,
    knows_developer: bool,
    knows_thoughts: bool,
    xml_calls: bool,
}

impl Template {
    const NAME: &str = "chat template";

    fn new(source: &str, limits: &Limits) -> Result<Self, String> {
        let mut environment = python::environment(limits.template_fuel, limits.template_bytes);
        let source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        if source.trim().is_empty() {
            return Err("it is empty".into());
        }
        let added = environment.add_template_owned(Self::NAME, python::without_generation_blocks(&source));
        added.map_err(|error| match error.line().and_then(|line| source.lines().nth(line.checked_sub(1)?)) {
            Some(line) if line.contains('\u{a0}') => format!("{error}; retype that line's no-break spaces"),
            _ => error.to_string(),
        })?;
        Ok(Self {
            environment,
            knows_developer: source.contains("'developer'") || source.contains("\"developer\""),
            knows_thoughts: source.contains("think>"),
            xml_calls: source.contains("<function="),
        })
    }

    fn render(&self, context: &Value, limits: &Limits) -> Result<String> {
        let mut output = Bounded { bytes: Vec::new(), limit: limits.template_bytes };
        let rendered = self
            .environment
            .get_template(Self::NAME)
            .and_then(|template| template.render_captured_to(python::from_json(context), &mut output).map(drop));
        let problem = match rendered {
            Ok(()) => return Ok(String::from_utf8_lossy(&output.bytes).into_owned()),
            Err(error) => match error.kind() {
                ErrorKind::OutOfFuel => format!("it ran past the limit of {} instructions", limits.template_fuel),
                ErrorKind::WriteFailure => format!("it wrote past the limit of {} bytes", limits.template_bytes),
                _ => error.to_string(),
            },
        };
        Err(Error::invalid("messages", format_args!("could not be rendered by the chat template: {problem:.500}")))
    }
}

struct Bounded {
    bytes: Vec<u8>,
    limit: usize,
}

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ToolCall;

    fn render(source: &str, chat: &Chat) -> Result<String> {
        let config = json!({"chat_template": source, "eos_token": "</s>"});
        let limits = Limits { template_fuel: 100_000, template_bytes: 10_000, ..Limits::default() };
        let arguments = Map::from_iter([("mood".into(), "calm".into())]);
        Ok(ChatTemplates::new(config.as_object().unwrap(), arguments, &limits).render(chat)?.text)
    }

    #[test]
    fn templates_run_as_they_do_in_python() {
        let data = json!({"z": "<北&>\n", "a": [1, 0.5, 1e-7, 1e21, null, true], "e": {}});
        let chat = Chat::new([Message::new("developer", " a</think>b ")]).template_argument("data", data);
        for (source, expected) in [
            ("{{ data | tojson }}", r#"{"z": "<北&>\n", "a": [1, 0.5, 1e-07, 1e+21, null, true], "e": {}}"#),
            ("{{ data.z | tojson(ensure_ascii=true) }}", r#""<\u5317&>\n""#),
            ("{{ {'b': [1], 'a': {}} | tojson(indent=1, sort_keys=true) }}", "{\n \"a\": {},\n \"b\": [\n  1\n ]\n}"),
            ("{{ [1, {'a': 2}] | tojson(separators=(',', ':')) }}", r#"[1,{"a":2}]"#),
            ("{{ data.a[2] }} {{ data.a[2] | string }} {{ data.a[0] }}{{ nothing }}", "1e-07 1e-07 1"),
            ("{{ ['a', none, true] | string }}", "['a', None, True]"),
            ("{{ tools is iterable }} {{ 'a' is sequence }} {{ tools is none }}", "False True True"),
            ("{{ messages[::-1][0].content.split('</think>')[-1].rstrip(' ') }}{{ eos_token }}", "b</s>"),
            ("{{ messages[0].role }} {{ mood }} {{ strftime_now('%Y') | length }}", "system calm 4"),
            ("{{ messages[0].role == 'developer' }}", "True"),
            ("\u{feff}  {% generation %}\r\nx\r\n  {%- endgeneration %}\r\n", "x"),
            ("a\rb\r", "a\nb"),
        ] {
            assert_eq!(render(source, &chat).as_deref(), Ok(expected), "{source}");
        }
    }

    #[test]
    fn calls_and_tools_reach_the_template_as_objects() {
        let mut message = Message::assistant("");
        message.tool_calls = vec![ToolCall::new("f", r#"{"b":1,"a":2}"#), ToolCall::new("f", "")];
        let mut chat = Chat::new([message]).tool(Tool::new("f"));
        let source = "{{ tools[0] | tojson }}{% for c in messages[0].tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}";
        let tool = r#"{"type": "function", "function": {"name": "f", "description": null, "parameters": null}}"#;
        assert_eq!(render(source, &chat).unwrap(), format!(r#"{tool}{{"b": 1, "a": 2}}{{}}"#));
        chat.messages[0].tool_calls[0].arguments.pop();
        assert!(matches!(render(source, &chat), Err(Error::InvalidRequest { field: "messages", .. })));
    }

    #[test]
    fn a_named_template_is_chosen_by_tools_or_by_its_name() {
        let templates = |configured: Value| {
            let config = Map::from_iter([("chat_template".into(), configured)]);
            ChatTemplates::new(&config, Map::new(), &Limits::default())
        };
        let plain = || Chat::new([Message::user("")]);
        let naming = |name: &str| Chat { template: Some(name.into()), ..plain() };
        let sources = [("default", "plain"), ("tool_use", "{{ tools[0].function.name }}"), ("rag", "documents")];
        let list = sources.map(|(name, template)| json!({"name": name, "template": template}));
        for templates in [templates(json!(list)), templates(Value::from_iter(sources))] {
            let text = |chat: Chat| templates.render(&chat).unwrap().text;
            assert_eq!(text(plain()), "plain");
            assert_eq!(text(plain().tool(Tool::new("f"))), "f");
            assert_eq!(text(naming("rag")), "documents");
            assert_eq!(text(naming("default")), "plain");
            assert_eq!(text(naming("{{ 1 + 1 }}")), "2");
        }
        assert!(templates(json!({"rag": "documents"})).problem().unwrap().contains("rag"));
    }

    #[test]
    fn a_continued_message_is_left_open() {
        let chat = Chat { ending: ChatEnding::Continue, ..Chat::new([Message::assistant("It is ")]) };
        assert_eq!(render("[{{ messages[0].content }}]", &chat).unwrap(), "[It is ");
        assert_eq!(render("[{{ messages[0].content | trim }}]", &chat).unwrap(), "[It is");
        assert!(render("[]", &chat).is_err());
    }

    #[test]
    fn a_template_that_fails_or_runs_away_is_refused_with_the_reason() {
        for (source, reason) in [
            ("{{ raise_exception('no users') }}", "no users"),
            ("{% for a in range(999) %}{% for b in range(999) %}{% endfor %}{% endfor %}", "100000 instructions"),
            ("{% for a in range(999) %}0123456789abcdef{% endfor %}", "10000 bytes"),
            ("{{ [1] | tojson(indent=99999999999) }}", "too large"),
            ("{% if %}", "syntax error"),
            ("\n{{\u{a0}1 }}", "no-break spaces"),
            ("\u{feff}\r\n", "it is empty"),
        ] {
            let error = render(source, &Chat::new([Message::user("")])).unwrap_err().to_string();
            assert!(error.contains(reason), "{error}");
        }
    }
}
