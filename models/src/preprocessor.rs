//! How a checkpoint wants pictures prepared for its vision tower: the size that each is given, and its colours' range.
//!
//! The arithmetic is in doubles and in the order of transformers', since a size that is a tile off is another prompt.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::error::{At, bail};
use crate::json::{Fields, Object, read_optional};
use crate::{Location, Result};

/// A picture's long side is at most so many times its short one.
pub const MAX_ASPECT: usize = 200;
const MAX_PIXELS: usize = u32::MAX as usize;
/// Pillow's number for the bicubic filter.
const BICUBIC: u64 = 3;
/// The options that choose the frames of a video file. A list of frames is taken whole, as vLLM takes it.
pub const FRAME_SAMPLING: [&str; 4] = ["fps", "num_frames", "min_frames", "max_frames"];

/// What `preprocessor_config.json` and its kin say.
#[derive(Clone, Debug, PartialEq)]
pub struct Preprocessor {
    /// The pixels on a patch's side.
    pub patch: usize,
    /// The patches on a token's side.
    pub merge: usize,
    /// The frames in a patch.
    pub temporal: usize,
    /// By channel: a byte `b` enters the tower as `(b / 255 - mean) / std`.
    pub mean: [f32; 3],
    /// See `mean`.
    pub std: [f32; 3],
    picture: Budget,
    video: Budget,
}

/// How many pixels a picture is given, or all the frames of a video together.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Budget {
    least: usize,
    most: usize,
    /// Whether one frame is held to `frame_tokens` too.
    caps_frames: bool,
    frame_tokens: usize,
}

impl Default for Preprocessor {
    /// As Qwen3-VL and Qwen3.5 were published, for a model that comes without the file.
    fn default() -> Self {
        Self {
            patch: 16,
            merge: 2,
            temporal: 2,
            mean: [0.5; 3],
            std: [0.5; 3],
            picture: Budget::between(1 << 16, 1 << 24),
            video: Budget::between(1 << 12, 3 << 23),
        }
    }
}

impl Preprocessor {
    /// Reads a model's files, wherever a version of transformers has put the settings.
    pub fn read(location: &Location) -> Result<Self> {
        let mut preprocessor = Self::default();
        let Location::Folder(folder) = location else { return Ok(preprocessor) };
        if let Some((path, json)) = find(folder, "image_processor", &["preprocessor_config.json"])? {
            preprocessor.read_for_pictures(Fields(&json)).at(&path)?;
        }
        let files = ["video_preprocessor_config.json", "preprocessor_config.json"];
        if let Some((path, json)) = find(folder, "video_processor", &files)? {
            preprocessor.video.read(Fields(&json)).at(&path)?;
        }
        Ok(preprocessor)
    }

    /// What a file leaves out is as transformers' class for Qwen2-VL has it, which all these models use.
    fn read_for_pictures(&mut self, json: Fields) -> Result<()> {
        self.patch = json.size("patch_size", 256)?.unwrap_or(self.patch);
        self.merge = json.size("merge_size", 16)?.unwrap_or(self.merge);
        self.temporal = json.size("temporal_patch_size", 16)?.unwrap_or(self.temporal);
        self.picture = Budget::between(56 * 56, 28 * 28 * 1280);
        self.picture.read(json)?;
        json.read("resample", "3, for bicubic", |value| (value == BICUBIC).then_some(()))?;
        json.read("do_resize", "true", |value| (value == true).then_some(()))?;

        let mut mean = channels(json, "image_mean")?.unwrap_or([0.48145466, 0.4578275, 0.40821073]);
        let mut std = channels(json, "image_std")?.unwrap_or([0.26862954, 0.26130258, 0.27577711]);
        if json.flag("do_normalize")? == Some(false) {
            mean = [0.0; 3];
            std = [1.0; 3];
        }
        if std.iter().any(|&std| !(std as f32).is_normal()) {
            bail!("`image_std` is {std:?}, which cannot be divided by");
        }
        let rescales = json.flag("do_rescale")?.unwrap_or(true);
        let factor = if rescales { json.positive("rescale_factor")?.unwrap_or(1.0 / 255.0) } else { 1.0 };
        self.mean = mean.map(|mean| (mean / (255.0 * factor)) as f32);
        self.std = std.map(|std| (std / (255.0 * factor)) as f32);
        Ok(())
    }

    /// Applies vLLM's `mm_processor_kwargs`. Those under `images_kwargs` or `videos_kwargs` win over the others.
    pub fn with_overrides(mut self, overrides: &Map<String, Value>) -> Result<Self> {
        let all = Fields(overrides);
        check_keys(all, &["images_kwargs", "videos_kwargs"])?;
        for (scope, budget) in [("images_kwargs", &mut self.picture), ("videos_kwargs", &mut self.video)] {
            budget.read(all)?;
            if let Some(own) = all.object(scope)? {
                check_keys(own, &[])?;
                budget.read(own)?;
            }
        }
        Ok(self)
    }

