//! HCCL between threads and between processes.

use std::io::{Read, Write};
use std::process::{Command, Stdio};

use cann_emulator::abi::{Handle, Status};
use cann_emulator::hccl::{
    Config, HcclAllGather, HcclAllReduce, HcclBroadcast, HcclCommDestroy, HcclCommInitAll, HcclCommInitRootInfo,
    HcclCommInitRootInfoConfig, HcclGetCommAsyncError, HcclGetRootInfo, HcclReduceScatter, RootInfo,
};
use cann_emulator::runtime::graph::aclmdlRIExecuteAsync;
use cann_emulator::runtime::machine::aclrtSetDevice;
use cann_emulator::runtime::stream::{
    aclrtSynchronizeDevice, aclrtSynchronizeStream, aclrtSynchronizeStreamWithTimeout,
};

use crate::rig::Type::F32;
use crate::rig::*;

/// `HcclDataType`s.
const INT32: u32 = 2;
const FP32: u32 = 4;
const FAILED: Status = 507_011;

fn root_info() -> RootInfo {
    let mut root = RootInfo([0; _]);
    ok(HcclGetRootInfo(Some(&mut root)));
    root
}

/// Runs `body` for each rank, on a thread and a device of its own.
fn on_ranks(ranks: u32, variables: &[(&str, &str)], body: impl Fn(&Rig, u32, Handle) + Sync) {
    let _rig = Rig::with(variables);
    let root = &root_info();
    let body = &body;
    std::thread::scope(|scope| {
        for rank in 0..ranks {
            scope.spawn(move || {
                let rig = Rig::device(rank as i32);
                let comm = made(|comm| HcclCommInitRootInfo(ranks, Some(root), rank, comm));
                body(&rig, rank, comm);
                ok(HcclCommDestroy(comm));
            });
        }
    });
}

fn sum(rig: &Rig, x: &Buffer, comm: Handle) -> Status {
    HcclAllReduce(x.address, x.address, x.dims[0] as u64, FP32, 0, comm, rig.stream)
}

#[test]
fn each_collective_gives_every_rank_its_share() {
    on_ranks(3, &[], |rig, rank, comm| {
        let own = rank as f32;
        let x = Buffer::new(F32, &[3], &[own, 10.0, 2.0 * own]);
        let one = Buffer::empty(F32, &[1]);
        let all = Buffer::empty(F32, &[3]);
        ok(HcclReduceScatter(x.address, one.address, 1, FP32, 0, comm, rig.stream));
        assert_eq!(rig.read(&one), [[3.0, 30.0, 6.0][rank as usize]]);
        ok(HcclAllGather(one.address, all.address, 1, FP32, comm, rig.stream));
        assert_eq!(rig.read(&all), [3.0, 30.0, 6.0]);
        ok(HcclAllReduce(x.address, all.address, 3, FP32, 2, comm, rig.stream));
        assert_eq!(rig.read(&all), [2.0, 10.0, 4.0]);
        ok(HcclBroadcast(x.address, 3, FP32, 1, comm, rig.stream));
        assert_eq!(rig.read(&x), [1.0, 10.0, 2.0]);
    });
}

#[test]
fn sixteen_ranks_replay_captured_collectives() {
    on_ranks(16, &[("CANN_EMULATOR_DEVICES", "16")], |rig, _, comm| {
        let x = Buffer::new(F32, &[1], &[1.0]);
        let graph = capture(rig.stream, || ok(sum(rig, &x, comm)));
        for _ in 0..3 {
            ok(aclmdlRIExecuteAsync(graph, rig.stream));
        }
        assert_eq!(rig.read(&x), [4096.0]);
    });
}

#[test]
fn ranks_that_disagree_all_get_an_error() {
    let mistakes: [fn(&Rig, &Buffer, Handle) -> Status; 4] = [
        |rig, x, comm| HcclAllReduce(x.address, x.address, 1, FP32, 0, comm, rig.stream),
        |rig, x, comm| HcclAllReduce(x.address, x.address, 2, INT32, 0, comm, rig.stream),
        |rig, x, comm| HcclBroadcast(x.address, 2, FP32, 0, comm, rig.stream),
        |rig, x, comm| aclmdlRIExecuteAsync(capture(rig.stream, || ok(sum(rig, x, comm))), rig.stream),
    ];
    for mistake in mistakes {
        on_ranks(2, &[], |rig, rank, comm| {
            let x = Buffer::empty(F32, &[2]);
            ok(if rank == 0 { sum(rig, &x, comm) } else { mistake(rig, &x, comm) });
            refused(rig.sync(), FAILED, "ranks disagree");
            assert_eq!(made(|result| HcclGetCommAsyncError(comm, result)), 1);
        });
    }
}

#[test]
fn other_streams_run_while_a_collective_waits() {
    let side_finished = std::sync::Barrier::new(2);
    on_ranks(2, &[], |rig, rank, comm| {
        let side = stream();
        let [x, y] = [(); 2].map(|()| Buffer::new(F32, &[1], &[1.0]));
        if rank == 0 {
            ok(sum(rig, &x, comm));
            assert_eq!(aclrtSynchronizeStreamWithTimeout(rig.stream, 10), 507_046);
            ok(y.set(0, side));
            ok(aclrtSynchronizeStream(side));
        }
        side_finished.wait();
        if rank == 1 {
            ok(sum(rig, &x, comm));
        }
        assert_eq!(rig.read(&x), [2.0]);
    });
}

