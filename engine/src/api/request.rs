//! What to generate, and how. [`Engine::prepare`](crate::Engine::prepare) checks every field.

use serde_json::Value;

use crate::{Cancellation, Chat, Message, TokenId};

/// What the model continues.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "to box the chat would break callers, and a request has few prompts")]
pub enum Prompt {
    /// Plain text.
    Text(String),
    /// Token ids.
    Tokens(Vec<TokenId>),
    /// A conversation. Only its replies are split into reasoning, text and tool calls.
    Chat(Chat),
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        Prompt::Text(text.to_owned())
    }
}

impl From<String> for Prompt {
    fn from(text: String) -> Self {
        Prompt::Text(text)
    }
}

impl From<Vec<TokenId>> for Prompt {
    fn from(tokens: Vec<TokenId>) -> Self {
        Prompt::Tokens(tokens)
    }
}

impl From<Chat> for Prompt {
    fn from(chat: Chat) -> Self {
        Prompt::Chat(chat)
    }
}

/// A prompt and its options. The methods set the usual ones, and the fields hold all.
///
/// ```
/// use jumar::{Message, Request};
///
/// let mut request = Request::chat([Message::user("Name a river.")]).temperature(0.7).max_tokens(64);
/// request.sampling.top_k = Some(20);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct Request {
    /// What the model continues.
    pub prompt: Prompt,
    /// Adds the tokenizer's opening and closing tokens, if it has any. By default, to text and not to a chat.
    pub add_special_tokens: Option<bool>,
    /// Cuts a prompt that is too long.
    pub truncation: Option<Truncation>,
    /// How many replies to generate. They share the prompt's blocks.
    pub choices: usize,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// When a reply ends.
    pub stopping: Stopping,
    /// A form that the reply must have, after its reasoning.
    pub format: Option<Format>,
    /// Reports each generated token's log-probability, with this many of the most likely alternatives.
    pub logprobs: Option<usize>,
    /// The same for the prompt's tokens. Such a request does not read the prefix cache.
    pub prompt_logprobs: Option<usize>,
    /// Leaves special tokens out of the text. On by default.
    pub skip_special_tokens: bool,
    /// Lower runs first.
    pub priority: i64,
    /// Only requests with the same salt share cached blocks.
    pub cache_salt: Option<String>,
    /// The name of a [LoRA adapter](crate::Engine::load_adapter) to apply.
    pub adapter: Option<String>,
    /// The replica to run on. By default the engine chooses.
    pub replica: Option<usize>,
    /// Leaves the reply to another engine, or takes over a prompt that another has computed.
    pub transfer: Option<crate::Transfer>,
    /// Lets another thread end the preparing of this request. A generation is cancelled by dropping it.
    pub cancellation: Cancellation,
}

impl Request {
    /// One reply to `prompt`, with the generation config's temperature, filters and repetition penalty.
    /// [`Engine::request`](crate::Engine::request) also starts from its other options.
    pub fn new(prompt: impl Into<Prompt>) -> Self {
        Self {
            prompt: prompt.into(),
            add_special_tokens: None,
            truncation: None,
            choices: 1,
            sampling: Sampling::default(),
            stopping: Stopping::default(),
            format: None,
            logprobs: None,
            prompt_logprobs: None,
            skip_special_tokens: true,
            priority: 0,
            cache_salt: None,
            adapter: None,
            replica: None,
            transfer: None,
            cancellation: Cancellation::default(),
        }
    }

    /// The assistant's next turn after `messages`.
    pub fn chat(messages: impl IntoIterator<Item = Message>) -> Self {
        Self::new(Chat::new(messages))
    }

    /// Sets [`Stopping::max_tokens`].
    pub fn max_tokens(mut self, tokens: usize) -> Self {
        self.stopping.max_tokens = Some(tokens);
        self
    }

