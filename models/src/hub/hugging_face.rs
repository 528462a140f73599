//! Hugging Face and its mirrors, with the cache of `huggingface_hub`: `blobs/` named by their tags,
//! `snapshots/COMMIT/` of links to them, and `refs/BRANCH` that names the commit. `.no_exist/COMMIT/` marks files that
//! a commit lacks, and `trees/COMMIT.json`, which that client writes when it downloads a whole model, lists them all.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use ring::digest::{SHA256, digest};
use serde_json::Value;

use super::download::{self, Download, hex, make_parent, unwritable};
use super::http::{Advice, Client, escape, header};
use super::retry::Retries;
use super::stream::Stream;
use super::{Hub, HubVariables, Snapshot, is_plain};
use crate::error::is_full;
use crate::{OpenOptions, Result, read_json, read_text};

pub(super) struct HuggingFace<'a> {
    variables: &'a HubVariables,
    model: &'a str,
    options: &'a OpenOptions,
    home: PathBuf,
    cache: PathBuf,
    /// The model's folder within the cache.
    name: String,
}

struct Commit<'a> {
    hub: &'a HuggingFace<'a>,
    client: Client<'a>,
    hash: String,
    names: Vec<String>,
}

/// The snapshot of a revision, if `repository` is a model's folder in such a cache.
pub(super) fn snapshot_within(repository: &Path, revision: Option<&str>) -> Option<PathBuf> {
    let revision = revision.unwrap_or("main");
    let commit = read_text(&repository.join("refs").join(revision)).unwrap_or_else(|_| revision.into());
    is_plain(commit.trim()).then(|| repository.join("snapshots").join(commit.trim())).filter(|path| path.is_dir())
}

fn commit_of(snapshot: &Path) -> &str {
    snapshot.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

impl<'a> HuggingFace<'a> {
    pub fn new(variables: &'a HubVariables, model: &'a str, options: &'a OpenOptions) -> Self {
        let caches = || variables.path(&["XDG_CACHE_HOME"]).unwrap_or_else(|| variables.home().join(".cache"));
        let home = variables.path(&["HF_HOME"]).unwrap_or_else(|| caches().join("huggingface"));
        let chosen =
            options.download_dir.clone().or_else(|| variables.path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]));
        let cache = chosen.unwrap_or_else(|| home.join("hub"));
        let name = format!("models--{}", model.replace('/', "--"));
        Self { variables, model, options, home, cache, name }
    }

    fn repository(&self) -> PathBuf {
        self.cache.join(&self.name)
    }

    fn revision(&self) -> &str {
        self.options.revision.as_deref().unwrap_or("main")
    }

    fn token(&self) -> Option<String> {
        let implicit = || {
            let file = self.variables.path(&["HF_TOKEN_PATH"]).unwrap_or_else(|| self.home.join("token"));
            let variable = self.variables.get(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]);
            variable.map(String::from).or_else(|| read_text(&file).ok())
        };
        let allowed = !self.variables.flag("HF_HUB_DISABLE_IMPLICIT_TOKEN");
        let token = self.options.token.clone().or_else(|| implicit().filter(|_| allowed))?;
        Some(token.trim().to_owned()).filter(|token| !token.is_empty())
    }
}

impl Hub for HuggingFace<'_> {
    fn cached(&self) -> Vec<PathBuf> {
        Vec::from_iter(snapshot_within(&self.repository(), Some(self.revision())))
    }

    fn absence_marks(&self, snapshot: &Path) -> PathBuf {
        self.repository().join(".no_exist").join(commit_of(snapshot))
    }

    fn stored_listing(&self, snapshot: &Path) -> Option<Vec<String>> {
        let tree: Value = read_json(&self.repository().join(format!("trees/{}.json", commit_of(snapshot)))).ok()?;
        let files = tree["files"].as_object().filter(|_| tree["format_version"] == 1)?;
        Some(files.keys().cloned().collect())
    }

    fn list(&self, cached: Option<&Path>, retries: Retries) -> Result<Box<dyn Snapshot + '_>> {
        let endpoint = self.variables.get(&["HF_ENDPOINT"]).unwrap_or("https://huggingface.co");
        let credentials = Vec::from_iter(self.token().map(|token| ("authorization", format!("Bearer {token}"))));
        let advice = Advice { endpoint_variable: "HF_ENDPOINT", token_variable: "HF_TOKEN" };
        let client = Client::new(self.variables, endpoint, credentials, advice)?;

        // The branch may have moved on, and files of two commits must not mix.
        let pinned = cached.map(commit_of);
        let revision = escape(pinned.unwrap_or(self.revision()));
        let info = client.json(&format!("/api/models/{}/revision/{revision}", self.model), self.model, retries)?;
        let hash = pinned.or(info["sha"].as_str()).filter(|hash| is_plain(hash));
        let hash = hash.ok_or_else(|| client.unexpected(self.model))?;
        let files = info["siblings"].as_array().ok_or_else(|| client.unexpected(self.model))?;
        let names = files.iter().filter_map(|file| file["rfilename"].as_str()).map(String::from).collect();
        Ok(Box::new(Commit { hub: self, client, hash: hash.into(), names }))
    }
}

