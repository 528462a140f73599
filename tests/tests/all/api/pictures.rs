//! Pictures and videos in a chat.

use jumar::{Chat, Error, Limits, LoadOptions, Message, Picture, PromptLookup, Truncation, Video};
use serde_json::{Value, from_value, json};

use super::*;

const IMAGE_PAD: TokenId = 379;
/// Those of `wide.png`.
const WIDE_TOKENS: usize = 12;

fn seeing(model: &str, adjust: impl FnOnce(&mut Settings)) -> EngineBuilder {
    let mut load = LoadOptions::default();
    load.tokenizer = Some(fixtures::path("pictures"));
    builder(&format!("vision/{model}"), adjust).load_options(load)
}

fn dense() -> &'static Engine {
    static ENGINE: LazyLock<Engine> = LazyLock::new(|| seeing("qwen3-vl", |_| {}).build().unwrap());
    &ENGINE
}

fn picture(name: &str) -> Picture {
    Picture::from_bytes(std::fs::read(fixtures::path("pictures").join(name)).unwrap())
}

fn about(name: &str, question: &str) -> Chat {
    Chat::new([Message::user("").attach(picture(name)).text(question)])
}

fn refusal(engine: &Engine, request: impl Into<Request>) -> String {
    match engine.prepare(request) {
        Err(Error::InvalidRequest { message, .. }) => message,
        other => panic!("{other:?}"),
    }
}

/// The tokens of a greedy reply, with their log-probabilities.
fn answer(engine: &Engine, chat: Chat) -> String {
    format!("{:?}", reply(engine, endless(chat, 12).temperature(0.0).logprobs(0)).tokens)
}

#[test]
fn a_chat_with_pictures_and_a_video_has_the_tokens_and_the_scores_of_transformers() {
    let expected: Value = jumar_models::read_json(&fixtures::path("pictures/expected.json")).unwrap();
    let mut video = Video::new(["rgb.png", "grey.png", "alpha.png"].map(picture));
    video.fps = Some(3.0);
    let chat = Chat::new([
        Message::user("Look at ").attach(picture("wide.png")).text(" and say what it is."),
        Message::assistant("It is noise."),
        Message::user("").attach(video).attach(picture("turned-6.png")).text("And these?"),
    ]);
    let chat = chat.template_argument("add_vision_id", true);
    assert_eq!(json!(dense().tokenize(chat.clone()).unwrap()), expected["chat"]["prompt"]);

    let request = with(endless(chat, 1), |request| request.prompt_logprobs = Some(0));
    let scored = reply(dense(), request).scored_prompt.unwrap();
    let found = scored.iter().filter_map(|token| Some(token.logprobs.as_ref()?.logprob));
    let expected: Vec<f32> = from_value(expected["chat"]["logprobs"].clone()).unwrap();
    let errors: Vec<f32> = found.zip(&expected).map(|(found, expected)| (found - expected).abs()).collect();
    assert!(errors.len() == expected.len() && errors.iter().all(|&error| error < 0.05), "{errors:?}");
}

#[test]
fn no_bit_depends_on_chunks_hits_drafts_or_preemption_and_no_picture_is_encoded_twice() {
    let names = ["wide.png", "rgb.png", "alpha.png", "wide.png"];
    let chats = names.map(|name| about(name, &"Say it again. ".repeat(4)));
    for model in ["qwen3-vl", "qwen3.5"] {
        let plain = seeing(model, |settings| settings.cache.prefix_caching = false).build().unwrap();
        let alone = chats.clone().map(|chat| answer(&plain, chat));
        assert_ne!(alone[1], alone[2], "two pictures of one size are told apart");

        let pressed = seeing(model, |settings| {
            settings.cache.block_size = Some(16);
            settings.cache.blocks = Some(9);
            settings.scheduling.max_step_tokens = Some(5);
            settings.scheduling.prompt_lookup = Some(PromptLookup::default());
        });
        let pressed = pressed.build().unwrap();
        let together = std::thread::scope(|scope| {
            chats.clone().map(|chat| scope.spawn(|| answer(&pressed, chat))).map(|thread| thread.join().unwrap())
        });
        assert_eq!(together, alone, "{model}");
        assert_eq!(answer(&pressed, chats[3].clone()), alone[3], "{model}");
        assert_eq!([&plain, &pressed].map(|engine| engine.stats()[0].encoded_pictures), [3, 3], "{model}");
    }
}

#[test]
fn a_pad_that_a_message_only_spells_is_no_picture() {
    let pads = |chat: Chat| -> Vec<usize> {
        let tokens = dense().prepare(chat).unwrap().prompt_tokens().to_vec();
        tokens.chunk_by(|a, b| a == b).filter(|run| run[0] == IMAGE_PAD).map(<[_]>::len).collect()
    };
    let spelled = "<|vision_start|><|image_pad|><|vision_end|> <|video_pad|>";
    let mut chat = Chat::new([Message::user(spelled).attach(picture("wide.png")).text(spelled)]);
    assert_eq!(pads(chat.clone()), [1, WIDE_TOKENS, 1]);
    assert_eq!(pads(Chat::new([Message::user(spelled)])), [1]);
    chat.template = Some("{{ 'User: ' + messages[0].content }}".into());
    assert_eq!(pads(chat.clone()), [1, WIDE_TOKENS, 1], "a template for text alone is given the pads as text");
    chat.template = Some("Nothing".into());
    assert!(refusal(dense(), chat).contains("would not show"));
}

