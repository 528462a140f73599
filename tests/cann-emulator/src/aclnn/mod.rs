//! The aclnn operators.
//!
//! Each has two exports. The first checks its arguments against the operator's documentation and returns an
//! executor, whose kernel is a closure. The second, the same for all, binds that to memory and hands it to a stream.
//! A mode that the vendor documents but the emulator lacks is refused as "not emulated".

/// Exports the second phase of each named operator.
macro_rules! second_phase {
    ($($name:ident),+) => {$(
        /// Queues the work that the first phase planned.
        #[unsafe(no_mangle)]
        pub extern "C" fn $name(workspace: usize, size: u64, executor: Handle, stream: Handle) -> Status {
            $crate::aclnn::executor::launch(stringify!($name), workspace, size, executor, stream)
        }
    )+};
}

/// Exports both phases of each operator in a table. A row has the two names, the arguments before `size, executor`
/// (handles unless typed), and the expression that plans it with `call`.
macro_rules! operators {
    ($call:ident; $($second:ident, $first:ident($($argument:ident $(: $type:ty)?),+) => $body:expr;)+) => {$(
        second_phase!($second);

        /// Checks the arguments and plans the work.
        #[unsafe(no_mangle)]
        pub extern "C" fn $first(
            $($argument: operators!(type $($type)?),)+
            size: Out<u64>,
            executor: Out<Handle>,
        ) -> Status {
            plan(stringify!($first), size, executor, |$call| $body)
        }
    )+};
    (type) => { Handle };
    (type $type:ty) => { $type };
}

/// Pairs each argument with its name.
macro_rules! named {
    ($($argument:ident),+) => { [$((stringify!($argument), $argument)),+] };
}

pub mod attention;
mod blocks;
pub mod delta_rule;
pub mod descriptor;
pub mod elementwise;
pub mod executor;
mod formula;
pub mod grouped;
pub mod kv_cache;
pub mod layer;
pub mod layer_norm;
pub mod matmul;
pub mod moe;
mod operand;
pub mod quant;
pub mod rank;
pub mod reduce;
pub mod select;
mod tensor;
pub mod weight;
pub mod weight_only;

pub(crate) use executor::{Call, Planned};
pub(crate) use operand::{Memory, Operand};
pub(crate) use tensor::Tensor;

/// What every operator's module needs.
mod prelude {
    pub(super) use super::descriptor::{integers, optional_integers};
    pub(super) use super::executor::{Call, Planned, plan};
    pub(super) use super::{Memory, Operand};
    pub(super) use crate::abi::{Handle, Out, Status, Text};
    pub(super) use crate::error::Result;
    pub(super) use crate::math::dtype::DType::{self, *};
    pub(super) use crate::math::dtype::{ANY, FLOATS, HALVES, INDICES, NUMBERS, REALS};
    pub(super) use crate::release::Release;
    pub(super) use crate::settings::Family;
}
