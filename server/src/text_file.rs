//! Reads the text files that flags name.

use std::path::Path;

/// Reads UTF-8 or, as PowerShell writes it, UTF-16 with a byte order mark. Every line comes to end in `\n` alone.
pub fn read(path: &Path) -> Result<String, String> {
    let bytes = std::fs::read(path).map_err(|error| error.to_string())?;
    let wide = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    let text = match bytes.as_slice() {
        [0xFF, 0xFE, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    };
    Ok(text.ok_or("the file is not UTF-8 text; save it as UTF-8")?.replace("\r\n", "\n").replace('\r', "\n"))
}
