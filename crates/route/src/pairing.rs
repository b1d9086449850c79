//! Which prefill and decode workers can work together.

use std::sync::Arc;

use crate::target::Pool;
use crate::{Demand, Health, Profile, Role, RouteError, Router};

/// Computing more would hold up a decode worker's other requests.
const MAX_LOCAL_TOKENS: usize = 512;
const MAX_DIFFERENCES_TOLD: usize = 4;

pub(crate) fn holds_nearly_all(cached_tokens: usize, prompt_tokens: usize) -> bool {
    cached_tokens > 0
        && prompt_tokens.saturating_sub(cached_tokens) <= MAX_LOCAL_TOKENS.min(prompt_tokens / 10)
}

impl Router {
    pub fn may_pair(&self, prefill: &Profile, decode: &Profile) -> bool {
        decode.role == Role::Decode
            && (!self.settings.enforces_compat || prefill.compat.admits(&decode.compat))
    }
}

/// One profile for each role and group that could be used.
pub(crate) fn kinds_of_workers(pool: &Pool, demand: Demand) -> Result<Vec<Arc<Profile>>, RouteError> {
    let mut admitted =
        pool.targets.iter().flatten().filter(|it| demand.admits(&it.stream, &it.profile)).peekable();
    // With no candidate at all, the roles are not the cause.
    admitted.peek().ok_or(RouteError::NoCandidate)?;
    let mut kinds = Vec::<Arc<Profile>>::new();
    let kind = |it: &Profile| (it.role, it.compat.hash());
    for target in admitted.filter(|it| it.profile.is_ready() && it.health() != Health::Unhealthy) {
        if kinds.iter().all(|it| kind(it) != kind(&target.profile)) {
            kinds.push(target.profile.clone());
        }
    }
    Ok(kinds)
}

pub(crate) fn why_no_pair(kinds: &[Arc<Profile>]) -> RouteError {
    let with = |role| kinds.iter().filter(move |it| it.role == role);
    if let Some((_, name)) = [(Role::Prefill, "prefill"), (Role::Decode, "decode")]
        .into_iter()
        .find(|&(role, _)| with(role).next().is_none())
    {
        return RouteError::NoneInRole(name);
    }
    let describe = |(prefill, decode): (&Arc<Profile>, &Arc<Profile>)| {
        let differences = prefill.compat.differences(&decode.compat);
        differences
            .map(|(name, ours, theirs)| format!("{name} is {ours:?} for prefill and {theirs:?} for decode"))
            .collect::<Vec<_>>()
            .join(", ")
    };
    let pairs =
        with(Role::Prefill).flat_map(|prefill| with(Role::Decode).map(move |decode| (prefill, decode)));
    RouteError::Incompatible(pairs.take(MAX_DIFFERENCES_TOLD).map(describe).collect::<Vec<_>>().join("; or "))
}
