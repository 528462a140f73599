//! Downloads pictures for clients, from where the [address rule](super::address) allows.
//!
//! The rule is applied in the resolver. Every connection comes through there, that of a redirect too, and is made to
//! the very addresses that were judged. No proxy is used, since it would look the host up again by itself.

use std::io::Read;
use std::time::Duration;

use ureq::Agent;
use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};
use url::Url;

use super::address::Domains;
use super::source::{Opened, Problem};

const MAX_REDIRECTS: u32 = 5;

pub(super) struct Remote(Agent);

#[derive(Debug)]
struct Guard(Domains);

#[derive(Debug, thiserror::Error)]
enum Forbidden {
    #[error("leads to the host {0:.100}, which --allowed-media-domains does not name")]
    Host(String),
    #[error("leads to the host {0:.100}, which has no public address; --allowed-media-domains can allow it")]
    Address(String),
}

impl Resolver for Guard {
    fn resolve(&self, uri: &Uri, config: &Config, timeout: NextTimeout) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let host = uri.host().unwrap_or_default();
        if !self.0.may_look_up(host) {
            return Err(ureq::Error::Other(Forbidden::Host(host.into()).into()));
        }
        let found = DefaultResolver::default().resolve(uri, config, timeout)?;
        let mut allowed = self.empty();
        for &address in found.iter().filter(|address| self.0.may_dial(host, address.ip())) {
            allowed.push(address);
        }
        if allowed.is_empty() {
            return Err(ureq::Error::Other(Forbidden::Address(host.into()).into()));
        }
        Ok(allowed)
    }
}

impl Remote {
    pub fn new(domains: Domains) -> Self {
        let config = jumar_models::http_config().proxy(None).max_redirects(MAX_REDIRECTS).build();
        Self(Agent::with_parts(config, DefaultConnector::default(), Guard(domains)))
    }

    /// Asks for a picture, which must have been read to its end within `time`.
    pub fn open(&self, url: &Url, time: Duration) -> Result<Opened, Problem> {
        if time.is_zero() {
            return Err(Problem::Late);
        }
        let request = self.0.get(url.as_str()).config().timeout_global(Some(time)).build();
        let body = request.call().map_err(problem)?.into_body();
        Ok(Opened { length: body.content_length(), reader: Box::new(body.into_reader()) as Box<dyn Read> })
    }
}

/// It never quotes the URL, which may hold a signature.
pub(super) fn problem(error: ureq::Error) -> Problem {
    Problem::Other(match error {
        ureq::Error::Timeout(_) => return Problem::Late,
        ureq::Error::Other(error) if error.is::<Forbidden>() => error.to_string(),
        ureq::Error::StatusCode(status) => format!("cannot be fetched: its server answers {status}"),
        ureq::Error::TooManyRedirects => format!("is redirected more than {MAX_REDIRECTS} times"),
        ureq::Error::BadUri(_) | ureq::Error::Http(_) => "leads to no http or https URL".into(),
        error => format!("cannot be read: {:.200}", error.to_string()),
    })
}
