//! A conversation, one line of standard input a turn, with the model's thoughts on standard error: `chat MODEL`.

use std::io::Write;

use jumar::{Engine, Event, Message, ReasoningParser, Request};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = std::env::args().nth(1).ok_or("usage: chat MODEL")?;
    let engine = Engine::builder(model).reasoning_parser(ReasoningParser::Qwen3).build()?;

    let mut messages = Vec::new();
    for line in std::io::stdin().lines() {
        messages.push(Message::user(line?));
        let mut reply = String::new();
        for event in engine.generate(Request::chat(messages.clone()))? {
            if let Event::Delta(delta) = event? {
                eprint!("{}", delta.reasoning);
                print!("{}", delta.text);
                std::io::stdout().flush()?;
                reply += &delta.text;
            }
        }
        println!();
        messages.push(Message::assistant(reply));
    }
    Ok(())
}
