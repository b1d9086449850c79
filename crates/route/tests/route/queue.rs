//! Who waits, for what, and in which order.

use std::collections::BTreeMap;
use std::task::Waker;

use kvatlas_route::{Contact, EngineLoad, FlowKey, Profile, Reason, Wait, WaiterId};

use crate::*;

const TIMEOUT: Duration = Duration::from_secs(40);
const SECOND: Duration = Duration::from_secs(1);
/// In blocks: more than a full step.
const LONG: u32 = 1024;

#[derive(Clone, Default)]
struct Request {
    name: u32,
    tokens: Vec<u32>,
    flow: FlowKey,
    bytes: usize,
    only_on: Option<usize>,
    not_on: Option<usize>,
    hides_first_token: bool,
}

fn request(name: u32, blocks: u32) -> Request {
    Request { name, tokens: prompt(&[(name << 20, blocks)]), ..Request::default() }
}

impl Request {
    fn of(self, tenant: &str, priority: i32) -> Self {
        Self { flow: FlowKey { priority, tenant: tenant.into() }, ..self }
    }
}

/// The requests' owners, who submit them again when they are called.
struct Clients {
    rig: Rig,
    waiting: BTreeMap<WaiterId, (Request, Reason)>,
    booked: Vec<(u32, Decision)>,
    refused: Vec<(u32, RouteError)>,
}

impl Clients {
    fn new(workers: usize) -> Self {
        Self { rig: Rig::new(workers), waiting: BTreeMap::new(), booked: Vec::new(), refused: Vec::new() }
    }

    /// Each worker has a long prefill, named from 900.
    fn busy(workers: usize) -> Self {
        let mut this = Self::new(workers);
        (0..workers)
            .for_each(|at| this.send(Request { only_on: Some(at), ..request(900 + at as u32, LONG) }));
        this
    }

    fn submit(&mut self, request: Request, waiter: Option<WaiterId>) {
        let Rig { fleet, router, now, .. } = &self.rig;
        let admits = |stream: &Stream, _: &Profile| {
            let number = stream.worker().parse().ok();
            request.only_on.is_none_or(|it| Some(it) == number) && request.not_on != number
        };
        let demand = Demand {
            admits: Some(&admits),
            flow: Some(&request.flow),
            wait: Some(Wait { timeout: TIMEOUT, bytes: request.bytes, waiter }),
            hides_first_token: request.hides_first_token,
            ..Demand::default()
        };
        let prompt = Prompt { tokens: &request.tokens, ..Prompt::default() };
        match fleet.score("m", prompt, |scores| router.submit(&scores, demand, *now)).unwrap() {
            Ok(Submitted::Booked(plan)) => self.booked.push((request.name, plan.answers)),
            Ok(Submitted::Queued(id, reason)) => drop(self.waiting.insert(id, (request, reason))),
            Err(error) => self.refused.push((request.name, error)),
        }
    }

    fn settle(&mut self) {
        for calls in 0.. {
            let Some(id) = self.rig.router.poll(self.rig.now) else { return };
            assert!(calls < 100, "it keeps calling");
            assert!(self.rig.router.poll_called(id, Waker::noop()).is_ready());
            let (request, _) = self.waiting.remove(&id).unwrap();
            self.submit(request, Some(id));
        }
    }

    fn send(&mut self, request: Request) {
        self.submit(request, None);
        self.settle();
    }

    fn decision(&self, name: u32) -> &Decision {
        &self.booked.iter().rfind(|it| it.0 == name).unwrap().1
    }

    fn finish(&mut self, name: u32) {
        self.rig.router.first_token(self.decision(name).lease, self.rig.now);
        self.rig.release(self.decision(name));
        self.settle();
    }

    fn pass(&mut self, time: Duration) {
        self.rig.pass(time);
        self.settle();
    }

    fn waiting(&self) -> Vec<(u32, Reason)> {
        self.waiting.values().map(|(request, reason)| (request.name, *reason)).collect()
    }

