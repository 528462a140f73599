//! Every plain C function that the back end calls. `scripts/check_cann_abi.py` reads this file and compares the
//! declarations and constants with CANN's headers, so both keep the headers' names.

use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_void};

use super::collective::Config;
use super::{Address, Operator, operators};
use crate::Error;

pub const ACL_FLOAT: i32 = 0;
pub const ACL_FLOAT16: i32 = 1;
pub const ACL_INT8: i32 = 2;
pub const ACL_INT32: i32 = 3;
pub const ACL_INT64: i32 = 9;
pub const ACL_BOOL: i32 = 12;
pub const ACL_BF16: i32 = 27;
pub const ACL_INT4: i32 = 29;
pub const ACL_FLOAT8_E4M3FN: i32 = 36;
pub const ACL_FORMAT_ND: i32 = 2;
pub const ACL_FORMAT_FRACTAL_NZ: i32 = 29;
pub const ACL_MEMCPY_HOST_TO_DEVICE: i32 = 1;
pub const ACL_MEMCPY_DEVICE_TO_HOST: i32 = 2;
pub const ACL_MEMCPY_DEVICE_TO_DEVICE: i32 = 3;
pub const ACL_MEM_MALLOC_HUGE_FIRST: i32 = 0;
pub const ACL_HBM_MEM: i32 = 1;
pub const ACL_DEV_ATTR_L2_CACHE_SIZE: i32 = 302;
pub const ACL_EVENT_SYNC: u32 = 0x1;
pub const ACL_EVENT_TIME_LINE: u32 = 0x8;
pub const ACL_EVENT_EXTERNAL: u32 = 0x20;
pub const ACL_EVENT_RECORDED_STATUS_COMPLETE: i32 = 1;
pub const ACL_STOP_ON_FAILURE: u64 = 1;
pub const ACL_RT_CMO_TYPE_PREFETCH: i32 = 0;
pub const ACL_MODEL_RI_CAPTURE_MODE_RELAXED: i32 = 2;
pub const ACL_PKG_VERSION_MAX_SIZE: usize = 128;
pub const ACL_ERROR_REPEAT_INITIALIZE: i32 = 100_002;
pub const ACL_ERROR_RT_MEMORY_ALLOCATION: i32 = 207_001;
pub const ACL_ERROR_RT_EVENT_SYNC_TIMEOUT: i32 = 507_047;
pub const HCCL_DATA_TYPE_INT8: i32 = 0;
pub const HCCL_DATA_TYPE_INT32: i32 = 2;
pub const HCCL_DATA_TYPE_FP16: i32 = 3;
pub const HCCL_DATA_TYPE_FP32: i32 = 4;
pub const HCCL_DATA_TYPE_INT64: i32 = 5;
pub const HCCL_DATA_TYPE_BFP16: i32 = 11;
pub const HCCL_REDUCE_SUM: i32 = 0;
pub const HCCL_ROOT_INFO_BYTES: usize = 4108;
pub const HCCL_COMM_CONFIG_MAGIC_WORD: u32 = 0xf0f0_f0f0;
pub const HCCL_COMM_BUFFSIZE_CONFIG_NOT_SET: u32 = 0xffff_ffff;

/// A pointer to something that CANN owns and Rust never looks into.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(pub(in crate::ascend) usize);

/// What most calls return; zero is success.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Status(i32);

/// A call that failed, or that this CANN does not have.
#[derive(Clone, Debug)]
pub struct Failure {
    call: &'static str,
    code: Option<i32>,
    text: String,
}

impl Failure {
    /// Whether the call returned `code`.
    pub fn is(&self, code: i32) -> bool {
        self.code == Some(code)
    }

    pub(super) fn missing(call: &'static str) -> Self {
        Self { call, code: None, text: "this CANN does not have it".into() }
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} failed", self.call)?;
        if let Some(code) = self.code {
            write!(f, " with error {code}")?;
        }
        if self.text.is_empty() { Ok(()) } else { write!(f, ": {}", self.text) }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Error::Fault(failure.to_string())
    }
}

