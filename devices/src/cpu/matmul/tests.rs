//! Every level that this CPU has, and the stand-ins for AVX-512, against sums in f64.

use super::tiling::Tiling;
use super::*;
use crate::reference::random_blocks;
use crate::simd::{Vector, dispatch};
use crate::{Blocks, DType, Grouping, InputScale, Levels, Role, Slab};

/// Whole slabs, named by their index.
struct Slabs(Vec<Slab>);

impl Slabs {
    fn weight(&self, matrices: usize) -> Weight {
        let tensor =
            |(index, slab): (usize, &Slab)| Tensor::whole(index.to_string(), Role::Linear, [slab.rows, slab.columns]);
        Weight { name: "test", parts: self.0.iter().enumerate().map(tensor).collect(), matrices }
    }

    fn whole(&self, tensor: &Tensor) -> &Slab {
        &self.0[tensor.name.parse::<usize>().unwrap()]
    }

    /// The weight, packed in every way there is.
    fn packed(&self, matrices: usize) -> Vec<Matrix> {
        let levels = Level::available().into_iter().map(|level| (level, isa::kernels(level)));
        let pack = |(level, kernels)| {
            let matrix = Matrix::with_kernels(level, kernels, &self.weight(matrices), self).unwrap();
            for task in (0..matrix.fill_tasks()).rev() {
                // SAFETY: the tasks run one at a time.
                unsafe { matrix.fill(task, self) }.unwrap();
            }
            matrix
        };
        levels.chain([(Level::Portable16, isa::stand_in::PLAIN)]).map(pack).collect()
    }
}

impl WeightSource for Slabs {
    fn encoding(&self, tensor: &Tensor) -> Result<Encoding> {
        Ok(self.whole(tensor).encoding)
    }

    fn read(&self, tensor: &Tensor) -> Result<Slab> {
        fn cut<T: Clone>(all: &[T], tensor: &Tensor) -> Vec<T> {
            let per_row = all.len() / tensor.shape[0];
            all[tensor.rows.start * per_row..tensor.rows.end * per_row].to_vec()
        }
        let whole = self.whole(tensor);
        Ok(Slab {
            rows: tensor.rows.len(),
            data: cut(&whole.data, tensor),
            scales: cut(&whole.scales, tensor),
            zero_points: cut(&whole.zero_points, tensor),
            offsets: cut(&whole.offsets, tensor),
            units: cut(&whole.units, tensor),
            ..*whole
        })
    }
}

fn integer(bits: u8, group: Grouping, zero_points: bool) -> Encoding {
    Encoding::Integer { bits, group, zero_points, input: InputScale::Dynamic }
}

fn blocks(levels: Levels, group: usize, run: Option<usize>) -> Encoding {
    Encoding::Blocks(Blocks { levels, group, run })
}

const TABLE: Levels = Levels::Table(&[-128, -90, -61, -40, -22, -9, -2, 0, 0, 3, 11, 25, 47, 70, 99, 127]);

fn levels() -> impl Iterator<Item = Levels> {
    (2..=6).flat_map(|bits| [Levels::Signed(bits), Levels::Unsigned(bits)]).chain([TABLE])
}

fn encodings() -> Vec<Encoding> {
    let mut all = [DType::F32, DType::F16, DType::BF16].map(Encoding::Float).to_vec();
    for group in [3, 16, 32, 64, 100, 128].map(Grouping::Columns).into_iter().chain([Grouping::Row]) {
        all.push(Encoding::Fp8 { group });
        all.extend([(8, false), (8, true), (4, false), (4, true)].map(|(bits, zeros)| integer(bits, group, zeros)));
    }
    for (group, run) in [(32, None), (32, Some(256)), (16, Some(256)), (4, Some(64))] {
        all.extend(levels().map(|levels| blocks(levels, group, run)));
    }
    all
}

fn numbers(count: usize, rng: &mut fastrand::Rng) -> Vec<f32> {
    (0..count).map(|_| 2.0 * rng.f32() - 1.0).collect()
}

