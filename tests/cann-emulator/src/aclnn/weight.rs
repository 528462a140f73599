//! The right-hand side of a product: how its descriptor is read, and its conversion to FRACTAL_NZ.

use super::blocks::Blocks;
use super::descriptor::{self, dtype};
use super::prelude::*;
use super::tensor::FORMAT_NZ;
use crate::abi::{entry, out};
use crate::math::matrix::{Matrix, Storage, nz_shape, pack_nz};
use crate::runtime::{Access, Current};

second_phase!(aclnnNpuFormatCast);

const PACKABLE: &[DType] = &[F16, BF16, I8];

/// One matrix, or a stack of them, that maps `inputs` to `outputs`.
pub(super) struct Weight {
    pub operand: Operand,
    pub inputs: usize,
    pub outputs: usize,
    /// Whether memory holds `[outputs, inputs]`.
    pub transposed: bool,
    /// What turns its stored values into those that are multiplied.
    pub blocks: Option<Blocks>,
    storage: Storage,
    /// Elements from one matrix to the next.
    step: usize,
}

impl Weight {
    /// Reads a view of `rank` dimensions that ends in `[inputs, outputs]`, or if `flipped` the other way round.
    pub fn take(
        call: &mut Call,
        name: &'static str,
        handle: Handle,
        dtypes: &[DType],
        rank: usize,
        flipped: bool,
    ) -> Result<Self> {
        let operand = call.take(name, handle, dtypes, Access::Read)?;
        let dims = &operand.dims;
        let strides = &operand.strides;
        check!(dims.len() == rank && operand.count() > 0, "{name} is {dims:?}; it must have {rank} dimensions, none 0");
        let [(rows, row_stride), (columns, column_stride)] = [rank - 2, rank - 1].map(|at| (dims[at], strides[at]));
        let by_columns = column_stride != 1;
        check!(!by_columns || row_stride == 1, "{name} has strides {strides:?}, neither row-major nor transposed");
        let (lines, length, pitch) =
            if by_columns { (columns, rows, column_stride) } else { (rows, columns, row_stride) };
        let (storage, step) = if operand.nz {
            check!(rows > 1 && columns > 1, "{name} is {dims:?}; FRACTAL_NZ needs both sides above 1");
            let tiles = nz_shape(lines, length, operand.dtype);
            let expected = [&dims[..rank - 2], &tiles].concat();
            check!(
                operand.storage == expected && pitch == length && operand.offset == 0,
                "{name} {dims:?} with strides {strides:?} has storage {:?}; a whole FRACTAL_NZ one has {expected:?}",
                operand.storage
            );
            (Storage::Nz, tiles.iter().product())
        } else {
            (Storage::Rows(pitch), strides[0])
        };
        let packing = operand.dtype.packing();
        let (rows, columns) = if by_columns { (rows * packing, columns) } else { (rows, columns * packing) };
        let (inputs, outputs) = if flipped { (columns, rows) } else { (rows, columns) };
        Ok(Self { operand, inputs, outputs, transposed: by_columns != flipped, blocks: None, storage, step })
    }

    pub fn in_format(self, nz: bool) -> Result<Self> {
        let format = if nz { "FRACTAL_NZ" } else { "ND; FRACTAL_NZ has an operator of its own" };
        check!(self.operand.nz == nz, "{} must be {format}", self.operand.name);
        Ok(self)
    }

    /// The rows of `x` times the matrix numbered `index`.
    pub fn apply(&self, memory: &Memory, index: usize, x: &[f32]) -> Result<Vec<f32>> {
        let (rows, columns) = if self.transposed { (self.outputs, self.inputs) } else { (self.inputs, self.outputs) };
        let dtype = self.operand.dtype;
        let bytes = &memory.raw(&self.operand)[index * self.step * dtype.size()..];
        let matrix = Matrix { bytes, dtype, rows, columns, storage: self.storage };
        require!(matrix.padding_is_zero(), CORE_FAULT, "the FRACTAL_NZ padding of {} is not zero", self.operand.name);
        let grid = self.blocks.as_ref().map(|blocks| blocks.load(memory, index)).transpose()?;
        Ok(matrix.multiply(x, self.transposed, &|row, values| {
            if let Some(grid) = &grid {
                grid.apply(row, values, self.transposed);
            }
        }))
    }
}

/// The FRACTAL_NZ storage of a stack of row-major matrices.
fn packed_dims(dims: &[usize], dtype: DType) -> Result<Vec<usize>> {
    check!(PACKABLE.contains(&dtype), "{dtype:?} is not one of {PACKABLE:?}");
    check!((2..=6).contains(&dims.len()) && !dims.contains(&0), "{dims:?} is not a matrix or a stack of them");
    let (stack, matrix) = dims.split_at(dims.len() - 2);
    Ok([stack, &nz_shape(matrix[0], matrix[1], dtype)].concat())
}

fn pack(call: &mut Call, from: Operand, to: Operand) -> Result<Planned> {
    call.needs_scratch(0);
    call.kernel(move |memory| {
        let rows = from.dims[from.dims.len() - 2];
        let row_bytes = from.width() * from.dtype.size();
        let packed: Vec<_> =
            memory.bytes(&from).chunks(rows * row_bytes).map(|one| pack_nz(one, rows, row_bytes)).collect();
        memory.write(&to, 0, &packed.concat());
        Ok(())
    })
}

/// The storage shape and format of a conversion to FRACTAL_NZ. The shape is the caller's, to free with `delete[]`.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnNpuFormatCastCalculateSizeAndFormat(
    source: Handle,
    format: i32,
    data_type: i32,
    shape: Out<*mut i64>,
    rank: Out<u64>,
    actual_format: Out<i32>,
) -> Status {
    entry("aclnnNpuFormatCastCalculateSizeAndFormat", || {
        require!(!Current::get()?.device.settings.family.is_310p(), NO_KERNEL, "310P has no aclnnNpuFormatCast");
        let source = descriptor::tensor("srcTensor", source)?;
        check!(!source.nz && format == FORMAT_NZ, "only ND to FRACTAL_NZ is emulated");
        check!(data_type == -1 || dtype(data_type)? == source.dtype, "additionalDtype is not srcTensor's dtype");
        let dims: Vec<i64> = packed_dims(&source.dims, source.dtype)?.into_iter().map(|dim| dim as i64).collect();
        *out(rank)? = dims.len() as u64;
        *out(actual_format)? = FORMAT_NZ;
        // Rust's default allocator is malloc, as is that of `new[]`.
        *out(shape)? = dims.leak().as_mut_ptr();
        Ok(())
    })
}

/// Plans a conversion to FRACTAL_NZ, into other memory.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnNpuFormatCastGetWorkspaceSize(
    source: Handle,
    destination: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnNpuFormatCastGetWorkspaceSize", size, executor, |call| {
        call.offered(!call.family.is_310p())?;
        let from = call.input("srcTensor", source, PACKABLE)?;
        let to = call.take("dstTensor", destination, &[from.dtype], Access::Write)?.shaped(&from.dims)?;
        let storage = packed_dims(&from.dims, from.dtype)?;
        check!(to.nz && to.storage == storage, "dstTensor must be FRACTAL_NZ with storage {storage:?}");
        pack(call, from, to)
    })
}
