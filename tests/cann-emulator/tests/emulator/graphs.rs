//! Capture, replay and their rules. Updates of attention lengths are tested with attention.

use cann_emulator::abi::Status;
use cann_emulator::runtime::capture::{
    aclmdlRICaptureBegin, aclmdlRICaptureEnd, aclmdlRICaptureGetInfo, aclmdlRICaptureTaskGrpBegin,
};
use cann_emulator::runtime::event::{
    aclrtCreateEventWithFlag, aclrtQueryEventStatus, aclrtRecordEvent, aclrtStreamWaitEvent,
};
use cann_emulator::runtime::graph::{aclmdlRIDestroy, aclmdlRIExecuteAsync};
use cann_emulator::runtime::machine::aclrtSetDevice;
use cann_emulator::runtime::memory::aclrtFree;
use cann_emulator::runtime::stream::{aclrtSynchronizeDevice, aclrtSynchronizeStream};

use crate::rig::Type::F32;
use crate::rig::*;

#[test]
fn a_graph_runs_only_when_replayed_and_its_side_stream_with_it() {
    let rig = Rig::new();
    let side = stream();
    let [x, y, z] = [(); 3].map(|()| Buffer::new(F32, &[1], &[0.0]));
    let graph = capture(rig.stream, || {
        order(rig.stream, side);
        ok(rig.abs(side, x.tensor(), y.tensor()));
        order(side, rig.stream);
        ok(z.copy_from(y.address, 3, rig.stream));
    });
    for value in [-1.0f32, -2.0, -3.0] {
        ok(x.upload(&value.to_le_bytes()));
        assert_eq!(rig.read(&z), [-value - 1.0]);
        ok(aclmdlRIExecuteAsync(graph, rig.stream));
        assert_eq!(rig.read(&z), [-value]);
    }
    ok(aclmdlRIExecuteAsync(graph, rig.stream));
    refused(aclmdlRIDestroy(graph), 107_037, "still be running");
    ok(rig.sync());
    ok(aclrtFree(y.address));
    ok(aclmdlRIExecuteAsync(graph, rig.stream));
    refused(rig.sync(), 507_015, "freed");
}

#[test]
fn a_wait_dropped_inside_a_graph_is_a_fault_at_its_replay() {
    let rig = Rig::new();
    let side = stream();
    let [x, y] = [(); 2].map(|()| Buffer::empty(F32, &[1]));
    let graph = capture(rig.stream, || {
        order(rig.stream, side);
        ok(rig.abs(side, x.tensor(), x.tensor()));
        ok(rig.abs(rig.stream, x.tensor(), y.tensor()));
        order(side, rig.stream);
    });
    ok(aclmdlRIExecuteAsync(graph, rig.stream));
    refused(rig.sync(), 507_015, "race");
}

#[test]
fn each_forbidden_call_invalidates_the_capture() {
    let rig = Rig::new();
    let main = rig.stream;
    let x = Buffer::empty(F32, &[1]);
    let outside = event();
    let pageable = [0u8; 4];
    ok(aclrtRecordEvent(outside, main));
    let old_style = made(|event| aclrtCreateEventWithFlag(event, 1));
    let in_group = || {
        ok(aclmdlRICaptureTaskGrpBegin(main));
        aclrtRecordEvent(old_style, main)
    };
    let cases: [(&dyn Fn() -> Status, Status, &str); 10] = [
        (&|| x.set(0, main), 107_027, "a fill"),
        (&|| rig.sync(), 107_027, "stream is synchronised"),
        (&|| aclrtSynchronizeDevice(), 107_027, "device is synchronised"),
        (&|| aclrtQueryEventStatus(outside, Some(&mut 0)), 107_028, "queried"),
        (&|| rig.abs(NULL, x.tensor(), x.tensor()), 107_031, "NULL stream"),
        (&|| x.upload(&pageable), 107_030, "blocking"),
        (&|| x.copy_from(pageable.as_ptr() as usize, 1, main), 107_027, "pageable"),
        (&|| aclrtStreamWaitEvent(main, outside), 107_024, "recorded in the capture"),
        (&|| aclrtStreamWaitEvent(main, old_style), 107_024, "EXTERNAL"),
        (&in_group, 107_033, "only operators"),
    ];
    for (call, code, phrase) in cases {
        ok(aclmdlRICaptureBegin(main, 1));
        refused(call(), code, phrase);
        assert_eq!(made(|status| aclmdlRICaptureGetInfo(main, status, None)), 2);
        refused(aclmdlRICaptureEnd(main, Some(&mut { NULL })), 507_903, phrase);
        ok(rig.sync());
    }
}

#[test]
fn a_side_stream_must_rejoin_with_nothing_left_on_it() {
    let rig = Rig::new();
    let side = stream();
    let x = Buffer::empty(F32, &[1]);
    for joins_early in [false, true] {
        ok(aclmdlRICaptureBegin(rig.stream, 1));
        order(rig.stream, side);
        if joins_early {
            order(side, rig.stream);
        }
        ok(rig.abs(side, x.tensor(), x.tensor()));
        refused(aclmdlRICaptureEnd(rig.stream, Some(&mut { NULL })), 107_025, "side stream");
        ok(aclrtSynchronizeStream(side));
    }
}

#[test]
fn the_mode_decides_what_other_threads_may_do() {
    let rig = Rig::new();
    let main = rig.stream;
    for (mode, copy, end) in [(0, 107_030, 107_038), (1, 0, 107_038), (2, 0, 0)] {
        ok(aclmdlRICaptureBegin(main, mode));
        let other_thread = move || {
            ok(aclrtSetDevice(1));
            let copied = Buffer::empty(F32, &[1]).upload(&[0; 4]);
            ok(aclrtSetDevice(0));
            (copied, aclmdlRICaptureEnd(main, Some(&mut { NULL })))
        };
        assert_eq!(std::thread::spawn(other_thread).join().unwrap(), (copy, end));
        aclmdlRICaptureEnd(main, Some(&mut { NULL }));
    }
}

#[test]
fn graphs_use_up_the_streams_of_the_device() {
    let rig = Rig::on("Ascend310P3");
    let attempt = || aclmdlRICaptureBegin(rig.stream, 1) + aclmdlRICaptureEnd(rig.stream, Some(&mut { NULL }));
    assert_eq!(std::iter::repeat_with(attempt).take_while(|&status| status == 0).count() + 2, 1024);
    refused(attempt(), 207_008, "no streams left");
}

#[test]
fn an_injected_capture_failure_leaves_the_stream_usable() {
    let rig = Rig::with(&[("CANN_EMULATOR_FAIL_CAPTURE", "1")]);
    ok(aclmdlRICaptureBegin(rig.stream, 1));
    refused(aclmdlRICaptureEnd(rig.stream, Some(&mut { NULL })), 207_008, "injected");
    ok(aclmdlRIExecuteAsync(capture(rig.stream, || ()), rig.stream));
    ok(rig.sync());
}

#[test]
fn an_operator_can_be_made_to_fail_in_the_middle_of_a_capture() {
    let rig = Rig::with(&[("CANN_EMULATOR_FAIL_CAPTURED", "2")]);
    let x = Buffer::empty(F32, &[1]);
    let abs = || rig.abs(rig.stream, x.tensor(), x.tensor());
    ok(abs());
    capture(rig.stream, || assert_eq!([abs(), abs(), abs()], [0, 207_001, 0]));
}