    /// The pixels on a token's side.
    pub fn tile(&self) -> usize {
        self.patch * self.merge
    }

    /// No picture is given more tokens than this, nor are the frames that share their tokens.
    pub fn max_tokens(&self) -> usize {
        let bound = |budget: Budget, frames: usize| {
            let tokens = |pixels: usize| pixels as f64 / (frames * self.tile().pow(2)) as f64;
            let long_side = |tokens: f64| (tokens * MAX_ASPECT as f64).sqrt();
            let least = tokens(budget.least);
            let most = tokens(budget.most.max(budget.frame_floor() * frames));
            // A side is never shrunk below one tile, and both are rounded up where a picture is enlarged.
            let enlarged = least + long_side(least) + long_side(least) / MAX_ASPECT as f64 + 1.0;
            most.max(long_side(most)).max(enlarged) as usize
        };
        bound(self.picture, 1).max(bound(self.video, self.temporal))
    }

    /// The width and the height that a picture is resized to, unless it is too narrow.
    pub fn picture_size(&self, size: [usize; 2]) -> Option<[usize; 2]> {
        self.fit(size, 1, self.picture.least, self.picture.most)
    }

    /// The same for each of a video's `frames`.
    pub fn frame_size(&self, size: [usize; 2], frames: usize) -> Option<[usize; 2]> {
        let Budget { least, mut most, caps_frames, frame_tokens } = self.video;
        let tile = self.tile();
        if caps_frames {
            most = (frame_tokens * tile * tile).min(most / frames).max(self.video.frame_floor()) * frames;
        }
        let scale = (tile as f64 / size[0].min(size[1]) as f64).max(1.0);
        let size = size.map(|side| (side as f64 * scale) as usize);
        self.fit(size, frames.next_multiple_of(self.temporal), least, most)
    }

    fn fit(&self, size: [usize; 2], frames: usize, least: usize, most: usize) -> Option<[usize; 2]> {
        let short_side = size[0].min(size[1]);
        if short_side == 0 || size[0].max(size[1]) > short_side.saturating_mul(MAX_ASPECT) {
            return None;
        }
        let tile = self.tile() as f64;
        let sides = size.map(|side| side as f64);
        let pixels = |[width, height]: [f64; 2]| frames as f64 * width * height;
        let mut tiles = sides.map(|side| (side / tile).round_ties_even());
        let rounded = pixels(tiles.map(|tiles| tiles * tile));
        if rounded > most as f64 {
            let shrinking = (pixels(sides) / most as f64).sqrt();
            tiles = sides.map(|side| (side / shrinking / tile).floor().max(1.0));
        } else if rounded < least as f64 {
            let growth = (least as f64 / pixels(sides)).sqrt();
            tiles = sides.map(|side| (side * growth / tile).ceil());
        }
        Some(tiles.map(|tiles| (tiles * tile) as usize))
    }
}

impl Budget {
    const KEYS: [&str; 5] = ["size", "min_pixels", "max_pixels", "cap_pixels_per_frame", "max_video_tokens"];

    fn between(least: usize, most: usize) -> Self {
        Self { least, most, caps_frames: false, frame_tokens: 768 }
    }

    /// The two edges of `size` are numbers of pixels, in spite of their names. The older keys win over them.
    fn read(&mut self, json: Fields) -> Result<()> {
        for fields in json.object("size")?.into_iter().chain([json]) {
            for key in ["shortest_edge", "min_pixels"] {
                self.least = fields.size(key, MAX_PIXELS)?.unwrap_or(self.least);
            }
            for key in ["longest_edge", "max_pixels"] {
                self.most = fields.size(key, MAX_PIXELS)?.unwrap_or(self.most);
            }
        }
        self.caps_frames = json.flag("cap_pixels_per_frame")?.unwrap_or(self.caps_frames);
        self.frame_tokens = json.size("max_video_tokens", 1 << 20)?.unwrap_or(self.frame_tokens);
        Ok(())
    }

    /// The pixels that a frame keeps under a cap, however many frames there are.
    fn frame_floor(self) -> usize {
        if self.caps_frames { (self.least as f64 * 1.05) as usize } else { 0 }
    }
}

/// The settings under `member` in `processor_config.json`, or else those in the first of `files` that is there.
fn find(folder: &Path, member: &str, files: &[&str]) -> Result<Option<(PathBuf, Object)>> {
    let path = folder.join("processor_config.json");
    if let Some(Value::Object(json)) = read_optional(&path)?.and_then(|mut json| json.remove(member)) {
        return Ok(Some((path, json)));
    }
    for path in files.iter().map(|name| folder.join(name)) {
        if let Some(json) = read_optional(&path)? {
            return Ok(Some((path, json)));
        }
    }
    Ok(None)
}

