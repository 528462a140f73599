//! Pictures and videos in a conversation, and where an engine may get them from.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

/// A file in PNG, JPEG, WebP, GIF or BMP, or where to find one. A clone is cheap.
///
/// It is read when its request is prepared, so a bad one is an error of [`Engine::prepare`](crate::Engine::prepare).
#[derive(Clone, PartialEq, Eq)]
pub struct Picture(pub(crate) Source);

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Source {
    Bytes(Arc<[u8]>),
    Url(Arc<str>),
}

/// Whether a URL holds its own content.
pub(crate) fn is_data_url(url: &str) -> bool {
    url.trim_start().get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"))
}

impl Picture {
    /// The content of a picture's file.
    pub fn from_bytes(bytes: impl Into<Arc<[u8]>>) -> Self {
        Self(Source::Bytes(bytes.into()))
    }

    /// A `data:` URL, or an `http:`, `https:` or `file:` URL that the engine's [`MediaOptions`] allow.
    pub fn from_url(url: impl Into<Arc<str>>) -> Self {
        Self(Source::Url(url.into()))
    }
}

impl fmt::Debug for Picture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Source::Bytes(bytes) => write!(f, "Picture({} bytes)", bytes.len()),
            Source::Url(url) => write!(f, "Picture({url:.60})"),
        }
    }
}

/// A video, as the frames that the model is to see.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Video {
    /// In order. All are resized as the first is.
    pub frames: Vec<Picture>,
    /// Frames a second, from which the model is told their times. By default, [`MediaOptions::fps`].
    pub fps: Option<f64>,
    /// Each frame's number in the film that it was picked from, if they are not 0, 1, 2 and so on.
    pub numbers: Option<Vec<usize>>,
}

/// A rate that is not a number is refused with its request.
impl Eq for Video {}

impl Video {
    /// Frames that follow one another at the engine's rate.
    pub fn new(frames: impl IntoIterator<Item = Picture>) -> Self {
        Self { frames: frames.into_iter().collect(), fps: None, numbers: None }
    }
}

/// What a [`Message`](crate::Message) may have beside text.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Media {
    /// A still.
    Picture(Picture),
    /// Several frames.
    Video(Video),
}

impl Media {
    /// Whether it holds all its files, as bytes or as `data:` URLs. If not, its request waits for them while it is
    /// prepared, so a caller with few threads may want to give it one of its own.
    pub fn is_at_hand(&self) -> bool {
        self.frames().iter().all(|Picture(source)| match source {
            Source::Bytes(_) => true,
            Source::Url(url) => is_data_url(url),
        })
    }

    pub(crate) fn frames(&self) -> &[Picture] {
        match self {
            Media::Picture(picture) => std::slice::from_ref(picture),
            Media::Video(video) => &video.frames,
        }
    }
}

impl From<Picture> for Media {
    fn from(picture: Picture) -> Self {
        Media::Picture(picture)
    }
}

impl From<Video> for Media {
    fn from(video: Video) -> Self {
        Media::Video(video)
    }
}

/// A picture or a video at its place in a message. [`Message::attach`](crate::Message::attach) makes one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attachment {
    /// How many bytes of the message's text come before it.
    pub offset: usize,
    /// What it is.
    pub media: Media,
}

/// Where an engine may get pictures from, and how it reads them. [`Limits`](crate::Limits) bound their number and size.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MediaOptions {
    /// The folder within which `file:` URLs are read. Without one, none is.
    pub local_folder: Option<PathBuf>,
    /// The only hosts that pictures are fetched from, whatever their addresses are. If there are none, pictures are
    /// fetched from any host, but only at a public address.
    pub domains: Vec<String>,
    /// The red, green and blue that show through where a picture is transparent.
    pub background: [u8; 3],
    /// Frames a second, for a video that does not say.
    pub fps: f64,
    /// The memory for pictures that are kept resized, so that a conversation's next turn need not decode them again.
    pub cache_bytes: usize,
}

impl Default for MediaOptions {
    fn default() -> Self {
        Self { local_folder: None, domains: Vec::new(), background: [255; 3], fps: 1.0, cache_bytes: 256 << 20 }
    }
}
