//! Quantises float weights while they are read, a slab at a time.
//!
//! Both schemes are symmetric, with scales that bf16 holds exactly, so compressed-tensors can store them. A number
//! depends neither on the rectangle that it is read in, nor on the CPU.

mod balance;
mod calibrate;
mod feedback;
mod row;
#[cfg(test)]
mod tests;
mod trends;

use std::collections::HashMap;
use std::iter::zip;
use std::sync::Arc;

use self::balance::Balance;
pub use self::balance::{Feeder, Junction};
pub use self::calibrate::{Calibration, calibrate};
use self::feedback::Feedback;
use self::row::{Row, quantize_row};
pub use self::trends::Moments;
use crate::simd::{Level, dispatch};
use crate::{DType, Encoding, Error, Grouping, InputScale, Rescaling, Result, Role, Slab, Tensor, WeightSource};

/// The columns that may share a scale, where a whole row does not.
const GROUPS: [usize; 4] = [64, 32, 16, 8];

/// The width to quantise weights to. The device quantises the input to 8 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// 8 bits, with a scale for each row.
    W8A8,
    /// 4 bits, with a scale for each 64 columns. The embedding and the head have 5 bits and a scale for each 32, and
    /// [some projections](Quantizer::refined) are finer too.
    W4A8,
}

impl Scheme {
    /// Bits in a weight of a layer.
    pub fn bits(self) -> u8 {
        match self {
            Scheme::W8A8 => 8,
            Scheme::W4A8 => 4,
        }
    }
}

/// The bits of a tensor's numbers, and the columns that share a scale.
#[derive(Clone, Copy, Debug)]
pub struct Form {
    bits: u8,
    group: usize,
}

impl Form {
    /// 4 bits, with a scale for each 64 columns.
    const FOUR_BITS: Self = Self { bits: 4, group: 64 };
    /// 4 bits, with a scale for each 32 columns.
    pub const SHORT_GROUPS: Self = Self { bits: 4, group: 32 };
    /// 5 bits, with a scale for each 64 columns.
    pub const FIVE_BITS: Self = Self { bits: 5, group: 64 };
    /// At 4 bits, SmolLM2's head loses over a third as much as all its layers.
    const VOCABULARY: Self = Self { bits: 5, group: 32 };
    /// 8 bits, with a scale for each row.
    pub const EIGHT_BITS: Self = Self { bits: 8, group: usize::MAX };

    /// With a group that divides the `columns` of a whole tensor, as compressed-tensors demands.
    fn dividing(self, columns: usize) -> Self {
        let fits = |&group: &usize| self.bits < 8 && group <= self.group && columns.is_multiple_of(group);
        Self { group: GROUPS.into_iter().find(fits).unwrap_or(columns), ..self }
    }

    /// A rectangle that cuts a group gets shorter groups, several of which repeat a scale.
    fn encoding(self, tensor: &Tensor) -> Encoding {
        let group = match self.group {
            group if self.bits == 8 || !GROUPS.contains(&group) => Grouping::Row,
            group => Grouping::Columns(1 << (group | tensor.columns.start | tensor.columns.end).trailing_zeros()),
        };
        Encoding::Integer { bits: self.bits, group, zero_points: false, input: InputScale::Dynamic }
    }
}

/// A source of quantised weights in front of any other. Vectors, routers and towers stay floats, and what is already quantised
/// passes through.
pub struct Quantizer {
    source: Arc<dyn WeightSource>,
    scheme: Scheme,
    level: Level,
    forms: HashMap<Arc<str>, Form>,
    balance: Balance,
    calibration: Calibration,
}

impl Quantizer {
    /// Quantises what `source` yields.
    pub fn new(source: Arc<dyn WeightSource>, scheme: Scheme) -> Self {
        let level = Level::current();
        Self {
            source,
            scheme,
            level,
            forms: HashMap::new(),
            balance: Balance::default(),
            calibration: Calibration::new(),
        }
    }

    /// Gives the named projections other forms than the scheme's. A group that does not divide one is halved.
    pub fn refined(self, forms: HashMap<Arc<str>, Form>) -> Self {
        Self { forms, ..self }
    }

    /// Evens out the columns that meet at each junction before it rounds them. All their tensors must be floats.
    pub fn balanced(self, junctions: Vec<Junction>) -> Self {
        Self { balance: Balance::new(junctions), ..self }
    }

    /// Rounds so as to err least on the inputs that [`calibrate`] found.
    pub fn calibrated(self, calibration: Calibration) -> Self {
        Self { calibration, ..self }
    }

    /// What a tensor of floats becomes, unless it stays floats.
    fn form(&self, tensor: &Tensor) -> Option<Form> {
        let usual = match (self.scheme, tensor.role) {
            (_, Role::Vector | Role::Router | Role::Vision) => return None,
            (Scheme::W8A8, _) => Form::EIGHT_BITS,
            (Scheme::W4A8, Role::Linear | Role::Expert) => Form::FOUR_BITS,
            (Scheme::W4A8, Role::Table | Role::TiedTable | Role::Head) => Form::VOCABULARY,
        };
        Some(self.forms.get(&tensor.name).unwrap_or(&usual).dividing(tensor.shape[1]))
    }

