//! The threads that serve this host's bundles to its peers, and fetch theirs.

use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use jumar_actors::blocks::Fetch;
use jumar_actors::{Depot, DepotStats, Page};
use jumar_devices::{PageFormat, host};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::Roster;
use super::wire::{self, Bundle, Hello, Wanted};
use crate::{Error, Result, TransferSettings};

/// One thread seals or opens a few GB in a second.
const THREADS: usize = 4;
/// More connections wait in the kernel, so that strangers cannot use up the process's files.
const CONNECTIONS: usize = 256;
/// A stranger can keep a connection for no longer.
const HELLO_PATIENCE: Duration = Duration::from_secs(2);
/// By default, bundles may take one part in this many of the host's free memory.
const MEMORY_PARTS: usize = 4;

pub(in crate::runtime) struct Dock {
    /// Where it listens, if this host hands prompts over.
    pub(in crate::runtime) address: Option<SocketAddr>,
    /// Known once all ranks have their caches.
    pub(super) roster: OnceLock<Roster>,
    replicas: Range<usize>,
    depots: Arc<Depots>,
    epoch: Instant,
    spawner: Handle,
    threads: Mutex<Option<Runtime>>,
}

/// One for each local replica.
struct Depots(Mutex<Vec<Depot<Bundle>>>);

impl Dock {
    /// Takes the port at once, so that a clash shows before the model is loaded.
    pub(in crate::runtime) fn open(settings: &TransferSettings, replicas: Range<usize>) -> Result<Self> {
        let threads =
            Builder::new_multi_thread().worker_threads(THREADS).thread_name("jumar-dock").enable_all().build();
        let threads =
            threads.map_err(|error| Error::Startup(format!("cannot start threads for transfers: {error}")))?;
        let share = || Ok::<_, Error>(host::memory()?.free / MEMORY_PARTS);
        let mut dock = Self {
            address: None,
            roster: OnceLock::new(),
            replicas,
            depots: Arc::new(Depots(Mutex::default())),
            epoch: Instant::now(),
            spawner: threads.handle().clone(),
            threads: Mutex::new(Some(threads)),
        };
        if settings.hands_over {
            let bytes = settings.buffer_bytes.map_or_else(share, Ok)? / dock.replicas.len();
            *dock.depots.lock() = dock.replicas.clone().map(|_| Depot::new(bytes, settings.lifetime)).collect();
            dock.address = Some(dock.listen(settings)?);
        }
        Ok(dock)
    }

    fn listen(&self, settings: &TransferSettings) -> Result<SocketAddr> {
        // Processes that share a host and a launch line differ in their first replica.
        let offset = if settings.port == 0 { 0 } else { self.replicas.start };
        let port = usize::from(settings.port) + offset;
        let bind = || {
            let listener = std::net::TcpListener::bind((settings.address, port.try_into().map_err(io::Error::other)?))?;
            listener.set_nonblocking(true)?;
            let _inside = self.spawner.enter();
            io::Result::Ok((listener.local_addr()?, TcpListener::from_std(listener)?))
        };
        let (address, listener) = bind().map_err(|error| {
            Error::Startup(format!(
                "cannot listen for transfers on port {port} of {}: {error}; in --kv-transfer-config, kv_ip must be this \
                 host's, and kv_port must be free",
                settings.address
            ))
        })?;
        self.spawner.spawn(serve(listener, self.depots.clone(), settings.stall_timeout));
        Ok(address)
    }

    /// Keeps a bundle of `bytes` for its taker. Returns false if it can never fit.
    pub(in crate::runtime) fn keep(&self, replica: usize, bundle: Bundle, bytes: usize) -> bool {
        let depot = &mut self.depots.lock()[replica - self.replicas.start];
        depot.put(wire::label(&bundle.key), bundle, bytes, self.epoch.elapsed())
    }

    /// Gives up the bundles whose time is over, and says how each replica's stand.
    pub(in crate::runtime) fn review(&self) -> Vec<(usize, DepotStats)> {
        let review = |depot: &mut Depot<Bundle>| {
            depot.expire(self.epoch.elapsed());
            depot.stats()
        };
        self.replicas.clone().zip(self.depots.lock().iter_mut().map(review)).collect()
    }

    /// Hands each page of a bundle to `deliver`, or `None` in place of the rest. It has no timeout but the handle.
    pub(in crate::runtime) fn fetch(
        &self,
        Fetch { claim, positions, .. }: Fetch,
        format: Arc<PageFormat>,
        block_size: usize,
        deliver: impl Fn(Option<Page>) + Send + Sync + 'static,
    ) -> AbortHandle {
        let task = self.spawner.spawn(async move {
            let wanted = Wanted { key: claim.key, format: &format, block_size, positions };
            let outcome = match TcpStream::connect(claim.peer).await {
                Ok(mut stream) => wire::take(&mut stream, &wanted, |page| deliver(Some(page))).await,
                Err(error) => Err(error),
            };
            if let Err(error) = outcome {
                tracing::warn!("A prompt is computed here, since its transfer from {} failed: {error}", claim.peer);
                deliver(None);
            }
        });
        task.abort_handle()
    }

    /// Closes the port and ends all transfers. It never blocks.
    pub(in crate::runtime) fn close(&self) {
        if let Some(threads) = self.threads.lock().unwrap_or_else(PoisonError::into_inner).take() {
            threads.shutdown_background();
        }
    }
}

impl Drop for Dock {
    fn drop(&mut self) {
        self.close();
    }
}

impl Depots {
    fn lock(&self) -> MutexGuard<'_, Vec<Depot<Bundle>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn serve(listener: TcpListener, depots: Arc<Depots>, patience: Duration) {
    let seats = Arc::new(Semaphore::new(CONNECTIONS));
    while let Ok(seat) = seats.clone().acquire_owned().await {
        let Ok((stream, from)) = listener.accept().await else {
            // The process is out of files, which only time can mend.
            sleep(HELLO_PATIENCE / 20).await;
            continue;
        };
        let depots = depots.clone();
        tokio::spawn(async move {
            if let Err(error) = answer(stream, &depots, patience).await {
                tracing::debug!("A transfer to {from} failed: {error}");
            }
            drop(seat);
        });
    }
}

async fn answer(mut stream: TcpStream, depots: &Depots, patience: Duration) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let hello = timeout(HELLO_PATIENCE, Hello::read(&mut stream)).await??;
    let bundle = depots.lock().iter_mut().find_map(|depot| depot.take(&hello.label));
    wire::give(&mut stream, &hello, bundle.ok_or(io::ErrorKind::NotFound)?, patience).await
}