    /// Ends one request after another, and returns the order of those that had waited.
    fn order(mut self) -> Vec<u32> {
        let first = self.booked.len();
        for at in 0.. {
            let Some(&(name, _)) = self.booked.get(at) else { break };
            self.finish(name);
        }
        assert!(!self.rig.router.has_waiters());
        self.booked[first..].iter().map(|it| it.0).collect()
    }

    fn queued_tokens(&self) -> u64 {
        self.rig.router.standing(&self.rig.streams[0], self.rig.now).unwrap().load.queued_tokens
    }
}

#[test]
fn nothing_waits_until_a_full_step_does() {
    let mut clients = Clients::new(1);
    (1..=5).for_each(|name| clients.send(request(name, 128)));
    assert_eq!(clients.waiting(), [(5, Reason::Prefill)]);
    let explained = clients.rig.route(&prompt(&[(0, 1)]));
    assert_eq!(explained.would_wait_for, Some(Reason::Prefill));
    clients.finish(1);
    assert_eq!(clients.waiting(), []);
}

#[test]
fn the_order_is_class_and_then_work_with_age_against_it() {
    let mut clients = Clients::busy(1);
    clients.send(request(1, 2 * LONG));
    clients.pass(TIMEOUT / 2);
    clients.send(request(2, 3 * LONG));
    clients.send(request(3, LONG));
    clients.send(request(4, 1).of("", -1));
    clients.send(request(5, 4 * LONG).of("", 1));
    assert_eq!(clients.order(), [5, 1, 3, 2, 4]);
}

#[test]
fn a_flood_takes_only_its_tenants_share() {
    let mut clients = Clients::busy(1);
    (1..=12).for_each(|name| clients.send(request(name, LONG).of("flood", 0)));
    (21..=23).for_each(|name| clients.send(request(name, 2 * LONG).of("other", 0)));
    assert_eq!(clients.order()[..9], [1, 21, 2, 22, 3, 4, 23, 5, 6]);
}

#[test]
fn past_a_limit_the_lowest_class_goes_first_and_then_the_largest_tenant() {
    let mut clients = Clients::busy(1);
    clients.send(request(1, 1).of("low", -1));
    (2..=16).for_each(|name| clients.send(request(name, 1).of("flood", 0)));
    for (name, tenant, priority) in [(17, "other", 0), (18, "other", 0), (19, "flood", 0), (20, "low", -1)] {
        clients.send(request(name, 1).of(tenant, priority));
    }
    assert_eq!(clients.refused, [1, 16, 19, 20].map(|name| (name, RouteError::QueueFull)));

    let mut clients = Clients::busy(1);
    for (name, tenant, bytes) in
        [(1, "large", 600), (2, "small", 150), (3, "small", 150), (4, "small", 150), (5, "", 1001)]
    {
        clients.send(Request { bytes, ..request(name, 1).of(tenant, 0) });
    }
    assert_eq!(clients.refused, [1, 5].map(|name| (name, RouteError::QueueFull)));
}

#[test]
fn a_request_is_bound_late_unless_a_worker_has_its_prefix() {
    let mut clients = Clients::busy(3);
    let warm = request(1, 8 * LONG);
    clients.rig.store(0, &warm.tokens);
    clients.send(warm);
    clients.send(request(2, LONG));
    clients.send(Request { only_on: Some(1), ..request(3, 1) });
    clients.finish(902);
    assert_eq!((worker(clients.decision(2)), clients.waiting.len()), (2, 2));
    clients.finish(900);
    clients.finish(901);
    assert_eq!([1, 3].map(|name| worker(clients.decision(name))), [0, 1]);
}

