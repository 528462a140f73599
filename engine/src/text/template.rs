//! Renders a [`Chat`] through a checkpoint's Jinja template, within limits of work and size.

use std::collections::BTreeMap;
use std::io;

use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value};

use super::history::{END_MARK, History, Probes, ToolPart, Writer};
use super::marks::{Manner, Marks, Markup, Pad};
use super::python;
use crate::reply::CallStyle;
use crate::{Chat, ChatEnding, Error, Limits, Media, Message, Result, ToolChoice};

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
    pub call_style: CallStyle,
    /// Its pictures and videos.
    pub media: Vec<Media>,
    /// Where they stand in the text, in order.
    pub pads: Vec<Pad>,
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
        self.with_template(chat, |template| Ok(self.render_with(template, chat, &Writer::default)?.0))
    }

    /// The same for a chat with pictures, all of which the template must show.
    pub fn render_pictures(&self, chat: &Chat, markup: &Markup) -> Result<Rendered> {
        self.with_template(chat, |template| {
            let attempt = |manner| {
                let writer = || Writer { marks: Some(Marks::new(markup, manner)), probes: None };
                let (rendered, Writer { marks, .. }) = self.render_with(template, chat, &writer)?;
                let dropped =
                    || Error::invalid("messages", "has a picture that the chat template would not show to the model");
                let (text, media, pads) = marks.and_then(|marks| marks.resolve(&rendered.text)).ok_or_else(dropped)?;
                Ok(Rendered { text, media, pads, ..rendered })
            };
            attempt(Manner::Parts).or_else(|_: Error| attempt(Manner::Text))
        })
    }

    /// Refuses a chat whose tools, calls or results the template would keep from the model, which would then make up
    /// its answer. A forced call needs only the results, as its grammar does the rest.
    pub fn check_tools_are_shown(&self, chat: &Chat) -> Result<()> {
        let is_of_tools = |message: &Message| message.role == "tool" || !message.tool_calls.is_empty();
        if chat.tools.is_empty() && !chat.messages.iter().any(is_of_tools) {
            return Ok(());
        }
        // A template that takes only names which it knows fails on the probes, and does show those.
        let writer = || Writer { probes: Some(Probes::default()), marks: None };
        let Ok((text, Writer { probes: Some(probes), .. })) =
            self.with_template(chat, |template| self.run(template, chat, &writer))
        else {
            return Ok(());
        };
        let dropped = probes.missing(&text).find_map(|part| match (part, &chat.tool_choice) {
            (ToolPart::Definition, ToolChoice::Auto) => Some(("tools", "a tool")),
            (ToolPart::Call, ToolChoice::Auto | ToolChoice::None) => Some(("messages", "an earlier call")),
            (ToolPart::Result, _) => Some(("messages", "a tool's result")),
            _ => None,
        });
        let Some((field, part)) = dropped else { return Ok(()) };
        let advice = "use a model or a chat template (--chat-template) that supports tools";
        Err(Error::invalid(
            field,
            format_args!("has {part} that the chat template would not show to the model; {advice}"),
        ))
    }

    fn with_template<T>(&self, chat: &Chat, work: impl FnOnce(&Template) -> Result<T>) -> Result<T> {
        let chosen = self.choose(chat);
        let own = chat.template.as_deref().filter(|_| chosen.is_none());
        let own = own.map(|source| Template::new(source, &self.limits));
        let template = own.as_ref().or(chosen).unwrap_or(&self.default).as_ref();
        work(template.map_err(|problem| Error::invalid("chat_template", format_args!("is unusable: {problem}")))?)
    }

    fn render_with<'a>(
        &self,
        template: &Template,
        chat: &Chat,
        writer: &dyn Fn() -> Writer<'a>,
    ) -> Result<(Rendered, Writer<'a>)> {
        if chat.messages.is_empty() {
            return Err(Error::invalid("messages", "must not be empty"));
        }
        let (mut text, writer) = self.run(template, chat, writer)?;
        if chat.ending == ChatEnding::Continue {
            let dropped = || Error::invalid("continue_final_message", "is set, but the template drops that message");
            let end = text.rfind(END_MARK.trim_end()).ok_or_else(dropped)?;
            text.truncate(if text[end..].starts_with(END_MARK) { end } else { text[..end].trim_end().len() });
        }
        let Template { knows_thoughts, call_style, .. } = *template;
        Ok((Rendered { text, knows_thoughts, call_style, media: Vec::new(), pads: Vec::new() }, writer))
    }

    /// The checkpoint's template that `chat` names or needs. Nothing if the chat brings the source of its own.
    fn choose(&self, chat: &Chat) -> Option<&Result<Template, String>> {
        match chat.template.as_deref() {
            None if !chat.tools.is_empty() => self.named.get("tool_use").or(Some(&self.default)),
            None | Some("default") => Some(&self.default),
            Some(name) => self.named.get(name),
        }
    }

    /// Instructions are merged where the template does not know `developer`, as in vLLM, and where it refuses them
    /// as they stand.
    fn run<'a>(
        &self,
        template: &Template,
        chat: &Chat,
        writer: &dyn Fn() -> Writer<'a>,
    ) -> Result<(String, Writer<'a>)> {
        let attempt = |history: History| {
            let mut writer = writer();
            let variables = history.variables(&self.variables, &mut writer);
            Ok((template.render(variables, &self.limits)?, writer))
        };
        let has_developer = chat.messages.iter().any(|message| message.role == "developer");
        let history = History { chat, merges_instructions: has_developer && !template.knows_developer };
        attempt(history).or_else(|error| {
            if history.merges_instructions || !history.has_instructions_to_merge() {
                return Err(error);
            }
            attempt(History { merges_instructions: true, ..history })
        })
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

struct Template {
    environment: Environment<'static>,
    knows_developer: bool,
    knows_thoughts: bool,
    call_style: CallStyle,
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
            call_style: CallStyle::of_template(&source),
        })
    }

    fn render(&self, variables: minijinja::Value, limits: &Limits) -> Result<String> {
        let mut output = Bounded { bytes: Vec::new(), limit: limits.template_bytes };
        let rendered = self
            .environment
            .get_template(Self::NAME)
            .and_then(|template| template.render_captured_to(variables, &mut output).map(drop));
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
    use serde_json::json;

    use super::*;
    use crate::{Tool, ToolCall};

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
        for odd in [r#"{"b":1,"a"#, "[1]", "7", "null", r#""text""#] {
            chat.messages[0].tool_calls[0].arguments = odd.into();
            assert_eq!(render(source, &chat).unwrap(), format!("{tool}{{}}{{}}"));
        }
    }

    #[test]
    fn instructions_are_merged_for_a_template_that_needs_it() {
        let plain = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}";
        let strict = format!("{{{{ raise_exception('first') if messages[-1].role == 'system' }}}}{plain}");
        let knowing = format!("{{# 'developer' #}}{plain}");
        let chat = |role| Chat::new([Message::system("A"), Message::user("B"), Message::new(role, "C")]);
        for (source, role, expected) in [
            (plain, "system", "s:A;u:B;s:C;"),
            (plain, "developer", "s:A\n\nC;u:B;"),
            (&knowing, "developer", "s:A;u:B;d:C;"),
            (&strict, "system", "s:A\n\nC;u:B;"),
        ] {
            assert_eq!(render(source, &chat(role)).unwrap(), expected, "{source} {role}");
        }
    }

    #[test]
    fn a_template_may_drop_no_tool_call_or_result() {
        let mut calling = Message::assistant("");
        calling.tool_calls = vec![ToolCall::new("f", ""), ToolCall::new("f", "")];
        let chat = Chat::new([Message::user("f"), calling, Message::tool("snow")]).tool(Tool::new("f"));
        let dropped = |source: &str, choice| {
            let chat = Chat { template: Some(source.into()), ..chat.clone().tool_choice(choice) };
            let outcome = ChatTemplates::new(&Map::new(), Map::new(), &Limits::default()).check_tools_are_shown(&chat);
            outcome.err().map_or(String::new(), |error| error.to_string())
        };
        let contents = "{% for m in messages %}{{ m.content }}{% endfor %}";
        assert_eq!(dropped("{{ tools | tojson }}{{ messages }}", ToolChoice::Auto), "");
        assert!(dropped("{{ messages }}", ToolChoice::Auto).contains("a tool that the chat template"));
        assert_eq!(dropped("{{ messages }}", ToolChoice::None), "");
        let first_call = format!("{{{{ tools }}}}{{{{ messages[1].tool_calls[0] }}}}{contents}");
        assert!(dropped(&first_call, ToolChoice::Auto).contains("an earlier call"));
        assert_eq!(dropped(contents, ToolChoice::Required), "");
        assert!(dropped("{{ messages[0].content }}", ToolChoice::Required).contains("result"));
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
