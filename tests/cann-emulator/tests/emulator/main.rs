//! Drives the emulator through its C interface, as a back end does: its numbers are right, and each mistake that it
//! exists to catch is an error.

/// Runs both phases of an operator on `rig`'s stream, or on the one given.
macro_rules! launch {
    ($rig:expr, $first:ident, $second:ident, $($argument:expr),+) => {
        launch!($rig, on $rig.stream, $first, $second, $($argument),+)
    };
    ($rig:expr, on $stream:expr, $first:ident, $second:ident, $($argument:expr),+) => {
        $rig.launch($stream, $second, |size, executor| $first($($argument),+, size, executor))
    };
}

mod atb;
mod attention;
mod collectives;
mod delta_rule;
mod experts;
mod general;
mod graphs;
mod narrow;
mod operators;
mod ranking;
mod releases;
mod rig;
mod streams;
