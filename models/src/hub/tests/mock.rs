//! A hub on loopback that speaks both protocols and misbehaves on request.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;
use tempfile::TempDir;

use crate::hub::download::hex;
use crate::hub::{HubVariables, locate_in};
use crate::{OpenOptions, Result};

pub(super) const MODEL: &str = "owner/tiny-0.1";
pub(super) const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub(super) const WEIGHTS: &str = "model.safetensors";
pub(super) const TEMPLATES: [&str; 3] =
    ["generation_config.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"];

#[derive(Default)]
pub(super) struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    /// The head of every request, in lower case.
    pub requests: Vec<String>,
    /// Another server, which the weights are redirected to.
    pub store: Option<String>,
    /// The weights' connection breaks after this many bytes.
    pub cut_after: Option<usize>,
    /// The weights cannot be had beyond this offset.
    pub refuse_from: Option<usize>,
    pub ignores_ranges: bool,
    pub corrupts: bool,
    /// How many requests still get a 503.
    pub busy: usize,
    /// Raw answers for the next requests that hold these words, each used once.
    pub scripted: Vec<(&'static str, String)>,
    /// Requests get a 429 with this header, for half a second from the first of them.
    pub limit: Option<&'static str>,
    pub limited_since: Option<Instant>,
    /// The branch has moved on to another commit.
    pub moved_on: bool,
}

pub(super) struct Mock {
    pub address: String,
    state: Arc<Mutex<State>>,
    pub home: TempDir,
}

impl Mock {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let small = ["config.json", "tokenizer.json", "tokenizer_config.json", "README.md", "onnx/model.safetensors"];
        let mut files: BTreeMap<_, _> = small.map(|name| (name.to_owned(), name.as_bytes().to_vec())).into();
        files.insert(WEIGHTS.into(), (0..50_000u32).map(|at| (at % 251) as u8).collect());
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let shared = state.clone();
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| serve(stream, &shared)));
        Self { address, state, home: TempDir::new().unwrap() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn variables(&self, variables: &[(&str, &str)]) -> HubVariables {
        let home = self.home.path().to_str().unwrap();
        let usual = [("HOME", home), ("HF_ENDPOINT", &self.address), ("MODELSCOPE_ENDPOINT", &self.address)];
        HubVariables(usual.iter().chain(variables).map(|&(name, value)| (name.into(), value.into())).collect())
    }

    pub fn locate(&self, variables: &[(&str, &str)]) -> Result<PathBuf> {
        locate_in(&self.variables(variables), MODEL, &OpenOptions::default(), &|_| Ok(()))
    }

    /// Downloads, and demands the weights whole.
    #[track_caller]
    pub fn download(&self, variables: &[(&str, &str)]) -> PathBuf {
        let folder = self.locate(variables).unwrap();
        assert!(fs::read(folder.join(WEIGHTS)).unwrap() == self.state().files[WEIGHTS]);
        folder
    }

    #[track_caller]
    pub fn refusal(&self, variables: &[(&str, &str)], words: &str) {
        let error = self.locate(variables).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }

    pub fn requests(&self, words: &[&str]) -> usize {
        self.state().requests.iter().filter(|request| words.iter().all(|word| request.contains(word))).count()
    }

    pub fn repository(&self) -> PathBuf {
        self.home.path().join(".cache/huggingface/hub/models--owner--tiny-0.1")
    }

    /// Adds the files that another client might pass over.
    pub fn add_templates(&self) {
        self.state().files.extend(TEMPLATES.map(|name| (name.to_owned(), name.as_bytes().to_vec())));
    }

    pub fn script(&self, words: &'static str, head: &str) {
        self.state()
            .scripted
            .push((words, format!("HTTP/1.1 {head}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")));
    }

    pub fn partial_weights(&self) -> PathBuf {
        let blobs = self.repository().join("blobs");
        fs::create_dir_all(&blobs).unwrap();
        blobs.join(format!("{}.incomplete", sha256(&self.state().files[WEIGHTS])))
    }
}

