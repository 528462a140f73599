//! The sizes of weights and stores on an NPU.

use super::attention::Composed;
use super::family::{AttentionKind, Family};
use super::needs::Usage;
use super::pictures::Shelf;
use super::sampling::Sampling;
use super::weights::{Form, Piece, pieces};
use crate::{Encoding, Footprint, Program, Role, State, Store, Tower, Weight};

/// The size of an activation, and of any other float that is kept on the device.
pub const FLOAT_BYTES: usize = 2;

impl Family {
    /// What becomes of a weight: the copy in floats that is looked up or read as a vector, and what is multiplied by.
    fn copies(&self, weight: &Weight, encodings: &[Encoding]) -> Vec<Piece> {
        let role = weight.role();
        let plain =
            || Piece { weight: weight.clone(), encodings: encodings.to_vec(), grouped: false, form: Form::Floats };
        let matrices = || pieces(self, weight, encodings, Usage { grouped: role == Role::Expert, ..Usage::default() });
        match role {
            Role::Vector | Role::Table => vec![plain()],
            Role::TiedTable => {
                let own = matrices().into_iter().filter(|piece| piece.form != Form::Floats || self.always_tiled);
                own.chain([plain()]).collect()
            }
            Role::Head | Role::Linear | Role::Router | Role::Expert | Role::Vision => matrices(),
        }
    }
}

impl Footprint for Family {
    fn weight_bytes(&self, weight: &Weight, encodings: &[Encoding]) -> usize {
        self.copies(weight, encodings).iter().map(Piece::bytes).sum()
    }

    fn conversions(&self, weight: &Weight, encodings: &[Encoding]) -> Vec<String> {
        self.copies(weight, encodings).iter().flat_map(Piece::conversions).collect()
    }

    fn scratch_bytes(&self, program: &Program) -> usize {
        let composes = self.attention == AttentionKind::Atb && program.spread.ranks > 1;
        super::recurrent::reserved_bytes(program, self)
            + super::adapters::bytes(program)
            + Shelf::scratch_bytes(program)
            + if composes { Composed::scratch_for(program, 0) } else { 0 }
    }

    fn sampler_bytes(&self, program: &Program) -> usize {
        Sampling::bytes_for(program)
    }

    fn shelf_bytes(&self, tower: &Tower) -> usize {
        Shelf::token_bytes(tower)
    }

    fn store_bytes(&self, store: Store) -> usize {
        match store {
            Store::Paged(heads) => 2 * heads.kv * heads.width * FLOAT_BYTES,
            Store::PerSequence(state @ State::Convolution { .. }) => state.numbers() * FLOAT_BYTES,
            Store::PerSequence(state @ State::Delta(_)) => state.numbers() * size_of::<f32>(),
        }
    }
}
