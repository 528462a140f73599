//! The listening socket, and the descriptors behind its connections.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket};

/// A burst of clients waits here while the I/O thread is busy. The kernel cuts it to `net.core.somaxconn`.
const BACKLOG: u32 = 65_535;

/// A port that is ours, and that refuses connections until the model is loaded.
pub struct Socket(TcpSocket);

impl Socket {
    /// Takes the port.
    pub fn bind(host: &str, port: u16) -> Result<Self, String> {
        let bound = (host.trim_matches(['[', ']']), port).to_socket_addrs().and_then(|addresses| {
            // Clients try `localhost` over both, and more of them know only IPv4.
            let address = addresses.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::AddrNotAvailable)?;
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            Ok(Self(socket))
        });
        bound.map_err(|error| format!("cannot listen on {host}:{port}: {error}. Choose another --host or --port"))
    }

    /// Starts to take connections.
    pub(super) fn listen(self) -> Result<TcpListener, String> {
        self.0.listen(BACKLOG).map_err(|error| format!("cannot listen: {error}. Choose another --port"))
    }
}

/// Raises the soft limit on open files to the hard one, and returns it. `None` means that there is no limit.
pub(super) fn raise_descriptor_limit() -> Option<u64> {
    let limit = getrlimit(Resource::Nofile);
    match setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        Ok(()) => limit.maximum,
        Err(_) => limit.current,
    }
}
