//! A started emulator, tensors on it, and assertions on statuses.

use std::ffi::CStr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cann_emulator::abi::{Handle, Out, Status, aclGetRecentErrMsg};
use cann_emulator::aclnn::descriptor::{aclCreateIntArray, aclCreateScalar, aclCreateTensor, aclCreateTensorList};
use cann_emulator::aclnn::elementwise::{aclnnAbs, aclnnAbsGetWorkspaceSize};
use cann_emulator::runtime::capture::{aclmdlRICaptureBegin, aclmdlRICaptureEnd};
use cann_emulator::runtime::copy::{aclrtMemcpy, aclrtMemcpyAsync, aclrtMemsetAsync};
use cann_emulator::runtime::event::{
    aclrtCreateEventExWithFlag, aclrtCreateEventWithFlag, aclrtRecordEvent, aclrtStreamWaitEvent,
};
use cann_emulator::runtime::machine::{aclFinalize, aclrtSetDevice, init_with};
use cann_emulator::runtime::memory::aclrtMalloc;
use cann_emulator::runtime::stream::{aclrtCreateStream, aclrtSynchronizeStream};
use half::{bf16, f16};

pub const NULL: Handle = Handle::NULL;
pub const BAD: Status = 161_002;
pub const SOCS: [&str; 4] = ["Ascend310P3", "Ascend910B3", "Ascend910_9382", "Ascend950PR_9579"];
pub const WORKSPACE: usize = 1 << 20;

/// An `aclDataType`.
#[derive(Clone, Copy, PartialEq)]
pub enum Type {
    F32 = 0,
    F16 = 1,
    I8 = 2,
    I32 = 3,
    I64 = 9,
    Bool = 12,
    BF16 = 27,
    /// As its bits, which a test writes and reads as signed bytes.
    F8 = 36,
}

impl Type {
    pub fn encode(self, value: f32) -> Vec<u8> {
        match self {
            Self::F32 => value.to_le_bytes().into(),
            Self::F16 => f16::from_f32(value).to_le_bytes().into(),
            Self::BF16 => bf16::from_f32(value).to_le_bytes().into(),
            Self::I8 | Self::Bool | Self::F8 => (value as i8).to_le_bytes().into(),
            Self::I32 => (value as i32).to_le_bytes().into(),
            Self::I64 => (value as i64).to_le_bytes().into(),
        }
    }

    fn decode(self, bytes: &[u8]) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes(bytes.try_into().unwrap()),
            Self::F16 => f16::from_le_bytes(bytes.try_into().unwrap()).into(),
            Self::BF16 => bf16::from_le_bytes(bytes.try_into().unwrap()).into(),
            Self::I8 | Self::Bool | Self::F8 => f32::from(bytes[0] as i8),
            Self::I32 => i32::from_le_bytes(bytes.try_into().unwrap()) as f32,
            Self::I64 => i64::from_le_bytes(bytes.try_into().unwrap()) as f32,
        }
    }

    pub fn size(self) -> usize {
        self.encode(0.0).len()
    }
}

fn last_error() -> String {
    let text = aclGetRecentErrMsg();
    // SAFETY: a pointer that is not NULL is a C string until the next call.
    if text.is_null() { String::new() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned() }
}

#[track_caller]
pub fn ok(status: Status) {
    assert_eq!(status, 0, "{}", last_error());
}

#[track_caller]
pub fn refused(status: Status, code: Status, phrase: &str) {
    let text = last_error();
    assert!(status == code && text.contains(phrase), "expected {code} with {phrase:?}, got {status} with {text:?}");
}

#[track_caller]
pub fn close(actual: &[f32], expected: &[f32]) {
    let near = |(a, b): (&f32, &f32)| a == b || (a - b).abs() <= 0.01 * b.abs().max(1.0);
    assert!(actual.len() == expected.len() && actual.iter().zip(expected).all(near), "{actual:?} is not {expected:?}");
}

