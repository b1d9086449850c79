//! A capture as a simulation takes it: its fleet, its requests, and what they got.

mod fleet;
mod measured;
mod requests;
mod speeds;

use std::num::NonZeroU32;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kvatlas_dispatcher::Policy;
use kvatlas_sim::{Outcome, Rule, Script, ScriptBuilder, Setup, Simulation};

use self::fleet::RecordedFleet;
pub(super) use self::measured::Measured;
use self::requests::Requests;
use self::speeds::Speeds;
use super::Flags;
use crate::reading::Reader;
use crate::table::percent;

/// vLLM's, for a capture that has no stored block.
const USUAL_BLOCK_SIZE: NonZeroU32 = NonZeroU32::new(16).expect("not zero");

pub(super) struct Recorded {
    pub(super) model: String,
    pub(super) setup: Setup,
    pub(super) rule: Rule,
    pub(super) cache_shares: Vec<f64>,
    pub(super) script: Arc<Script>,
    pub(super) measured: Measured,
    /// The fleet and the traffic as they were, whatever the flags change.
    pub(super) simulated: Outcome,
    /// Sentences on what the capture does not tell, and what is done about that.
    pub(super) caveats: Vec<String>,
}

impl Recorded {
    pub(super) fn read(reader: &Reader, flags: &Flags) -> Result<Self> {
        let fleets = RecordedFleet::survey(reader)?;
        let names = || Vec::from_iter(fleets.keys());
        let busiest = fleets.iter().max_by_key(|(_, it)| (it.decisions, it.queries));
        let (model, fleet) =
            flags.model.as_ref().map_or(busiest, |model| fleets.get_key_value(model)).with_context(|| {
                format!("{} has no query for that --model, but for {:?}", reader.name(), names())
            })?;
        let setup = fleet.setup(flags.usual_setup(USUAL_BLOCK_SIZE));
        let mut requests =
            Requests::new(model, fleet, ScriptBuilder::new(setup.block_size, flags.output_tokens));
        reader.read(|moment, content| Ok(requests.consider(content, moment.elapsed)))?;
        let served: Vec<_> = requests.served.iter().flatten().copied().collect();
        let speeds = Speeds::of(&served);

        let mut caveats = requests.caveats(&served, &speeds);
        if fleets.len() > 1 {
            caveats.push(format!("The capture has the models {:?}. --model chooses another.", names()));
        }
        let mut script = Arc::new(requests.builder.finish());
        ensure!(script.requests() > 0, "no request in {} was served", reader.name());
        let rule = match fleet.policy.as_ref().and_then(|name| name.parse().ok()).unwrap_or_default() {
            Policy::Default if fleet.queue_timeout.is_none() => Rule::NoQueue,
            policy => Rule::Ours(policy),
        };
        let (setup, cache_shares) = (speeds.apply(setup), fleet.cache_shares());
        let simulated = Simulation::replay(setup, rule, &script, &cache_shares);
        if let runs @ [_, _, ..] = &simulated.hit_rates[..] {
            let [least, most] =
                [f64::min, f64::max].map(|pick| percent(runs.iter().copied().reduce(pick).unwrap_or(0.0)));
            caveats.push(format!(
                "Each simulated figure is the mean of {} runs, whose hit rates on the recorded fleet lie between {least} and {most}.",
                runs.len()
            ));
        }
        let changed = Arc::get_mut(&mut script).context("the simulation has kept its requests")?;
        (changed.load, changed.hot_prefix) = (flags.load, flags.hot_prefix());
        Ok(Self {
            model: model.clone(),
            setup,
            rule,
            cache_shares,
            script,
            simulated,
            measured: Measured::of(&served, requests.unserved, setup.ttft_target.as_secs_f64()),
            caveats,
        })
    }
}