pub(super) fn sha256(bytes: &[u8]) -> String {
    hex(digest(&SHA256, bytes).as_ref())
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) {
    let lines = BufReader::new(stream.try_clone().unwrap()).lines().map_while(Result::ok);
    let request = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
    state.lock().unwrap().requests.push(request.to_lowercase());
    // As a proxy, it is its own far end.
    if request.starts_with("CONNECT") {
        drop(stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n"));
        return serve(stream, state);
    }
    let mut state = state.lock().unwrap();
    if let Some(index) = state.scripted.iter().position(|(words, _)| request.contains(words)) {
        return drop(stream.write_all(state.scripted.remove(index).1.as_bytes()));
    }
    let (status, headers, body) = answer(&request, &mut state);
    let cut = state.cut_after.filter(|_| request.contains(WEIGHTS)).unwrap_or(usize::MAX);
    let sent = if request.starts_with("HEAD") { 0 } else { body.len().min(cut) };
    let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len());
    drop(stream.write_all(&[head.as_bytes(), &body[..sent]].concat()));
}

fn answer(request: &str, state: &mut State) -> (u16, String, Vec<u8>) {
    let plain = |status, body: serde_json::Value| (status, String::new(), body.to_string().into_bytes());
    let path = request.split(' ').nth(1).unwrap_or_default();
    if let Some(header) = state.limit
        && state.limited_since.get_or_insert_with(Instant::now).elapsed() < Duration::from_millis(500)
    {
        return (429, format!("{header}\r\n"), Vec::new());
    }
    let revision = path.split_once(&format!("/api/models/{MODEL}/revision/")).map(|(_, revision)| revision);
    if state.busy > 0 {
        state.busy -= 1;
        return plain(503, json!({}));
    } else if revision == Some("main") && state.moved_on {
        return plain(200, json!({"sha": "f".repeat(40), "siblings": []}));
    } else if matches!(revision, Some("main" | COMMIT)) {
        let siblings: Vec<_> = state.files.keys().map(|name| json!({"rfilename": name})).collect();
        return plain(200, json!({"sha": COMMIT, "siblings": siblings}));
    } else if path == format!("/api/v1/models/{MODEL}/repo/files?Revision=master&Recursive=True") {
        let entry = |(name, bytes): (_, &Vec<u8>)| json!({"Path": name, "Size": bytes.len(), "Sha256": sha256(bytes)});
        return plain(200, json!({"Code": 200, "Data": {"Files": state.files.iter().map(entry).collect::<Vec<_>>()}}));
    }

    let routes = [format!("/{MODEL}/resolve/{COMMIT}/"), format!("/{MODEL}/repo?Revision=master&FilePath=")];
    let name = routes.iter().find_map(|route| Some(path.split_once(route)?.1)).unwrap_or_default();
    let name = &*percent_encoding::percent_decode_str(name).decode_utf8_lossy();
    let Some(mut bytes) = state.files.get(name).cloned() else { return plain(404, json!({})) };
    if name != WEIGHTS {
        let object = [format!("blob {}\0", bytes.len()).as_bytes(), &bytes].concat();
        return (200, format!("etag: W/\"{}\"\r\n", hex(digest(&SHA1_FOR_LEGACY_USE_ONLY, &object).as_ref())), bytes);
    }
    let headers = format!("x-linked-etag: \"{}\"\r\nx-linked-size: {}\r\n", sha256(&bytes), bytes.len());
    if let Some(store) = &state.store {
        return (302, format!("{headers}location: {store}{path}\r\n"), Vec::new());
    }
    bytes[40_000] ^= u8::from(state.corrupts);
    let range = request.lines().find_map(|line| line.strip_prefix("range: bytes=")?.trim_end_matches('-').parse().ok());
    match range.filter(|_| !state.ignores_ranges) {
        Some(start) if state.refuse_from.is_some_and(|limit| start >= limit) => plain(500, json!({})),
        Some(start) => {
            let range = format!("content-range: bytes {start}-{}/{}\r\n", bytes.len() - 1, bytes.len());
            (206, range, bytes.split_off(start))
        }
        None => (200, headers, bytes),
    }
}

pub(super) const BOTH_HUBS: [&[(&str, &str)]; 2] = [&[], &[("VLLM_USE_MODELSCOPE", "True")]];
