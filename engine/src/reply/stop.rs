//! Finds stop strings in text as it arrives, and holds back only what may be the start of one.

use std::sync::Arc;

/// A request's stop strings, none of them empty, each with its Knuth-Morris-Pratt table.
#[derive(Debug, Default)]
pub(crate) struct StopStrings {
    patterns: Vec<Pattern>,
    /// Keeps the string that was found in the text.
    include: bool,
}

#[derive(Debug)]
struct Pattern {
    text: String,
    /// Entry `i` is the length of the longest proper prefix that is also a suffix of the first `i + 1` bytes.
    borders: Vec<u32>,
}

impl StopStrings {
    pub fn new(strings: Vec<String>, include: bool) -> Self {
        Self { patterns: strings.into_iter().map(Pattern::new).collect(), include }
    }

    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    /// The bytes that it holds.
    pub fn size(&self) -> usize {
        self.patterns.iter().map(|pattern| pattern.text.len() + size_of_val(&*pattern.borders)).sum()
    }
}

impl Pattern {
    fn new(text: String) -> Self {
        let mut pattern = Self { borders: vec![0; text.len()], text };
        for at in 1..pattern.text.len() {
            pattern.borders[at] = pattern.advance(pattern.borders[at - 1] as usize, pattern.text.as_bytes()[at]) as u32;
        }
        pattern
    }

    /// How many bytes match after `byte`, when `matched` did before it.
    fn advance(&self, mut matched: usize, byte: u8) -> usize {
        loop {
            match matched {
                _ if self.text.as_bytes().get(matched) == Some(&byte) => return matched + 1,
                0 => return 0,
                _ => matched = self.borders[matched - 1] as usize,
            }
        }
    }
}

/// One reply's search for its stop strings.
#[derive(Debug)]
pub(crate) struct StopMatcher {
    strings: Arc<StopStrings>,
    /// For each pattern, how many of its bytes the text ends with.
    matched: Vec<usize>,
    held: String,
}

impl StopMatcher {
    pub fn new(strings: Arc<StopStrings>) -> Self {
        Self { strings, matched: Vec::new(), held: String::new() }
    }

    /// Takes more text, and leaves in its place what can be released. If `armed`, it gives the stop string that ends
    /// first in the new text, and drops whatever follows.
    pub fn push(&mut self, text: &mut String, armed: bool) -> Option<&str> {
        let StopStrings { patterns, include } = &*self.strings;
        if patterns.is_empty() {
            return None;
        }
        self.matched.resize(patterns.len(), 0);
        let start = self.held.len();
        self.held += text;
        text.clear();
        for (end, byte) in (start + 1..).zip(self.held[start..].bytes()) {
            for (pattern, matched) in patterns.iter().zip(&mut self.matched) {
                *matched = pattern.advance(*matched, byte);
                if armed && *matched == pattern.text.len() {
                    *text += &self.held[..if *include { end } else { end - *matched }];
                    return Some(&pattern.text);
                }
            }
        }
        // A match begins where a pattern does, so it begins with a whole character.
        let released = self.held.len() - self.matched.iter().max().unwrap_or(&0);
        text.extend(self.held.drain(..released));
        None
    }

    /// Releases what is held, at the end of a reply in which no stop string was found.
    pub fn finish(&mut self, text: &mut String) {
        *text += &std::mem::take(&mut self.held);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_string_that_ends_first_stops_the_text_however_it_is_cut() {
        let mut rng = fastrand::Rng::with_seed(2);
        let mut word =
            |lengths| -> String { (0..rng.usize(lengths)).map(|_| ['a', 'b', '你', '佡'][rng.usize(..4)]).collect() };
        for case in 0..3000 {
            let text = word(0..30);
            let strings = vec![word(2..5), word(1..6)];
            let include = case % 2 == 0;
            let found = strings.iter().filter_map(|stop| Some((text.find(stop)? + stop.len(), stop)));
            let expected = match found.min_by_key(|&(end, _)| end) {
                Some((end, stop)) => (&text[..if include { end } else { end - stop.len() }], Some(stop.clone())),
                None => (&text[..], None),
            };

            let mut matcher = StopMatcher::new(Arc::new(StopStrings::new(strings.clone(), include)));
            let mut kept = String::new();
            let stop = text.chars().collect::<Vec<_>>().chunks(1 + case % 5).find_map(|chunk| {
                let mut piece = String::from_iter(chunk);
                let stop = matcher.push(&mut piece, true).map(str::to_owned);
                kept += &piece;
                stop
            });
            if stop.is_none() {
                matcher.finish(&mut kept);
            }
            assert_eq!((&kept[..], stop), expected, "{text} {strings:?}");
        }
    }

    #[test]
    fn a_match_is_passed_over_until_the_matcher_is_armed() {
        let mut matcher = StopMatcher::new(Arc::new(StopStrings::new(vec!["aa".into()], false)));
        let mut first = "xaa".to_owned();
        let mut second = "a".to_owned();
        assert_eq!(matcher.push(&mut first, false), None);
        assert_eq!(matcher.push(&mut second, true), Some("aa"));
        assert_eq!(first + &second, "xa");
    }
}
