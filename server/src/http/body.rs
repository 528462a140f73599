//! Reads a request's body, within the limits on its size and time.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::header::CONTENT_TYPE;
use hyper::{HeaderMap, StatusCode};

use crate::api::ApiError;
use crate::cli::HttpLimits;

/// The bytes of every [`Held`] in the process.
static TOTAL: AtomicUsize = AtomicUsize::new(0);

/// A body in memory, which counts towards the limit on all of them until it is dropped.
#[derive(Default)]
pub struct Held(Vec<u8>);

impl Held {
    fn extend(&mut self, data: &[u8], limits: &HttpLimits) -> Result<(), ApiError> {
        self.0.extend_from_slice(data);
        // A body that is allowed on its own must be able to get in.
        let most = limits.max_total_body_bytes.max(limits.max_body_bytes);
        if TOTAL.fetch_add(data.len(), Relaxed) + data.len() > most {
            let message = format!("the server holds its limit of {most} bytes of requests (--max-total-body-bytes)");
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message));
        }
        Ok(())
    }
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        TOTAL.fetch_sub(self.0.len(), Relaxed);
    }
}

/// The bytes of a body that claims to be JSON.
pub async fn read(headers: &HeaderMap, mut body: Incoming, limits: &HttpLimits) -> Result<Held, ApiError> {
    // A browser sends other types to any origin without asking it first.
    let media_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    if !media_type.is_some_and(|name| name.trim().eq_ignore_ascii_case("application/json")) {
        return Err(ApiError::new(StatusCode::BAD_REQUEST, "send the header `Content-Type: application/json`"));
    }
    let most = limits.max_body_bytes;
    let reading = async {
        let mut held = Held::default();
        loop {
            if body.size_hint().lower().saturating_add(held.0.len() as u64) > most as u64 {
                let message = format!("the body is larger than the limit of {most} bytes (--max-body-bytes)");
                return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            match body.frame().await {
                Some(Ok(frame)) => held.extend(frame.data_ref().map_or(&[], |data| data), limits)?,
                Some(Err(error)) => return Err(ApiError::new(StatusCode::BAD_REQUEST, error.to_string())),
                None => return Ok(held),
            }
        }
    };
    tokio::time::timeout(limits.body_timeout, reading).await.unwrap_or_else(|_| {
        let message = format!("the body did not arrive within {:?} (--body-timeout)", limits.body_timeout);
        Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message))
    })
}
