//! Inference for Qwen3 dense and MoE models on Ascend NPUs and CPUs.
