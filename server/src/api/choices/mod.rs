//! What chats and completions share: their replies are lists of choices, in one kind of envelope.

mod delivery;
mod envelope;

pub(super) use delivery::Delivery;
pub(super) use envelope::Envelope;
