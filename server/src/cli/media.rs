//! The flags on pictures and videos.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args};
use jumar::{Limits, LoadOptions, MediaOptions};
use serde_json::Value;

use super::values::{Object, count, gibibytes, object, set, timeout};

/// Where pictures may come from, how they are read, and how many a request may have.
#[derive(Args, Debug)]
#[command(next_help_heading = "Pictures")]
pub struct MediaArgs {
    /// The folder within which file: URLs are read [default: none is]
    #[arg(long, value_name = "FOLDER")]
    allowed_local_media_path: Option<String>,
    /// The only hosts that pictures are fetched from, at any address [default: all hosts, at public addresses]
    #[arg(long, value_name = "HOST", num_args = 1.., action = ArgAction::Set)]
    allowed_media_domains: Vec<String>,
    /// The most of each kind in a request, such as '{"image": 4, "video": 0}' [default: 999 of each]
    #[arg(long, value_name = "JSON", value_parser = counts)]
    limit_mm_per_prompt: Option<Object>,
    /// The sizes that pictures are given, such as '{"max_pixels": 1048576}' [default: the checkpoint's]
    #[arg(long, value_name = "JSON", value_parser = object)]
    mm_processor_kwargs: Option<Object>,
    /// '{"image": {"rgba_background_color": [255, 255, 255]}, "video": {"fps": 1}}', which are the defaults
    #[arg(long, value_name = "JSON", value_parser = object)]
    media_io_kwargs: Option<Object>,
    /// The memory for pictures that are kept decoded for later requests [default: 0.25]
    #[arg(long, value_name = "GIB", value_parser = gibibytes)]
    mm_processor_cache_gb: Option<usize>,
    /// The frames of all videos in a request [default: 768]
    #[arg(long, value_name = "N", value_parser = count)]
    max_video_frames: Option<usize>,
    /// The pixels of one picture or frame, before it is resized [default: 64M]
    #[arg(long, value_name = "N", value_parser = count)]
    max_picture_pixels: Option<usize>,
    /// Those of all in a request [default: 2G]
    #[arg(long, value_name = "N", value_parser = count)]
    max_media_pixels: Option<usize>,
    /// The files of all in a request [default: 64M]
    #[arg(long, value_name = "BYTES", value_parser = count)]
    max_media_bytes: Option<usize>,
    /// The time to download them [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = timeout)]
    media_timeout: Option<Duration>,
}

/// A JSON object, or `image=4,video=0` as older launch lines have it.
fn counts(text: &str) -> Result<Object, String> {
    let pair = |pair: &str| {
        let (kind, count) = pair.split_once('=')?;
        Some((kind.trim().to_owned(), count.trim().parse::<usize>().ok()?.into()))
    };
    text.split(',').map(pair).collect::<Option<Object>>().map_or_else(|| object(text), Ok)
}

impl MediaArgs {
    /// Writes the flags over `limits` and `load`, and adds to `notes` what has no effect.
    pub fn apply(
        &self,
        limits: &mut Limits,
        load: &mut LoadOptions,
        notes: &mut Vec<String>,
    ) -> Result<MediaOptions, String> {
        set(&mut limits.frames, self.max_video_frames);
        set(&mut limits.picture_pixels, self.max_picture_pixels);
        set(&mut limits.media_pixels, self.max_media_pixels);
        set(&mut limits.media_bytes, self.max_media_bytes);
        set(&mut limits.fetch_time, self.media_timeout);
        self.apply_counts(limits, notes)?;
        load.language_model_only |= limits.pictures == 0 && limits.videos == 0;
        load.processor_overrides = self.mm_processor_kwargs.clone().unwrap_or_default();

        let mut options = MediaOptions::default();
        options.local_folder =
            self.allowed_local_media_path.as_ref().filter(|path| !path.is_empty()).map(PathBuf::from);
        options.domains.clone_from(&self.allowed_media_domains);
        set(&mut options.cache_bytes, self.mm_processor_cache_gb);
        self.apply_io(&mut options, notes)?;
        Ok(options)
    }

    fn apply_counts(&self, limits: &mut Limits, notes: &mut Vec<String>) -> Result<(), String> {
        for (kind, value) in self.limit_mm_per_prompt.iter().flatten() {
            let name = format!("--limit-mm-per-prompt {kind}");
            let limit = match kind.as_str() {
                "image" => &mut limits.pictures,
                "video" => &mut limits.videos,
                _ => {
                    notes.push(format!("{name} has no effect here: the kinds are image and video"));
                    continue;
                }
            };
            for key in value.as_object().into_iter().flat_map(Object::keys).filter(|key| *key != "count") {
                notes.push(format!("{name}.{key} has no effect here: no trial run measures the memory of pictures"));
            }
            let count = if value.is_object() { &value["count"] } else { value };
            set(limit, typed(count, &name, "a whole number from 0")?);
        }
        Ok(())
    }

    fn apply_io(&self, options: &mut MediaOptions, notes: &mut Vec<String>) -> Result<(), String> {
        for (kind, members) in self.media_io_kwargs.iter().flatten() {
            let members: Option<Object> = typed(members, &format!("--media-io-kwargs {kind}"), "an object")?;
            for (key, value) in members.iter().flatten() {
                let name = format!("--media-io-kwargs {kind}.{key}");
                match (kind.as_str(), key.as_str()) {
                    ("image", "rgba_background_color") => options.background = typed(value, &name, "three bytes")?,
                    // To vLLM, a rate that is not positive means none.
                    ("video", "fps") => {
                        set(&mut options.fps, Some(typed::<f64>(value, &name, "a number")?).filter(|&fps| fps > 0.0))
                    }
                    ("video", _) => notes.push(format!("{name} has no effect here: every frame of a list is shown")),
                    _ => notes.push(format!("{name} has no effect here")),
                }
            }
        }
        Ok(())
    }
}

fn typed<T: serde::de::DeserializeOwned>(value: &Value, name: &str, expected: &str) -> Result<T, String> {
    T::deserialize(value).map_err(|_| format!("{name}: expected {expected}, not {value}"))
}
