//! Who may call: API keys, and the CORS headers that tell a browser which pages may.

use hyper::HeaderMap;
use hyper::header::{self, HeaderValue};
use subtle::{Choice, ConstantTimeEq};

use crate::cli::{CorsArgs, List};

/// Whether the request bears one of `keys`, or there are none. The time taken tells nothing of a key's content.
pub fn has_key(headers: &HeaderMap, keys: &[String]) -> bool {
    let authorization = headers.get(header::AUTHORIZATION).map_or(&[][..], HeaderValue::as_bytes);
    let given =
        authorization.split_at_checked("bearer ".len()).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
    let matches = |given: &[u8]| keys.iter().fold(Choice::from(0), |any, key| any | key.as_bytes().ct_eq(given));
    keys.is_empty() || given.is_some_and(|(_, given)| matches(given.trim_ascii()).into())
}

/// The CORS headers for the answer to a request with these headers.
pub fn cors_headers(request: &HeaderMap, cors: &CorsArgs) -> HeaderMap {
    let mut headers = HeaderMap::new();
    let Some(origin) = request.get(header::ORIGIN) else { return headers };
    headers.insert(header::VARY, HeaderValue::from_static("Origin"));
    if !cors.allowed_origins.0.iter().any(|allowed| allowed == "*" || allowed.trim_end_matches('/') == origin) {
        return headers;
    }
    // With credentials a browser takes no wildcard, so what was asked for is repeated.
    let wildcard = allows_all(&cors.allowed_origins) && !cors.allow_credentials;
    let origin = if wildcard { HeaderValue::from_static("*") } else { origin.clone() };
    headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    if cors.allow_credentials {
        headers.insert(header::ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
    }
    for (question, answer, allowed) in [
        (header::ACCESS_CONTROL_REQUEST_METHOD, header::ACCESS_CONTROL_ALLOW_METHODS, &cors.allowed_methods),
        (header::ACCESS_CONTROL_REQUEST_HEADERS, header::ACCESS_CONTROL_ALLOW_HEADERS, &cors.allowed_headers),
    ] {
        let Some(asked) = request.get(question) else { continue };
        let value = if allows_all(allowed) { Some(asked.clone()) } else { allowed.0.join(", ").try_into().ok() };
        headers.extend(value.map(|value| (answer, value)));
        headers.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
    }
    headers
}

fn allows_all(list: &List) -> bool {
    list.0.iter().any(|name| name == "*")
}
