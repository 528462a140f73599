//! Jumar's ops, plans and devices: CPUs and Ascend NPUs.
