//! A reply has the same parts whether it comes in the tokenizer's tokens or a byte at a time.
#![no_main]

use std::sync::LazyLock;

use jumar::internals::read_reply;
use jumar::{Chat, Message, Prepared, Request, TokenId, Tool};
use jumar_fuzz::{engine, spell};
use serde_json::json;

const WORDS: &str = r#"<think> </think> <tool_call> </tool_call> <function=f> </function> <parameter=s> <parameter=n> </parameter> {"name":"f", "name": "arguments": [f(s= ''' \x <|python_tag|> 北"#;

static REQUESTS: LazyLock<[Prepared; 5]> = LazyLock::new(|| {
    let schema = json!({"properties": {"s": {"type": "string"}, "n": {"type": ["integer", "string"]}}});
    ["a", "<think>", "<function=", "ipython", "func_name1("].map(|sign| {
        let mut chat = Chat::new([Message::user("")]).tool(Tool::new("f").parameters(schema.clone()));
        chat.template = Some(format!("{{{{ tools }}}}{sign}"));
        engine().prepare(Request::new(chat).stop("北北a")).expect("a valid request")
    })
});

static BYTE_TOKENS: LazyLock<[TokenId; 256]> = LazyLock::new(|| {
    std::array::from_fn(|byte| (0..).find(|&id| engine().tokenizer().bytes(id) == [byte as u8]).expect("a token"))
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = spell(bytes, &WORDS.split(' ').collect::<Vec<_>>());
    let tokens = engine().tokenizer().encode(&text, false).expect("any text has tokens");
    if tokens.iter().any(|&token| engine().tokenizer().is_special(token)) {
        return;
    }
    let single: Vec<TokenId> = text.bytes().map(|byte| BYTE_TOKENS[usize::from(byte)]).collect();
    for request in &*REQUESTS {
        let [usual, cut] = [&tokens, &single].map(|tokens| read_reply(request, tokens).expect("no call is streamed"));
        // The limit on tokens may have cut the last call.
        for call in usual.tool_calls.iter().rev().skip(1) {
            assert!(serde_json::from_str::<&serde_json::value::RawValue>(&call.arguments).is_ok(), "{call:?}");
        }
        assert_eq!((usual.reasoning, usual.text, usual.tool_calls), (cut.reasoning, cut.text, cut.tool_calls));
    }
});
