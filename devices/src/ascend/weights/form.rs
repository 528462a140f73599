//! Chooses the form in which each matrix is kept. It needs no device, so a plan and a start come to the same sizes.

use std::iter::zip;

use crate::ascend::cann::DataType;
use crate::ascend::family::Family;
use crate::ascend::footprint::FLOAT_BYTES;
use crate::ascend::needs::Usage;
use crate::{Encoding, Grouping, InputScale, Tensor, Weight};

/// The quantised matmuls refuse a longer axis.
pub const LONGEST_AXIS: usize = 65_535;
/// The side of the squares of FP8 weights that share a scale.
pub const FP8_BLOCK: usize = 128;
/// The groups that the grouped matmul takes on every family that has groups, longest first.
const EXPERT_GROUPS: [usize; 4] = [256, 128, 64, 32];
/// The dense matmul takes any multiple of this as a group.
const GROUP_MULTIPLE: usize = 32;

/// How a matrix is kept, and so which operator multiplies by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// In the type of the activations.
    Floats,
    /// Int8 with a scale for each row. The inputs become int8 too.
    Int8,
    /// The checkpoint's own numbers, which the operator scales as it reads them. The inputs stay floats.
    WeightOnly(WeightOnly),
    /// FP8 with a scale for each block. The inputs become FP8 too, as such checkpoints ask.
    Fp8Blocks,
}

/// The numbers of [`Form::WeightOnly`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WeightOnly {
    /// Int4, int8 or FP8.
    pub element: DataType,
    /// The columns that share a scale, if not all of a row do.
    pub group: Option<usize>,
    /// Whether each group has a zero point.
    pub zero_points: bool,
}

/// A weight, or those of its rows that one operator call multiplies by.
#[derive(Clone)]
pub struct Piece {
    /// Its parts.
    pub weight: Weight,
    /// One for each part.
    pub encodings: Vec<Encoding>,
    /// It is a stack of experts.
    pub grouped: bool,
    /// How it is kept.
    pub form: Form,
}

/// Cuts a weight where an output begins, where its parts need other forms, and where it is too tall for its operator.
pub fn pieces(family: &Family, weight: &Weight, encodings: &[Encoding], usage: Usage) -> Vec<Piece> {
    if usage.grouped {
        return vec![Piece::new(family, weight.clone(), encodings.to_vec(), true)];
    }
    let mut pieces: Vec<Piece> = Vec::new();
    for (index, (part, &encoding)) in zip(&weight.parts, encodings).enumerate() {
        let begins_output = usage.cuts >> index & 1 == 1;
        let of = |part: Tensor| Piece::new(family, Weight { parts: vec![part], ..*weight }, vec![encoding], false);
        let tallest = of(part.clone()).form.tallest();
        for first in part.rows.clone().step_by(tallest) {
            let piece = of(Tensor { rows: first..part.rows.end.min(first.saturating_add(tallest)), ..part.clone() });
            let joins = |last: &&mut Piece| {
                !begins_output && last.form == piece.form && last.weight.rows() + piece.weight.rows() <= tallest
            };
            match pieces.last_mut().filter(joins) {
                Some(last) => {
                    last.weight.parts.extend(piece.weight.parts);
                    last.encodings.push(encoding);
                }
                None => pieces.push(piece),
            }
        }
    }
    pieces
}

impl Piece {
    fn new(family: &Family, weight: Weight, encodings: Vec<Encoding>, grouped: bool) -> Self {
        let mut piece = Self { weight, encodings, grouped, form: Form::Floats };
        piece.form = piece.own_form(family).unwrap_or_else(|| piece.common_form(family));
        piece
    }

    /// One of the two forms into which any numbers can be converted.
    pub fn common_form(&self, family: &Family) -> Form {
        let inputs = self.weight.columns();
        let whole_tiles = self.weight.rows().is_multiple_of(16) && inputs.is_multiple_of(16);
        let int8 = self.encodings.iter().all(|encoding| !matches!(encoding, Encoding::Float(_)))
            && inputs.is_multiple_of(family.width_multiple)
            && inputs <= LONGEST_AXIS
            && (!self.grouped || family.matmuls.int8_experts && (family.full_moe || whole_tiles));
        if int8 { Form::Int8 } else { Form::Floats }
    }

