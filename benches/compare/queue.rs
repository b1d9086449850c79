//! What a request that goes through the queue costs the router, by how many wait.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kvatlas_events::Signal;
use kvatlas_fleet::{Fleet, Prompt, StreamOptions};
use kvatlas_route::{
    Demand, Ending, FlowKey, LeaseId, Policy, QueueLimits, Router, Settings, Submitted, Wait, WaiterId,
};

use crate::results::{Results, print_head, print_row};

/// Workers and tenants.
const FLEETS: [(usize, usize); 3] = [(8, 1), (8, 1000), (512, 1000)];
const WAITING: [usize; 2] = [10, 10_000];
/// Each is more than a full step, so that a worker takes one at a time.
const PROMPT_TOKENS: u32 = 12_288;
const REQUESTS: usize = 20_000;

pub fn run(results: &Results) -> Result<()> {
    let medians =
        results.medians(&FLEETS, |&fleet| Ok([measure(fleet, WAITING[0])?, measure(fleet, WAITING[1])?]))?;
    print_head("µs for a queued request", &["10 waiting", "10,000 waiting", "Ratio"]);
    for ((workers, tenants), figures) in FLEETS.iter().zip(medians) {
        print_row(
            &format!("workers: {workers}, tenants: {tenants}"),
            &figures,
            &format!(" {:.2}× |", figures[1] / figures[0]),
        );
    }
    Ok(())
}

struct Clients {
    fleet: Fleet,
    router: Router,
    flows: Vec<FlowKey>,
    tokens: Vec<u32>,
    waiting: HashMap<WaiterId, usize>,
    leases: VecDeque<LeaseId>,
    now: Instant,
}

impl Clients {
    fn submit(&mut self, number: usize, waiter: Option<WaiterId>) -> Result<()> {
        self.tokens[0] = number as u32;
        let wait = Some(Wait { timeout: Duration::from_secs(120), bytes: 0, waiter });
        let demand = Demand { flow: Some(&self.flows[number % self.flows.len()]), wait, ..Demand::default() };
        let prompt = Prompt { tokens: &self.tokens, ..Prompt::default() };
        match self.fleet.score("m", prompt, |scores| self.router.submit(&scores, demand, self.now))?? {
            Submitted::Booked(plan) => self.leases.push_back(plan.answers.lease),
            Submitted::Queued(id, _) => drop(self.waiting.insert(id, number)),
        }
        Ok(())
    }

    fn call_waiters(&mut self) -> Result<()> {
        while let Some(id) = self.router.poll(self.now) {
            let number = self.waiting.remove(&id).context("an unknown request is called")?;
            self.submit(number, Some(id))?;
        }
        Ok(())
    }
}

fn measure((workers, tenants): (usize, usize), waiting: usize) -> Result<f64> {
    let mut clients = Clients {
        fleet: Fleet::default(),
        router: Router::new(Settings {
            policy: Policy::Default,
            lease_timeout: Duration::MAX,
            enforces_compat: true,
            seed: 0,
            queue_limits: QueueLimits { requests: usize::MAX, bytes: usize::MAX },
        }),
        flows: (0..tenants)
            .map(|number| FlowKey { priority: 0, tenant: number.to_string().into() })
            .collect(),
        tokens: (0..PROMPT_TOKENS).collect(),
        waiting: HashMap::new(),
        leases: VecDeque::new(),
        now: Instant::now(),
    };
    for number in 0..workers {
        let stream = clients.fleet.open(&number.to_string(), 0, "m", StreamOptions::default());
        clients.fleet.handle(&stream, Signal::Connected { can_replay: false }, clients.now);
        clients.router.enrol(&stream, Arc::default());
    }
    (0..workers + waiting).try_for_each(|number| clients.submit(number, None))?;
    let began = Instant::now();
    for number in (workers + waiting..).take(REQUESTS) {
        clients.submit(number, None)?;
        clients.call_waiters()?;
        clients.router.release(
            clients.leases.pop_front().context("nothing is booked")?,
            Ending::Served,
            clients.now,
        );
        clients.call_waiters()?;
    }
    let elapsed = began.elapsed();
    ensure!(clients.waiting.len() == waiting, "{} wait, and not {waiting}", clients.waiting.len());
    Ok(elapsed.as_secs_f64() * 1e6 / REQUESTS as f64)
}
