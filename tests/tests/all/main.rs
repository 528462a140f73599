//! The tests that span crates, in one binary so that it is linked once.

mod api;
mod ascend;
mod drafts;
mod matrix;
mod models;
