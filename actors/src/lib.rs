//! Jumar's scheduler, block manager, streams and prefetcher.
