//! What stands behind `atb/include`, the stand-in for ATB's C++ headers.
//!
//! The headers keep an operation's parameters and pass them here, with its tensors, in `Setup` and again in `Execute`.

mod operations;

use std::ffi::c_char;

use crate::abi::{self, Handle, Out, Status, array, out};
use crate::aclnn::descriptor::{dtype, sizes};
use crate::aclnn::{Call, Planned, Tensor};
use crate::error::{Error, Result, code};
use crate::runtime::Current;

/// `atb::Tensor`.
#[repr(C)]
pub struct AtbTensor {
    dtype: i32,
    format: i32,
    dims: [i64; 8],
    rank: u64,
    device_data: usize,
    /// NULL, or `bytes` long.
    host_data: *const u8,
    bytes: u64,
}

impl AtbTensor {
    /// The tensor as it lies: an NZ one gives its physical dimensions.
    fn layout(&self) -> Result<Tensor> {
        check!((1..=8).contains(&self.rank), "dimNum is {}", self.rank);
        let dims = sizes("the shape", &self.dims[..self.rank as usize])?;
        let tensor =
            Tensor { nz: Tensor::is_nz(self.format)?, ..Tensor::packed(dtype(self.dtype)?, dims, self.device_data) };
        let bytes = tensor.count() * tensor.dtype.size();
        check!(
            bytes > 0 && self.bytes == bytes as u64,
            "dataSize is {}, but {:?} has {bytes} bytes",
            self.bytes,
            tensor.dims
        );
        require!(self.device_data.is_multiple_of(32), MISALIGNED, "deviceData is not 32-byte aligned");
        Ok(tensor)
    }

    fn host_bytes(&self) -> Result<&[u8]> {
        check!(!self.host_data.is_null(), "hostData is NULL, and these lengths are read on the host");
        // SAFETY: only C++ builds this type, and ATB's contract is that hostData holds dataSize bytes.
        unsafe { array(self.host_data, self.bytes) }
    }
}

/// `atb::emulator::Params`: the fields of ATB's three parameter structs that the emulator acts on.
#[repr(C)]
pub struct AtbParams {
    operation: i32,
    heads: i32,
    kv_heads: i32,
    scale: f32,
    mask_type: i32,
    calc_type: i32,
    cache_config: i32,
    triangular_mask: i32,
    /// Whether every other field has its default.
    plain: bool,
}

/// `atb::emulator::Pack`: a `VariantPack`'s two arrays.
#[repr(C)]
pub struct AtbPack {
    inputs: *const AtbTensor,
    input_count: u64,
    outputs: *const AtbTensor,
    output_count: u64,
}

/// [`abi::entry`] with ATB's own codes.
fn entry(symbol: &'static str, body: impl FnOnce() -> Result) -> Status {
    abi::entry(symbol, || {
        body().map_err(|error| {
            let ours = matches!(error.code, code::BAD_ARGUMENT | code::NULL_ARGUMENT | code::MISALIGNED);
            Error { code: if ours { code::ATB_INVALID_PARAM } else { code::ATB_RUNTIME }, ..error }
        })
    })
}

fn plan(params: &AtbParams, pack: &AtbPack) -> Result<(Call, Planned)> {
    let settings = Current::get()?.device.settings.clone();
    let operation = params.operation(settings.family)?;
    let mut call = Call::new(operation.name(), &settings);
    // SAFETY: only the headers build this type, from the two vectors of a pack that outlives the call.
    let (inputs, outputs) = unsafe { (array(pack.inputs, pack.input_count)?, array(pack.outputs, pack.output_count)?) };
    let planned =
        if settings.dry { call.kernel(|_| Ok(())) } else { operation.plan(&mut call, params, inputs, outputs) };
    Ok((call, planned.map_err(|error| error.within(operation.name()))?))
}

/// The folder to pass as `-I` when compiling against the stand-in.
#[unsafe(no_mangle)]
pub extern "C" fn cannEmulatorAtbInclude() -> *const c_char {
    concat!(env!("CARGO_MANIFEST_DIR"), "/atb/include\0").as_ptr().cast()
}

/// `atb::CreateContext`, which needs a device.
#[unsafe(no_mangle)]
pub extern "C" fn cannEmulatorAtbCreateContext() -> Status {
    entry("atb::CreateContext", || Current::get().map(drop))
}

/// `atb::CreateOperation`, which checks the parameters.
#[unsafe(no_mangle)]
pub extern "C" fn cannEmulatorAtbCreateOperation(params: &AtbParams) -> Status {
    entry("atb::CreateOperation", || params.operation(Current::get()?.device.settings.family).map(drop))
}

/// `atb::Operation::Setup`, which checks the tensors and sizes the workspace.
#[unsafe(no_mangle)]
pub extern "C" fn cannEmulatorAtbSetup(params: &AtbParams, pack: &AtbPack, workspace_size: Out<u64>) -> Status {
    entry("atb::Operation::Setup", || {
        *out(workspace_size)? = plan(params, pack)?.0.workspace();
        Ok(())
    })
}

/// `atb::Operation::Execute`. `set_up` says whether a `Setup` has succeeded since the last one.
#[unsafe(no_mangle)]
pub extern "C" fn cannEmulatorAtbExecute(
    params: &AtbParams,
    pack: &AtbPack,
    set_up: bool,
    workspace: usize,
    workspace_size: u64,
    stream: Handle,
) -> Status {
    entry("atb::Operation::Execute", || {
        check!(set_up, "Setup must come before each Execute");
        check!(stream != Handle::NULL, "the context has no stream; call SetExecuteStream");
        let (call, planned) = plan(params, pack)?;
        call.submit(planned, workspace, workspace_size, stream)
    })
}
