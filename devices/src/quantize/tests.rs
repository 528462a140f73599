use std::ops::Range;

use half::bf16;

use super::*;
use crate::reference::MemoryWeights;

const SCHEMES: [Scheme; 2] = [Scheme::W8A8, Scheme::W4A8];

fn quantizer(slab: Slab, scheme: Scheme) -> (Quantizer, Tensor) {
    let tensor = Tensor::whole("w", Role::Linear, [slab.rows, slab.columns]);
    let mut source = MemoryWeights::default();
    source.insert(tensor.name.clone(), slab);
    (Quantizer::new(Arc::new(source), scheme), tensor)
}

/// Bell-shaped, with a variance of one.
fn normal(rows: usize, columns: usize, dtype: DType) -> Slab {
    let mut rng = fastrand::Rng::with_seed(1);
    let numbers: Vec<f32> = (0..rows * columns).map(|_| (0..12).map(|_| rng.f32() - 0.5).sum()).collect();
    Slab::from_f32(&numbers, columns, dtype)
}

#[test]
fn the_error_is_small_and_the_same_at_every_level() {
    // Rounding to the nearest of sixteen steps without a search leaves 0.096.
    for (scheme, bound) in [(Scheme::W8A8, 0.008), (Scheme::W4A8, 0.093)] {
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            let exact = normal(40, 256, dtype);
            let (mut quantizer, tensor) = quantizer(exact.clone(), scheme);
            let slab = quantizer.read(&tensor).unwrap();
            let squares: f32 = slab.to_f32().iter().zip(exact.to_f32()).map(|(a, b)| (a - b).powi(2)).sum();
            assert!((squares / slab.data.len() as f32).sqrt() < bound, "{scheme:?}: {squares}");
            assert!(slab.scales.iter().all(|&scale| bf16::from_f32(scale).to_f32() == scale));
            assert!(slab.data.iter().all(|byte| matches!(byte.cast_signed() >> (scheme.bits() - 1), 0 | -1)));
            for level in Level::available() {
                quantizer.level = level;
                assert_eq!(quantizer.read(&tensor).unwrap(), slab);
            }
        }
    }
}

#[test]
fn any_rectangle_has_the_numbers_of_the_whole() {
    for (scheme, width) in SCHEMES.into_iter().flat_map(|scheme| [192, 176, 104, 101].map(|n| (scheme, n))) {
        let (quantizer, tensor) = quantizer(normal(5, width, DType::BF16), scheme);
        let whole = quantizer.read(&tensor).unwrap().to_f32();
        for columns in [0..width, 0..48, 32..96, 48..width, 50..100, 7..9] {
            for rows in [1..4, 5..5] {
                let part = Tensor { rows: rows.clone(), columns: columns.clone(), ..tensor.clone() };
                let expected: Vec<f32> = rows.flat_map(|row| whole[row * width..][columns.clone()].to_vec()).collect();
                let slab = quantizer.read(&part).unwrap();
                assert_eq!(slab.encoding, quantizer.encoding(&part).unwrap());
                assert_eq!(slab.to_f32(), expected, "{scheme:?} {part:?}");
            }
        }
    }
}

#[test]
fn vectors_routers_and_quantised_tensors_pass_through() {
    let floats = normal(2, 64, DType::F16);
    let (first, tensor) = quantizer(floats.clone(), Scheme::W8A8);
    for role in [Role::Vector, Role::Router] {
        assert_eq!(first.read(&Tensor { role, ..tensor.clone() }).unwrap(), floats);
    }
    let integers = first.read(&tensor).unwrap();
    assert_eq!(Quantizer::new(Arc::new(first), Scheme::W4A8).read(&tensor).unwrap(), integers);
}

#[test]
fn zeros_stay_zeros_and_a_nan_is_refused_by_name() {
    for scheme in SCHEMES {
        for bad in [f32::NAN, f32::NEG_INFINITY] {
            let mut numbers = [0.0; 128];
            numbers[100] = bad;
            let (quantizer, tensor) = quantizer(Slab::from_f32(&numbers, 64, DType::BF16), scheme);
            assert_eq!(tensor.read(&quantizer, 0..1).unwrap().to_f32(), [0.0; 64]);
            assert!(quantizer.read(&tensor).unwrap_err().to_string().starts_with("w cannot be quantised: its row 1"));
        }
    }
}

/// A matrix behind a gain. Every eighth column has small weights and a large gain.
fn skewed(role: Role) -> (Quantizer, [Tensor; 2], Vec<f32>) {
    let gains: Vec<f32> = (0..128).map(|column| if column % 8 == 0 { 8.0 } else { 1.0 }).collect();
    let product = normal(64, 128, DType::F32).to_f32();
    let weights: Vec<f32> = zip(&product, gains.iter().cycle()).map(|(product, gain)| product / gain).collect();
    let tensors = [Tensor::whole("w", role, [64, 128]), Tensor::whole("gain", Role::Vector, [128, 1])];
    let mut source = MemoryWeights::default();
    source.insert("w".into(), Slab::from_f32(&weights, 128, DType::F32));
    source.insert("gain".into(), Slab::from_f32(&gains, 1, DType::BF16));
    (Quantizer::new(Arc::new(source), Scheme::W4A8), tensors, product)
}