fn slab(encoding: Encoding, rows: usize, columns: usize, rng: &mut fastrand::Rng) -> Slab {
    let count = rows * columns;
    let groups = rows * encoding.groups(columns);
    let (data, zero_points) = match encoding {
        Encoding::Float(dtype) => return Slab::from_f32(&numbers(count, rng), columns, dtype),
        Encoding::Blocks(blocks) => return random_blocks(blocks, [rows, columns], 1.0, rng),
        Encoding::Fp8 { .. } => ((0..count).map(|_| rng.u8(..0x7f) | rng.u8(..) & 0x80).collect(), Vec::new()),
        Encoding::Integer { bits, zero_points, .. } => {
            let mut draw = |count| (0..count).map(|_| rng.i8(..) >> (8 - bits)).collect::<Vec<_>>();
            (draw(count).into_iter().map(i8::cast_unsigned).collect(), draw(if zero_points { groups } else { 0 }))
        }
    };
    let scales = numbers(groups, rng).iter().map(|x| half::bf16::from_f32(x * 1e-3).to_f32()).collect();
    Slab { scales, zero_points, ..Slab::new(encoding, rows, columns, data) }
}

/// All of a part's outputs, `step` panels at a time.
fn multiply(matrix: &Matrix, (index, part): (usize, usize), epilogue: Epilogue, x: &[f32], step: usize) -> Vec<f32> {
    const UNTOUCHED: f32 = 12345.0;
    let x = x.chunks(matrix.parts[0].layout.columns);
    let mut prepared = vec![0xff; x.len() * matrix.input_bytes()];
    let stride = matrix.outputs(part) + 1;
    let mut out = vec![UNTOUCHED; x.len() * stride];
    for (x, prepared) in x.zip(prepared.chunks_mut(matrix.input_bytes())) {
        matrix.prepare(x, prepared);
    }
    for first in (0..matrix.panels(part)).step_by(step) {
        let product = Product { matrix: index, part, panels: first..matrix.panels(part).min(first + step), epilogue };
        // SAFETY: `out` has a row of `stride` for each input.
        unsafe { matrix.multiply(&product, &prepared, out.as_mut_ptr(), stride) };
    }
    assert!(out.chunks(stride).all(|row| row[stride - 1] == UNTOUCHED));
    out.chunks(stride).flat_map(|row| row[..stride - 1].to_vec()).collect()
}

fn plain(matrix: &Matrix, x: &[f32]) -> Vec<f32> {
    multiply(matrix, (0, 0), Epilogue::None, x, 1 << 20)
}

/// Each output must be within `tolerance` of the root of its products' summed squares.
fn assert_close(matrix: &Matrix, slab: &Slab, x: &[f32], found: &[f32], tolerance: f64) {
    let weights = slab.to_f32();
    let pairs = x.chunks(slab.columns).flat_map(|x| weights.chunks(slab.columns).map(move |w| (x, w)));
    assert_eq!(found.len(), x.len() / slab.columns * slab.rows);
    for ((x, w), &found) in pairs.zip(found) {
        let exact: f64 = x.iter().zip(w).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum();
        let size = w.iter().map(|&w| f64::from(w).powi(2)).sum::<f64>().sqrt();
        let layout = matrix.parts[0].layout;
        assert!((f64::from(found) - exact).abs() <= tolerance * size, "{found} for {exact} with {layout:?}");
    }
}

fn tolerance(kind: Kind) -> f64 {
    match kind {
        Kind::Integer { .. } => 0.03,
        Kind::Bf16Pairs => 0.005,
        _ => 1e-5,
    }
}

#[test]
fn every_encoding_and_shape_gives_the_product_and_its_own_rows() {
    let rng = &mut fastrand::Rng::with_seed(1);
    for encoding in encodings() {
        for (outputs, columns) in [(1, 1), (37, 70), (33, 256), (70, 333)] {
            let slabs = Slabs(vec![slab(encoding, outputs, columns, rng)]);
            let x = numbers(3 * columns, rng);
            let weights = slabs.0[0].to_f32();
            for matrix in slabs.packed(1) {
                assert_close(&matrix, &slabs.0[0], &x, &plain(&matrix, &x), tolerance(matrix.parts[0].layout.kind));
                let mut row = vec![0.0; columns];
                for (index, expected) in weights.chunks(columns).enumerate() {
                    matrix.row(index, &mut row);
                    assert_eq!(row, expected, "{encoding:?}");
                }
            }
        }
    }
}

