//! The parts that families are made of. Each names its tensors within the scope that it is given, and says how ranks
//! share them.

mod attention;
mod delta_net;
mod experts;
mod mlp;
mod vocabulary;

pub(crate) use self::attention::Attention;
pub(crate) use self::delta_net::{DeltaNet, Projections};
pub(crate) use self::experts::Experts;
pub(crate) use self::mlp::Mlp;
pub(crate) use self::vocabulary::{Ending, Vocabulary};
