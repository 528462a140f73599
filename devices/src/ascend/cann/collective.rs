//! HCCL communicators. All ranks of one must make the same calls in the same order.

use std::sync::Arc;

use super::api::*;
use super::handles::Owned;
use super::{Context, DataType, Stream, Tensor};
use crate::{Error, Rendezvous, Result};

/// One rank's end of a group.
pub struct Communicator(Owned);

impl Communicator {
    /// Joins the group called `name` as `rank` of `ranks`, and waits for the others.
    pub fn join(context: &Arc<Context>, name: &str, rank: usize, ranks: usize, board: &dyn Rendezvous) -> Result<Self> {
        let explain = |failure: Failure| {
            Error::Fault(format!(
                "rank {rank} of {ranks} could not join the HCCL group {name}: {failure}. Between hosts, check \
                 HCCL_IF_IP, HCCL_SOCKET_IFNAME and the NPUs' own links"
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
            let join = |api: &Api, raw| api.HcclCommInitRootInfo(ranks as u32, root.as_ptr(), rank as u32, raw);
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
        DataType::I32 => HCCL_DATA_TYPE_INT32,
        DataType::I64 => HCCL_DATA_TYPE_INT64,
    }
}
