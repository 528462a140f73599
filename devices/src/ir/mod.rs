//! The vocabulary that models, the compiler and the back ends share. It is plain data, and knows no device.

mod axis;
mod graph;
mod ids;
mod op;
mod plan;
mod rope;
mod step;
mod store;
mod value;
mod weight;

pub use self::axis::*;
pub use self::graph::*;
pub use self::ids::*;
pub use self::op::*;
pub use self::plan::*;
pub use self::rope::*;
pub use self::step::*;
pub use self::store::*;
pub use self::value::*;
pub use self::weight::*;
