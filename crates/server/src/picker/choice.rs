//! Where one request goes.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use bytes::Bytes;
use kvatlas_fleet::Stream;
use kvatlas_openai::Endpoint;
use kvatlas_route::{Ask, Health, Profile, Role, RouteError};

use super::Picker;
use super::messages::DESTINATION;
use crate::api::error::{ApiError, Code};
use crate::gist::Gist;
use crate::leg::Leg;
use crate::steering::{PREFILLER_HEADER, RANK_HEADER};

/// The endpoints that the gateway allows. An entry without a port stands for all of that address.
pub(super) struct Subset(HashSet<(IpAddr, Option<u16>)>);

impl Subset {
    pub(super) fn of(entries: Vec<&str>) -> Self {
        let parse = |entry: &str| match entry.parse::<SocketAddr>() {
            Ok(address) => Some((address.ip(), Some(address.port()))),
            Err(_) => Some((entry.parse().ok()?, None)),
        };
        Self(entries.into_iter().filter_map(parse).collect())
    }

    fn has(&self, address: SocketAddr) -> bool {
        [Some(address.port()), None].iter().any(|&port| self.0.contains(&(address.ip(), port)))
    }
}

pub(super) struct Choice {
    pub(super) answers: Leg,
    pub(super) prefill: Option<Leg>,
    /// For booking the request again, should a fallback serve it.
    pub(super) gist: Gist,
}

impl Picker {
    /// Whatever cannot be read is routed by load, and left for the engine to judge.
    pub(super) async fn choose(
        &self,
        endpoint: Option<Endpoint>,
        body: &Bytes,
        subset: Option<&Subset>,
    ) -> Result<Choice, ApiError> {
        let registry = &self.registry;
        let may_answer =
            |profile: &Profile| profile.address.is_some_and(|at| subset.is_none_or(|it| it.has(at)));
        let admits = |_: &Stream, profile: &Profile| {
            if profile.role == Role::Prefill { profile.address.is_some() } else { may_answer(profile) }
        };
        let explain = self.settings.fallbacks > 0;
        let mut gist = Gist::parse(body, endpoint, registry, |_| ()).ok();
        if let Some(Err(unknown)) = gist.as_ref().map(|gist| registry.fleet.base_model(&gist.model)) {
            // With one model it may be an adapter that was loaded a moment ago.
            if registry.fleet.models().len() > 1 && registry.is_warm() {
                return Err(ApiError::of_model(unknown, registry));
            }
            gist = None;
        }
        let unavailable = |error| match error {
            RouteError::NoCandidate if subset.is_some() => {
                Code::NoHealthyWorker.with("no worker is in the gateway's subset")
            }
            RouteError::NoCandidate => Code::NoHealthyWorker.with("no worker has a known address"),
            // The factors are for the operator, who finds them in doctor.
            RouteError::Incompatible(_) => {
                Code::NoCompatiblePair.with("no prefill and decode workers are compatible")
            }
            _ => Code::NoHealthyWorker.with(error),
        };
        if let Some(endpoint) = endpoint
            && let Some(mut gist) = gist.take()
        {
            gist.tokenize(body, endpoint, registry, &self.text).await?;
            let ask = Ask { admits: Some(&admits), explain, ..Ask::default() };
            let (mut answers, prefill) = Leg::book(registry, &gist, None, ask)?.map_err(unavailable)?;
            prefill.iter().for_each(|prefill| answers.follow(prefill));
            self.outcomes.count("by_prompt");
            return Ok(Choice { answers, prefill, gist });
        }
        let admits = |_: &Stream, profile: &Profile| profile.role != Role::Prefill && may_answer(profile);
        let mut outcome = Err(RouteError::NoCandidate);
        for model in gist.map_or_else(|| registry.fleet.models(), |gist| vec![gist.model]) {
            let gist = Gist { model, ..Gist::default() };
            let booked = self.book_alone(&gist, Ask { admits: Some(&admits), explain, ..Ask::default() });
            outcome = booked.map(|answers| Choice { answers, prefill: None, gist });
            if outcome.is_ok() {
                self.outcomes.count("by_load");
                break;
            }
        }
        outcome.map_err(unavailable)
    }

    /// Moves the booking if another endpoint has served the request.
    pub(super) fn follow_served(&self, choice: &mut Choice, served: SocketAddr) -> bool {
        if choice.answers.decision.profile.address == Some(served) {
            return true;
        }
        self.outcomes.count("moved");
        choice.answers.has_computed = false;
        let admits = |_: &Stream, profile: &Profile| profile.address == Some(served);
        let booked = self.book_alone(&choice.gist, Ask { admits: Some(&admits), ..Ask::default() });
        booked.map(|leg| choice.answers = leg).is_ok()
    }

    /// Its hit is not compared, since the prompt is unknown or the worker has begun with it.
    fn book_alone(&self, gist: &Gist, ask: Ask) -> Result<Leg, RouteError> {
        let (registry, ask) = (&self.registry, Ask { unscored_tokens: gist.prompt.unknown_tokens, ..ask });
        let routed = registry.fleet.score(&gist.model, gist.with_tokens(&gist.prompt.ids), |scores| {
            registry.router.route(&scores, ask, Instant::now())
        });
        let mut leg = Leg::new(registry, routed.map_err(|_| RouteError::NoCandidate)??);
        leg.expect_more();
        Ok(leg)
    }

    /// The first is the destination.
    pub(super) fn headers_for(
        &self,
        Choice { answers, prefill, .. }: &Choice,
    ) -> Vec<(&'static str, String)> {
        let mut endpoints = Vec::from_iter(answers.decision.profile.address);
        for candidate in answers.decision.candidates.iter().filter(|it| it.health != Health::Unhealthy) {
            if endpoints.len() > self.settings.fallbacks {
                break;
            }
            let address = self.registry.get(&candidate.worker).and_then(|worker| worker.address());
            endpoints.extend(address.filter(|address| !endpoints.contains(address)));
        }
        let destination = endpoints.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
        let rank = answers.rank().map(|rank| (RANK_HEADER, rank.to_string()));
        let prefiller = prefill.as_ref().and_then(|leg| leg.decision.profile.address);
        let prefiller = prefiller.map(|address| (PREFILLER_HEADER, address.to_string()));
        [(DESTINATION, destination)].into_iter().chain(rank).chain(prefiller).collect()
    }
}
