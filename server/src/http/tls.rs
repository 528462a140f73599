//! The server's side of TLS: its certificate, its ciphers, and what it asks of clients.

use std::sync::Arc;
use std::time::Duration;

use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::cipher_suite as suite;
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{RootCertStore, ServerConfig, SupportedCipherSuite};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tracing::{info, warn};

use crate::cli::{ClientCertificates, TlsArgs};
use crate::pem::{self, Pem};

/// How often the files are read for changes. Reading also notices a link that has been pointed elsewhere.
const REFRESH: Duration = Duration::from_secs(1);

/// The ciphers of TLS 1.2 under OpenSSL's names.
static CIPHERS: [(&str, &SupportedCipherSuite); 6] = [
    ("ECDHE-ECDSA-AES128-GCM-SHA256", &suite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256),
    ("ECDHE-ECDSA-AES256-GCM-SHA384", &suite::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384),
    ("ECDHE-ECDSA-CHACHA20-POLY1305", &suite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256),
    ("ECDHE-RSA-AES128-GCM-SHA256", &suite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256),
    ("ECDHE-RSA-AES256-GCM-SHA384", &suite::TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384),
    ("ECDHE-RSA-CHACHA20-POLY1305", &suite::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256),
];

/// What the next handshake is made with.
#[derive(Clone)]
pub struct Tls(watch::Receiver<Arc<ServerConfig>>);

#[derive(PartialEq, Eq)]
struct Files {
    certificate: Pem,
    key: Option<Pem>,
    authorities: Option<Pem>,
}

impl Tls {
    /// Reads the files, if the flags ask for TLS.
    pub fn open(args: &TlsArgs) -> Result<Option<Self>, String> {
        match (args.ssl_cert_reqs, &args.ssl_ca_certs) {
            (ClientCertificates::Unasked, Some(_)) => {
                warn!("--ssl-ca-certs has no effect: no client is asked for a certificate without --ssl-cert-reqs 2");
            }
            (ClientCertificates::Optional | ClientCertificates::Required, None) => {
                return Err("--ssl-cert-reqs needs --ssl-ca-certs, with the authorities of the clients".to_owned());
            }
            _ => {}
        }
        let Some(files) = Files::read(args)? else { return Ok(None) };
        let (sender, receiver) = watch::channel(files.config(args)?);
        if args.enable_ssl_refresh {
            let args = args.clone();
            let thread = std::thread::Builder::new().name("tls".into());
            thread.spawn(move || refresh(&args, files, &sender)).map_err(|error| error.to_string())?;
        }
        Ok(Some(Self(receiver)))
    }

    pub(super) fn acceptor(&self) -> TlsAcceptor {
        Arc::clone(&self.0.borrow()).into()
    }
}

/// A certificate and its key are seldom replaced at the same instant, so files that are unusable change nothing.
fn refresh(args: &TlsArgs, files: Files, sender: &watch::Sender<Arc<ServerConfig>>) {
    let mut seen = Ok(Some(files));
    while !sender.is_closed() {
        std::thread::sleep(REFRESH);
        let now = Files::read(args);
        if now == seen {
            continue;
        }
        match now.as_ref().map_err(String::clone).and_then(|files| files.as_ref().map(|it| it.config(args)).transpose())
        {
            Ok(None) => {}
            Ok(Some(config)) => {
                sender.send_replace(config);
                info!("new connections get the changed TLS files");
            }
            Err(cause) => warn!("the earlier TLS files stay in use: {cause}"),
        }
        seen = now;
    }
}

impl Files {
    fn read(args: &TlsArgs) -> Result<Option<Self>, String> {
        let Some(certificate) = &args.ssl_certfile else { return Ok(None) };
        Ok(Some(Self {
            certificate: Pem::read("--ssl-certfile", certificate)?,
            key: args.ssl_keyfile.as_deref().map(|path| Pem::read("--ssl-keyfile", path)).transpose()?,
            authorities: args.ssl_ca_certs.as_deref().map(|path| Pem::read("--ssl-ca-certs", path)).transpose()?,
        }))
    }

