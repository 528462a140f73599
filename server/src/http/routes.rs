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
/// A response's id follows.
const RESPONSE: &str = "/v1/responses/";

#[derive(Clone, Copy)]
enum HttpRoute {
    Post(Endpoint),
    Models,
    Model,
    StoredResponse,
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
            path if path.strip_prefix(RESPONSE).is_some_and(|id| id.starts_with("resp_") && !id.contains('/')) => {
                Self::StoredResponse
            }
            path => Self::Page(page::File::at(path).filter(|_| with_page)?),
        })
    }

    fn methods(self) -> &'static str {
        match self {
            Self::Post(_) => "POST",
            Self::StoredResponse => "GET, HEAD, DELETE",
            Self::Ping => "GET, HEAD, POST",
            _ => "GET, HEAD",
        }
    }

    fn needs_key(self) -> bool {
        matches!(self, Self::Post(_) | Self::Models | Self::Model | Self::StoredResponse | Self::TokenizerInfo)
    }
}

/// Answers any request.
pub async fn answer(service: &Arc<Service>, gate: &access::Gate, request: Request<Incoming>) -> Response {
    let endpoint = Endpoint::at(request.uri().path());
    let cors = match gate.admit(request.headers()) {
        Ok(cors) => cors,
        Err(error) => return refusal(endpoint, &error),
    };
    let mut response = route(service, request).await.unwrap_or_else(|error| refusal(endpoint, &error));
    response.headers_mut().extend(cors);
    response
}

/// The answer that tells of an error, in the shape that the clients of its endpoint read.
fn refusal(endpoint: Option<Endpoint>, error: &ApiError) -> Response {
    let is_unauthorized = error.status() == StatusCode::UNAUTHORIZED;
    let body = match endpoint {
        Some(endpoint @ (Endpoint::Messages | Endpoint::CountTokens)) => endpoint.error_body(error),
        // As vLLM words it.
        _ if is_unauthorized => json!({"error": "Unauthorized"}),
        Some(endpoint) => endpoint.error_body(error),
        None => error.body(),
    };
    let mut response = error.response_with(&body);
    if is_unauthorized {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

async fn route(service: &Arc<Service>, request: Request<Incoming>) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    if head.method == Method::OPTIONS {
        return Ok(api::empty());
    }
    let route = HttpRoute::at(head.uri.path(), !service.args.no_ui).ok_or_else(|| {
        ApiError::new(StatusCode::NOT_FOUND, "no such route; /v1/chat/completions, /v1/messages and /v1/responses chat")
    })?;
    if !route.methods().split(", ").any(|method| method == head.method) {
        let message = format!("this route takes {}", route.methods());
        let mut response =
            refusal(Endpoint::at(head.uri.path()), &ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message));
        response.headers_mut().insert(ALLOW, HeaderValue::from_static(route.methods()));
        return Ok(response);
    }
    if route.needs_key() && !access::has_key(&head.headers, &service.args.api_key) {
        return Err(ApiError::new(
            StatusCode::UNAUTHORIZED,
            "send the server's key as x-api-key, or as a bearer token",
        ));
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
        HttpRoute::StoredResponse => {
            let id = head.uri.path()[RESPONSE.len()..].trim_end_matches('/');
            if head.uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "stream=true")) {
                return Err(ApiError::bad_request("a stored response cannot be streamed again"));
            }
            if head.method == Method::DELETE {
                service.responses.delete(id)?
            } else {
                service.responses.retrieve(id)?
            }
        }
        HttpRoute::TokenizerInfo => api::json(service.engine.tokenizer().config()),
        HttpRoute::Health | HttpRoute::Ping => service.engine.health().map(|()| api::empty())?,
        HttpRoute::Metrics => api::whole(crate::metrics::CONTENT_TYPE, service.metrics.encode().into()),
        HttpRoute::Load => api::json(&json!({"server_load": service.metrics.live()})),
        HttpRoute::Page(file) => file.response(),
        HttpRoute::Version => api::json(&json!({"version": env!("CARGO_PKG_VERSION")})),
    })
}
