//! Requests to a hub. Redirects are followed here, so that the token goes to the hub itself and nowhere else.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::config::ConfigBuilder;
use ureq::http::{HeaderValue, Method, Request, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;
use ureq::{Agent, Body, Timeout};
use url::Url;

use super::retry::{Failure, Retries};
use super::{HubVariables, proxy};
use crate::error::bail;
use crate::{Error, Result};

const MAX_REDIRECTS: usize = 20;
const MAX_LISTING_BYTES: u64 = 64 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a hub may stay silent, unless `HF_HUB_DOWNLOAD_TIMEOUT` says otherwise.
const READ_TIMEOUT_SECONDS: u32 = 30;
/// All but the characters that mean nothing in a URL.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// What every HTTP client of Jumar's starts from: its name, and TLS that trusts what the system trusts.
pub fn http_config() -> ConfigBuilder<AgentScope> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds without CMake")]
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    Agent::config_builder().tls_config(tls.build()).user_agent(concat!("jumar/", env!("CARGO_PKG_VERSION")))
}

/// The variables to point a user to when a hub fails.
pub(super) struct Advice {
    pub endpoint_variable: &'static str,
    pub token_variable: &'static str,
}

pub(super) struct Client<'a> {
    agent: Agent,
    variables: &'a HubVariables,
    /// With a trailing slash.
    endpoint: Url,
    credentials: Vec<(&'static str, HeaderValue)>,
    advice: Advice,
}

impl<'a> Client<'a> {
    pub fn new(
        variables: &'a HubVariables,
        endpoint: &str,
        credentials: Vec<(&'static str, String)>,
        advice: Advice,
    ) -> Result<Self> {
        let scheme = if endpoint.contains("://") { "" } else { "https://" };
        let endpoint = Url::parse(&format!("{scheme}{}/", endpoint.trim_end_matches('/')));
        let Some(endpoint) = endpoint.ok().filter(|url| matches!(url.scheme(), "http" | "https")) else {
            bail!("{} is not an http or https address", advice.endpoint_variable);
        };
        let header = |(name, value): (_, String)| Some((name, HeaderValue::try_from(value).ok()?));
        let Some(credentials) = credentials.into_iter().map(header).collect() else {
            bail!("the access token holds characters that no token has; check {}", advice.token_variable);
        };
        let seconds = variables.get(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|seconds| seconds.parse().ok());
        let config = http_config()
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(Duration::from_secs(seconds.unwrap_or(READ_TIMEOUT_SECONDS).max(1).into())));
        Ok(Self { agent: config.build().new_agent(), variables, endpoint, credentials, advice })
    }

    /// The first request to a hub, which fails at once where there is no network. `what` names the model.
    pub fn json(&self, path: &str, what: &str, retries: Retries) -> Result<Value> {
        let mut reached = false;
        retries.run(|| {
            let response = match self.follow(Method::GET, path, 0) {
                Err(Failure::Unreachable(error)) if !reached => return Err(Failure::Lasting(error)),
                response => response,
            };
            reached = true;
            let body = self.accept(response?, what)?.into_body().into_with_config().limit(MAX_LISTING_BYTES);
            let json = body.read_to_vec().map_err(|error| self.broken(&self.endpoint, error))?;
            match serde_json::from_slice(&json) {
                Ok(json) => Ok(json),
                Err(error) if error.is_eof() => Err(Failure::Passing(self.unexpected(what))),
                Err(_) => Err(Failure::Lasting(self.unexpected(what))),
            }
        })
    }

    /// The headers of a file. A redirect to a store is not followed if it describes the file itself.
    pub fn head(&self, path: &str, what: &str) -> Result<Response<Body>> {
        Retries::PATIENT.run(|| self.accept(self.follow(Method::HEAD, path, 0)?, what))
    }

    /// A file, from `offset` on if the server can do that.
    pub fn get(&self, path: &str, offset: u64, what: &str) -> Result<Response<Body>, Failure> {
        match self.follow(Method::GET, path, offset)? {
            response if response.status() == 416 => self.accept(self.follow(Method::GET, path, 0)?, what),
            response => self.accept(response, what),
        }
    }

    pub fn unexpected(&self, what: &str) -> Error {
        let hub = origin(&self.endpoint);
        let variable = self.advice.endpoint_variable;
        Error::new(format_args!("{hub} does not describe {what} as a model hub would; check {variable}"))
    }