    /// The form that keeps the numbers as they are, where the common ones would not and the family has another.
    fn own_form(&self, family: &Family) -> Option<Form> {
        let inputs = self.weight.columns();
        if self.encodings.iter().all(|&encoding| is_w8a8(encoding)) || inputs > LONGEST_AXIS {
            return None;
        }
        let matmuls = family.matmuls;
        let in_blocks = |(part, encoding): (&Tensor, &Encoding)| {
            *encoding == Encoding::Fp8 { group: Grouping::Columns(FP8_BLOCK) }
                && (part.rows.start | part.rows.len()).is_multiple_of(FP8_BLOCK)
        };
        if matmuls.fp8_blocks && inputs > FP8_BLOCK && zip(&self.weight.parts, &self.encodings).all(in_blocks) {
            return Some(Form::Fp8Blocks);
        }
        let has_operator = if self.grouped { matmuls.weight_only_experts } else { matmuls.weight_only };
        if !has_operator || !inputs.is_multiple_of(family.width_multiple) {
            return None;
        }
        self.weight_only(family).map(Form::WeightOnly)
    }

    fn weight_only(&self, family: &Family) -> Option<WeightOnly> {
        let inputs = self.weight.columns();
        let all = |holds: fn(&Encoding) -> bool| self.encodings.iter().all(holds);
        let groups = self.encodings.iter().filter_map(|encoding| encoding.group_columns(inputs));
        let groups: Vec<usize> = groups.filter(|&group| group < inputs).collect();
        if all(|encoding| matches!(encoding, Encoding::Fp8 { .. })) {
            let form = WeightOnly { element: DataType::Fp8, group: None, zero_points: false };
            return (family.matmuls.fp8 && groups.is_empty()).then_some(form);
        } else if !all(|encoding| matches!(encoding, Encoding::Integer { .. })) {
            return None;
        }
        let group = match groups[..] {
            [] => None,
            // A longer group is kept as several, which repeat its scale.
            _ if self.grouped => {
                let divides = |&short: &usize| groups.iter().chain([&inputs]).all(|long| long.is_multiple_of(short));
                Some(EXPERT_GROUPS.into_iter().find(divides)?)
            }
            [group, ..] if group.is_multiple_of(GROUP_MULTIPLE) => Some(group),
            _ => return None,
        };
        let zero_points = !all(|encoding| matches!(encoding, Encoding::Integer { zero_points: false, .. }));
        let mut form = WeightOnly { element: DataType::I4, group, zero_points };
        // Two neighbours along the last axis share a byte.
        let last_axis = if form.has_inputs_first(self.grouped) { self.weight.rows() } else { inputs };
        if !(family.matmuls.int4 && all(|encoding| encoding.bits() == 4) && last_axis.is_multiple_of(2)) {
            form.element = DataType::I8;
        }
        // The grouped matmul has groups only for int4.
        let takes_groups = !self.grouped || family.matmuls.expert_groups && form.element == DataType::I4;
        (takes_groups || group.is_none()).then_some(form)
    }

    /// Its size on the device, with the scales and the zero points.
    pub fn bytes(&self) -> usize {
        let elements = self.weight.elements();
        let rows = self.weight.matrices * self.weight.rows();
        let scales = rows * self.form.groups(self.weight.columns());
        match self.form {
            Form::Floats => elements * FLOAT_BYTES,
            Form::Int8 => elements + scales * size_of::<f32>(),
            Form::WeightOnly(WeightOnly { element, zero_points, .. }) => {
                elements * element.bits() / 8 + scales * FLOAT_BYTES * (1 + usize::from(zero_points))
            }
            Form::Fp8Blocks => elements + scales / FP8_BLOCK * size_of::<f32>(),
        }
    }

    /// What its form does to each part that it does not keep as it is.
    pub fn conversions(&self) -> impl Iterator<Item = String> + '_ {
        self.encodings.iter().filter_map(|&encoding| self.form.conversion(encoding))
    }
}

impl Form {
    /// The scales in a row of `inputs`.
    pub fn groups(self, inputs: usize) -> usize {
        inputs.div_ceil(self.group(inputs))
    }

    /// The columns that share a scale.
    pub fn group(self, inputs: usize) -> usize {
        match self {
            Self::Floats | Self::Int8 => inputs,
            Self::WeightOnly(form) => form.group.unwrap_or(inputs),
            Self::Fp8Blocks => FP8_BLOCK,
        }
    }

    /// The most rows of a dense matrix.
    fn tallest(self) -> usize {
        match self {
            Self::Floats | Self::Int8 => usize::MAX,
            Self::WeightOnly(_) | Self::Fp8Blocks => LONGEST_AXIS / FP8_BLOCK * FP8_BLOCK,
        }
    }

