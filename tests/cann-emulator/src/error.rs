//! A broken rule: the status that CANN would return, and the text that `aclGetRecentErrMsg` gives for it.

/// Status codes, from `rt_error_codes.h`, `acl_base_rt.h`, aclnn's table of return codes, `hccl_types.h` and ATB's
/// `types.h`.
pub(crate) mod code {
    pub const NOT_INITIALISED: i32 = 100_001;
    pub const INITIALISED_TWICE: i32 = 100_002;
    pub const BAD_PARAMETER: i32 = 107_000;
    pub const BAD_DEVICE: i32 = 107_001;
    pub const NO_CONTEXT: i32 = 107_002;
    pub const WRONG_CONTEXT: i32 = 107_003;
    pub const MISALIGNED: i32 = 107_008;
    pub const CAPTURE_ISOLATION: i32 = 107_024;
    pub const STREAM_UNJOINED: i32 = 107_025;
    pub const STREAM_CAPTURED: i32 = 107_027;
    pub const EVENT_CAPTURED: i32 = 107_028;
    pub const NOT_CAPTURING: i32 = 107_029;
    pub const CAPTURE_MODE: i32 = 107_030;
    pub const CAPTURE_IMPLICIT: i32 = 107_031;
    pub const CAPTURE_CONFLICT: i32 = 107_032;
    pub const TASK_GROUP: i32 = 107_033;
    pub const CAPTURE_UNMATCHED: i32 = 107_036;
    pub const GRAPH_RUNNING: i32 = 107_037;
    pub const WRONG_THREAD: i32 = 107_038;
    pub const UPDATE_FAILED: i32 = 107_040;
    pub const NULL_ARGUMENT: i32 = 161_001;
    pub const BAD_ARGUMENT: i32 = 161_002;
    pub const UNSUPPORTED: i32 = 207_000;
    pub const OUT_OF_MEMORY: i32 = 207_001;
    pub const NO_EVENTS: i32 = 207_007;
    pub const NO_STREAMS: i32 = 207_008;
    pub const INTERNAL: i32 = 500_000;
    pub const CORE_FAULT: i32 = 507_015;
    pub const STREAM_TIMEOUT: i32 = 507_046;
    pub const EVENT_TIMEOUT: i32 = 507_047;
    pub const CAPTURE_INVALIDATED: i32 = 507_903;
    pub const TILING: i32 = 561_002;
    pub const NO_KERNEL: i32 = 561_003;
    /// What a synchronise reports for a collective that failed.
    pub const COLLECTIVE_FAILED: i32 = 507_011;

    pub const HCCL_PARAMETER: i32 = 1;
    pub const HCCL_POINTER: i32 = 2;
    pub const HCCL_INTERNAL: i32 = 4;
    pub const HCCL_UNSUPPORTED: i32 = 5;
    pub const HCCL_TIMEOUT: i32 = 9;
    pub const HCCL_RUNTIME: i32 = 15;
    pub const HCCL_REMOTE: i32 = 21;

    pub const ATB_INVALID_PARAM: i32 = 1;
    pub const ATB_RUNTIME: i32 = 4;
}

#[derive(Clone, Debug)]
pub(crate) struct Error {
    pub code: i32,
    pub text: String,
}

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;

impl Error {
    /// Names the call or task in which this happened.
    pub fn within(self, name: &str) -> Self {
        Self { code: self.code, text: format!("{name}: {}", self.text) }
    }
}

/// An [`Error`] with the named code.
macro_rules! error {
    ($code:ident, $($text:tt)+) => {
        $crate::error::Error { code: $crate::error::code::$code, text: format!($($text)+) }
    };
}

/// Returns an error with the named code unless the rule holds.
macro_rules! require {
    ($rule:expr, $code:ident, $($text:tt)+) => {
        let holds: bool = $rule;
        if !holds {
            return Err(error!($code, $($text)+));
        }
    };
}

/// [`require!`] for an operator's arguments.
macro_rules! check {
    ($rule:expr, $($text:tt)+) => {
        require!($rule, BAD_ARGUMENT, $($text)+)
    };
}
