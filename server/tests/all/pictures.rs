//! Pictures over HTTP and in the terminal.

use std::io::{Read, Write};
use std::net::TcpListener;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use jumar_tests::fixtures;
use serde_json::{Value, json};

use crate::support::*;

fn seeing(flags: &str) -> Server {
    let mut command = serve(fixtures::path("vision/qwen3.5"), flags);
    Server::start(command.arg("--tokenizer").arg(fixtures::path("pictures")))
}

fn file(name: &str) -> Vec<u8> {
    std::fs::read(fixtures::path("pictures").join(name)).unwrap()
}

fn base64(name: &str) -> String {
    BASE64_STANDARD.encode(file(name))
}

fn data_url(name: &str) -> String {
    format!("data:image/png;base64,{}", base64(name))
}

fn asking(part: Value) -> Value {
    let content = json!([{"type": "text", "text": "Look."}, part, {"type": "text", "text": "Well?"}]);
    json!({"model": "m", "messages": [{"role": "user", "content": content}], "max_tokens": 6, "temperature": 0})
}

fn at(url: impl Into<String>) -> Value {
    asking(json!({"type": "image_url", "image_url": {"url": url.into()}}))
}

fn scores(server: &Server, body: Value) -> Value {
    server.post(CHAT, with(body, json!({"logprobs": true}))).json()["choices"][0]["logprobs"].take()
}

#[track_caller]
fn assert_refused(server: &Server, body: Value, reason: &str) {
    let answer = server.post(CHAT, body);
    let status = answer.status;
    let text = answer.text();
    assert!(status == 400 && text.contains(reason), "{status}: {text}");
}

#[test]
fn every_spelling_of_a_picture_gives_the_same_reply_in_every_dialect() {
    let folder = fixtures::path("pictures").canonicalize().unwrap();
    let server = seeing(&format!("--allowed-local-media-path {}", folder.display()));
    let url = data_url("wide.png");
    let block =
        json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": base64("wide.png")}});
    let expected = scores(&server, at(&url));
    assert_ne!(scores(&server, at(data_url("rgb.png"))), expected);
    for part in [
        json!({"image_url": format!("file://{}/wide.png", folder.display())}),
        json!({"type": "input_image", "image_url": url, "detail": "auto"}),
        json!({"type": "image", "image": url}),
        json!({"type": "image", "data": base64("wide.png"), "mimeType": "image/png"}),
        json!({"type": "image", "source": {"type": "url", "url": url}}),
        block.clone(),
    ] {
        assert_eq!(scores(&server, asking(part)), expected);
    }

    let chat = server.post(CHAT, at(&url)).json();
    let tokens = &chat["usage"]["prompt_tokens"];
    let input = asking(json!({"type": "input_image", "image_url": url}))["messages"].take();
    let response = server.post("/v1/responses", json!({"input": input, "max_output_tokens": 1})).json();
    assert_eq!(&response["usage"]["input_tokens"], tokens);
    assert_eq!(&server.post("/tokenize", at(&url)).json()["count"], tokens);
    assert_eq!(&server.post("/v1/messages/count_tokens", asking(block.clone())).json()["input_tokens"], tokens);
    assert_eq!(
        server.post("/v1/messages", asking(block)).json()["content"][0]["text"],
        chat["choices"][0]["message"]["content"]
    );
    assert_eq!(server.get("/v1/models").json()["data"][0]["input_modalities"], json!(["text", "image", "video"]));
}

#[test]
fn a_tools_result_may_be_a_picture_in_every_dialect() {
    let server = seeing("");
    let encoded = || {
        server.get("/metrics").text().lines().find_map(|line| {
            line.strip_prefix("jumar:pictures_encoded_total")?.rsplit(' ').next()?.parse::<usize>().ok()
        })
    };
    let part = |name| json!([{"type": "image", "source": {"type": "base64", "data": base64(name)}}]);
    let chat =
        json!({"messages": [{"role": "tool", "tool_call_id": "a", "content": part("rgb.png")}], "max_tokens": 1});
    let result = json!({"type": "tool_result", "tool_use_id": "a", "content": part("grey.png")});
    let messages = json!({"model": "m", "messages": [{"role": "user", "content": [result]}], "max_tokens": 1});
    let output = json!([{"type": "input_image", "image_url": data_url("bits.png")}]);
    let responses =
        json!({"input": [{"type": "function_call_output", "call_id": "a", "output": output}], "max_output_tokens": 1});
    for (count, (path, body)) in (1..).zip([(CHAT, chat), ("/v1/messages", messages), ("/v1/responses", responses)]) {
        server.post(path, body).json();
        assert_eq!(encoded(), Some(count), "{path}");
    }
}

