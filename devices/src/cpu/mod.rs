//! The CPU back end.

pub mod matmul;
pub mod memory;
pub mod simd;
