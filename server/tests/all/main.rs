//! Starts the `jumar` binary as a user would, and talks to it over loopback.

mod access;
mod adapters;
mod agents;
mod batch;
mod chat;
mod cluster;
mod commands;
mod completions;
mod disk;
mod emulator;
mod idle;
mod lifecycle;
mod limits;
mod memory;
mod metrics;
mod numbers;
mod parrot;
mod pictures;
mod retrieval;
mod support;
mod tls;
mod transfers;
