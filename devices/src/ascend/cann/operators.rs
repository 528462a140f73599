//! The aclnn operators that the back end launches, each as a struct of its arguments in the header's order.
//!
//! Fields have the header's names (`this` for `self`, and without `Optional`), so a call cannot swap two tensors, and
//! `scripts/check_cann_abi.py` can compare them. What a call leaves at its default is null, zero or false.

use std::ffi::CStr;
use std::sync::Arc;

use super::api::Status;
use super::launch::Argument;
use super::{Api, DataType, Failure, Handle, List, Operator, Prepared, Scalar, Tensor};

type Ints = Arc<[i64]>;
type Text = &'static CStr;

/// A first phase that answers for the worst case of the lengths. CANN exports it for torch_npu, without a header.
pub const LARGEST_WORKSPACE_V3: &str = "aclnnFusedInferAttentionScoreV3GetMaxWorkspaceSize";
/// The same for V4.
pub const LARGEST_WORKSPACE_V4: &str = "aclnnFusedInferAttentionScoreV4GetMaxWorkspaceSize";
/// The same for V5.
pub const LARGEST_WORKSPACE_V5: &str = "aclnnFusedInferAttentionScoreV5GetMaxWorkspaceSize";

/// The `cube_math_type` of a matmul that computes in its inputs' type.
pub const KEEP_DTYPE: i8 = 0;

macro_rules! operators {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        /// Every operator symbol that may be looked up.
        pub const SYMBOLS: &[&str] =
            &[$($name::NAME, $name::PLAN,)* LARGEST_WORKSPACE_V3, LARGEST_WORKSPACE_V4, LARGEST_WORKSPACE_V5];

        $(
            #[derive(Default)]
            pub struct $name {
                $(pub $field: $type,)*
            }

            impl Operator for $name {
                const NAME: &'static str = concat!("aclnn", stringify!($name));
                const PLAN: &'static str = concat!("aclnn", stringify!($name), "GetWorkspaceSize");

                unsafe fn call(&self, function: Handle, prepared: &mut Prepared) -> Result<Status, Failure> {
                    type Plan = unsafe extern "C" fn($(<$type as Argument>::Raw,)* *mut u64, *mut Handle) -> Status;
                    $(let $field = self.$field.lower(prepared)?;)*
                    // SAFETY: the caller vouches for the signature, and `prepared` keeps the descriptors alive.
                    Ok(unsafe {
                        let plan = std::mem::transmute::<Handle, Plan>(function);
                        plan($($field,)* &mut prepared.workspace_bytes, &mut prepared.executor)
                    })
                }
            }
        )*
    };
}