/// The result of a call that writes one.
#[track_caller]
pub fn made<T: Default>(call: impl FnOnce(Option<&mut T>) -> Status) -> T {
    let mut result = T::default();
    ok(call(Some(&mut result)));
    result
}

pub fn stream() -> Handle {
    made(|stream| aclrtCreateStream(stream))
}

pub fn event() -> Handle {
    made(|event| aclrtCreateEventExWithFlag(event, 1))
}

pub fn external_event() -> Handle {
    made(|event| aclrtCreateEventWithFlag(event, 0x20))
}

/// Makes `then` wait for what `first` holds now.
pub fn order(first: Handle, then: Handle) {
    let event = event();
    ok(aclrtRecordEvent(event, first));
    ok(aclrtStreamWaitEvent(then, event));
}

pub fn capture(stream: Handle, body: impl FnOnce()) -> Handle {
    ok(aclmdlRICaptureBegin(stream, 1));
    body();
    made(|graph| aclmdlRICaptureEnd(stream, graph))
}

pub fn malloc(bytes: usize) -> usize {
    made(|address| aclrtMalloc(address, bytes, 0))
}

pub fn integers(values: &[i64]) -> Handle {
    // SAFETY: the pointer and the length are a slice's.
    unsafe { aclCreateIntArray(values.as_ptr(), values.len() as u64) }
}

pub fn list(tensor: Handle) -> Handle {
    // SAFETY: it is one handle.
    unsafe { aclCreateTensorList(&tensor, 1) }
}

pub fn scalar(value: f32) -> Handle {
    typed_scalar(Type::F32, value)
}

pub fn typed_scalar(dtype: Type, value: f32) -> Handle {
    // SAFETY: it is one element of that type.
    unsafe { aclCreateScalar(dtype.encode(value).as_ptr(), dtype as i32) }
}

/// Seeded multiples of 1/8 within ±1, which every float type holds exactly.
pub fn noise(seed: u64, count: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| f32::from(random.i8(-8..=8)) / 8.0).collect()
}

/// `x` times the transpose of `weight`, where both have rows of `width`.
pub fn product(x: &[f32], weight: &[f32], width: usize) -> Vec<f32> {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum();
    x.chunks(width).flat_map(|x| weight.chunks(width).map(move |row| dot(x, row))).collect()
}

/// FRACTAL_NZ by the vendor's formula.
pub fn tiled(values: &[f32], rows: usize, columns: usize, c0: usize) -> Vec<f32> {
    let padded = rows.next_multiple_of(16);
    let mut packed = vec![0.0; padded * columns.next_multiple_of(c0)];
    for (at, &value) in values.iter().enumerate() {
        let row = at / columns;
        let column = at % columns;
        packed[(column / c0 * padded + row) * c0 + column % c0] = value;
    }
    packed
}

#[derive(Clone)]
pub struct Buffer {
    pub address: usize,
    pub dtype: Type,
    pub dims: Vec<i64>,
}

impl Buffer {
    pub fn empty(dtype: Type, dims: &[i64]) -> Self {
        Self { address: malloc(dims.iter().product::<i64>() as usize * dtype.size()), dtype, dims: dims.into() }
    }

    pub fn new(dtype: Type, dims: &[i64], values: &[f32]) -> Self {
        let buffer = Self::empty(dtype, dims);
        ok(buffer.upload(&values.iter().flat_map(|&value| dtype.encode(value)).collect::<Vec<_>>()));
        buffer
    }

    pub fn bytes(&self) -> usize {
        self.dims.iter().product::<i64>() as usize * self.dtype.size()
    }

    pub fn upload(&self, bytes: &[u8]) -> Status {
        // SAFETY: the source is a slice.
        unsafe { aclrtMemcpy(self.address, self.bytes(), bytes.as_ptr() as usize, bytes.len(), 1) }
    }

