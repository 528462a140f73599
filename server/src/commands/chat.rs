//! `jumar chat`: a conversation in the terminal. Replies go to standard output, and all else to standard error.

use std::io::{BufRead, BufReader, IsTerminal, stderr, stdin};
use std::path::Path;
use std::time::Instant;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use jumar::{Chat, Engine, Error, Event, Finish, Message, Picture};
use serde_json::{Value, json};

use super::{Outcome, remark, write_out};
use crate::cli::{ChatArgs, LaunchLine};
use crate::remote::{self, Remote};

/// Who answers.
pub struct Partner {
    model: String,
    place: Place,
}

enum Place {
    Here(Engine),
    Server(Remote),
}

impl Partner {
    /// A model in this process.
    pub fn load(launch: LaunchLine) -> Outcome<Self> {
        Ok(Self { model: launch.model, place: Place::Here(launch.builder.build()?) })
    }

    /// A model of the server at `url`.
    pub fn connect(url: &str, args: &ChatArgs) -> Outcome<Self> {
        let server = Remote::new(url, &args.caller, 1, None)?;
        let (model, _) = server.model(args.engine.model_name())?.ok_or("the server does not list that model")?;
        Ok(Self { model, place: Place::Server(server) })
    }
}

/// A message, in a form that suits either partner.
#[derive(Clone)]
struct Turn {
    role: &'static str,
    /// As `data:` URLs. They stand before the text.
    pictures: Vec<String>,
    text: String,
}

impl Turn {
    fn new(role: &'static str, text: impl Into<String>) -> Self {
        Self { role, pictures: Vec::new(), text: text.into() }
    }

    fn message(&self) -> Message {
        let pictures = self.pictures.iter().map(|url| Picture::from_url(url.as_str()));
        pictures.fold(Message::new(self.role, ""), Message::attach).text(&self.text)
    }

    fn json(&self) -> Value {
        let pictures = self.pictures.iter().map(|url| json!({"type": "image_url", "image_url": {"url": url}}));
        let parts = pictures.chain([json!({"type": "text", "text": self.text})]);
        let content: Value = if self.pictures.is_empty() { self.text.as_str().into() } else { parts.collect() };
        json!({"role": self.role, "content": content})
    }
}

fn data_url(path: &Path) -> Outcome<String> {
    let file = std::fs::read(path).map_err(|error| format!("the picture {path:?} cannot be read: {error}"))?;
    Ok(format!("data:application/octet-stream;base64,{}", BASE64_STANDARD.encode(file)))
}

/// Answers each line of standard input, until it ends.
pub fn run(partner: &Partner, args: &ChatArgs) -> Outcome {
    let opening: Vec<Turn> = args.system_prompt.iter().map(|text| Turn::new("system", text)).collect();
    let mut pictures = args.picture.iter().map(|path| data_url(path)).collect::<Outcome<Vec<_>>>()?;
    let mut messages = opening.clone();
    if let Some(message) = &args.quick {
        messages.push(Turn { pictures, ..Turn::new("user", message) });
        return reply(partner, &messages, args).map(drop);
    }
    let interactive = stdin().is_terminal();
    if interactive {
        let model = printable(&partner.model);
        remark(format_args!(
            "Chatting with {model}. /picture FILE shows one; /clear starts anew; /exit or Ctrl-D leaves.\n"
        ));
    }
    // A server that refuses one turn, or is being restarted, may well take the next.
    let is_remote = matches!(partner.place, Place::Server(_));
    let mut lines = stdin().lock().split(b'\n');
    loop {
        if interactive {
            remark(format_args!("\n> "));
        }
        let Some(line) = lines.next().transpose()? else { return Ok(()) };
        match String::from_utf8_lossy(&line).trim_start_matches('\u{feff}').trim() {
            "" => {}
            "/exit" | "/quit" => return Ok(()),
            "/clear" => {
                messages.clone_from(&opening);
                pictures.clear();
            }
            command if command.split(' ').next() == Some("/picture") => {
                // A terminal puts quotes around the name of a file that is dropped on it.
                let path = command["/picture".len()..].trim_matches([' ', '\'', '"']);
                match data_url(Path::new(path)) {
                    Ok(url) => pictures.push(url),
                    Err(error) if interactive => remark(format_args!("{error}\n")),
                    Err(error) => return Err(error),
                }
            }
            text => {
                messages.push(Turn { pictures: std::mem::take(&mut pictures), ..Turn::new("user", text) });
                match reply(partner, &messages, args) {
                    Ok(answer) => messages.push(answer),
                    Err(error) => {
                        let is_passing =
                            is_remote || matches!(error.downcast_ref(), Some(Error::InvalidRequest { .. }));
                        if !interactive || !is_passing {
                            return Err(error);
                        }
                        messages.pop();
                        remark(format_args!("{error}\n/clear starts anew.\n"));
                    }
                }
            }
        }
    }
}

