//! How queries and keys are told their positions.

/// Rotary position embedding, with any scaling (YaRN, llama3) already folded in.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians per position for each pair of a head's columns. Pair `i` is columns `i` and `i + width / 2`.
    pub frequencies: Vec<f32>,
    /// The factor on cosine and sine.
    pub scale: f32,
}

impl Rope {
    /// How many of a head's first columns it rotates. Any others stay as they are.
    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// The scaled `(cos, sin)` of each pair. The angle is rounded to f32 first, as it was in training.
    pub fn at(&self, position: usize) -> impl Iterator<Item = (f32, f32)> + '_ {
        self.frequencies.iter().map(move |frequency| {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            (cos * self.scale, sin * self.scale)
        })
    }
}