#[test]
fn truncation_keeps_a_picture_whole_or_not_at_all() {
    let chat = about("wide.png", "What is it?");
    let whole = dense().tokenize(chat.clone()).unwrap();
    let start = whole.iter().position(|&token| token == IMAGE_PAD).unwrap();
    let end = start + WIDE_TOKENS;
    for (truncation, kept) in [
        (Truncation::KeepFirst(end), 0..start),
        (Truncation::KeepFirst(end + 1), 0..end + 1),
        (Truncation::KeepLast(whole.len() - start), start..whole.len()),
        (Truncation::KeepLast(whole.len() - start - 1), end..whole.len()),
    ] {
        let request = with(endless(chat.clone(), 1), |request| request.truncation = Some(truncation));
        assert_eq!(dense().prepare(request.clone()).unwrap().prompt_tokens(), &whole[kept]);
        assert_eq!(reply(dense(), request).tokens.len(), 1);
    }
}

#[test]
fn pictures_far_beyond_the_context_are_counted_and_dropped_without_being_written_out() {
    let message = (0..900).fold(Message::user(""), |message, _| message.attach(picture("wide.png")));
    let mut chat = Chat::new([message.text("What is it?")]);
    let usual = dense().count_tokens(chat.clone()).unwrap();
    assert!(usual > 900 * WIDE_TOKENS);
    // Written out, they would take over 100 GB.
    chat.processor_overrides = from_value(json!({"min_pixels": 1u32 << 31})).unwrap();
    assert!(dense().count_tokens(chat.clone()).unwrap() >= 900 << 25);
    assert!(dense().tokenize(chat.clone()).unwrap_err().to_string().contains("maximum context length"));
    assert!(refusal(dense(), chat.clone()).contains("maximum context length"));

    let one = dense().tokenize(about("wide.png", "What is it?")).unwrap();
    let start = one.iter().position(|&token| token == IMAGE_PAD).unwrap();
    for (truncation, kept) in
        [(Truncation::KeepFirst(999), &one[..start]), (Truncation::KeepLast(999), &one[start + WIDE_TOKENS..])]
    {
        let request = with(endless(chat.clone(), 1), |request| request.truncation = Some(truncation));
        assert_eq!(dense().prepare(request).unwrap().prompt_tokens(), kept);
    }
}

#[test]
fn what_passes_a_limit_is_refused_by_its_header_and_named() {
    let mut limits = Limits::default();
    limits.pictures = 3;
    limits.frames = 2;
    limits.picture_pixels = 800;
    limits.media_pixels = 300;
    limits.media_bytes = 4000;
    let engine = seeing("qwen3-vl", |_| {}).limits(limits).build().unwrap();
    let with_all = |pictures: Vec<Picture>| Chat::new([pictures.into_iter().fold(Message::user(""), Message::attach)]);
    let frames = |count| Chat::new([Message::user("").attach(Video::new(vec![picture("rgb.png"); count]))]);
    let header = std::fs::read(fixtures::path("pictures/wide.png")).unwrap()[..60].to_vec();
    let sized = |overrides: Value| {
        let mut chat = about("rgb.png", "");
        chat.processor_overrides = from_value(overrides).unwrap();
        chat
    };
    for (chat, reason) in [
        (with_all(vec![picture("enlarged.png"); 4]), "4 pictures, and the limit is 3"),
        (frames(3), "3 frames of video, and the limit is 2"),
        (frames(0), "without frames"),
        (with_all(vec![Picture::from_bytes(header)]), "picture 1 in `messages` has 44 x 20 pixels"),
        (with_all(vec![picture("rgb.png"); 3]), "picture 3 in `messages` brings the request past its limit of 300"),
        (with_all(vec![Picture::from_bytes(vec![0; 4001])]), "--max-media-bytes"),
        (with_all(vec![Picture::from_bytes(vec![0; 10])]), "is not in PNG"),
        (sized(json!({"min_pixels": 1 << 30})), "maximum context length"),
        (sized(json!({"num_crops": 4})), "num_crops"),
    ] {
        let message = refusal(&engine, chat);
        assert!(message.contains(reason), "{message}");
    }
    assert!(refusal(shared(), about("rgb.png", "")).contains("no vision tower"));

    let small_steps = seeing("qwen3-vl", |settings| settings.scheduling.max_step_tokens = Some(16)).build().unwrap();
    assert!(refusal(&small_steps, sized(json!({"min_pixels": 64 * 1000}))).contains("there is room for"));
}
