//! Refusals and failures, in vLLM's shape. A client's mistake is never a 5xx, which a router would retry.

use hyper::StatusCode;
use hyper::header::{HeaderValue, RETRY_AFTER};
use serde_json::{Value, json};

use super::{Endpoint, Response};

/// Why a request got no reply.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    status: StatusCode,
    message: String,
    /// The field at fault. Its name is ours, never the client's text.
    param: Option<String>,
}

impl ApiError {
    /// An error about no field in particular.
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None }
    }

    /// 400.
    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// 503.
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    /// 400 about `field`, which the message opens with. The body itself has no name.
    pub(super) fn invalid(field: &str, complaint: impl std::fmt::Display) -> Self {
        if field.is_empty() {
            return Self::bad_request(format!("the body {complaint}"));
        }
        Self::bad_request(format!("{field} {complaint}")).about(field)
    }

    pub(super) fn about(self, field: &str) -> Self {
        Self { param: Some(field.to_owned()), ..self }
    }

    /// Its status.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// The same error for an API in which the first of each pair of fields is called by the second.
    pub(super) fn renamed(&self, fields: &[(&str, &str)]) -> Self {
        let mut error = Self { status: self.status, message: self.message.clone(), param: self.param.clone() };
        for &(ours, theirs) in fields {
            error.message = error.message.replace(&format!("`{ours}`"), &format!("`{theirs}`"));
            if self.param.as_deref() == Some(ours) {
                error = error.about(theirs);
            }
        }
        error
    }

    /// In the shape of OpenAI's API.
    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::NOT_FOUND => "NotFoundError",
            StatusCode::TOO_MANY_REQUESTS => "RateLimitError",
            StatusCode::SERVICE_UNAVAILABLE => "ServiceUnavailableError",
            status if status.is_server_error() => "InternalServerError",
            _ => "BadRequestError",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.status.as_u16()}})
    }

    /// The answer that tells of it.
    pub fn response(&self) -> Response {
        self.response_with(&self.body())
    }

    /// The answer that tells of it in this body.
    pub fn response_with(&self, body: &Value) -> Response {
        let mut response = super::json(body);
        *response.status_mut() = self.status;
        if matches!(self.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
            response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }

    /// Leaves out the message, which may quote the request.
    pub(super) fn log(&self, endpoint: Endpoint) {
        tracing::info!(?endpoint, status = self.status.as_u16(), field = self.param.as_deref(), "refused");
    }
}

impl From<jumar::Error> for ApiError {
    fn from(error: jumar::Error) -> Self {
        use jumar::Error;
        match error {
            Error::InvalidRequest { field, message, .. } => Self::bad_request(message).about(field),
            Error::Overloaded(message) => Self::new(StatusCode::TOO_MANY_REQUESTS, message),
            Error::Stopped(message) => Self::unavailable(message),
            error => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
        }
    }
}

/// The start of a client's text, to quote in a message.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(100) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