    fn config(&self, args: &TlsArgs) -> Result<Arc<ServerConfig>, String> {
        let mut provider = pem::provider();
        if let Some(list) = &args.ssl_ciphers {
            let allowed = allowed_ciphers(list)?;
            let is_ruled_out = |suite: &SupportedCipherSuite| {
                CIPHERS.iter().any(|(name, known)| *known == suite && !allowed.contains(name))
            };
            provider.cipher_suites.retain(|suite| !is_ruled_out(suite));
        }
        let provider = Arc::new(provider);
        let verifier = self.verifier(args.ssl_cert_reqs, &provider)?;
        let chain = self.certificate.certificates()?;
        let key = self.key.as_ref().unwrap_or(&self.certificate).key()?;
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_client_cert_verifier(verifier).with_single_cert(chain, key));
        config.map(Arc::new).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => {
                self.certificate.fault("the key is not that of its first certificate")
            }
            error => self.certificate.fault(error),
        })
    }

    fn verifier(
        &self,
        wanted: ClientCertificates,
        provider: &Arc<CryptoProvider>,
    ) -> Result<Arc<dyn ClientCertVerifier>, String> {
        let Some(file) = self.authorities.as_ref().filter(|_| wanted != ClientCertificates::Unasked) else {
            return Ok(WebPkiClientVerifier::no_client_auth());
        };
        let mut roots = RootCertStore::empty();
        for authority in file.certificates()? {
            roots.add(authority).map_err(|error| file.fault(error))?;
        }
        let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), Arc::clone(provider));
        let builder = if wanted == ClientCertificates::Optional { builder.allow_unauthenticated() } else { builder };
        builder.build().map_err(|error| file.fault(error))
    }
}

/// Those of [`CIPHERS`] that a list in OpenSSL's syntax leaves. A word that names none of them, such as `!MD5` or a
/// cipher with CBC, changes nothing.
fn allowed_ciphers(list: &str) -> Result<Vec<&'static str>, String> {
    let mut allowed = Vec::new();
    let mut banned = Vec::new();
    for term in list.split([':', ',', ' ']).filter(|term| !term.starts_with('+')) {
        let words = term.trim_start_matches(['!', '-']).split('+');
        let names = CIPHERS.iter().map(|&(name, _)| name);
        let named: Vec<_> = names.filter(|name| words.clone().all(|word| describes(word, name))).collect();
        match term.chars().next() {
            Some('!') => banned.extend(named),
            Some('-') => allowed.retain(|name| !named.contains(name)),
            _ => allowed.extend(named),
        }
    }
    allowed.retain(|name| !banned.contains(name));
    if allowed.is_empty() {
        return Err(format!("--ssl-ciphers allows none of {}", CIPHERS.map(|(name, _)| name).join(", ")));
    }
    Ok(allowed)
}

fn describes(word: &str, cipher: &str) -> bool {
    match word {
        "ALL" | "DEFAULT" | "HIGH" | "TLSv1.2" | "ECDH" | "ECDHE" | "EECDH" | "kECDHE" | "kEECDH" => true,
        "AES" | "AESGCM" => cipher.contains("AES"),
        "AES128" | "AES256" | "CHACHA20" | "ECDSA" => cipher.contains(word),
        "aECDSA" | "aRSA" => cipher.contains(&word[1..]),
        name => name == cipher,
    }
}

#[test]
fn a_list_of_ciphers_is_read_as_openssl_reads_it() {
    let name = "ECDHE-RSA-AES256-GCM-SHA384";
    for list in [name, "AES128-SHA,EECDH+aRSA+AES256", "!ECDSA:HIGH:!aNULL:-AES128:!CHACHA20:+AES128:@STRENGTH"] {
        assert_eq!(allowed_ciphers(list), Ok(vec![name]), "{list}");
    }
    for list in ["", "RSA", "DHE-RSA-AES256-GCM-SHA384", "!ECDHE:ALL"] {
        assert!(allowed_ciphers(list).unwrap_err().contains(name), "{list}");
    }
}
