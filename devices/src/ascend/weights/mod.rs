//! Loads weights in the forms that the operators take. Layouts follow what torch_npu passes in production.

mod convert;
mod cost;
mod form;
mod kernel;
mod pack;
mod upload;
mod vector;

pub use convert::{narrow, widen};
pub use cost::Cost;
pub use form::{FP8_BLOCK, Form, Piece, pieces};
pub use kernel::{Antiquant, Calibration, Kernel};
pub use upload::{Constant, Uploader};
pub use vector::Wide;

use self::convert::Converted;
use self::form::LONGEST_AXIS;
use self::pack::Packing;
use super::Shared;
use super::cann::operators::NpuFormatCast;
use super::cann::{Address, DataType, Tensor};
use super::features::Feature;
use super::needs::Usage;
use crate::{DType, Error, Result, Weight, WeightSource};

/// Threads that convert experts side by side.
const CONVERTERS: usize = 4;

/// A weight on the device.
#[derive(Default)]
pub struct Loaded {
    /// Row-major floats: a vector, or a table with a row of zeros after its last.
    plain: Option<Constant>,
    /// What a matmul takes: the whole weight, or its [`pieces`] in the order of their outputs.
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
    /// Viewed as `[inputs, outputs]`, but as `[outputs, inputs]` for the 310P's int8 experts and weight-only matmul.
    pub weight: Constant,
    /// Columns of the product.
    pub outputs: usize,
    /// What its operator takes besides.
    pub kernel: Kernel,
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

/// What was learnt of a piece's rows on their way to the device.
#[derive(Default)]
struct Notes {
    scales: Vec<f32>,
    zero_points: Vec<f32>,
    /// The sum of each row, if the input is static.
    sums: Vec<i32>,
}

impl Loader<'_> {
    /// Loads a weight in every form that its ops need.
    pub fn load(&mut self, weight: &Weight, usage: Usage) -> Result<Loaded> {
        if let Some(purpose) = usage.wide
            && let Some(vector) = self.wide_vector(weight, purpose)?
        {
            return Ok(Loaded { plain: Some(vector), ..Loaded::default() });
        }
        let encodings = weight.parts.iter().map(|part| self.source.encoding(&part.stored(0..part.rows.len())));
        let encodings = encodings.collect::<Result<Vec<_>>>()?;
        let mut loaded = Loaded::default();
        if usage.table || !(usage.matmul || usage.grouped) {
            let mut floats = convert::to_floats(&weight.parts, self.source, self.dtype)?;
            let conversions = encodings.iter().filter_map(|&encoding| Form::Floats.conversion(encoding));
            self.cost.note(conversions.collect(), &weight.parts, &encodings, floats.bytes.len());
            self.cost.rounding.add(floats.rounding);
            let dims = if usage.table { vec![weight.rows() + 1, weight.columns()] } else { vec![weight.elements()] };
            floats.bytes.resize(dims.iter().product::<usize>() * 2, 0);
            loaded.plain = Some(self.uploader.constant(self.dtype.into(), &dims, &floats.bytes, "the weights")?);
        }
        if usage.matmul || usage.grouped {
            let pieces = pieces(self.shared.family, weight, &encodings, usage);
            let table = loaded.plain.as_ref().filter(|_| pieces.len() == 1);
            loaded.matrices = pieces.into_iter().map(|piece| self.matrix(piece, table)).collect::<Result<_>>()?;
        }
        Ok(loaded)
    }

    /// `table` is the same weight as an embedding, which an unpacked matrix can share.
    fn matrix(&mut self, piece: Piece, table: Option<&Constant>) -> Result<Matrix> {
        let family = self.shared.family;
        let outputs = piece.weight.rows();
        let packing = self.packing(&piece)?;
        if let Some(table) = table.filter(|_| piece.form == Form::Floats && !packing.tiled) {
            let weight = table.clone().viewed(|table| table.narrowed(0, 0..outputs).swapped(0, 1));
            return Ok(Matrix { weight, outputs, kernel: Kernel::Floats });
        }
        let (stored, notes) = self.store(&piece, packing)?;
        let kernel = match piece.form {
            Form::Floats => Some(Kernel::Floats),
            Form::Int8 => Some(self.int8_kernel(&piece, notes)?),
            Form::WeightOnly(form) => self.weight_only_kernel(&piece, form, notes)?,
            Form::Fp8Blocks => self.fp8_blocks_kernel(&piece, notes)?,
        };
        let Some(kernel) = kernel else {
            drop(stored);
            return self.matrix(Piece { form: piece.common_form(family), ..piece }, table);
        };
        self.cost.note(piece.conversions().collect(), &piece.weight.parts, &piece.encodings, piece.bytes());

        let wants_outputs_first = family.always_tiled && (piece.grouped || matches!(kernel, Kernel::WeightOnly(_)));
        let first = usize::from(piece.grouped);
        let is_as_wanted = packing.transposed || wants_outputs_first;
        let weight = if is_as_wanted { stored } else { stored.viewed(|matrix| matrix.swapped(first, first + 1)) };
        Ok(Matrix { weight, outputs, kernel })
    }

