//! The vocabulary that models, the compiler and the back ends share. It is plain data, and knows no device.

mod graph;
mod ids;
mod op;
mod plan;
mod step;
mod weight;

pub use self::graph::*;
pub use self::ids::*;
pub use self::op::*;
pub use self::plan::*;
pub use self::step::*;
pub use self::weight::*;