/// A return value that may stand for a failure.
pub trait Returned {
    type Value;
    fn check(self, api: &Api, call: &'static str) -> Result<Self::Value, Failure>;
}

impl Returned for Status {
    type Value = ();
    fn check(self, api: &Api, call: &'static str) -> Result<(), Failure> {
        if self.0 == 0 { Ok(()) } else { Err(Failure { call, code: Some(self.0), text: api.recent_error() }) }
    }
}

impl Returned for Handle {
    type Value = Handle;
    fn check(self, api: &Api, call: &'static str) -> Result<Handle, Failure> {
        if self.0 != 0 { Ok(self) } else { Err(Failure { call, code: None, text: api.recent_error() }) }
    }
}

impl Returned for *const c_char {
    type Value = Option<String>;
    fn check(self, _: &Api, _: &'static str) -> Result<Option<String>, Failure> {
        // SAFETY: the calls that return a text end it with a NUL, and it lasts until this thread's next call.
        Ok((!self.is_null()).then(|| unsafe { CStr::from_ptr(self) }.to_string_lossy().trim().to_owned()))
    }
}

/// When a function must be present.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Always.
    Core,
    /// Where attention takes its lengths from the host.
    Update,
    /// Where the family has an L2 prefetch.
    Prefetch,
    /// With more than one rank in a group.
    Collectives,
    /// To run a group's collectives on the vector cores.
    VectorCollectives,
    /// Never: it only adds to a report or a default, or an operator's own check asks for it.
    Extra,
}

macro_rules! calls {
    ($($purpose:ident { $(fn $name:ident($($argument:ident: $type:ty),*) -> $returned:ty;)* })*) => {
        /// The functions of a loaded CANN. A method whose symbol is absent fails and says so.
        #[allow(non_snake_case, reason = "CANN's names")]
        pub struct Api {
            $($($name: Option<unsafe extern "C" fn($($type),*) -> $returned>,)*)*
            operator_symbols: HashMap<&'static str, Handle>,
        }

        #[allow(non_snake_case, clippy::too_many_arguments, reason = "CANN's signatures")]
        impl Api {
            /// # Safety
            /// `find` must give the address of the named function, which must stay loaded.
            pub(super) unsafe fn resolve(find: impl Fn(&str) -> Option<Handle>) -> Self {
                let operators = operators::SYMBOLS.iter().filter_map(|&name| Some((name, find(name)?)));
                Self {
                    $($($name: find(stringify!($name)).map(|address| {
                        // SAFETY: the address is this function's, and the ABI check holds the type to the header.
                        unsafe { std::mem::transmute::<Handle, unsafe extern "C" fn($($type),*) -> $returned>(address) }
                    }),)*)*
                    operator_symbols: operators.collect(),
                }
            }

            /// The functions for that purpose which this CANN lacks.
            pub fn missing_calls(&self, purpose: Purpose) -> Vec<&'static str> {
                let all = [$($((Purpose::$purpose, stringify!($name), self.$name.is_some()),)*)*];
                all.iter().filter(|call| call.0 == purpose && !call.2).map(|call| call.1).collect()
            }

            $($(pub(super) unsafe fn $name(
                &self, $($argument: $type),*
            ) -> Result<<$returned as Returned>::Value, Failure> {
                let function = self.$name.ok_or_else(|| Failure::missing(stringify!($name)))?;
                // SAFETY: the caller passes what CANN's documentation asks for.
                unsafe { function($($argument),*) }.check(self, stringify!($name))
            })*)*
        }
    };
}

