//! Events, in the three kinds that CANN makes.

use std::sync::Arc;

use super::Current;
use super::capture::Fork;
use super::device::State;
use super::worker::{Flag, Mark, Task};
use crate::abi::{Handle, Out, Status, entry, out};
use crate::error::{Result, code};

const SYNC: u32 = 0x1;
const PROGRESS: u32 = 0x2;
const TIME_LINE: u32 = 0x8;
const EXTERNAL: u32 = 0x20;

#[derive(Clone)]
pub(super) struct Event {
    flags: u32,
    /// Set for `aclrtCreateEventWithFlag`, whose waits watch the device's state and not one particular record.
    flag: Option<Arc<Flag>>,
    latest: Latest,
}

#[derive(Clone)]
enum Latest {
    Never,
    Queued(Mark),
    Captured(Handle, Fork),
}

impl State {
    fn event(&mut self, handle: Handle) -> Result<&mut Event> {
        let missing = || error!(WRONG_CONTEXT, "the event is NULL, was destroyed, or is of another device");
        self.events.get_mut(&handle).ok_or_else(missing)
    }

    /// The record that the host would wait for.
    fn mark(&mut self, handle: Handle) -> Result<Option<Mark>> {
        self.forbid_on_capturing_thread(|| error!(EVENT_CAPTURED, "an event is waited for or queried in a capture"))?;
        match self.event(handle)?.latest.clone() {
            Latest::Never => Ok(None),
            Latest::Queued(mark) => Ok(Some(mark)),
            Latest::Captured(capture, _) => {
                let error = error!(EVENT_CAPTURED, "the event's latest record was captured, so the host cannot see it");
                Err(self.captures.get_mut(&capture).map_or(error.clone(), |capture| capture.invalidate(error)))
            }
        }
    }

    /// Whether the record has been passed, in which case the host now knows what came before it.
    fn reached(&mut self, mark: Option<Mark>) -> Result<bool> {
        let Some(mark) = mark else { return self.health().map(|()| true) };
        if let Some((clock, _)) = mark.get() {
            self.observe(clock);
        }
        self.health().map(|()| mark.get().is_some())
    }
}

fn create(event: Out<Handle>, flags: u32, flag: Option<Arc<Flag>>) -> Result {
    let event = out(event)?;
    let device = Current::get()?.device;
    require!(
        (flags != 0 && flags & !(SYNC | PROGRESS | TIME_LINE) == 0) || (flags == EXTERNAL && flag.is_some()),
        BAD_PARAMETER,
        "flags {flags:#x} are not valid here; EXTERNAL stands alone, and only in aclrtCreateEventWithFlag"
    );
    let mut state = device.lock();
    let limit = device.settings.family.max_events();
    require!(state.events.len() < limit, NO_EVENTS, "all {limit} of the device's events are in use");
    *event = Handle::fresh();
    state.events.insert(*event, Event { flags, flag, latest: Latest::Never });
    Ok(())
}

/// Makes an event for waiting and timing, which must not be reset.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtCreateEvent(event: Out<Handle>) -> Status {
    entry("aclrtCreateEvent", || create(event, SYNC | TIME_LINE, None))
}

/// Makes an event that stays set from a record to a reset. A wait blocks until it is set.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtCreateEventWithFlag(event: Out<Handle>, flags: u32) -> Status {
    entry("aclrtCreateEventWithFlag", || create(event, flags, Some(Arc::default())))
}

/// Makes an event whose waits bind to its latest record at the time of the call.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtCreateEventExWithFlag(event: Out<Handle>, flags: u32) -> Status {
    entry("aclrtCreateEventExWithFlag", || create(event, flags, None))
}

/// Destroys an event. Records and waits that are queued still happen.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtDestroyEvent(event: Handle) -> Status {
    entry("aclrtDestroyEvent", || {
        let device = Current::get()?.device;
        let mut state = device.lock();
        state.event(event)?;
        state.events.remove(&event);
        Ok(())
    })
}

/// Queues a record.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtRecordEvent(event: Handle, stream: Handle) -> Status {
    entry("aclrtRecordEvent", || {
        let current = Current::get()?;
        let (mut state, stream) = current.open(stream)?;
        let Event { flags, flag, .. } = state.event(event)?.clone();
        let latest = match (state.lane(stream), flag) {
            (Some((capture, lane)), Some(flag)) if flags == EXTERNAL => return capture.add(lane, Task::SetFlag(flag)),
            (Some((capture, lane)), _) => Latest::Captured(capture.handle, capture.record(lane)?),
            (None, flag) => {
                let mark = Mark::default();
                current.queue(&mut state, stream, Task::Record(mark.clone()))?;
                flag.map_or(Ok(()), |flag| current.queue(&mut state, stream, Task::SetFlag(flag)))?;
                Latest::Queued(mark)
            }
        };
        state.event(event)?.latest = latest;
        Ok(())
    })
}

