//! `POST /v1/route`, and the routes of its leases.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Query, Request, State};
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use kvatlas_capture::Lengths;
use kvatlas_dispatcher::Leg;
use kvatlas_dispatcher::registry::DispatchError;
use kvatlas_fleet::{Prompt, Stream};
use kvatlas_prompt::Shortfall;
use kvatlas_route::{
    Candidate, Decision, Demand, Ending, Filter, Knowledge, LeaseId, Profile, Reason, RouteError,
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Shared;
use super::score::{Question, RawOptions, ScoreRequest, with_prompt};
use crate::error::{ApiError, Code};
use crate::memory::REQUEST_BYTES;

#[derive(Serialize, ToSchema)]
#[schema(as = Choice)]
struct ChosenWorker<'a> {
    worker: &'a str,
    rank: u32,
    /// Null if the worker was registered without one.
    url: Option<&'a str>,
    /// The worker's score.
    cached_tokens: usize,
    lease: String,
    /// With `explain`: how each candidate stood, the chosen one first.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    #[schema(value_type = Option<Vec<Object>>)]
    candidates: &'a [Candidate],
}

impl<'a> ChosenWorker<'a> {
    fn of(leg: &'a mut Leg, limit: usize) -> Self {
        let lease = leg.hand_out().to_string();
        let Decision { stream, candidates, .. } = &leg.decision;
        Self {
            worker: leg.worker(),
            rank: stream.rank(),
            url: leg.url(),
            cached_tokens: leg.cached_tokens(),
            lease,
            candidates: &candidates[..candidates.len().min(limit)],
        }
    }
}

#[derive(Serialize, ToSchema)]
struct RouteAnswer<'a> {
    /// The worker that gives the answer.
    #[serde(flatten)]
    answers: ChosenWorker<'a>,
    prompt_tokens: usize,
    knowledge: Knowledge,
    /// The worker that prefills for it, with a lease of its own. Absent if none does.
    #[serde(skip_serializing_if = "Option::is_none")]
    prefill: Option<ChosenWorker<'a>>,
    /// Those of `workers` that do not serve the model. Absent if there are none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    unknown_workers: Vec<&'a str>,
    /// `reason` and `message`, if only the start of a text was scored.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    fallback: Option<&'a Shortfall>,
    /// Absent unless it was held in the queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    queued: Option<Queued>,
    /// With `explain` and without `wait`: what it would have been held for. Absent if nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    would_wait_for: Option<Reason>,
}

#[derive(Serialize, ToSchema)]
struct Queued {
    seconds: f64,
    /// What it last waited for.
    reason: Reason,
}

/// Choose a worker for a prompt, and book the load.
///
/// The body is that of `/v1/score`.
#[utoipa::path(post, path = "/v1/route", params(RawOptions),
    request_body(content((ScoreRequest = "application/json"), ("application/octet-stream"))),
    responses((status = 200, description = "The choice", body = RouteAnswer), ApiError))]
pub(super) async fn route(State(shared): State<Arc<Shared>>, request: Request) -> Result<Response, ApiError> {
    with_prompt(&shared, request, async |question| decide(&shared, question).await).await
}

