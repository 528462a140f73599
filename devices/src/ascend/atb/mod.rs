//! ATB, the C++ library that holds the 310P's attention, reached through a small shim with a C interface.

mod compile;

use std::marker::PhantomData;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError};

use libloading::Library;

use super::cann::{self, Address, DataType, Handle, Install, Queue, Tensor};
use crate::{Error, Heads, Result};

/// The operations; `JumarKind` in the shim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum Kind {
    /// Stores keys and values in the cache.
    Write = 0,
    /// Paged attention with a row per sequence.
    Decode = 1,
    /// Paged attention with any number of rows per sequence, under a mask with a row per token.
    Mixed = 2,
    /// Attention over keys and values that are all in this step, under one square mask.
    Uncached = 3,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Kind::Write => "ReshapeAndCache",
            Kind::Decode | Kind::Mixed => "PagedAttention",
            Kind::Uncached => "SelfAttention",
        }
    }
}

/// `JumarTensor` in the shim. ATB has no strides, and takes an NZ tensor by its physical shape.
#[repr(C)]
pub struct RawTensor<'a> {
    dtype: DataType,
    format: i32,
    rank: u64,
    dims: [i64; 5],
    device: Address,
    host: *const i32,
    bytes: u64,
    lengths: PhantomData<&'a [i32]>,
}

impl<'a> RawTensor<'a> {
    /// A dense tensor on the device.
    pub fn device(tensor: Tensor) -> Self {
        Self::shaped(tensor, &tensor.storage())
    }

    /// Matrices in the NZ layout, as `[matrices, columns / 16, rows, 16]`.
    pub fn tiled(tensor: Tensor) -> Self {
        let tiles = tensor.in_tiles();
        let stored = tiles.storage();
        Self::shaped(tiles, &[stored[0], stored[1], stored[2] * stored[3], stored[4]])
    }

    /// Lengths that ATB reads while it plans the call.
    pub fn host(lengths: &'a [i32]) -> Self {
        let vector = Tensor::new(Address::default(), DataType::I32, &[lengths.len()]);
        Self { host: lengths.as_ptr(), ..Self::device(vector) }
    }

    fn shaped(tensor: Tensor, shape: &[i64]) -> Self {
        let mut dims = [0; 5];
        dims[..shape.len()].copy_from_slice(shape);
        let rank = shape.len() as u64;
        let bytes = tensor.bytes() as u64;
        Self {
            dtype: tensor.dtype,
            format: tensor.format(),
            rank,
            dims,
            device: tensor.address,
            host: std::ptr::null(),
            bytes,
            lengths: PhantomData,
        }
    }
}

type Setup =
    unsafe extern "C" fn(Handle, Handle, Handle, *const RawTensor, usize, *const RawTensor, usize, *mut u64) -> i32;

/// The compiled and loaded shim.
pub struct Shim {
    /// Its file.
    pub path: PathBuf,
    create_context: unsafe extern "C" fn(*mut Handle) -> i32,
    destroy_context: unsafe extern "C" fn(Handle) -> i32,
    create: unsafe extern "C" fn(Kind, i32, i32, f32, *mut Handle) -> i32,
    destroy: unsafe extern "C" fn(Handle) -> i32,
    setup: Setup,
    execute: unsafe extern "C" fn(Handle, Handle, Address, u64) -> i32,
    _library: Library,
}

impl Shim {
    /// Compiles the shim if need be, and loads it for the life of the process.
    pub fn load(install: &Install) -> Result<&'static Self> {
        static LOADED: Mutex<Vec<&'static Shim>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let path = compile::shim(install)?;
        if let Some(shim) = loaded.iter().find(|shim| shim.path == path) {
            return Ok(shim);
        }
        let shim = Self::open(path.clone()).map_err(|error| {
            let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
            Error::Unsupported(format!(
                "cannot load the ATB shim {}: {cause}. Run `source /usr/local/Ascend/nnal/atb/set_env.sh --cxx_abi=1`, \
                 or delete the file to have it compiled again",
                path.display()
            ))
        })?;
        let shim: &Self = Box::leak(Box::new(shim));
        loaded.push(shim);
        Ok(shim)
    }

    fn open(path: PathBuf) -> Result<Self, libloading::Error> {
        // SAFETY: the library was compiled from shim.cpp, whose functions have the types of these fields.
        unsafe {
            let library = Library::new(path.as_os_str())?;
            Ok(Self {
                create_context: *library.get("jumar_create_context")?,
                destroy_context: *library.get("jumar_destroy_context")?,
                create: *library.get("jumar_create")?,
                destroy: *library.get("jumar_destroy")?,
                setup: *library.get("jumar_setup")?,
                execute: *library.get("jumar_execute")?,
                path,
                _library: library,
            })
        }
    }
}

/// ATB's state for one device.
pub struct Context {
    shim: &'static Shim,
    device: Arc<cann::Context>,
    raw: Handle,
}

impl Context {
    /// Creates it, on the device's thread.
    pub fn new(shim: &'static Shim, device: &Arc<cann::Context>) -> Result<Rc<Self>> {
        let mut raw = Handle::default();
        // SAFETY: `raw` outlives the call.
        check(device, "CreateContext", unsafe { (shim.create_context)(&mut raw) })?;
        Ok(Rc::new(Self { shim, device: device.clone(), raw }))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.device.is_abandoned() {
            // SAFETY: its operations keep it alive, so none is left.
            unsafe { (self.shim.destroy_context)(self.raw) };
        }
    }
}

fn check(device: &cann::Context, call: &str, status: i32) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    let text = device.api().recent_error();
    Err(Error::Fault(format!("ATB's {call} failed with error {status} (its log is in ~/ascend/log/atb): {text}")))
}

/// An operation. One that has been captured must live as long as its graph, and run nowhere else.
pub struct Operation {
    context: Rc<Context>,
    kind: Kind,
    raw: Handle,
}

impl Operation {
    /// Creates one for these heads.
    pub fn new(context: &Rc<Context>, kind: Kind, heads: Heads) -> Result<Self> {
        let scale = (heads.width as f32).sqrt().recip();
        let kv_heads = heads.kv as i32;
        let heads = heads.query as i32;
        let mut raw = Handle::default();
        // SAFETY: `raw` outlives the call.
        check(&context.device, kind.name(), unsafe { (context.shim.create)(kind, heads, kv_heads, scale, &mut raw) })?;
        Ok(Self { context: context.clone(), kind, raw })
    }

    /// Plans and queues it.
    pub fn launch(&self, queue: &mut Queue, inputs: &[RawTensor], outputs: &[RawTensor]) -> Result<()> {
        let Context { shim, ref device, raw: context } = *self.context;
        let stream = queue.stream.raw();
        let mut bytes = 0;
        // SAFETY: the handles are alive, and each array comes with its length.
        check(device, self.kind.name(), unsafe {
            (shim.setup)(
                self.raw,
                context,
                stream,
                inputs.as_ptr(),
                inputs.len(),
                outputs.as_ptr(),
                outputs.len(),
                &mut bytes,
            )
        })?;
        let workspace = queue.workspace(bytes as usize)?;
        // SAFETY: the handles are alive, and so is the host data of `inputs`, which the set-up has noted.
        check(device, self.kind.name(), unsafe { (shim.execute)(self.raw, context, workspace.address, bytes) })
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        if !self.context.device.is_abandoned() {
            // SAFETY: it is destroyed only here.
            unsafe { (self.context.shim.destroy)(self.raw) };
        }
    }
}
