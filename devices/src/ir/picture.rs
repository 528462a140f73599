//! A picture as a vision tower takes it, and its place in a prompt.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Grid;

/// A SHA-256 digest, which stands for something too large to compare.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest(pub [u8; 32]);

/// A still, or the frames of a video that share their tokens. It has been resized, but not normalised.
#[derive(Clone)]
pub struct Picture {
    /// Of its size and of every pixel.
    pub digest: Digest,
    /// In pixels; a multiple of `tile`.
    pub width: usize,
    /// In pixels; a multiple of `tile`.
    pub height: usize,
    /// The side of the square of pixels that becomes one token.
    pub tile: usize,
    /// Row after row, with a byte each for red, green and blue. A tower that takes more frames repeats the last.
    pub frames: Vec<Box<[u8]>>,
}

/// A picture in a prompt. Its tokens are picture rows because they stand here, whatever their ids are.
#[derive(Clone, Debug)]
pub struct Placed {
    /// The position of its first token.
    pub position: usize,
    /// What the tokens show.
    pub picture: Arc<Picture>,
}

impl Digest {
    /// From the result of SHA-256, or of an HMAC over it.
    pub fn new(hash: impl AsRef<[u8]>) -> Self {
        Self(hash.as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }
}

impl Picture {
    /// How many tokens of a prompt it takes.
    pub fn tokens(&self) -> usize {
        Grid::of(self).tokens()
    }
}

impl Placed {
    /// The positions of its tokens.
    pub fn positions(&self) -> Range<usize> {
        self.position..self.position + self.picture.tokens()
    }

    /// Those of a prompt's pictures that have a token among `positions`.
    pub fn within<'a>(pictures: &'a [Placed], positions: &Range<usize>) -> &'a [Placed] {
        let rest = &pictures[pictures.partition_point(|placed| placed.positions().end <= positions.start)..];
        &rest[..rest.partition_point(|placed| placed.position < positions.end && !positions.is_empty())]
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for Picture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Picture({} x {} x {}, {:?})", self.width, self.height, self.frames.len(), self.digest)
    }
}
