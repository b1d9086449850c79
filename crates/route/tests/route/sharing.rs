//! Replicas that tell each other their leases.

use kvatlas_route::EngineLoad;

use crate::*;

pub(crate) fn replicas<const N: usize>(workers: usize) -> [Rig; N] {
    std::array::from_fn(|seed| {
        let rig = Rig::with(workers, Policy::Default, seed as u64);
        Rig { router: rig.router.sharing(7, || ()), ..rig }
    })
}

pub(crate) fn exchange(rigs: &[Rig]) {
    for bulletin in rigs.iter().map(|rig| rig.router.take_bulletin().unwrap()) {
        rigs.iter().for_each(|rig| rig.router.hear(&bulletin, rig.now));
    }
}

/// Leases, other requests and queued tokens.
fn load(rig: &Rig) -> (u32, u32, u64) {
    let load = rig.router.standing(&rig.streams[0], rig.now).unwrap().load;
    (load.leases, load.other_requests, load.queued_tokens)
}

#[test]
fn a_burst_spreads_and_siblings_stay_together_across_replicas() {
    let rigs = replicas::<3>(6);
    let route = |turn: usize, parts: &[(u32, u32)]| {
        let chosen = worker(&rigs[turn % 3].route(&prompt(parts)));
        exchange(&rigs);
        chosen
    };
    let mut chosen: Vec<_> = (0..6).map(|turn| route(turn, &[(turn as u32 * 10_000, 256)])).collect();
    assert_eq!(route(1, &[(0, 256), (90_000, 1)]), chosen[0]);
    chosen.sort_unstable();
    assert_eq!(chosen, [0, 1, 2, 3, 4, 5]);
}

#[test]
fn any_replica_may_report_on_a_lease_even_before_it_has_heard_of_it() {
    let rigs = replicas::<3>(1);
    let [first, second] = [(); 2].map(|()| rigs[0].route(&prompt(&[(1, 4)])).lease);
    assert!(rigs[1].router.may_know(first));
    rigs[1].router.first_token(first, rigs[1].now);
    rigs[2].router.release(second, Ending::Served, rigs[2].now);
    (0..2).for_each(|_| exchange(&rigs));
    assert_eq!(rigs.each_ref().map(load), [(1, 0, 0); 3]);
    let counts = |rig: &Rig| (rig.router.totals().leases, rig.router.totals().shared_leases);
    assert_eq!(rigs.each_ref().map(counts), [(1, 0), (0, 1), (0, 1)]);
}

#[test]
fn after_a_loss_or_a_silence_the_engines_report_stands_in_and_nothing_counts_twice() {
    for is_silence in [false, true] {
        let rigs = replicas::<2>(1);
        let report = || {
            rigs[1].router.report_load(
                &rigs[1].streams[0],
                EngineLoad { running: 1, ..Default::default() },
                rigs[1].now,
            )
        };
        rigs[0].route(&prompt(&[(1, 4)]));
        exchange(&rigs);
        report();
        assert_eq!(load(&rigs[1]), (1, 0, 65));
        if is_silence {
            rigs[1].router.upkeep(rigs[1].now + Duration::from_secs(3));
        } else {
            rigs[0].router.take_bulletin();
            exchange(&rigs);
        }
        report();
        assert_eq!(load(&rigs[1]), (0, 1, 0));
    }
}

#[test]
fn leases_that_end_without_a_release_end_everywhere() {
    for expires in [false, true] {
        let rigs = replicas::<2>(1);
        rigs[0].route(&prompt(&[(1, 4)]));
        exchange(&rigs);
        if expires {
            rigs[0].router.upkeep(rigs[0].now + LEASE_TIMEOUT);
        } else {
            rigs[0].router.report_restart(&rigs[0].streams[0]);
        }
        exchange(&rigs);
        assert_eq!((load(&rigs[1]), rigs[1].router.totals().shared_leases), ((0, 0, 0), 0));
    }
}

#[test]
fn notices_that_cannot_be_sent_do_not_pile_up() {
    let rigs = replicas::<2>(1);
    let lease = rigs[0].route(&[1]).lease;
    exchange(&rigs);
    rigs[0].router.release(lease, Ending::Served, rigs[0].now);
    (0..20_000).for_each(|_| drop(rigs[0].route(&[1])));
    exchange(&rigs);
    assert_eq!(load(&rigs[1]).0, 20_001 - (1 << 14));
}
