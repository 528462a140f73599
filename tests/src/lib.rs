//! Jumar's simulation, end-to-end tests and fixtures.

pub mod drafts;
pub mod emulator;
pub mod fixtures;
pub mod seeing;
pub mod tap;