operators! {
    Embedding { weight: Tensor, indices: Tensor, out: Tensor }
    IndexSelect { this: Tensor, dim: i64, index: Tensor, out: Tensor }
    RmsNorm { x: Tensor, gamma: Tensor, epsilon: f64, y_out: Tensor, rstd_out: Tensor }
    AddRmsNorm { x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: f64, y_out: Tensor, rstd_out: Tensor, x_out: Tensor }
    LayerNorm {
        input: Tensor, normalized_shape: Ints, weight: Option<Tensor>, bias: Option<Tensor>, eps: f64, out: Tensor,
        mean_out: Option<Tensor>, rstd_out: Option<Tensor>,
    }
    AddLayerNorm {
        x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor, bias: Option<Tensor>, epsilon: f64,
        additional_output: bool, y_out: Tensor, mean_out: Tensor, rstd_out: Tensor, x_out: Tensor,
    }
    GeluV2 { x: Tensor, approximate: i64, y: Tensor }
    Add { this: Tensor, other: Tensor, alpha: Scalar, out: Tensor }
    Mul { this: Tensor, other: Tensor, out: Tensor }
    Div { this: Tensor, other: Tensor, out: Tensor }
    Maximum { this: Tensor, other: Tensor, out: Tensor }
    BitwiseAndTensor { this: Tensor, other: Tensor, out: Tensor }
    GtTensor { this: Tensor, other: Tensor, out: Tensor }
    GeTensor { this: Tensor, other: Tensor, out: Tensor }
    SWhere { condition: Tensor, this: Tensor, other: Tensor, out: Tensor }
    ReduceSum { this: Tensor, dims: Ints, keep_dims: bool, dtype: DataType, out: Tensor }
    Amax { this: Tensor, dim: Ints, keep_dim: bool, out: Tensor }
    CumsumV2 { this: Tensor, dim: i64, exclusive: bool, reverse: bool, out: Tensor }
    LogSoftmax { this: Tensor, dim: i64, out: Tensor }
    Sort { this: Tensor, stable: bool, dim: i64, descending: bool, values_out: Tensor, indices_out: Tensor }
    InplaceIndexCopy { self_ref: Tensor, dim: i64, index: Tensor, source: Tensor }
    Adds { this: Tensor, other: Scalar, alpha: Scalar, out: Tensor }
    Muls { this: Tensor, other: Scalar, out: Tensor }
    Addcmul { this: Tensor, tensor1: Tensor, tensor2: Tensor, value: Scalar, out: Tensor }
    Lerp { this: Tensor, end: Tensor, weight: Tensor, out: Tensor }
    Exp { this: Tensor, out: Tensor }
    Expm1 { this: Tensor, out: Tensor }
    Sigmoid { this: Tensor, out: Tensor }
    Silu { this: Tensor, out: Tensor }
    LogSigmoid { this: Tensor, out: Tensor }
    Softplus { this: Tensor, beta: Scalar, threshold: Scalar, out: Tensor }
    Cumsum { this: Tensor, dim: i64, dtype: DataType, out: Tensor }
    IndexPutImpl { self_ref: Tensor, indices: List, values: Tensor, accumulate: bool, r#unsafe: bool }
    BatchMatMul { this: Tensor, mat2: Tensor, out: Tensor, cube_math_type: i8 }
    RecurrentGatedDeltaRule {
        query: Tensor, key: Tensor, value: Tensor, beta: Tensor, state_ref: Tensor, actual_seq_lengths: Tensor,
        ssm_state_indices: Tensor, g: Option<Tensor>, gk: Option<Tensor>, num_accepted_tokens: Option<Tensor>,
        scale_value: f32, out: Tensor,
    }
    GeScalar { this: Tensor, other: Scalar, out: Tensor }
    ClampMin { this: Tensor, clip_value_min: Scalar, out: Tensor }
    InplaceCopy { self_ref: Tensor, src: Tensor }
    Cast { this: Tensor, dtype: DataType, out: Tensor }
    Softmax { this: Tensor, dim: i64, out: Tensor }
    SwiGlu { x: Tensor, dim: i64, out: Tensor }
    Topk { this: Tensor, k: i64, dim: i64, largest: bool, sorted: bool, values_out: Tensor, indices_out: Tensor }
    Matmul { this: Tensor, mat2: Tensor, out: Tensor, cube_math_type: i8 }
    MatmulWeightNz { this: Tensor, mat2: Tensor, out: Tensor, cube_math_type: i8 }
    NpuFormatCast { src_tensor: Tensor, dst_tensor: Tensor }
    DynamicQuant { x: Tensor, smooth_scales: Option<Tensor>, y_out: Tensor, scale_out: Tensor }
    AscendQuantV3 {
        x: Tensor, scale: Tensor, offset: Tensor, sqrt_mode: bool, round_mode: Text, dst_type: i32, axis: i32,
        y: Tensor,
    }
    QuantMatmulV5 {
        x1: Tensor, x2: Tensor, x1_scale: Option<Tensor>, x2_scale: Tensor, y_scale: Option<Tensor>,
        x1_offset: Option<Tensor>, x2_offset: Option<Tensor>, y_offset: Option<Tensor>, bias: Option<Tensor>,
        transpose_x1: bool, transpose_x2: bool, group_size: i64, out: Tensor,
    }
    QuantMatmulWeightNz {
        x1: Tensor, x2: Tensor, x1_scale: Option<Tensor>, x2_scale: Tensor, y_scale: Option<Tensor>,
        x1_offset: Option<Tensor>, x2_offset: Option<Tensor>, y_offset: Option<Tensor>, bias: Option<Tensor>,
        transpose_x1: bool, transpose_x2: bool, group_size: i64, out: Tensor,
    }
    WeightQuantBatchMatmulV2 {
        x: Tensor, weight: Tensor, antiquant_scale: Tensor, antiquant_offset: Option<Tensor>,
        quant_scale: Option<Tensor>, quant_offset: Option<Tensor>, bias: Option<Tensor>, antiquant_group_size: i32,
        y: Tensor,
    }
    DynamicBlockQuant {
        x: Tensor, min_scale: f64, round_mode: Text, dst_type: i64, row_block_size: i64, col_block_size: i64,
        y_out: Tensor, scale_out: Tensor,
    }
    ApplyRotaryPosEmbV2 { query_ref: Tensor, key_ref: Tensor, cos: Tensor, sin: Tensor, layout: i64, rotary_mode: Text }
    ScatterPaKvCache {
        key: Tensor, key_cache_ref: Tensor, slot_mapping: Tensor, value: Tensor, value_cache_ref: Tensor,
        compress_lens: Option<Tensor>, compress_seq_offset: Option<Tensor>, seq_lens: Option<Tensor>, cache_mode: Text,
        scatter_mode: Text, strides: Option<Ints>, offsets: Option<Ints>,
    }
    FusedInferAttentionScoreV3 {
        query: Tensor, key: List, value: List, pse_shift: Option<Tensor>, atten_mask: Option<Tensor>,
        actual_seq_lengths: Option<Ints>, actual_seq_lengths_kv: Option<Ints>, deq_scale1: Option<Tensor>,
        quant_scale1: Option<Tensor>, deq_scale2: Option<Tensor>, quant_scale2: Option<Tensor>,
        quant_offset2: Option<Tensor>, antiquant_scale: Option<Tensor>, antiquant_offset: Option<Tensor>,
        block_table: Option<Tensor>, query_padding_size: Option<Tensor>, kv_padding_size: Option<Tensor>,
        key_antiquant_scale: Option<Tensor>, key_antiquant_offset: Option<Tensor>,
        value_antiquant_scale: Option<Tensor>, value_antiquant_offset: Option<Tensor>,
        key_shared_prefix: Option<Tensor>, value_shared_prefix: Option<Tensor>, actual_shared_prefix_len: Option<Ints>,
        query_rope: Option<Tensor>, key_rope: Option<Tensor>, key_rope_antiquant_scale: Option<Tensor>, num_heads: i64,
        scale_value: f64, pre_tokens: i64, next_tokens: i64, input_layout: Text, num_key_value_heads: i64,
        sparse_mode: i64, inner_precise: i64, block_size: i64, antiquant_mode: i64, softmax_lse_flag: bool,
        key_antiquant_mode: i64, value_antiquant_mode: i64, attention_out: Tensor, softmax_lse: Option<Tensor>,
    }
    FusedInferAttentionScoreV4 {
        query: Tensor, key: List, value: List, pse_shift: Option<Tensor>, atten_mask: Option<Tensor>,
        actual_seq_lengths: Option<Ints>, actual_seq_lengths_kv: Option<Ints>, deq_scale1: Option<Tensor>,
        quant_scale1: Option<Tensor>, deq_scale2: Option<Tensor>, quant_scale2: Option<Tensor>,
        quant_offset2: Option<Tensor>, antiquant_scale: Option<Tensor>, antiquant_offset: Option<Tensor>,
        block_table: Option<Tensor>, query_padding_size: Option<Tensor>, kv_padding_size: Option<Tensor>,
        key_antiquant_scale: Option<Tensor>, key_antiquant_offset: Option<Tensor>,
        value_antiquant_scale: Option<Tensor>, value_antiquant_offset: Option<Tensor>,
        key_shared_prefix: Option<Tensor>, value_shared_prefix: Option<Tensor>, actual_shared_prefix_len: Option<Ints>,
        query_rope: Option<Tensor>, key_rope: Option<Tensor>, key_rope_antiquant_scale: Option<Tensor>,
        dequant_scale_query: Option<Tensor>, learnable_sink: Option<Tensor>, num_heads: i64, scale_value: f64,
        pre_tokens: i64, next_tokens: i64,
        input_layout: Text, num_key_value_heads: i64, sparse_mode: i64, inner_precise: i64, block_size: i64,
        antiquant_mode: i64, softmax_lse_flag: bool, key_antiquant_mode: i64, value_antiquant_mode: i64,
        query_quant_mode: i64, attention_out: Tensor, softmax_lse: Option<Tensor>,
    }
    FusedInferAttentionScoreV5 {
        query: Tensor, key: List, value: List, pse_shift: Option<Tensor>, atten_mask: Option<Tensor>,
        actual_seq_lengths: Option<Ints>, actual_seq_lengths_kv: Option<Ints>, deq_scale1: Option<Tensor>,
        quant_scale1: Option<Tensor>, deq_scale2: Option<Tensor>, quant_scale2: Option<Tensor>,
        quant_offset2: Option<Tensor>, antiquant_scale: Option<Tensor>, antiquant_offset: Option<Tensor>,
        block_table: Option<Tensor>, query_padding_size: Option<Tensor>, kv_padding_size: Option<Tensor>,
        key_antiquant_scale: Option<Tensor>, key_antiquant_offset: Option<Tensor>,
        value_antiquant_scale: Option<Tensor>, value_antiquant_offset: Option<Tensor>,
        key_shared_prefix: Option<Tensor>, value_shared_prefix: Option<Tensor>, actual_shared_prefix_len: Option<Ints>,
        query_rope: Option<Tensor>, key_rope: Option<Tensor>, key_rope_antiquant_scale: Option<Tensor>,
        dequant_scale_query: Option<Tensor>, learnable_sink: Option<Tensor>, q_start_idx: Option<Ints>,
        kv_start_idx: Option<Ints>, num_heads: i64, scale_value: f64, pre_tokens: i64, next_tokens: i64,
        input_layout: Text, num_key_value_heads: i64, sparse_mode: i64, inner_precise: i64, block_size: i64,
        antiquant_mode: i64, softmax_lse_flag: bool, key_antiquant_mode: i64, value_antiquant_mode: i64,
        query_quant_mode: i64, pse_type: i64, attention_out: Tensor, softmax_lse: Option<Tensor>,
    }
    MoeGatingTopKSoftmaxV2 {
        x: Tensor, finished: Option<Tensor>, k: i64, renorm: i64, output_softmax_result_flag: bool, y_out: Tensor,
        expert_idx_out: Tensor, softmax_result_out: Option<Tensor>,
    }
    MoeInitRoutingV2 {
        x: Tensor, expert_idx: Tensor, active_num: i64, expert_capacity: i64, expert_num: i64, drop_pad_mode: i64,
        expert_tokens_count_or_cumsum_flag: i64, expert_tokens_before_capacity_flag: bool, expanded_x_out: Tensor,
        expanded_row_idx_out: Tensor, expert_tokens_count_or_cumsum_out: Tensor,
        expert_tokens_before_capacity_out: Tensor,
    }
    MoeInitRoutingV3 {
        x: Tensor, expert_idx: Tensor, scale: Option<Tensor>, offset: Option<Tensor>, active_num: i64,
        expert_capacity: i64, expert_num: i64, drop_pad_mode: i64, expert_tokens_num_type: i64,
        expert_tokens_num_flag: bool, quant_mode: i64, active_expert_range: Option<Ints>, row_idx_type: i64,
        expanded_x_out: Tensor, expanded_row_idx_out: Tensor, expert_tokens_count_or_cumsum_out: Tensor,
        expanded_scale_out: Tensor,
    }
    GroupedMatmulV5 {
        x: List, weight: List, bias: Option<List>, scale: Option<List>, offset: Option<List>,
        antiquant_scale: Option<List>, antiquant_offset: Option<List>, per_token_scale: Option<List>,
        group_list: Tensor, activation_input: Option<List>, activation_quant_scale: Option<List>,
        activation_quant_offset: Option<List>, split_item: i64, group_type: i64, group_list_type: i64, act_type: i64,
        tuning_config: Option<Ints>, out: List, activation_feature_out: Option<List>, dyn_quant_scale_out: Option<List>,
    }
    GroupedMatmulWeightNz {
        x: List, weight: List, bias: Option<List>, scale: Option<List>, offset: Option<List>,
        antiquant_scale: Option<List>, antiquant_offset: Option<List>, per_token_scale: Option<List>,
        group_list: Tensor, activation_input: Option<List>, activation_quant_scale: Option<List>,
        activation_quant_offset: Option<List>, split_item: i64, group_type: i64, group_list_type: i64, act_type: i64,
        tuning_config: Option<Ints>, quant_group_size: i64, out: List, activation_feature_out: Option<List>,
        dyn_quant_scale_out: Option<List>,
    }
    QuantGroupedMatmulDequantWeightNZ {
        x: Tensor, weight: Tensor, weight_scale: Tensor, group_list: Tensor, bias: Option<Tensor>,
        x_scale: Option<Tensor>, x_offset: Option<Tensor>, smooth_scale: Option<Tensor>, x_quant_mode: Text,
        transpose_weight: bool, out: Tensor,
    }
    MoeTokenUnpermute {
        permuted_tokens: Tensor, sorted_indices: Tensor, probs: Option<Tensor>, padded_mode: bool,
        restore_shape: Option<Ints>, out: Tensor,
    }
}

macro_rules! for_any_lengths {
    ($($name:ident: $symbol:ident),*) => {$(
        impl $name {
            /// Plans only to find the workspace that fits this call with any lengths.
            pub fn for_any_lengths(&self, api: &'static Api) -> crate::Result<Prepared> {
                // SAFETY: CANN's source and torch_npu give it the first phase's arguments.
                unsafe { Prepared::through(api, self, $symbol) }
            }
        }
    )*};
}

for_any_lengths!(
    FusedInferAttentionScoreV3: LARGEST_WORKSPACE_V3,
    FusedInferAttentionScoreV4: LARGEST_WORKSPACE_V4,
    FusedInferAttentionScoreV5: LARGEST_WORKSPACE_V5
);
