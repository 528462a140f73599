//! Streams one reply inside a tokio runtime: `stream MODEL [QUESTION]`.

use std::io::Write;

use futures_util::StreamExt;
use jumar::{Engine, Message, Request};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let model = arguments.next().ok_or("usage: stream MODEL [QUESTION]")?;
    let question = arguments.next().unwrap_or_else(|| "Why is the sky blue?".into());

    // Loading a model and preparing a request both block, so they stay off the executor.
    let engine = tokio::task::spawn_blocking(|| Engine::load(model)).await??;
    let request = Request::chat([Message::user(question)]).max_tokens(256);
    let mut generation = tokio::task::spawn_blocking(move || engine.generate(request)).await??;

    while let Some(event) = generation.next().await {
        print!("{}", event?.text());
        std::io::stdout().flush()?;
    }
    println!("\n[{} tokens]", generation.usage().completion_tokens);
    Ok(())
}
