//! Reads a checkpoint's numbers as floats, as int8 with a scale for each row, or as they are.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::cost::Rounding;
use super::form::is_plain_int8;
use crate::{DType, Encoding, Error, Result, Slab, Tensor, WeightSource};

/// Numbers that are read and converted at a time.
const SLAB_ELEMENTS: usize = 1 << 20;

/// A matrix on the host, row-major.
#[derive(Default)]
pub struct Converted {
    /// The elements.
    pub bytes: Vec<u8>,
    /// `[rows, groups]`, unless the elements are floats.
    pub scales: Vec<f32>,
    /// One for each scale, if they were asked for.
    pub zero_points: Vec<f32>,
    /// Of the quantised numbers that were rounded again.
    pub rounding: Rounding,
}

/// Rounds to a 16-bit type.
pub fn narrow(numbers: &[f32], dtype: DType) -> Vec<u8> {
    if dtype == DType::BF16 {
        return numbers.iter().map(|&number| bf16::from_f32(number).to_le_bytes()).collect::<Vec<_>>().into_flattened();
    }
    let mut halves = vec![f16::ZERO; numbers.len()];
    halves.convert_from_f32_slice(numbers);
    halves.into_iter().map(f16::to_le_bytes).collect::<Vec<_>>().into_flattened()
}

/// The numbers in bytes of a 16-bit type.
pub fn widen(bytes: &[u8], dtype: DType) -> impl Iterator<Item = f32> + '_ {
    bytes.as_chunks().0.iter().map(move |&pair| match dtype {
        DType::BF16 => f32::from_bits(u32::from(u16::from_le_bytes(pair)) << 16),
        _ => f16::from_le_bytes(pair).to_f32(),
    })
}

fn each_slab(
    parts: &[Tensor],
    source: &dyn WeightSource,
    mut take: impl FnMut(&Tensor, Slab) -> Result<()>,
) -> Result<()> {
    for part in parts {
        let rows = part.rows.len();
        let step = SLAB_ELEMENTS.div_ceil(part.columns.len().max(1));
        for first in (0..rows).step_by(step) {
            take(part, part.read(source, first..rows.min(first + step))?)?;
        }
    }
    Ok(())
}

/// Reads `parts` as floats of `dtype`, and refuses a number that does not fit.
pub fn to_floats(parts: &[Tensor], source: &dyn WeightSource, dtype: DType) -> Result<Converted> {
    let mut matrix = Converted::default();
    matrix.bytes.reserve(parts.iter().map(|part| 2 * part.rows.len() * part.columns.len()).sum());
    each_slab(parts, source, |part, slab| {
        if slab.encoding == Encoding::Float(dtype) {
            matrix.bytes.extend(slab.data);
            return Ok(());
        }
        let numbers = slab.to_f32();
        let largest = numbers.iter().fold(0.0, |largest, number| number.abs().max(largest));
        if dtype == DType::F16 && f16::from_f32(largest).is_infinite() {
            return Err(Error::Unsupported(format!(
                "{} holds {largest:e}, which overflows float16 (at most 65504). Use a checkpoint that was made for \
                 float16, or bfloat16 on a device that has it",
                part.name
            )));
        }
        let bytes = narrow(&numbers, dtype);
        if !matches!(slab.encoding, Encoding::Float(_)) {
            matrix.rounding.note(&numbers, widen(&bytes, dtype));
        }
        matrix.bytes.extend(bytes);
        Ok(())
    })?;
    Ok(matrix)
}

/// Reads `parts` as symmetric int8, rounding again where they have groups, zero points or an exponent.
pub fn to_int8(parts: &[Tensor], source: &dyn WeightSource) -> Result<Converted> {
    let mut matrix = Converted::default();
    each_slab(parts, source, |_, slab| {
        if is_plain_int8(slab.encoding) {
            matrix.bytes.extend(slab.data);
            matrix.scales.extend(slab.scales);
            return Ok(());
        }
        let numbers = slab.to_f32();
        let mut rounded = Vec::with_capacity(numbers.len());
        for row in numbers.chunks(slab.columns) {
            let scale = row.iter().fold(0.0, |largest, number| number.abs().max(largest)) / 127.0;
            // A row of zeros divides to NaN, which casts to zero.
            let steps = row.iter().map(|number| (number / scale).round_ties_even() as i8);
            matrix.bytes.extend(steps.map(i8::cast_unsigned));
            rounded.extend(
                matrix.bytes[matrix.bytes.len() - row.len()..]
                    .iter()
                    .map(|&step| f32::from(step.cast_signed()) * scale),
            );
            matrix.scales.push(scale);
        }
        matrix.rounding.note(&numbers, rounded);
        Ok(())
    })?;
    Ok(matrix)
}

/// Reads `parts` unchanged, a byte to a number, with a scale for each `group` columns. That must divide their own.
pub fn unchanged(parts: &[Tensor], source: &dyn WeightSource, group: usize, zero_points: bool) -> Result<Converted> {
    let mut matrix = Converted::default();
    each_slab(parts, source, |_, slab| {
        let own_group = slab.encoding.group_columns(slab.columns).unwrap_or(slab.columns);
        let own_groups = slab.encoding.groups(slab.columns);
        for row in 0..slab.rows {
            for column in (0..slab.columns).step_by(group) {
                let index = row * own_groups + column / own_group;
                matrix.scales.push(slab.scales[index]);
                if zero_points {
                    matrix.zero_points.push(slab.zero_points.get(index).map_or(0.0, |&zero| zero.into()));
                }
            }
        }
        matrix.bytes.extend(slab.data);
        Ok(())
    })?;
    Ok(matrix)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Grouping, InputScale, Role};

    struct One(Slab);

    impl WeightSource for One {
        fn encoding(&self, _: &Tensor) -> Result<Encoding> {
            Ok(self.0.encoding)
        }

        fn read(&self, _: &Tensor) -> Result<Slab> {
            Ok(self.0.clone())
        }
    }

    #[test]
    fn a_number_beyond_float16_is_refused_with_its_tensor() {
        let source = One(Slab::from_f32(&[1.0, -70_000.0], 2, DType::BF16));
        let parts = [Tensor::whole("model.big.weight", Role::Linear, [1, 2])];
        let message = to_floats(&parts, &source, DType::F16).err().unwrap().to_string();
        assert!(message.contains("model.big.weight") && message.contains("float16"), "{message}");
        assert!(to_floats(&parts, &source, DType::BF16).is_ok());
    }

    #[test]
    fn grouped_weights_become_int8_rows_and_the_error_is_measured() {
        let encoding =
            Encoding::Integer { bits: 4, group: Grouping::Columns(2), zero_points: true, input: InputScale::Dynamic };
        let data = [7i8, -8, 3, 1, 0, 0, 0, 0].map(i8::cast_unsigned).into();
        let slab = Slab {
            encoding,
            rows: 2,
            columns: 4,
            data,
            scales: vec![1.0, 0.5, 1.0, 1.0],
            zero_points: vec![2, -1, 0, 0],
            offsets: Vec::new(),
            units: Vec::new(),
        };
        let matrix = to_int8(&[Tensor::whole("w", Role::Linear, [2, 4])], &One(slab)).unwrap();
        // The first row is 5, -10, 2 and 1.
        assert_eq!(matrix.scales, [10.0 / 127.0, 0.0]);
        assert_eq!(matrix.bytes[1..], [-127i8, 25, 13, 0, 0, 0, 0].map(i8::cast_unsigned));
        assert_eq!(format!("{:.4}", matrix.rounding.error()), "0.0049");
    }
}