calls! {
    Core {
        fn aclInit(config_path: *const c_char) -> Status;
        fn aclGetRecentErrMsg() -> *const c_char;
        fn aclrtGetSocName() -> *const c_char;
        fn aclrtGetDeviceCount(count: *mut u32) -> Status;
        fn aclrtSetDevice(device_id: i32) -> Status;
        fn aclrtResetDevice(device_id: i32) -> Status;
        fn aclrtGetCurrentContext(context: *mut Handle) -> Status;
        fn aclrtSetCurrentContext(context: Handle) -> Status;
        fn aclrtCreateStream(stream: *mut Handle) -> Status;
        fn aclrtDestroyStream(stream: Handle) -> Status;
        fn aclrtSetStreamFailureMode(stream: Handle, mode: u64) -> Status;
        fn aclrtSynchronizeStreamWithTimeout(stream: Handle, timeout: i32) -> Status;
        fn aclrtCreateEventExWithFlag(event: *mut Handle, flag: u32) -> Status;
        fn aclrtCreateEventWithFlag(event: *mut Handle, flag: u32) -> Status;
        fn aclrtResetEvent(event: Handle, stream: Handle) -> Status;
        fn aclrtQueryEventStatus(event: Handle, status: *mut i32) -> Status;
        fn aclrtDestroyEvent(event: Handle) -> Status;
        fn aclrtRecordEvent(event: Handle, stream: Handle) -> Status;
        fn aclrtStreamWaitEvent(stream: Handle, event: Handle) -> Status;
        fn aclrtSynchronizeEventWithTimeout(event: Handle, timeout: i32) -> Status;
        fn aclrtEventElapsedTime(ms: *mut f32, start_event: Handle, end_event: Handle) -> Status;
        fn aclrtMalloc(dev_ptr: *mut Handle, size: usize, policy: i32) -> Status;
        fn aclrtFree(dev_ptr: Handle) -> Status;
        fn aclrtMallocHost(host_ptr: *mut Handle, size: usize) -> Status;
        fn aclrtFreeHost(host_ptr: Handle) -> Status;
        fn aclrtGetMemInfo(attr: i32, free: *mut usize, total: *mut usize) -> Status;
        fn aclrtMemcpyAsync(dst: Address, dest_max: usize, src: Address, count: usize, kind: i32, stream: Handle)
            -> Status;
        fn aclrtMemsetAsync(dev_ptr: Address, max_count: usize, value: i32, count: usize, stream: Handle) -> Status;
        fn aclmdlRICaptureBegin(stream: Handle, mode: i32) -> Status;
        fn aclmdlRICaptureEnd(stream: Handle, model_ri: *mut Handle) -> Status;
        fn aclmdlRIExecuteAsync(model_ri: Handle, stream: Handle) -> Status;
        fn aclmdlRIDestroy(model_ri: Handle) -> Status;
        fn aclCreateTensor(
            view_dims: *const i64, view_dims_num: u64, data_type: i32, stride: *const i64, offset: i64, format: i32,
            storage_dims: *const i64, storage_dims_num: u64, tensor_data: Address
        ) -> Handle;
        fn aclDestroyTensor(tensor: Handle) -> Status;
        fn aclCreateTensorList(value: *const Handle, size: u64) -> Handle;
        fn aclDestroyTensorList(array: Handle) -> Status;
        fn aclCreateIntArray(value: *const i64, size: u64) -> Handle;
        fn aclDestroyIntArray(array: Handle) -> Status;
        fn aclCreateScalar(value: *mut c_void, data_type: i32) -> Handle;
        fn aclDestroyScalar(scalar: Handle) -> Status;
    }
    Update {
        fn aclmdlRICaptureTaskGrpBegin(stream: Handle) -> Status;
        fn aclmdlRICaptureTaskGrpEnd(stream: Handle, handle: *mut Handle) -> Status;
        fn aclmdlRICaptureTaskUpdateBegin(stream: Handle, handle: Handle) -> Status;
        fn aclmdlRICaptureTaskUpdateEnd(stream: Handle) -> Status;
    }
    Prefetch {
        fn aclrtCmoAsync(src: Address, size: usize, cmo_type: i32, stream: Handle) -> Status;
    }
    Collectives {
        fn HcclGetRootInfo(root_info: *mut u8) -> Status;
        fn HcclCommInitRootInfo(n_ranks: u32, root_info: *const u8, rank: u32, comm: *mut Handle) -> Status;
        fn HcclCommDestroy(comm: Handle) -> Status;
        fn HcclAllReduce(
            send_buf: Address, recv_buf: Address, count: u64, data_type: i32, op: i32, comm: Handle, stream: Handle
        ) -> Status;
        fn HcclReduceScatter(
            send_buf: Address, recv_buf: Address, recv_count: u64, data_type: i32, op: i32, comm: Handle, stream: Handle
        ) -> Status;
        fn HcclAllGather(
            send_buf: Address, recv_buf: Address, send_count: u64, data_type: i32, comm: Handle, stream: Handle
        ) -> Status;
    }
    VectorCollectives {
        fn HcclCommInitRootInfoConfig(
            n_ranks: u32, root_info: *const u8, rank: u32, config: *const Config, comm: *mut Handle
        ) -> Status;
    }
    Extra {
        fn aclsysGetVersionStr(pkg_name: *mut c_char, version_str: *mut c_char) -> Status;
        fn aclrtGetDeviceInfo(device_id: u32, attr: i32, value: *mut i64) -> Status;
        fn aclrtDeviceGetPCIBusId(device_id: i32, pci_bus_id: *mut c_char, len: i32) -> Status;
        fn aclnnNpuFormatCastCalculateSizeAndFormat(
            src_tensor: Handle, dst_format: i32, additional_dtype: i32, dst_shape: *mut *mut i64,
            dst_shape_size: *mut u64, actual_format: *mut i32
        ) -> Status;
    }
}

