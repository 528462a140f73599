//! The flags of TLS, for the server and for the commands that call one.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

/// How the server proves who it is, and what it asks of its clients.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "TLS")]
pub struct TlsArgs {
    /// Serve HTTPS with the certificate in this PEM file, which its intermediates follow
    #[arg(long, value_name = "FILE")]
    pub ssl_certfile: Option<PathBuf>,
    /// The certificate's private key, without a password [default: the key in --ssl-certfile]
    #[arg(long, value_name = "FILE", requires = "ssl_certfile")]
    pub ssl_keyfile: Option<PathBuf>,
    /// The authorities whose certificates a client may show
    #[arg(long, value_name = "FILE", requires = "ssl_certfile")]
    pub ssl_ca_certs: Option<PathBuf>,
    /// Whether a client must show a certificate
    #[arg(long, value_name = "N", value_enum, default_value = "0")]
    pub ssl_cert_reqs: ClientCertificates,
    /// The ciphers that TLS 1.2 may use, as OpenSSL names them [default: ECDHE with AES-GCM or ChaCha20]
    #[arg(long, value_name = "LIST", requires = "ssl_certfile")]
    pub ssl_ciphers: Option<String>,
    /// Read those files again when they change
    #[arg(long, requires = "ssl_certfile")]
    pub enable_ssl_refresh: bool,
}

/// Whether a client must show a certificate, by the numbers of Python's `ssl`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum ClientCertificates {
    /// None is asked for
    #[value(name = "0")]
    Unasked,
    /// One that is shown must be valid
    #[value(name = "1")]
    Optional,
    /// Every client must show a valid one
    #[value(name = "2")]
    Required,
}

/// How a command gets into a running server.
#[derive(Args, Debug)]
#[command(next_help_heading = "Server")]
pub struct CallerArgs {
    /// The server's key
    #[arg(long, value_name = "KEY", env = "OPENAI_API_KEY", hide_env_values = true)]
    pub api_key: Option<String>,
    /// The authorities that may have signed its certificate [default: the system's]
    #[arg(long, value_name = "FILE")]
    pub ssl_ca_certs: Option<PathBuf>,
    /// Take any certificate, such as a self-signed one
    #[arg(long, conflicts_with = "ssl_ca_certs")]
    pub insecure: bool,
    /// A certificate to show to the server
    #[arg(long, value_name = "FILE")]
    pub ssl_certfile: Option<PathBuf>,
    /// Its private key [default: the key in --ssl-certfile]
    #[arg(long, value_name = "FILE", requires = "ssl_certfile")]
    pub ssl_keyfile: Option<PathBuf>,
}
