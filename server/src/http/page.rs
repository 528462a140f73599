//! The page at `/`, whose files are part of the binary.

use hyper::header::{self, HeaderValue};

use crate::api::{self, Response};

/// Should a model's text ever become markup, the browser still runs and loads nothing of it.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const HTML: &str = "text/html; charset=utf-8";
const STYLE: &str = "text/css; charset=utf-8";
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
            "" => (HTML, include_str!("../../ui/index.html")),
            "/ui/page.css" => (STYLE, include_str!("../../ui/page.css")),
            "/ui/transcript.css" => (STYLE, include_str!("../../ui/transcript.css")),
            "/ui/api.js" => (SCRIPT, include_str!("../../ui/api.js")),
            "/ui/attachments.js" => (SCRIPT, include_str!("../../ui/attachments.js")),
            "/ui/chat.js" => (SCRIPT, include_str!("../../ui/chat.js")),
            "/ui/clipboard.js" => (SCRIPT, include_str!("../../ui/clipboard.js")),
            "/ui/composer.js" => (SCRIPT, include_str!("../../ui/composer.js")),
            "/ui/conversation.js" => (SCRIPT, include_str!("../../ui/conversation.js")),
            "/ui/dom.js" => (SCRIPT, include_str!("../../ui/dom.js")),
            "/ui/inline.js" => (SCRIPT, include_str!("../../ui/inline.js")),
            "/ui/live.js" => (SCRIPT, include_str!("../../ui/live.js")),
            "/ui/markdown.js" => (SCRIPT, include_str!("../../ui/markdown.js")),
            "/ui/notice.js" => (SCRIPT, include_str!("../../ui/notice.js")),
            "/ui/scroll.js" => (SCRIPT, include_str!("../../ui/scroll.js")),
            "/ui/settings.js" => (SCRIPT, include_str!("../../ui/settings.js")),
            "/ui/status.js" => (SCRIPT, include_str!("../../ui/status.js")),
            "/ui/store.js" => (SCRIPT, include_str!("../../ui/store.js")),
            "/ui/transcript.js" => (SCRIPT, include_str!("../../ui/transcript.js")),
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
