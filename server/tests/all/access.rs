//! Keys, CORS and the page.

use jumar_tests::fixtures;
use serde_json::json;

use crate::support::{CHAT, COMPLETIONS, Server, read_all, refusal, serve};

#[test]
fn a_key_guards_every_route_that_tokenises_or_generates() {
    let server = Server::fixture("qwen3", "--api-key first second");
    let body = json!({"prompt": "a", "messages": [{"role": "user", "content": "a"}], "tokens": [1], "max_tokens": 1})
        .to_string();
    let posts =
        [CHAT, COMPLETIONS, "/v1/completions/?a", "/tokenize", "/detokenize"].map(|path| ("POST", path, body.as_str()));
    for (method, path, body) in posts.into_iter().chain([("GET", "/v1/models", ""), ("GET", "/tokenizer_info", "")]) {
        let status = |authorization| server.send(method, path, &[("authorization", authorization)], body).status;
        assert_eq!(["Bearer first", "bearer second"].map(status), [200; 2], "{path}");
        assert_eq!(
            ["", "Bearer ", "Bearer firs", "Bearer firstt", "Basic first", "first"].map(status),
            [401; 6],
            "{path}"
        );
    }
    assert_eq!(server.get("/v1/models").text(), r#"{"error":"Unauthorized"}"#);
    assert_eq!(["/health", "/metrics", "/version", "/"].map(|path| server.get(path).status), [200; 4]);
    assert!(!server.process.log().contains("second"));
}

#[test]
fn vllms_variable_sets_the_key() {
    let server = Server::start(serve(fixtures::path("qwen3"), "").env("VLLM_API_KEY", "secret"));
    assert_eq!(server.get("/v1/models").status, 401);
    assert_eq!(server.send("GET", "/v1/models", &[("authorization", "Bearer secret")], "").status, 200);
}

#[test]
fn an_empty_variable_does_not_open_the_server() {
    for key in ["", " \r"] {
        assert!(refusal(serve(fixtures::path("qwen3"), "").env("VLLM_API_KEY", key)).contains("VLLM_API_KEY"));
    }
}

#[test]
fn a_foreign_page_reaches_no_route_and_is_told_of_the_flag() {
    let server = Server::fixture("qwen3", "");
    let body = json!({"prompt": "a", "max_tokens": 1}).to_string();
    for (method, path, body) in [("POST", COMPLETIONS, body.as_str()), ("OPTIONS", CHAT, ""), ("GET", "/metrics", "")] {
        for (header, flag) in
            [(("origin", "https://a.example"), "--allowed-origins"), (("host", "a.example"), "--allowed-hosts")]
        {
            let answer = server.send(method, path, &[header], body);
            assert!(!answer.headers.contains_key("access-control-allow-origin"));
            assert!(answer.error(403)["message"].as_str().unwrap().contains(flag));
        }
    }
    assert_eq!(server.metric("prompt_tokens_total"), 0.0);
    let local = server.send("POST", COMPLETIONS, &[("origin", "http://localhost:3000")], &body);
    assert_eq!(local.headers["access-control-allow-origin"], "http://localhost:3000");
    local.json();
}

#[test]
fn cors_lets_in_all_origins_or_the_listed_ones() {
    let preflight = |server: &Server, origin| {
        let asking = [
            ("origin", origin),
            ("access-control-request-method", "POST"),
            ("access-control-request-headers", "authorization"),
        ];
        server.send("OPTIONS", CHAT, &asking, "").headers
    };
    let open = Server::fixture("qwen3", "--api-key secret --allowed-origins *");
    let headers = preflight(&open, "https://a.example");
    assert_eq!(
        [&headers["access-control-allow-origin"], &headers["access-control-allow-headers"]],
        ["*", "authorization"]
    );
    let refused = open.send("GET", "/v1/models", &[("origin", "https://a.example")], "");
    assert_eq!(refused.headers["access-control-allow-origin"], "*", "a page can read why it was refused");

    let closed = Server::fixture("qwen3", r#"--allowed-origins ["https://a.example"] --allow-credentials"#);
    let headers = preflight(&closed, "https://a.example");
    assert_eq!(
        [&headers["access-control-allow-origin"], &headers["access-control-allow-credentials"]],
        ["https://a.example", "true"]
    );
    assert!(!preflight(&closed, "https://a.example.org").contains_key("access-control-allow-origin"));
    let form =
        "POST /v1/completions HTTP/1.0\r\nContent-Type: text/plain\r\nContent-Length: 14\r\n\r\n{\"prompt\":\"a\"}";
    assert!(
        read_all(closed.raw(form)).contains("Content-Type: application/json"),
        "a form, which needs no preflight, is refused"
    );
}

#[test]
fn the_page_is_served_unless_it_is_turned_off() {
    let server = Server::fixture("qwen3", "");
    let page = server.get("/");
    assert!(page.headers["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'"));
    let text = page.text();
    let files: Vec<_> = text.split('"').filter(|piece| piece.starts_with("ui/")).collect();
    assert_eq!(files.iter().map(|file| server.get(&format!("/{file}")).status).collect::<Vec<_>>(), [200; 3]);

    let bare = Server::fixture("qwen3", "--no-ui");
    assert_eq!(["/", "/ui/chat.js"].map(|path| bare.get(path).status), [404; 2]);
}
