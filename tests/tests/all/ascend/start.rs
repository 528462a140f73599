//! What a start settles with CANN: the mode of the collectives, and the devices' contexts.

use std::time::Duration;

use jumar_devices::ascend::{Ascend, Options};
use jumar_devices::{Backend, Notices, Topology};
use jumar_tests::emulator::{self, Counters, SOCS};

use super::on;

const GRID: Topology =
    Topology { shards: 2, replicas: 2, expert_parallel: true, local_replicas: 0..2, ..Topology::SINGLE };

fn backend(hccl_aiv: Option<bool>, topology: &Topology) -> jumar_devices::Result<Ascend> {
    Ascend::new(Options { library: Some(emulator::library()), hccl_aiv, ..Options::default() }, topology)
}

/// Opens every rank, and gives it back.
fn open_all(ascend: &Ascend, topology: &Topology) {
    let notices = &Notices::new(Duration::from_secs(60));
    std::thread::scope(|scope| {
        for rank in topology.local_ranks() {
            scope.spawn(move || drop(ascend.open(rank, notices).unwrap()));
        }
    });
}

/// How many of the grid's eight ends of groups were given a config.
fn ends_on_vector_cores(hccl_aiv: Option<bool>) -> u64 {
    let counters = Counters::open();
    let before = counters.calls("HcclCommInitRootInfoConfig");
    open_all(&backend(hccl_aiv, &GRID).unwrap(), &GRID);
    counters.calls("HcclCommInitRootInfoConfig") - before
}

#[test]
fn one_group_of_each_rank_runs_on_the_vector_cores_where_that_is_wanted() {
    on(SOCS[0], || assert_eq!([None, Some(false)].map(ends_on_vector_cores), [4, 0]));
    on(SOCS[2], || assert_eq!([None, Some(true)].map(ends_on_vector_cores), [0, 4]));
    on(SOCS[3], || assert!(backend(Some(true), &GRID).err().unwrap().to_string().contains("--hccl-aiv")));
}

#[test]
fn a_device_is_not_reset_between_the_self_check_and_serving() {
    on(SOCS[0], || {
        let counters = Counters::open();
        let claims = || counters.calls("aclrtSetDevice") - counters.calls("aclrtResetDevice");
        let serving = backend(None, &Topology::SINGLE).unwrap();
        open_all(&backend(None, &Topology::SINGLE).unwrap(), &Topology::SINGLE);
        assert_eq!(claims(), 1);
        drop(serving);
        assert_eq!(claims(), 0);
    });
}
