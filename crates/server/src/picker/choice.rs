//! Where one request goes.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use bytes::Bytes;
use kvatlas_fleet::Stream;
use kvatlas_openai::Operation;
use kvatlas_route::{Ask, Candidate, Health, Profile, Role, RouteError};

use super::Picker;
use super::messages::DESTINATION;
use crate::error::{ApiError, Code};
use crate::gist::{Gist, Screened};
use crate::leg::Leg;
use crate::steering::{PREFILLER_HEADER, RANK_HEADER, may_steer};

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

pub(super) struct Choice {
    pub(super) answers: Leg,
    pub(super) prefill: Option<Leg>,
    fallbacks: Vec<SocketAddr>,
    /// For booking the request again, should a fallback serve it.
    gist: Gist,
}

impl Choice {
    /// The first is the destination.
    pub(super) fn headers(&self) -> Vec<(&'static str, String)> {
        let endpoints = self.answers.decision.profile.address.iter().chain(&self.fallbacks);
        let destination = endpoints.map(ToString::to_string).collect::<Vec<_>>().join(",");
        let rank = self.answers.rank().map(|rank| (RANK_HEADER, rank.to_string()));
        let prefiller = self.prefill.as_ref().and_then(|leg| leg.decision.profile.address);
        let prefiller = prefiller.map(|address| (PREFILLER_HEADER, address.to_string()));
        [(DESTINATION, destination)].into_iter().chain(rank).chain(prefiller).collect()
    }
}

impl Picker {
    /// Whatever cannot be read is left for the engine to judge, unless it may steer a worker.
    pub(super) fn screen(
        &self,
        body: &[u8],
        operation: Option<Operation>,
        is_whole: bool,
    ) -> Result<Screened, ApiError> {
        Screened::read(body, operation, &self.registry).or_else(|error| match error.code {
            Code::TooLarge => Err(error),
            _ if !is_whole => Err(Code::TooLarge.with("the gateway shows only the start of the body")),
            _ if may_steer(body, operation) => Err(Code::InvalidRequest.with(format!(
                "the body names a field that only a router may set, and cannot be read: {}",
                error.message
            ))),
            _ => Ok(Screened { body: None, gist: Err(error) }),
        })
    }

    /// A request without a gist is routed by load.
    pub(super) async fn choose(
        &self,
        operation: Option<Operation>,
        (body, mut gist): (&Bytes, Option<Gist>),
        subset: Option<&Subset>,
    ) -> Result<Choice, ApiError> {
        let (registry, explain) = (&self.registry, self.settings.fallbacks > 0);
        let may_answer = |profile: &Profile| {
            profile.role != Role::Prefill
                && profile.address.is_some_and(|at| subset.is_none_or(|it| it.has(at)))
        };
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
            RouteError::NoCandidate => {
                Code::NoHealthyWorker.with("no worker has been reached; kvatlas doctor says why")
            }
            // The factors are for the operator, who finds them in doctor.
            RouteError::Incompatible(_) => {
                Code::NoCompatiblePair.with("no prefill and decode workers are compatible")
            }
            _ => Code::NoHealthyWorker.with(error),
        };
        if let Some(operation) = operation
            && let Some(mut gist) = gist.take()
        {
            gist.tokenize(body, operation, registry, &self.text).await?;
            let admits = |_: &Stream, it: &Profile| {
                may_answer(it) || (it.role == Role::Prefill && it.address.is_some())
            };
            let ask = Ask { admits: Some(&admits), explain, ..Ask::default() };
            let (mut answers, prefill) = Leg::book(registry, &gist, None, ask)?.map_err(unavailable)?;
            prefill.iter().for_each(|prefill| answers.follow(prefill));
            self.outcomes.count("by_prompt");
            return Ok(self.complete(answers, prefill, gist));
        }
        let admits = |_: &Stream, profile: &Profile| may_answer(profile);
        let mut models = gist.map_or_else(|| registry.fleet.models(), |gist| vec![gist.model]);
        let mut failure = RouteError::NoCandidate;
        fastrand::shuffle(&mut models);
        for gist in models.into_iter().map(|model| Gist { model, ..Gist::default() }) {
            match self.book_alone(&gist, Ask { admits: Some(&admits), explain, ..Ask::default() }) {
                Ok(answers) => {
                    self.outcomes.count("by_load");
                    return Ok(self.complete(answers, None, gist));
                }
                Err(error) => failure = error,
            }
        }
        Err(unavailable(failure))
    }

    /// A fallback gets the headers that were made for the first choice, so it must suit them.
    fn complete(&self, mut answers: Leg, prefill: Option<Leg>, mut gist: Gist) -> Choice {
        let (mut fallbacks, candidates) = (Vec::new(), std::mem::take(&mut answers.decision.candidates));
        let suits = |it: &&Candidate| {
            let has_ranks =
                || self.registry.get(&it.worker).is_some_and(|worker| worker.identity_and_ranks().1 > 1);
            it.health != Health::Unhealthy
                && it.profile.role == answers.role()
                && answers.rank().is_none_or(|rank| rank == it.rank && has_ranks())
        };
        for address in candidates.iter().filter(suits).filter_map(|it| it.profile.address) {
            if fallbacks.len() == self.settings.fallbacks {
                break;
            }
            if Some(address) != answers.decision.profile.address && !fallbacks.contains(&address) {
                fallbacks.push(address);
            }
        }
        let kept = gist.prompt.ids.len().min(if fallbacks.is_empty() { 0 } else { MAX_KEPT_TOKENS });
        gist.prompt.unscored_tokens += gist.prompt.ids.len() - kept;
        gist.prompt.ids = gist.prompt.ids[..kept].into();
        Choice { answers, prefill, fallbacks, gist }
    }

    /// Moves the booking if another endpoint has served the request.
    pub(super) fn follow_served(&self, choice: &mut Choice, served: SocketAddr) -> bool {
        if choice.answers.decision.profile.address == Some(served) {
            return true;
        }
        self.outcomes.count("moved");
        choice.answers.has_computed = false;
        let rank = choice.answers.rank();
        let admits = |stream: &Stream, it: &Profile| {
            it.address == Some(served) && rank.is_none_or(|rank| rank == stream.rank())
        };
        let booked = self.book_alone(&choice.gist, Ask { admits: Some(&admits), ..Ask::default() });
        booked.map(|leg| choice.answers = leg).is_ok()
    }

    /// Its hit is neither counted nor compared, since the prompt is unknown or the worker has begun with it.
    fn book_alone(&self, gist: &Gist, ask: Ask) -> Result<Leg, RouteError> {
        let (registry, ask) = (&self.registry, Ask { unscored_tokens: gist.prompt.unscored_tokens, ..ask });
        let routed = registry.fleet.score(&gist.model, gist.with_tokens(&gist.prompt.ids), |scores| {
            registry.router.route_uncounted(&scores, ask, Instant::now())
        });
        let mut leg = Leg::new(registry, routed.map_err(|_| RouteError::NoCandidate)??);
        leg.expect_more();
        Ok(leg)
    }
}
