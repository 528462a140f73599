//! Short programs on Jumar's public API.
