//! Loads weights in the forms that the operators take. Layouts follow what torch_npu passes in production.

mod convert;
mod pack;
mod upload;

pub use convert::{Cost, narrow, widen};
pub use upload::{Constant, Uploader};

use self::convert::Converted;
use self::pack::Packing;
use super::Shared;
use super::cann::operators::NpuFormatCast;
use super::cann::{Address, DataType, Tensor};
use super::needs::{Feature, Usage};
use crate::{DType, Encoding, Error, InputScale, Result, Weight, WeightSource};

/// The int8 matmuls refuse a longer last axis.
const LONGEST_INT8_AXIS: usize = 65_535;
/// Threads that convert experts side by side.
const CONVERTERS: usize = 4;

/// A weight on the device.
#[derive(Default)]
pub struct Loaded {
    /// Row-major floats: a vector, or a table with a row of zeros after its last.
    plain: Option<Constant>,
    /// What a matmul takes: the whole weight, or each part that has an output of its own.
    pub matrices: Vec<Matrix>,
}

impl Loaded {
    /// The vector or the table.
    pub fn plain(&self) -> Result<Tensor> {
        let plain = self.plain.as_ref().ok_or_else(|| Error::Fault("a matrix is used as a vector".into()))?;
        Ok(plain.tensor)
    }
}

/// The right-hand side of a matmul, or a stack of them.
pub struct Matrix {
    /// Viewed as `[inputs, outputs]`, but as `[outputs, inputs]` for the 310P's int8 experts.
    pub weight: Constant,
    /// Columns of the product.
    pub outputs: usize,
    /// One for each output, if the weight is int8.
    pub scales: Option<Constant>,
    /// Set if the checkpoint fixes how the input is quantised. Then `scales` include the input's.
    pub calibration: Option<Calibration>,
}

/// A static quantisation of a matmul's input: `round(x * factors + offsets)`.
pub struct Calibration {
    /// The factor and the offset, by which matrices that share an input can share its quantisation.
    pub numbers: [f32; 2],
    /// The factor, once for each input.
    pub factors: Constant,
    /// The offset, once for each input.
    pub offsets: Constant,
    /// For each output, the `i32` that takes the offset out of this rank's sum again.
    pub corrections: Constant,
}

/// Loads one rank's weights.
pub struct Loader<'a> {
    /// The family and the options.
    pub shared: &'a Shared,
    /// The type of the activations.
    pub dtype: DType,
    /// Where the weights come from.
    pub source: &'a dyn WeightSource,
    /// Where they go.
    pub uploader: &'a mut Uploader,
    /// What their conversions have cost so far.
    pub cost: &'a mut Cost,
}

/// The form of a [`Matrix`].
#[derive(Clone, Copy)]
struct Form {
    int8: bool,
    packing: Packing,
    /// The factor and the offset of a static input, rounded to the activations' type.
    calibration: Option<[f32; 2]>,
}