    /// Also fails if this CANN lacks an operator for that form and layout.
    fn packing(&self, piece: &Piece) -> Result<Packing> {
        let family = self.shared.family;
        let Piece { grouped, form, .. } = *piece;
        let outputs = piece.weight.rows();
        let inputs = piece.weight.columns();
        let int8 = form == Form::Int8;
        let transposed = match form {
            Form::WeightOnly(form) => {
                let transposed = !family.always_tiled && form.has_inputs_first(grouped);
                return Ok(Packing { transposed, tiled: family.always_tiled });
            }
            Form::Fp8Blocks => return Ok(Packing { transposed: true, tiled: false }),
            Form::Int8 => !family.always_tiled && outputs <= LONGEST_AXIS,
            Form::Floats => grouped,
        };
        let whole_tiles = outputs.is_multiple_of(if int8 { 32 } else { 16 }) && inputs.is_multiple_of(16);
        let tileable = if grouped { whole_tiles } else { outputs > 1 && inputs > 1 };
        // NZ has no matrix of one row, such as a shared expert's gate, so even the 310P takes those floats as ND.
        let must_be_tiled = family.always_tiled && (tileable || grouped || piece.form != Form::Floats);
        let tiled = must_be_tiled || (tileable && self.shared.options.nz.unwrap_or(int8));
        let features = [
            (Feature::Int8, int8 && !grouped),
            (Feature::Int8Experts, int8 && grouped),
            (Feature::Tiles, tiled),
            (Feature::TiledExperts, tiled && grouped),
        ];
        for (feature, _) in features.into_iter().filter(|feature| feature.1) {
            feature.require(self.shared.install, family)?;
        }
        Ok(Packing { transposed, tiled })
    }

    /// Converts, packs and copies the matrices.
    fn store(&mut self, piece: &Piece, packing: Packing) -> Result<(Constant, Notes)> {
        let Piece { ref weight, form, .. } = *piece;
        let Self { source, dtype, .. } = *self;
        let outputs = weight.rows();
        let inputs = weight.columns();
        let element = match form {
            Form::Floats => dtype.into(),
            Form::Int8 => DataType::I8,
            Form::WeightOnly(form) => form.element,
            Form::Fp8Blocks => DataType::Fp8,
        };
        let dims = kernel::stacked(piece, &if packing.transposed { [inputs, outputs] } else { [outputs, inputs] });
        let plain = Tensor::new(Address::default(), element, &dims);
        let on_device = packing.tiled && self.shared.family.tiles_on_device;
        let packing = Packing { tiled: packing.tiled && !on_device, ..packing };
        let layout = if packing.tiled { plain.in_tiles() } else { plain };
        let stored = Constant::like(&self.uploader.context(), layout, "the weights")?;

        let needs_sums = form == Form::Int8 && self.static_input(piece).is_some();
        let prepare = |index: usize| -> Result<(Converted, Vec<i32>)> {
            let parts = weight.matrix(index);
            let mut matrix = match form {
                Form::Floats => convert::to_floats(parts, source, dtype),
                Form::Int8 => convert::to_int8(parts, source),
                Form::WeightOnly(numbers) => convert::unchanged(parts, source, form.group(inputs), numbers.zero_points),
                Form::Fp8Blocks => convert::unchanged(parts, source, FP8_BLOCK, false),
            }?;
            let rows = matrix.bytes.chunks(inputs).filter(|_| needs_sums);
            let sums = rows.map(|row| row.iter().map(|&step| i32::from(step.cast_signed())).sum()).collect();
            matrix.bytes = packing.apply(matrix.bytes, outputs, element);
            Ok((matrix, sums))
        };
        let mut notes = Notes::default();
        let mut next = stored.tensor.address;
        let written = (0..weight.matrices).step_by(CONVERTERS).try_for_each(|first| {
            for prepared in super::in_parallel(first..weight.matrices.min(first + CONVERTERS), prepare) {
                let (matrix, sums) = prepared?;
                self.uploader.write(next, &matrix.bytes)?;
                next = next + matrix.bytes.len();
                self.cost.rounding.add(matrix.rounding);
                notes.scales.extend(matrix.scales);
                notes.zero_points.extend(matrix.zero_points);
                notes.sums.extend(sums);
            }
            Ok(())
        });
        // Also after a failure, since `stored` must outlive the copies into it.
        self.uploader.finish().and(written)?;
        Ok((if on_device { self.cast_to_tiles(&stored)? } else { stored }, notes))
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
}
