//! Where one request goes.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};

use bytes::Bytes;
use kvatlas_dispatcher::Ticket;
use kvatlas_dispatcher::registry::DispatchError;
use kvatlas_engines::steering::{PREFILLER_HEADER, RANK_HEADER, may_steer};
use kvatlas_fleet::Stream;
use kvatlas_route::{Candidate, Demand, Health, Profile, Purpose, Role, RouteError};
use kvatlas_wire::{Members, Route};

use super::Picker;
use super::messages::DESTINATION;
use crate::error::{ApiError, Code};
use crate::request::ParsedRequest;

/// Of a prompt, until its answer begins. That memory is in no budget.
const MAX_KEPT_TOKENS: usize = 1 << 15;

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

pub(super) struct Pick {
    pub(super) ticket: Ticket,
    fallbacks: Vec<SocketAddr>,
    /// For booking the request again, should a fallback serve it.
    parsed: ParsedRequest,
}

impl Pick {
    /// The first is the destination.
    pub(super) fn headers(&self) -> Vec<(&'static str, String)> {
        let endpoints = self.ticket.answers.decision.profile.address.iter().chain(&self.fallbacks);
        let destination = endpoints.map(ToString::to_string).collect::<Vec<_>>().join(",");
        let rank = self.ticket.answers.rank().map(|rank| (RANK_HEADER, rank.to_string()));
        let prefiller = self.ticket.prefill.as_ref().and_then(|leg| leg.decision.profile.address);
        let prefiller = prefiller.map(|address| (PREFILLER_HEADER, address.to_string()));
        [(DESTINATION, destination)].into_iter().chain(rank).chain(prefiller).collect()
    }
}

impl Picker {
    /// Whatever cannot be read is left for the engine to judge, unless it may steer a worker.
    pub(super) fn screen(
        &self,
        body: &Bytes,
        route: Option<Route>,
        is_whole: bool,
    ) -> Result<Option<ParsedRequest>, ApiError> {
        ParsedRequest::read(body.clone(), route, &self.registry).map(Some).or_else(|error| match error.code {
            Code::TooLarge => Err(error),
            _ if !is_whole => Err(Code::TooLarge.with("the gateway shows only the start of the body")),
            _ if may_steer(body, route) => Err(Code::InvalidRequest.with(format!(
                "the body names a field that only a router may set, and cannot be read: {}",
                error.message
            ))),
            _ => Ok(None),
        })
    }

    /// A request that was not parsed is routed by load.
    pub(super) async fn choose(
        &self,
        route: Option<Route>,
        parsed: Option<ParsedRequest>,
        subset: Option<&Subset>,
    ) -> Result<Pick, ApiError> {
        let registry = &self.registry;
        let explain = self.settings.ext_proc_fallbacks > 0;
        let mut parsed = parsed.filter(|it| !it.model.is_empty());
        let may_answer = |profile: &Profile| {
            profile.role != Role::Prefill
                && profile.address.is_some_and(|at| subset.is_none_or(|it| it.has(at)))
        };
        if let Some(Err(unknown)) = parsed.as_ref().map(|parsed| registry.fleet.base_model(&parsed.model)) {
            if !registry.fleet.models().is_empty() && registry.readiness.is_restored() {
                return Err(ApiError::of_model(unknown, registry));
            }
            parsed = None;
        }
        let unavailable = |error| match error {
            DispatchError::Model(error) => ApiError::of_model(error, registry),
            DispatchError::Route(RouteError::NoCandidate) if subset.is_some() => {
                Code::NoHealthyWorker.with("no worker is in the gateway's subset")
            }
            DispatchError::Route(RouteError::NoCandidate) => {
                Code::NoHealthyWorker.with("no worker has been reached; kvatlas doctor says why")
            }
            // The factors are for the operator, who finds them in doctor.
            DispatchError::Route(RouteError::Incompatible(_)) => {
                Code::NoCompatiblePair.with("no prefill and decode workers are compatible")
            }
            _ => Code::NoHealthyWorker.with(error),
        };
        if let Some(route) = route
            && let Some(mut parsed) = parsed.take()
        {
            parsed.tokenize(route, registry).await?;
            let admits = |_: &Stream, it: &Profile| {
                may_answer(it) || (it.role == Role::Prefill && it.address.is_some())
            };
            let demand = Demand { admits: Some(&admits), explain, ..Demand::default() };
            let ticket = parsed.dispatch(registry, None, demand).map_err(unavailable)?;
            self.outcomes.count("by_prompt");
            return Ok(self.complete(ticket, parsed));
        }
        let admits = |_: &Stream, profile: &Profile| may_answer(profile);
        let demand =
            Demand { purpose: Purpose::Uncounted, admits: Some(&admits), explain, unscored_tokens: 0 };
        let mut models = parsed.map_or_else(|| registry.fleet.models(), |parsed| vec![parsed.model]);
        let mut failure = RouteError::NoCandidate.into();
        fastrand::shuffle(&mut models);
        for parsed in models.into_iter().map(|model| ParsedRequest { model, ..ParsedRequest::default() }) {
            match parsed.dispatch(registry, None, demand) {
                Ok(ticket) => {
                    self.outcomes.count("by_load");
                    return Ok(self.complete(ticket, parsed));
                }
                Err(error) => failure = error,
            }
        }
        Err(unavailable(failure))
    }

    /// A fallback gets the headers that were made for the first choice, so it must suit them.
    fn complete(&self, mut ticket: Ticket, mut parsed: ParsedRequest) -> Pick {
        let answers = &mut ticket.answers;
        let mut fallbacks = Vec::new();
        let candidates = std::mem::take(&mut answers.decision.candidates);
        let suits = |it: &&Candidate| {
            let has_ranks =
                || self.registry.get(&it.worker).is_some_and(|worker| worker.identity_and_ranks().1 > 1);
            it.health != Health::Unhealthy
                && it.profile.role == answers.decision.profile.role
                && answers.rank().is_none_or(|rank| rank == it.rank && has_ranks())
        };
        for address in candidates.iter().filter(suits).filter_map(|it| it.profile.address) {
            if fallbacks.len() == usize::from(self.settings.ext_proc_fallbacks) {
                break;
            }
            if Some(address) != answers.decision.profile.address && !fallbacks.contains(&address) {
                fallbacks.push(address);
            }
        }
        let kept = parsed.prompt.ids.len().min(if fallbacks.is_empty() { 0 } else { MAX_KEPT_TOKENS });
        parsed.prompt.unscored_tokens += parsed.prompt.ids.len() - kept;
        parsed.prompt.ids = parsed.prompt.ids[..kept].into();
        parsed.members = Members::default();
        Pick { ticket, fallbacks, parsed }
    }

    /// Moves the booking if another endpoint has served the request.
    pub(super) fn follow_served(&self, pick: &mut Pick, served: SocketAddr) -> bool {
        if pick.ticket.answers.decision.profile.address == Some(served) {
            return true;
        }
        self.outcomes.count("moved");
        pick.ticket.answers.has_computed = false;
        let rank = pick.ticket.answers.rank();
        let admits = |stream: &Stream, it: &Profile| {
            it.address == Some(served) && rank.is_none_or(|rank| rank == stream.rank())
        };
        // Its hit is neither counted nor compared, since the worker has begun with the prompt.
        let demand = Demand { purpose: Purpose::Uncounted, admits: Some(&admits), ..Demand::default() };
        let booked = pick.parsed.dispatch(&self.registry, None, demand);
        booked.map(|ticket| pick.ticket.answers = ticket.answers).is_ok()
    }
}
