//! What each slot of a per-sequence store holds.

use jumar_devices::{Save, SlotId, Step};

use crate::model::{Digest, recall};

/// One per-sequence store.
#[derive(Clone)]
pub struct States(pub Vec<Option<State>>);

#[derive(Clone, Copy)]
pub struct State {
    digest: Digest,
    /// How many tokens it has taken in.
    position: usize,
}

impl States {
    pub fn new(slots: usize) -> Self {
        Self(vec![None; slots])
    }

    pub fn holds(&self, slot: SlotId, position: usize) -> bool {
        self.0[slot.index()].is_some_and(|state| state.position == position)
    }

    /// Mixes each row with its sequence's state, and saves the states that the step asks for.
    pub fn advance(&mut self, step: &Step, rows: &[Digest]) -> Vec<Digest> {
        let mut recalled = rows.to_vec();
        for span in &step.spans {
            let mut digest = span.state.from.map_or(0, |slot| {
                assert!(self.holds(slot, span.position), "{slot:?} has no state of position {}", span.position);
                self.0[slot.index()].map_or(0, |state| state.digest)
            });
            for (taken, row) in (1..).zip(span.rows.clone()) {
                recalled[row] = recall(&mut digest, rows[row]);
                if let Some(save) = span.state.saves.iter().find(|save| save.rows == taken) {
                    self.0[save.slot.index()] = Some(State { digest, position: span.position + taken });
                }
            }
        }
        recalled
    }
}

/// Refuses what [`SpanState`](jumar_devices::SpanState) forbids.
pub fn check_step(step: &Step) {
    let saves = || step.spans.iter().flat_map(|span| &span.state.saves);
    for (index, span) in step.spans.iter().enumerate() {
        assert_eq!(span.state.from.is_some(), span.position > 0, "only position 0 starts from no slot");
        assert!(span.state.saves.is_sorted_by(|one, next| one.rows < next.rows), "saves are out of order");
        for &Save { rows, slot } in &span.state.saves {
            assert!((1..=span.rows.len()).contains(&rows), "a save lies outside its span");
            assert_eq!(saves().filter(|other| other.slot == slot).count(), 1, "{slot:?} is saved to twice");
            let mut readers = step.spans.iter().enumerate().filter(|(_, other)| other.state.from == Some(slot));
            assert!(readers.all(|(reader, _)| reader == index), "{slot:?} is saved to while another span reads it");
        }
    }
}
