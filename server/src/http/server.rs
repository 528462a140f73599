//! Accepts connections, serves each on a task of its own, and drains them on request.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{self, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use super::access::Gate;
use super::routes;
use super::socket::{Socket, raise_descriptor_limit};
use crate::api::{ApiError, Service};

/// Descriptors that connections leave for the engine, the logs and the refusals.
const SPARE_DESCRIPTORS: usize = 64;
/// How long a refused client has to send its request and read the answer.
const PARTING: Duration = Duration::from_secs(2);
/// The most bytes of headers, and of output that waits in the server for one connection.
const BUFFER: usize = 64 << 10;

/// A server that is taking requests.
pub struct Server {
    /// The acceptor and every connection hold a receiver.
    draining: watch::Sender<bool>,
}

impl Server {
    /// Starts to listen.
    pub fn start(socket: Socket, service: Arc<Service>) -> Result<Self, String> {
        let wanted = service.args.limits.max_connections;
        let descriptors = raise_descriptor_limit().map_or(usize::MAX, |limit| limit as usize);
        let room = descriptors.saturating_sub(SPARE_DESCRIPTORS).max(descriptors / 2);
        if room < wanted {
            warn!("the limit of {descriptors} open files leaves room for {room} connections; `ulimit -n` raises it");
        }
        let listener = socket.listen()?;
        let address = listener.local_addr().map_err(|error| error.to_string())?;
        let reach = if address.ip().is_loopback() { " (this host only; --host 0.0.0.0 lets others in)" } else { "" };
        info!("serving {:?} at http://{address}{reach}", service.name());
        let (draining, receiver) = watch::channel(false);
        let gate = Arc::new(Gate::new(&service.args.browsers, &service.args.host, address.ip()));
        tokio::spawn(accept(listener, service, gate, wanted.min(room).min(Semaphore::MAX_PERMITS), receiver));
        Ok(Self { draining })
    }

    /// Closes the port and the idle connections, and waits for the others to finish their requests.
    pub async fn drain(&self) {
        self.draining.send_replace(true);
        self.draining.closed().await;
    }
}

async fn accept(
    listener: TcpListener,
    service: Arc<Service>,
    gate: Arc<Gate>,
    most: usize,
    mut draining: watch::Receiver<bool>,
) {
    let places = Arc::new(Semaphore::new(most));
    let mut last_warning: Option<Instant> = None;
    let mut warn_rarely = |message: String| {
        if last_warning.is_none_or(|time| time.elapsed().as_secs() >= 10) {
            last_warning = Some(Instant::now());
            warn!("{message}");
        }
    };
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = draining.changed() => return,
        };
        match accepted.map(|(stream, _)| (stream, Arc::clone(&places).try_acquire_owned())) {
            Ok((stream, Ok(place))) => {
                let connection = serve(stream, Arc::clone(&service), Arc::clone(&gate), draining.clone());
                tokio::spawn(async move {
                    connection.await;
                    drop(place);
                });
            }
            Ok((stream, Err(_))) => {
                warn_rarely(format!("{most} connections are open, and more are refused; see --max-connections"));
                tokio::spawn(timeout(PARTING, refuse(stream, most)));
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            // Descriptors or memory have run out. The client waits in the backlog until some are back.
            Err(error) => {
                warn_rarely(format!("cannot accept a connection: {error}"));
                sleep(Duration::from_millis(50)).await;
            }
        }
    }
}

async fn serve(mut stream: TcpStream, service: Arc<Service>, gate: Arc<Gate>, mut draining: watch::Receiver<bool>) {
    let limits = &service.args.limits;
    if let Err(error) = tune(&stream, limits.send_timeout) {
        debug!("cannot set a connection's options: {error}");
    }
    {
        let answer = service_fn(|request| {
            let service = Arc::clone(&service);
            let gate = Arc::clone(&gate);
            async move { Ok::<_, Infallible>(routes::answer(&service, &gate, request).await) }
        });
        // Half-closed connections stay off: a client that leaves drops its request, and so cancels it.
        let mut connection = pin!(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(limits.header_timeout)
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
        _ = timeout(PARTING, part(&mut stream)) => {}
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

async fn refuse(mut stream: TcpStream, most: usize) {
    let message = format!("the server has its limit of {most} connections open (--max-connections); try again later");
    let answer = service_fn(|_| std::future::ready(Ok::<_, Infallible>(ApiError::unavailable(&message).response())));
    http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(&mut stream), answer).await.ok();
    part(&mut stream).await.ok();
}

/// Reads on until the client closes. To close on unread bytes is to reset, and the client may then lose the refusal
/// that explains why they were not read.
async fn part(stream: &mut TcpStream) -> io::Result<u64> {
    stream.shutdown().await?;
    io::copy(stream, &mut io::sink()).await
}
