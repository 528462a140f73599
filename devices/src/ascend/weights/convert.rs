//! Brings a checkpoint's numbers into one of the two forms that the operators take: 16-bit floats, or int8 with a
//! scale per row.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::{DType, Encoding, Error, Grouping, Result, Slab, Tensor, WeightSource};

/// Numbers that are read and converted at a time.
const SLAB_ELEMENTS: usize = 1 << 20;

/// A matrix on the host, row-major.
#[derive(Default)]
pub struct Converted {
    /// The elements.
    pub bytes: Vec<u8>,
    /// One for each row, if the elements are int8.
    pub scales: Vec<f32>,
    /// What the conversion cost.
    pub cost: Cost,
}

/// The price of the quantised weights that have no kernel in their own form.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    bits_before: usize,
    bits_after: usize,
    to_int8: bool,
    squared_error: f64,
    squared_weights: f64,
}

impl Cost {
    /// Counts another's too.
    pub fn add(&mut self, other: Self) {
        self.bits_before += other.bits_before;
        self.bits_after += other.bits_after;
        self.to_int8 |= other.to_int8;
        self.squared_error += other.squared_error;
        self.squared_weights += other.squared_weights;
    }

    /// A line for the log, if anything was converted.
    pub fn report(&self, family: &str) -> Option<String> {
        let mebibytes = |bits: usize| bits as f64 / f64::from(8 << 20);
        let (before, after) = (mebibytes(self.bits_before), mebibytes(self.bits_after));
        let error = 100.0 * (self.squared_error / self.squared_weights.max(f64::MIN_POSITIVE)).sqrt();
        let form = if self.to_int8 {
            "int8 with a scale per row, and their inputs are rounded to int8"
        } else {
            "16-bit floats"
        };
        (self.bits_before > 0).then(|| {
            format!(
                "the Ascend {family} has no kernel for some of this checkpoint's weights, so they became {form}: \
                 {before:.1} MiB grew to {after:.1} MiB on each rank, with a rounding error of {error:.2}% (RMS)"
            )
        })
    }

    fn note(&mut self, slab: &Slab, bits: usize, pairs: impl Iterator<Item = (f32, f32)>) {
        self.bits_before += slab.rows * slab.columns * slab.encoding.bits();
        self.bits_after += slab.rows * slab.columns * bits;
        self.to_int8 |= bits == 8;
        for (exact, rounded) in pairs {
            self.squared_error += f64::from(exact - rounded).powi(2);
            self.squared_weights += f64::from(exact).powi(2);
        }
    }
}

/// Whether the int8 operators take the numbers as they are.
pub fn is_plain_int8(encoding: Encoding) -> bool {
    matches!(encoding, Encoding::Integer { group: Grouping::Row, zero_points: false, .. })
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
            matrix.cost.note(&slab, 16, numbers.into_iter().zip(widen(&bytes, dtype)));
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
            if slab.encoding.bits() < 8 {
                matrix.cost.note(&slab, 8, slab.to_f32().into_iter().map(|number| (number, number)));
            }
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
        matrix.cost.note(&slab, 8, numbers.into_iter().zip(rounded));
        Ok(())
    })?;
    Ok(matrix)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{InputScale, Role};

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
    fn grouped_weights_become_int8_rows_and_the_cost_is_reported() {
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
        assert!(matrix.cost.report("A2").unwrap().contains("error of 0.49%"), "{:?}", matrix.cost.report("A2"));
    }
}
