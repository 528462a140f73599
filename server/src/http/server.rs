//! Accepts connections, serves each on a task of its own, and drains them on request.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio::time::sleep;
use tracing::{info, warn};

use super::Tls;
use super::access::Gate;
use super::connection::{Site, serve, turn_away};
use super::socket::{Socket, raise_descriptor_limit};
use crate::api::Service;

/// Descriptors that connections leave for the engine, the logs and the refusals.
const SPARE_DESCRIPTORS: usize = 64;

/// A server that is taking requests.
pub struct Server {
    /// The acceptor and every connection hold a receiver.
    draining: watch::Sender<bool>,
}

impl Server {
    /// Starts to listen.
    pub fn start(socket: Socket, tls: Option<Tls>, service: Arc<Service>) -> Result<Self, String> {
        let wanted = service.args.limits.max_connections;
        let descriptors = raise_descriptor_limit().map_or(usize::MAX, |limit| limit as usize);
        let room = descriptors.saturating_sub(SPARE_DESCRIPTORS).max(descriptors / 2);
        if room < wanted {
            warn!("the limit of {descriptors} open files leaves room for {room} connections; `ulimit -n` raises it");
        }
        let listener = socket.listen()?;
        let address = listener.local_addr().map_err(|error| error.to_string())?;
        let reach = if address.ip().is_loopback() { " (this host only; --host 0.0.0.0 lets others in)" } else { "" };
        let scheme = if tls.is_some() { "https" } else { "http" };
        info!("serving {:?} at {scheme}://{address}{reach}", service.name());
        let (draining, receiver) = watch::channel(false);
        let site = Arc::new(Site { gate: Gate::new(&service.args, address.ip()), service, tls });
        tokio::spawn(accept(listener, site, wanted.min(room).min(Semaphore::MAX_PERMITS), receiver));
        Ok(Self { draining })
    }

    /// Closes the port and the idle connections, and waits for the others to finish their requests.
    pub async fn drain(&self) {
        self.draining.send_replace(true);
        self.draining.closed().await;
    }
}

async fn accept(listener: TcpListener, site: Arc<Site>, most: usize, mut draining: watch::Receiver<bool>) {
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
                let connection = serve(stream, Arc::clone(&site), draining.clone());
                tokio::spawn(async move {
                    connection.await;
                    drop(place);
                });
            }
            Ok((stream, Err(_))) => {
                warn_rarely(format!("{most} connections are open, and more are refused; see --max-connections"));
                tokio::spawn(turn_away(stream, Arc::clone(&site), most));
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
