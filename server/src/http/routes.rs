//! Which request goes where, and what it must pass on the way.

use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::{ALLOW, HeaderValue, WWW_AUTHENTICATE};
use hyper::{Method, Request, StatusCode};
use percent_encoding::percent_decode_str;
use serde_json::json;

use super::{access, body, page};
use crate::api::{self, ApiError, Endpoint, Response, Service};

/// A model's name follows, which may have slashes of its own.
const MODEL: &str = "/v1/models/";

#[derive(Clone, Copy)]
enum HttpRoute {
    Post(Endpoint),
    Models,
    Model,
    TokenizerInfo,
    Health,
    Ping,
    Metrics,
    Load,
    Version,
    Page(page::File),
}

impl HttpRoute {
    fn at(path: &str, with_page: bool) -> Option<Self> {
        if let Some(endpoint) = Endpoint::at(path) {
            return Some(Self::Post(endpoint));
        }
        Some(match path.trim_end_matches('/') {
            "/v1/models" => Self::Models,
            "/tokenizer_info" => Self::TokenizerInfo,
            "/health" => Self::Health,
            "/ping" => Self::Ping,
            "/metrics" => Self::Metrics,
            "/load" => Self::Load,
            "/version" => Self::Version,
            path if path.starts_with(MODEL) => Self::Model,
            path => Self::Page(page::File::at(path).filter(|_| with_page)?),
        })
    }

    fn methods(self) -> &'static str {
        match self {
            Self::Post(_) => "POST",
            Self::Ping => "GET, HEAD, POST",
            _ => "GET, HEAD",
        }
    }

    fn needs_key(self) -> bool {
        matches!(self, Self::Post(_) | Self::Models | Self::Model | Self::TokenizerInfo)
    }
}

/// Answers any request.
pub async fn answer(service: &Arc<Service>, gate: &access::Gate, request: Request<Incoming>) -> Response {
    let cors = match gate.admit(request.headers()) {
        Ok(cors) => cors,
        Err(refusal) => return refusal.response(),
    };
    let mut response = route(service, request).await.unwrap_or_else(ApiError::response);
    response.headers_mut().extend(cors);
    response
}

async fn route(service: &Arc<Service>, request: Request<Incoming>) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    if head.method == Method::OPTIONS {
        return Ok(api::empty());
    }
    let route = HttpRoute::at(head.uri.path(), !service.args.no_ui).ok_or_else(|| {
        ApiError::new(StatusCode::NOT_FOUND, "no such route; /v1/chat/completions and /v1/completions generate")
    })?;
    if !route.methods().split(", ").any(|method| method == head.method) {
        let message = format!("this route takes {}", route.methods());
        let mut response = ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message).response();
        response.headers_mut().insert(ALLOW, HeaderValue::from_static(route.methods()));
        return Ok(response);
    }
    if route.needs_key() && !access::has_key(&head.headers, &service.args.api_key) {
        let mut response = api::json(&json!({"error": "Unauthorized"}));
        *response.status_mut() = StatusCode::UNAUTHORIZED;
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        return Ok(response);
    }
    Ok(match route {
        HttpRoute::Post(endpoint) => {
            let body = body::read(&head.headers, body, service).await?;
            service.post(endpoint, head.headers, body).await?
        }
        HttpRoute::Models => api::json(&service.models()),
        HttpRoute::Model => {
            api::json(&service.model(&percent_decode_str(&head.uri.path()[MODEL.len()..]).decode_utf8_lossy())?)
        }
        HttpRoute::TokenizerInfo => api::json(service.engine.tokenizer().config()),
        HttpRoute::Health | HttpRoute::Ping => service.engine.health().map(|()| api::empty())?,
        HttpRoute::Metrics => api::whole(crate::metrics::CONTENT_TYPE, service.metrics.encode().into()),
        HttpRoute::Load => api::json(&json!({"server_load": service.metrics.live()})),
        HttpRoute::Page(file) => file.response(),
        HttpRoute::Version => api::json(&json!({"version": env!("CARGO_PKG_VERSION")})),
    })
}
