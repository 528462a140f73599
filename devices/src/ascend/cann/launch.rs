//! The two phases of an aclnn operator: planning on the host, then queueing.
//!
//! The first phase may rewrite its descriptors and the second consumes the executor, so both are made for one call,
//! unless the caller keeps [`Descriptors`].

use std::ffi::{CStr, c_char};
use std::rc::Rc;
use std::sync::Arc;

use super::api::{ACL_FORMAT_FRACTAL_NZ, Returned, Status};
use super::descriptors::{Descriptor, Subject};
use super::{Address, Api, DataType, Descriptors, Failure, Handle, Stream, Tensor, Workspace};
use crate::{Error, Result};

/// The arguments of an aclnn operator; see [`operators`](super::operators).
pub trait Operator {
    /// The second phase's symbol.
    const NAME: &'static str;
    /// The first phase's symbol.
    const PLAN: &'static str;

    /// Calls the first phase.
    ///
    /// # Safety
    /// `function` must have the signature of [`Self::PLAN`].
    unsafe fn call(&self, function: Handle, prepared: &mut Prepared) -> Result<Status, Failure>;
}

/// An operator after its first phase.
pub struct Prepared {
    api: &'static Api,
    name: &'static str,
    /// Those that were made for this call alone.
    descriptors: Vec<Descriptor>,
    kept: Option<Rc<Descriptors>>,
    pub(super) workspace_bytes: u64,
    pub(super) executor: Handle,
}

impl Prepared {
    /// Checks and plans a call.
    pub fn new<O: Operator>(api: &'static Api, operator: &O) -> Result<Self> {
        // SAFETY: it is the operator's own first phase.
        unsafe { Self::through(api, operator, O::PLAN) }
    }

    /// The same with the descriptors in `kept`, to which it adds those that are missing.
    pub fn reusing<O: Operator>(api: &'static Api, operator: &O, kept: &Rc<Descriptors>) -> Result<Self> {
        let prepared = Self { kept: Some(kept.clone()), ..Self::empty(api, O::NAME) };
        // SAFETY: it is the operator's own first phase.
        unsafe { prepared.plan(operator, O::PLAN) }
    }

    /// Checks and plans a call through another first phase.
    ///
    /// # Safety
    /// `symbol` must have the signature of [`Operator::PLAN`].
    pub(super) unsafe fn through<O: Operator>(api: &'static Api, operator: &O, symbol: &'static str) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::empty(api, O::NAME).plan(operator, symbol) }
    }

    /// # Safety
    /// As for [`Self::through`].
    unsafe fn plan(mut self, operator: &impl Operator, symbol: &'static str) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { operator.call(self.api.operator(symbol)?, &mut self) }?.check(self.api, symbol)?;
        Ok(self)
    }

    fn empty(api: &'static Api, name: &'static str) -> Self {
        Self { api, name, descriptors: Vec::new(), kept: None, workspace_bytes: 0, executor: Handle::default() }
    }

    /// The device memory that the call needs for itself.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes as usize
    }

    /// Queues the call.
    pub fn run(self, workspace: Workspace, stream: &Stream) -> Result<()> {
        type Run = unsafe extern "C" fn(Address, u64, Handle, Handle) -> Status;
        if workspace.bytes < self.workspace_bytes() {
            let name = self.name;
            let needed = self.workspace_bytes;
            let given = workspace.bytes;
            return Err(Error::Fault(format!(
                "{name} wants a workspace of {needed} bytes, above its limit of {given}"
            )));
        }
        // SAFETY: every second phase has this signature, and the executor is fresh from the matching first phase.
        let status = unsafe {
            let run = std::mem::transmute::<Handle, Run>(self.api.operator(self.name)?);
            run(workspace.address, workspace.bytes as u64, self.executor, stream.raw())
        };
        Ok(status.check(self.api, self.name)?)
    }

    fn keep(&mut self, descriptor: Descriptor) -> Handle {
        let handle = descriptor.handle;
        self.descriptors.push(descriptor);
        handle
    }

    fn describe(
        &mut self,
        subject: Subject,
        make: impl FnOnce() -> Result<Descriptor, Failure>,
    ) -> Result<Handle, Failure> {
        match &self.kept {
            Some(kept) => kept.of_tensor(subject, make),
            None => Ok(self.keep(make()?)),
        }
    }
}

