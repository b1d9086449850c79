//! Faults that other routers have met in the field.

use std::collections::HashSet;

use kvatlas_route::{Contact, EngineLoad};

use crate::*;

#[test]
fn the_holder_of_a_prefix_wins_until_its_queue_outweighs_the_hit() {
    let rig = Rig::new(2);
    rig.store(1, &prompt(&[(0, 256)]));
    let chosen: Vec<_> = (1..=40).map(|n| rig.route(&prompt(&[(0, 256), (n << 16, 64)]))).collect();
    let spill = chosen.iter().position(|decision| worker(decision) == 0).unwrap();
    assert!((4..20).contains(&spill), "{spill}");
    assert_eq!((chosen[0].cached_tokens, chosen[spill].cached_tokens), (4096, 0));
    assert_eq!(chosen[spill].available_tokens, 4096);
    let [first, second] = &chosen[spill].candidates[..] else { panic!() };
    assert!(first.worker == "0" && first.cost <= second.cost && second.load.leases == spill as u32);
}

#[test]
fn a_hot_prefix_spreads_and_a_cold_worker_gets_its_share() {
    let (mut rig, hot) = (Rig::new(8), (0, 512));
    rig.store(0, &prompt(&[hot]));
    let (mut under_way, mut counts) = (std::collections::VecDeque::new(), [0; 9]);
    for n in 1..=2000 {
        if n == 1001 {
            assert!(counts[..8].iter().all(|count| (60..250).contains(count)), "{counts:?}");
            counts = [0; 9];
            rig.streams.push(rig.open(8));
        }
        let tokens = if n % 5 == 0 { prompt(&[(n << 16, 64)]) } else { prompt(&[hot, (n << 16, 64)]) };
        let decision = rig.route(&tokens);
        rig.store(worker(&decision), &tokens);
        counts[worker(&decision)] += 1;
        under_way.push_back(decision);
        if under_way.len() > 48 {
            rig.release(&under_way.pop_front().unwrap());
        }
        rig.pass(Duration::from_millis(20));
    }
    assert!(counts.iter().all(|count| (60..250).contains(count)), "{counts:?}");
}

#[test]
fn siblings_stay_together_before_any_event_and_the_prediction_is_no_score() {
    let mut rig = Rig::new(8);
    let sibling = |n: u32| prompt(&[(0, 512), (n << 16, 4)]);
    let mut decisions = Vec::new();
    for n in 1..=16 {
        decisions.push(rig.route(&sibling(n)));
        rig.pass(Duration::from_millis(31));
    }
    assert_eq!(decisions.iter().map(worker).collect::<HashSet<_>>().len(), 1);
    let last = &decisions[15];
    assert_eq!((last.cached_tokens, last.candidates[0].predicted_tokens), (0, 8192));

    decisions.iter().for_each(|decision| rig.release(decision));
    rig.pass(Duration::from_secs(3));
    assert!(rig.route(&sibling(17)).candidates.iter().all(|it| it.predicted_tokens == 0));
}

#[test]
fn one_siblings_end_leaves_the_others_prediction() {
    for ended in 0..2 {
        let mut rig = Rig::new(4);
        let siblings = [1, 2].map(|n| rig.route(&prompt(&[(0, 512), (n << 16, 1)])));
        rig.release(&siblings[ended]);
        rig.pass(Duration::from_secs(3));
        assert_eq!(rig.route(&prompt(&[(0, 512)])).candidates[0].predicted_tokens, 8192);
    }
}

#[test]
fn a_failed_request_predicts_nothing_and_a_salt_shares_nothing() {
    let (rig, tokens) = (Rig::new(2), prompt(&[(0, 64)]));
    rig.router.release(rig.route(&tokens).lease, Ending::Failed, rig.now);
    assert_eq!(rig.route(&tokens).candidates[0].predicted_tokens, 0);
    assert_eq!(rig.route(&tokens).candidates[0].predicted_tokens, 1024);
    let salted = Prompt { tokens: &tokens, salt: Some("s"), ..Prompt::default() };
    let ask = Demand { explain: true, ..Demand::default() };
    let decision = rig
        .fleet
        .score("m", salted, |scores| rig.router.submit(&scores, ask, rig.now).map(|it| booked(it).answers))
        .unwrap();
    assert!(decision.unwrap().candidates.iter().all(|it| it.predicted_tokens == 0));
}

#[test]
fn leases_that_are_never_released_expire() {
    let mut rig = Rig::new(4);
    let decisions: Vec<_> = (0..1000).map(|n| rig.route(&prompt(&[(n << 8, 2)]))).collect();
    rig.pass(LEASE_TIMEOUT / 2);
    assert_eq!(rig.leases().iter().sum::<u32>(), 1000);
    rig.pass(LEASE_TIMEOUT / 2);
    assert_eq!((rig.leases(), rig.router.totals().expired_leases), (vec![0; 4], 1000));
    let fresh = rig.route(&prompt(&[(1 << 30, 2)]));
    assert!(fresh.candidates.iter().all(|it| it.load.queued_tokens == 0));
    decisions.iter().for_each(|decision| rig.release(decision));
    assert_eq!(rig.leases().iter().sum::<u32>(), 1);
}

