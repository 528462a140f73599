//! Requests to a hub. Redirects are followed here, so that the token goes to the hub's own origin and nowhere else.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use ureq::http::{HeaderValue, Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use super::Environment;
use crate::error::bail;
use crate::{Error, Result};

const MAX_REDIRECTS: usize = 10;
const MAX_LISTING_BYTES: u64 = 64 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a hub may stay silent, unless `HF_HUB_DOWNLOAD_TIMEOUT` says otherwise.
const READ_TIMEOUT_SECONDS: u32 = 30;
/// Tries in a row that may bring nothing. The pause between them doubles.
const ATTEMPTS: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 500 });

/// The variables to point a user to when a hub fails.
pub(super) struct Advice {
    pub endpoint_variable: &'static str,
    pub token_variable: &'static str,
}

pub(super) struct Client<'a> {
    agent: Agent,
    environment: &'a Environment,
    /// Without a trailing slash.
    endpoint: String,
    origin: Origin,
    credentials: Vec<(&'static str, HeaderValue)>,
    advice: Advice,
}

/// Why a request brought no useful answer.
pub(super) enum Failure {
    /// Trying again may help.
    Passing(Error),
    Lasting(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Failure::Lasting(error)
    }
}

impl<'a> Client<'a> {
    pub fn new(
        environment: &'a Environment,
        endpoint: &str,
        credentials: Vec<(&'static str, String)>,
        advice: Advice,
    ) -> Result<Self> {
        let scheme = if endpoint.contains("://") { "" } else { "https://" };
        let endpoint = format!("{scheme}{}", endpoint.trim_end_matches('/'));
        let Some(origin) = Origin::of(&endpoint) else {
            bail!("{} is not an http or https address", advice.endpoint_variable);
        };
        let header = |(name, value): (_, String)| Some((name, HeaderValue::try_from(value).ok()?));
        let Some(credentials) = credentials.into_iter().map(header).collect() else {
            bail!("the access token holds characters that no token has; check {}", advice.token_variable);
        };
        let seconds = environment.get(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|seconds| seconds.parse().ok());
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds without CMake")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("jumar/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(Duration::from_secs(seconds.unwrap_or(READ_TIMEOUT_SECONDS).max(1).into())));
        Ok(Self { agent: config.build().new_agent(), environment, endpoint, origin, credentials, advice })
    }

    /// The first request to a hub, which fails at once where there is no network. `what` names the model.
    pub fn json(&self, path: &str, what: &str) -> Result<Value> {
        let response = persevere(|| {
            let response =
                self.follow(Method::GET, path, 0).map_err(|(Failure::Passing(e) | Failure::Lasting(e))| e)?;
            self.accept(response, what)
        });
        let body = response?.into_body().into_with_config().limit(MAX_LISTING_BYTES).read_to_vec();
        let json = body.map_err(|error| self.unreachable(&self.origin, error))?;
        serde_json::from_slice(&json).map_err(|_| self.unexpected(what))
    }

    /// The headers of a file. A redirect to a store is not followed if it describes the file itself.
    pub fn head(&self, path: &str, what: &str) -> Result<Response<Body>> {
        persevere(|| self.accept(self.follow(Method::HEAD, path, 0)?, what))
    }

    /// A file, from `offset` on if the server can do that.
    pub fn get(&self, path: &str, offset: u64, what: &str) -> Result<Response<Body>, Failure> {
        match self.follow(Method::GET, path, offset)? {
            response if response.status() == 416 => self.accept(self.follow(Method::GET, path, 0)?, what),
            response => self.accept(response, what),
        }
    }

    pub fn unexpected(&self, what: &str) -> Error {
        let variable = self.advice.endpoint_variable;
        Error::new(format_args!("{} does not describe {what} as a model hub would; check {variable}", self.origin))
    }

    fn follow(&self, method: Method, path: &str, offset: u64) -> Result<Response<Body>, Failure> {
        let (mut url, mut origin) = (format!("{}{path}", self.endpoint), self.origin.clone());
        for _ in 0..MAX_REDIRECTS {
            let mut request = Request::builder().method(&method).uri(&url).header("accept-encoding", "identity");
            if offset > 0 {
                request = request.header("range", format!("bytes={offset}-"));
            }
            for (name, value) in self.credentials.iter().filter(|_| origin == self.origin) {
                request = request.header(*name, value);
            }
            let request = request.body(()).map_err(|error| self.unreachable(&origin, error.into()))?;
            let response = self.agent.run(self.agent.configure_request(request).proxy(self.proxy(&origin)?).build());
            let response = response.map_err(|error| Failure::Passing(self.unreachable(&origin, error)))?;

            let described = method == Method::HEAD && response.headers().contains_key("x-linked-size");
            let location = header(&response, "location").filter(|_| response.status().is_redirection() && !described);
            let Some(location) = location else { return Ok(response) };
            url = origin.resolve(&url, location);
            origin = Origin::of(&url).filter(|next| next.secure || !origin.secure).ok_or_else(|| {
                Error::new(format_args!("{origin} redirects to an address that is not https; try another mirror"))
            })?;
        }
        Err(Error::new(format_args!("{} redirects in a circle; try another mirror", self.origin)).into())
    }

