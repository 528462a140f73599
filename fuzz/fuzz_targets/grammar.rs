//! A GBNF grammar is compiled or refused.
#![no_main]

use jumar::{Format, Request};
use jumar_fuzz::{engine, spell};

const WORDS: [&str; 9] = ["root ::= ", "\nx ::= ", " x ", "\"a\"", "[^a-z]", "{1,3}", "\\x41", "\\u5317", "北"];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    drop(engine().prepare(Request::new("a").format(Format::Grammar(spell(bytes, &WORDS)))));
});
