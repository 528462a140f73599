//! TLS, with certificates that `openssl` makes for each test.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::Arc;

use rustix::process::Signal;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tempfile::TempDir;

use crate::parrot;
use crate::support::{PATIENCE, Server, endless, jumar, read_all, refusal, serve, wait_for};

/// A model that says hello, beside the authorities `a` and `b`. Each has signed a leaf: `a1` and `b1`.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = parrot::reciting(&["Hello there."]);
        let leaf = "-addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
        for authority in ["a", "b"] {
            let signed = format!("-CA {authority}.crt -CAkey {authority}.key {leaf}");
            for (name, more) in [(authority.to_owned(), ""), (format!("{authority}1"), signed.as_str())] {
                let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
                let line = format!("req -x509 {key} -subj /CN={name} -keyout {name}.key -out {name}.crt {more}");
                let made = Command::new("openssl").current_dir(&folder).args(line.split_whitespace()).output().unwrap();
                assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
            }
        }
        Self(folder)
    }

    fn serve(&self, flags: &str) -> Command {
        let mut command = serve(self.0.path(), flags);
        command.current_dir(&self.0);
        command
    }

    fn start(&self, flags: &str) -> Server {
        Server::start(&mut self.serve(&format!("--ssl-certfile a1.crt --ssl-keyfile a1.key {flags}")))
    }

    /// What a command of ours prints, or its error.
    fn run(&self, line: &str) -> Result<String, String> {
        let output = jumar().current_dir(&self.0).args(line.split_whitespace()).output().unwrap();
        let [printed, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        if output.status.success() { Ok(printed) } else { Err(log) }
    }

    fn chat(&self, server: &Server, flags: &str) -> Result<String, String> {
        self.run(&format!("chat --url https://{} --quick hi --temperature 0 {flags}", server.address))
    }

    /// Sends a request on a connection that trusts `a` and speaks TLS 1.2.
    fn send(&self, server: &Server, request: &str) -> StreamOwned<ClientConnection, TcpStream> {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(self.0.path().join("a.crt")).unwrap()).unwrap();
        #[allow(deprecated, reason = "it is the server's provider too")]
        let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let builder = builder.with_protocol_versions(&[&rustls::version::TLS12]).unwrap();
        let config = Arc::new(builder.with_root_certificates(roots).with_no_client_auth());
        let connection = ClientConnection::new(config, "127.0.0.1".try_into().unwrap()).unwrap();
        let mut stream = StreamOwned::new(connection, server.raw(""));
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    fn get(&self, server: &Server, path: &str) -> String {
        let mut answer = String::new();
        self.send(server, &format!("GET {path} HTTP/1.0\r\n\r\n")).read_to_string(&mut answer).unwrap();
        answer
    }
}

#[test]
fn chat_and_bench_reach_a_server_that_they_trust() {
    let folder = Folder::new();
    let server = folder.start("--api-key secret");
    for flags in ["--ssl-ca-certs a.crt", "--insecure m"] {
        assert_eq!(folder.chat(&server, &format!("--api-key secret {flags}")).unwrap(), "Hello there.\n");
    }
    assert!(folder.chat(&server, "--ssl-ca-certs b.crt").unwrap_err().contains("--insecure"));
    assert!(folder.chat(&server, "--insecure --threads 2").unwrap_err().contains("--threads"));
    let workload = "--concurrency 2 --num-prompts 2 --random-input-len 9 --random-output-len 3";
    let bench = format!("bench --base-url {} --ssl-ca-certs a.crt --api-key secret {workload}", server.address);
    assert_eq!(folder.run(&bench).unwrap().lines().count(), 2);
    assert!(server.get("/health").error(400)["message"].as_str().unwrap().contains("https://"));
}

