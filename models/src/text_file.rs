//! The files of a model folder, opened with errors that say what to do, and its text files as people save them.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use crate::error::At;
use crate::{Error, Result};

/// Several times the largest tokenizer or index in use.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// The text of a file in UTF-8 or, by its byte order mark, UTF-16. The mark is dropped, and every line ends in `\n`.
fn decode_text(bytes: &[u8]) -> Option<String> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    (!malformed).then(|| text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Reads a text file, whichever system's encoding and line ends it has. An error names the file.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    open(path)?.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes).at(path)?;
    if bytes.len() as u64 > MAX_TEXT_BYTES {
        let limit = MAX_TEXT_BYTES >> 20;
        return Err(Error::at(path, format_args!("is larger than {limit} MiB; is it the right file?")));
    }
    refuse_lfs_pointer(path, &bytes)?;
    decode_text(&bytes).ok_or_else(|| Error::at(path, "is not text in UTF-8; save or download it again"))
}

/// Opens a regular file. Opening a pipe would wait for ever.
pub(crate) fn open(path: &Path) -> Result<File> {
    match path.metadata() {
        Ok(metadata) if metadata.is_file() => File::open(path).at(path),
        Ok(_) => Err(Error::at(path, "is not a regular file")),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::at(path, error)),
        Err(_) if path.is_symlink() => Err(Error::at(path, "is a link whose target is missing; copy with `cp -L`")),
        Err(_) => Err(Error::at(path, "is missing; check the folder, or download the model again")),
    }
}

/// Fails if `start`, the first bytes of a file, are what Git leaves in place of a file that it did not fetch.
pub(crate) fn refuse_lfs_pointer(path: &Path, start: &[u8]) -> Result<()> {
    if start.starts_with(b"version https://git-lfs") {
        return Err(Error::at(path, "is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder"));
    }
    Ok(())
}