#[test]
fn a_wait_ends_with_its_timeout_its_client_its_worker_or_the_router() {
    let waiting = || {
        let mut clients = Clients::busy(2);
        clients.rig.store(0, &request(1, 8 * LONG).tokens);
        clients.send(request(1, 8 * LONG));
        clients
    };
    let mut clients = waiting();
    clients.pass(TIMEOUT - SECOND);
    assert_eq!(clients.refused, []);
    clients.pass(SECOND);
    assert_eq!(clients.refused, [(1, RouteError::QueueTimeout)]);

    let mut clients = waiting();
    clients.finish(901);
    clients.pass(TIMEOUT);
    assert_eq!(worker(clients.decision(1)), 1);

    let mut clients = waiting();
    clients.rig.router.leave(clients.waiting.pop_first().unwrap().0);
    assert_eq!(clients.order(), [0; 0]);

    let mut clients = waiting();
    clients.rig.router.report_contact(&clients.rig.streams[0], Contact::Failing);
    clients.finish(901);
    assert_eq!(worker(clients.decision(1)), 1);

    let mut clients = waiting();
    clients.rig.streams.iter().for_each(|it| clients.rig.router.withdraw(it));
    clients.settle();
    assert_eq!(clients.refused, [(1, RouteError::NoCandidate)]);

    let mut clients = waiting();
    clients.rig.router.drain();
    clients.settle();
    assert_eq!(worker(clients.decision(1)), 0);
}

#[test]
fn a_request_that_is_called_and_does_not_come_holds_up_nobody() {
    let mut clients = Clients::busy(1);
    (1..=2).for_each(|name| clients.send(request(name, LONG)));
    clients.rig.release(clients.decision(900));
    let polls = [(); 2].map(|()| clients.rig.router.poll(clients.rig.now));
    assert!(matches!(polls, [Some(_), None]));
    clients.pass(SECOND);
    assert_eq!(clients.waiting(), [(1, Reason::Prefill)]);
}

#[test]
fn a_worker_is_taken_to_keep_its_pace_unless_its_engine_has_a_queue() {
    for (waiting, still_held) in [(0, 0), (1, 1)] {
        let mut clients = Clients::busy(1);
        clients.pass(SECOND);
        clients.finish(900);
        clients.send(request(1, 1));
        (2..=3).for_each(|name| clients.send(request(name, 4 * LONG)));
        clients.pass(3 * SECOND);
        assert_eq!(clients.waiting.len(), 1);
        let load = EngineLoad { running: 1, waiting, ..EngineLoad::default() };
        clients.rig.router.report_load(&clients.rig.streams[0], load, clients.rig.now);
        clients.pass(SECOND);
        assert_eq!(clients.waiting.len(), still_held);
    }
}

#[test]
fn a_prefill_that_is_not_streamed_stops_counting_once_it_is_surely_over() {
    let hidden = |name| Request { hides_first_token: true, ..request(name, LONG) };
    let started = || {
        let mut clients = Clients::new(1);
        clients.send(hidden(1));
        clients.pass(SECOND);
        assert!(clients.queued_tokens() > 16_000);
        clients
    };
    let mut by_events = started();
    by_events.rig.store(0, &hidden(1).tokens);
    by_events.pass(SECOND);
    assert_eq!(by_events.queued_tokens(), 0);

    let mut by_a_later_one = started();
    by_a_later_one.send(request(2, 1));
    by_a_later_one.finish(2);
    assert_eq!(by_a_later_one.queued_tokens(), 0);

    let mut by_the_report = started();
    by_the_report.send(Request { hides_first_token: true, ..request(2, 1) });
    by_the_report.pass(SECOND);
    let Rig { router, streams, now, .. } = &by_the_report.rig;
    router.report_load(&streams[0], EngineLoad { running: 2, ..EngineLoad::default() }, *now);
    assert_eq!(by_the_report.queued_tokens(), 17);

    let mut by_its_speed = by_a_later_one;
    by_its_speed.send(hidden(3));
    by_its_speed.pass(2 * SECOND);
    assert!(by_its_speed.queued_tokens() > 0);
    by_its_speed.pass(2 * SECOND);
    assert_eq!((by_its_speed.queued_tokens(), by_its_speed.rig.leases()), (0, vec![2]));
}

