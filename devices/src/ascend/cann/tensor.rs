//! Plain descriptions of device memory, from which CANN's descriptors are made.

use std::ops::Range;

use super::api::*;
use crate::DType;

/// A byte of device memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Address(pub(super) usize);

impl std::ops::Add<usize> for Address {
    type Output = Self;
    fn add(self, bytes: usize) -> Self {
        Self(self.0 + bytes)
    }
}

/// CANN's `aclDataType`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(i32)]
pub enum DataType {
    #[default]
    F32 = ACL_FLOAT,
    F16 = ACL_FLOAT16,
    BF16 = ACL_BF16,
    Fp8 = ACL_FLOAT8_E4M3FN,
    /// Two to a byte along the last stored axis, the even one in the low half.
    I4 = ACL_INT4,
    I8 = ACL_INT8,
    I32 = ACL_INT32,
    I64 = ACL_INT64,
    Bool = ACL_BOOL,
}

impl DataType {
    /// The size of one element that stands alone.
    pub fn bytes(self) -> usize {
        match self {
            Self::Fp8 | Self::I4 | Self::I8 | Self::Bool => 1,
            Self::F16 | Self::BF16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    /// The size of one element among others.
    pub fn bits(self) -> usize {
        if self == Self::I4 { 4 } else { 8 * self.bytes() }
    }

    /// Columns in a tile of the NZ layout: 32 bytes.
    pub fn tile_columns(self) -> usize {
        32 / self.bytes()
    }
}

impl From<DType> for DataType {
    fn from(dtype: DType) -> Self {
        match dtype {
            DType::F32 => Self::F32,
            DType::F16 => Self::F16,
            DType::BF16 => Self::BF16,
        }
    }
}

/// Up to five sizes or strides.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Dims {
    numbers: [i64; 5],
    len: usize,
}

impl Dims {
    fn of(numbers: impl IntoIterator<Item = usize>) -> Self {
        let mut dims = Self::default();
        for number in numbers {
            dims.numbers[dims.len] = number as i64;
            dims.len += 1;
        }
        dims
    }

    fn dense_strides(&self) -> Self {
        Self::of((0..self.len).map(|axis| self[axis + 1..].iter().product::<i64>() as usize))
    }
}

impl std::ops::Deref for Dims {
    type Target = [i64];
    fn deref(&self) -> &[i64] {
        &self.numbers[..self.len]
    }
}

/// A view of device memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tensor {
    /// Aligned to 32 bytes, as CANN demands.
    pub address: Address,
    /// The type of an element.
    pub dtype: DataType,
    /// The view's shape.
    pub dims: Dims,
    pub(super) strides: Dims,
    /// Elements before the view's first, where that is not aligned.
    pub(super) offset: usize,
    /// The physical shape, if the layout is NZ.
    tiles: Option<Dims>,
}

impl Tensor {
    /// A dense row-major tensor.
    pub fn new(address: Address, dtype: DataType, dims: &[usize]) -> Self {
        let dims = Dims::of(dims.iter().copied());
        Self { address, dtype, dims, strides: dims.dense_strides(), offset: 0, tiles: None }
    }

    /// The same matrices, stored in the NZ layout.
    pub fn in_tiles(self) -> Self {
        let outer = self.dims.len() - 2;
        let width = self.dtype.tile_columns();
        let tiles = [self.size(outer + 1).div_ceil(width), self.size(outer).div_ceil(16), 16, width];
        Self { tiles: Some(Dims::of((0..outer).map(|axis| self.size(axis)).chain(tiles))), ..self }
    }

    /// Whether the layout is NZ.
    pub fn is_tiled(&self) -> bool {
        self.tiles.is_some()
    }

    /// The size of an axis.
    pub fn size(&self, axis: usize) -> usize {
        self.dims[axis] as usize
    }

    /// The sizes of all axes.
    pub fn shape(&self) -> Vec<usize> {
        self.dims.iter().map(|&size| size as usize).collect()
    }

    /// The elements in the view.
    pub fn elements(&self) -> usize {
        self.dims.iter().product::<i64>() as usize
    }

    /// The size of the memory behind it.
    pub fn bytes(&self) -> usize {
        self.storage().iter().product::<i64>() as usize * self.dtype.bits() / 8
    }

    /// Another shape for a dense tensor.
    pub fn reshaped(self, dims: &[usize]) -> Self {
        debug_assert!(self.strides == self.dims.dense_strides() && dims.iter().product::<usize>() == self.elements());
        Self { offset: self.offset, ..Self::new(self.address, self.dtype, dims) }
    }

    /// The view with an axis cut into runs of `length`, which make a new axis after it. It need not be dense.
    pub fn unflattened(self, axis: usize, length: usize) -> Self {
        let cut = |dims: Dims, outer: usize, inner: usize| {
            let numbers = dims.iter().map(|&number| number as usize);
            Dims::of(numbers.clone().take(axis).chain([outer, inner]).chain(numbers.skip(axis + 1)))
        };
        let stride = self.strides[axis] as usize;
        let dims = cut(self.dims, self.size(axis) / length, length);
        Self { dims, strides: cut(self.strides, stride * length, stride), ..self }
    }

    /// A dense tensor as a vector.
    pub fn flat(self) -> Self {
        self.reshaped(&[self.elements()])
    }

    /// The view with two axes exchanged.
    pub fn swapped(mut self, a: usize, b: usize) -> Self {
        self.dims.numbers.swap(a, b);
        self.strides.numbers.swap(a, b);
        self
    }

    /// A part of one axis.
    pub fn narrowed(mut self, axis: usize, part: Range<usize>) -> Self {
        self.dims.numbers[axis] = part.len() as i64;
        self.offset += part.start * self.strides[axis] as usize;
        let skipped = self.offset * self.dtype.bytes();
        if skipped.is_multiple_of(32) {
            self.address = self.address + skipped;
            self.offset = 0;
        }
        self
    }

    fn is_dense(&self) -> bool {
        self.offset == 0 && self.strides == self.dims.dense_strides()
    }

    /// CANN's `aclFormat`.
    pub fn format(&self) -> i32 {
        if self.is_tiled() { ACL_FORMAT_FRACTAL_NZ } else { ACL_FORMAT_ND }
    }

    /// The shape of the memory behind it. For a strided view that is a length, as torch_npu gives it.
    pub fn storage(&self) -> Dims {
        self.tiles.unwrap_or_else(|| {
            let last: i64 = self.dims.iter().zip(&*self.strides).map(|(size, stride)| (size - 1) * stride).sum();
            if self.is_dense() { self.dims } else { Dims::of([self.offset + last as usize + 1]) }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tiled_weight_is_described_as_torch_npu_describes_it() {
        let weight = Tensor::new(Address(0), DataType::I8, &[40, 96]).in_tiles().swapped(0, 1);
        assert_eq!((&*weight.dims, &*weight.strides), (&[96, 40][..], &[1, 96][..]));
        assert_eq!(*weight.storage(), [3, 3, 16, 32]);
    }

    #[test]
    fn a_narrowed_view_keeps_its_address_aligned() {
        let vector = Tensor::new(Address(64), DataType::F16, &[64]);
        assert_eq!(vector.narrowed(0, 16..20), Tensor::new(Address(96), DataType::F16, &[4]));
        let odd = vector.narrowed(0, 3..7);
        assert_eq!((odd.address, odd.offset, odd.bytes()), (Address(64), 3, 14));
    }
}
