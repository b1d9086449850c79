//! Lost batches, broken links and restarts.

use std::sync::Arc;
use std::time::Duration;

use kvatlas_events::Signal;
use kvatlas_fleet::State::{Connecting, Down, Exact, Idle, Partial, Recovering};
use kvatlas_fleet::{Caveat, StreamOptions};
use serde_json::json;

use crate::rig::{Chain, Worker, cleared};

/// It stored four blocks in batch 0, and lost the last one's removal in batch 1. Batch 3 has shown that.
fn after_a_gap() -> (Worker, Chain) {
    let (mut worker, chain) = (Worker::with_replay(), Chain::new(1, 4));
    worker.send(&[chain.stored(0..4)]);
    worker.lose(&[chain.removed(3..4)]);
    worker.lose(&[]);
    worker.send(&[]);
    worker.expect(&chain, 0, Recovering);
    (worker, chain)
}

#[test]
fn never_connected_is_told_from_idle_and_from_down() {
    let (mut worker, chain) =
        (Worker::open(&Arc::default(), "a", StreamOptions::default()), Chain::new(1, 1));
    worker.disconnect();
    assert_eq!(
        (worker.stream.state(), worker.stream.report().error),
        (Connecting, Some("it hung up".into()))
    );
    worker.connect(false);
    assert_eq!((worker.stream.state(), worker.stream.report().error), (Idle, None));
    worker.send(&[chain.stored(0..1)]);
    worker.disconnect();
    worker.expect(&chain, 0, Down);
}

#[test]
fn joining_replays_an_idle_engine() {
    let (mut worker, chain) =
        (Worker::open(&Arc::default(), "a", StreamOptions::default()), Chain::new(1, 2));
    worker.lose(&[chain.stored(0..2)]);
    worker.connect(true);
    worker.replay_all();
    worker.expect(&chain, 2, Exact);
}

#[test]
fn a_gap_is_replayed() {
    let (mut worker, chain) = after_a_gap();
    worker.replay_all();
    worker.expect(&chain, 3, Exact);
    assert_eq!(worker.stream.report().last_seq, Some(3));
}

#[test]
fn a_hole_in_the_answer_is_asked_for_again() {
    let (mut worker, chain) = after_a_gap();
    let first = worker.wants.replay;
    worker.replay(|seq| seq != 1);
    assert!(worker.wants.replay.is_some() && worker.wants.replay != first);
    worker.replay_all();
    worker.expect(&chain, 3, Exact);
}

#[test]
fn an_answer_that_never_ends_is_resumed() {
    let (mut worker, chain) = after_a_gap();
    worker.replay(|seq| seq < 2);
    assert!(worker.wait() <= Duration::from_secs(2));
    worker.replay_all();
    worker.expect(&chain, 3, Exact);
}

#[test]
fn an_answer_that_begins_too_late_costs_the_old_blocks() {
    let (mut worker, chain) = after_a_gap();
    worker.replay_from(2);
    worker.expect(&chain, 0, Partial);
    assert_eq!(worker.stream.report().counters.gaps, 1);
}

#[test]
fn live_batches_flow_when_replay_never_answers() {
    let ((mut worker, old), new) = (after_a_gap(), Chain::new(2, 2));
    assert!(worker.wait() <= Duration::from_secs(2));
    worker.lose(&[]);
    worker.send(&[new.stored(0..2)]);
    worker.expect(&new, 2, Partial);
    assert_eq!((worker.blocks(&old), worker.stream.report().caveats), (0, vec![Caveat::ReplayUnanswered]));
}

#[test]
fn a_lost_last_batch_is_found_while_idle() {
    let (mut worker, chain) = (Worker::with_replay(), Chain::new(1, 4));
    worker.send(&[chain.stored(0..4)]);
    worker.lose(&[chain.removed(1..4)]);
    assert!(worker.wait() < Duration::from_secs(5));
    worker.replay_all();
    worker.expect(&chain, 1, Exact);
}

#[test]
fn a_batch_that_comes_twice_counts_once() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 1));
    worker.send(&[chain.stored(0..1)]);
    worker.deliver(0);
    worker.send(&[chain.removed(0..1)]);
    worker.deliver(0);
    worker.expect(&chain, 0, Exact);
    assert_eq!(worker.stream.report().counters.duplicate_batches, 2);
}

#[test]
fn a_restart_drops_the_old_blocks_wherever_it_is_first_heard() {
    for (first_heard, reconnects, replays) in [
        (0, false, false),
        (3, false, false),
        (0, true, false),
        (101, true, false),
        (150, true, false),
        (3, true, true),
        (101, true, true),
        (150, true, true),
    ] {
        let mut worker = if replays { Worker::with_replay() } else { Worker::alone() };
        let (old, new) = (Chain::new(1, 2), Chain::new(2, 2));
        worker.send(&[old.stored(0..2)]);
        (0..100).for_each(|_| worker.send(&[]));
        worker.history.clear();
        (0..first_heard).for_each(|_| worker.lose(&[]));
        if reconnects {
            worker.disconnect();
            worker.connect(replays);
        }
        worker.send(&[new.stored(0..2)]);
        assert_eq!(worker.blocks(&old), 0);
        worker.replay_all();
        worker.expect(&old, 0, if replays || first_heard == 0 { Exact } else { Partial });
        assert_eq!(worker.blocks(&new), 2);
    }
}

