//! Fleets so large that a decision looks at a sample, and that most workers are seldom asked for their load.

use std::time::Duration;

use kvatlas_events::Signal;
use kvatlas_fleet::{Prompt, Scores, Stream};
use kvatlas_route::{Contact, Demand, EngineLoad, Policy, Profile};

use crate::{Rig, prompt, worker};

const WORKERS: usize = 1000;
const TICK: Duration = Duration::from_millis(250);

impl Rig {
    /// An explanation would have every worker looked at.
    fn sample(&self, tokens: &[u32]) -> usize {
        let decision = self.ask(tokens, Demand::default()).unwrap();
        self.release(&decision);
        worker(&decision)
    }

    fn asked(&self) -> Vec<usize> {
        self.router.streams_to_ask(self.now).iter().map(|it| it.worker().parse().unwrap()).collect()
    }

    fn report(&self, worker: usize, running: u32, waiting: u32) {
        let load = EngineLoad { running, waiting, ..EngineLoad::default() };
        self.router.report_load(&self.streams[worker], load, self.now);
    }
}

#[test]
fn a_sample_never_misses_the_worker_that_has_the_prompt_or_is_getting_it() {
    let rig = Rig::new(WORKERS);
    (0..WORKERS).for_each(|worker| rig.store(worker, &prompt(&[(0, 4)])));
    for (holder, first) in (0..WORKERS).step_by(37).zip((10_000..).step_by(2000)) {
        let (held, new) = (prompt(&[(0, 4), (first, 40)]), prompt(&[(0, 4), (first + 1000, 40)]));
        rig.store(holder, &held);
        assert_eq!(rig.sample(&held), holder);
        assert_eq!(rig.sample(&new), rig.sample(&new));
    }
}

#[test]
fn a_sample_never_misses_the_one_gpu_among_many_that_have_offloaded_the_prompt() {
    let (rig, tokens) = (Rig::new(WORKERS), prompt(&[(0, 40)]));
    for worker in 0..600 {
        rig.store(worker, &prompt(&[(9000, 1)]));
        rig.store_on(worker, &tokens, Some("CPU"));
    }
    rig.store(777, &tokens);
    let best = |scores: Scores| scores.rows.iter().filter(|row| row.hit.total() == 640).count();
    assert_eq!(rig.fleet.score("m", Prompt::new(&tokens, None, None, &[]), best), Ok(601));
    assert_eq!([(); 5].map(|()| rig.sample(&tokens)), [777; 5]);
}

#[test]
fn the_search_goes_on_until_it_finds_the_few_workers_that_are_idle_healthy_or_allowed() {
    let tokens = prompt(&[(0, 4)]);
    for exception in [0, 417, WORKERS - 1] {
        let others = || (0..WORKERS).filter(|&it| it != exception);
        let (busy, failing, free) = (Rig::new(WORKERS), Rig::new(WORKERS), Rig::new(WORKERS));
        others().for_each(|worker| busy.report(worker, 1, 1));
        others().for_each(|worker| failing.router.report_contact(&failing.streams[worker], Contact::Failing));
        let admits = |stream: &Stream, _: &Profile| stream.seat() == exception;
        let allowed = free.ask(&tokens, Demand { admits: Some(&admits), ..Demand::default() }).unwrap();
        assert_eq!([busy.sample(&tokens), failing.sample(&tokens), worker(&allowed)], [exception; 3]);
    }
}

#[test]
fn samples_spread_the_load_nearly_as_well_as_a_look_at_every_worker() {
    for policy in Policy::ALL {
        let (rig, shared) = (Rig::with(WORKERS, policy, 1), prompt(&[(0, 4)]));
        (0..WORKERS).for_each(|worker| rig.store(worker, &shared));
        for _ in 0..4 * WORKERS {
            rig.router.first_token(rig.ask(&shared, Demand::default()).unwrap().lease, rig.now);
        }
        let uneven = rig.leases().into_iter().filter(|&leases| leases != 4).collect::<Vec<_>>();
        let allowed = if policy == Policy::RoundRobin { 0 } else { WORKERS / 25 };
        assert!(
            uneven.len() <= allowed && uneven.iter().all(|it| it.abs_diff(4) == 1),
            "{policy:?}: {uneven:?}"
        );
    }
}

#[test]
fn a_report_is_wanted_only_where_the_leases_may_not_tell_all() {
    let mut rig = Rig::new(6);
    let on = |rig: &Rig, seat: usize, tokens: &[u32]| {
        let admits = |stream: &Stream, _: &Profile| stream.seat() == seat;
        rig.ask(tokens, Demand { admits: Some(&admits), ..Demand::default() }).unwrap()
    };
    let ours = prompt(&[(0, 100)]);
    let decision = on(&rig, 0, &ours);
    rig.router.first_token(decision.lease, rig.now);
    rig.store(0, &ours);
    rig.report(0, 1, 0);
    rig.pass(TICK);
    assert!(rig.asked().is_empty());

    rig.store(0, &prompt(&[(5000, 100)]));
    rig.report(1, 1, 0);
    [10_000, 20_000].into_iter().for_each(|first| drop(on(&rig, 2, &prompt(&[(first, 4)]))));
    on(&rig, 3, &prompt(&[(30_000, 4)]));
    rig.fleet.handle(&rig.streams[4], Signal::Disconnected { cause: "" }, rig.now);
    rig.pass(TICK);
    assert_eq!(rig.asked(), [0, 1, 2, 4]);

    rig.report(0, 1, 0);
    rig.report(1, 0, 0);
    rig.pass(8 * TICK);
    assert_eq!(rig.asked(), [2, 3, 4]);
}
