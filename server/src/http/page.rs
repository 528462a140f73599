//! The page at `/`, whose files are part of the binary.

use hyper::header::{self, HeaderValue};

use crate::api::{self, Response};

/// Should a model's text ever become markup, the browser still runs and loads nothing of it.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// One of the page's files.
#[derive(Clone, Copy)]
pub struct File {
    content_type: &'static str,
    text: &'static str,
}

impl File {
    /// The file at `path`, which has no slash at its end.
    pub fn at(path: &str) -> Option<Self> {
        let (content_type, text) = match path {
            "" => ("text/html; charset=utf-8", include_str!("../../ui/index.html")),
            "/ui/style.css" => ("text/css; charset=utf-8", include_str!("../../ui/style.css")),
            "/ui/chat.js" => (SCRIPT, include_str!("../../ui/chat.js")),
            "/ui/live.js" => (SCRIPT, include_str!("../../ui/live.js")),
            "/ui/markdown.js" => (SCRIPT, include_str!("../../ui/markdown.js")),
            _ => return None,
        };
        Some(Self { content_type, text })
    }

    /// The answer that serves it.
    pub fn response(self) -> Response {
        let mut response = api::whole(self.content_type, self.text.into());
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(POLICY));
        headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        response
    }
}
