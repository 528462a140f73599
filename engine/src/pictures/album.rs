//! The pictures of one request: read and measured first, then given their tokens, and last decoded.

use std::ops::Range;
use std::sync::{Arc, PoisonError};
use std::time::Instant;

use jumar_devices::{Digest, Grid, Picture, Placed};
use jumar_models::{MAX_ASPECT, Preprocessor};
use ring::digest::{Context, SHA256};
use serde_json::{Map, Value};

use super::source::Problem;
use super::workload::{Ticket, Turn};
use super::{Viewer, pixels};
use crate::text::{Pad, Rendered};
use crate::{Error, Limits, Media, Request, Result, TokenId};

pub(crate) struct Album<'a> {
    viewer: &'a Viewer,
    ticket: Ticket<'a>,
    salt: Option<&'a str>,
    /// Some of its files are not at hand.
    fetches: bool,
    /// One for each of the prompt's pictures and videos.
    entries: Vec<Entry>,
    pads: Vec<Pad>,
}

struct Entry {
    frames: Vec<Frame>,
    /// The width and the height that all its frames are resized to.
    size: [usize; 2],
}

struct Frame {
    /// What an error calls it.
    name: String,
    file: Arc<[u8]>,
    size: [usize; 2],
}

/// The tokens of a still, or of those frames of a video that share theirs.
pub(crate) struct Spot {
    pub positions: Range<usize>,
    entry: usize,
    frames: Range<usize>,
}

/// What a request's files may still take.
struct Allowance {
    bytes: usize,
    pixels: usize,
    start: Instant,
}

impl<'a> Album<'a> {
    /// Reads a prompt's files and their headers. `overrides` change the sizes that they are given.
    pub fn open(
        viewer: &'a Viewer,
        request: &'a Request,
        rendered: &Rendered,
        overrides: &Map<String, Value>,
    ) -> Result<Self> {
        let preprocessor = viewer.preprocessor.clone().with_overrides(overrides);
        let preprocessor =
            preprocessor.map_err(|error| Error::invalid("mm_processor_kwargs", format_args!("is wrong: {error}")))?;
        let ticket = viewer.supply.workload.enter(&request.cancellation);
        let mut album = Self {
            viewer,
            ticket,
            salt: request.cache_salt.as_deref(),
            fetches: !rendered.media.iter().all(Media::is_at_hand),
            entries: Vec::new(),
            pads: rendered.pads.clone(),
        };
        let Limits { media_bytes, media_pixels, .. } = viewer.limits;
        let mut left = Allowance { bytes: media_bytes, pixels: media_pixels, start: Instant::now() };
        let mut videos = 0;
        for (index, media) in rendered.media.iter().enumerate() {
            videos += usize::from(matches!(media, Media::Video(_)));
            let name = |frame: usize| match media {
                Media::Picture(_) => format!("picture {}", index + 1 - videos),
                Media::Video(_) => format!("frame {} of video {videos}", frame + 1),
            };
            let frames =
                media.frames().iter().enumerate().map(|(frame, source)| album.read(source, name(frame), &mut left));
            let frames = frames.collect::<Result<Vec<_>>>()?;
            let size = album.size(media, &frames, &preprocessor)?;
            album.entries.push(Entry { frames, size });
        }
        Ok(album)
    }

    fn read(&mut self, source: &crate::Picture, name: String, left: &mut Allowance) -> Result<Frame> {
        let Viewer { supply, limits, .. } = self.viewer;
        let refusal = |problem| refusal(&name, problem, limits);
        let time = limits.fetch_time.saturating_sub(left.start.elapsed());
        let mut hold =
            |bytes| if self.fetches { self.ticket.hold_while_fetching(bytes) } else { self.ticket.hold(bytes) };
        let file = supply.sources.read(source, left.bytes, time, &mut hold).map_err(refusal)?;
        left.bytes -= file.len();
        let size @ [width, height] = pixels::measure(&file).map_err(refusal)?;
        let pixels = width.saturating_mul(height);
        let complaint = if pixels == 0 {
            "has no pixels".to_owned()
        } else if pixels > limits.picture_pixels {
            format!("has {width} x {height} pixels, and the limit is {} (--max-picture-pixels)", limits.picture_pixels)
        } else if pixels > left.pixels {
            format!("brings the request past its limit of {} pixels (--max-media-pixels)", limits.media_pixels)
        } else {
            left.pixels -= pixels;
            return Ok(Frame { name, file, size });
        };
        Err(refusal(Problem::Other(complaint)))
    }

    fn size(&self, media: &Media, frames: &[Frame], preprocessor: &Preprocessor) -> Result<[usize; 2]> {
        let size_of = |frame: &Frame| {
            let size = match media {
                Media::Picture(_) => preprocessor.picture_size(frame.size),
                Media::Video(_) => preprocessor.frame_size(frame.size, frames.len()),
            };
            let too_narrow = || Problem::Other(format!("has one side over {MAX_ASPECT} times as long as the other"));
            size.ok_or_else(|| refusal(&frame.name, too_narrow(), &self.viewer.limits))
        };
        Ok(frames.iter().map(size_of).collect::<Result<Vec<_>>>()?[0])
    }