fn channels(json: Fields, key: &str) -> Result<Option<[f64; 3]>> {
    json.read(key, "a number, or a list of three", |value| match value {
        Value::Array(list) => list.iter().map(Value::as_f64).collect::<Option<Vec<_>>>()?.try_into().ok(),
        lone => lone.as_f64().map(|number| [number; 3]),
    })
}

fn check_keys(json: Fields, scopes: &[&str]) -> Result<()> {
    let sampling = "do_sample_frames";
    json.read(sampling, "false, as every frame of a list is shown", |value| (value == false).then_some(()))?;
    let known = [&Budget::KEYS[..], &FRAME_SAMPLING, &[sampling], scopes].concat();
    if let Some(key) = json.0.keys().find(|key| !known.contains(&key.as_str())) {
        bail!("`{key:.80}` is not supported; the options are {}", Budget::KEYS.join(", "));
    }
    let edges = ["shortest_edge", "longest_edge", "min_pixels", "max_pixels"];
    let mut size_keys = json.object("size")?.into_iter().flat_map(|size| size.0.keys());
    if let Some(key) = size_keys.find(|key| !edges.contains(&key.as_str())) {
        bail!("`size` has `{key:.80}`, but takes only shortest_edge and longest_edge");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(files: &[(&str, Value)]) -> Result<Preprocessor> {
        let folder = tempfile::tempdir().unwrap();
        for (name, json) in files {
            std::fs::write(folder.path().join(name), json.to_string()).unwrap();
        }
        Preprocessor::read(&Location::Folder(folder.path().into()))
    }

    fn overridden(overrides: Value) -> Result<Preprocessor> {
        Preprocessor::default().with_overrides(overrides.as_object().unwrap())
    }

    fn bounds(preprocessor: Result<Preprocessor>) -> [usize; 4] {
        let Preprocessor { picture, video, .. } = preprocessor.unwrap();
        [picture.least, picture.most, video.least, video.most]
    }

    #[test]
    fn the_newest_file_wins_and_within_one_the_older_keys() {
        let size = |least: usize, most: usize| json!({"size": {"shortest_edge": least, "longest_edge": most}});
        let mut old = size(1, 2);
        old["max_pixels"] = 3.into();
        old["min_pixels"] = Value::Null;
        let files = [
            ("preprocessor_config.json", old),
            ("video_preprocessor_config.json", size(4, 5)),
            ("processor_config.json", json!({"image_processor": size(6, 7), "video_processor": size(8, 9)})),
        ];
        assert_eq!(read(&[]), Ok(Preprocessor::default()));
        assert_eq!([1, 2, 3].map(|count| bounds(read(&files[..count]))), [[1, 3, 1, 3], [1, 3, 4, 5], [6, 7, 8, 9]]);
    }

    #[test]
    fn rescaling_is_folded_into_the_mean_and_the_deviation() {
        let json = json!({"do_rescale": false, "image_mean": 51, "image_std": [255, 510, 127.5]});
        let Preprocessor { mean, std, .. } = read(&[("preprocessor_config.json", json)]).unwrap();
        assert_eq!((mean, std), ([0.2; 3], [1.0, 2.0, 0.5]));
    }

    #[test]
    fn overrides_apply_to_their_scope_and_what_would_be_ignored_is_refused() {
        let overrides = json!({"min_pixels": 1, "max_pixels": 2, "videos_kwargs": {"size": {"longest_edge": 3}}});
        assert_eq!(bounds(overridden(overrides)), [1, 2, 1, 3]);
        for (overrides, named) in [
            (json!({"num_crops": 4}), "num_crops"),
            (json!({"max_pixels": 0}), "max_pixels"),
            (json!({"size": {"height": 64}}), "height"),
            (json!({"videos_kwargs": {"do_sample_frames": true}}), "do_sample_frames"),
        ] {
            assert!(overridden(overrides).unwrap_err().to_string().contains(named));
        }
        let error = read(&[("preprocessor_config.json", json!({"resample": 0}))]).unwrap_err().to_string();
        assert!(error.contains("preprocessor_config.json") && error.contains("resample"), "{error}");
    }

    #[test]
    fn no_size_has_more_tokens_than_the_bound() {
        let sides = [1, 2, 15, 16, 31, 48, 199, 200, 1000, 3199, 6400, 40_000];
        for (least, most, caps) in [(1, 1, false), (4096, 102_400, false), (50_000, 50_000, true), (9999, 99, true)] {
            let overrides = json!({"min_pixels": least, "max_pixels": most, "cap_pixels_per_frame": caps});
            let preprocessor = overridden(overrides).unwrap();
            for size in sides.into_iter().flat_map(|width| sides.map(|height| [width, height])) {
                let as_frames = [1, 2, 7].map(|frames| preprocessor.frame_size(size, frames));
                for [width, height] in as_frames.into_iter().chain([preprocessor.picture_size(size)]).flatten() {
                    assert!((1..=preprocessor.max_tokens()).contains(&(width * height / 1024)), "{size:?}");
                }
            }
        }
    }
}