    fn accept(&self, response: Response<Body>, what: &str) -> Result<Response<Body>, Failure> {
        let (status, token) = (response.status(), self.advice.token_variable);
        let failure = |advice: &str| Error::new(format_args!("{} answers {status} for {what}; {advice}", self.origin));
        match status.as_u16() {
            200..=399 => Ok(response),
            401 | 403 => Err(Failure::Lasting(failure(&format!(
                "check the name, and if the model is private or gated, set {token} to a token that may read it"
            )))),
            404 => Err(Failure::Lasting(failure("check the name of the model or the folder, and the revision"))),
            408 | 429 | 500.. => Err(Failure::Passing(failure("try again later"))),
            _ => Err(Failure::Lasting(failure("try another mirror"))),
        }
    }

    fn unreachable(&self, origin: &Origin, error: ureq::Error) -> Error {
        Error::new(format_args!(
            "cannot reach {origin} ({error}); check the network and HTTPS_PROXY, set {} to a mirror, or name a folder \
             that holds the model",
            self.advice.endpoint_variable
        ))
    }

    /// The proxy that curl and Python would use.
    fn proxy(&self, origin: &Origin) -> Result<Option<Proxy>> {
        let own = if origin.secure { ["https_proxy", "HTTPS_PROXY"] } else { ["http_proxy", "HTTP_PROXY"] };
        let exempts = |entry: &str| {
            let entry = entry.trim().trim_start_matches(['*', '.']).to_lowercase();
            let host =
                if entry.contains(':') { format!("{}:{}", origin.host, origin.port) } else { origin.host.clone() };
            host == entry || host.ends_with(&format!(".{entry}"))
        };
        let exempt = self.environment.get(&["no_proxy", "NO_PROXY"]);
        if exempt.is_some_and(|list| list == "*" || list.split(',').any(exempts)) {
            return Ok(None);
        }
        let proxy = self.environment.get(&own).or(self.environment.get(&["all_proxy", "ALL_PROXY"]));
        // The address is not quoted, as it may hold a password.
        proxy.map(Proxy::new).transpose().map_err(|_| Error::new(format_args!("{} is not a proxy's address", own[1])))
    }
}

/// Repeats `attempt` while it fails in ways that may pass.
pub(super) fn persevere<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
    let mut failures = 0;
    loop {
        match attempt() {
            Ok(done) => return Ok(done),
            Err(Failure::Passing(error)) if failures + 1 < ATTEMPTS => tracing::warn!("trying again: {error}"),
            Err(Failure::Passing(error) | Failure::Lasting(error)) => return Err(error),
        }
        std::thread::sleep(FIRST_PAUSE * (1 << failures));
        failures += 1;
    }
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Escapes all but the characters that mean nothing in a URL.
pub(super) fn escape(text: &str) -> String {
    text.bytes().fold(String::new(), |mut escaped, byte| {
        match byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
            true => escaped.push(byte.into()),
            false => write!(escaped, "%{byte:02X}").expect("a string takes any text"),
        }
        escaped
    })
}

#[derive(Clone, PartialEq, Eq)]
struct Origin {
    secure: bool,
    host: String,
    port: u16,
}

impl Origin {
    fn of(url: &str) -> Option<Self> {
        let uri: Uri = url.parse().ok()?;
        let secure = [("http", false), ("https", true)].into_iter().find(|(name, _)| uri.scheme_str() == Some(name))?.1;
        Some(Self { secure, host: uri.host()?.to_lowercase(), port: uri.port_u16().unwrap_or(usual_port(secure)) })
    }

    /// Where `location` leads from `url`, which is on this origin.
    fn resolve(&self, url: &str, location: &str) -> String {
        let before_query = |url: &'_ str| url.split('?').next().unwrap_or_default().to_owned();
        if before_query(location).contains("://") {
            location.into()
        } else if location.starts_with("//") {
            format!("{}:{location}", self.scheme())
        } else if location.starts_with('/') {
            format!("{self}{location}")
        } else {
            format!("{}{location}", before_query(url).trim_end_matches(|c| c != '/'))
        }
    }

    fn scheme(&self) -> &'static str {
        if self.secure { "https" } else { "http" }
    }
}

impl std::fmt::Display for Origin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}://{}", self.scheme(), self.host)?;
        if self.port == usual_port(self.secure) { Ok(()) } else { write!(f, ":{}", self.port) }
    }
}

fn usual_port(secure: bool) -> u16 {
    if secure { 443 } else { 80 }
}
