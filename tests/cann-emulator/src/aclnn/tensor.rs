//! What a tensor descriptor says: a strided view of device memory.

use crate::error::Result;
use crate::math::dtype::DType;
use crate::runtime::{Access, Region};

pub(crate) const FORMAT_ND: i32 = 2;
pub(crate) const FORMAT_NZ: i32 = 29;

#[derive(Clone)]
pub(crate) struct Tensor {
    pub dtype: DType,
    pub dims: Vec<usize>,
    /// In elements, as is `offset`.
    pub strides: Vec<usize>,
    pub offset: usize,
    pub nz: bool,
    pub storage: Vec<usize>,
    pub data: usize,
}

impl Tensor {
    pub fn packed(dtype: DType, dims: Vec<usize>, data: usize) -> Self {
        let strides = (1..=dims.len()).map(|next| dims[next..].iter().product()).collect();
        Self { dtype, strides, offset: 0, nz: false, storage: dims.clone(), dims, data }
    }

    /// Whether an `aclFormat` is FRACTAL_NZ. NCHW, NCDHW and NCL are row-major, like ND.
    pub fn is_nz(format: i32) -> Result<bool> {
        check!(matches!(format, 0 | FORMAT_ND | FORMAT_NZ | 30 | 47), "format {format} is not emulated");
        Ok(format == FORMAT_NZ)
    }

    /// A view of 4-bit elements as one of their pairs, along whichever of the last two dimensions is dense.
    pub fn in_pairs(mut self) -> Result<Self> {
        let Self { dims, strides, .. } = &self;
        let dense = strides.iter().rposition(|&stride| stride == 1).filter(|&axis| dims[axis].is_multiple_of(2));
        let dense =
            dense.ok_or_else(|| error!(BAD_ARGUMENT, "INT4 {dims:?} needs an even length along its inner axis"))?;
        let whole = strides.iter().enumerate().all(|(axis, stride)| axis == dense || stride.is_multiple_of(2));
        check!(whole && self.offset.is_multiple_of(2), "a row of INT4 starts inside a byte");
        check!(!self.nz, "INT4 in FRACTAL_NZ is not emulated");
        self.dims[dense] /= 2;
        self.strides.iter_mut().for_each(|stride| *stride = stride.div_ceil(2));
        self.offset /= 2;
        self.storage = vec![self.storage.iter().product::<usize>() / 2];
        Ok(self)
    }

    pub fn count(&self) -> usize {
        self.dims.iter().product()
    }

    /// The length of the last dimension.
    pub fn width(&self) -> usize {
        self.dims.last().copied().unwrap_or(1)
    }

    /// Elements from the first of the view to just past its last.
    pub fn extent(&self) -> usize {
        match self.count() {
            0 => 0,
            _ if self.nz => self.storage.iter().product(),
            _ => 1 + self.dims.iter().zip(&self.strides).map(|(dim, stride)| (dim - 1) * stride).sum::<usize>(),
        }
    }

    /// How many leading dimensions are left once the contiguous ones at the end are merged, and that run's length.
    fn split(&self) -> (usize, usize) {
        let mut outer = self.dims.len();
        let mut run = 1;
        while outer > 0 && (self.dims[outer - 1] == 1 || self.strides[outer - 1] == run) {
            outer -= 1;
            run *= self.dims[outer];
        }
        (outer, run)
    }

    pub fn is_contiguous(&self) -> bool {
        self.split().0 == 0
    }

    /// Calls `visit` with the byte offset and length of each contiguous run, in row-major order.
    pub fn for_each_run(&self, mut visit: impl FnMut(usize, usize)) {
        let (outer, run) = self.split();
        let size = self.dtype.size();
        // The innermost of the outer dimensions is a plain loop, since a broadcast has runs of one element.
        let Some(last) = outer.checked_sub(1) else { return visit(0, run * size) };
        for mut index in 0..self.count() / (run * self.dims[last]).max(1) {
            let mut offset = 0;
            for (dim, stride) in self.dims[..last].iter().zip(&self.strides[..last]).rev() {
                offset += index % dim * stride;
                index /= dim;
            }
            for step in 0..self.dims[last] {
                visit((offset + step * self.strides[last]) * size, run * size);
            }
        }
    }

    /// The bytes that the view covers when its first element is at `start`.
    pub fn region(&self, start: usize, access: Access) -> Region {
        let size = self.dtype.size();
        let solid = Region::solid(start, self.extent() * size, access);
        let axes = || self.dims.iter().zip(&self.strides).filter(|&(&dim, _)| dim > 1);
        let Some(pitch) = axes().map(|(_, &stride)| stride).max().filter(|_| !self.nz) else { return solid };
        let run = 1 + axes().filter(|&(_, &step)| step != pitch).map(|(dim, step)| (dim - 1) * step).sum::<usize>();
        if run < pitch { Region { run: run * size, pitch: Some(pitch * size), ..solid } } else { solid }
    }
}
