//! The hub of one communicator: a thread that hears from every rank, compares, computes and answers.
//!
//! Its first failure is its last: it tells every rank why, and ends.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::RootInfo;
use super::wire::{self, Collective, Member, Request};
use crate::error::Result;
use crate::math::dtype::DType;
use crate::settings::Settings;

/// Root info that does not start with this is refused, so ranks connect to nothing but a hub.
const PREFIX: &str = "cann-emulator-hccl-";
const NAME_LEN: usize = PREFIX.len() + 32;

pub(super) fn start(settings: Arc<Settings>) -> Result<RootInfo> {
    let name = format!("{PREFIX}{:08x}{:024x}", std::process::id(), fastrand::u128(..1 << 96));
    let listener = SocketAddr::from_abstract_name(&name).and_then(|address| UnixListener::bind_addr(&address));
    let listener = listener.map_err(|why| error!(HCCL_RUNTIME, "cannot listen: {why}"))?;
    std::thread::spawn(move || {
        let mut hub = Hub { settings, members: Vec::new() };
        let mut outcome = hub.gather(listener);
        while outcome.is_ok() {
            outcome = hub.exchange();
        }
        for (_, link) in &hub.members {
            wire::send_reply(link, outcome.as_ref().map(|()| &[][..]));
        }
    });
    let mut root = RootInfo([0; _]);
    root.0[..NAME_LEN].copy_from_slice(name.as_bytes());
    // Real root info is all needed, so this notices one that was cut short.
    if let Some(tail) = root.0.last_chunk_mut::<NAME_LEN>() {
        tail.copy_from_slice(name.as_bytes());
    }
    Ok(root)
}

pub(super) fn connect(root: &RootInfo, member: Member) -> Result<UnixStream> {
    let name = &root.0[..NAME_LEN];
    let whole = name.starts_with(PREFIX.as_bytes()) && root.0.ends_with(name);
    require!(whole, HCCL_PARAMETER, "the root info is not all 4108 bytes that HcclGetRootInfo wrote");
    SocketAddr::from_abstract_name(name)
        .and_then(|address| UnixStream::connect_addr(&address))
        .and_then(|link| wire::send(&link, &member.words(), &[]).map(|()| link))
        .map_err(|why| error!(HCCL_REMOTE, "the root info was used before, or the rank that made it is gone: {why}"))
}

/// Which of `sources` can be read or were closed. It is empty only once the deadline has passed.
fn readable<'a>(sources: impl Iterator<Item = BorrowedFd<'a>>, deadline: Option<Instant>) -> Vec<usize> {
    let mut polled: Vec<_> = sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).collect();
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = left.and_then(|left| Timespec::try_from(left).ok());
        let ready = poll(&mut polled, timeout.as_ref()).unwrap_or(0);
        if ready > 0 || left.is_some_and(|left| left.is_zero()) {
            return (0..polled.len()).filter(|&at| !polled[at].revents().is_empty()).collect();
        }
    }
}

struct Hub {
    settings: Arc<Settings>,
    /// In rank order once all are there.
    members: Vec<(Member, UnixStream)>,
}

impl Hub {
    fn links(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.members.iter().map(|(_, link)| link.as_fd())
    }

    /// Accepts every rank. The clock starts with the first.
    fn gather(&mut self, listener: UnixListener) -> Result {
        let mut deadline = None;
        while self.members.first().is_none_or(|(first, _)| self.members.len() < first.ranks as usize) {
            match readable(self.links().chain([listener.as_fd()]), deadline).first() {
                None => {
                    let absent = |rank: &u32| self.members.iter().all(|(member, _)| member.rank != *rank);
                    let absent: Vec<_> = (0..self.members[0].0.ranks).filter(absent).collect();
                    return Err(error!(HCCL_TIMEOUT, "ranks {absent:?} did not arrive within HCCL_CONNECT_TIMEOUT"));
                }
                Some(&at) if at < self.members.len() => {
                    return Err(error!(HCCL_REMOTE, "rank {} is gone", self.members[at].0.rank));
                }
                Some(_) => self.accept(&listener)?,
            }
            deadline = deadline.or(Instant::now().checked_add(self.settings.connect_timeout));
        }
        self.members.sort_by_key(|(member, _)| member.rank);
        for (_, link) in &self.members {
            wire::send_reply(link, Ok(&[]));
        }
        Ok(())
    }

