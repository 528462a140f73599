//! What the log says about a launch line.

/// Lines for the log about a launch line.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Notes {
    /// Settings that became one of ours.
    pub translations: Vec<String>,
    /// Settings that do nothing, or not what they do in vLLM.
    pub warnings: Vec<String>,
}

/// Adds to `notes` that each flag which is paired with true has no effect, for this `reason`.
pub fn note_idle<const N: usize>(flags: [(&str, bool); N], reason: &str, notes: &mut Vec<String>) {
    for (flag, _) in flags.into_iter().filter(|&(_, is_idle)| is_idle) {
        notes.push(format!("{flag} has no effect here: {reason}"));
    }
}
