//! Memory, streams, events and injected faults.

use std::collections::BTreeSet;
use std::time::Duration;

use cann_emulator::abi::{Status, Text, cannEmulatorCalls};
use cann_emulator::runtime::copy::aclrtMemsetAsync;
use cann_emulator::runtime::event::{
    aclrtCreateEvent, aclrtCreateEventExWithFlag, aclrtCreateEventWithFlag, aclrtEventElapsedTime,
    aclrtQueryEventStatus, aclrtRecordEvent, aclrtResetEvent, aclrtStreamWaitEvent,
};
use cann_emulator::runtime::machine::{aclFinalize, aclrtSetDevice, init_with};
use cann_emulator::runtime::memory::{aclrtFree, aclrtFreeHost, aclrtMalloc, aclrtMallocHost};
use cann_emulator::runtime::stream::{
    aclrtSetStreamFailureMode, aclrtSynchronizeDevice, aclrtSynchronizeStream, aclrtSynchronizeStreamWithTimeout,
};

use crate::rig::Type::{F32, I8};
use crate::rig::*;

const FAULT: Status = 507_015;

#[test]
fn a_dropped_wait_is_a_fault_on_every_run() {
    for seed in 0..8 {
        let rig = Rig::with(&[("CANN_EMULATOR_SEED", &seed.to_string())]);
        let side = stream();
        let [x, y] = [(); 2].map(|()| Buffer::empty(F32, &[16]));
        for waits in [true, false] {
            ok(x.set(0, side));
            if waits {
                order(side, rig.stream);
            }
            ok(rig.abs(rig.stream, x.tensor(), y.tensor()));
            if waits { ok(aclrtSynchronizeDevice()) } else { refused(aclrtSynchronizeDevice(), FAULT, "race") }
        }
    }
}

#[test]
fn streams_may_share_a_matrix_by_columns_but_not_a_workspace() {
    let rig = Rig::new();
    let side = stream();
    let x = Buffer::new(F32, &[2, 4], &[-1.0; 8]);
    let other = Rig::device(0);
    let half = |offset| x.view(&[2, 2], &[4, 1], offset);
    ok(rig.abs(rig.stream, half(0), half(0)));
    ok(other.abs(side, half(2), half(2)));
    ok(aclrtSynchronizeDevice());
    assert_eq!(x.read(), [1.0; 8]);

    ok(rig.abs(rig.stream, half(0), half(0)));
    ok(other.abs(side, half(1), half(1)));
    refused(aclrtSynchronizeDevice(), FAULT, "race");

    ok(rig.abs(rig.stream, half(0), half(0)));
    ok(rig.abs(side, half(2), half(2)));
    refused(aclrtSynchronizeDevice(), FAULT, "race");
}

#[test]
fn streams_run_in_varying_order() {
    let orders: BTreeSet<bool> = (0..32)
        .map(|seed| {
            let rig = Rig::with(&[("CANN_EMULATOR_SEED", &seed.to_string())]);
            let gate = external_event();
            let [first, second] = [(); 2].map(|()| {
                let stream = stream();
                let event = made(|event| aclrtCreateEvent(event));
                ok(aclrtStreamWaitEvent(stream, gate));
                ok(aclrtRecordEvent(event, stream));
                event
            });
            ok(aclrtRecordEvent(gate, rig.stream));
            ok(aclrtSynchronizeDevice());
            made(|time| aclrtEventElapsedTime(time, first, second)) > 0.0
        })
        .collect();
    assert_eq!(orders.len(), 2);
}

#[test]
fn work_finishes_without_a_synchronise_and_another_thread_sees_it() {
    let rig = Rig::new();
    let x = Buffer::empty(I8, &[4]);
    let done = event();
    ok(x.set(7, rig.stream));
    ok(aclrtRecordEvent(done, rig.stream));
    let poll = move || {
        refused(aclrtQueryEventStatus(done, Some(&mut 0)), 107_002, "aclrtSetDevice");
        ok(aclrtSetDevice(0));
        while made(|status| aclrtQueryEventStatus(done, status)) == 0 {
            std::thread::sleep(Duration::from_micros(100));
        }
    };
    std::thread::spawn(poll).join().unwrap();
    assert_eq!(x.read(), [7.0; 4]);
}

#[test]
fn an_asynchronous_copy_reads_pinned_memory_late() {
    let rig = Rig::new();
    let x = Buffer::empty(I8, &[1]);
    let gate = external_event();
    let pinned = made(|address| aclrtMallocHost(address, 1));
    // SAFETY: the byte is allocated, and the stream is held back while it is written.
    let store = |value: u8| unsafe { (pinned as *mut u8).write(value) };
    store(1);
    ok(aclrtStreamWaitEvent(rig.stream, gate));
    ok(x.copy_from(pinned, 1, rig.stream));
    store(2);
    refused(aclrtFreeHost(pinned), 107_000, "may still use");
    refused(aclrtSynchronizeStreamWithTimeout(rig.stream, 5), 507_046, "nobody has recorded");
    ok(aclrtRecordEvent(gate, stream()));
    assert_eq!(rig.read(&x), [2.0]);
    ok(aclrtFreeHost(pinned));
}