    /// What it does to quantised numbers, in words, unless it keeps them as they are.
    pub fn conversion(self, encoding: Encoding) -> Option<String> {
        let fate = match self {
            _ if matches!(encoding, Encoding::Float(_)) => return None,
            Self::Floats => "becomes 16-bit floats",
            Self::Int8 if is_w8a8(encoding) => return None,
            Self::Int8 if is_plain_int8(encoding) => "keeps its values as int8, but its inputs are rounded to int8",
            Self::Int8 => "is rounded to int8 with a scale for each row, and its inputs to int8",
            Self::WeightOnly(form) if form.element.bits() > encoding.bits() => "keeps its values in 8 bits",
            Self::WeightOnly(_) | Self::Fp8Blocks => return None,
        };
        Some(format!("{encoding} {fate}"))
    }
}

impl WeightOnly {
    /// Whether a row-major matrix is stored as `[inputs, outputs]`. The grouped matmul demands the other way for FP8,
    /// and the dense one's document recommends it for a scale for each row.
    pub fn has_inputs_first(self, grouped: bool) -> bool {
        self.element != DataType::Fp8 && (grouped || self.group.is_some())
    }
}

/// Whether the int8 operators take the numbers as they are.
pub fn is_plain_int8(encoding: Encoding) -> bool {
    matches!(encoding, Encoding::Integer { group: Grouping::Row, zero_points: false, .. })
}

/// Whether the checkpoint was made for the int8 operators.
fn is_w8a8(encoding: Encoding) -> bool {
    is_plain_int8(encoding)
        && matches!(encoding, Encoding::Integer { bits: 8, input, .. } if input != InputScale::Float)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, Role};

    const fn integers(bits: u8, group: usize) -> Encoding {
        Encoding::Integer { bits, group: Grouping::Columns(group), zero_points: true, input: InputScale::Float }
    }

    const fn weight_only(element: DataType, group: Option<usize>) -> Form {
        Form::WeightOnly(WeightOnly { element, group, zero_points: true })
    }

    /// The rows and the form of each piece.
    fn cut(soc: &str, parts: &[(usize, Encoding)], inputs: usize, grouped: bool) -> Vec<(usize, Form)> {
        let tensors = parts.iter().map(|&(rows, _)| Tensor::whole("w", Role::Linear, [rows, inputs])).collect();
        let encodings: Vec<_> = parts.iter().map(|part| part.1).collect();
        let weight = Weight { name: "w", parts: tensors, matrices: 1 };
        let pieces = pieces(Family::of(soc).unwrap(), &weight, &encodings, Usage { grouped, ..Usage::default() });
        pieces.iter().map(|piece| (piece.weight.rows(), piece.form)).collect()
    }

    #[test]
    fn a_matrix_is_cut_where_that_keeps_its_numbers() {
        let awq = integers(4, 128);
        let int4 = weight_only(DataType::I4, Some(128));
        let on_a2 = |parts: &[_]| cut("Ascend910B3", parts, 256, false);
        assert_eq!(on_a2(&[(64, awq), (64, awq)]), [(128, int4)]);
        assert_eq!(on_a2(&[(151_936, awq)]), [(65_408, int4), (65_408, int4), (21_120, int4)]);
        assert_eq!(on_a2(&[(64, awq), (32, Encoding::Float(DType::F16))]), [(64, int4), (32, Form::Floats)]);
    }

    #[test]
    fn the_documented_limits_decide_the_form() {
        let fp8 = Encoding::Fp8 { group: Grouping::Columns(128) };
        for (soc, rows, inputs, encoding, grouped, form) in [
            ("Ascend910B3", 63, 256, integers(4, 128), false, weight_only(DataType::I8, Some(128))),
            ("Ascend910B3", 64, 128, integers(4, 128), false, weight_only(DataType::I4, None)),
            ("Ascend910B3", 64, 256, integers(4, 16), false, Form::Int8),
            ("Ascend910B3", 64, 65_536, integers(4, 128), false, Form::Floats),
            ("Ascend910B3", 64, 320, integers(4, 128), true, weight_only(DataType::I4, Some(64))),
            ("Ascend910B3", 64, 256, integers(8, 128), true, Form::Int8),
            ("Ascend910B3", 128, 256, fp8, false, Form::Int8),
            ("Ascend950PR", 128, 256, fp8, true, Form::Fp8Blocks),
            ("Ascend950PR", 64, 256, fp8, false, Form::Int8),
            ("Ascend310P3", 64, 256, integers(4, 128), false, weight_only(DataType::I8, Some(128))),
            ("Ascend310P3", 64, 256, integers(4, 128), true, Form::Int8),
        ] {
            assert_eq!(
                cut(soc, &[(rows, encoding)], inputs, grouped),
                [(rows, form)],
                "{soc} {rows}x{inputs} {encoding}"
            );
        }
    }
}