/// A reply on its way to the terminal.
#[derive(Default)]
struct Shown {
    text: String,
    tokens: usize,
    first: Option<Instant>,
    /// Whether it has reached its limit, once it has ended.
    is_cut: Option<bool>,
}

impl Shown {
    fn add(&mut self, thoughts: &str, text: &str) -> Outcome {
        self.first.get_or_insert_with(Instant::now);
        if !thoughts.is_empty() {
            remark_dimly(&printable(thoughts));
        }
        self.text += text;
        Ok(write_out(&printable(text))?)
    }
}

/// Prints the assistant's next turn as it comes, and returns it.
fn reply(partner: &Partner, messages: &[Turn], args: &ChatArgs) -> Outcome<Turn> {
    let Shown { text, tokens, first, is_cut } = match &partner.place {
        Place::Here(engine) => generate(engine, messages, args)?,
        Place::Server(server) => ask(server, &partner.model, messages, args)?,
    };
    write_out("\n")?;
    let is_cut = is_cut.ok_or("the reply broke off")?;
    if let Some(first) = first.filter(|_| tokens > 1) {
        let rate = (tokens - 1) as f64 / first.elapsed().as_secs_f64();
        let cut = if is_cut { ", cut at the limit" } else { "" };
        remark_dimly(&format!("{tokens} tokens, {rate:.1} a second{cut}\n"));
    }
    Ok(Turn::new("assistant", text))
}

fn generate(engine: &Engine, messages: &[Turn], args: &ChatArgs) -> Outcome<Shown> {
    let mut request = engine.request(Chat::new(messages.iter().map(Turn::message)));
    request.sampling.temperature = args.temperature;
    request.stopping.max_tokens = args.max_tokens;
    let mut shown = Shown::default();
    for event in engine.generate(request)? {
        let Event::Delta(delta) = event? else { continue };
        shown.add(&delta.reasoning, &delta.text)?;
        shown.tokens += delta.tokens.len();
        shown.is_cut = delta.finish.map(|finish| finish == Finish::Length);
    }
    Ok(shown)
}

fn ask(server: &Remote, model: &str, messages: &[Turn], args: &ChatArgs) -> Outcome<Shown> {
    let messages: Value = messages.iter().map(Turn::json).collect();
    let request = json!({
        "model": model, "messages": messages, "temperature": args.temperature, "max_tokens": args.max_tokens,
        "separate_reasoning": true, "stream": true, "stream_options": {"include_usage": true},
    });
    let stream = server.call("chat/completions", Some(request.to_string()))?.into_reader();
    let mut shown = Shown::default();
    for chunk in remote::chunks(BufReader::new(stream)) {
        let chunk = chunk?;
        for choice in chunk.choices.unwrap_or_default() {
            let delta = choice.delta.unwrap_or_default();
            shown.add(&delta.reasoning.unwrap_or_default(), &delta.content.unwrap_or_default())?;
            shown.is_cut = choice.finish_reason.map(|reason| reason == "length").or(shown.is_cut);
        }
        shown.tokens = chunk.usage.map_or(shown.tokens, |usage| usage.completion_tokens);
    }
    Ok(shown)
}

fn remark_dimly(text: &str) {
    let (dim, plain) = if stderr().is_terminal() { ("\x1b[2m", "\x1b[0m") } else { ("", "") };
    remark(format_args!("{dim}{text}{plain}"));
}

/// A model's text must not steer the terminal.
fn printable(text: &str) -> String {
    text.chars().filter(|&c| !c.is_control() || c == '\n' || c == '\t').collect()
}
