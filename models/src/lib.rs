//! Jumar's model architectures, configs and checkpoint formats.