    fn quantize(&self, tensor: &Tensor, form: Form) -> Result<Slab> {
        let Form { bits, group } = form;
        let encoding = form.encoding(tensor);
        let wanted = &tensor.columns;
        let inputs = self.calibration.get(&tensor.name);
        // With feedback, a number depends on all of its row.
        let reach = if inputs.is_some() { tensor.shape[1] } else { group };
        let covering = wanted.start / reach * reach..wanted.end.next_multiple_of(reach);
        let floats = self.source.read(&Tensor { columns: covering.clone(), ..tensor.clone() })?;
        let divisors = self.balance.divisors(&tensor.name, &*self.source)?;
        let factors = self.balance.factors(&tensor.name, &*self.source)?.map(|all| &all[covering.clone()]);
        let feedback = inputs.map(|inputs| Feedback::new(inputs, factors));

        let columns = wanted.len();
        let skipped = wanted.start - covering.start;
        let mut data = Vec::with_capacity(floats.rows * columns);
        let mut scales = Vec::with_capacity(floats.rows * encoding.groups(columns));
        let mut row = Row::new(bits, [covering.len(), group], factors, feedback.as_ref());
        for (index, stored) in tensor.rows.clone().enumerate() {
            let divisor = divisors.map_or(1.0, |(divisors, _)| divisors[stored]);
            dispatch!(self.level, quantize_row(&floats, index, divisor, &mut row));
            if !row.scales.iter().all(|scale| scale.is_finite()) {
                return Err(Error::Checkpoint(format!(
                    "{} cannot be quantised: its row {stored} holds a NaN or an infinity. Download the checkpoint again",
                    tensor.name
                )));
            }
            data.extend_from_slice(&row.integers[skipped..][..columns]);
            if covering == *wanted {
                scales.extend_from_slice(&row.scales);
            } else {
                let starts = (skipped..skipped + columns).step_by(encoding.group_columns(columns).unwrap_or(1).max(1));
                scales.extend(starts.map(|column| row.scales[column / group]));
            }
        }
        Ok(Slab { scales, ..Slab::new(encoding, floats.rows, columns, data) })
    }

    /// A gain, a bias or a router, with its part of the balance.
    fn rescale(&self, tensor: &Tensor, dtype: DType) -> Result<Slab> {
        let mut numbers = self.source.read(tensor)?.to_f32();
        if let Some((divisors, less)) = self.balance.divisors(&tensor.name, &*self.source)? {
            for (number, divisor) in zip(&mut numbers, &divisors[tensor.rows.clone()]) {
                *number = (*number + less) / divisor - less;
            }
        }
        if let Some(factors) = self.balance.factors(&tensor.name, &*self.source)? {
            for (number, factor) in zip(&mut numbers, factors[tensor.columns.clone()].iter().cycle()) {
                *number *= factor;
            }
        }
        Ok(Slab::from_f32(&numbers, tensor.columns.len(), dtype))
    }
}

impl WeightSource for Quantizer {
    fn encoding(&self, tensor: &Tensor) -> Result<Encoding> {
        Ok(match self.source.encoding(tensor)? {
            // Rounding a gain to 16 bits again would put an error on all of its column.
            Encoding::Float(_) if tensor.role == Role::Vector && self.balance.changes(&tensor.name) => {
                Encoding::Float(DType::F32)
            }
            floats @ Encoding::Float(_) => self.form(tensor).map_or(floats, |form| form.encoding(tensor)),
            quantised => quantised,
        })
    }

    fn read(&self, tensor: &Tensor) -> Result<Slab> {
        if let (Encoding::Float(_), Some(form)) = (self.source.encoding(tensor)?, self.form(tensor)) {
            return self.quantize(tensor, form);
        }
        match self.encoding(tensor)? {
            Encoding::Float(dtype) if self.balance.changes(&tensor.name) => self.rescale(tensor, dtype),
            _ => self.source.read(tensor),
        }
    }

    fn page_in(&self, tensor: &Tensor) {
        self.source.page_in(tensor);
    }

    fn rescaling(&self, tensor: &Tensor) -> Result<Rescaling> {
        let mut rescaling = self.source.rescaling(tensor)?;
        if let Some((divisors, _)) = self.balance.divisors(&tensor.name, &*self.source)? {
            rescaling.rows = zip(0.., divisors).map(|(row, divisor)| rescaling.of_row(row) / divisor).collect();
        }
        if let Some(factors) = self.balance.factors(&tensor.name, &*self.source)? {
            rescaling.columns =
                zip(0.., factors).map(|(column, factor)| rescaling.of_column(column) * factor).collect();
        }
        Ok(rescaling)
    }
}
