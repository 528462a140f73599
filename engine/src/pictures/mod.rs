//! From the pictures of a request to what a vision tower takes.
//!
//! A request's files are all read and measured, as an [`Album`], before any is decoded. So every limit is checked, and
//! the prompt's length is known, while a picture has cost no more than its own bytes.

mod address;
mod album;
mod cache;
mod pixels;
mod remote;
mod source;
#[cfg(test)]
mod tests;
mod workload;

use std::num::NonZero;
use std::sync::Mutex;

use jumar_devices::TokenId;
use jumar_models::{FRAME_SAMPLING, Model, Preprocessor};
use serde_json::Value;

pub(crate) use self::album::{Album, Spot};
use self::cache::Cache;
pub(crate) use self::cache::bytes_of;
use self::source::Sources;
use self::workload::Workload;
use crate::text::Markup;
use crate::{EngineBuilder, Error, Limits, Media, MediaOptions, Result, Tokenizer};

/// Pictures are decoded on one in this many of the cores, so that the others go on with steps and with text.
const CORE_PARTS: usize = 4;
/// With fewer, one large picture would hold up all small ones. Each may take a gigabyte, so there are never many.
const DECODERS: (usize, usize) = (2, 8);

/// What an engine's options on pictures come to. It is made before the weights load, so that a wrong one fails at once.
pub(crate) struct Supply {
    sources: Sources,
    workload: Workload,
    cache: Mutex<Cache>,
    background: [u8; 3],
    fps: f64,
}

/// What an engine whose model sees pictures has.
pub(crate) struct Viewer {
    supply: Supply,
    preprocessor: Preprocessor,
    pub markup: Markup,
    /// The tokens that stand for a part of a still, and of a video.
    pads: [TokenId; 2],
    /// The most tokens of one picture that the devices have room for.
    room: usize,
    limits: Limits,
}

impl Supply {
    /// The inner error says why the model sees no pictures.
    pub fn for_model(model: &Model, builder: &EngineBuilder) -> Result<Result<Self, String>> {
        let EngineBuilder { media, load, limits, .. } = builder;
        let overrides = &load.processor_overrides;
        if model.config().contains_key("vision_config") {
            let checked = Preprocessor::default().with_overrides(overrides);
            checked.map_err(|error| Error::Startup(format!("--mm-processor-kwargs: {error}")))?;
        }
        if let Err(reason) = model.tower() {
            let is_off = limits.pictures == 0 && limits.videos == 0;
            let has_limits = !is_off && media_limits(limits) != media_limits(&Limits::default());
            if has_limits || *media != MediaOptions::default() || !overrides.is_empty() {
                tracing::warn!("Each flag on pictures has no effect here: {reason}");
            }
            return Ok(Err(reason));
        }
        let scopes = overrides.values().filter_map(Value::as_object).chain([overrides]);
        for key in scopes.flat_map(|scope| scope.keys()).filter(|key| FRAME_SAMPLING.contains(&key.as_str())) {
            tracing::warn!("--mm-processor-kwargs {key} has no effect here: every frame of a list is shown");
        }
        Self::new(media).map(Ok)
    }

    fn new(options: &MediaOptions) -> Result<Self> {
        if !is_rate(options.fps) {
            return Err(Error::Startup(format!("a video's frames a second must be {RATES}, not {}", options.fps)));
        }
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Ok(Self {
            sources: Sources::new(options).map_err(Error::Startup)?,
            workload: Workload::new((cores / CORE_PARTS).clamp(DECODERS.0, DECODERS.1)),
            cache: Mutex::new(Cache::new(options.cache_bytes)),
            background: options.background,
            fps: options.fps,
        })
    }
}

impl Viewer {
    /// `room` is that of the devices' shelves. An error says why the engine cannot be shown pictures.
    pub fn new(
        supply: Supply,
        model: &Model,
        tokenizer: &Tokenizer,
        room: usize,
        limits: Limits,
    ) -> Result<Self, String> {
        if room == 0 {
            return Err("the vision tower was left out, as the log of the start explains".into());
        }
        let preprocessor = model.preprocessor().map_err(|error| error.to_string())?;
        let token = |key: &str, usual: &str| {
            let configured = model.config().get(key).and_then(Value::as_u64).and_then(|id| TokenId::try_from(id).ok());
            let found = configured.or_else(|| tokenizer.id(usual)).and_then(|id| Some((id, tokenizer.spelling(id)?)));
            found.ok_or_else(|| format!("the tokenizer lacks the token that `{key}` names, such as {usual}"))
        };
        let (picture_pad, picture) = token("image_token_id", "<|image_pad|>")?;
        let (video_pad, video) = token("video_token_id", "<|video_pad|>")?;
        let (_, start) = token("vision_start_token_id", "<|vision_start|>")?;
        let (_, end) = token("vision_end_token_id", "<|vision_end|>")?;
        let markup = Markup { start, end, picture, video, frames: preprocessor.temporal, fps: supply.fps };
        Ok(Self { supply, preprocessor, markup, pads: [picture_pad, video_pad], room, limits })
    }

    /// Checks what can be known of a request's pictures and videos without reading them.
    pub fn check<'a>(&self, media: impl Iterator<Item = &'a Media>) -> Result<()> {
        let refuse = |complaint: String| Err(Error::invalid("messages", complaint));
        let mut pictures = 0;
        let mut videos = 0;
        let mut frames = 0;
        for media in media {
            let Media::Video(video) = media else {
                pictures += 1;
                continue;
            };
            videos += 1;
            frames += video.frames.len();
            if video.frames.is_empty() {
                return refuse("has a video without frames".into());
            }
            if let Some(fps) = video.fps.filter(|&fps| !is_rate(fps)) {
                return refuse(format!("has a video whose frames a second must be {RATES}, not {fps}"));
            }
            if let Some(numbers) = video.numbers.as_ref().filter(|numbers| numbers.len() != video.frames.len()) {
                return refuse(format!("has a video with {} frames and {} indices", video.frames.len(), numbers.len()));
            }
        }
        for (count, most, what, flag) in [
            (pictures, self.limits.pictures, "pictures", "--limit-mm-per-prompt"),
            (videos, self.limits.videos, "videos", "--limit-mm-per-prompt"),
            (frames, self.limits.frames, "frames of video", "--max-video-frames"),
        ] {
            if count > most {
                return refuse(format!("has {count} {what}, and the limit is {most} ({flag})"));
            }
        }
        Ok(())
    }
}

fn media_limits(limits: &Limits) -> impl PartialEq + use<> {
    let Limits { pictures, videos, frames, picture_pixels, media_pixels, media_bytes, fetch_time, .. } = *limits;
    (pictures, videos, frames, picture_pixels, media_pixels, media_bytes, fetch_time)
}

const RATES: &str = "at least 0.000001";

fn is_rate(fps: f64) -> bool {
    fps.is_finite() && fps >= 1e-6
}
