//! How a bundle crosses a connection.
//!
//! The taker sends a [`Hello`]. The giver answers with a nonce of its own, and then with the bundle's bytes from the
//! token that was asked for, in frames that AES-GCM seals. The frames' key follows from the bundle's key and from both
//! sides' words, so a frame that opens proves the cluster key, the model, the prompt and the secret, none of which travel.
//!
//! Both sides know how long a bundle is, and every frame but the last is full. So nothing that a peer sends is a length.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::time::Duration;

use jumar_actors::{BundleKey, Page};
use jumar_devices::{Digest, PageFormat};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, MAX_TAG_LEN, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;
use ring::rand::{SystemRandom, generate};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

/// It ends with the protocol's version.
const MAGIC: [u8; 8] = *b"jumarkv1";
/// Small enough to be sealed, copied and sent while it is in the processor's cache.
const FRAME_BYTES: usize = 256 << 10;

/// What a taker asks for.
pub(super) struct Hello {
    pub(super) label: Digest,
    nonce: [u8; 32],
    /// It has the tokens before this one.
    first_token: u64,
}

/// A bundle as its giver has it.
pub(crate) struct Bundle {
    pub(crate) key: BundleKey,
    pub(crate) token_bytes: usize,
    /// They come as the device exports them, and the channel closes after the last.
    pub(crate) pages: flume::Receiver<Page>,
}

/// The part of a bundle that a taker lacks, and how it wants that cut into pages.
pub(crate) struct Wanted<'a> {
    pub(crate) key: BundleKey,
    pub(crate) format: &'a PageFormat,
    pub(crate) block_size: usize,
    pub(crate) positions: Range<usize>,
}

/// The name by which a bundle is asked for. It does not give the key away.
pub(super) fn label(key: &BundleKey) -> Digest {
    Digest(derive(&key.0, &[b"label"]))
}

pub(super) fn derive(key: &[u8], parts: &[&[u8]]) -> [u8; 32] {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), &parts.concat());
    Digest::new(tag).0
}

pub(super) fn random() -> [u8; 32] {
    generate(&SystemRandom::new()).expect("the system gives random numbers").expose()
}

impl Hello {
    pub(super) async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        if read_array(stream).await? != MAGIC {
            return Err(rubbish("it does not speak this version of Jumar's transfer protocol"));
        }
        let label = Digest(read_array(stream).await?);
        Ok(Self { label, nonce: read_array(stream).await?, first_token: stream.read_u64().await? })
    }

    fn bytes(&self) -> Vec<u8> {
        [&MAGIC[..], &self.label.0, &self.nonce, &self.first_token.to_be_bytes()].concat()
    }
}

/// Answers a hello. The taker has `patience` to read each frame.
pub(super) async fn give(
    stream: &mut (impl AsyncWrite + Unpin),
    hello: &Hello,
    bundle: Bundle,
    patience: Duration,
) -> io::Result<()> {
    let nonce = random();
    timeout(patience, stream.write_all(&nonce)).await??;
    let mut seal = Seal::new(&bundle.key, hello, nonce);
    let mut unwanted = usize::try_from(hello.first_token).unwrap_or(usize::MAX).saturating_mul(bundle.token_bytes);
    let mut frame = Vec::with_capacity(FRAME_BYTES + MAX_TAG_LEN);
    let mut send = async |frame: &mut Vec<u8>| {
        seal.close(frame);
        timeout(patience, stream.write_all(frame)).await??;
        frame.clear();
        io::Result::Ok(())
    };
    while let Ok(Page(page)) = bundle.pages.recv_async().await {
        let skipped = unwanted.min(page.len());
        unwanted -= skipped;
        let mut rest = &page[skipped..];
        while !rest.is_empty() {
            let piece;
            (piece, rest) = rest.split_at(rest.len().min(FRAME_BYTES - frame.len()));
            frame.extend_from_slice(piece);
            if frame.len() == FRAME_BYTES {
                send(&mut frame).await?;
            }
        }
    }
    if !frame.is_empty() {
        send(&mut frame).await?;
    }
    Ok(())
}

/// Fetches a bundle, and hands each page to `deliver` once it is proved and finite. It waits for as long as it is let.
pub(crate) async fn take(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    wanted: &Wanted<'_>,
    mut deliver: impl FnMut(Page),
) -> io::Result<()> {
    let Wanted { key, format, block_size, positions } = wanted;
    let hello = Hello { label: label(key), nonce: random(), first_token: positions.start as u64 };
    stream.write_all(&hello.bytes()).await?;
    let unknown = |_| io::Error::other("it has no cache of this prompt under this secret, or has given it up");
    let mut seal = Seal::new(key, &hello, read_array(stream).await.map_err(unknown)?);

    let token_bytes = format.token_bytes();
    let blocks = positions.clone().step_by(*block_size).map(|start| (positions.end - start).min(*block_size));
    let state = Some((format.slot_bytes(), false)).filter(|&(bytes, _)| bytes > 0);
    let mut unread = positions.len() * token_bytes + format.slot_bytes();
    let mut frame = Vec::new();
    let mut used = 0;
    for (bytes, of_block) in blocks.map(|tokens| (tokens * token_bytes, true)).chain(state) {
        let mut page = Vec::with_capacity(bytes);
        while page.len() < bytes {
            if used == frame.len() {
                frame.resize(unread.min(FRAME_BYTES) + MAX_TAG_LEN, 0);
                stream.read_exact(&mut frame).await?;
                seal.open(&mut frame)?;
                unread -= frame.len();
                used = 0;
            }
            let piece = (frame.len() - used).min(bytes - page.len());
            page.extend_from_slice(&frame[used..][..piece]);
            used += piece;
        }
        // Attention loads whole blocks, so a NaN could reach whoever has the block next.
        if !format.is_finite(&page, of_block) {
            return Err(rubbish("it sent numbers that are not finite"));
        }
        deliver(page.into());
    }
    Ok(())
}

/// Seals or opens the frames of one connection, in order.
struct Seal {
    key: LessSafeKey,
    frames: u64,
}

impl Seal {
    fn new(key: &BundleKey, hello: &Hello, nonce: [u8; 32]) -> Self {
        let key = derive(&key.0, &[b"frames", &hello.bytes(), &nonce]);
        Self { key: LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &key).expect("the key has 32 bytes")), frames: 0 }
    }

    fn close(&mut self, frame: &mut Vec<u8>) {
        let nonce = self.next_nonce();
        self.key.seal_in_place_append_tag(nonce, Aad::empty(), frame).expect("a frame is short enough");
    }

    fn open(&mut self, frame: &mut Vec<u8>) -> io::Result<()> {
        let nonce = self.next_nonce();
        let opened = self.key.open_in_place(nonce, Aad::empty(), frame);
        let bytes = opened.map_err(|_| rubbish("what it sent is not the cache of this prompt"))?.len();
        frame.truncate(bytes);
        Ok(())
    }

    fn next_nonce(&mut self) -> Nonce {
        self.frames += 1;
        let mut nonce = [0; NONCE_LEN];
        nonce[..size_of::<u64>()].copy_from_slice(&self.frames.to_le_bytes());
        Nonce::assume_unique_for_key(nonce)
    }
}

async fn read_array<const N: usize>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

fn rubbish(what: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, what)
}
