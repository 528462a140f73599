//! Calls a running server that has OpenAI's API, for `jumar bench` and `jumar chat`.

use std::io::BufRead;
use std::sync::Arc;
use std::time::Duration;

use rustls::sign::CertifiedKey;
use serde::Deserialize;
use serde_json::Value;
use ureq::http::{Request, Uri, header};
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::cli::CallerArgs;
use crate::commands::Outcome;
use crate::pem::{self, Pem};

/// A running server.
pub struct Remote {
    agent: Agent,
    /// Ends in `/v1`.
    base: String,
    key: Option<String>,
}

/// An event of a chat's or a completion's stream.
#[derive(Deserialize)]
pub struct Chunk {
    /// What the choices gain.
    pub choices: Option<Vec<Choice>>,
    /// The tokens so far.
    pub usage: Option<Usage>,
    error: Option<Value>,
}

/// What one choice gains.
#[derive(Deserialize)]
pub struct Choice {
    /// More of a chat's message.
    pub delta: Option<Delta>,
    /// Why it ends, if it does.
    pub finish_reason: Option<String>,
}

/// More of a chat's message.
#[derive(Default, Deserialize)]
pub struct Delta {
    /// Of its text.
    pub content: Option<String>,
    /// Of its thoughts.
    pub reasoning: Option<String>,
}

/// A reply's tokens, as the server counts them.
#[derive(Deserialize)]
pub struct Usage {
    /// Those that were generated.
    pub completion_tokens: usize,
}

impl Remote {
    /// The server at `url`, for so many `clients` at once. A call fails if the server is silent for `timeout`.
    pub fn new(url: &str, args: &CallerArgs, clients: usize, timeout: Option<Duration>) -> Outcome<Self> {
        let has_tls_flag = args.insecure || args.ssl_ca_certs.is_some() || args.ssl_certfile.is_some();
        let usual = if has_tls_flag { "https" } else { "http" };
        let (scheme, rest) = url.split_once("://").unwrap_or((usual, url));
        if has_tls_flag && !scheme.eq_ignore_ascii_case("https") {
            return Err(format!("{url} does not start with https://, so the flags for TLS would have no effect").into());
        }
        let base = format!("{scheme}://{}/v1", rest.trim_end_matches('/').trim_end_matches("/v1"));
        base.parse::<Uri>().map_err(|error| format!("{url} is not a server's address: {error}"))?;
        let config = Agent::config_builder()
            .tls_config(tls(args)?)
            // A proxy that is set for downloads would be measured along with the server.
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .max_idle_connections(clients)
            .max_idle_connections_per_host(clients)
            .timeout_connect(timeout)
            .timeout_per_read(timeout);
        Ok(Self { agent: config.build().new_agent(), base, key: args.api_key.clone() })
    }

    /// The name and the checkpoint of the model called `wanted`, or else of the first.
    pub fn model(&self, wanted: Option<&str>) -> Outcome<Option<(String, String)>> {
        let list: Value = serde_json::from_reader(self.call("models", None)?.into_reader()).unwrap_or_default();
        let mut cards =
            list["data"].as_array().into_iter().flatten().filter_map(|card| Some((card["id"].as_str()?, card)));
        let found = cards.find(|(name, _)| wanted.is_none_or(|wanted| wanted == *name));
        Ok(found.map(|(name, card)| (name.to_owned(), card["root"].as_str().unwrap_or(name).to_owned())))
    }

    /// Gets `route`, or posts a body to it. Any status but a success is an error.
    pub fn call(&self, route: &str, body: Option<String>) -> Outcome<Body> {
        let url = format!("{}/{route}", self.base);
        let mut request = Request::builder().uri(&url);
        if let Some(key) = &self.key {
            request = request.header(header::AUTHORIZATION, format!("Bearer {key}"));
        }
        let answer = match body {
            Some(body) => {
                self.agent.run(request.method("POST").header(header::CONTENT_TYPE, "application/json").body(body)?)
            }
            None => self.agent.run(request.body(())?),
        };
        let (head, mut body) = answer.map_err(|error| unreached(&url, &error))?.into_parts();
        if !head.status.is_success() {
            let text: String =
                body.read_to_string().unwrap_or_default().chars().filter(|c| !c.is_control()).take(500).collect();
            return Err(format!("{url} answered {}: {text}", head.status).into());
        }
        Ok(body)
    }
}

fn unreached(url: &str, error: &ureq::Error) -> String {
    let cause = error.to_string();
    let advice = if cause.contains("peer certificate") { "; see --ssl-ca-certs and --insecure" } else { "" };
    format!("cannot reach {url}: {cause}{advice}")
}

fn tls(args: &CallerArgs) -> Outcome<TlsConfig> {
    let certificates = |file: &Pem| -> Outcome<Vec<Certificate<'static>>> {
        Ok(file.certificates()?.iter().map(|der| Certificate::from_der(der).to_owned()).collect())
    };
    let provider = Arc::new(pem::provider());
    let roots = match &args.ssl_ca_certs {
        Some(path) => RootCerts::new_with_certs(&certificates(&Pem::read("--ssl-ca-certs", path)?)?),
        None => RootCerts::PlatformVerifier,
    };
    let mut own = None;
    if let Some(path) = &args.ssl_certfile {
        let chain = Pem::read("--ssl-certfile", path)?;
        let key = args.ssl_keyfile.as_deref().map(|path| Pem::read("--ssl-keyfile", path)).transpose()?;
        let key = key.as_ref().unwrap_or(&chain);
        // A pair that does not fit is found here, where the error can name its file.
        CertifiedKey::from_der(chain.certificates()?, key.key()?, &provider).map_err(|error| chain.fault(error))?;
        own = Some(ClientCert::new_with_certs(&certificates(&chain)?, PrivateKey::from_pem(key.text().as_bytes())?));
    }
    let config = TlsConfig::builder().unversioned_rustls_crypto_provider(provider);
    Ok(config.root_certs(roots).client_cert(own).disable_verification(args.insecure).build())
}

/// The events of a stream, as they come. One that tells of an error is an error.
pub fn chunks(stream: impl BufRead) -> impl Iterator<Item = Outcome<Chunk>> {
    let read = |line: std::io::Result<String>| -> Outcome<Option<Chunk>> {
        let line = line.map_err(|error| format!("a stream broke off: {error}"))?;
        let Some(data) = line.strip_prefix("data:").map(str::trim).filter(|data| *data != "[DONE]") else {
            return Ok(None);
        };
        let chunk: Chunk = serde_json::from_str(data).map_err(|error| format!("an event is not a chunk: {error}"))?;
        match &chunk.error {
            Some(error) => Err(format!("a stream ended with an error: {error}").into()),
            None => Ok(Some(chunk)),
        }
    };
    stream.lines().filter_map(move |line| read(line).transpose())
}