    /// Waits until the request may keep a core busy.
    pub fn turn(&self) -> Result<Turn<'a>> {
        self.ticket.turn()
    }

    /// Refuses a picture that is too large for the devices.
    fn check_room(&self, spots: &[Spot]) -> Result<()> {
        let room = self.viewer.room / Grid::ALIGNMENT * Grid::ALIGNMENT;
        let Some(entry) = spots.iter().map(|spot| spot.entry).find(|&entry| self.grid(entry).tokens() > room) else {
            return Ok(());
        };
        let complaint = format!(
            "takes {} tokens, and there is room for {room}; send a smaller one, or set max_pixels in \
             mm_processor_kwargs to at most {}",
            self.grid(entry).tokens(),
            room * self.viewer.preprocessor.tile().pow(2),
        );
        Err(refusal(&self.entries[entry].frames[0].name, Problem::Other(complaint), &self.viewer.limits))
    }

    /// Where the pictures stand once each one's pad among the `tokens` of the prompt's `text` is repeated for all its
    /// tokens. A pad that was only spelled in a message stays the single token that it is.
    pub fn locate(&self, text: &str, tokens: &[TokenId]) -> Result<Vec<Spot>> {
        let Viewer { markup, pads, .. } = self.viewer;
        let spelled = [&markup.picture, &markup.video].map(|pad| text.match_indices(pad.as_str()));
        let mut offsets: Vec<usize> = spelled.into_iter().flatten().map(|(offset, _)| offset).collect();
        offsets.sort_unstable();
        if offsets.len() != tokens.iter().filter(|token| pads.contains(token)).count() {
            let complaint =
                format_args!("has pictures, but the tokenizer does not keep {} as one token", markup.picture);
            return Err(Error::invalid("messages", complaint));
        }

        let mut offsets = offsets.into_iter();
        let mut real = self.pads.iter().peekable();
        let mut spots = Vec::with_capacity(self.pads.len());
        let mut position = 0;
        for token in tokens {
            let offset = pads.contains(token).then(|| offsets.next()).flatten();
            let Some(pad) = real.next_if(|pad| Some(pad.offset) == offset) else {
                position += 1;
                continue;
            };
            let positions = position..position + self.grid(pad.media).tokens();
            position = positions.end;
            spots.push(Spot { positions, entry: pad.media, frames: pad.frames.clone() });
        }
        Ok(spots)
    }

    /// Decodes and resizes what `spots` show.
    pub fn decode(mut self, spots: &[Spot]) -> Result<Arc<[Placed]>> {
        self.check_room(spots)?;
        let bytes = |spot: &Spot| 3 * spot.frames.len() * self.entries[spot.entry].size.iter().product::<usize>();
        let bytes = spots.iter().map(bytes).sum();
        self.ticket.hold(bytes)?;
        spots.iter().map(|spot| Ok(Placed { position: spot.positions.start, picture: self.picture(spot)? })).collect()
    }

    fn picture(&self, spot: &Spot) -> Result<Arc<Picture>> {
        let Viewer { supply, preprocessor, limits, .. } = self.viewer;
        let Entry { ref frames, size: size @ [width, height] } = self.entries[spot.entry];
        let frames = &frames[spot.frames.clone()];
        let cache = || supply.cache.lock().unwrap_or_else(PoisonError::into_inner);
        let shape = [width, height, preprocessor.tile()].map(|number| (number as u64).to_le_bytes()).concat();

        // Under a salt, the time of a request must not tell what others have sent.
        let salt = self.salt.unwrap_or_default().as_bytes();
        let key = digest([&shape[..], salt].into_iter().chain(frames.iter().map(|frame| &*frame.file)));
        if let Some(picture) = cache().get(key) {
            return Ok(picture);
        }
        let _turn = self.turn()?;
        let decode = |frame: &Frame| {
            pixels::decode(&frame.file, frame.size, size, supply.background)
                .map_err(|problem| refusal(&frame.name, problem, limits))
        };
        let frames = frames.iter().map(decode).collect::<Result<Vec<_>>>()?;
        // A cache on disk may meet the same pixels again under other settings for their colours.
        let range: Vec<u8> = preprocessor.mean.iter().chain(&preprocessor.std).flat_map(|x| x.to_le_bytes()).collect();
        let digest = digest([&shape[..], &range].into_iter().chain(frames.iter().map(|frame| &**frame)));
        let picture = Arc::new(Picture { digest, width, height, tile: preprocessor.tile(), frames });
        cache().insert(key, picture.clone());
        Ok(picture)
    }

    fn grid(&self, entry: usize) -> Grid {
        let [columns, rows] = self.entries[entry].size.map(|side| side / self.viewer.preprocessor.tile());
        Grid { rows, columns }
    }
}

/// Each part goes in after its length, so no two lists of parts have the same bytes.
fn digest<'a>(parts: impl Iterator<Item = &'a [u8]>) -> Digest {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(&(part.len() as u64).to_le_bytes());
        context.update(part);
    }
    Digest::new(context.finish())
}

fn refusal(name: &str, problem: Problem, limits: &Limits) -> Error {
    let complaint = match problem {
        Problem::Request(error) => return error,
        Problem::TooLarge => {
            format!("brings the request's files past their limit of {} bytes (--max-media-bytes)", limits.media_bytes)
        }
        Problem::Late => format!("was not fetched within the request's {:?} (--media-timeout)", limits.fetch_time),
        Problem::Other(complaint) => complaint,
    };
    Error::InvalidRequest { field: "messages", message: format!("{name} in `messages` {complaint}") }
}
