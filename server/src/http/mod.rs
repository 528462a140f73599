//! Moves bytes: sockets, connections, routes, and the limits on each. Nothing here blocks an I/O thread.

mod access;
mod body;
mod page;
mod routes;
mod server;
mod socket;

pub use server::Server;
pub use socket::Socket;
