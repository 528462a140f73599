//! Starting, streaming, cancelling and stopping.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt};
use jumar::{Engine, Error, Event, GenerationConfig, LoadOptions, Message, PlanOptions, Request};
use jumar_tests::fixtures;
use serde_json::{Map, json};

use super::{builder, endless, ids, reply, shared, with};

fn wait_until_idle(engine: &Engine) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while engine.stats().iter().any(|stats| stats.running + stats.waiting + stats.used_blocks > 0) {
        assert!(Instant::now() < deadline, "{:?}", engine.stats());
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[test]
fn an_async_runtime_and_a_plain_thread_get_the_same_events() {
    let request = || with(endless("Once", 12).seed(3), |r| r.prompt_logprobs = Some(0));
    let events: Vec<Event> = shared().generate(request()).unwrap().into_iter().map(Result::unwrap).collect();
    assert!(matches!(events[..3], [Event::Started { .. }, Event::PromptScored { .. }, Event::Delta(_)]));
    assert_eq!(events.len(), 14);

    for mut runtime in [tokio::runtime::Builder::new_current_thread(), tokio::runtime::Builder::new_multi_thread()] {
        let task = async move {
            let engine = builder("qwen3", |_| {}).build().unwrap();
            let streamed: Vec<Event> = engine.generate(request()).unwrap().map(Result::unwrap).collect().await;
            (streamed, engine.generate(request()).unwrap().response().await.unwrap())
        };
        let runtime = runtime.build().unwrap();
        let (streamed, whole) = runtime.block_on(runtime.spawn(task)).unwrap();
        assert_eq!(streamed, events);
        assert_eq!(whole.text(), events.iter().map(Event::text).collect::<String>());
    }
}

#[test]
fn a_stream_that_was_left_pending_can_be_finished_by_blocking() {
    let mut generation = shared().generate(endless("a", 40)).unwrap();
    while futures_util::FutureExt::now_or_never(generation.next()).flatten().is_some() {}
    assert_eq!(generation.wait().unwrap().usage.completion_tokens, 40);
}

#[tokio::test]
async fn a_generation_works_with_the_usual_stream_adapters_on_any_thread() {
    fn is_shareable<T: Send + Sync + 'static>() {}
    is_shareable::<(Engine, jumar::EngineBuilder, jumar::Prepared, jumar::Tokenizer, Request, Event, Error)>();
    let mut generation = shared().generate(endless("a", 1)).unwrap();
    let first = tokio::spawn(async move { generation.try_next().await });
    assert!(matches!(first.await.unwrap(), Ok(Some(Event::Started { .. }))));
}

#[test]
fn dropping_a_generation_cancels_it() {
    let engine = builder("qwen3", |_| {}).build().unwrap();
    let mut events = engine.generate(endless("a", 2000).choices(3)).unwrap().into_iter();
    assert!(events.any(|event| matches!(event, Ok(Event::Delta(_)))));
    drop(events);
    reply(&engine, endless("a", 1));
    wait_until_idle(&engine);
    assert!(engine.stats()[0].generated_tokens < 6000);
}

#[test]
fn a_generation_keeps_its_engine_alive() {
    let generation = builder("qwen3", |_| {}).build().unwrap().generate(endless("a", 30)).unwrap();
    assert_eq!(generation.wait().unwrap().choices[0].tokens.len(), 30);
}

#[test]
fn a_shutdown_fails_what_is_left_and_refuses_what_comes() {
    let engine = builder("qwen3", |settings| settings.scheduling.max_sequences = 1).build().unwrap();
    let generation = engine.generate(endless("a", 2000).choices(50)).unwrap();
    assert_eq!(engine.health(), Ok(()));
    engine.clone().shutdown();
    assert!(matches!(generation.wait(), Err(Error::Stopped(_))));
    assert!(matches!(engine.health(), Err(Error::Stopped(_))));
    assert!(matches!(engine.generate("a"), Err(Error::Stopped(_))));
    assert_eq!(tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(engine.stopped()), Ok(()));
}

#[test]
fn prompts_and_choices_are_numbered_in_order_and_counted_once() {
    let engine = shared();
    let requests = [endless(vec![1, 2, 3], 5).seed(10).choices(2), endless(vec![4], 6).seed(20).choices(2)];
    let response = engine.submit(requests.map(|request| engine.prepare(request).unwrap())).unwrap().wait().unwrap();
    assert_eq!((response.usage.prompt_tokens, response.usage.completion_tokens), (4, 22));
    assert_eq!(response.choices[1], reply(engine, endless(vec![1, 2, 3], 5).seed(11)));
    assert_eq!(response.choices[2], reply(engine, endless(vec![4], 6).seed(20)));
    assert_ne!(response.choices[2], response.choices[3]);
}

#[test]
fn cached_tokens_are_reported_and_a_salt_keeps_them_apart() {
    let cached = |salt: &str| {
        let request = with(endless(vec![7; 300], 1), |r| r.cache_salt = Some(salt.into()));
        shared().generate(request).unwrap().wait().unwrap().usage.cached_tokens
    };
    assert_eq!((cached("a"), cached("b")), (0, 0));
    assert!(cached("a") >= 256);
}

#[test]
fn an_engine_seed_repeats_unseeded_requests() {
    let run = |seed| {
        let engine = builder("qwen3", |_| {}).seed(seed).build().unwrap();
        [0, 1].map(|_| ids(&reply(&engine, endless("a", 10))))
    };
    let first = run(1);
    assert!(first == run(1) && first != run(2) && first[0] != first[1]);
}

#[test]
fn the_generation_config_gives_the_defaults() {
    let folder = fixtures::copy("qwen3");
    fixtures::edit_json(&folder.path().join("generation_config.json"), |json| {
        json.extend([("top_k".into(), json!(1)), ("max_new_tokens".into(), json!(9))]);
    });
    let engine = builder("qwen3", |_| {})
        .generation_config(GenerationConfig::Folder(folder.path().into()))
        .generation_overrides(Map::from_iter([("max_new_tokens".into(), json!(7))]));
    let choice = reply(&engine.build().unwrap(), with(Request::new("a"), |r| r.stopping.ignore_eos = true));
    assert_eq!(choice, reply(shared(), endless("a", 7).temperature(0.0)));
}

#[test]
fn a_folder_without_a_tokenizer_is_refused_unless_one_is_given_or_the_weights_are_made_up() {
    let bare = |change: fn(&mut LoadOptions)| {
        let mut load = LoadOptions::default();
        change(&mut load);
        builder("forms/qwen3-odd", |_| {}).load_options(load).build()
    };
    assert!(bare(|_| {}).unwrap_err().to_string().contains("tokenizer.json"));
    let borrowed = bare(|load| load.tokenizer = Some(fixtures::path("qwen3"))).unwrap();
    assert_eq!(borrowed.tokenize("the end"), shared().tokenize("the end"));
    let made_up = bare(|load| load.dummy_weights = true).unwrap();
    assert_eq!(made_up.tokenize("hi").unwrap(), [104, 105]);
    assert!(
        made_up.prepare(Request::chat([Message::user("hi")])).unwrap_err().to_string().contains("no chat template")
    );
    assert!(builder("qwen3", |_| {}).chat_template("{% if").build().unwrap_err().to_string().contains("chat template"));
}

#[test]
fn a_plan_needs_neither_weights_nor_the_device() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(fixtures::path("qwen3-moe").join("config.json"), folder.path().join("config.json")).unwrap();
    let plan = |soc: Option<&str>, memory| {
        let mut options = PlanOptions::default();
        options.soc = soc.map(Into::into);
        options.memory = memory;
        Engine::builder(&folder).plan(&options)
    };
    assert!(plan(None, None).unwrap().contains("on the CPU"));
    assert!(plan(Some("Ascend910B4"), None).unwrap().contains("Ascend910B4 with 32"));
    assert!(plan(Some("Ascend310P3"), Some(1000)).unwrap().contains("does not fit"));
    assert!(plan(Some("Abacus"), None).unwrap_err().to_string().contains("Abacus"));
}

#[test]
fn a_model_that_was_saved_quantised_replies_as_it_did_before() {
    let folder = tempfile::tempdir().unwrap();
    let mut load = LoadOptions::default();
    assert!(builder("qwen3", |_| {}).quantize(&folder).unwrap_err().to_string().contains("w8a8"));
    load.quantization = Some("w8a8".into());
    let original = builder("qwen3", |_| {}).load_options(load);
    original.quantize(&folder).unwrap();
    let saved = builder(&folder.path().display().to_string(), |_| {});
    let [before, after] = [original, saved].map(|b| reply(&b.build().unwrap(), endless("a", 8).seed(1).logprobs(0)));
    assert_eq!(before, after);
}
