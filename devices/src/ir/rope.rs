//! How queries and keys are told their positions.

/// Rotary position embedding, with any scaling (YaRN, llama3) already folded in.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians per position for each pair of a head's columns. Pair `i` is columns `i` and `i + width / 2`.
    pub frequencies: Vec<f32>,
    /// The factor on cosine and sine.
    pub scale: f32,
    /// The coordinate by which each pair turns. It is empty if all turn by time.
    pub axes: Vec<Coordinate>,
}

/// One of the three positions of a token. Those of text are equal, and those of a picture's tokens differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coordinate {
    /// It stands still within a picture.
    Time = 0,
    /// It grows down a picture.
    Row = 1,
    /// It grows across a picture.
    Column = 2,
}

impl Rope {
    /// One that is not scaled, and turns by time alone.
    pub fn new(frequencies: Vec<f32>) -> Self {
        Self { frequencies, scale: 1.0, axes: Vec::new() }
    }

    /// A vision tower's, for heads of `width` columns: half of the pairs turn by the row, and half by the column.
    pub fn axial(theta: f32, width: usize) -> Self {
        let pairs = width / 4;
        let frequencies: Vec<f32> = (0..pairs).map(|pair| 1.0 / theta.powf(pair as f32 / pairs as f32)).collect();
        let axes = [Coordinate::Row, Coordinate::Column].map(|axis| vec![axis; pairs]).concat();
        Self { axes, ..Self::new(frequencies.repeat(2)) }
    }

    /// How many of a head's first columns it rotates. Any others stay as they are.
    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// The scaled `(cos, sin)` of each pair. The angle is rounded to f32 first, as it was in training.
    pub fn at(&self, coordinates: [usize; 3]) -> impl Iterator<Item = (f32, f32)> + '_ {
        let axes = self.axes.iter().chain(std::iter::repeat(&Coordinate::Time));
        self.frequencies.iter().zip(axes).map(move |(frequency, &axis)| {
            let position = coordinates[axis as usize];
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            (cos * self.scale, sin * self.scale)
        })
    }
}
