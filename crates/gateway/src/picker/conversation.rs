//! The messages about one HTTP request, from its headers to the end of its answer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_request::Request;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_response::Response;
use envoy_types::pb::envoy::service::ext_proc::v3::{
    BodyResponse, CommonResponse, HeadersResponse, HttpBody, HttpHeaders, ProcessingRequest,
    ProcessingResponse,
};
use hyper::HeaderMap;
use kvatlas_dispatcher::trace::Span;
use kvatlas_dispatcher::waiting::{Awaited, LookTimer};
use kvatlas_route::FlowKey;
use kvatlas_wire::{Fault, Route, stored_response_in_path};
use tokio::time::Instant;
use tonic::{Status, Streaming};

use super::Picker;
use super::answer::{Answer, outcome_of};
use super::incoming::Incoming;
use super::messages::{self, BodyMode, reply};
use super::pick::{Pick, Subset};
use super::retries::Attempts;
use crate::body::{MAX_JSON_BYTES, WholeBody};
use crate::error::{ApiError, Code};
use crate::intake::{Head, REQUEST_ID, credentials, new_request_id};
use crate::memory::Share;
use crate::request::ParsedRequest;
use crate::traffic::{HEALTH_PATHS, UnderWay};

/// Envoy asks for pieces of at most 64 KiB.
const PIECE_BYTES: usize = 62_000;
/// The gateway has its own limits for that.
const NO_PATIENCE_LIMIT: Duration = Duration::from_hours(24);
const CONTENT_LENGTH: &str = "content-length";

#[derive(Default)]
enum Stage {
    #[default]
    Opening,
    Gathering(WholeBody),
    Chosen(Box<Pick>),
    Answering(Box<Answer>),
    /// Nothing is booked, and messages are only passed on.
    Passing,
    Refused,
}

/// The message whose reply has the choice.
#[derive(Clone, Copy)]
enum Carrier {
    Headers,
    Body,
}

enum Pending {
    Reply(Box<ProcessingResponse>),
    /// What is left of the request's body, whether it ends the request, and its share of the budget.
    Body(Bytes, bool, Option<Share>),
}

pub(super) struct Conversation {
    picker: Arc<Picker>,
    incoming: Incoming,
    pending: VecDeque<Pending>,
    stage: Stage,
    request_mode: BodyMode,
    response_mode: BodyMode,
    route: Route,
    path: String,
    headers: HeaderMap,
    flow: FlowKey,
    lacks_request_id: bool,
    wants_stream: bool,
    /// When the request began or was booked, or its last output came.
    since: Instant,
    subset: Option<Subset>,
    forged_headers: Vec<String>,
    has_length: bool,
    /// The pieces of a streamed body so far.
    withheld: Option<WholeBody>,
    /// The decoder keeps a buffer as large as the largest message.
    buffer_share: Option<Share>,
    attempts: Attempts,
    under_way: Option<UnderWay>,
    /// It is the last field, so that it ends after its attempts.
    span: Span,
}

impl Conversation {
    pub(super) fn new(picker: Arc<Picker>, incoming: Streaming<ProcessingRequest>) -> Self {
        Self {
            incoming: Incoming::new(incoming),
            pending: VecDeque::new(),
            stage: Stage::Opening,
            request_mode: picker.settings.ext_proc_request_body,
            response_mode: picker.settings.ext_proc_response_body,
            picker,
            route: Route::Other,
            path: String::new(),
            headers: HeaderMap::new(),
            flow: FlowKey::default(),
            lacks_request_id: false,
            wants_stream: false,
            since: Instant::now(),
            subset: None,
            forged_headers: Vec::new(),
            has_length: false,
            withheld: None,
            buffer_share: None,
            attempts: Attempts::default(),
            under_way: None,
            span: Span::default(),
        }
    }

    pub(super) async fn next_reply(&mut self) -> Result<Option<ProcessingResponse>, Status> {
        loop {
            match self.pending.pop_front() {
                Some(Pending::Reply(reply)) => return Ok(Some(*reply)),
                Some(Pending::Body(mut body, is_last, share)) => {
                    let piece = body.split_to(body.len().min(PIECE_BYTES)).to_vec();
                    let echo = messages::echo(piece, is_last && body.is_empty());
                    if !body.is_empty() {
                        self.pending.push_front(Pending::Body(body, is_last, share));
                    }
                    return Ok(Some(reply(Response::RequestBody(echo))));
                }
                None => {}
            }
            if matches!(self.stage, Stage::Refused) {
                return Ok(None);
            }
            let outcome = match self.next_message().await {
                Ok(Ok(Some(message))) => self.take(message).await,
                Ok(ended) => {
                    self.stage = Stage::Refused;
                    return ended.map(|_| None);
                }
                Err(error) => Err(error),
            };
            if let Err(error) = outcome {
                self.picker.outcomes.count(error.code.name());
                self.span.fail(error.code.name());
                self.stage = Stage::Refused;
                return Ok(Some(messages::refusal(error, self.route)));
            }
        }
    }

