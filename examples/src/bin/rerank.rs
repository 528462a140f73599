//! Orders documents by how well they answer a question: `rerank Qwen/Qwen3-Reranker-0.6B`.

use jumar::serde_json::json;
use jumar::{Engine, LoadOptions, ScoreRequest, Task};

/// The prompt with which Qwen3-Reranker was trained. A pair comes as two messages.
const TEMPLATE: &str = "<|im_start|>system\n\
    Judge whether the Document meets the requirements based on the Query and the Instruct provided. Note that the \
    answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n\
    <Instruct>: Find the passage that answers the question\n\
    <Query>: {{ messages[0].content }}\n<Document>: {{ messages[1].content }}<|im_end|>\n\
    <|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}";
const DOCUMENTS: [&str; 3] = ["Bread needs time to rise.", "Oslo is the capital of Norway.", "Rivers run to the sea."];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let model = arguments.next().ok_or("usage: rerank MODEL [NO YES]")?;
    let answers = ["no", "yes"].map(|usual| arguments.next().unwrap_or_else(|| usual.into()));

    let mut load = LoadOptions::default();
    load.task = Task::Score;
    load.config_overrides.insert("classifier_from_token".into(), json!(answers));
    let engine = Engine::builder(model).load_options(load).chat_template(TEMPLATE).build()?;

    let scores = engine.score(ScoreRequest::new("Where is Oslo?", DOCUMENTS))?.wait()?;
    for index in scores.ranking() {
        println!("{:.3} {}", scores.scores[index], DOCUMENTS[index]);
    }
    Ok(())
}