#[test]
fn a_rank_that_never_arrives_or_stalls_is_named() {
    let rig = Rig::with(&[("HCCL_CONNECT_TIMEOUT", "0")]);
    refused(HcclCommInitRootInfo(3, Some(&root_info()), 1, Some(&mut { NULL })), 9, "ranks [0, 2]");
    refused(HcclCommInitRootInfo(1, Some(&RootInfo([0; _])), 0, Some(&mut { NULL })), 1, "root info");
    drop(rig);

    let rig = Rig::with(&[("HCCL_EXEC_TIMEOUT", "0"), ("CANN_EMULATOR_SOC", "Ascend310P3")]);
    let mut comms = [NULL; 2];
    ok(aclrtSetDevice(1));
    ok(aclrtSetDevice(0));
    // SAFETY: both arrays have two elements.
    ok(unsafe { HcclCommInitAll(2, [0, 1].as_ptr(), comms.as_mut_ptr()) });
    let x = Buffer::empty(F32, &[1]);
    refused(HcclAllReduce(x.address, x.address, 1, 11, 0, comms[0], rig.stream), 5, "bf16");
    ok(sum(&rig, &x, comms[0]));
    refused(rig.sync(), FAILED, "ranks [1]");
}

/// The test starts a copy of itself as rank 1, which leaves without a word after one collective.
#[test]
fn ranks_span_processes_and_one_that_dies_fails_its_peer() {
    const CHILD: &str = "CANN_EMULATOR_TEST_CHILD";
    let rig = Rig::new();
    let x = Buffer::new(F32, &[1], &[21.0]);
    let first_step = |root: &RootInfo, rank| {
        let comm = made(|comm| HcclCommInitRootInfo(2, Some(root), rank, comm));
        ok(sum(&rig, &x, comm));
        assert_eq!(rig.read(&x), [42.0]);
        comm
    };
    if std::env::var_os(CHILD).is_some() {
        let mut root = RootInfo([0; _]);
        std::io::stdin().read_exact(&mut root.0).unwrap();
        first_step(&root, 1);
        std::process::exit(0);
    }
    // A test that is built for another architecture needs its runner again.
    let runner = format!("CARGO_TARGET_{}_UNKNOWN_LINUX_GNU_RUNNER", std::env::consts::ARCH.to_uppercase());
    let mut words: Vec<_> = std::env::var(runner).unwrap_or_default().split_whitespace().map(Into::into).collect();
    words.push(std::env::current_exe().unwrap());
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).arg("ranks_span_processes").env(CHILD, "1").stdin(Stdio::piped()).stdout(Stdio::null());
    let root = root_info();
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(&root.0).unwrap();
    let comm = first_step(&root, 0);
    assert!(child.wait().unwrap().success());
    ok(sum(&rig, &x, comm));
    refused(rig.sync(), FAILED, "rank 1 is gone");
}

fn join_alone(expansion_mode: u32, magic: u32, comm: &mut Handle) -> Status {
    let (size, names) = (size_of::<Config>(), [[0; 128]; 2]);
    let config =
        Config { size, magic, version: 4, reserved: 0, buffer_mib: 1, deterministic: 0, names, expansion_mode };
    HcclCommInitRootInfoConfig(1, Some(&root_info()), 0, Some(&config), Some(comm))
}

const MAGIC: u32 = 0xF0F0_F0F0;

#[test]
fn two_communicators_must_not_use_the_vector_cores_at_once() {
    for (variable, modes, status) in [("", [3, 0], 0), ("", [3, 3], 507_015), ("AIV", [0, 0], 507_015)] {
        let rig = Rig::with(&[("HCCL_OP_EXPANSION_MODE", variable)]);
        let comms = modes.map(|mode| made(|comm| join_alone(mode, MAGIC, comm.unwrap())));
        for (comm, stream) in comms.into_iter().zip([rig.stream, stream()]) {
            let x = Buffer::empty(F32, &[1]).address;
            ok(HcclAllReduce(x, x, 1, FP32, 0, comm, stream));
        }
        assert_eq!(aclrtSynchronizeDevice(), status);
        comms.into_iter().for_each(|comm| ok(HcclCommDestroy(comm)));
    }
}

#[test]
fn a_communicator_needs_a_valid_config_and_on_the_950_a_file() {
    let _rig = Rig::with(&[("CANN_EMULATOR_SOC", SOCS[3]), ("CANN_EMULATOR_NO_ROOT_INFO_FILE", "1")]);
    refused(join_alone(3, 0, &mut { NULL }), 1, "magic");
    refused(join_alone(1, MAGIC, &mut { NULL }), 1, "not offered");
    refused(join_alone(3, MAGIC, &mut { NULL }), 4, "RootInfoDetect");
}
