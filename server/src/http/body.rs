//! Reads a request's body, within the limits on its size and time.

use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::header::CONTENT_TYPE;
use hyper::{HeaderMap, StatusCode};

use crate::api::{ApiError, Held, Service};

/// The bytes of a body that claims to be JSON.
pub async fn read(headers: &HeaderMap, mut body: Incoming, service: &Service) -> Result<Held, ApiError> {
    // A browser sends other types to any origin without asking it first.
    let media_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    if !media_type.is_some_and(|name| name.trim().eq_ignore_ascii_case("application/json")) {
        return Err(ApiError::bad_request("send the header `Content-Type: application/json`"));
    }
    let limits = &service.args.limits;
    let most = limits.max_body_bytes;
    let reading = async {
        let mut held = Held::new(service.budget.hold());
        loop {
            if body.size_hint().lower().saturating_add(held.bytes.len() as u64) > most as u64 {
                let message = format!("the body is larger than the limit of {most} bytes (--max-body-bytes)");
                return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            match body.frame().await {
                Some(Ok(frame)) => held.extend(frame.data_ref().map_or(&[], |data| data))?,
                Some(Err(error)) => return Err(ApiError::bad_request(error.to_string())),
                None => return Ok(held),
            }
        }
    };
    tokio::time::timeout(limits.body_timeout, reading).await.unwrap_or_else(|_| {
        let message = format!("the body did not arrive within {:?} (--body-timeout)", limits.body_timeout);
        Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message))
    })
}
