//! A model's two ends: the table in which tokens are looked up, and what is made of the last rows. Ranks share the
//! table and the head by tokens.

use jumar_devices::{Axis, GraphResult, LogitRows, Role, Split, ValueId, WeightId};

use crate::builder::Builder;
use crate::config::Config;

/// What a graph makes of its last rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// Logits, by a head of its own.
    OwnHead,
    /// Logits, with the table for a head.
    TiedHead,
    /// Nothing: the rows themselves are the result.
    Pooled,
}

pub(crate) struct Vocabulary {
    pub table: WeightId,
    shape: [usize; 2],
    ending: Ending,
}

impl Vocabulary {
    /// Declares the table, which is the module of that name.
    pub fn new(net: &mut Builder, module: &'static str, config: &Config, ending: Ending) -> Self {
        let role = if ending == Ending::TiedHead { Role::TiedTable } else { Role::Table };
        let shape = [config.vocab_size, config.hidden];
        Self { table: net.matrix(module, role, shape, by_tokens(shape)), shape, ending }
    }

    /// The result for the last rows `x`. A head of its own is the module of that name.
    pub fn logits_or_rows(&self, net: &mut Builder, module: &'static str, x: ValueId) -> GraphResult {
        let head = match self.ending {
            Ending::OwnHead => net.matrix(module, Role::Head, self.shape, by_tokens(self.shape)),
            Ending::TiedHead => self.table,
            Ending::Pooled => return GraphResult::Pooled(x),
        };
        GraphResult::Logits(LogitRows { value: net.matmul("logits", x, head, None), vocabulary: self.shape[0] })
    }
}

fn by_tokens([tokens, _]: [usize; 2]) -> Split {
    Split::Rows(Axis::Vocabulary(tokens))
}