    fn follow(&self, method: Method, path: &str, offset: u64) -> Result<Response<Body>, Failure> {
        let mut url = self.endpoint.join(&format!(".{path}")).map_err(Error::new)?;
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(&method, &url, offset)?;
            if !response.status().is_redirection() {
                return Ok(response);
            }
            let next = redirect_target(&url, &response);
            let has = |name| response.headers().contains_key(name);
            // A store's own tag is no checksum, and its signed address may be good for GET alone.
            let leaves = !next.as_ref().is_ok_and(|next| self.is_hub(next));
            if method == Method::HEAD && (has("x-linked-size") || leaves && (has("x-linked-etag") || has("etag"))) {
                return Ok(response);
            }
            url = next?;
        }
        Err(Error::new(format_args!("{} redirects in a circle; try another mirror", origin(&self.endpoint))).into())
    }

    fn send(&self, method: &Method, url: &Url, offset: u64) -> Result<Response<Body>, Failure> {
        let mut request = Request::builder().method(method).uri(url.as_str()).header("accept-encoding", "identity");
        if offset > 0 {
            request = request.header("range", format!("bytes={offset}-"));
        }
        if self.is_hub(url) {
            for (name, value) in &self.credentials {
                request = request.header(*name, value);
            }
        }
        let request = request.body(()).map_err(|error| self.broken(url, error.into()))?;
        let request = self.agent.configure_request(request).proxy(proxy::choose(self.variables, url)?).build();
        self.agent.run(request).map_err(|error| self.broken(url, error))
    }

    /// Whether `url` has the hub's host and port. A hub on the usual port of http may move to that of https.
    fn is_hub(&self, url: &Url) -> bool {
        let hub = &self.endpoint;
        let is_upgrade = url.scheme() == "https" && url.host() == hub.host() && url.port().or(hub.port()).is_none();
        url.origin() == hub.origin() || is_upgrade
    }

    fn accept(&self, response: Response<Body>, what: &str) -> Result<Response<Body>, Failure> {
        let status = response.status();
        let hub = origin(&self.endpoint);
        let error = |advice: &str| Error::new(format_args!("{hub} answers {status} for {what}; {advice}"));
        match status.as_u16() {
            200..=399 => Ok(response),
            401 | 403 => Err(Failure::Lasting(error(&format!(
                "check the name, and if the model is private or gated, set {} to a token that may read it",
                self.advice.token_variable
            )))),
            404 => Err(Failure::Lasting(error("check the name of the model or the folder, and the revision"))),
            408 | 429 | 500.. => Err(match requested_wait(&response) {
                Some(wait) => Failure::Postponed(error("try again later"), wait),
                None => Failure::Passing(error("try again later")),
            }),
            _ => Err(Failure::Lasting(error("try another mirror"))),
        }
    }

    /// Tells a connection that broke from one that was never made.
    fn broken(&self, url: &Url, cause: ureq::Error) -> Failure {
        use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
        let error = Error::new(format_args!(
            "cannot reach {} ({cause}); check the network and HTTPS_PROXY, set {} to a mirror, or name a folder that \
             holds the model",
            origin(url),
            self.advice.endpoint_variable
        ));
        let was_connected = match cause {
            ureq::Error::Io(io) => {
                matches!(io.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
            }
            ureq::Error::Timeout(stage) => !matches!(stage, Timeout::Resolve | Timeout::Connect),
            ureq::Error::Protocol(_) => true,
            _ => false,
        };
        if was_connected { Failure::Passing(error) } else { Failure::Unreachable(error) }
    }
}

/// Where a redirect from `url` leads. It may not lead from https to http.
fn redirect_target(url: &Url, response: &Response<Body>) -> Result<Url> {
    let location = response.headers().get("location").map(|value| String::from_utf8_lossy(value.as_bytes()));
    let Some(target) = location.and_then(|location| url.join(&location).ok()) else {
        bail!("{} redirects without a usable address; try another mirror", origin(url));
    };
    if target.scheme() != "https" && target.scheme() != url.scheme() {
        bail!("{} redirects to an address that is not https; try another mirror", origin(url));
    }
    Ok(target)
}

/// The pause that a hub asks for: `RateLimit: "resolvers";r=0;t=55` with no request remaining, or `Retry-After: 55`.
fn requested_wait(response: &Response<Body>) -> Option<Duration> {
    let until_reset = |limit: &str| {
        let parameter = |name: &str| {
            let mut parameters = limit.split(';').filter_map(|parameter| parameter.split_once('='));
            parameters.find(|(key, _)| key.trim() == name)?.1.trim().parse::<u64>().ok()
        };
        parameter("t").filter(|_| parameter("r") == Some(0))
    };
    let limits = header(response, "ratelimit").filter(|_| response.status() == 429).unwrap_or_default();
    let retry_after = || header(response, "retry-after")?.trim().parse().ok();
    limits.split(',').filter_map(until_reset).max().or_else(retry_after).map(Duration::from_secs)
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// `text` as one part of a URL's path or query.
pub(super) fn escape(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

/// An address as messages show it. The rest of it may hold a password or a signature.
fn origin(url: &Url) -> String {
    url.origin().ascii_serialization()
}

/// Whether the body of `response` is a file from `offset` on. A server that knows no ranges sends all of it.
pub(super) fn starts_at(response: &Response<Body>, offset: u64) -> bool {
    offset == 0 || header(response, "content-range").is_some_and(|range| range.starts_with(&format!("bytes {offset}-")))
}
