//! Hugging Face and its mirrors, with the cache of `huggingface_hub`: `blobs/` named by their tags,
//! `snapshots/COMMIT/` of links to them, and `refs/BRANCH` that names the commit.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use ring::digest::{SHA256, digest};

use super::download::{self, Download, hex, make_parent, unwritable};
use super::http::{Advice, Client, escape, header};
use super::{Environment, Hub, Snapshot, is_plain};
use crate::error::is_full;
use crate::{OpenOptions, Result, read_text};

pub(super) struct HuggingFace<'a> {
    environment: &'a Environment,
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

impl<'a> HuggingFace<'a> {
    pub fn new(environment: &'a Environment, model: &'a str, options: &'a OpenOptions) -> Self {
        let caches = || environment.path(&["XDG_CACHE_HOME"]).unwrap_or_else(|| environment.home().join(".cache"));
        let home = environment.path(&["HF_HOME"]).unwrap_or_else(|| caches().join("huggingface"));
        let chosen =
            options.download_dir.clone().or_else(|| environment.path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]));
        let (cache, name) =
            (chosen.unwrap_or_else(|| home.join("hub")), format!("models--{}", model.replace('/', "--")));
        Self { environment, model, options, home, cache, name }
    }

    fn revision(&self) -> &str {
        self.options.revision.as_deref().unwrap_or("main")
    }

    fn token(&self) -> Option<String> {
        let implicit = || {
            let file = self.environment.path(&["HF_TOKEN_PATH"]).unwrap_or_else(|| self.home.join("token"));
            let variable = self.environment.get(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]);
            variable.map(String::from).or_else(|| read_text(&file).ok())
        };
        let allowed = !self.environment.flag("HF_HUB_DISABLE_IMPLICIT_TOKEN");
        let token = self.options.token.clone().or_else(|| implicit().filter(|_| allowed))?;
        Some(token.trim().to_owned()).filter(|token| !token.is_empty())
    }
}

impl Hub for HuggingFace<'_> {
    fn cached(&self) -> Vec<PathBuf> {
        Vec::from_iter(snapshot_within(&self.cache.join(&self.name), Some(self.revision())))
    }

    fn list(&self) -> Result<Box<dyn Snapshot + '_>> {
        let endpoint = self.environment.get(&["HF_ENDPOINT"]).unwrap_or("https://huggingface.co");
        let credentials = Vec::from_iter(self.token().map(|token| ("authorization", format!("Bearer {token}"))));
        let advice = Advice { endpoint_variable: "HF_ENDPOINT", token_variable: "HF_TOKEN" };
        let client = Client::new(self.environment, endpoint, credentials, advice)?;

        let info =
            client.json(&format!("/api/models/{}/revision/{}", self.model, escape(self.revision())), self.model)?;
        let (Some(hash), Some(files)) =
            (info["sha"].as_str().filter(|hash| is_plain(hash)), info["siblings"].as_array())
        else {
            return Err(client.unexpected(self.model));
        };
        let names = files.iter().filter_map(|file| file["rfilename"].as_str()).map(String::from).collect();
        Ok(Box::new(Commit { hub: self, client, hash: hash.into(), names }))
    }
}

impl Snapshot for Commit<'_> {
    fn names(&self) -> Vec<&str> {
        self.names.iter().map(String::as_str).collect()
    }

    fn fetch(&self, names: &[&str]) -> Result<PathBuf> {
        let repository = self.hub.cache.join(&self.hub.name);
        let folder = repository.join("snapshots").join(&self.hash);
        let missing = names.iter().filter(|name| !folder.join(name).is_file());
        let downloads = missing.map(|name| self.describe(name)).collect::<Result<Vec<_>>>()?;
        download::all(&self.client, self.hub.model, &downloads)?;
        downloads.iter().try_for_each(|download| link(download, &folder))?;
        if self.hub.revision() != self.hash {
            write_whole(&repository.join("refs").join(self.hub.revision()), &self.hash)?;
        }
        Ok(folder)
    }
}

impl Commit<'_> {
    /// Mirrors leave sizes and checksums out of the listing, but `huggingface_hub` makes them all send these headers.
    fn describe(&self, name: &str) -> Result<Download> {
        let path: Vec<_> = name.split('/').map(escape).collect();
        let url_path = format!("/{}/resolve/{}/{}", self.hub.model, self.hash, path.join("/"));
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
            target: self.hub.cache.join(&self.hub.name).join("blobs").join(&checksum),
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