    fn accept(&mut self, listener: &UnixListener) -> Result {
        let arrival = listener.accept().and_then(|(link, _)| Ok((Member::from_words(wire::receive(&link)?.0), link)));
        let (new, link) = arrival.map_err(|why| error!(HCCL_REMOTE, "a rank is gone while joining: {why}"))?;
        self.members.push((new, link));
        for (old, _) in &self.members[..self.members.len() - 1] {
            require!(old.ranks == new.ranks, HCCL_PARAMETER, "ranks disagree: {} or {} in all", old.ranks, new.ranks);
            require!(old.rank != new.rank, HCCL_PARAMETER, "rank {} joins twice", new.rank);
            let shared = (old.process, old.device) == (new.process, new.device);
            require!(!shared, HCCL_PARAMETER, "ranks {} and {} are both device {}", old.rank, new.rank, new.device);
        }
        Ok(())
    }

    /// Serves one collective.
    fn exchange(&self) -> Result {
        let mut first = None;
        let mut deadline = None;
        let mut parts: Vec<Option<Vec<u8>>> = vec![None; self.members.len()];
        while parts.contains(&None) {
            let ready = readable(self.links(), deadline);
            if ready.is_empty() {
                let late: Vec<_> = (0..parts.len()).filter(|&rank| parts[rank].is_none()).collect();
                return Err(error!(HCCL_TIMEOUT, "ranks {late:?} did not take part within HCCL_EXEC_TIMEOUT"));
            }
            for rank in ready {
                let frame = wire::receive(&self.members[rank].1);
                let (words, data) = frame.map_err(|_| error!(HCCL_REMOTE, "rank {rank} is gone"))?;
                let request = Request::from_words(words);
                let &mut (leader, expected) = first.get_or_insert((rank, request));
                let agreed = request == expected;
                require!(agreed, HCCL_PARAMETER, "ranks disagree: {leader} runs {expected}; {rank} runs {request}");
                parts[rank] = Some(data);
            }
            deadline = deadline.or(Instant::now().checked_add(self.settings.collective_timeout));
        }
        first.map_or(Ok(()), |(_, request)| self.answer(request, parts.into_iter().flatten().collect()))
    }

    fn answer(&self, request: Request, mut parts: Vec<Vec<u8>>) -> Result {
        let result = match request.collective {
            Collective::AllReduce | Collective::ReduceScatter => reduce(&parts, request.dtype()?, request.detail),
            Collective::AllGather => parts.concat(),
            Collective::Broadcast => parts.swap_remove(request.detail as usize),
        };
        let share = result.len() / self.members.len();
        // Ranks of this process go last: once they are answered, it may exit.
        let mut members: Vec<_> = self.members.iter().collect();
        members.sort_by_key(|(member, _)| member.process == std::process::id());
        for (member, link) in members {
            let own = &result[member.rank as usize * share..][..share];
            wire::send_reply(link, Ok(if request.collective == Collective::ReduceScatter { own } else { &result }));
        }
        Ok(())
    }
}

/// Reduces in rank order with `op`: sum, product, maximum or minimum.
fn reduce(parts: &[Vec<u8>], dtype: DType, op: u32) -> Vec<u8> {
    fn fold<T: Copy>(parts: impl Iterator<Item = Vec<T>>, op: fn(T, T) -> T) -> Vec<T> {
        parts.reduce(|all, part| all.into_iter().zip(part).map(|(a, b)| op(a, b)).collect()).unwrap_or_default()
    }
    if dtype.is_float() {
        let op = [|a, b| a + b, |a, b| a * b, f32::max, f32::min][op as usize];
        dtype.encode_floats(&fold(parts.iter().map(|part| dtype.floats(part)), op))
    } else {
        let op = [i64::wrapping_add, i64::wrapping_mul, i64::max, i64::min][op as usize];
        dtype.encode_integers(&fold(parts.iter().map(|part| dtype.integers(part)), op))
    }
}
