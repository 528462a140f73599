//! The CPU back end.

pub mod memory;
pub mod simd;