    /// The outer error is for a body that takes too long, or a worker that has gone silent.
    async fn next_message(&mut self) -> Result<Result<Option<ProcessingRequest>, Status>, ApiError> {
        let Self { picker, stage, withheld, since, wants_stream, response_mode, incoming, .. } = self;
        // Without the answer's body, a worker that is answering cannot be told from one that is not.
        let shows_output = response_mode.shows_pieces();
        let leg = match &*stage {
            Stage::Chosen(pick) if shows_output => Some(&pick.ticket.answers),
            Stage::Answering(answer) if shows_output => Some(answer.leg()),
            _ => None,
        };
        let may_move = matches!(&*stage, Stage::Chosen(pick) if pick.has_fallbacks());
        let is_uploading = withheld.is_some() || matches!(stage, Stage::Gathering(_));
        let awaited = if *wants_stream { Awaited::Output } else { Awaited::Whole }(NO_PATIENCE_LIMIT);
        let ended = async {
            match leg {
                _ if is_uploading => picker.intake.memory.upload_ended(*since).await,
                Some(leg) => {
                    let failure = leg.given_up(awaited, since.into_std(), &mut LookTimer::default()).await;
                    if may_move {
                        return std::future::pending().await;
                    }
                    Code::WorkerFailed.with(format!(
                        "the worker {:?} failed: {}",
                        leg.worker(),
                        failure.detail
                    ))
                }
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            message = incoming.message() => Ok(message),
            error = ended => Err(error),
        }
    }

    fn send(&mut self, response: Response) {
        self.pending.push_back(Pending::Reply(reply(response).into()));
    }

    async fn take(&mut self, message: ProcessingRequest) -> Result<(), ApiError> {
        if let Some(config) = message.protocol_config {
            self.request_mode = BodyMode::of_envoy(config.request_body_mode());
            self.response_mode = BodyMode::of_envoy(config.response_body_mode());
        }
        let metadata = message.metadata_context.as_ref();
        match message.request {
            Some(Request::RequestHeaders(headers)) => {
                self.subset = messages::subset(metadata).map(Subset::of);
                self.take_request_headers(&headers).await?;
            }
            Some(Request::RequestBody(piece)) => self.take_request_body(piece).await?,
            Some(Request::RequestTrailers(_)) => {
                self.end_request_body(false).await?;
                self.send(Response::RequestTrailers(Default::default()));
            }
            Some(Request::ResponseHeaders(headers)) => {
                self.take_response_headers(&headers, messages::served(metadata));
                self.send(Response::ResponseHeaders(Default::default()));
            }
            Some(Request::ResponseBody(piece)) => {
                match &mut self.stage {
                    Stage::Answering(answer) => {
                        self.since = if answer.read(&piece.body) { Instant::now() } else { self.since };
                    }
                    // This gateway does not show the answer's headers.
                    Stage::Chosen(pick) => pick.ticket.answers.note_first_token(),
                    _ => {}
                }
                if piece.end_of_stream {
                    self.end_answer();
                }
                self.send(Response::ResponseBody(pass_on(piece, self.response_mode)));
            }
            Some(Request::ResponseTrailers(_)) => {
                self.end_answer();
                self.send(Response::ResponseTrailers(Default::default()));
            }
            None => {}
        }
        Ok(())
    }

    async fn take_request_headers(&mut self, headers: &HttpHeaders) -> Result<(), ApiError> {
        // A gateway may strip a prefix only afterwards.
        let path = messages::header(headers, ":path").split('?').next().unwrap_or_default();
        let is_stored = stored_response_in_path(path).is_some();
        let runs_nothing =
            is_stored || ["GET", "HEAD", "OPTIONS"].contains(&messages::header(headers, ":method"));
        self.route = if runs_nothing { Route::Auxiliary } else { Route::at_end_of(path) };
        self.path = if is_stored { path.into() } else { String::new() };
        self.headers = messages::kept_headers(headers);
        self.forged_headers = messages::forged_headers(headers, &self.picker.intake);
        self.picker.intake.flows.apply(&mut self.flow, |name| messages::last_header(headers, name.as_str()));
        self.attempts = self.picker.retries.take(messages::header(headers, REQUEST_ID));
        if !HEALTH_PATHS.contains(&path) {
            self.under_way = Some(self.picker.intake.traffic.begin());
            self.span = self.attempts.begin_span(&self.headers);
        }
        self.lacks_request_id = messages::header(headers, REQUEST_ID).is_empty()
            || self.forged_headers.iter().any(|it| it == REQUEST_ID);
        self.has_length = !messages::header(headers, CONTENT_LENGTH).is_empty();
        if self.request_mode == BodyMode::Streamed && !headers.end_of_stream {
            self.withheld = Some(WholeBody::default());
            // The body may change after the headers have gone.
            self.forged_headers.push(CONTENT_LENGTH.to_owned());
        }
        // In these modes the headers go on before the body is seen.
        if headers.end_of_stream || matches!(self.request_mode, BodyMode::None | BodyMode::Streamed) {
            return self.choose(WholeBody::default(), true, Carrier::Headers).await.map(drop);
        }
        self.stage = Stage::Gathering(WholeBody::default());
        if self.request_mode == BodyMode::Buffered {
            let header_mutation =
                Some(messages::mutation(Vec::new(), std::mem::take(&mut self.forged_headers)));
            self.send(in_headers(CommonResponse { header_mutation, ..Default::default() }));
        }
        Ok(())
    }

    async fn take_request_body(&mut self, piece: HttpBody) -> Result<(), ApiError> {
        if let Some(withheld) = self.withheld.take() {
            return self.withhold(withheld, &piece).await;
        }
        let Stage::Gathering(body) = &mut self.stage else {
            self.send(Response::RequestBody(pass_on(piece, self.request_mode)));
            return Ok(());
        };
        body.append(&self.picker.intake.memory, &piece.body, MAX_JSON_BYTES).await?;
        if self.request_mode == BodyMode::Buffered {
            body.trim();
            let (body, is_whole) = (std::mem::take(body), piece.end_of_stream);
            drop(piece);
            self.buffer_share = Some(self.picker.intake.memory.take(body.len()).await?);
            self.choose(body, is_whole, Carrier::Body).await.map(drop)
        } else if piece.end_of_stream {
            self.end_request_body(true).await
        } else {
            Ok(())
        }
    }

    /// A streamed body goes on only once it is whole, in place of its last piece.
    async fn withhold(&mut self, mut body: WholeBody, piece: &HttpBody) -> Result<(), ApiError> {
        body.append(&self.picker.intake.memory, &piece.body, MAX_JSON_BYTES).await?;
        let body_mutation = if piece.end_of_stream {
            let body = self.screen(body, true).await?.members.to_bytes();
            (body != piece.body).then(|| body.to_vec()).and_then(messages::replacement)
        } else {
            self.withheld = Some(body);
            messages::replacement(Vec::new())
        };
        self.send(in_body(CommonResponse { body_mutation, ..Default::default() }));
        Ok(())
    }

    async fn end_request_body(&mut self, ends_request: bool) -> Result<(), ApiError> {
        // An answer to trailers can carry no body.
        if self.withheld.take().is_some_and(|body| !body.is_empty()) {
            return Err(Code::InvalidRequest
                .with("a request cannot have trailers while the gateway streams its body"));
        }
        if let Stage::Gathering(body) = &mut self.stage {
            // Its headers have been answered, and an answer to trailers cannot change them.
            if self.request_mode == BodyMode::Buffered {
                return Err(Code::InvalidRequest.with("the request has trailers and no body"));
            }
            let mut body = std::mem::take(body);
            let share = body.take_share();
            let body = self.choose(body, true, Carrier::Headers).await?;
            self.pending.extend((ends_request || !body.is_empty()).then_some(Pending::Body(
                body,
                ends_request,
                share,
            )));
        }
        Ok(())
    }

    fn head(&self) -> Head<'_> {
        Head {
            route: self.route,
            path: &self.path,
            headers: &self.headers,
            flow: &self.flow,
            span: self.span.as_parent(),
        }
    }

