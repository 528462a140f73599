//! Asks a model that sees about the picture on standard input: `picture MODEL < photo.jpg`.

use std::io::Read;

use jumar::{Engine, Message, Picture, Request};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = std::env::args().nth(1).ok_or("usage: picture MODEL < FILE")?;
    let mut file = Vec::new();
    std::io::stdin().read_to_end(&mut file)?;

    let engine = Engine::load(model)?;
    let question = Message::user("").attach(Picture::from_bytes(file)).text("What does this picture show?");
    let response = engine.generate(Request::chat([question]).max_tokens(200))?.wait()?;
    println!("{}", response.choices[0].text);
    println!("[{} tokens in the prompt]", response.usage.prompt_tokens);
    Ok(())
}
