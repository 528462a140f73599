//! ModelScope, with the protocol and the cache of its client `modelscope_hub`, and the caches of older clients.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::download::{self, Download};
use super::http::{Advice, Client, escape};
use super::retry::Retries;
use super::stream::Stream;
use super::{Hub, HubVariables, Snapshot};
use crate::{OpenOptions, Result};

const DEFAULT_REVISION: &str = "master";

pub(super) struct ModelScope<'a> {
    variables: &'a HubVariables,
    model: &'a str,
    revision: &'a str,
    cache: PathBuf,
}

struct Listing<'a> {
    hub: &'a ModelScope<'a>,
    client: Client<'a>,
    files: Vec<Value>,
    /// Where the files go.
    folder: PathBuf,
}

impl<'a> ModelScope<'a> {
    pub fn new(variables: &'a HubVariables, model: &'a str, options: &'a OpenOptions) -> Self {
        let chosen = options.download_dir.clone().or_else(|| variables.path(&["MODELSCOPE_CACHE"]));
        let cache = chosen.unwrap_or_else(|| variables.home().join(".cache/modelscope"));
        Self { variables, model, revision: options.revision.as_deref().unwrap_or(DEFAULT_REVISION), cache }
    }

    fn url_path(&self, name: &str) -> String {
        format!("/api/v1/models/{}/repo?Revision={}&FilePath={}", self.model, escape(self.revision), escape(name))
    }

    /// Where today's client puts the model.
    fn snapshot(&self) -> String {
        format!("models/{}/snapshots/{}", self.model.replace('/', "--"), self.revision)
    }
}

impl Hub for ModelScope<'_> {
    fn cached(&self) -> Vec<PathBuf> {
        let mut places = vec![self.snapshot()];
        // The older layouts do not say which revision they hold.
        if self.revision == DEFAULT_REVISION {
            for name in [self.model.replace('.', "___"), self.model.into()] {
                places.extend([format!("models/{name}"), name]);
            }
        }
        places.iter().flat_map(|place| [self.cache.join(place), self.cache.join("hub").join(place)]).collect()
    }

    fn absence_marks(&self, _: &Path) -> PathBuf {
        self.cache.join(".no_exist").join(self.snapshot())
    }

    fn stored_listing(&self, _: &Path) -> Option<Vec<String>> {
        None
    }

    fn list(&self, cached: Option<&Path>, retries: Retries) -> Result<Box<dyn Snapshot + '_>> {
        let endpoint = self.variables.get(&["MODELSCOPE_ENDPOINT", "MODELSCOPE_DOMAIN"]);
        // Its older routes know only the cookie.
        let credentials = self.variables.get(&["MODELSCOPE_API_TOKEN"]).map_or_else(Vec::new, |token| {
            vec![("authorization", format!("Bearer {token}")), ("cookie", format!("m_session_id={token}"))]
        });
        let advice = Advice { endpoint_variable: "MODELSCOPE_ENDPOINT", token_variable: "MODELSCOPE_API_TOKEN" };
        let client = Client::new(self.variables, endpoint.unwrap_or("https://modelscope.cn"), credentials, advice)?;

        let path =
            format!("/api/v1/models/{}/repo/files?Revision={}&Recursive=True", self.model, escape(self.revision));
        let answer = client.json(&path, self.model, retries)?;
        let Some(files) = answer["Data"]["Files"].as_array().or(answer["Data"].as_array()) else {
            return Err(client.unexpected(self.model));
        };
        let files = files.iter().filter(|file| file["Type"] != "tree").cloned().collect();
        let folder = cached.map_or_else(|| self.cache.join(self.snapshot()), PathBuf::from);
        Ok(Box::new(Listing { hub: self, client, files, folder }))
    }
}

impl Snapshot for Listing<'_> {
    fn names(&self) -> Vec<&str> {
        self.files.iter().filter_map(|file| file["Path"].as_str()).collect()
    }

    fn fetch(&self, names: &[&str]) -> Result<PathBuf> {
        let ModelScope { model, cache, .. } = self.hub;
        let describe = |&name: &&str| {
            let file = self.files.iter().find(|file| file["Path"] == name)?;
            Some(Download {
                name: name.into(),
                url_path: self.hub.url_path(name),
                size: file["Size"].as_u64(),
                checksum: file["Sha256"].as_str().unwrap_or_default().into(),
                target: self.folder.join(name),
                lock: cache.join(".lock").join(self.hub.snapshot()).join(name),
            })
        };
        download::all(&self.client, model, &names.iter().filter_map(describe).collect::<Vec<_>>())?;
        Ok(self.folder.clone())
    }

    fn stream(&self, name: &str) -> Stream<'_> {
        Stream::new(&self.client, name, self.hub.url_path(name))
    }
}