    async fn screen(&mut self, body: WholeBody, is_whole: bool) -> Result<ParsedRequest, ApiError> {
        let intake = self.picker.intake.clone();
        let parsed = intake.read(self.head(), Bytes::from_owner(body)).await;
        if !is_whole && !parsed.as_ref().is_ok_and(|it| it.unreadable.is_none() && it.route == self.route) {
            return Err(Code::TooLarge.with("the gateway shows only the start of the body"));
        }
        parsed.inspect(|parsed| self.wants_stream = parsed.members.get("stream") == Some(true))
    }

    /// Returns the body that the worker is to get.
    async fn choose(&mut self, body: WholeBody, is_whole: bool, carrier: Carrier) -> Result<Bytes, ApiError> {
        let mut parsed = self.screen(body, is_whole).await?;
        let subset = self.subset.take();
        let picker = self.picker.clone();
        let head = self.head();
        picker.prepare(head, &mut parsed).await?;
        let ticket = tokio::select! {
            biased;
            chosen = picker.choose(&parsed, subset.as_ref(), &self.attempts.failed, self.response_mode.shows_pieces()) => chosen?,
            () = self.incoming.ended() => return Err(Code::Cancelled.with("the gateway has given up the request")),
        };
        self.since = Instant::now();
        if let Some((field, rank)) = parsed.route.rank_field().zip(ticket.answers.rank()) {
            parsed.members = parsed.members.rewrite(|_| false, &[(field, rank.into())]);
        }
        let is_changed = parsed.members.is_changed();
        let body = parsed.members.to_bytes();
        // An engine would take the header in place of the id that the client gave in the body.
        let needs_id = self.lacks_request_id && !body.is_empty() && !parsed.members.has("request_id");
        let mut pick = picker.complete(ticket, parsed);
        // Unless a failure is seen, which not every gateway shows.
        pick.ticket.legs().for_each(|leg| leg.has_computed = true);
        let mut headers = pick.headers();
        let dynamic_metadata =
            headers.first().map(|(_, destination)| messages::destination_metadata(destination));
        headers.extend((is_changed && self.has_length).then(|| (CONTENT_LENGTH, body.len().to_string())));
        headers.extend(needs_id.then(|| (REQUEST_ID, new_request_id())));
        let header_mutation = Some(messages::mutation(headers, std::mem::take(&mut self.forged_headers)));
        let common = CommonResponse { header_mutation, clear_route_cache: true, ..Default::default() };
        let response = match carrier {
            Carrier::Headers => in_headers(common),
            Carrier::Body if !is_changed => in_body(common),
            Carrier::Body => {
                in_body(CommonResponse { body_mutation: messages::replacement(body.to_vec()), ..common })
            }
        };
        self.pending
            .push_back(Pending::Reply(ProcessingResponse { dynamic_metadata, ..reply(response) }.into()));
        self.stage = Stage::Chosen(pick.into());
        Ok(body)
    }