impl Api {
    /// Whether aclnnNpuFormatCast stores `plain` in the shape of [`Tensor::in_tiles`].
    pub fn casts_to_tiles(&'static self, plain: Tensor) -> Result<bool> {
        let mut descriptors = Prepared::empty(self, "aclnnNpuFormatCast");
        let source = plain.lower(&mut descriptors)?;
        let mut shape = std::ptr::null_mut();
        let mut rank = 0;
        let mut format = 0;
        // SAFETY: the outputs outlive the call. It allocates `rank` numbers for the caller to free, with a C++ `new[]`
        // of plain integers, which is a malloc.
        unsafe {
            let nz = ACL_FORMAT_FRACTAL_NZ;
            let dtype = plain.dtype as i32;
            self.aclnnNpuFormatCastCalculateSizeAndFormat(source, nz, dtype, &mut shape, &mut rank, &mut format)?;
            let same =
                !shape.is_null() && *std::slice::from_raw_parts(shape, rank as usize) == *plain.in_tiles().storage();
            libc::free(shape.cast());
            Ok(same && format == nz)
        }
    }
}

/// Something that an operator takes.
pub(super) trait Argument {
    /// Its type in C.
    type Raw;
    fn lower(&self, prepared: &mut Prepared) -> Result<Self::Raw, Failure>;
}

/// A list of one tensor.
#[derive(Clone, Copy, Default)]
pub struct List(pub Tensor);

/// An integer that stands for a whole tensor.
#[derive(Clone, Copy, Default)]
pub struct Scalar(pub i64);

fn describe(api: &'static Api, tensor: &Tensor) -> Result<Descriptor, Failure> {
    let Tensor { address, dtype, dims, strides, offset, .. } = *tensor;
    let storage = tensor.storage();
    let format = tensor.format();
    // SAFETY: each array comes with its length, there is a stride for each size, and CANN copies them.
    let handle = unsafe {
        let view = dims.as_ptr();
        let rank = dims.len() as u64;
        let stored = storage.len() as u64;
        api.aclCreateTensor(
            view,
            rank,
            dtype as i32,
            strides.as_ptr(),
            offset as i64,
            format,
            storage.as_ptr(),
            stored,
            address,
        )
    }?;
    Ok(Descriptor { api, handle, destroy: Api::aclDestroyTensor })
}

impl Argument for Tensor {
    type Raw = Handle;
    fn lower(&self, prepared: &mut Prepared) -> Result<Handle, Failure> {
        let api = prepared.api;
        prepared.describe(Subject::Tensor(*self), || describe(api, self))
    }
}

impl Argument for List {
    type Raw = Handle;
    fn lower(&self, prepared: &mut Prepared) -> Result<Handle, Failure> {
        let api = prepared.api;
        prepared.describe(Subject::List(self.0), || {
            let tensor = describe(api, &self.0)?;
            // SAFETY: the list is as long as it says.
            let handle = unsafe { api.aclCreateTensorList(&tensor.handle, 1) }?;
            // The list destroys its tensor.
            std::mem::forget(tensor);
            Ok(Descriptor { api, handle, destroy: Api::aclDestroyTensorList })
        })
    }
}

impl Argument for Arc<[i64]> {
    type Raw = Handle;
    fn lower(&self, prepared: &mut Prepared) -> Result<Handle, Failure> {
        let api = prepared.api;
        let make = || {
            // SAFETY: the array is as long as it says, and CANN copies it.
            let handle = unsafe { api.aclCreateIntArray(self.as_ptr(), self.len() as u64) }?;
            Ok(Descriptor { api, handle, destroy: Api::aclDestroyIntArray })
        };
        match &prepared.kept {
            Some(kept) => kept.of_array(self, make),
            None => Ok(prepared.keep(make()?)),
        }
    }
}

impl Argument for Scalar {
    type Raw = Handle;
    fn lower(&self, prepared: &mut Prepared) -> Result<Handle, Failure> {
        let mut value = self.0;
        // SAFETY: the value has the type that is named, and CANN copies it.
        let handle = unsafe { prepared.api.aclCreateScalar((&raw mut value).cast(), DataType::I64 as i32) }?;
        Ok(prepared.keep(Descriptor { api: prepared.api, handle, destroy: Api::aclDestroyScalar }))
    }
}

impl<A: Argument<Raw = Handle>> Argument for Option<A> {
    type Raw = Handle;
    fn lower(&self, prepared: &mut Prepared) -> Result<Handle, Failure> {
        self.as_ref().map_or(Ok(Handle::default()), |argument| argument.lower(prepared))
    }
}

impl Argument for &'static CStr {
    type Raw = *const c_char;
    fn lower(&self, _: &mut Prepared) -> Result<*const c_char, Failure> {
        Ok(self.as_ptr())
    }
}

macro_rules! passed_as_they_are {
    ($($type:ty),*) => {$(
        impl Argument for $type {
            type Raw = $type;
            fn lower(&self, _: &mut Prepared) -> Result<$type, Failure> {
                Ok(*self)
            }
        }
    )*};
}

passed_as_they_are!(bool, i8, i32, i64, f32, f64, DataType);
