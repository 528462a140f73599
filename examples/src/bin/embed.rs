//! Finds the text that is nearest to a question: `embed Qwen/Qwen3-Embedding-0.6B`.

use jumar::Engine;

// Qwen3-Embedding wants an instruction before a query, and none before a document.
const QUERY: &str = "Instruct: Find the passage that answers the question\nQuery: Where is Oslo?";
const TEXTS: [&str; 3] = ["Oslo is the capital of Norway.", "Bread needs time to rise.", "Rivers run to the sea."];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let engine = Engine::load(std::env::args().nth(1).ok_or("usage: embed MODEL")?)?;

    // Both are queued before either is waited for, so they can share a step.
    let query = engine.embed([QUERY])?;
    let texts = engine.embed(TEXTS)?;
    let query = query.wait()?.vectors.remove(0);

    for (text, vector) in TEXTS.iter().zip(texts.wait()?.vectors) {
        let similarity: f32 = query.iter().zip(vector).map(|(a, b)| a * b).sum();
        println!("{similarity:.3} {text}");
    }
    Ok(())
}
