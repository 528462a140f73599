//! A prompt in which each picture is still one token. A few bytes of a request can stand for millions of tokens, so
//! the prompt is measured and cut in this form, and only what fits the context is ever written out.

use std::ops::Range;

use crate::TokenId;
use crate::pictures::Spot;

pub(super) struct Outline {
    /// With one pad for each of `spots`.
    pub tokens: Vec<TokenId>,
    /// Their positions are those in the prompt as it is written out.
    pub spots: Vec<Spot>,
}

impl Outline {
    /// The tokens of the prompt as it is written out.
    pub fn length(&self) -> usize {
        self.tokens.len() - self.spots.len() + self.picture_tokens()
    }

    pub fn picture_tokens(&self) -> usize {
        self.spots.iter().map(|spot| spot.positions.len()).sum()
    }

    /// A picture that would be cut, or end the prompt, is dropped whole.
    pub fn keep_first(&mut self, kept: usize) {
        let reaches =
            |end: usize, spot: &Spot| if spot.positions.end >= end { end.min(spot.positions.start) } else { end };
        let end = self.spots.iter().rev().fold(kept, reaches);
        self.keep(0..end.min(self.length()));
    }

    /// A picture that would be cut is dropped whole.
    pub fn keep_last(&mut self, kept: usize) {
        let cut = self.length().saturating_sub(kept);
        let dropped = self.spots.iter().take_while(|spot| spot.positions.start < cut);
        let start = dropped.map(|spot| spot.positions.end).fold(cut, usize::max);
        self.keep(start..self.length());
    }

    /// Neither end of `positions` may be within a picture.
    fn keep(&mut self, positions: Range<usize>) {
        let [start, end] = [positions.start, positions.end].map(|position| {
            let earlier = self.spots.iter().take_while(|spot| spot.positions.end <= position);
            position - earlier.map(|spot| spot.positions.len() - 1).sum::<usize>()
        });
        self.tokens.truncate(end);
        self.tokens.drain(..start);
        self.spots.retain(|spot| positions.contains(&spot.positions.start));
        for spot in &mut self.spots {
            spot.positions = spot.positions.start - positions.start..spot.positions.end - positions.start;
        }
    }

    /// The prompt, with each picture's pad repeated for all its tokens.
    pub fn write_out(self) -> (Vec<TokenId>, Vec<Spot>) {
        if self.spots.is_empty() {
            return (self.tokens, self.spots);
        }
        let mut tokens = Vec::with_capacity(self.length());
        let mut spots = self.spots.iter().peekable();
        for &token in &self.tokens {
            let spot = spots.next_if(|spot| spot.positions.start == tokens.len());
            tokens.resize(spot.map_or(tokens.len() + 1, |spot| spot.positions.end), token);
        }
        (tokens, self.spots)
    }
}
