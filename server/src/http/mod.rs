//! Moves bytes: sockets, connections, routes, and the limits on each. Nothing here blocks an I/O thread.

mod access;
mod body;
mod connection;
mod page;
mod routes;
mod server;
mod socket;
mod tls;

pub use server::Server;
pub use socket::Socket;
pub use tls::Tls;
