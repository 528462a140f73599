//! `kv_transfer_params`, by which a router has one server compute a prompt and another write the reply.

use jumar::{Handover, Transfer};
use serde::Serialize;

use super::Result;
use super::fields::Fields;

const NAME: &str = "kv_transfer_params";

/// The reply of the first server.
#[derive(Serialize)]
pub struct Handed<'a, T> {
    #[serde(flatten)]
    reply: &'a T,
    kv_transfer_params: Params<'a>,
}

/// What the router passes on unread.
#[derive(Serialize)]
struct Params<'a> {
    do_remote_prefill: bool,
    do_remote_decode: bool,
    remote_engine_id: &'a str,
    /// Routers expect the member. A cache is fetched by its secret, and has left its blocks by then.
    remote_block_ids: [u32; 0],
    remote_host: &'a str,
    remote_port: u16,
    remote_secret: &'a str,
    remote_signature: &'a str,
}

impl<'a, T> Handed<'a, T> {
    /// `reply` must be written as an object.
    pub fn new(reply: &'a T, handover: &'a Handover) -> Self {
        let kv_transfer_params = Params {
            do_remote_prefill: true,
            do_remote_decode: false,
            remote_engine_id: &handover.engine_id,
            remote_block_ids: [],
            remote_host: &handover.host,
            remote_port: handover.port,
            remote_secret: &handover.secret,
            remote_signature: &handover.signature,
        };
        Self { reply, kv_transfer_params }
    }
}

/// A request's part in a transfer. What a handover lacks is left empty, for the engine to compute the prompt instead.
pub fn read(fields: &Fields) -> Result<Option<Transfer>> {
    if fields.peek(NAME).is_none_or(|params| params.is_blank()) {
        return Ok(None);
    }
    let params: Fields = fields.require(NAME)?;
    match (params.take_or_default("do_remote_decode")?, params.take_or_default("do_remote_prefill")?) {
        (false, false) => Ok(None),
        (true, true) => Err(fields.invalid(NAME, "may set only one of do_remote_decode and do_remote_prefill")),
        (true, false) if fields.take_or_default("stream")? => {
            Err(params.invalid("do_remote_decode", "needs stream to be false"))
        }
        (true, false) => Ok(Some(Transfer::HandOver)),
        (false, true) => {
            let mut handover = Handover::default();
            let port: usize = params.take_or_default("remote_port")?;
            handover.port = port.try_into().map_err(|_| params.invalid("remote_port", "must be at most 65535"))?;
            handover.host = params.take_or_default("remote_host")?;
            handover.engine_id = params.take_or_default("remote_engine_id")?;
            handover.secret = params.take_or_default("remote_secret")?;
            handover.signature = params.take_or_default("remote_signature")?;
            Ok(Some(Transfer::TakeOver(handover)))
        }
    }
}
