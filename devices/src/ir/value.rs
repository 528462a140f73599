//! What ops read and write, and how its size follows from a step's.

/// A dense row-major matrix that lives for part of a step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Value {
    /// For people who read plans; not unique.
    pub name: &'static str,
    /// How many rows it has in a given step.
    pub rows: Rows,
    /// Columns.
    pub width: usize,
    /// What a column holds.
    pub element: Element,
}

impl Value {
    /// A matrix of activations.
    pub fn floats(name: &'static str, rows: Rows, width: usize) -> Self {
        Self { name, rows, width, element: Element::Float }
    }

    /// Its size in a step of that extent, on a device whose activations take `float_bytes`.
    pub fn bytes(&self, extent: Extent, float_bytes: usize) -> usize {
        let element = match self.element {
            Element::Float => float_bytes,
            Element::Wide => size_of::<f32>(),
            Element::Index => size_of::<i32>(),
            Element::Count => size_of::<i64>(),
        };
        self.rows.count(extent) * self.width * element
    }
}

/// What a value holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// Activations, in the type that the device chooses.
    Float,
    /// `f32`, for numbers that 16 bits would spoil.
    Wide,
    /// `i32`.
    Index,
    /// `i64`.
    Count,
}

/// The sizes of a step that decide how many rows its values have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Token rows, padding included.
    pub rows: usize,
    /// Rows whose results are wanted.
    pub outputs: usize,
}

/// A row count that follows from a step's [`Extent`]: `base / over * times`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    /// What is counted.
    pub base: RowBase,
    /// Above 1 for a rank's slice of the tokens. [`Plan::row_multiple`](crate::Plan::row_multiple) makes it divide.
    pub over: usize,
    /// Above 1 for rows copied to several experts, or gathered from several replicas.
    pub times: usize,
}

/// What a [`Rows`] counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowBase {
    /// [`Extent::rows`].
    Tokens,
    /// [`Extent::outputs`], which may be zero.
    Outputs,
    /// Always one.
    One,
}

impl Rows {
    /// A row per token.
    pub const TOKENS: Self = Self { base: RowBase::Tokens, over: 1, times: 1 };
    /// A row per output.
    pub const OUTPUTS: Self = Self { base: RowBase::Outputs, over: 1, times: 1 };
    /// A single row.
    pub const ONE: Self = Self { base: RowBase::One, over: 1, times: 1 };

    /// `factor` times as many.
    pub fn times(self, factor: usize) -> Self {
        Self { times: self.times * factor, ..self }
    }

    /// One of `parts` equal shares.
    pub fn over(self, parts: usize) -> Self {
        Self { over: self.over * parts, ..self }
    }

    /// The number of rows in a step of that extent.
    pub fn count(self, extent: Extent) -> usize {
        let base = match self.base {
            RowBase::Tokens => extent.rows,
            RowBase::Outputs => extent.outputs,
            RowBase::One => 1,
        };
        base.div_ceil(self.over) * self.times
    }
}
