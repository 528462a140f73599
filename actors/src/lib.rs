//! Jumar's scheduler, block manager, streams and prefetcher.

mod request;
mod routes;

pub use request::*;
pub use routes::*;