#[test]
fn no_bit_depends_on_the_other_rows_or_on_the_split_of_panels() {
    let rng = &mut fastrand::Rng::with_seed(2);
    let groups = |encoding: &Encoding| [None, Some(32), Some(128)].contains(&encoding.group_columns(200));
    for encoding in encodings().into_iter().filter(groups) {
        let slabs = Slabs(vec![slab(encoding, 150, 200, rng)]);
        let x = numbers(61 * 200, rng);
        for matrix in slabs.packed(1) {
            let alone: Vec<f32> = x.chunks(200).flat_map(|x| multiply(&matrix, (0, 0), Epilogue::None, x, 1)).collect();
            for rows in (0..=9).chain([19, 61]) {
                let together = multiply(&matrix, (0, 0), Epilogue::None, &x[..rows * 200], 1 + rng.usize(..12));
                assert_eq!(together, alone[..rows * 150], "{rows} rows with {:?}", matrix.parts[0].layout);
            }
        }
    }
}

#[test]
fn bf16_weights_of_every_size_are_kept_whole() {
    let rng = &mut fastrand::Rng::with_seed(8);
    let spread = |x: f32| x * 2f32.powi(rng.i32(-40..40));
    let mut weights: Vec<f32> = numbers(40 * 301, &mut fastrand::Rng::with_seed(9)).into_iter().map(spread).collect();
    weights[..500].fill(0.0);
    let slabs = Slabs(vec![Slab::from_f32(&weights, 301, DType::BF16)]);
    let x = numbers(70 * 301, rng);
    let mut row = vec![0.0; 301];
    for matrix in slabs.packed(1) {
        // Rows of zeros have no size to be close to.
        let found = plain(&matrix, &x);
        assert!(found.iter().step_by(40).all(|zero| zero.abs() < 1e-9), "{}", matrix.level);
        let rest: Vec<f32> = found.chunks(40).flat_map(|outputs| &outputs[1..]).copied().collect();
        let others = Slab::from_f32(&weights[301..], 301, DType::BF16);
        assert_close(&matrix, &others, &x, &rest, tolerance(matrix.parts[0].layout.kind));
        for (index, expected) in slabs.0[0].to_f32().chunks(301).enumerate() {
            matrix.row(index, &mut row);
            assert_eq!(row, expected);
        }
    }
}

#[test]
fn products_larger_than_a_run_or_a_slab_are_whole() {
    let rng = &mut fastrand::Rng::with_seed(3);
    for (rows, outputs, columns) in [(13, 70, 4100), (1, 4200, 40), (9, 4200, 8)] {
        let slabs = Slabs(vec![slab(Encoding::Float(DType::BF16), outputs, columns, rng)]);
        let x = numbers(rows * columns, rng);
        for matrix in slabs.packed(1) {
            assert_close(&matrix, &slabs.0[0], &x, &plain(&matrix, &x), tolerance(matrix.parts[0].layout.kind));
        }
    }
}

#[test]
fn no_bit_changes_where_panels_are_cut_into_stretches_or_widened() {
    let rng = &mut fastrand::Rng::with_seed(7);
    let [f16, bf16] = [DType::F16, DType::BF16].map(Encoding::Float);
    let int8 = integer(8, Grouping::Row, false);
    let int4 = integer(4, Grouping::Columns(32), false);
    // With several blocks in a group, some stretches begin inside one.
    let fp8 = Encoding::Fp8 { group: Grouping::Columns(384) };
    let zeros = integer(4, Grouping::Columns(320), true);
    let runs = [blocks(Levels::Unsigned(5), 32, Some(256)), blocks(Levels::Signed(6), 16, Some(256))];
    let cases = [
        ([f16, bf16], 61, 10_500),
        ([int8, fp8], 9, 21_000),
        ([zeros, int4], 9, 41_000),
        ([bf16, int8], 9, 11_000),
        (runs, 9, 33_000),
    ];
    for (encodings, rows, columns) in cases {
        let slabs = Slabs(encodings.map(|encoding| slab(encoding, 33, columns, rng)).to_vec());
        let x = numbers(rows * columns, rng);
        for matrix in slabs.packed(1) {
            let tiling = Tiling::new(&matrix.parts[0], Some(&matrix.parts[1]), rows);
            assert!(tiling.stretches > 1, "{}: {encodings:?}", matrix.level);
            assert_eq!(tiling.widens, rows == 61 && matrix.parts.iter().all(|part| part.kernel.widening.is_some()));
            let gated = |x: &[f32]| multiply(&matrix, (0, 0), Epilogue::SwiGlu, x, 1 << 20);
            assert_eq!(
                gated(&x),
                x.chunks(columns).flat_map(gated).collect::<Vec<_>>(),
                "{}: {encodings:?}",
                matrix.level
            );
        }
    }
}

