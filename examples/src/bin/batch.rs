//! Labels several texts in one batch, with no async runtime: `batch MODEL`.

use jumar::{Chat, Engine, Format, Message, Request};

const REVIEWS: [&str; 3] = ["I loved every page.", "It broke on the first day.", "The best rope that I have owned."];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let engine = Engine::load(std::env::args().nth(1).ok_or("usage: batch MODEL")?)?;

    let prepare = |review| {
        let question = Message::user(format!("Is this review positive or negative?\n\n{review}"));
        let chat = Chat::new([question]).template_argument("enable_thinking", false);
        let labels = Format::Choice(vec!["positive".into(), "negative".into()]);
        engine.prepare(Request::new(chat).temperature(0.0).format(labels))
    };
    let requests = REVIEWS.into_iter().map(prepare).collect::<Result<Vec<_>, _>>()?;
    let response = engine.submit(requests)?.wait()?;

    for (review, choice) in REVIEWS.iter().zip(&response.choices) {
        println!("{}: {review}", choice.text);
    }
    Ok(())
}
