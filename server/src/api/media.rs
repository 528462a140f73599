//! Pictures and videos among a message's parts, as the clients of any API write them, and the fields about them.

use jumar::{Chat, Media, Picture, Video};
use serde_json::{Map, Value};

use super::fields::{Fields, Json, Kind};
use super::lane::Lane;
use super::{ApiError, Incoming, Result};

const IO_FIELD: &str = "media_io_kwargs";
/// How vLLM's clients send frames: this, and then each frame in base64, with commas between them.
const FRAMES_HEADER: &str = "data:video/jpeg;base64,";

/// Reads a part of the type `image_url`, `input_image` or `image`.
pub fn picture(part: &Fields) -> Result<Media> {
    let source = part.take::<Fields>("source")?;
    let holder = source.as_ref().unwrap_or(part);
    if holder.peek("data").is_some() {
        return Ok(from_base64(&holder.require::<String>("data")?).into());
    }
    match ["image_url", "image", "url"].into_iter().find(|member| holder.peek(member).is_some()) {
        Some(member) => Ok(Picture::from_url(url(holder, member)?).into()),
        None if holder.peek("file_id").is_some() => {
            Err(holder.invalid("file_id", "is not supported, as the server keeps no files; send a URL or the data"))
        }
        None => Err(holder.invalid(if source.is_some() { "data" } else { "image_url" }, "is required")),
    }
}

/// Reads a part of the type `video_url` or `video`.
pub fn video(part: &Fields) -> Result<Media> {
    let member = if part.peek("video").is_some() { "video" } else { "video_url" };
    let mut video = if part.kind(member) == Some(Kind::List) {
        Video::new(part.require::<Vec<String>>(member)?.into_iter().map(Picture::from_url))
    } else {
        let url = url(part, member)?;
        let advice = format!("send its frames as a list of URLs in a part of the type video, or after {FRAMES_HEADER}");
        let refusal = || part.invalid(member, format!("is a video file, which is not supported; {advice}"));
        let frames = url.strip_prefix(FRAMES_HEADER).ok_or_else(refusal)?.split(',');
        part.require::<Json>(member)?.count(frames.clone().count(), &|| part.name(member))?;
        Video::new(frames.map(from_base64))
    };
    video.fps = part
        .take::<Value>("fps")?
        .map(|fps| fps.as_f64().ok_or_else(|| part.invalid("fps", "must be a number")))
        .transpose()?;
    Ok(video.into())
}

/// A member that is a URL, or an object with one.
fn url(part: &Fields, member: &str) -> Result<String> {
    match part.kind(member) {
        Some(Kind::Object) => part.require::<Fields>(member)?.require("url"),
        _ => part.require(member),
    }
}

fn from_base64(data: &str) -> Picture {
    Picture::from_url(format!("data:;base64,{data}"))
}

/// Reads the request's fields about the pictures of `chat`, if it has any, and moves it to their lane.
pub fn read(incoming: &Incoming, fields: &Fields, chat: &mut Chat) -> Result<()> {
    let lane = Lane::of(chat);
    if lane == Lane::Text {
        return Ok(());
    }
    if !incoming.lane.get().takes_pictures() {
        incoming.lane.set(lane);
        return Err(ApiError::invalid("messages", "has pictures, and is read again in their lane"));
    }
    chat.processor_overrides = fields.take_or_default("mm_processor_kwargs")?;
    let timing = Timing::read(fields.take_or_default(IO_FIELD)?)?;
    for attachment in chat.messages.iter_mut().flat_map(|message| &mut message.attachments) {
        let Media::Video(video) = &mut attachment.media else { continue };
        video.fps = video.fps.or(timing.fps);
        if timing.numbers.as_ref().is_some_and(|numbers| numbers.len() != video.frames.len()) {
            return Err(ApiError::invalid(IO_FIELD, "must have as many frames_indices as each video has frames"));
        }
        video.numbers.clone_from(&timing.numbers);
    }
    Ok(())
}

/// What `media_io_kwargs` says of when a video's frames were taken.
#[derive(Default)]
struct Timing {
    fps: Option<f64>,
    numbers: Option<Vec<usize>>,
}

impl Timing {
    fn read(options: Map<String, Value>) -> Result<Self> {
        let mut timing = Self::default();
        for (kind, members) in options.into_iter().filter(|(_, members)| !members.is_null()) {
            let members: Map<_, _> = typed(members, &kind, "an object")?;
            for (key, value) in members.into_iter().filter(|(_, value)| !value.is_null()) {
                let name = format!("{kind:.40}.{key:.40}");
                match name.as_str() {
                    "video.fps" => timing.fps = Some(typed(value, &name, "a number")?),
                    "video.frames_indices" => timing.numbers = Some(typed(value, &name, "a list of whole numbers")?),
                    // They describe the film that the frames were picked from, and change nothing in the prompt.
                    "video.total_num_frames" | "video.duration" => {}
                    "video.do_sample_frames" if value == false => {}
                    _ => {
                        let complaint = "is not supported; the options are video.fps and video.frames_indices";
                        return Err(ApiError::invalid(&format!("{IO_FIELD}.{name}"), complaint));
                    }
                }
            }
        }
        Ok(timing)
    }
}

fn typed<T: serde::de::DeserializeOwned>(value: Value, name: &str, expected: &str) -> Result<T> {
    let refusal = |_| ApiError::invalid(&format!("{IO_FIELD}.{name:.80}"), format!("must be {expected}"));
    serde_json::from_value(value).map_err(refusal)
}