impl Snapshot for Commit<'_> {
    fn names(&self) -> Vec<&str> {
        self.names.iter().map(String::as_str).collect()
    }

    fn fetch(&self, names: &[&str]) -> Result<PathBuf> {
        let repository = self.hub.repository();
        let folder = repository.join("snapshots").join(&self.hash);
        let missing = names.iter().filter(|name| !folder.join(name).is_file());
        let downloads = missing.map(|name| self.describe(name)).collect::<Result<Vec<_>>>()?;
        download::all(&self.client, self.hub.model, &downloads)?;
        for download in downloads.iter() {
            link(download, &folder)?;
        }
        if self.hub.revision() != self.hash {
            write_whole(&repository.join("refs").join(self.hub.revision()), &self.hash)?;
        }
        Ok(folder)
    }

    fn stream(&self, name: &str) -> Stream<'_> {
        Stream::new(&self.client, name, self.url_path(name))
    }
}

impl Commit<'_> {
    fn url_path(&self, name: &str) -> String {
        let path: Vec<_> = name.split('/').map(escape).collect();
        format!("/{}/resolve/{}/{}", self.hub.model, self.hash, path.join("/"))
    }

    /// Mirrors leave sizes and checksums out of the listing, but `huggingface_hub` makes them all send these headers.
    fn describe(&self, name: &str) -> Result<Download> {
        let url_path = self.url_path(name);
        let response = self.client.head(&url_path, &format!("{name} of {}", self.hub.model))?;
        let length = header(&response, "content-length").filter(|_| response.status().is_success());
        let size = header(&response, "x-linked-size").or(length).and_then(|size| size.parse().ok());
        let tag = header(&response, "x-linked-etag").or(header(&response, "etag"));
        let tag = tag.map(|tag| tag.trim_start_matches("W/").trim_matches('"')).filter(|tag| is_plain(tag));
        let untagged = || format!("untagged-{}", hex(digest(&SHA256, url_path.as_bytes()).as_ref()));
        let checksum = tag.map_or_else(untagged, String::from);
        Ok(Download {
            name: name.into(),
            size,
            target: self.hub.repository().join("blobs").join(&checksum),
            lock: self.hub.cache.join(".locks").join(&self.hub.name).join(format!("{checksum}.lock")),
            checksum,
            url_path,
        })
    }
}

/// Links a blob into a snapshot, by a relative path so that the cache can be moved.
fn link(download: &Download, snapshot: &Path) -> Result<()> {
    let path = snapshot.join(&download.name);
    let depth = Path::new(&download.name).components().count() + 1;
    make_parent(&path)?;
    if path.is_symlink() && !path.exists() {
        drop(fs::remove_file(&path));
    }
    match std::os::unix::fs::symlink(format!("{}blobs/{}", "../".repeat(depth), download.checksum), &path) {
        Ok(()) => Ok(()),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        Err(error) if is_full(&error) => Err(unwritable(&path, error)),
        // Without links on this file system, the blob itself moves in.
        Err(_) => fs::rename(&download.target, &path).map_err(|error| unwritable(&path, error)),
    }
}

/// Writes a small file so that no reader sees half of it.
fn write_whole(path: &Path, text: &str) -> Result<()> {
    if fs::read_to_string(path).is_ok_and(|present| present == text) {
        return Ok(());
    }
    make_parent(path)?;
    let draft = path.with_added_extension(format!("{}-{:?}", std::process::id(), std::thread::current().id()));
    let written = fs::write(&draft, text).and_then(|()| fs::rename(&draft, path));
    written.inspect_err(|_| drop(fs::remove_file(&draft))).map_err(|error| unwritable(path, error))
}