    #[track_caller]
    pub fn read(&self) -> Vec<f32> {
        let mut bytes = vec![0; self.bytes()];
        // SAFETY: the destination has that many bytes.
        ok(unsafe { aclrtMemcpy(bytes.as_mut_ptr() as usize, bytes.len(), self.address, bytes.len(), 2) });
        bytes.chunks(self.dtype.size()).map(|bytes| self.dtype.decode(bytes)).collect()
    }

    pub fn set(&self, byte: i32, stream: Handle) -> Status {
        aclrtMemsetAsync(self.address, self.bytes(), byte, self.bytes(), stream)
    }

    pub fn copy_from(&self, source: usize, kind: i32, stream: Handle) -> Status {
        // SAFETY: the tests pass device or pinned memory, or a host buffer of this size.
        unsafe { aclrtMemcpyAsync(self.address, self.bytes(), source, self.bytes(), kind, stream) }
    }

    /// A fresh descriptor whose storage is this buffer's shape. Empty strides are contiguous.
    pub fn describe(&self, format: i32, dims: &[i64], strides: &[i64], offset: i64) -> Handle {
        let strides = if strides.is_empty() { std::ptr::null() } else { strides.as_ptr() };
        let rank = dims.len() as u64;
        let dtype = self.dtype as i32;
        let storage = self.dims.as_ptr();
        let storage_rank = self.dims.len() as u64;
        // SAFETY: each array has the length given for it.
        unsafe {
            aclCreateTensor(dims.as_ptr(), rank, dtype, strides, offset, format, storage, storage_rank, self.address)
        }
    }

    pub fn view(&self, dims: &[i64], strides: &[i64], offset: i64) -> Handle {
        self.describe(2, dims, strides, offset)
    }

    pub fn tensor(&self) -> Handle {
        self.view(&self.dims, &[], 0)
    }
}

/// A thread's device, with a stream and a workspace.
pub struct Rig {
    pub stream: Handle,
    pub workspace: usize,
    /// The emulator is one per process, so tests take turns. Only the rig that started it holds this.
    turn: Option<MutexGuard<'static, ()>>,
}

impl Rig {
    pub fn with(variables: &[(&str, &str)]) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        ok(init_with(variables));
        let mut rig = Self::device(0);
        rig.turn = Some(turn);
        rig
    }

    pub fn on(soc: &str) -> Self {
        Self::with(&[("CANN_EMULATOR_SOC", soc)])
    }

    pub fn release(soc: &str, release: &str) -> Self {
        Self::with(&[("CANN_EMULATOR_SOC", soc), ("CANN_EMULATOR_RELEASE", release)])
    }

    pub fn new() -> Self {
        Self::with(&[])
    }

    pub fn device(id: i32) -> Self {
        ok(aclrtSetDevice(id));
        Self { stream: stream(), workspace: malloc(WORKSPACE), turn: None }
    }

    pub fn sync(&self) -> Status {
        aclrtSynchronizeStream(self.stream)
    }

    #[track_caller]
    pub fn read(&self, buffer: &Buffer) -> Vec<f32> {
        ok(self.sync());
        buffer.read()
    }

    pub fn launch(
        &self,
        stream: Handle,
        second: extern "C" fn(usize, u64, Handle, Handle) -> Status,
        first: impl FnOnce(Out<u64>, Out<Handle>) -> Status,
    ) -> Status {
        let mut size = 0;
        let mut executor = NULL;
        match first(Some(&mut size), Some(&mut executor)) {
            0 => second(self.workspace, size, executor, stream),
            failure => failure,
        }
    }

    /// The simplest operator.
    pub fn abs(&self, stream: Handle, x: Handle, out: Handle) -> Status {
        launch!(self, on stream, aclnnAbsGetWorkspaceSize, aclnnAbs, x, out)
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if self.turn.is_some() {
            aclFinalize();
        }
    }
}