#[test]
fn blocks_count_again_once_continuity_is_proved() {
    let (mut worker, chain) = (Worker::with_replay(), Chain::new(1, 4));
    worker.send(&[chain.stored(0..4)]);
    worker.send(&[]);
    worker.disconnect();
    worker.lose(&[chain.removed(3..4)]);
    worker.connect(true);
    worker.expect(&chain, 0, Recovering);
    worker.replay_from(1);
    worker.expect(&chain, 3, Exact);
}

#[test]
fn a_slow_or_refused_proof_is_asked_for_again() {
    let (mut worker, chain) = (Worker::with_replay(), Chain::new(1, 4));
    worker.send(&[chain.stored(0..4)]);
    worker.send(&[]);
    worker.disconnect();
    worker.connect(true);
    worker.signal(Signal::ReplayFailed { cause: "refused" });
    worker.send(&[]);
    worker.wait();
    worker.replay_from(1);
    worker.expect(&chain, 4, Exact);
    assert_eq!(worker.stream.report().error, None);
}

#[test]
fn a_loss_names_its_cause_and_why_replay_did_not_help() {
    let (mut worker, _) = after_a_gap();
    worker.signal(Signal::ReplayFailed { cause: "refused" });
    assert_eq!(worker.stream.report().error.unwrap(), "batches were lost; replay failed: refused");
}

#[test]
fn replay_does_not_undo_a_manual_reset() {
    let (mut worker, chain) = (Worker::with_replay(), Chain::new(1, 4));
    worker.send(&[chain.stored(0..4)]);
    worker.disconnect();
    worker.stream.reset();
    worker.connect(true);
    worker.replay_all();
    worker.expect(&chain, 0, Partial);
}

#[test]
fn replay_exposes_a_link_that_leads_to_a_dead_process() {
    let (mut worker, chain) = (Worker::with_replay(), Chain::new(1, 2));
    worker.send(&[chain.stored(0..2)]);
    worker.history.clear();
    worker.lose(&[]);
    worker.wait();
    worker.replay(|_| true);
    assert!(worker.wants.reconnect);
    worker.expect(&chain, 0, Down);
}

#[test]
fn whatever_may_have_been_a_removal_is_a_gap() {
    let faults: [fn(&mut Worker); 3] = [
        |worker| worker.send(&[json!(["BlockRemoved", "not hashes"])]),
        |worker| worker.signal(Signal::Live { seq: 1, payload: b"\xc1" }),
        |worker| worker.signal(Signal::Malformed),
    ];
    for fault in faults {
        let (mut worker, chain) = (Worker::alone(), Chain::new(1, 2));
        worker.send(&[chain.stored(0..2)]);
        fault(&mut worker);
        worker.expect(&chain, 0, Partial);
        assert!(worker.stream.report().error.is_some());
    }
}

#[test]
fn a_clear_makes_a_partial_stream_exact() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 2));
    worker.lose(&[]);
    worker.send(&[]);
    worker.expect(&chain, 0, Partial);
    worker.send(&[cleared(), chain.stored(0..2)]);
    worker.expect(&chain, 2, Exact);
}

#[test]
fn an_unreachable_stream_gives_its_memory_back_in_time() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 2));
    worker.send(&[chain.stored(0..2)]);
    worker.disconnect();
    worker.fleet.upkeep(worker.now);
    assert!(worker.fleet.memory_bytes() > 0);
    worker.fleet.upkeep(worker.now + worker.fleet.limits().forget_after);
    assert_eq!(worker.fleet.memory_bytes(), 0);
}

#[test]
fn so_does_one_that_came_back_without_proof_and_sent_nothing() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 2));
    worker.send(&[chain.stored(0..2)]);
    worker.disconnect();
    worker.signal(Signal::Connected { can_replay: false });
    worker.disconnect();
    worker.fleet.upkeep(worker.now);
    worker.fleet.upkeep(worker.now + worker.fleet.limits().forget_after);
    assert_eq!(worker.fleet.memory_bytes(), 0);
}

#[test]
fn a_stream_that_stays_quiet_is_probed_less_often_in_a_large_fleet() {
    let mut worker = Worker::with_replay();
    (1..1000).for_each(|name| drop(Worker::join(&worker.fleet, &name.to_string())));
    for _ in 0..2 {
        worker.send(&[]);
        for seconds in [2, 10, 10] {
            assert_eq!(worker.wait(), Duration::from_secs(seconds));
            worker.replay_all();
        }
    }
}

#[test]
fn a_replay_that_waits_on_our_side_is_not_given_up() {
    let (mut worker, chain) = after_a_gap();
    for _ in 0..10 {
        worker.now += Duration::from_secs(60);
        worker.signal(Signal::ReplayDelayed);
        worker.signal(Signal::Timer);
    }
    worker.replay_all();
    worker.expect(&chain, 3, Exact);
}
