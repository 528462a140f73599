//! The tools that a client runs. A model knows only functions, so each kind of tool is shown to it as one.

use std::collections::{HashMap, HashSet};

use jumar::{Chat, Tool, ToolChoice};
use serde_json::json;

use crate::api::error::excerpt;
use crate::api::fields::{Fields, Kind};
use crate::api::{Result, tools};

/// The one argument of the function that stands for a custom tool.
pub const INPUT: &str = "input";
/// The function that stands for the client's search for more tools.
pub const SEARCH: &str = "tool_search";
/// The most bytes of a namespace's name, which is repeated for each of its tools.
const MAX_NAMESPACE: usize = 256;

/// How a client expects a tool to be called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    /// With JSON arguments.
    Function,
    /// With a text.
    Custom,
    /// With the arguments of a search.
    Search,
}

/// A tool as the client knows it.
#[derive(Clone)]
pub struct Callee {
    /// How it is called.
    pub manner: Manner,
    /// The group that it belongs to.
    pub namespace: Option<String>,
    /// Its name there.
    pub name: String,
}

/// The tools of a request.
#[derive(Default)]
pub struct Toolbox {
    functions: Vec<Tool>,
    /// By the names of the functions.
    callees: HashMap<String, Callee>,
}

impl Toolbox {
    /// Adds the member `tools` of a request, or of an item that brings more.
    pub fn add(&mut self, fields: &Fields) -> Result<()> {
        for tool in fields.take_or_default::<Vec<Fields>>("tools")? {
            if tool.take::<String>("type")?.as_deref() == Some("namespace") {
                self.add_namespace(&tool)?;
            } else {
                self.add_tool(&tool, None)?;
            }
        }
        Ok(())
    }

    fn add_namespace(&mut self, fields: &Fields) -> Result<()> {
        let namespace: String = fields.require("name")?;
        if namespace.len() > MAX_NAMESPACE {
            return Err(fields.invalid("name", format!("may have at most {MAX_NAMESPACE} bytes")));
        }
        let first = self.functions.len();
        for tool in fields.require::<Vec<Fields>>("tools")? {
            self.add_tool(&tool, Some(&namespace))?;
        }
        // A template has no place for a group, so what is said of it opens its first tool.
        if let Some(tool) = self.functions.get_mut(first) {
            tool.description = paragraphs([fields.take("description")?, tool.description.take()]);
        }
        Ok(())
    }

    fn add_tool(&mut self, fields: &Fields, namespace: Option<&str>) -> Result<()> {
        let is_clients = fields.take::<String>("execution")?.as_deref() == Some("client");
        let (manner, mut tool) = match fields.take::<String>("type")?.as_deref() {
            None | Some("function") => (Manner::Function, tools::function(fields, "parameters")?),
            Some("custom") => (Manner::Custom, custom(fields)?),
            Some(SEARCH) if is_clients => (Manner::Search, tools::described(Tool::new(SEARCH), fields, "parameters")?),
            Some(other) => {
                let advice = "this server hosts no tools, so turn it off in the client or declare it as a function";
                return Err(fields.invalid("type", format!("{:?} is not supported: {advice}", excerpt(other))));
            }
        };
        let callee = Callee { manner, namespace: namespace.map(str::to_owned), name: tool.name };
        tool.name = function_name(namespace, &callee.name);
        self.callees.insert(tool.name.clone(), callee);
        self.functions.push(tool);
        Ok(())
    }

    /// Gives the chat its functions, and the request's choice among them.
    pub fn offer(&mut self, fields: &Fields, chat: &mut Chat) -> Result<()> {
        chat.tools = tools::latest(std::mem::take(&mut self.functions));
        chat.single_tool_call = fields.take("parallel_tool_calls")? == Some(false);
        if fields.kind("tool_choice") != Some(Kind::Object) {
            chat.tool_choice = tools::mode(fields, "tool_choice")?;
            return Ok(());
        }
        let choice: Fields = fields.require("tool_choice")?;
        if choice.require::<String>("type")? != "allowed_tools" {
            let name = chosen(&choice)?;
            // A tool in a namespace may also be chosen by its own name.
            let is_meant = |tool: &&Tool| !self.callees.contains_key(&name) && self.callees[&tool.name].name == name;
            let within = chat.tools.iter().find(is_meant).map(|tool| tool.name.clone());
            chat.tool_choice = ToolChoice::Function(within.unwrap_or(name));
            return Ok(());
        }
        let allowed = choice.require::<Vec<Fields>>("tools")?.iter().map(chosen).collect::<Result<HashSet<_>>>()?;
        if let Some(unknown) = allowed.iter().find(|name| !self.callees.contains_key(*name)) {
            return Err(choice.invalid("tools", format!("names {:?}, which is not among the tools", excerpt(unknown))));
        }
        chat.tools.retain(|tool| allowed.contains(&tool.name));
        chat.tool_choice = tools::mode(&choice, "mode")?;
        Ok(())
    }

    /// The tool that a call of `function` is for. One that the model made up is the client's to refuse.
    pub fn callee(&self, function: String) -> Callee {
        let known = self.callees.get(&function).cloned();
        known.unwrap_or(Callee { manner: Manner::Function, namespace: None, name: function })
    }

    /// About how many bytes it holds once the functions have been offered.
    pub fn bytes(&self) -> usize {
        self.callees.keys().map(|name| size_of::<(String, Callee)>() + 2 * name.len()).sum()
    }
}

/// The function that stands for the tool which a call or a choice names.
pub fn named_function(fields: &Fields) -> Result<String> {
    Ok(function_name(fields.take::<String>("namespace")?.as_deref(), &fields.require::<String>("name")?))
}

fn function_name(namespace: Option<&str>, name: &str) -> String {
    namespace.filter(|group| !group.is_empty()).map_or_else(|| name.to_owned(), |group| format!("{group}__{name}"))
}

fn chosen(choice: &Fields) -> Result<String> {
    match choice.require::<String>("type")?.as_str() {
        "function" | "custom" => named_function(choice),
        SEARCH => Ok(SEARCH.to_owned()),
        other => Err(choice.invalid("type", format!("{:?} is not supported; choose a function", excerpt(other)))),
    }
}

fn custom(fields: &Fields) -> Result<Tool> {
    let schema = json!({"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]});
    let mut tool = Tool::new(fields.require::<String>("name")?).parameters(schema);
    let format = fields.take::<Fields>("format")?;
    let grammar = format.map(|format| format.take::<String>("definition")).transpose()?.flatten();
    let rule = grammar.map(|grammar| format!("`{INPUT}` must follow this grammar:\n{grammar}"));
    tool.description = paragraphs([fields.take("description")?, rule]);
    Ok(tool)
}

fn paragraphs(texts: [Option<String>; 2]) -> Option<String> {
    texts.into_iter().flatten().filter(|text| !text.is_empty()).reduce(|first, second| format!("{first}\n\n{second}"))
}
