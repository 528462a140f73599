//! Asks a model and its LoRA adapters the same question, in one batch: `adapters MODEL ADAPTER...`.

use jumar::{Engine, Message, Request};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (model, adapters) = arguments.split_first().ok_or("usage: adapters MODEL ADAPTER...")?;

    // Each adapter is a folder or a hub id, which here is also its name.
    let builder = adapters.iter().fold(Engine::builder(model), |builder, source| builder.adapter(source, source));
    let engine = builder.build()?;

    let question = Request::chat([Message::user("Name a river.")]).temperature(0.0).max_tokens(32);
    let adapted = adapters.iter().map(|name| question.clone().adapter(name));
    let requests = adapted.chain([question.clone()]).map(|request| engine.prepare(request));
    let response = engine.submit(requests.collect::<Result<Vec<_>, _>>()?)?.wait()?;

    for (name, choice) in adapters.iter().chain([model]).zip(&response.choices) {
        println!("{name}: {:?}", choice.text);
    }
    Ok(())
}