    /// Adds one of [`Stopping::strings`].
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.stopping.strings.push(text.into());
        self
    }

    /// Sets [`Sampling::temperature`].
    pub fn temperature(mut self, temperature: f32) -> Self {
        self.sampling.temperature = Some(temperature);
        self
    }

    /// Sets [`Sampling::seed`].
    pub fn seed(mut self, seed: u64) -> Self {
        self.sampling.seed = Some(seed);
        self
    }

    /// Sets how many replies to generate.
    pub fn choices(mut self, choices: usize) -> Self {
        self.choices = choices;
        self
    }

    /// Sets the LoRA adapter to apply, by its name.
    pub fn adapter(mut self, name: impl Into<String>) -> Self {
        self.adapter = Some(name.into());
        self
    }

    /// Sets the form that the reply must have.
    pub fn format(mut self, format: Format) -> Self {
        self.format = Some(format);
        self
    }

    /// Asks for each generated token's log-probability, and for this many alternatives.
    pub fn logprobs(mut self, alternatives: usize) -> Self {
        self.logprobs = Some(alternatives);
        self
    }

    /// Leaves only the options.
    pub(crate) fn take_prompt(&mut self) -> Prompt {
        std::mem::replace(&mut self.prompt, Prompt::Tokens(Vec::new()))
    }
}

impl<P: Into<Prompt>> From<P> for Request {
    fn from(prompt: P) -> Self {
        Self::new(prompt)
    }
}

/// Which tokens of a long prompt are kept. `usize::MAX` keeps as many as leave room for the reply, and at least
/// half of the context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Truncation {
    /// At most this many from its start.
    KeepFirst(usize),
    /// At most this many from its end.
    KeepLast(usize),
}

/// How tokens are chosen. A number that is `None` takes the value of the generation config, and is neutral without one.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// From 0 to 2. At 0 the most likely token is taken.
    pub temperature: Option<f32>,
    /// Keeps the most likely tokens until their probabilities add up to this; above 0 and at most 1.
    pub top_p: Option<f32>,
    /// Keeps this many of the most likely tokens, and any that tie with the last; 0 keeps all.
    pub top_k: Option<usize>,
    /// Drops the tokens whose probability is below this share of the largest; from 0 to 1.
    pub min_p: Option<f32>,
    /// Above 1, discourages the tokens of the prompt and of the reply so far; above 0.
    pub repetition_penalty: Option<f32>,
    /// Taken from the logit of each token that the reply already has; from -2 to 2.
    pub presence_penalty: f32,
    /// The same, once for each time that the reply has it.
    pub frequency_penalty: f32,
    /// Makes the reply repeatable. Choice `i` uses `seed + i`.
    pub seed: Option<u64>,
    /// Added to these tokens' logits, after being clamped to -100..=100.
    pub logit_bias: Vec<(TokenId, f32)>,
    /// The only tokens that may be chosen.
    pub allowed_tokens: Option<Vec<TokenId>>,
    /// Words whose last token is never chosen after their other tokens.
    pub bad_words: Vec<String>,
}

/// When a reply ends.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stopping {
    /// The most tokens of one reply. By default the generation config's. The rest of the context, and a
    /// `max_new_tokens` that the engine was given, cap it. At 0 the prompt is only read and scored.
    pub max_tokens: Option<usize>,
    /// Nothing but `max_tokens` ends a reply before it has this many tokens.
    pub min_tokens: usize,
    /// The reply ends at the first of these, which may span tokens. Thoughts and calls that are taken out of the text
    /// are searched only for a string that names a tag, such as `</think>`.
    pub strings: Vec<String>,
    /// The reply ends at any of these tokens.
    pub tokens: Vec<TokenId>,
    /// Keeps the string or token that ended the reply in its text.
    pub include_stop: bool,
    /// Goes on past the checkpoint's end tokens.
    pub ignore_eos: bool,
}

/// A form that a reply must have.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// Any JSON object.
    JsonObject,
    /// JSON that fits this schema. A finished reply that breaks a keyword which no grammar can enforce is an error.
    JsonSchema(Value),
    /// Text that matches this regular expression from start to end.
    Regex(String),
    /// One of these texts.
    Choice(Vec<String>),
    /// A sentence of this grammar, written in Lark or in GBNF.
    Grammar(String),
}
