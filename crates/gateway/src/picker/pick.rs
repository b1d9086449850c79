//! Where one request goes.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};

use kvatlas_dispatcher::Ticket;
use kvatlas_dispatcher::registry::DispatchError;
use kvatlas_dispatcher::text::Tokenized;
use kvatlas_dispatcher::trace::TRACEPARENT;
use kvatlas_engines::steering::{PREFILLER_HEADER, RANK_HEADER};
use kvatlas_fleet::Stream;
use kvatlas_route::{Candidate, Demand, Health, Outcome, Profile, Purpose, Role, RouteError};
use kvatlas_wire::Members;

use super::Picker;
use super::messages::DESTINATION;
use crate::error::{ApiError, Code};
use crate::intake::Head;
use crate::request::ParsedRequest;

/// Of a prompt, until its answer begins.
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

struct Fallback {
    address: SocketAddr,
    rank: u32,
}

pub(super) struct Pick {
    pub(super) ticket: Ticket,
    fallbacks: Vec<Fallback>,
    /// For booking the request again, should a fallback serve it.
    parsed: ParsedRequest,
}

impl Pick {
    pub(super) fn names_other_than_base(&self) -> bool {
        !self.parsed.name.is_empty() && self.parsed.name != self.parsed.model
    }

    pub(super) fn has_fallbacks(&self) -> bool {
        !self.fallbacks.is_empty()
    }

    /// The first is the destination.
    pub(super) fn headers(&self) -> Vec<(&'static str, String)> {
        let endpoints = self
            .ticket
            .answers
            .decision
            .profile
            .address
            .iter()
            .chain(self.fallbacks.iter().map(|it| &it.address));
        let destination = endpoints.map(ToString::to_string).collect::<Vec<_>>().join(",");
        let rank = self.ticket.answers.rank().map(|rank| (RANK_HEADER, rank.to_string()));
        let prefiller = self.ticket.prefill.as_ref().and_then(|leg| leg.decision.profile.address);
        let prefiller = prefiller.map(|address| (PREFILLER_HEADER, address.to_string()));
        let traceparent = self.ticket.answers.span.traceparent().map(|it| (TRACEPARENT, it));
        [(DESTINATION, destination)].into_iter().chain(rank).chain(prefiller).chain(traceparent).collect()
    }
}

impl Picker {
    /// A request that could not be read is routed by load.
    pub(super) async fn prepare(&self, head: Head<'_>, parsed: &mut ParsedRequest) -> Result<(), ApiError> {
        let registry = &self.registry;
        match registry.fleet.base_model(&parsed.model) {
            Ok(_) => {}
            Err(unknown) if registry.fleet.has_lost(&parsed.model) => {
                return Err(ApiError::of_unserved(unknown, registry));
            }
            Err(unknown)
                if !parsed.model.is_empty()
                    && !registry.fleet.models().is_empty()
                    && registry.readiness.is_restored() =>
            {
                return Err(ApiError::of_model(unknown, registry));
            }
            Err(_) => {
                let members = std::mem::take(&mut parsed.members);
                let prompt =
                    Tokenized { unscored_tokens: parsed.prompt.unscored_tokens, ..Tokenized::default() };
                let (flow, generates) = (head.flow.clone(), parsed.generates);
                *parsed = ParsedRequest { members, prompt, flow, generates, ..ParsedRequest::default() }
            }
        }
        self.intake.complete(parsed, head).await
    }

