//! Text into tokens and back: the tokenizer and the chat template, as transformers reads and runs them.

mod detokenizer;
mod files;
mod python;
mod template;
mod tokenizer;
mod vocabulary;

pub(crate) use detokenizer::Detokenizer;
pub(crate) use files::TokenizerFiles;
pub(crate) use template::{ChatTemplates, Rendered};
pub use tokenizer::Tokenizer;
