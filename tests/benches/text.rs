//! What text costs, at a usual size and at ten times that, and what a JSON schema costs a reply.
//!
//! `cargo bench -p jumar-tests --bench text -- MODEL`; the model's tokenizer and speed are what is measured.

use std::hint::black_box;
use std::time::{Duration, Instant};

use jumar::internals::read_reply;
use jumar::{Chat, Engine, Event, Format, Message, ReasoningParser, Request, Tool};
use serde_json::{Map, json};

const PROSE: &str = "The climber reached the ledge at 4:30, and said \"北壁\" twice.\n";

fn main() -> jumar::Result<()> {
    let fixture = || jumar_tests::fixtures::path("qwen3").display().to_string();
    let model = std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_else(fixture);
    let engine = Engine::builder(model).reasoning_parser(ReasoningParser::Qwen3).build()?;

    println!("{:<52}{:>12}{:>12}{:>7}", "", "usual", "ten times", "ratio");
    prompts(&engine);
    replies(&engine)?;
    schema_cost(&engine)
}

/// Prints the best of five times for `work(prepare(size))`, at `usual` and at ten times that.
fn compare<T>(name: &str, usual: usize, prepare: impl Fn(usize) -> T, work: impl Fn(&T)) {
    let [small, large] = [usual, 10 * usual].map(|size| {
        let input = prepare(size);
        let time = |_| {
            let start = Instant::now();
            work(black_box(&input));
            start.elapsed()
        };
        (0..5).map(time).min().unwrap_or_default()
    });
    println!("{name:<52}{small:>12.2?}{large:>12.2?}{:>7.1}", large.div_duration_f64(small));
}

fn prompts(engine: &Engine) {
    let tokenize = |request: &Request| drop(black_box(engine.tokenize(request.clone()).expect("a valid prompt")));
    for (name, unit) in [("prose", PROSE), ("one word", "a"), ("spaces", " ")] {
        compare(
            &format!("Tokenising 32 kB of {name}"),
            32_000,
            |bytes| unit.repeat(bytes / unit.len()).into(),
            tokenize,
        );
    }
    compare(
        "Rendering and tokenising 100 turns",
        100,
        |turns| Request::chat(vec![Message::user(PROSE); turns]),
        tokenize,
    );
    let schema = |size| {
        let properties: Map<_, _> = (0..size).map(|n| (format!("field_{n}"), json!({"type": "string"}))).collect();
        let required: Vec<_> = properties.keys().collect();
        Request::new("a")
            .format(Format::JsonSchema(json!({"type": "object", "properties": properties, "required": required})))
    };
    compare("Compiling a schema of 50 properties", 50, schema, |request| {
        drop(engine.prepare(request.clone()).expect("a valid schema"))
    });
}

fn replies(engine: &Engine) -> jumar::Result<()> {
    let with_stops =
        |count| (0..count).fold(Request::new("a"), |request, n| request.stop(format!("The climber fell {n}")));
    let with_tools = |template: &str| {
        let mut chat = Chat::new([Message::user("a")]).tool(Tool::new("f"));
        chat.template = Some(template.into());
        Request::new(chat)
    };
    let encode = |text: &str| engine.tokenizer().encode(text, false);
    let body = encode(&PROSE.replace(['"', '\n'], "</p"))?;
    for (name, request, opening) in [
        ("plain text", Request::new("a"), ""),
        ("text with 4 stop strings", with_stops(4), ""),
        ("text with 256 stop strings", with_stops(256), ""),
        ("thoughts", with_tools("a"), "<think>"),
        ("a call in JSON", with_tools("a"), r#"<tool_call>{"name": "f", "arguments": {"s": ""#),
        ("a call in XML", with_tools("<function="), "<tool_call><function=f><parameter=s>"),
    ] {
        let prepared = engine.prepare(request)?;
        let opening = encode(opening)?;
        let tokens = |count| opening.iter().chain(body.iter().cycle()).copied().take(count).collect::<Vec<_>>();
        compare(&format!("Reading 4,000 tokens of {name}"), 4000, tokens, |tokens| {
            drop(black_box(read_reply(&prepared, tokens)))
        });
    }
    Ok(())
}

/// Runs free and bound replies in turn, and compares their mean times for a token.
fn schema_cost(engine: &Engine) -> jumar::Result<()> {
    let person = json!({
        "type": "object",
        "properties": {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer", "minimum": 0, "maximum": 120}, "bio": {"type": "string"}},
        "required": ["name", "age", "bio"],
        "additionalProperties": false,
    });
    let schema = Format::JsonSchema(json!({"type": "array", "items": person, "minItems": 10}));
    let mut times = [Vec::new(), Vec::new()];
    for seed in 0..4 {
        for (format, times) in [None, Some(schema.clone())].into_iter().zip(&mut times) {
            let mut request = Request::new("Some people, in JSON:").temperature(0.7).seed(seed).max_tokens(49);
            request.format = format;
            request.sampling.top_k = Some(20);
            request.stopping.ignore_eos = true;
            let deltas = engine.generate(request)?.into_iter().filter(|event| matches!(event, Ok(Event::Delta(_))));
            let arrivals: Vec<Instant> = deltas.map(|_| Instant::now()).collect();
            times.push((arrivals[48] - arrivals[0]) / 48);
        }
    }
    let [free, bound] = times.map(|times| times.iter().sum::<Duration>() / 4);
    let cost = 100.0 * (1.0 - free.div_duration_f64(bound));
    println!("A token takes {free:.2?} when free and {bound:.2?} under a schema, which costs {cost:.1}% of the speed");
    Ok(())
}