fn balanced(quantizer: Quantizer, [matrix, gain]: &[Tensor; 2]) -> Quantizer {
    let feeders = vec![Feeder { name: gain.name.clone(), less: 0.0 }];
    quantizer.balanced(vec![Junction { feeders, readers: vec![matrix.clone()] }])
}

fn calibrated(quantizer: Quantizer, [matrix, gain]: &[Tensor; 2]) -> Quantizer {
    let gains = quantizer.source.read(gain).unwrap().to_f32();
    let inputs = gains.iter().map(|&gain| Moments::independent(gain, gain * gain)).collect();
    quantizer.calibrated([(matrix.name.clone(), inputs)].into())
}

#[test]
fn calibrated_errors_cancel_on_the_mean_input() {
    let exact = normal(64, 512, DType::F32);
    let shift = |quantizer: Quantizer, tensor: &Tensor| {
        let errors: Vec<f32> =
            zip(quantizer.read(tensor).unwrap().to_f32(), exact.to_f32()).map(|(a, b)| a - b).collect();
        errors.chunks(512).map(|row| row.iter().sum::<f32>().powi(2)).sum::<f32>()
    };
    let (plain, tensor) = quantizer(exact.clone(), Scheme::W4A8);
    let inputs = [(tensor.name.clone(), [Moments::independent(1.0, 1.0); 512].into())];
    let calibrated = quantizer(exact.clone(), Scheme::W4A8).0.calibrated(inputs.into());
    assert!(shift(calibrated, &tensor) < 0.05 * shift(plain, &tensor));
}

#[test]
fn calibrated_errors_cancel_on_inputs_that_move_together() {
    const COLUMNS: usize = 256;
    // Every row mixes four patterns, and a little noise. Their mean is zero.
    let patterns = normal(4, COLUMNS, DType::F32).to_f32();
    let mut inputs = normal(1030, COLUMNS, DType::F32).to_f32().split_off(6 * COLUMNS);
    let size = (patterns.iter().map(|number| number * number).sum::<f32>() / patterns.len() as f32).sqrt();
    for row in inputs.chunks_mut(COLUMNS) {
        let shares = row[..4].to_vec();
        for (column, number) in row.iter_mut().enumerate() {
            let mixed: f32 = zip(&shares, patterns.chunks(COLUMNS)).map(|(share, it)| share * it[column]).sum();
            *number = mixed / size + 0.1 * *number;
        }
    }
    let (known, unseen) = inputs.split_at(inputs.len() / 2);
    let usual = known.iter().map(|&number| f64::from(number).powi(2)).sum::<f64>() / known.len() as f64;

    let exact = normal(64, COLUMNS, DType::F32);
    let loss = |quantizer: Quantizer, tensor: &Tensor| {
        let errors: Vec<f32> =
            zip(quantizer.read(tensor).unwrap().to_f32(), exact.to_f32()).map(|(a, b)| a - b).collect();
        let output = |row: &[f32], input: &[f32]| zip(row, input).map(|(a, b)| a * b).sum::<f32>().powi(2);
        errors.chunks(COLUMNS).flat_map(|row| unseen.chunks(COLUMNS).map(move |input| output(row, input))).sum::<f32>()
    };
    let (plain, tensor) = quantizer(exact.clone(), Scheme::W4A8);
    let found = [(tensor.name.clone(), super::trends::moments(known, COLUMNS, usual).into())];
    let calibrated = quantizer(exact.clone(), Scheme::W4A8).0.calibrated(found.into());
    assert!(loss(calibrated, &tensor) < 0.2 * loss(plain, &tensor));
}

#[test]
fn balance_and_calibration_each_spare_the_columns_with_large_inputs() {
    let error = |prepare: fn(Quantizer, &[Tensor; 2]) -> Quantizer| {
        let (quantizer, tensors, exact) = skewed(Role::Linear);
        let quantizer = prepare(quantizer, &tensors);
        let [weights, gains] = tensors.map(|tensor| quantizer.read(&tensor).unwrap().to_f32());
        let products = zip(weights, gains.iter().cycle()).map(|(weight, gain)| weight * gain);
        zip(products, exact).map(|(found, exact)| (found - exact).powi(2)).sum::<f32>()
    };
    let plain = error(|quantizer, _| quantizer);
    assert!(error(balanced) < 0.2 * plain, "{} of {plain}", error(balanced));
    assert!(error(calibrated) < plain, "{} of {plain}", error(calibrated));
}

#[test]
fn neither_makes_a_number_depend_on_its_rectangle_or_on_the_cpu() {
    for role in [Role::Linear, Role::Head] {
        let read = |level, rows: Range<usize>, columns: Range<usize>| {
            let (quantizer, tensors, _) = skewed(role);
            let quantizer = Quantizer { level, ..calibrated(balanced(quantizer, &tensors), &tensors) };
            quantizer.read(&Tensor { rows, columns, ..tensors[0].clone() }).unwrap().to_f32()
        };
        let whole = read(Level::current(), 0..64, 0..128);
        let expected: Vec<f32> = whole.chunks(128).skip(40).flat_map(|row| &row[48..96]).copied().collect();
        for level in Level::available() {
            assert_eq!(read(level, 40..64, 48..96), expected);
        }
    }
}
