//! What a schema is read as, and which replies its check lets pass. `grammar` has the tests of what is enforced.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::*;

/// Why a reply does not fit a schema, or nothing.
fn miss(schema: &Value, reply: &Value) -> String {
    miss_within(Duration::MAX, schema, reply)
}

fn miss_within(patience: Duration, schema: &Value, reply: &Value) -> String {
    let (schema, fault) = Schema::read(schema);
    assert_eq!(fault, None);
    let mut checker = Checker::start(Arc::new(Check::new(&schema, patience))).unwrap();
    checker.submit(reply.to_string());
    pollster::block_on(poll_fn(|context| checker.poll_verdict(context))).err().unwrap_or_default()
}

#[test]
fn a_miss_names_its_keyword_in_every_dialect() {
    let either = json!([{"required": ["a"]}, {"required": ["b"]}]);
    for (schema, good, bad, keyword) in [
        (json!({"oneOf": either}), json!({"a": 1}), json!({"a": 1, "b": 2}), "oneOf"),
        (json!({"uniqueItems": true}), json!([1, 2]), json!([1, 1]), "uniqueItems"),
        (json!({"pattern": r"^(?!\.)[\w-.]+\b\Z"}), json!("a-b"), json!(".a"), "pattern"),
        (json!({"pattern": r"^(a|b)\1$"}), json!("aa"), json!("ab"), "pattern"),
        (json!({"format": "date"}), json!("2024-02-29"), json!("2023-02-29"), "format"),
        (
            json!({"type": "STRING", "format": "path", "nullable": true, "maxLength": "2"}),
            json!(null),
            json!("abc"),
            "anyOf",
        ),
        (json!({"type": "dict", "properties": [], "required": null}), json!({}), json!([]), "type"),
        (json!({"minimum": 1, "exclusiveMinimum": true}), json!(2), json!(1), "exclusiveMinimum"),
        (json!({"maximum": i64::MAX}), json!(i64::MAX), json!(u64::MAX), "maximum"),
        (json!({"items": [{"const": null}, {"$ref": "#/items/0"}]}), json!([null, null, 1]), json!([null, 1]), "const"),
        (json!({"pattern": "^a{,2}$"}), json!("aa"), json!("aaa"), "pattern"),
        (json!({"dependencies": {"a": ["b"]}, "allOf": [{}]}), json!({"a": 1, "b": 1}), json!({"a": 1}), "required"),
        (json!({"$ref": "#n", "definitions": {"x": {"$anchor": "n", "type": "null"}}}), json!(null), json!(1), "type"),
        (json!({"$ref": "#/$defs/a%20b~1", "$defs": {"a b/": {"not": {"const": 1}}}}), json!(2), json!(1), "not"),
        (json!({"items": {"$ref": "#"}, "type": "array"}), json!([[[]]]), json!([[1]]), "type"),
    ] {
        assert_eq!(miss(&schema, &good), "", "{schema}");
        let said = miss(&schema, &bad);
        assert!(said.contains(&format!("`{keyword}`")), "{schema}: {said}");
    }
}

#[test]
fn a_keyword_at_fault_is_named_and_left_out() {
    for (keyword, value) in
        [("$ref", "https://example.com/a.json"), ("$ref", "#/nowhere"), ("type", "text"), ("minItems", "many")]
    {
        let (schema, fault) = Schema::read(&json!({keyword: value, "title": "only a remark"}));
        assert!(fault.unwrap().starts_with(&format!("`{keyword}`")));
        assert_eq!(schema.into_document(), json!({}));
    }
}

#[test]
fn a_check_ends_whatever_its_references_do() {
    let level = |n: usize| (format!("d{n}"), json!({"allOf": vec![json!({"$ref": format!("#/$defs/d{}", n + 1)}); 2]}));
    let definitions: Value = (0..60).map(level).chain([("d60".into(), json!({"minimum": 0}))]).collect();
    let doubling = json!({"$ref": "#/$defs/d0", "$defs": definitions});
    assert_eq!(miss(&doubling, &json!(1)), "");
    assert!(miss_within(Duration::ZERO, &doubling, &json!(1)).contains("too long"));
}

#[test]
fn assertions_leave_a_pattern_that_allows_more_and_never_less() {
    for (given, enforced) in [
        (r"^\bword\b$", &["^word$"][..]),
        (r"^(?=.*\d)(?!a).{8,}$", &[r"^(?:.*\d)", "^.{8,}$"]),
        (r"^(?=a)a|b", &["^a|b"]),
        (r"^[(?=]\(?=(?<!(a))x", &[r"^[(?=]\(?=x"]),
        (r"^(a)\1$", &[]),
    ] {
        assert_eq!(pattern::enforceable(given), enforced);
    }
}

#[test]
fn patterns_that_are_too_large_together_are_refused() {
    let case = |number| json!({"pattern": format!(r"^\p{{L}}{{20}}{number}$")});
    let schema = |count| Schema::read(&json!({"anyOf": Value::from_iter((0..count).map(case))})).0;
    assert_eq!(Check::verify(&schema(1)), Ok(()));
    assert!(Check::verify(&schema(1000)).unwrap_err().contains("too large"));
}