async fn decide(shared: &Shared, question: Question<'_>) -> Result<Vec<u8>, ApiError> {
    let Question {
        request,
        prompt,
        prompt_tokens,
        shortfall,
        unscored_tokens,
        content,
        doubts_ids,
        span,
        began,
    } = question;
    let registry = &shared.registry;
    let model = &request.model;
    let wanted = request.wanted_workers();
    let is_wanted =
        |stream: &Stream, _: &Profile| wanted.as_ref().is_some_and(|it| it.contains(stream.worker()));
    let (timeout, flow) = (request.wait()?, request.flow()?);
    let dispatch = |wait| {
        let demand = Demand {
            admits: wanted.is_some().then_some(&is_wanted as Filter),
            explain: request.explains(),
            unscored_tokens,
            content,
            doubts_ids,
            flow: Some(&flow),
            wait,
            hides_first_token: request.hides_first_token(),
            ..Demand::default()
        };
        span.deciding(|| registry.dispatch(model, prompt, demand))
    };
    let bytes = if timeout.is_zero() { 0 } else { REQUEST_BYTES + prompt_tokens * size_of::<u32>() };
    let _share = shared.memory.take(bytes).await?;
    let mut ticket =
        registry.in_turn(Some(timeout), bytes, span, dispatch).await.map_err(|error| match error {
            DispatchError::Route(RouteError::NoCandidate) if wanted.is_some() => {
                Code::UnknownWorker.with(format!("none of `workers` serves the model {model:?}"))
            }
            _ => ApiError::of_dispatch(error, model, registry),
        })?;
    let find_unknown =
        |_| registry.fleet.score(model, Prompt::default(), |all| request.unknown_workers(&all)).ok();
    let waited = ticket.waited.map_or(Duration::ZERO, |it| it.time);
    let would_wait_for = ticket
        .legs()
        .find_map(|leg| leg.decision.would_wait_for)
        .filter(|_| registry.queueing.timeout.is_some());
    let answer = RouteAnswer {
        queued: ticket.waited.map(|it| Queued { seconds: it.time.as_secs_f64(), reason: it.reason }),
        would_wait_for,
        knowledge: ticket.answers.knowledge,
        answers: ChosenWorker::of(&mut ticket.answers, request.limit()),
        prompt_tokens,
        prefill: ticket.prefill.as_mut().map(|leg| ChosenWorker::of(leg, request.limit())),
        unknown_workers: wanted.as_ref().and_then(find_unknown).unwrap_or_default(),
        fallback: shortfall,
    };
    let mut json = Vec::with_capacity(256);
    serde_json::to_writer(&mut json, &answer).map_err(|error| Code::Internal.with(error))?;
    shared.metrics.count_route(began.elapsed().saturating_sub(waited));
    Ok(json)
}

/// Say that a request's prefill is over.
#[utoipa::path(post, path = "/v1/leases/{id}/first-token", params(("id" = String, Path)),
    responses((status = 204, description = "Also if the lease has ended"), ApiError))]
pub(super) async fn first_token(
    State(shared): State<Arc<Shared>>,
    id: Result<Path<String>, PathRejection>,
) -> Result<StatusCode, ApiError> {
    shared.registry.first_token(issued(&shared, id)?);
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Usage {
    /// As the engine told them, to be compared with the prediction.
    cached_tokens: Option<usize>,
    prompt_tokens: Option<usize>,
    /// For a capture, from which `simulate` takes the lengths of replies.
    completion_tokens: Option<usize>,
}

/// Say that a request is over.
#[utoipa::path(delete, path = "/v1/leases/{id}", params(("id" = String, Path), Usage),
    responses((status = 204, description = "Also if the lease had ended before"), ApiError))]
pub(super) async fn release(
    State(shared): State<Arc<Shared>>,
    id: Result<Path<String>, PathRejection>,
    uri: Uri,
) -> Result<StatusCode, ApiError> {
    let id = issued(&shared, id)?;
    let registry = &shared.registry;
    if uri.query().is_some() {
        let Query(Usage { cached_tokens, prompt_tokens, completion_tokens }) =
            Query::try_from_uri(&uri).map_err(|error| Code::InvalidRequest.with(error))?;
        let forecast = registry.router.forecast(id);
        let told = Lengths { prompt_tokens, cached_tokens, output_tokens: completion_tokens };
        registry.compare(id, forecast.as_ref().map(|(stream, it)| (stream.worker(), *it)), told);
        if let Some(((stream, forecast), tokens)) = forecast.zip(prompt_tokens) {
            registry.text.note_lease_length(stream.model(), tokens == forecast.prompt as usize);
        }
    }
    registry.release(id, Ending::Served);
    Ok(StatusCode::NO_CONTENT)
}

fn issued(shared: &Shared, id: Result<Path<String>, PathRejection>) -> Result<LeaseId, ApiError> {
    let text = id.map(|Path(text)| text).unwrap_or_default();
    text.parse().ok().filter(|&id| shared.registry.router.may_know(id)).ok_or_else(|| {
        Code::UnknownLease.with(format!(
            "this process gave no lease {text:?}; without --store each replica knows only its own"
        ))
    })
}
