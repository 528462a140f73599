//! Who may call. A program needs the API key, if there is one. A web page must also have an origin that is let in,
//! because a browser lends any page its user's place on the network.

use std::net::IpAddr;

use hyper::header::{self, HeaderName, HeaderValue};
use hyper::{HeaderMap, StatusCode, Uri};
use subtle::{Choice, ConstantTimeEq};

use crate::api::ApiError;
use crate::cli::{BrowserArgs, List, ServerArgs};

/// Whether the request bears one of `keys`, or there are none. The time taken tells nothing of a key's content.
pub fn has_key(headers: &HeaderMap, keys: &[String]) -> bool {
    let authorization = headers.get(header::AUTHORIZATION).map_or(&[][..], HeaderValue::as_bytes);
    let given =
        authorization.split_at_checked("bearer ".len()).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
    let matches = |given: &[u8]| keys.iter().fold(Choice::from(0), |any, key| any | key.as_bytes().ct_eq(given));
    // Anthropic's clients send either header, or both.
    let candidates = [given.map(|(_, key)| key), headers.get("x-api-key").map(HeaderValue::as_bytes)];
    keys.is_empty() || candidates.into_iter().flatten().any(|given| matches(given.trim_ascii()).into())
}

/// Keeps foreign web pages out.
pub struct Gate {
    args: BrowserArgs,
    /// The names that the server answers to beside those of loopback, in lower case. `None` stands for any.
    hosts: Option<Vec<String>>,
    /// Whether a page gains nothing by pointing its own name at the server, or the user has named the hosts.
    trusts_names: bool,
}

impl Gate {
    /// For a server that listens on `address`.
    pub fn new(server: &ServerArgs, address: IpAddr) -> Self {
        let ServerArgs { browsers: args, host: name, api_key, tls, .. } = server;
        // Such a page has no key, and its name is not in the server's certificate.
        let trusts_names = !api_key.is_empty() || tls.ssl_certfile.is_some() || args.allowed_hosts.is_some();
        let listed = match &args.allowed_hosts {
            Some(list) if list.allows_all() => None,
            Some(List(names)) => Some(names.as_slice()),
            // A foreign name for a loopback address comes from a page that has pointed its own name there.
            None => address.to_canonical().is_loopback().then_some(&[][..]),
        };
        let hosts = listed.map(|names| names.iter().chain([name]).filter_map(|name| host_of(name)).collect());
        Self { args: args.clone(), hosts, trusts_names }
    }

    /// The CORS headers for the answer to a request with these headers.
    ///
    /// # Errors
    /// 403, if the request names a host or comes from an origin that is not let in.
    pub fn admit(&self, request: &HeaderMap) -> Result<HeaderMap, ApiError> {
        let refusal = |message: &str| Err(ApiError::new(StatusCode::FORBIDDEN, message));
        if request.contains_key(header::HOST) && !self.answers_to(text(request, header::HOST)) {
            return refusal(
                "this server does not answer to the name in the Host header; to let a proxy in, start the server \
                 with that name in --allowed-hosts",
            );
        }
        match request.get(header::ORIGIN) {
            None => Ok(HeaderMap::new()),
            Some(origin) if self.trusts_origin(request) => Ok(self.cors_headers(origin, request)),
            Some(_) => refusal(
                "pages of this origin may not call the server; to let them in, start the server with the origin in \
                 --allowed-origins",
            ),
        }
    }

    fn answers_to(&self, authority: &str) -> bool {
        // Clients reach this host as 0.0.0.0 too, and no page can take that name for itself.
        let is_local = |host: String| is_loopback(&host) || address_of(&host).is_some_and(|ip| ip.is_unspecified());
        self.hosts.is_none() || self.is_listed(authority) || host_of(authority).is_some_and(is_local)
    }

    fn is_listed(&self, uri: &str) -> bool {
        host_of(uri).is_some_and(|host| self.hosts.iter().flatten().any(|name| *name == host))
    }

    fn trusts_origin(&self, request: &HeaderMap) -> bool {
        let origin = text(request, header::ORIGIN);
        let authority = origin.split_once("://").map(|(_, authority)| authority);
        let is_host = authority.is_some_and(|authority| authority.eq_ignore_ascii_case(text(request, header::HOST)));
        // A foreign page that has pointed its own name at this server has the server's origin too.
        let is_our_name =
            self.trusts_names || self.is_listed(origin) || host_of(origin).is_some_and(|it| is_private(&it));
        let is_own = is_host && is_our_name
            // Behind a proxy that rewrites Host, only the browser knows. A page cannot set this header.
            || text(request, HeaderName::from_static("sec-fetch-site")) == "same-origin";
        let allowed = &self.args.allowed_origins;
        let is_named = allowed.0.iter().any(|name| name.trim_end_matches('/').eq_ignore_ascii_case(origin));
        is_own || is_named || allowed.allows_all() || host_of(origin).is_some_and(|host| is_loopback(&host))
    }

