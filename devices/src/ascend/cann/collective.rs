//! HCCL communicators. All ranks of one must make the same calls in the same order.

use std::sync::Arc;

use super::api::*;
use super::handles::Owned;
use super::{Context, DataType, Stream, Tensor};
use crate::{Error, Rendezvous, Result};

/// `HcclCommConfig`. It names its size and its version, and an older HCCL reads only the fields that it knows.
#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic_word: u32,
    version: u32,
    reserved: u64,
    hccl_buffer_size: u32,
    hccl_deterministic: u32,
    hccl_comm_name: [u8; 128],
    hccl_udi: [u8; 128],
    hccl_op_expansion_mode: u32,
    hccl_rdma_traffic_class: u32,
    hccl_rdma_service_level: u32,
    hccl_world_rank_id: u32,
    hccl_job_id: u64,
    acl_graph_zero_copy_enable: u8,
    hccl_exec_time_out: u32,
    hccl_algo: [u8; 1600],
    hccl_retry_enable: [u8; 50],
    hccl_retry_params: [u8; 128],
    hccl_buffer_name: [u8; 128],
    hccl_qos: u32,
    hccl_sym_win_max_mem_size_per_rank: u64,
    hccl_channel_sq_depth: u32,
}

/// What every field takes for "as the environment says".
const NOT_SET: u32 = HCCL_COMM_BUFFSIZE_CONFIG_NOT_SET;
/// Collectives run on the vector cores, unless they are too large for that.
const AIV: u32 = 3;

/// HCCL's defaults, which an inline function of its header sets, but for the mode.
const ON_VECTOR_CORES: Config = Config {
    size: size_of::<Config>(),
    magic_word: HCCL_COMM_CONFIG_MAGIC_WORD,
    version: 11,
    reserved: 0,
    hccl_buffer_size: NOT_SET,
    hccl_deterministic: NOT_SET,
    hccl_comm_name: [0; _],
    hccl_udi: [0; _],
    hccl_op_expansion_mode: AIV,
    hccl_rdma_traffic_class: NOT_SET,
    hccl_rdma_service_level: NOT_SET,
    hccl_world_rank_id: 0,
    hccl_job_id: 0,
    acl_graph_zero_copy_enable: 0,
    hccl_exec_time_out: NOT_SET,
    hccl_algo: [0; _],
    hccl_retry_enable: [0; _],
    hccl_retry_params: [0; _],
    hccl_buffer_name: [0; _],
    hccl_qos: NOT_SET,
    hccl_sym_win_max_mem_size_per_rank: 16,
    hccl_channel_sq_depth: NOT_SET,
};

/// One rank's end of a group.
pub struct Communicator(Owned);

impl Communicator {
    /// Joins the group called `name` as `rank` of `ranks`, and waits for the others. At most one of a device's groups
    /// may be `on_vector_cores`.
    pub fn join(
        context: &Arc<Context>,
        name: &str,
        rank: usize,
        ranks: usize,
        on_vector_cores: bool,
        board: &dyn Rendezvous,
    ) -> Result<Self> {
        let explain = |failure: Failure| {
            Error::Fault(format!(
                "rank {rank} of {ranks} could not join the HCCL group {name}: {failure}. Between hosts, check \
                 HCCL_IF_IP, HCCL_SOCKET_IFNAME and the NPUs' own links. An Ascend 950 also needs the file \
                 /etc/hccl_rootinfo.json, which a container must be given"
            ))
        };
        let key = format!("hccl/{name}");
        let mut root = vec![0; HCCL_ROOT_INFO_BYTES];
        if rank == 0 {
            // SAFETY: `root` has the size of an HcclRootInfo.
            unsafe { context.api().HcclGetRootInfo(root.as_mut_ptr()) }.map_err(explain)?;
            board.publish(&key, root.clone());
        } else {
            root = board.fetch(&key)?;
            if root.len() != HCCL_ROOT_INFO_BYTES {
                return Err(Error::Fault(format!("the root info of the HCCL group {name} arrived damaged")));
            }
        }
        // SAFETY: `root` has the size of an HcclRootInfo, and HcclCommDestroy frees the communicator.
        let owned = unsafe {
            let join = |api: &Api, raw| {
                if on_vector_cores {
                    api.HcclCommInitRootInfoConfig(ranks as u32, root.as_ptr(), rank as u32, &ON_VECTOR_CORES, raw)
                } else {
                    api.HcclCommInitRootInfo(ranks as u32, root.as_ptr(), rank as u32, raw)
                }
            };
            Owned::new(context, join, Api::HcclCommDestroy)
        };
        owned.map(Self).map_err(explain)
    }

    /// `out` is the sum of every rank's `x`.
    pub fn all_reduce(&self, x: Tensor, out: Tensor, stream: &Stream) -> Result<()> {
        let api = self.0.context.api();
        let count = out.elements() as u64;
        let dtype = hccl_type(x.dtype);
        // SAFETY: the communicator and the stream are alive.
        Ok(unsafe {
            api.HcclAllReduce(x.address, out.address, count, dtype, HCCL_REDUCE_SUM, self.0.raw, stream.raw())
        }?)
    }

    /// `out` is this rank's share of that sum.
    pub fn reduce_scatter(&self, x: Tensor, out: Tensor, stream: &Stream) -> Result<()> {
        let api = self.0.context.api();
        let count = out.elements() as u64;
        let dtype = hccl_type(x.dtype);
        // SAFETY: the communicator and the stream are alive.
        Ok(unsafe {
            api.HcclReduceScatter(x.address, out.address, count, dtype, HCCL_REDUCE_SUM, self.0.raw, stream.raw())
        }?)
    }

    /// `out` is every rank's `x`, in rank order.
    pub fn all_gather(&self, x: Tensor, out: Tensor, stream: &Stream) -> Result<()> {
        let api = self.0.context.api();
        let count = x.elements() as u64;
        let dtype = hccl_type(x.dtype);
        // SAFETY: the communicator and the stream are alive.
        Ok(unsafe { api.HcclAllGather(x.address, out.address, count, dtype, self.0.raw, stream.raw()) }?)
    }
}

/// HCCL numbers its types differently from the rest of CANN.
fn hccl_type(dtype: DataType) -> i32 {
    match dtype {
        DataType::F32 => HCCL_DATA_TYPE_FP32,
        DataType::F16 => HCCL_DATA_TYPE_FP16,
        DataType::BF16 => HCCL_DATA_TYPE_BFP16,
        DataType::I8 | DataType::Bool => HCCL_DATA_TYPE_INT8,
        DataType::Fp8 | DataType::I4 => unreachable!("ranks exchange no weights"),
        DataType::I32 => HCCL_DATA_TYPE_INT32,
        DataType::I64 => HCCL_DATA_TYPE_INT64,
    }
}