impl Loader<'_> {
    /// Loads a weight in every form that its ops need.
    pub fn load(&mut self, weight: &Weight, usage: Usage) -> Result<Loaded> {
        let mut loaded = Loaded::default();
        if usage.table || !(usage.matmul || usage.grouped) {
            let mut floats = convert::to_floats(&weight.parts, self.source, self.dtype)?;
            self.cost.add(floats.cost);
            let dims = if usage.table { vec![weight.rows() + 1, weight.columns()] } else { vec![weight.elements()] };
            floats.bytes.resize(dims.iter().product::<usize>() * 2, 0);
            loaded.plain = Some(self.uploader.constant(self.dtype.into(), &dims, &floats.bytes, "the weights")?);
        }
        if usage.split {
            for part in &weight.parts {
                loaded.matrices.push(self.matrix(&Weight { parts: vec![part.clone()], ..*weight }, false, None)?);
            }
        } else if usage.matmul || usage.grouped {
            loaded.matrices.push(self.matrix(weight, usage.grouped, loaded.plain.as_ref())?);
        }
        Ok(loaded)
    }

    fn form(&self, weight: &Weight, grouped: bool) -> Result<Form> {
        let family = self.shared.family;
        let outputs = weight.rows();
        let inputs = weight.columns();
        let encodings = weight.parts.iter().map(|part| self.source.encoding(&part.stored(0..part.rows.len())));
        let encodings = encodings.collect::<Result<Vec<_>>>()?;
        let whole_tiles = |multiple: usize| outputs.is_multiple_of(multiple) && inputs.is_multiple_of(16);
        let int8 = encodings.iter().all(|encoding| !matches!(encoding, Encoding::Float(_)))
            && inputs.is_multiple_of(family.width_multiple)
            && inputs <= LONGEST_INT8_AXIS
            && (family.int8_experts || !grouped)
            && (family.full_moe || !grouped || whole_tiles(16));
        let tileable = if grouped { whole_tiles(if int8 { 32 } else { 16 }) } else { outputs > 1 && inputs > 1 };
        let tiled = family.always_tiled || (tileable && self.shared.options.nz.unwrap_or(int8));
        let transposed = if int8 { !family.always_tiled && outputs <= LONGEST_INT8_AXIS } else { grouped };

        let calibration = match encodings[0] {
            first @ Encoding::Integer { input: InputScale::Static { scale, offset }, .. }
                if int8
                    && !grouped
                    && convert::is_plain_int8(first)
                    && encodings.iter().all(|&other| other == first) =>
            {
                let rounded: Vec<f32> = widen(&narrow(&[scale.recip(), offset], self.dtype), self.dtype).collect();
                rounded[0].is_normal().then_some([rounded[0], rounded[1]])
            }
            _ => None,
        };
        let features = [
            (Feature::Int8, int8 && !grouped),
            (Feature::Int8Experts, int8 && grouped),
            (Feature::Tiles, tiled),
            (Feature::TiledExperts, tiled && grouped),
        ];
        for (feature, _) in features.into_iter().filter(|feature| feature.1) {
            feature.require(self.shared.install, family)?;
        }
        Ok(Form { int8, packing: Packing { transposed, tiled }, calibration })
    }

    /// `table` is the same weight as an embedding, which an unpacked matrix can share.
    fn matrix(&mut self, weight: &Weight, grouped: bool, table: Option<&Constant>) -> Result<Matrix> {
        let form = self.form(weight, grouped)?;
        let outputs = weight.rows();
        if let Some(table) = table.filter(|_| !form.int8 && !form.packing.tiled) {
            let weight = table.clone().viewed(|table| table.narrowed(0, 0..outputs).swapped(0, 1));
            return Ok(Matrix { weight, outputs, scales: None, calibration: None });
        }
        let (stored, mut scales, sums) = self.store(weight, grouped, form)?;
        let stored =
            if grouped || form.packing.transposed { stored } else { stored.viewed(|matrix| matrix.swapped(0, 1)) };
        let calibration =
            form.calibration.map(|numbers| self.calibration(numbers, weight.columns(), &sums)).transpose()?;
        if let Some([factor, _]) = form.calibration {
            for scale in scales.iter_mut() {
                *scale /= factor;
            }
        }
        let dims = if grouped { vec![weight.matrices, outputs] } else { vec![outputs] };
        let scales = form.int8.then(|| self.scales(&scales, &dims, calibration.is_some())).transpose()?;
        Ok(Matrix { weight: stored, outputs, scales, calibration })
    }

    /// Converts, packs and copies the matrices. Also returns each row's scale, and for a static input its sum.
    fn store(&mut self, weight: &Weight, grouped: bool, form: Form) -> Result<(Constant, Vec<f32>, Vec<i32>)> {
        let outputs = weight.rows();
        let inputs = weight.columns();
        let context = self.uploader.context();
        let element = if form.int8 { DataType::I8 } else { self.dtype.into() };
        let dims = if form.packing.transposed {
            [weight.matrices, inputs, outputs]
        } else {
            [weight.matrices, outputs, inputs]
        };
        let plain = Tensor::new(Address::default(), element, &dims[usize::from(!grouped)..]);
        let on_device = form.packing.tiled && self.shared.family.tiles_on_device;
        let packing = Packing { tiled: form.packing.tiled && !on_device, ..form.packing };
        let stored = Constant::like(&context, if packing.tiled { plain.in_tiles() } else { plain }, "the weights")?;

        let source = self.source;
        let dtype = self.dtype;
        let prepare = |index: usize| -> Result<(Converted, Vec<i32>)> {
            let parts = weight.matrix(index);
            let mut matrix =
                if form.int8 { convert::to_int8(parts, source) } else { convert::to_floats(parts, source, dtype) }?;
            let rows = matrix.bytes.chunks(inputs).filter(|_| form.calibration.is_some());
            let sums = rows.map(|row| row.iter().map(|&step| i32::from(step.cast_signed())).sum()).collect();
            matrix.bytes = packing.apply(matrix.bytes, outputs, element.bytes());
            Ok((matrix, sums))
        };
        let mut scales = Vec::new();
        let mut sums = Vec::new();
        let mut next = stored.tensor.address;
        let written = (0..weight.matrices).step_by(CONVERTERS).try_for_each(|first| {
            for prepared in super::in_parallel(first..weight.matrices.min(first + CONVERTERS), prepare) {
                let (matrix, row_sums) = prepared?;
                self.uploader.write(next, &matrix.bytes)?;
                next = next + matrix.bytes.len();
                self.cost.add(matrix.cost);
                scales.extend(matrix.scales);
                sums.extend(row_sums);
            }
            Ok(())
        });
        // Also after a failure, since `stored` must outlive the copies into it.
        self.uploader.finish().and(written)?;
        Ok((if on_device { self.cast_to_tiles(&stored)? } else { stored }, scales, sums))
    }

    fn cast_to_tiles(&mut self, plain: &Constant) -> Result<Constant> {
        let context = self.uploader.context();
        if !context.api().casts_to_tiles(plain.tensor)? {
            return Err(Error::Unsupported(
                "this CANN has an NZ layout that Jumar does not know: use --weight-layout nd".into(),
            ));
        }
        let tiled = Constant::like(&context, plain.tensor.in_tiles(), "the weights")?;
        self.uploader.queue.launch(NpuFormatCast { src_tensor: plain.tensor, dst_tensor: tiled.tensor })?;
        self.uploader.finish()?;
        Ok(tiled)
    }

    /// The scales in the type that the operator takes for this kind of output.
    fn scales(&mut self, scales: &[f32], dims: &[usize], calibrated: bool) -> Result<Constant> {
        let (dtype, bytes) = match self.dtype {
            DType::BF16 if dims.len() == 2 => (DataType::BF16, narrow(scales, DType::BF16)),
            // The cube unit scales by itself here, and takes the bits of an f32 in the low half.
            DType::F16 if calibrated => {
                (DataType::I64, scales.iter().flat_map(|scale| u64::from(scale.to_bits()).to_le_bytes()).collect())
            }
            _ => (DataType::F32, scales.iter().flat_map(|scale| scale.to_le_bytes()).collect()),
        };
        self.uploader.constant(dtype, dims, &bytes, "the weights")
    }

    fn calibration(&mut self, numbers: [f32; 2], inputs: usize, sums: &[i32]) -> Result<Calibration> {
        let [factors, offsets] = numbers.map(|number| {
            self.uploader.constant(
                self.dtype.into(),
                &[inputs],
                &narrow(&vec![number; inputs], self.dtype),
                "the weights",
            )
        });
        let correction = |&sum: &i32| ((-f64::from(numbers[1]) * f64::from(sum)).round() as i32).to_le_bytes();
        let corrections: Vec<u8> = sums.iter().flat_map(correction).collect();
        let corrections = self.uploader.constant(DataType::I32, &[sums.len()], &corrections, "the weights")?;
        Ok(Calibration { numbers, factors: factors?, offsets: offsets?, corrections })
    }
}