/// One worker with a cache of 400 blocks, and a tenant whose two sessions of 256 have just lost theirs at every turn.
fn thrashing(returns: bool) -> Clients {
    let mut clients = Clients::new(1);
    clients.rig.store(0, &prompt(&[(0, 401)]));
    clients.rig.evict(0, 400 * 16);
    for turn in 0..16 {
        let name = if returns { 1 + turn % 2 } else { 100 + turn };
        let Request { tokens, flow, .. } = request(name, 256).of("first", 0);
        let decision = clients.rig.ask(&tokens, Demand { flow: Some(&flow), ..Demand::default() }).unwrap();
        clients.pass(3 * SECOND);
        clients.booked.push((name, decision));
        clients.finish(name);
    }
    clients
}

#[test]
fn a_new_session_waits_for_room_only_while_others_are_about_to_return() {
    let mut clients = thrashing(false);
    clients.send(request(3, 64).of("first", 0));
    assert_eq!(clients.waiting(), []);

    let mut clients = thrashing(true);
    clients.send(request(3, 64).of("first", 0));
    clients.send(request(4, 2).of("first", 0));
    clients.rig.store(0, &request(1, 256).tokens);
    clients.send(request(1, 260).of("first", 0));
    assert_eq!(clients.waiting(), [(3, Reason::Room)]);
    let report = clients.rig.router.queue_reports(clients.rig.now + SECOND).remove(0);
    assert!(report.saturation > 1.0 && report.waiting[0].longest_wait_seconds == 1.0, "{report:?}");
    (0..TIMEOUT.as_secs() / 2).for_each(|_| clients.pass(SECOND));
    assert_eq!(
        (clients.waiting(), &clients.refused[..]),
        (vec![], &[][..]),
        "the second session has not come back"
    );
}

#[test]
fn a_request_that_waits_for_room_is_sent_at_its_timeout() {
    let mut clients = thrashing(true);
    clients.rig.store(0, &request(1, 256).tokens);
    clients.send(request(1, 256).of("first", 0));
    clients.send(request(3, 400).of("first", 0));
    (1..TIMEOUT.as_secs()).for_each(|_| clients.pass(SECOND));
    assert_eq!(clients.waiting(), [(3, Reason::Room)]);
    clients.pass(SECOND);
    assert_eq!(worker(clients.decision(3)), 0);
}

#[test]
fn nobody_waits_for_room_that_a_lower_class_or_a_larger_tenant_takes() {
    let mut clients = thrashing(true);
    // Half of this cache is too little for a session of the usual size.
    for (name, priority) in [(3, -1), (4, 0), (5, 1)] {
        clients.send(request(name, 64).of("second", priority));
    }
    assert_eq!(clients.waiting(), [(3, Reason::Room), (4, Reason::Room)]);

    let mut clients = thrashing(true);
    clients.rig.store(0, &prompt(&[(1 << 30, 200)]));
    clients.pass(SECOND);
    for (name, tenant) in [(3, "first"), (4, "second")] {
        clients.send(request(name, 64).of(tenant, 0));
    }
    assert_eq!(clients.waiting(), [(3, Reason::Room)]);
}