#[test]
fn each_kind_of_event_keeps_to_its_rules() {
    let rig = Rig::on("Ascend310P3");
    refused(aclrtStreamWaitEvent(rig.stream, event()), 107_000, "would order nothing");
    refused(aclrtResetEvent(event(), rig.stream), 207_000, "can be reset");
    refused(aclrtCreateEventWithFlag(Some(&mut { NULL }), 0x21), 107_000, "stands alone");
    let timing = made(|event| aclrtCreateEventExWithFlag(event, 8));
    refused(aclrtStreamWaitEvent(rig.stream, timing), 107_000, "SYNC");
    assert_eq!(made(|status| aclrtQueryEventStatus(timing, status)), 1);
    let more = std::iter::repeat_with(|| aclrtCreateEvent(Some(&mut { NULL }))).take_while(|&status| status == 0);
    assert_eq!(more.count() + 3, 1023);
}

#[test]
fn blocking_calls_wait_for_no_stream() {
    let rig = Rig::new();
    let x = Buffer::empty(I8, &[4]);
    ok(x.set(0, rig.stream));
    refused(x.upload(&[1; 4]), 107_000, "race with aclrtMemsetAsync");
    refused(aclrtFree(x.address), 107_000, "may still use");
    ok(rig.sync());
    ok(aclrtFree(x.address));
    refused(aclrtFree(x.address), 107_000, "not the start");
    refused(x.upload(&[1; 4]), 107_000, "freed");
}

#[test]
fn copies_check_their_kind_their_bounds_and_their_device() {
    let rig = Rig::new();
    let x = Buffer::empty(I8, &[64]);
    let small = malloc(32);
    refused(x.copy_from(small, 3, rig.stream), 107_000, "past the end");
    refused(x.copy_from(malloc(64), 1, rig.stream), 107_000, "device to device");
    refused(aclrtMalloc(Some(&mut 0), 0, 0), 107_000, "size is 0");
    let other = Rig::device(1);
    refused(x.set(0, other.stream), 107_000, "not memory of device 1");
    refused(rig.sync(), 107_003, "context");
}

#[test]
fn a_huge_device_is_poison_until_written_and_then_is_full() {
    let rig = Rig::with(&[("CANN_EMULATOR_MEMORY_MIB", "65536")]);
    let pool = Buffer::empty(I8, &[60 << 30]);
    let part = |offset: usize| Buffer { address: pool.address + offset, dtype: F32, dims: vec![4] };
    assert!([0, 1 << 30, (60 << 30) - 16].iter().all(|&at| part(at).read().iter().all(|value| value.is_nan())));
    ok(aclrtMemsetAsync(pool.address + 8, 59 << 30, 0, 59 << 30, rig.stream));
    let edge = rig.read(&part(0));
    assert!(edge[1].is_nan() && edge[2] == 0.0 && part(30 << 30).read() == [0.0; 4]);
    refused(aclrtMalloc(Some(&mut 0), 4 << 30, 0), 207_001, "free");
}

#[test]
fn a_fault_shows_at_the_synchronise_and_stops_only_a_stream_that_asked() {
    for stops in [false, true] {
        let rig = Rig::with(&[("CANN_EMULATOR_FAIL_LAUNCH", "2@0")]);
        ok(aclrtSetStreamFailureMode(rig.stream, stops.into()));
        let x = Buffer::new(F32, &[1], &[-1.0]);
        let step = || rig.abs(rig.stream, x.tensor(), x.tensor());
        ok(step());
        ok(rig.sync());
        ok(step());
        refused(rig.sync(), FAULT, "aclnnAbs failed on device 0");
        assert_eq!([step(), rig.sync()], [if stops { FAULT } else { 0 }; 2]);
    }
}

#[test]
fn a_launch_that_hangs_holds_up_only_its_stream() {
    let rig = Rig::with(&[("CANN_EMULATOR_HANG_LAUNCH", "1")]);
    let side = stream();
    let [x, y] = [(); 2].map(|()| Buffer::empty(F32, &[1]));
    ok(rig.abs(rig.stream, x.tensor(), x.tensor()));
    ok(y.set(0, side));
    ok(aclrtSynchronizeStream(side));
    assert_eq!(aclrtSynchronizeStreamWithTimeout(rig.stream, 20), 507_046);
}

#[test]
fn a_dry_run_counts_calls_and_checks_nothing() {
    let rig = Rig::with(&[("CANN_EMULATOR_DRY", "1")]);
    let calls = || [c"aclnnAbs".into(), Text::NULL].map(|symbol| cannEmulatorCalls(symbol));
    let before = calls();
    ok(rig.abs(rig.stream, NULL, NULL));
    assert_eq!(calls(), [before[0] + 1, before[1] + 2]);
    assert_eq!(rig.read(&Buffer::new(F32, &[1], &[5.0])), [f32::from_bits(0x3ffe_3fff)]);
}

#[test]
fn a_bad_setting_is_named() {
    let _rig = Rig::new();
    refused(init_with(&[]), 100_002, "before");
    ok(aclFinalize());
    refused(init_with(&[("CANN_EMULATOR_DEVICES", "many")]), 107_000, "CANN_EMULATOR_DEVICES is \"many\"");
}
