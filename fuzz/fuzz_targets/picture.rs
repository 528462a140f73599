//! A picture is decoded, or refused as the fault of its request.
#![no_main]

use std::sync::LazyLock;

use jumar::{DeviceKind, Engine, Error, Limits, LoadOptions, Message, Picture, Request, Settings};
use jumar_fuzz::fixture;

const FILES: [&str; 8] = [
    "alpha.png",
    "palette.png",
    "palette.bmp",
    "animated.gif",
    "lossless.webp",
    "lossy.webp",
    "subsampled.jpg",
    "turned.jpg",
];

static ENGINE: LazyLock<Engine> = LazyLock::new(|| {
    let mut settings = Settings::default();
    settings.device.kind = DeviceKind::Cpu;
    settings.device.threads = Some(1);
    let mut load = LoadOptions::default();
    load.tokenizer = Some(fixture("pictures"));
    let mut limits = Limits::default();
    limits.picture_pixels = 1 << 16;
    let builder = Engine::builder(fixture("vision/qwen3-vl")).settings(settings).load_options(load).limits(limits);
    builder.build().expect("the fixture loads")
});

/// The first byte chooses a valid file, and the others change its bytes. Or they are the file, or its URL's content.
fn picture(choice: u8, edits: &[u8]) -> Picture {
    let Some(name) = FILES.get(usize::from(choice) % (FILES.len() + 2)) else {
        let url = || Picture::from_url(format!("data:{}", String::from_utf8_lossy(edits)));
        return if choice.is_multiple_of(2) { Picture::from_bytes(edits) } else { url() };
    };
    let mut file = std::fs::read(fixture("pictures").join(name)).expect("the fixture has it");
    for &[low, high, byte] in edits.as_chunks().0 {
        let at = usize::from(u16::from_le_bytes([low, high])) % file.len();
        file[at] = byte;
    }
    Picture::from_bytes(file)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&choice, edits)) = bytes.split_first() else { return };
    match ENGINE.prepare(Request::chat([Message::user("").attach(picture(choice, edits))])) {
        Ok(prepared) => assert!(prepared.prompt_tokens().len() < ENGINE.info().max_model_len),
        Err(error) => assert!(matches!(error, Error::InvalidRequest { .. }), "{error}"),
    }
});
