//! The sizes of weights and stores on an NPU.

use super::family::Family;
use crate::{Encoding, Footprint, Role, State, Store, Tensor};

/// The size of an activation, and of any other float that is kept on the device.
pub const FLOAT_BYTES: usize = 2;

impl Footprint for Family {
    /// An NPU multiplies by int8 whatever the checkpoint's width, and looks tokens up in floats.
    fn row_bytes(&self, part: &Tensor, encoding: Encoding) -> usize {
        let element = match (encoding, part.role) {
            (Encoding::Float(_), _) | (_, Role::Table) => FLOAT_BYTES,
            (_, Role::TiedTable) => FLOAT_BYTES + size_of::<i8>(),
            _ => size_of::<i8>(),
        };
        part.columns.len() * element
    }

    fn store_bytes(&self, store: Store) -> usize {
        match store {
            Store::Paged(heads) => 2 * heads.kv * heads.width * FLOAT_BYTES,
            Store::PerSequence(state @ State::Convolution { .. }) => state.numbers() * FLOAT_BYTES,
            Store::PerSequence(state @ State::Delta(_)) => state.numbers() * size_of::<f32>(),
        }
    }
}
