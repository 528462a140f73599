//! Both ends of a transfer in memory, with a line between them that can be tampered with. For tests and fuzzers.

use std::io;
use std::ops::Range;
use std::time::Duration;

use jumar_actors::{BundleKey, Page};
use jumar_devices::PageFormat;
use tokio::io::AsyncWriteExt;

use super::wire::{self, Bundle, Hello, Wanted};

/// A giver that has `pages`, and a taker that asks for `positions` in blocks of `block_size`.
pub struct Rehearsal {
    /// Of both ends.
    pub format: PageFormat,
    /// The giver's, which need not fit the format.
    pub pages: Vec<Vec<u8>>,
    /// The taker's.
    pub block_size: usize,
    /// What the taker lacks.
    pub positions: Range<usize>,
}

impl Rehearsal {
    /// The pages that the taker delivers if `tamper` gets at the giver's answer, and how its fetch ends.
    pub fn run(self, tamper: impl FnOnce(&mut Vec<u8>)) -> (Vec<Vec<u8>>, io::Result<()>) {
        let Self { format, pages, block_size, positions } = self;
        let key = BundleKey([7; 32]);
        let (sender, receiver) = flume::unbounded();
        pages.into_iter().for_each(move |page| _ = sender.send(Page::from(page)));
        let bundle = Bundle { key, token_bytes: format.token_bytes(), pages: receiver };

        let (mut near, mut far) = tokio::io::duplex(1 << 12);
        let give = async move {
            let hello = Hello::read(&mut far).await?;
            let mut answer = Vec::new();
            wire::give(&mut answer, &hello, bundle, Duration::MAX).await?;
            tamper(&mut answer);
            far.write_all(&answer).await
        };
        let mut delivered = Vec::new();
        let wanted = Wanted { key, format: &format, block_size, positions };
        let take = async {
            let outcome = wire::take(&mut near, &wanted, |page| delivered.push(page.0.to_vec())).await;
            drop(near);
            outcome
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().expect("it needs no thread");
        let (_, outcome) = runtime.block_on(async { tokio::join!(give, take) });
        (delivered, outcome)
    }

    /// Whether a giver would take `bytes` for a taker's request.
    pub fn is_hello(mut bytes: &[u8]) -> bool {
        pollster::block_on(Hello::read(&mut bytes)).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use jumar_devices::{DType, DeltaHeads, Heads, State, Store, StoreTypes};

    use super::*;

    const TOKEN_BYTES: usize = 32 << 10;
    const TOKENS: usize = 21;

    /// 21 tokens in blocks of 8, and a state. They take three frames.
    fn rehearsal(block_size: usize, first: usize) -> Rehearsal {
        let state = State::Delta(DeltaHeads { key: 1, value: 1, key_width: 3, value_width: 5 });
        let stores = vec![Store::Paged(Heads { query: 1, kv: 1, width: TOKEN_BYTES / 4 }), Store::PerSequence(state)];
        let format = PageFormat { stores, types: StoreTypes::plain(DType::F16) };
        let pages = pages(8, 0);
        Rehearsal { format, pages, block_size, positions: first..TOKENS }
    }

    fn pages(block_size: usize, first: usize) -> Vec<Vec<u8>> {
        let records: Vec<_> = (first..TOKENS).map(|token| vec![token as u8; TOKEN_BYTES]).collect();
        records.chunks(block_size).map(<[_]>::concat).chain([vec![1; 60]]).collect()
    }

    #[test]
    fn a_bundle_arrives_in_the_blocks_of_its_taker_from_the_token_that_it_lacks() {
        for (block_size, first) in [(8, 0), (8, 16), (5, 5), (64, 0)] {
            let (delivered, outcome) = rehearsal(block_size, first).run(|_| {});
            assert!(outcome.is_ok() && delivered == pages(block_size, first), "{block_size} from {first}");
        }
    }

    #[test]
    fn nothing_that_was_changed_on_the_way_is_delivered() {
        const FRAME: usize = (256 << 10) + 16;
        type Fault = fn(&mut Vec<u8>);
        let faults: [(Fault, usize); 5] = [
            (Vec::clear, 0),
            (|answer| answer[0] ^= 1, 0),
            (|answer| answer[32 + FRAME] ^= 1, 1),
            (|answer| answer[32..][..2 * FRAME].rotate_left(FRAME), 0),
            (|answer| _ = answer.pop(), 2),
        ];
        for (fault, sound) in faults {
            let (delivered, outcome) = rehearsal(8, 0).run(fault);
            assert!(outcome.is_err() && delivered == pages(8, 0)[..sound]);
        }
    }

    #[test]
    fn a_peer_with_the_key_cannot_send_a_nan_or_another_length() {
        let faults: [fn(&mut Vec<Vec<u8>>); 4] = [
            |pages| pages[2][..2].fill(0xff),
            |pages| pages[3].fill(0xff),
            |pages| pages[3].push(0),
            |pages| _ = pages.pop(),
        ];
        for fault in faults {
            let mut rehearsal = rehearsal(8, 0);
            fault(&mut rehearsal.pages);
            let (delivered, outcome) = rehearsal.run(|_| {});
            assert!(outcome.is_err() && delivered.len() < 4);
        }
        assert!(!Rehearsal::is_hello(&[b'G'; 80]));
    }
}
