//! Choosing a prefill worker and a decode worker that can work together.

use std::sync::Arc;
use std::time::Instant;

use kvatlas_fleet::{Scores, Stream};

use crate::decision::Stage;
use crate::{Ask, Decision, Ending, Profile, Role, RouteError, Router};

/// Computing more would hold up a decode worker's other requests.
const MAX_LOCAL_TOKENS: usize = 512;
const MAX_DIFFERENCES_TOLD: usize = 4;

#[derive(Debug)]
pub struct Plan {
    /// The worker that gives the answer.
    pub answers: Decision,
    pub prefill: Option<Decision>,
}

pub(crate) fn holds_nearly_all(cached_tokens: usize, prompt_tokens: usize) -> bool {
    cached_tokens > 0
        && prompt_tokens.saturating_sub(cached_tokens) <= MAX_LOCAL_TOKENS.min(prompt_tokens / 10)
}

impl Router {
    pub fn may_pair(&self, prefill: &Profile, decode: &Profile) -> bool {
        decode.role == Role::Decode
            && (!self.settings.enforces_compat || prefill.compat.admits(&decode.compat))
    }

    /// Books one worker, or a pair where the model's workers have roles.
    pub fn plan(&self, scores: &Scores, ask: Ask, now: Instant) -> Result<Plan, RouteError> {
        let alone = |answers| Plan { answers, prefill: None };
        let Some(kinds) = self.kinds_of_workers(scores.model, ask) else {
            return self.route(scores, ask, now).map(alone);
        };
        let route = |stage, is_wanted: &dyn Fn(&Profile) -> bool| {
            let admits = |stream: &Stream, profile: &Profile| {
                profile.is_ready()
                    && is_wanted(profile)
                    && ask.admits.is_none_or(|admits| admits(stream, profile))
            };
            self.route_for(stage, scores, Ask { admits: Some(&admits), ..ask }, now)
        };
        let length = scores.prompt.tokens.len() + ask.unscored_tokens;
        if scores.rows.first().is_some_and(|best| holds_nearly_all(best.hit.total(), length))
            && let Ok(holder) = route(Stage::DecodeAlone, &|it| it.role == Role::Decode && !it.needs_prefill)
        {
            return Ok(alone(holder));
        }
        let can_begin = |it: &Profile| {
            it.role == Role::Both
                || (it.role == Role::Prefill && kinds.iter().any(|other| self.may_pair(it, other)))
        };
        let first = route(Stage::Compute, &can_begin).map_err(|_| why_no_pair(&kinds))?;
        if first.profile.role == Role::Both {
            return Ok(alone(first));
        }
        let answers = route(Stage::Decode, &|it| self.may_pair(&first.profile, it));
        let answers = answers.inspect_err(|_| self.release(first.lease, Ending::Failed, now))?;
        Ok(Plan { answers, prefill: Some(first) })
    }
}

fn why_no_pair(kinds: &[Arc<Profile>]) -> RouteError {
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
