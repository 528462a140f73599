//! `jumar chat`: a conversation in the terminal. Replies go to standard output, and all else to standard error.

use std::io::{BufRead, IsTerminal, stderr, stdin};
use std::time::Instant;

use jumar::{Chat, Engine, Error, Event, Finish, Message};

use super::{Outcome, remark, write_out};
use crate::cli::{ChatArgs, LaunchLine};

/// Answers each line of standard input, until it ends.
pub fn run(launch: LaunchLine, args: &ChatArgs) -> Outcome {
    let engine = launch.builder.build()?;
    let opening: Vec<Message> = args.system_prompt.iter().map(Message::system).collect();
    let mut messages = opening.clone();
    if let Some(message) = &args.quick {
        messages.push(Message::user(message));
        return reply(&engine, &messages, args).map(drop);
    }
    let interactive = stdin().is_terminal();
    if interactive {
        remark(format_args!("Chatting with {}. /clear starts anew; /exit or Ctrl-D leaves.\n", launch.model));
    }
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
                match reply(&engine, &messages, args) {
                    Ok(answer) => messages.push(answer),
                    Err(error) if interactive && matches!(error.downcast_ref(), Some(Error::InvalidRequest { .. })) => {
                        messages.pop();
                        remark(format_args!("{error}\n/clear starts anew.\n"));
                    }
                    Err(error) => return Err(error),
                }
            }
        }
    }
}

/// Prints the assistant's next turn as it comes, and returns it.
fn reply(engine: &Engine, messages: &[Message], args: &ChatArgs) -> Outcome<Message> {
    let mut request = engine.request(Chat::new(messages.to_vec()));
    request.sampling.temperature = args.temperature;
    request.stopping.max_tokens = args.max_tokens;
    let (dim, plain) = if stderr().is_terminal() { ("\x1b[2m", "\x1b[0m") } else { ("", "") };
    let mut text = String::new();
    let mut tokens = 0;
    let mut first = None;
    let mut cut = false;
    for event in engine.generate(request)? {
        let Event::Delta(delta) = event? else { continue };
        if !delta.reasoning.is_empty() {
            remark(format_args!("{dim}{}{plain}", printable(&delta.reasoning)));
        }
        write_out(&printable(&delta.text))?;
        text += &delta.text;
        tokens += delta.tokens.len();
        first.get_or_insert_with(Instant::now);
        cut = delta.finish == Some(Finish::Length);
    }
    write_out("\n")?;
    if let Some(first) = first.filter(|_| tokens > 1) {
        let rate = (tokens - 1) as f64 / first.elapsed().as_secs_f64();
        let cut = if cut { ", cut at the limit" } else { "" };
        remark(format_args!("{dim}{tokens} tokens, {rate:.1} a second{cut}{plain}\n"));
    }
    Ok(Message::assistant(text))
}

/// A model's text must not steer the terminal.
fn printable(text: &str) -> String {
    text.chars().filter(|&c| !c.is_control() || c == '\n' || c == '\t').collect()
}