impl Api {
    /// The address of one of [`operators::SYMBOLS`].
    pub fn operator(&self, symbol: &'static str) -> Result<Handle, Failure> {
        self.operator_symbols.get(symbol).copied().ok_or_else(|| Failure::missing(symbol))
    }

    /// Whether this CANN has both phases of an operator.
    pub fn has<O: Operator>(&self) -> bool {
        [O::PLAN, O::NAME].iter().all(|symbol| self.operator_symbols.contains_key(symbol))
    }

    /// CANN's account of this thread's last failure, on one line. Reading clears it.
    pub fn recent_error(&self) -> String {
        // SAFETY: the call takes nothing.
        let text = unsafe { self.aclGetRecentErrMsg() }.ok().flatten().unwrap_or_default();
        text.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    /// Starts CANN, unless this process already has.
    pub(super) fn start(&self) -> Result<(), Failure> {
        // SAFETY: a null path asks for the default configuration.
        match unsafe { self.aclInit(std::ptr::null()) } {
            Err(failure) if failure.is(ACL_ERROR_REPEAT_INITIALIZE) => Ok(()),
            outcome => outcome,
        }
    }

    /// How many devices this process can see.
    pub fn device_count(&self) -> Result<usize, Failure> {
        let mut count = 0;
        // SAFETY: `count` outlives the call.
        unsafe { self.aclrtGetDeviceCount(&mut count) }?;
        Ok(count as usize)
    }

    /// The name of the chip, such as `Ascend910B3`.
    pub fn soc_name(&self) -> Option<String> {
        // SAFETY: the call takes nothing.
        unsafe { self.aclrtGetSocName() }.ok().flatten()
    }

    /// The version of a package, such as `runtime` or `driver`.
    pub fn version(&self, package: &CStr) -> Option<String> {
        let mut package = package.to_bytes_with_nul().to_vec();
        let mut version = [0; ACL_PKG_VERSION_MAX_SIZE];
        // SAFETY: the name ends with a NUL, and the answer has the room that the documentation asks for.
        unsafe { self.aclsysGetVersionStr(package.as_mut_ptr().cast(), version.as_mut_ptr().cast()) }.ok()?;
        text(&version)
    }

    /// The size of a device's L2 cache.
    pub fn cache_bytes(&self, device: usize) -> Option<usize> {
        let mut bytes = 0;
        // SAFETY: `bytes` outlives the call.
        unsafe { self.aclrtGetDeviceInfo(device as u32, ACL_DEV_ATTR_L2_CACHE_SIZE, &mut bytes) }.ok()?;
        usize::try_from(bytes).ok().filter(|&bytes| bytes > 0)
    }

    /// A device's place on the bus, as `domain:bus:device.function`.
    pub fn pci_address(&self, device: usize) -> Option<String> {
        let mut address = [0; 32];
        // SAFETY: the length is the array's.
        unsafe { self.aclrtDeviceGetPCIBusId(device as i32, address.as_mut_ptr().cast(), address.len() as i32) }
            .ok()?;
        text(&address)
    }
}

fn text(bytes: &[u8]) -> Option<String> {
    Some(CStr::from_bytes_until_nul(bytes).ok()?.to_string_lossy().into_owned()).filter(|text| !text.is_empty())
}
