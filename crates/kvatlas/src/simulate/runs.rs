//! Running simulations side by side.

use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow};
use kvatlas_sim::{Arrival, Crowd, Outcome, Pooled, Rule, Simulation};

use super::Flags;
use super::comparison::{Case, Comparison};
use super::traffic::{Source, Traffic};

const QUEUED_ARRIVALS: usize = 64;

impl Traffic {
    pub(super) fn compare(&self, flags: &Flags, case: Case, rules: &[Rule]) -> Result<Comparison> {
        let setup = case.setup;
        match self {
            Self::Requests(source) => race(source, flags, case, rules),
            Self::Sessions(sessions) => {
                let Flags { duration, max_pause, .. } = *flags;
                let users = case.users.unwrap_or(1) as usize;
                let crowd = Crowd { sessions: sessions.clone(), users, duration, max_pause };
                let outcomes = in_turns(rules, move |rule| Simulation::new(setup, rule).play(crowd.clone()))?;
                Ok(Comparison { case, requests: None, pooled_hit_rate: None, outcomes })
            }
            Self::Recorded(recorded) => {
                let (script, shares) = (recorded.script.clone(), recorded.cache_shares.clone());
                let requests = Some(script.requests() as u64);
                let pooled_hit_rate = Some(Pooled::new(&setup).replay(&script).hit_rate());
                let outcomes =
                    in_turns(rules, move |rule| Simulation::replay(setup, rule, &script, &shares))?;
                Ok(Comparison { case, requests, pooled_hit_rate, outcomes })
            }
        }
    }
}

/// Each holds its users' prompts, so no more run at once than can make progress.
fn in_turns(
    rules: &[Rule],
    run: impl Fn(Rule) -> Outcome + Clone + Send + 'static,
) -> Result<Vec<(Rule, Outcome)>> {
    let start = |&rule: &Rule| {
        let run = run.clone();
        Ok((rule, thread::Builder::new().spawn(move || run(rule))?))
    };
    let mut outcomes = Vec::new();
    for rules in rules.chunks(thread::available_parallelism().map_or(1, usize::from)) {
        for (rule, thread) in rules.iter().map(start).collect::<Result<Vec<_>>>()? {
            outcomes.push(join(rule, thread)?);
        }
    }
    Ok(outcomes)
}

/// Each rule has a thread of its own, so that the input is read only once for all of them.
fn race(source: &Source, flags: &Flags, case: Case, rules: &[Rule]) -> Result<Comparison> {
    let start = |&rule: &Rule| {
        let (arrivals, queue) = sync_channel(QUEUED_ARRIVALS);
        let thread = thread::Builder::new().spawn(move || {
            let mut simulation = Simulation::new(case.setup, rule);
            queue.into_iter().for_each(|arrival| simulation.arrive(arrival));
            simulation.finish()
        })?;
        Ok((arrivals, thread))
    };
    let (senders, threads): (Vec<SyncSender<Arc<Arrival>>>, Vec<_>) =
        rules.iter().map(start).collect::<Result<_>>()?;
    let (mut pooled, mut requests) = (Pooled::new(&case.setup), 0);
    source.read(flags, |arrival| {
        pooled.arrive(&arrival);
        requests += 1;
        let arrival = Arc::new(arrival);
        // One that has failed says so when it is joined.
        senders.iter().for_each(|sender| sender.send(arrival.clone()).unwrap_or_default());
    })?;
    drop(senders);
    let outcomes =
        rules.iter().zip(threads).map(|(&rule, thread)| join(rule, thread)).collect::<Result<_>>()?;
    Ok(Comparison { case, requests: Some(requests), pooled_hit_rate: Some(pooled.hit_rate()), outcomes })
}

fn join(rule: Rule, thread: JoinHandle<Outcome>) -> Result<(Rule, Outcome)> {
    Ok((rule, thread.join().map_err(|_| anyhow!("the simulation of {} failed", rule.name()))?))
}
