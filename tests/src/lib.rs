//! Jumar's simulation, end-to-end tests and fixtures.

pub mod emulator;
pub mod fixtures;
pub mod tap;