#[test]
fn extreme_weights_and_inputs_overflow_no_short_sum() {
    let rng = &mut fastrand::Rng::with_seed(4);
    let mut x = [[1.0; 128], [-1.0; 128]].concat();
    x.extend((0..128 * 40).map(|_| [1.0, 1.0, 0.51, 0.0, -1.0][rng.usize(..5)]));
    for bits in [4, 8] {
        let mut slab = slab(integer(bits, Grouping::Row, false), 2, 128, rng);
        slab.data = [i8::MIN, i8::MAX].map(|extreme| [(extreme >> (8 - bits)).cast_unsigned(); 128]).concat();
        let slabs = Slabs(vec![slab]);
        for matrix in slabs.packed(1) {
            assert_close(&matrix, &slabs.0[0], &x, &plain(&matrix, &x), 0.2);
        }
    }
    for levels in levels() {
        let mut slab = slab(blocks(levels, 32, None), 2, 128, rng);
        slab.data = [0, u8::MAX].map(|code| [levels.value(code).cast_unsigned(); 128]).concat();
        let slabs = Slabs(vec![slab]);
        for matrix in slabs.packed(1) {
            assert_close(&matrix, &slabs.0[0], &x, &plain(&matrix, &x), 0.2);
        }
    }
}

#[test]
fn a_nan_in_the_input_or_an_fp8_weight_reaches_the_output() {
    let rng = &mut fastrand::Rng::with_seed(5);
    for encoding in encodings() {
        let mut x = [numbers(40, rng), vec![0.0; 40]].concat();
        x[21] = f32::NAN;
        for matrix in Slabs(vec![slab(encoding, 1, 40, rng)]).packed(1) {
            assert!(matches!(plain(&matrix, &x)[..], [nan, 0.0] if nan.is_nan()), "{:?}", matrix.parts[0].layout);
        }
    }
    let mut fp8 = slab(Encoding::Fp8 { group: Grouping::Row }, 2, 8, rng);
    fp8.data[3] = 0xff;
    for matrix in Slabs(vec![fp8]).packed(1) {
        assert!(matches!(plain(&matrix, &[1.0; 8])[..], [nan, sound] if nan.is_nan() && sound.is_finite()));
    }
}

#[test]
fn epilogues_equal_the_separate_ops_even_when_experts_mix_encodings() {
    #[inline(always)]
    fn swiglu<V: Vector>(gate: f32, up: f32) -> f32 {
        (V::splat(gate).silu() * V::splat(up)).to_array()[0]
    }
    let rng = &mut fastrand::Rng::with_seed(6);
    let bf16 = Encoding::Float(DType::BF16);
    let int4 = integer(4, Grouping::Columns(32), true);
    let slabs = Slabs([bf16, bf16, int4, bf16].map(|encoding| slab(encoding, 45, 96, rng)).to_vec());
    let x = numbers(11 * 96, rng);
    let bias = numbers(45, rng);
    for matrix in slabs.packed(2) {
        for expert in 0..2 {
            let [gate, up] = [0, 1].map(|part| multiply(&matrix, (expert, part), Epilogue::None, &x, 2));
            assert_close(&matrix, &slabs.0[2 * expert], &x, &gate, 0.03);
            assert_close(&matrix, &slabs.0[2 * expert + 1], &x, &up, 0.03);
            let gated: Vec<f32> = gate.iter().zip(&up).map(|(&g, &u)| dispatch!(matrix.level, swiglu(g, u))).collect();
            assert_eq!(multiply(&matrix, (expert, 0), Epilogue::SwiGlu, &x, 2), gated);
            let biased: Vec<f32> = up.iter().zip(bias.iter().cycle()).map(|(up, bias)| up + bias).collect();
            assert_eq!(multiply(&matrix, (expert, 1), Epilogue::Bias(&bias), &x, 2), biased);
        }
    }
}