    fn cors_headers(&self, origin: &HeaderValue, request: &HeaderMap) -> HeaderMap {
        let BrowserArgs { allowed_origins, allowed_methods, allowed_headers, allow_credentials, .. } = &self.args;
        let mut headers = HeaderMap::new();
        headers.insert(header::VARY, HeaderValue::from_static("Origin"));
        // With credentials a browser takes no wildcard, so what was asked for is repeated.
        let wildcard = allowed_origins.allows_all() && !allow_credentials;
        let origin = if wildcard { HeaderValue::from_static("*") } else { origin.clone() };
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        if *allow_credentials {
            headers.insert(header::ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
        }
        for (question, answer, allowed) in [
            (header::ACCESS_CONTROL_REQUEST_METHOD, header::ACCESS_CONTROL_ALLOW_METHODS, allowed_methods),
            (header::ACCESS_CONTROL_REQUEST_HEADERS, header::ACCESS_CONTROL_ALLOW_HEADERS, allowed_headers),
        ] {
            let Some(asked) = request.get(question) else { continue };
            let value = if allowed.allows_all() { Some(asked.clone()) } else { allowed.0.join(", ").try_into().ok() };
            headers.extend(value.map(|value| (answer, value)));
            headers.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
        }
        headers
    }
}

/// A header's value, or nothing if it is absent or not ASCII.
fn text(headers: &HeaderMap, name: HeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// The host in a URL or in `host:port`, in lower case.
fn host_of(uri: &str) -> Option<String> {
    Some(uri.parse::<Uri>().ok()?.host()?.trim_end_matches('.').to_lowercase())
}

fn address_of(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse::<IpAddr>().ok().map(|address| address.to_canonical())
}

/// Whether `host` is one that no DNS server has a say in, and that is always this machine.
fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.ends_with(".localhost") || address_of(host).is_some_and(|ip| ip.is_loopback())
}

/// Whether `host` is an address, or a name that nobody can register.
fn is_private(host: &str) -> bool {
    let has_private_suffix = [".local", ".internal", ".home.arpa"].iter().any(|suffix| host.ends_with(suffix));
    has_private_suffix || !host.contains('.') || address_of(host).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::{self, Command};

    /// Whether a server on `address` with these flags lets a request with these headers in.
    fn admits(address: &str, flags: &str, headers: &[(&'static str, &'static str)]) -> bool {
        let line = format!("jumar serve m --host mine {flags}");
        let Command::Serve(args) = cli::parse(line.split_whitespace().map(Into::into)).unwrap().command else {
            unreachable!()
        };
        let headers =
            headers.iter().map(|&(name, value)| (HeaderName::from_static(name), HeaderValue::from_static(value)));
        Gate::new(&args.server, address.parse().unwrap()).admit(&headers.collect()).is_ok()
    }

    #[test]
    fn on_loopback_only_local_and_listed_names_are_answered() {
        for host in ["localhost", "LocalHost:80", "a.localhost", "127.0.0.2:1", "[::1]:1", "0.0.0.0:1", "mine:1"] {
            assert!(admits("127.0.0.1", "", &[("host", host)]), "{host}");
        }
        for host in ["a.example", "localhost.a.example", "127.0.0.1.a.example", "notlocalhost", "192.0.2.1", ""] {
            assert!(!admits("127.0.0.1", "", &[("host", host)]), "{host}");
            assert!(!admits("::1", "--allowed-hosts b.example", &[("host", host)]), "{host}");
        }
        for flags in ["--allowed-hosts A.example", "--allowed-hosts https://a.example:1/", "--allowed-hosts *"] {
            assert!(admits("127.0.0.1", flags, &[("host", "a.example:443")]), "{flags}");
        }
    }

    #[test]
    fn elsewhere_any_name_is_answered_until_some_are_listed() {
        assert!(admits("0.0.0.0", "", &[("host", "a.example")]));
        assert!(!admits("0.0.0.0", "--allowed-hosts b.example", &[("host", "a.example")]));
    }

    #[test]
    fn a_page_that_may_have_pointed_its_name_at_an_open_server_is_refused() {
        let own = |host, origin, flags| admits("0.0.0.0", flags, &[("host", host), ("origin", origin)]);
        assert!(!own("a.example:1", "http://a.example:1", ""));
        for flags in ["--api-key k", "--ssl-certfile c", "--allowed-hosts a.example", "--allowed-hosts *"] {
            assert!(own("a.example:1", "http://a.example:1", flags), "{flags}");
        }
        for origin in ["http://192.0.2.1:1", "http://[2001:db8::1]:1", "http://box:1", "http://box.local"] {
            assert!(own(&origin["http://".len()..], origin, ""), "{origin}");
        }
    }

    #[test]
    fn only_own_local_and_listed_origins_get_in() {
        let from = |origin, flags| admits("0.0.0.0", flags, &[("host", "box:8000"), ("origin", origin)]);
        for origin in ["http://box:8000", "http://localhost:3000", "http://[::1]:5", "tauri://localhost"] {
            assert!(from(origin, ""), "{origin}");
        }
        for origin in ["https://b.example", "http://box:9000", "http://localhost.b.example", "null", ""] {
            assert!(!from(origin, ""), "{origin}");
            assert!(from(origin, "--allowed-origins *"), "{origin}");
        }
        assert!(from("https://b.example", "--allowed-origins https://B.example/"));
        assert!(!from("http://b.example", "--allowed-origins https://b.example"));
    }

    #[test]
    fn the_page_works_behind_a_proxy_that_rewrites_the_host() {
        let behind_proxy = |site| [("host", "127.0.0.1:1"), ("origin", "https://a.example"), ("sec-fetch-site", site)];
        assert!(admits("127.0.0.1", "", &behind_proxy("same-origin")));
        assert!(!admits("127.0.0.1", "", &behind_proxy("cross-site")));
    }
}
