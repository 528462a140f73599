//! Conversations, and the tools that a model may call in them.

use serde_json::{Map, Value};

use crate::{Attachment, Media};

/// A conversation, which the checkpoint's chat template turns into a prompt.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct Chat {
    /// The turns so far.
    pub messages: Vec<Message>,
    /// The functions that the model may call.
    pub tools: Vec<Tool>,
    /// Whether it must call one.
    pub tool_choice: ToolChoice,
    /// Keeps the reply to at most one call.
    pub single_tool_call: bool,
    /// Passes on a call of more than 1 KiB while it is written, for a reader that shows it. If such a call then turns
    /// out to be unreadable, the request fails. Otherwise a call comes in one piece, or stays text.
    pub stream_tool_calls: bool,
    /// Takes the thoughts out of the text, whatever the engine's [`ReasoningParser`](crate::ReasoningParser) is.
    pub separate_reasoning: bool,
    /// The most tokens of a reply's thoughts. The model is then made to close them, and goes on to its answer.
    pub thinking_budget: Option<usize>,
    /// Variables for the template, such as `enable_thinking`. They win over the engine's.
    pub template_arguments: Map<String, Value>,
    /// Changes to the sizes of its pictures, over the engine's [own](crate::LoadOptions::processor_overrides).
    pub processor_overrides: Map<String, Value>,
    /// How the prompt ends.
    pub ending: ChatEnding,
    /// A Jinja template to use in place of the engine's. Take it only from someone you trust.
    pub template: Option<String>,
}

impl Chat {
    /// A conversation that asks for the assistant's next turn.
    pub fn new(messages: impl IntoIterator<Item = Message>) -> Self {
        Self { messages: messages.into_iter().collect(), ..Self::default() }
    }

    /// Offers the model a function.
    pub fn tool(mut self, tool: Tool) -> Self {
        self.tools.push(tool);
        self
    }

    /// Says whether the model must call a function.
    pub fn tool_choice(mut self, choice: ToolChoice) -> Self {
        self.tool_choice = choice;
        self
    }

    /// Sets a variable of the template, as in `.template_argument("enable_thinking", false)`.
    pub fn template_argument(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.template_arguments.insert(name.into(), value.into());
        self
    }
}

/// How the prompt of a [`Chat`] ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChatEnding {
    /// With the opening of the assistant's turn.
    #[default]
    NewTurn,
    /// Inside the last message, which the model goes on writing.
    Continue,
    /// After the last message, with nothing added.
    Closed,
}

/// One turn of a [`Chat`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant`, `tool`, or any other role that the template knows.
    pub role: String,
    /// What is said.
    pub content: String,
    /// The pictures and videos in it, in order.
    pub attachments: Vec<Attachment>,
    /// The thoughts before an assistant's turn.
    pub reasoning: Option<String>,
    /// The calls in an assistant's turn.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's turn answers.
    pub tool_call_id: Option<String>,
    /// The speaker's name.
    pub name: Option<String>,
}

impl Message {
    /// A turn in any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        let role = role.into();
        let content = content.into();
        Self {
            role,
            content,
            attachments: Vec::new(),
            reasoning: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
            name: None,
        }
    }

    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// The user's turn.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// An earlier turn of the model's. A [`Choice`](crate::Choice) also converts into one.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    /// The result of a call.
    pub fn tool(content: impl Into<String>) -> Self {
        Self::new("tool", content)
    }

    /// Adds a [`Picture`](crate::Picture) or a [`Video`](crate::Video) after the text so far.
    ///
    /// ```
    /// use jumar::{Message, Picture};
    ///
    /// let picture = Picture::from_url("https://example.com/receipt.jpg");
    /// let question = Message::user("Here is a receipt: ").attach(picture).text("What is the total?");
    /// ```
    #[must_use]
    pub fn attach(mut self, media: impl Into<Media>) -> Self {
        self.attachments.push(Attachment { offset: self.content.len(), media: media.into() });
        self
    }

    /// Adds text after all that it has so far.
    #[must_use]
    pub fn text(mut self, text: &str) -> Self {
        self.content += text;
        self
    }

    /// Adds the text and the attachments of another message after all that it has so far.
    pub fn append(&mut self, other: &Message) {
        let moved =
            |Attachment { offset, media }| Attachment { offset: self.content.len().saturating_add(offset), media };
        self.attachments.extend(other.attachments.iter().cloned().map(moved));
        self.content += &other.content;
    }
}

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Tool {
    /// Its name.
    pub name: String,
    /// What it does.
    pub description: Option<String>,
    /// The JSON schema of its arguments.
    pub parameters: Option<Value>,
    /// Passed on to the template when set. Only [`ToolChoice`] decides whether the schema is enforced.
    pub strict: Option<bool>,
}

impl Tool {
    /// A function without arguments.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), description: None, parameters: None, strict: None }
    }

    /// Says what the function does.
    pub fn description(mut self, description: impl Into<String>) -> Self {
        self.description = Some(description.into());
        self
    }

    /// Gives the JSON schema of its arguments.
    pub fn parameters(mut self, schema: Value) -> Self {
        self.parameters = Some(schema);
        self
    }
}

/// Whether a reply must call a [`Tool`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// The tools are shown to the model, but its reply is read as text.
    None,
    /// The reply is one or more calls, whose arguments fit all that a grammar can enforce of their schemas.
    Required,
    /// The reply is one such call, of this function.
    Function(String),
}

/// A call of a [`Tool`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// A name for this call, for templates that show one. The engine gives none.
    pub id: Option<String>,
    /// The function's name.
    pub name: String,
    /// Its arguments, as the text of a JSON object.
    pub arguments: String,
}

impl ToolCall {
    /// A call of the function `name`.
    pub fn new(name: impl Into<String>, arguments: impl Into<String>) -> Self {
        Self { id: None, name: name.into(), arguments: arguments.into() }
    }
}