/// Queues a reset of an event from [`aclrtCreateEventWithFlag`].
#[unsafe(no_mangle)]
pub extern "C" fn aclrtResetEvent(event: Handle, stream: Handle) -> Status {
    entry("aclrtResetEvent", || {
        let current = Current::get()?;
        let (mut state, stream) = current.open(stream)?;
        let event = state.event(event)?;
        let flag = event.flag.clone().filter(|_| event.flags & (SYNC | EXTERNAL) != 0);
        let flag = flag.ok_or_else(|| error!(UNSUPPORTED, "only aclrtCreateEventWithFlag's events can be reset"))?;
        match state.lane(stream) {
            Some((capture, lane)) => capture.add(lane, Task::ResetFlag(flag)),
            None => current.queue(&mut state, stream, Task::ResetFlag(flag)),
        }
    })
}

/// Queues a wait. One that would order nothing, for want of a record, is an error here, though CANN accepts it.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtStreamWaitEvent(stream: Handle, event: Handle) -> Status {
    entry("aclrtStreamWaitEvent", || {
        let current = Current::get()?;
        let (mut state, stream) = current.open(stream)?;
        let Event { flags, flag, latest } = state.event(event)?.clone();
        require!(flags & (SYNC | EXTERNAL) != 0, BAD_PARAMETER, "only SYNC and EXTERNAL events can be waited for");
        if let Latest::Captured(capture, fork) = &latest
            && state.captures.contains_key(capture)
        {
            return state.join_capture(stream, *capture, fork);
        }
        let task = match (flag, latest) {
            (Some(flag), _) => Task::WaitFlag(flag),
            (None, Latest::Queued(mark)) => Task::Wait(mark),
            (None, _) => return Err(error!(BAD_PARAMETER, "no record is queued, so this wait would order nothing")),
        };
        match state.lane(stream) {
            Some((capture, lane)) if flags == EXTERNAL => capture.add(lane, task),
            Some((capture, _)) => Err(capture.invalidate(error!(
                CAPTURE_ISOLATION,
                "a capturing stream waits for an event that is neither EXTERNAL nor recorded in the capture"
            ))),
            None => current.queue(&mut state, stream, task),
        }
    })
}

fn synchronize(event: Handle, timeout_ms: i32) -> Result {
    let device = Current::get()?.device;
    let mut state = device.lock();
    let mark = state.mark(event)?;
    let passed = |_: &State| mark.as_ref().is_none_or(|mark| mark.get().is_some());
    device.wait(state, (timeout_ms, code::EVENT_TIMEOUT), passed)?.reached(mark).map(drop)
}

/// Waits for the event's latest record, for at most `timeout_ms` or without limit for -1, and reports a task that
/// failed on the device.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtSynchronizeEventWithTimeout(event: Handle, timeout_ms: i32) -> Status {
    entry("aclrtSynchronizeEventWithTimeout", || synchronize(event, timeout_ms))
}

/// Writes 1 if the event's latest record has been passed or there is none, and 0 otherwise.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtQueryEventStatus(event: Handle, status: Out<i32>) -> Status {
    entry("aclrtQueryEventStatus", || {
        let device = Current::get()?.device;
        let mut state = device.lock();
        let mark = state.mark(event)?;
        *out(status)? = state.reached(mark)?.into();
        Ok(())
    })
}

/// The host's milliseconds between two passed records, which include any layers' time but say nothing about an NPU.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) -> Status {
    entry("aclrtEventElapsedTime", || {
        let device = Current::get()?.device;
        let mut state = device.lock();
        let mut time = |event| {
            require!(state.event(event)?.flags & TIME_LINE != 0, BAD_PARAMETER, "timing needs TIME_LINE events");
            let time = state.mark(event)?.and_then(|mark| mark.get().map(|&(_, time)| time));
            time.ok_or_else(|| error!(BAD_PARAMETER, "an event's record has not been passed; synchronise first"))
        };
        let (start, end) = (time(start)?, time(end)?);
        *out(milliseconds)? = end.saturating_duration_since(start).as_secs_f32() * 1e3;
        Ok(())
    })
}
