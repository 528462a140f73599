//! Weights in memory, for checks that need no checkpoint.

use std::collections::BTreeMap;
use std::iter::repeat_with;
use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;

use crate::{Blocks, DType, Encoding, Error, Grouping, Result, Role, Slab, Tensor, Weight, WeightSource, fp8_to_f32};

/// Whole tensors by name.
#[derive(Clone, Debug, Default)]
pub struct MemoryWeights(BTreeMap<Arc<str>, Slab>);

impl MemoryWeights {
    /// Random numbers of a sensible size for every tensor of `weights`.
    pub fn random(weights: &[Weight], dtype: DType, seed: u64) -> Self {
        let mut source = Self::default();
        let mut rng = Rng::with_seed(seed);
        for tensor in weights.iter().flat_map(|weight| &weight.parts) {
            source.insert_random(tensor, Encoding::Float(dtype), &mut rng);
        }
        source
    }

    /// Adds or replaces a tensor.
    pub fn insert(&mut self, name: Arc<str>, slab: Slab) {
        self.0.insert(name, slab);
    }

    /// Adds or replaces a tensor with random numbers that keep a matmul's outputs about as large as its inputs.
    /// Floats are exact in every [`DType`].
    pub fn insert_random(&mut self, tensor: &Tensor, encoding: Encoding, rng: &mut Rng) {
        let [rows, columns] = tensor.shape;
        let size = match tensor.role {
            Role::Vector | Role::Table => 2.0,
            _ => 2.0 / columns.isqrt().next_power_of_two() as f32,
        };
        let (data, largest): (Vec<u8>, f32) = match encoding {
            Encoding::Float(dtype) => {
                let numbers: Vec<f32> = draw(rows * columns, || f32::from(rng.i8(..)) / 128.0 * size);
                self.insert(tensor.name.clone(), Slab::from_f32(&numbers, columns, dtype));
                return;
            }
            Encoding::Integer { bits, .. } => {
                (draw(rows * columns, || (rng.i8(..) >> (8 - bits)).cast_unsigned()), f32::from(1u8 << (bits - 1)))
            }
            Encoding::Fp8 { .. } => {
                (draw(rows * columns, || rng.u8(..0x7f) | rng.u8(..) & 0x80), fp8_to_f32(0x7e) / 2.0)
            }
            Encoding::Blocks(blocks) => {
                self.insert(tensor.name.clone(), random_blocks(blocks, tensor.shape, size, rng));
                return;
            }
        };
        let groups = rows * encoding.groups(columns);
        let mut scales = draw(groups, || f32::from(rng.u8(8..=16)) / 16.0 * size / largest);
        // As in FP8 checkpoints, the groups make squares.
        if let Encoding::Fp8 { group: Grouping::Columns(side) } = encoding {
            let width = encoding.groups(columns);
            for row in 0..rows {
                let first = row / side * side * width;
                scales.copy_within(first..first + width, row * width);
            }
        }
        let zero_points = match encoding {
            Encoding::Integer { zero_points: true, .. } => draw(groups, || rng.i8(-3..=3)),
            _ => Vec::new(),
        };
        self.insert(tensor.name.clone(), Slab { scales, zero_points, ..Slab::new(encoding, rows, columns, data) });
    }

    fn find(&self, tensor: &Tensor) -> Result<&Slab> {
        let fits = |slab: &&Slab| [slab.rows, slab.columns] == tensor.shape;
        let missing = || Error::Checkpoint(format!("there is no tensor {} of shape {:?}", tensor.name, tensor.shape));
        self.0.get(&tensor.name).filter(fits).ok_or_else(missing)
    }
}

impl WeightSource for MemoryWeights {
    fn encoding(&self, tensor: &Tensor) -> Result<Encoding> {
        Ok(self.find(tensor)?.encoding)
    }

    fn read(&self, tensor: &Tensor) -> Result<Slab> {
        let whole = self.find(tensor)?;
        let Tensor { rows, columns, .. } = tensor;
        let bytes = whole.encoding.bits().div_ceil(8);
        let group = whole.encoding.group_columns(whole.columns).unwrap_or(whole.columns);
        let groups = columns.start / group..columns.end.div_ceil(group);
        let runs = whole.encoding.runs(columns.start)..whole.encoding.runs(columns.end);
        Ok(Slab {
            encoding: whole.encoding,
            rows: rows.len(),
            columns: columns.len(),
            data: cut(&whole.data, whole.rows, rows, &(columns.start * bytes..columns.end * bytes)),
            scales: cut(&whole.scales, whole.rows, rows, &groups),
            zero_points: cut(&whole.zero_points, whole.rows, rows, &groups),
            offsets: cut(&whole.offsets, whole.rows, rows, &groups),
            units: cut(&whole.units, whole.rows, rows, &runs),
        })
    }
}

/// Numbers of up to about `size`.
pub(crate) fn random_blocks(blocks: Blocks, [rows, columns]: [usize; 2], size: f32, rng: &mut Rng) -> Slab {
    let encoding = Encoding::Blocks(blocks);
    let data = draw(rows * columns, || blocks.levels.value(rng.u8(..)).cast_unsigned());
    let mut slab = Slab::new(encoding, rows, columns, data);
    let largest = (0..=u8::MAX).map(|code| blocks.levels.value(code).unsigned_abs()).max().unwrap_or(1);
    let least_unit = size / f32::from(largest.next_power_of_two()) / 256.0;
    let run = blocks.run.unwrap_or(blocks.group);
    for _ in 0..rows {
        for start in (0..columns).step_by(run) {
            let scale_unit = f32::from(rng.u8(4..8)) * least_unit;
            let offset_unit = f32::from(rng.u8(4..8)) * size / -512.0;
            if blocks.run.is_some() {
                slab.units.push([scale_unit, offset_unit]);
            }
            for _ in 0..run.min(columns - start).div_ceil(blocks.group) {
                slab.scales.push(f32::from(rng.u8(32..64)) * scale_unit);
                if encoding.has_offsets() {
                    slab.offsets.push(f32::from(rng.u8(32..64)) * offset_unit);
                }
            }
        }
    }
    slab
}

fn draw<T>(count: usize, number: impl FnMut() -> T) -> Vec<T> {
    repeat_with(number).take(count).collect()
}

fn cut<T: Copy>(matrix: &[T], height: usize, rows: &Range<usize>, columns: &Range<usize>) -> Vec<T> {
    let wanted = matrix.chunks((matrix.len() / height).max(1)).skip(rows.start).take(rows.len());
    wanted.flat_map(|row| &row[columns.clone()]).copied().collect()
}
