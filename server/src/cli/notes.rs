//! What the log says about a launch line.

/// Lines for the log about a launch line.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Notes {
    /// Settings that became one of ours.
    pub translations: Vec<String>,
    /// Settings that do nothing, or not what they do in vLLM.
    pub warnings: Vec<String>,
}