#[test]
fn a_client_is_held_to_the_certificate_that_the_flags_ask_for() {
    let folder = Folder::new();
    for (wanted, expected) in [(0, [true, true, true]), (1, [true, false, true]), (2, [false, false, true])] {
        let server = folder.start(&format!("--ssl-ca-certs b.crt --ssl-cert-reqs {wanted}"));
        let shown = ["", "--ssl-certfile a1.crt --ssl-keyfile a1.key", "--ssl-certfile b1.crt --ssl-keyfile b1.key"];
        let admitted = shown.map(|flags| folder.chat(&server, &format!("--ssl-ca-certs a.crt {flags}")).is_ok());
        assert_eq!(admitted, expected, "{wanted}");
        assert_eq!(server.process.log().contains("--ssl-ca-certs has no effect"), wanted == 0);
    }
}

#[test]
fn a_handshake_that_stalls_holds_up_neither_others_nor_the_exit() {
    let folder = Folder::new();
    let hasty = folder.start("--header-timeout 0.2");
    for opening in ["", "\x16\x03\x01"] {
        assert_eq!(read_all(hasty.raw(opening)), "");
    }
    let patience = 2 * PATIENCE.as_secs();
    let mut server = folder.start(&format!("--header-timeout {patience} --shutdown-timeout {patience}"));
    let _stalled = ["", "\x16\x03\x01"].map(|opening| server.raw(opening));
    assert!(folder.get(&server, "/health").contains("200 OK"));
    server.process.signal(Signal::TERM);
    assert!(server.process.wait().success());

    let full = folder.start("--max-connections 1");
    let _stalled = full.raw("");
    assert!(folder.get(&full, "/health").contains("--max-connections"));
}

#[test]
fn a_client_that_leaves_cancels_its_request() {
    let folder = Folder::new();
    let server = folder.start("--ssl-ciphers ECDHE+CHACHA20");
    let body = endless().to_string();
    let headers = format!("Content-Type: application/json\r\nContent-Length: {}", body.len());
    let mut stream = folder.send(&server, &format!("POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}"));
    stream.read_exact(&mut [0; 500]).unwrap();
    assert!(format!("{:?}", stream.conn.negotiated_cipher_suite()).contains("CHACHA20"));
    drop(stream);
    assert!(server.process.logged("finish=").contains("abort"));
}

#[test]
fn changed_files_are_taken_once_they_fit_together() {
    let folder = Folder::new();
    let server = folder.start("--enable-ssl-refresh");
    let replace = |old: &str, new: &str| std::fs::rename(folder.0.path().join(new), folder.0.path().join(old)).unwrap();
    replace("a1.crt", "b1.crt");
    server.process.logged("stay in use");
    folder.chat(&server, "--ssl-ca-certs a.crt").unwrap();
    replace("a1.key", "b1.key");
    wait_for("the new certificate", || folder.chat(&server, "--ssl-ca-certs b.crt").ok());
}

#[test]
fn files_that_cannot_work_stop_the_start_and_one_file_may_hold_both() {
    let folder = Folder::new();
    for (flags, words) in [
        ("--ssl-keyfile a1.key", "--ssl-certfile"),
        ("--ssl-certfile none.crt", "--ssl-certfile none.crt"),
        ("--ssl-certfile a1.crt", "--ssl-keyfile"),
        ("--ssl-certfile a1.key --ssl-keyfile a1.crt", "BEGIN CERTIFICATE"),
        ("--ssl-certfile a1.crt --ssl-keyfile b1.key", "the key is not that of"),
        ("--ssl-certfile a1.crt --ssl-keyfile a1.key --ssl-ciphers RC4", "--ssl-ciphers"),
        ("--ssl-cert-reqs 2", "--ssl-ca-certs"),
    ] {
        let error = refusal(&mut folder.serve(flags));
        assert!(error.contains(words), "{flags}: {error}");
    }
    let both = ["a1.crt", "a1.key"].map(|name| std::fs::read_to_string(folder.0.path().join(name)).unwrap()).concat();
    std::fs::write(folder.0.path().join("both.pem"), format!("\u{feff}{}", both.replace('\n', "\r\n"))).unwrap();
    assert!(folder.get(&Server::start(&mut folder.serve("--ssl-certfile both.pem")), "/health").contains("200 OK"));
}
