//! `jumar chat`: a conversation in the terminal. Replies go to standard output, and all else to standard error.

use std::io::{BufRead, BufReader, IsTerminal, stderr, stdin};
use std::time::Instant;

use jumar::{Chat, Engine, Error, Event, Finish, Message};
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

/// Answers each line of standard input, until it ends.
pub fn run(partner: &Partner, args: &ChatArgs) -> Outcome {
    let opening: Vec<Message> = args.system_prompt.iter().map(Message::system).collect();
    let mut messages = opening.clone();
    if let Some(message) = &args.quick {
        messages.push(Message::user(message));
        return reply(partner, &messages, args).map(drop);
    }
    let interactive = stdin().is_terminal();
    if interactive {
        let model = printable(&partner.model);
        remark(format_args!("Chatting with {model}. /clear starts anew; /exit or Ctrl-D leaves.\n"));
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
            "/clear" => messages.clone_from(&opening),
            text => {
                messages.push(Message::user(text));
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
fn reply(partner: &Partner, messages: &[Message], args: &ChatArgs) -> Outcome<Message> {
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
    Ok(Message::assistant(text))
}

fn generate(engine: &Engine, messages: &[Message], args: &ChatArgs) -> Outcome<Shown> {
    let mut request = engine.request(Chat::new(messages.to_vec()));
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

fn ask(server: &Remote, model: &str, messages: &[Message], args: &ChatArgs) -> Outcome<Shown> {
    let messages: Value = messages.iter().map(|turn| json!({"role": turn.role, "content": turn.content})).collect();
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