    pub(super) async fn choose(
        &self,
        parsed: &ParsedRequest,
        subset: Option<&Subset>,
        failed: &[SocketAddr],
        shows_output: bool,
    ) -> Result<Ticket, ApiError> {
        let registry = &self.registry;
        let may_answer = |profile: &Profile| {
            profile.role != Role::Prefill
                && profile.address.is_some_and(|at| subset.is_none_or(|it| it.has(at)))
        };
        let unavailable = |error| match error {
            DispatchError::Model(error) => ApiError::of_unserved(error, registry),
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
            _ if error.is_of_queue() => ApiError::of_dispatch(error, "", registry),
            _ => Code::NoHealthyWorker.with(error),
        };
        let admits =
            |_: &Stream, it: &Profile| may_answer(it) || (it.role == Role::Prefill && it.address.is_some());
        let dispatch = |avoided: &[SocketAddr], wait| {
            let admits = |stream: &Stream, it: &Profile| {
                admits(stream, it) && it.address.is_none_or(|at| !avoided.contains(&at))
            };
            let explain = self.settings.ext_proc_fallbacks > 0;
            let demand = Demand {
                admits: Some(&admits),
                explain,
                wait,
                hides_first_token: !shows_output,
                ..Demand::default()
            };
            parsed.dispatch(registry, None, demand)
        };
        // The decoder of the gateway's messages keeps a buffer of their size.
        let bytes = parsed.waiting_bytes() + parsed.members.body_bytes();
        let booked = if failed.is_empty() {
            registry.in_turn(registry.queueing.timeout, bytes, &parsed.span, |wait| dispatch(&[], wait)).await
        } else {
            // A retry has had its turn in the queue.
            dispatch(failed, None).or_else(|_| dispatch(&[], None))
        };
        let ticket = booked.map_err(unavailable)?;
        self.outcomes.count(if parsed.route.has_prompt() { "by_prompt" } else { "by_load" });
        Ok(ticket)
    }

    /// A fallback gets the headers that were made for the first choice, so it must suit them.
    pub(super) fn complete(&self, mut ticket: Ticket, mut parsed: ParsedRequest) -> Pick {
        let answers = &mut ticket.answers;
        let mut fallbacks = Vec::<Fallback>::new();
        let candidates = std::mem::take(&mut answers.decision.candidates);
        let suits = |it: &&Candidate| {
            let its_rank = || self.registry.get(&it.worker)?.rank_in_requests(it.rank);
            it.health != Health::Unhealthy
                && it.profile.role == answers.decision.profile.role
                && answers.rank().is_none_or(|rank| its_rank() == Some(rank))
        };
        for (address, rank) in
            candidates.iter().filter(suits).filter_map(|it| Some((it.profile.address?, it.rank)))
        {
            if fallbacks.len() == usize::from(self.settings.ext_proc_fallbacks) {
                break;
            }
            if Some(address) != answers.decision.profile.address
                && fallbacks.iter().all(|it| it.address != address)
            {
                fallbacks.push(Fallback { address, rank });
            }
        }
        let kept = parsed.prompt.ids.len().min(if fallbacks.is_empty() { 0 } else { MAX_KEPT_TOKENS });
        parsed.prompt.unscored_tokens += parsed.prompt.ids.len() - kept;
        parsed.prompt.ids = parsed.prompt.ids[..kept].into();
        parsed.members = Members::default();
        parsed.share.as_mut().map(|share| share.try_resize(size_of_val(&parsed.prompt.ids[..])));
        Pick { ticket, fallbacks, parsed }
    }

    /// Moves the booking if another endpoint has served the request.
    pub(super) fn follow_served(&self, pick: &mut Pick, served: SocketAddr) -> bool {
        if pick.ticket.answers.decision.profile.address == Some(served) {
            return true;
        }
        self.outcomes.count("moved");
        pick.ticket.answers.has_computed = false;
        // The gateway has moved on because the first choice failed.
        pick.ticket.answers.report(Outcome::Doubtful);
        let rank = pick.ticket.answers.rank();
        let named: Vec<_> =
            pick.fallbacks.iter().filter(|it| it.address == served).map(|it| it.rank).collect();
        let admits = |stream: &Stream, it: &Profile| {
            it.address == Some(served)
                && (rank.is_none() || named.is_empty() || named.contains(&stream.rank()))
        };
        // Its hit is neither counted nor compared, since the worker has begun with the prompt.
        let demand = Demand { purpose: Purpose::Uncounted, admits: Some(&admits), ..Demand::default() };
        let booked = pick.parsed.dispatch(&self.registry, None, demand);
        booked.map(|ticket| pick.ticket.answers = ticket.answers).is_ok()
    }
}
