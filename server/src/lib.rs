//! An OpenAI-compatible inference server for Ascend NPUs and CPUs.