#[test]
fn an_error_and_a_title_keep_their_own_lines_beside_a_picture() {
    let server = seeing("");
    let picture = json!({"type": "image", "source": {"type": "base64", "data": base64("rgb.png")}});
    let count = |is_error: bool, first: Value| {
        let result = json!({"type": "tool_result", "is_error": is_error, "content": [first, picture]});
        server.post("/v1/messages/count_tokens", json!({"messages": [{"role": "user", "content": [result]}]})).json()
    };
    let document = json!({"type": "document", "title": "Log", "source": {"type": "text", "data": "lost"}});
    assert_eq!(count(true, document), count(false, json!({"type": "text", "text": "Error:\nLog\nlost"})));
}

#[test]
fn a_video_is_a_list_of_frames_with_their_times() {
    let server = seeing(r#"--media-io-kwargs {"video":{"fps":0.5}} --limit-mm-per-prompt image=0,video=1"#);
    let times = |body: Value| -> Vec<String> {
        let tokens = server.post("/tokenize", body).json()["tokens"].take();
        let text = server.post("/detokenize", json!({"tokens": tokens})).json()["prompt"].take();
        text.as_str().unwrap().split('<').filter_map(|rest| rest.strip_suffix(" seconds>")).map(String::from).collect()
    };
    let names = ["baseline.jpg", "grey.jpg", "cmyk.jpg"];
    let listed = asking(json!({"type": "video", "video": names.map(data_url)}));
    let url = format!("data:video/jpeg;base64,{}", names.map(base64).join(","));
    let joined = asking(json!({"type": "video_url", "video_url": {"url": url}}));
    assert_eq!(scores(&server, listed.clone()), scores(&server, joined.clone()));
    assert_eq!(times(listed), ["1.0", "4.0"]);
    let picked = json!({"media_io_kwargs": {"image": null, "video": {"fps": 10, "frames_indices": [0, 30, 95], "duration": 10}}});
    assert_eq!(times(with(joined.clone(), picked)), ["1.5", "9.5"]);

    assert_refused(&server, with(joined, json!({"media_io_kwargs": {"video": {"backend": "a"}}})), "video.backend");
    assert_refused(
        &server,
        asking(json!({"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}})),
        "video file",
    );
    assert_refused(&server, at(data_url("rgb.png")), "the limit is 0 (--limit-mm-per-prompt)");
}

#[test]
fn others_are_served_while_more_requests_than_there_are_threads_wait_for_their_downloads() {
    const WAITING: usize = 40;
    let server = seeing("--allowed-media-domains 127.0.0.1 --media-timeout 120");
    let mock = TcpListener::bind("127.0.0.1:0").unwrap();
    mock.set_nonblocking(true).unwrap();
    // Large enough to be one of the bodies that take turns.
    let body = with(at(format!("http://{}/a.png", mock.local_addr().unwrap())), json!({"user": "u".repeat(300_000)}));
    std::thread::scope(|scope| {
        let clients: Vec<_> = (0..WAITING).map(|_| scope.spawn(|| server.post(CHAT, body.clone()).status)).collect();
        let stalled: Vec<_> = (0..WAITING).map(|_| wait_for("a download", || mock.accept().ok()).0).collect();
        server.post(CHAT, at(data_url("wide.png"))).json();
        server.post(COMPLETIONS, json!({"prompt": "a", "max_tokens": 1, "user": "u".repeat(300_000)})).json();
        for mut stream in stalled {
            assert_ne!(stream.read(&mut [0; 4096]).unwrap(), 0);
            stream.write_all(&[b"HTTP/1.1 200 OK\r\n\r\n".to_vec(), file("rgb.png")].concat()).unwrap();
        }
        assert!(clients.into_iter().all(|client| client.join().unwrap() == 200));
    });
}

#[test]
fn the_terminal_gives_the_engine_the_file_that_is_named() {
    let chat = |name: &str| {
        let mut command = jumar();
        command.arg("chat").arg(fixtures::path("vision/qwen3.5")).arg("--tokenizer").arg(fixtures::path("pictures"));
        command.args("--device cpu --threads 1 --max-tokens 2 --quick Look --picture".split(' '));
        command.arg(fixtures::path("pictures").join(name));
        command
    };
    assert!(chat("rgb.png").output().unwrap().status.success());
    assert!(refusal(&mut chat("tokenizer.json")).contains("picture 1 in `messages` is not in PNG"));
    assert!(refusal(&mut chat("none.png")).contains("cannot be read"));
}