#[test]
fn a_lease_frees_its_load_once_and_only_on_its_own_incarnation() {
    let (mut rig, tokens) = (Rig::new(1), prompt(&[(0, 2)]));
    let (first, _second) = (rig.route(&tokens), rig.route(&tokens));
    rig.release(&first);
    rig.release(&first);
    assert_eq!(rig.leases(), [1]);

    let before_removal = rig.route(&tokens);
    rig.router.withdraw(&rig.streams[0]);
    rig.fleet.close(&rig.streams[0]);
    rig.streams[0] = rig.open(0);
    let before_restart = rig.route(&tokens);
    rig.release(&before_removal);
    assert_eq!(rig.leases(), [1]);

    rig.router.report_restart(&rig.streams[0]);
    rig.route(&tokens);
    rig.release(&before_restart);
    assert_eq!((rig.leases(), rig.router.totals().leases), (vec![1], 1));
    assert!(!Rig::with(1, Policy::Default, 1).router.may_know(first.lease));
}

#[test]
fn replicas_break_ties_differently_and_see_each_other_through_the_engines() {
    for policy in Policy::ALL {
        let firsts = (0..16).map(|seed| worker(&Rig::with(8, policy, seed).route(&prompt(&[(0, 1)]))));
        assert!(firsts.collect::<HashSet<_>>().len() >= 4, "{policy:?}");
    }
    let replicas = [0, 1, 2].map(|seed| Rig::with(6, Policy::Default, seed));
    let mut running = [0; 6];
    for n in 0..6 {
        let replica = &replicas[n % 3];
        for (stream, &running) in replica.streams.iter().zip(&running) {
            replica.router.report_load(stream, EngineLoad { running, ..EngineLoad::default() }, replica.now);
        }
        running[worker(&replica.route(&prompt(&[((n as u32) << 16, 8)])))] += 1;
    }
    assert_eq!(running, [1; 6]);
}

#[test]
fn an_engines_report_does_not_count_our_own_requests_again_and_goes_stale() {
    let mut rig = Rig::new(1);
    rig.route(&prompt(&[(0, 1)]));
    rig.router.report_load(&rig.streams[0], EngineLoad { running: 3, ..EngineLoad::default() }, rig.now);
    let others = |rig: &Rig| rig.router.standing(&rig.streams[0], rig.now).unwrap().load.other_requests;
    assert_eq!(others(&rig), 2);
    rig.pass(Duration::from_secs(20));
    assert_eq!(others(&rig), 0);
}

#[test]
fn an_offloaded_hit_is_worth_less_than_one_on_the_gpu_and_more_than_none() {
    let (rig, tokens) = (Rig::new(3), prompt(&[(0, 64)]));
    rig.store_on(0, &tokens, Some("CPU"));
    rig.store(2, &tokens);
    let ranking: Vec<_> =
        rig.route(&tokens).candidates.into_iter().map(|it| (it.worker, it.cached_tokens)).collect();
    assert_eq!(ranking, [("2".into(), 1024), ("0".into(), 1024), ("1".into(), 0)]);
}

#[test]
fn an_unhealthy_worker_gets_nothing_whatever_it_holds() {
    for policy in Policy::ALL {
        let (rig, tokens) = (Rig::with(2, policy, 0), prompt(&[(0, 64)]));
        rig.store(0, &tokens);
        rig.router.report_contact(&rig.streams[0], Contact::Failing);
        assert!((0..20).all(|_| worker(&rig.route(&tokens)) == 1));
        rig.router.report_contact(&rig.streams[1], Contact::Failing);
        assert_eq!(rig.ask(&tokens, Demand::default()).unwrap_err(), RouteError::NoneHealthy);
        let nobody = Demand { admits: Some(&|_, _| false), ..Demand::default() };
        assert_eq!(rig.ask(&tokens, nobody).unwrap_err(), RouteError::NoCandidate);
    }
}

#[test]
fn round_robin_and_least_load_ignore_hits() {
    for policy in [Policy::RoundRobin, Policy::LeastLoad] {
        let (rig, tokens) = (Rig::with(4, policy, 0), prompt(&[(0, 64)]));
        rig.store(0, &tokens);
        let decisions: Vec<_> = (0..8).map(|_| rig.route(&tokens)).collect();
        assert_eq!(rig.leases(), [2; 4]);
        rig.release(&decisions[2]);
        let next = if policy == Policy::RoundRobin { &decisions[0] } else { &decisions[2] };
        assert_eq!(worker(&rig.route(&tokens)), worker(next));
    }
}