    fn take_response_headers(&mut self, headers: &HttpHeaders, served: Option<&str>) {
        let Stage::Chosen(mut pick) = std::mem::replace(&mut self.stage, Stage::Passing) else { return };
        let status = messages::header(headers, ":status").parse().unwrap_or(0);
        let is_success = (200..300).contains(&status);
        let served = served.and_then(|served| served.parse().ok());
        let is_booked =
            is_success && served.is_none_or(|served| self.picker.follow_served(&mut pick, served));
        pick.ticket.legs().for_each(|leg| leg.has_computed = is_booked);
        let shows_body = !headers.end_of_stream && self.response_mode != BodyMode::None;
        if !is_success || !shows_body {
            // The gateway's own rate limit gives 429 too.
            let fault =
                (!is_success).then(|| if status == 429 { Fault::Refused } else { Fault::of_status(status) });
            fault.inspect(|fault| pick.ticket.answers.span.fail(fault.name()));
            pick.ticket.legs().for_each(|leg| leg.report(outcome_of(self.route, fault)));
        }
        if status >= 500 {
            let address = pick.ticket.answers.decision.profile.address;
            self.picker.retries.note_failure(std::mem::take(&mut self.attempts), address);
        }
        if status == 404 && pick.names_other_than_base() {
            self.picker.registry.relist(credentials(&self.headers));
        }
        if is_booked && !headers.end_of_stream {
            let is_stream = messages::header(headers, "content-type").starts_with("text/event-stream");
            let answer = Answer::new(self.picker.intake.clone(), pick.ticket, self.route, is_stream);
            self.stage = Stage::Answering(answer.into());
        }
    }

    fn end_answer(&mut self) {
        if let Stage::Answering(mut answer) = std::mem::replace(&mut self.stage, Stage::Passing) {
            answer.end();
        }
    }
}

fn in_headers(common: CommonResponse) -> Response {
    Response::RequestHeaders(HeadersResponse { response: Some(common) })
}

fn in_body(common: CommonResponse) -> Response {
    Response::RequestBody(BodyResponse { response: Some(common) })
}

fn pass_on(piece: HttpBody, mode: BodyMode) -> BodyResponse {
    if mode == BodyMode::FullDuplex {
        messages::echo(piece.body, piece.end_of_stream)
    } else {
        BodyResponse::default()
    }
}
