//! Text into tokens and back: the tokenizer and the chat template, as transformers reads and runs them.

mod assembly;
mod class;
mod detokenizer;
mod files;
mod gguf;
mod history;
mod marks;
mod python;
mod special_tokens;
mod template;
mod tokenizer;
mod vocabulary;

pub(crate) use detokenizer::Detokenizer;
pub(crate) use files::TokenizerFiles;
pub(crate) use marks::{Markup, Pad};
pub(crate) use template::{ChatTemplates, Rendered};
pub use tokenizer::Tokenizer;

/// Work on a whole vocabulary frees a million small strings, whose pages glibc would otherwise keep.
pub(crate) fn return_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: the call has no preconditions, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
