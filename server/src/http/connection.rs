//! One connection, from its handshake to its last byte.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{self, AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;
use tracing::debug;

use super::access::Gate;
use super::{Tls, routes};
use crate::api::{ApiError, Service};

/// How long a refused client has to send its request and read the answer.
const PARTING: Duration = Duration::from_secs(2);
/// The most bytes of headers, and of output that waits in the server for one connection.
const BUFFER: usize = 64 << 10;
/// The first byte of every TLS handshake.
const HANDSHAKE: u8 = 0x16;

/// What all connections share.
pub(super) struct Site {
    pub service: Arc<Service>,
    pub gate: Gate,
    pub tls: Option<Tls>,
}

/// A connection's bytes, with or without TLS.
trait Transport: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Transport for T {}

/// Answers a connection's requests until it closes, or the server drains.
pub(super) async fn serve(mut stream: TcpStream, site: Arc<Site>, mut draining: watch::Receiver<bool>) {
    let limits = &site.service.args.limits;
    if let Err(error) = tune(&stream, limits.send_timeout) {
        debug!("cannot set a connection's options: {error}");
    }
    let Some(tls) = &site.tls else { return answer(stream, &site, draining).await };
    let shaken = tokio::select! {
        shaken = timeout(limits.header_timeout, shake_hands(&mut stream, tls)) => shaken,
        _ = draining.changed() => return,
    };
    if let Ok(Some(secured)) = shaken {
        answer(secured, &site, draining).await;
    }
}

/// Tells a client that the server has its `most` connections open.
pub(super) async fn turn_away(mut stream: TcpStream, site: Arc<Site>, most: usize) {
    let message = format!("the server has its limit of {most} connections open (--max-connections); try again later");
    let error = ApiError::unavailable(message);
    let refusal = async {
        let Some(tls) = &site.tls else { return refuse(stream, &error).await };
        if let Some(secured) = shake_hands(&mut stream, tls).await {
            refuse(secured, &error).await;
        }
    };
    timeout(PARTING, refusal).await.ok();
}

/// The secured stream, or nothing once the client has been told why not. It is boxed, or every connection's task would
/// have its size.
async fn shake_hands<'a>(stream: &'a mut TcpStream, tls: &Tls) -> Option<Box<TlsStream<&'a mut TcpStream>>> {
    let mut first = [HANDSHAKE];
    stream.peek(&mut first).await.ok()?;
    if first != [HANDSHAKE] {
        let error = ApiError::bad_request("this server speaks TLS; call it with https://");
        timeout(PARTING, refuse(stream, &error)).await.ok();
        return None;
    }
    match Box::pin(tls.acceptor().accept(stream).into_fallible()).await {
        Ok(secured) => Some(Box::new(secured)),
        Err((error, stream)) => {
            debug!("a handshake failed: {error}");
            timeout(PARTING, part(stream)).await.ok();
            None
        }
    }
}

async fn answer(mut stream: impl Transport, site: &Arc<Site>, mut draining: watch::Receiver<bool>) {
    {
        let answer = service_fn(|request| {
            let site = Arc::clone(site);
            async move { Ok::<_, Infallible>(routes::answer(&site.service, &site.gate, request).await) }
        });
        // Half-closed connections stay off: a client that leaves drops its request, and so cancels it.
        let mut connection = pin!(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(site.service.args.limits.header_timeout)
                .max_buf_size(BUFFER)
                .serve_connection(TokioIo::new(&mut stream), answer)
        );
        let outcome = tokio::select! {
            outcome = connection.as_mut() => outcome,
            _ = draining.changed() => {
                connection.as_mut().graceful_shutdown();
                connection.await.ok();
                return;
            }
        };
        if let Err(error) = outcome {
            debug!("a connection ended: {error}");
        }
    }
    tokio::select! {
        _ = timeout(PARTING, part(stream)) => {}
        _ = draining.changed() => {}
    }
}

fn tune(stream: &TcpStream, send_timeout: Duration) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let socket = SockRef::from(stream);
    // Finds a host that has vanished while its reply is still being generated.
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)))?;
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(send_timeout.min(Duration::from_millis(i32::MAX as u64))))?;
    Ok(())
}

/// Answers the first request with `error`, and closes.
async fn refuse(mut stream: impl Transport, error: &ApiError) {
    let answer = service_fn(|_| std::future::ready(Ok::<_, Infallible>(error.response())));
    http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(&mut stream), answer).await.ok();
    part(stream).await.ok();
}

/// Reads on until the client closes. To close on unread bytes is to reset, and the client may then lose the refusal
/// that explains why they were not read.
async fn part(mut stream: impl Transport) -> io::Result<u64> {
    stream.shutdown().await?;
    io::copy(&mut stream, &mut io::sink()).await
}
