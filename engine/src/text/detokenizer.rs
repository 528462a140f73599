//! Bytes into text as they arrive. However they are cut, the text is that of [`String::from_utf8_lossy`].

/// Holds the first bytes of a character until the rest come.
#[derive(Debug, Default)]
pub(crate) struct Detokenizer {
    pending: Vec<u8>,
}

impl Detokenizer {
    pub fn push(&mut self, bytes: &[u8], text: &mut String) {
        self.pending.extend_from_slice(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.pending.len() - if unfinished { tail.len() } else { 0 };
        text.push_str(&String::from_utf8_lossy(&self.pending[..whole]));
        self.pending.drain(..whole);
    }

    pub fn finish(&mut self, text: &mut String) {
        text.push_str(&String::from_utf8_lossy(&std::mem::take(&mut self.pending)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_cutting_of_any_bytes_gives_the_same_text() {
        let mut rng = fastrand::Rng::with_seed(1);
        let source = "a你👩é".as_bytes();
        for _ in 0..2000 {
            let pieces: Vec<&[u8]> = (0..6).map(|_| &source[rng.usize(..5)..rng.usize(5..=10)]).collect();
            let mut detokenizer = Detokenizer::default();
            let mut text = String::new();
            for chunk in pieces.concat().chunks(rng.usize(1..5)) {
                detokenizer.push(chunk, &mut text);
            }
            detokenizer.finish(&mut text);
            assert_eq!(text, String::from_utf8_lossy(&pieces.concat()));
        }
    }
}
