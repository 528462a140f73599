//! Reads the certificates and the keys that flags name.

use std::path::Path;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::text_file;

/// The algorithms that they are used with.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds without CMake")]
pub fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// The text of a PEM file, with the flag and the path that an error about it opens with.
#[derive(PartialEq, Eq)]
pub struct Pem {
    name: String,
    text: String,
}

impl Pem {
    /// Reads the file that `flag` names.
    pub fn read(flag: &str, path: &Path) -> Result<Self, String> {
        let name = format!("{flag} {}", path.display());
        let text = text_file::read(path).map_err(|cause| format!("{name}: {cause}"))?;
        Ok(Self { name, text })
    }

    /// All of it.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Its certificates, of which there is at least one.
    pub fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, String> {
        let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(self.text.as_bytes()).collect();
        let certificates = certificates.map_err(|error| self.fault(error))?;
        if certificates.is_empty() {
            return Err(self.fault("the file has no line -----BEGIN CERTIFICATE-----; give it in PEM"));
        }
        Ok(certificates)
    }

    /// Its first private key.
    pub fn key(&self) -> Result<PrivateKeyDer<'static>, String> {
        if self.text.contains("BEGIN ENCRYPTED") || self.text.contains("4,ENCRYPTED") {
            return Err(self.fault("the key has a password; remove that with `openssl pkey`"));
        }
        PrivateKeyDer::from_pem_slice(self.text.as_bytes())
            .map_err(|error| self.fault(format_args!("{error}; give the private key in PEM with --ssl-keyfile")))
    }

    /// An error about it.
    pub fn fault(&self, cause: impl std::fmt::Display) -> String {
        format!("{}: {cause}", self.name)
    }
}
