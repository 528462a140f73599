//! A strict emulator of Huawei's CANN, for testing Ascend code on a machine without an NPU.
//!
//! One library exports the C symbols of the runtime, the aclnn operators and HCCL, and backs a stand-in for ATB's
//! C++ headers. It computes real numbers, and turns each documented rule into an error. It is written from the
//! vendor's documents and shares nothing with Jumar's back end, so that the two can disagree. The README lists its
//! settings and rules.
//!
//! Addresses are `usize` here and pointers in C: a device address cannot be dereferenced.

#[macro_use]
mod error;

pub mod abi;
pub mod aclnn;
pub mod atb;
pub mod hccl;
mod math;
pub mod meter;
pub mod release;
pub mod runtime;
mod settings;
