//! Numbers that must not be mistaken for one another.

/// An entry of the model's vocabulary.
pub type TokenId = u32;

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        pub struct $name(pub u32);

        impl $name {
            /// The id of the entry at `index`.
            pub fn new(index: usize) -> Self {
                Self(u32::try_from(index).expect("ids fit 32 bits"))
            }

            /// Where the entry stands in its table.
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }
    )*};
}

ids! {
    /// An entry of [`Graph::values`](crate::Graph::values) or [`Plan::values`](crate::Plan::values).
    ValueId,
    /// An entry of [`Graph::weights`](crate::Graph::weights) or [`Program::weights`](crate::Program::weights).
    WeightId,
    /// An entry of [`Graph::stores`](crate::Graph::stores) or [`Program::stores`](crate::Program::stores).
    StoreId,
    /// An entry of [`Program::carries`](crate::Program::carries).
    CarryId,
    /// An entry of [`Program::plans`](crate::Program::plans).
    PlanId,
    /// An entry of [`Plan::segments`](crate::Plan::segments).
    SegmentId,
    /// An event of a plan. It is recorded once in every step.
    EventId,
    /// A block of the KV pool: the same tokens' keys and values, in every paged store.
    BlockId,
    /// A slot of the state pool: one sequence's state at one position, in every per-sequence store.
    SlotId,
    /// One of the [`Samplers`](crate::sampling::Samplers) of a device. A sequence has one while it runs.
    SamplerId,
}