#[test]
fn every_request_ends_whatever_happens() {
    for seed in 0..150 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut clients = if seed % 2 == 0 { thrashing(true) } else { Clients::new(1) };
        let more: Vec<_> = (1..3).map(|number| clients.rig.open(number)).collect();
        clients.rig.streams.extend(more);
        let (before, mut sent) = (clients.booked.len(), 0);
        for _ in 0..120 {
            let stream = clients.rig.streams[rng.usize(..3)].clone();
            match rng.u8(..12) {
                0..6 => {
                    let request = request(rng.u32(1..9), [1, 64, 256, 600][rng.usize(..4)])
                        .of(["a", "b"][rng.usize(..2)], rng.i32(0..2));
                    let only_on = Some(rng.usize(..9)).filter(|&it| it < 3);
                    clients.send(Request {
                        only_on,
                        bytes: rng.usize(..150),
                        hides_first_token: rng.bool(),
                        ..request
                    });
                    sent += 1;
                }
                6 if !clients.booked.is_empty() => {
                    clients.finish(clients.booked[rng.usize(..clients.booked.len())].0)
                }
                7 => clients
                    .rig
                    .router
                    .report_contact(&stream, if rng.bool() { Contact::Failing } else { Contact::Answering }),
                8 => clients.rig.router.report_restart(&stream),
                9 if let Some((id, _)) = clients.waiting.pop_last() => {
                    clients.rig.router.leave(id);
                    sent -= 1;
                }
                _ => clients.pass(SECOND.mul_f32(3.0 * rng.f32())),
            }
            assert!(clients.waiting.len() <= QUEUE_LIMITS.requests, "seed {seed}");
        }
        clients.pass(TIMEOUT);
        assert_eq!(clients.booked.len() - before + clients.refused.len(), sent, "seed {seed}");
        (0..20).for_each(|_| clients.pass(LEASE_TIMEOUT));
        let report = clients.rig.router.queue_reports(clients.rig.now).remove(0);
        assert!(!clients.rig.router.has_waiters() && report.live_tokens == 0, "seed {seed}: {report:?}");
    }
}

#[test]
fn requests_that_a_free_worker_may_not_take_spread_over_the_others() {
    let mut clients = Clients::busy(2);
    let idle = clients.rig.open(2);
    clients.rig.streams.push(idle);
    (1..=6).for_each(|name| clients.send(Request { not_on: Some(2), ..request(name, LONG) }));
    clients.pass(2 * SECOND);
    clients.finish(900);
    clients.finish(901);
    assert_eq!(clients.waiting.len(), 4);
}

#[test]
fn another_class_does_not_forgive_a_tenant_its_work() {
    let mut clients = Clients::busy(1);
    (1..=2).for_each(|name| clients.send(request(name, 4 * LONG).of("large", 0)));
    (11..=14).for_each(|name| clients.send(request(name, LONG).of("small", 0)));
    for at in 0..3 {
        clients.pass(2 * SECOND);
        clients.finish(clients.booked[at].0);
    }
    (21..=23).for_each(|name| clients.send(request(name, 4 * LONG).of("", 1)));
    assert_eq!(clients.order()[3..5], [13, 14]);
}

#[test]
fn a_lost_request_holds_up_nobody_once_later_ones_have_passed_it() {
    let mut clients = Clients::busy(1);
    clients.pass(SECOND);
    clients.finish(900);
    clients.send(request(1, 4 * LONG));
    clients.pass(10 * SECOND);
    clients.send(request(2, 1));
    clients.finish(2);
    clients.send(request(3, 1));
    assert_eq!((clients.waiting(), clients.queued_tokens()), (vec![], 17));
}

#[test]
fn a_flood_that_waits_for_room_yields_to_a_higher_class_at_its_timeout() {
    let mut clients = thrashing(true);
    clients.rig.store(0, &request(1, 256).tokens);
    clients.send(request(1, 256).of("first", 0));
    clients.rig.router.first_token(clients.decision(1).lease, clients.rig.now);
    clients.send(request(3, 400).of("first", 0));
    (1..TIMEOUT.as_secs()).for_each(|_| clients.pass(SECOND));
    assert_eq!(clients.waiting(), [(3, Reason::Room)]);
    let urgent = FlowKey { priority: 1, ..FlowKey::default() };
    clients.rig.ask(&request(4, LONG).tokens, Demand { flow: Some(&urgent), ..Demand::default() }).unwrap();
    clients.send(request(5, 1).of("", 1));
    clients.pass(SECOND);
    assert_eq!(clients.refused, [(3, RouteError::QueueTimeout)]);
}
