//! Finds where a chat template has put each picture.
//!
//! A template writes a *pad* token for a picture, but any message may spell that token too. So each picture goes to the
//! template between two marks that nobody can foresee, and only the pad between them is the picture's.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use minijinja::Value;

use crate::{Attachment, Media, Video};

/// How a model's prompts spell pictures.
pub(crate) struct Markup {
    pub start: String,
    pub end: String,
    /// The pad of a still.
    pub picture: String,
    /// The pad of a video.
    pub video: String,
    /// How many frames of a video share their tokens.
    pub frames: usize,
    /// For a video that does not say.
    pub fps: f64,
}

/// The pad of a still, or of some frames of a video.
#[derive(Clone)]
pub(crate) struct Pad {
    /// Its first byte in the prompt's text.
    pub offset: usize,
    /// Which of the prompt's pictures and videos it is of.
    pub media: usize,
    pub frames: Range<usize>,
}

/// How a message with pictures is put to a template.
#[derive(Clone, Copy)]
pub(super) enum Manner {
    /// As a list of parts, so that the template writes the pads in its own way.
    Parts,
    /// As one text with the pads in it, for a template that knows no pictures.
    Text,
}

/// The marks of one rendering.
pub(super) struct Marks<'a> {
    markup: &'a Markup,
    manner: Manner,
    /// It opens a picture if a number and `_` follow, and then closes it.
    mark: String,
    /// By their numbers.
    media: Vec<Media>,
}

impl<'a> Marks<'a> {
    pub fn new(markup: &'a Markup, manner: Manner) -> Self {
        let mark = format!("JUMAR{:016X}", RandomState::new().hash_one(()));
        Self { markup, manner, mark, media: Vec::new() }
    }

    /// The content of a message, for the template.
    pub fn content(&mut self, text: &str, attachments: &[Attachment]) -> Value {
        let text_part = |text: &str| Value::from_pairs([("type", "text"), ("text", text)]);
        let Markup { start, end, .. } = self.markup;
        let mut parts = Vec::new();
        let mut pending = String::new();
        let mut taken = 0;
        for Attachment { offset, media } in attachments {
            let offset = text.floor_char_boundary(*offset).max(taken);
            pending += &format!("{}{}{}_", &text[taken..offset], self.mark, self.media.len());
            match self.manner {
                Manner::Text => pending += &format!("{start}{}{end}", self.markup.pad(media)),
                Manner::Parts => {
                    let kind = if matches!(media, Media::Video(_)) { "video" } else { "image" };
                    parts.extend([text_part(&std::mem::take(&mut pending)), Value::from_pairs([("type", kind)])]);
                }
            }
            pending += &self.mark;
            self.media.push(media.clone());
            taken = offset;
        }
        pending += &text[taken..];
        match self.manner {
            Manner::Text => pending.into(),
            Manner::Parts => parts.into_iter().chain([text_part(&pending)]).collect(),
        }
    }

    /// Takes the marks out of what the template wrote, and writes out each video. Nothing if a picture is missing.
    pub fn resolve(self, marked: &str) -> Option<(String, Vec<Media>, Vec<Pad>)> {
        let Markup { start, end, .. } = self.markup;
        let mut pieces = marked.split(&self.mark);
        let mut text = pieces.next()?.to_owned();
        let mut pads = Vec::new();
        let mut is_shown = vec![false; self.media.len()];
        while let Some(enclosed) = pieces.next() {
            let (number, written) = enclosed.split_once('_')?;
            let number: usize = number.parse().ok()?;
            let media = self.media.get(number)?;
            let pad = self.markup.pad(media);
            let (before, after) = written.split_once(pad)?;
            if let Media::Video(video) = media {
                // Each group of frames has a start and an end of its own, in place of the template's.
                let bare = before.strip_suffix(start.as_str()).zip(after.strip_prefix(end.as_str()));
                let (before, after) = bare.unwrap_or((before, after));
                text += before;
                for (frames, seconds) in self.markup.groups(video) {
                    text += &format!("<{seconds:.1} seconds>{start}");
                    pads.push(Pad { offset: text.len(), media: number, frames });
                    text.extend([pad, end.as_str()]);
                }
                text += after;
            } else {
                pads.push(Pad { offset: text.len() + before.len(), media: number, frames: 0..1 });
                text += written;
            }
            is_shown[number] = true;
            text += pieces.next()?;
        }
        is_shown.iter().all(|&is_shown| is_shown).then_some((text, self.media, pads))
    }
}

impl Markup {
    fn pad(&self, media: &Media) -> &str {
        match media {
            Media::Picture(_) => &self.picture,
            Media::Video(_) => &self.video,
        }
    }

    /// The frames that share their tokens, with the time halfway between the first and the last of them.
    fn groups(&self, video: &Video) -> impl Iterator<Item = (Range<usize>, f64)> {
        let number = |frame: usize| video.numbers.as_ref().map_or(frame, |numbers| numbers[frame]);
        let seconds = move |frame: usize| number(frame) as f64 / video.fps.unwrap_or(self.fps);
        (0..video.frames.len()).step_by(self.frames).map(move |first| {
            let end = video.frames.len().min(first + self.frames);
            (first..end, (seconds(first) + seconds(end - 1)) / 2.0)
        })
    }
}
