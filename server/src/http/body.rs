//! Reads a request's body, within the limits on its size and time.

use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::header::CONTENT_TYPE;
use hyper::{HeaderMap, StatusCode};

use crate::api::ApiError;
use crate::cli::HttpLimits;

/// The bytes of a body that claims to be JSON.
pub async fn read(headers: &HeaderMap, mut body: Incoming, limits: &HttpLimits) -> Result<Vec<u8>, ApiError> {
    // A browser sends other types to any origin without asking it first.
    let media_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    if !media_type.is_some_and(|name| name.trim().eq_ignore_ascii_case("application/json")) {
        return Err(ApiError::new(StatusCode::BAD_REQUEST, "send the header `Content-Type: application/json`"));
    }
    let most = limits.max_body_bytes;
    let reading = async {
        let mut bytes = Vec::new();
        loop {
            if body.size_hint().lower().saturating_add(bytes.len() as u64) > most as u64 {
                let message = format!("the body is larger than the limit of {most} bytes (--max-body-bytes)");
                return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            match body.frame().await {
                Some(Ok(frame)) => bytes.extend_from_slice(frame.data_ref().map_or(&[], |data| data)),
                Some(Err(error)) => return Err(ApiError::new(StatusCode::BAD_REQUEST, error.to_string())),
                None => return Ok(bytes),
            }
        }
    };
    tokio::time::timeout(limits.body_timeout, reading).await.unwrap_or_else(|_| {
        let message = format!("the body did not arrive within {:?} (--body-timeout)", limits.body_timeout);
        Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message))
    })
}
