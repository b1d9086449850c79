//! The messages about one HTTP request, from its headers to the end of its answer.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_request::Request;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_response::Response;
use envoy_types::pb::envoy::service::ext_proc::v3::{
    BodyResponse, CommonResponse, HeadersResponse, HttpBody, HttpHeaders, ProcessingRequest,
    ProcessingResponse,
};
use kvatlas_wire::Route;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout_at};
use tonic::{Status, Streaming};

use super::Picker;
use super::answer::Answer;
use super::messages::{self, BodyMode, reply};
use super::pick::{Pick, Subset};
use crate::body::{BODY_TIMEOUT, MAX_JSON_BYTES, WholeBody};
use crate::error::{ApiError, Code};

/// Envoy asks for pieces of at most 64 KiB.
const PIECE_BYTES: usize = 62_000;
const CONTENT_LENGTH: &str = "content-length";

#[derive(Default)]
enum Stage {
    #[default]
    Opening,
    /// With the time by which the body must be whole.
    Gathering(WholeBody, Instant),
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
    Body(Bytes, bool, Option<OwnedSemaphorePermit>),
}

pub(super) struct Conversation {
    picker: Arc<Picker>,
    incoming: Streaming<ProcessingRequest>,
    pending: VecDeque<Pending>,
    stage: Stage,
    request_mode: BodyMode,
    response_mode: BodyMode,
    route: Option<Route>,
    subset: Option<Subset>,
    forged_headers: Vec<String>,
    has_length: bool,
    /// The pieces of a streamed body so far, and the time by which it must be whole.
    withheld: Option<(WholeBody, Instant)>,
    /// The decoder keeps a buffer as large as the largest message.
    buffer_share: Option<OwnedSemaphorePermit>,
}

impl Conversation {
    pub(super) fn new(picker: Arc<Picker>, incoming: Streaming<ProcessingRequest>) -> Self {
        Self {
            incoming,
            pending: VecDeque::new(),
            stage: Stage::Opening,
            request_mode: picker.settings.ext_proc_request_body,
            response_mode: picker.settings.ext_proc_response_body,
            picker,
            route: None,
            subset: None,
            forged_headers: Vec::new(),
            has_length: false,
            withheld: None,
            buffer_share: None,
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
            let message = match (&self.stage, &self.withheld) {
                (Stage::Refused, _) => return Ok(None),
                (&Stage::Gathering(_, deadline), _) | (_, &Some((_, deadline))) => {
                    timeout_at(deadline, self.incoming.message()).await
                }
                _ => Ok(self.incoming.message().await),
            };
            let outcome = match message {
                Ok(Ok(Some(message))) => self.take(message).await,
                Ok(ended) => {
                    self.stage = Stage::Refused;
                    return ended.map(|_| None);
                }
                Err(_) => Err(ApiError::body_timeout()),
            };
            if let Err(error) = outcome {
                self.picker.outcomes.count(error.code.name());
                self.stage = Stage::Refused;
                return Ok(Some(messages::refusal(error)));
            }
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
                    Stage::Answering(answer) => answer.read(&piece.body),
                    // This gateway does not show the answer's headers.
                    Stage::Chosen(pick) => pick.ticket.answers.note_first_token(),
                    _ => {}
                }
                if piece.end_of_stream {
                    self.stage = Stage::Passing;
                }
                self.send(Response::ResponseBody(pass_on(piece, self.response_mode)));
            }
            Some(Request::ResponseTrailers(_)) => {
                self.stage = Stage::Passing;
                self.send(Response::ResponseTrailers(Default::default()));
            }
            None => {}
        }
        Ok(())
    }

    async fn take_request_headers(&mut self, headers: &HttpHeaders) -> Result<(), ApiError> {
        // A gateway may strip a prefix only afterwards.
        let path = messages::header(headers, ":path").split('?').next().unwrap_or_default();
        self.route = Route::find(|it| path.ends_with(it));
        self.forged_headers = messages::forged_headers(headers);
        self.has_length = !messages::header(headers, CONTENT_LENGTH).is_empty();
        let deadline = Instant::now() + BODY_TIMEOUT;
        if self.request_mode == BodyMode::Streamed && !headers.end_of_stream {
            self.withheld = Some((WholeBody::default(), deadline));
            // The body may change after the headers have gone.
            self.forged_headers.push(CONTENT_LENGTH.to_owned());
        }
        // In these modes the headers go on before the body is seen.
        if headers.end_of_stream || matches!(self.request_mode, BodyMode::None | BodyMode::Streamed) {
            return self.choose(WholeBody::default(), true, Carrier::Headers).await.map(drop);
        }
        self.stage = Stage::Gathering(WholeBody::default(), deadline);
        if self.request_mode == BodyMode::Buffered {
            let header_mutation =
                Some(messages::mutation(Vec::new(), std::mem::take(&mut self.forged_headers)));
            self.send(in_headers(CommonResponse { header_mutation, ..Default::default() }));
        }
        Ok(())
    }

    async fn take_request_body(&mut self, piece: HttpBody) -> Result<(), ApiError> {
        if let Some(withheld) = self.withheld.take() {
            return self.withhold(withheld, &piece);
        }
        let Stage::Gathering(body, _) = &mut self.stage else {
            self.send(Response::RequestBody(pass_on(piece, self.request_mode)));
            return Ok(());
        };
        self.picker.bodies.append(body, &piece.body, MAX_JSON_BYTES)?;
        if self.request_mode == BodyMode::Buffered {
            self.buffer_share = body.take_share();
            let body = std::mem::take(body);
            self.choose(body, piece.end_of_stream, Carrier::Body).await.map(drop)
        } else if piece.end_of_stream {
            self.end_request_body(true).await
        } else {
            Ok(())
        }
    }

    /// A streamed body goes on only once it is whole, in place of its last piece.
    fn withhold(
        &mut self,
        (mut body, deadline): (WholeBody, Instant),
        piece: &HttpBody,
    ) -> Result<(), ApiError> {
        self.picker.bodies.append(&mut body, &piece.body, MAX_JSON_BYTES)?;
        let body_mutation = if piece.end_of_stream {
            let body = Bytes::from_owner(body);
            let body =
                self.picker.screen(&body, self.route, true)?.map_or(body, |parsed| parsed.members.to_bytes());
            (body != piece.body).then(|| body.to_vec()).and_then(messages::replacement)
        } else {
            self.withheld = Some((body, deadline));
            messages::replacement(Vec::new())
        };
        self.send(in_body(CommonResponse { body_mutation, ..Default::default() }));
        Ok(())
    }

    async fn end_request_body(&mut self, ends_request: bool) -> Result<(), ApiError> {
        // An answer to trailers can carry no body.
        if self.withheld.take().is_some_and(|(body, _)| !body.is_empty()) {
            return Err(Code::InvalidRequest
                .with("a request cannot have trailers while the gateway streams its body"));
        }
        if let Stage::Gathering(body, _) = &mut self.stage {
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

    /// Returns the body that the worker is to get.
    async fn choose(&mut self, body: WholeBody, is_whole: bool, carrier: Carrier) -> Result<Bytes, ApiError> {
        let body = Bytes::from_owner(body);
        let parsed = self.picker.screen(&body, self.route, is_whole)?;
        let is_changed = parsed.as_ref().is_some_and(|it| it.members.is_changed());
        let body = parsed.as_ref().map_or(body, |it| it.members.to_bytes());
        let mut pick = self.picker.choose(self.route, parsed, self.subset.take().as_ref()).await?;
        // Unless a failure is seen, which not every gateway shows.
        pick.ticket.legs().for_each(|leg| leg.has_computed = true);
        let mut headers = pick.headers();
        let dynamic_metadata =
            headers.first().map(|(_, destination)| messages::destination_metadata(destination));
        headers.extend((is_changed && self.has_length).then(|| (CONTENT_LENGTH, body.len().to_string())));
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
        let is_success = messages::header(headers, ":status").starts_with('2');
        let served = served.and_then(|served| served.parse().ok());
        let is_booked =
            is_success && served.is_none_or(|served| self.picker.follow_served(&mut pick, served));
        pick.ticket.legs().for_each(|leg| leg.has_computed = is_booked);
        if is_booked && !headers.end_of_stream {
            let is_stream = messages::header(headers, "content-type").starts_with("text/event-stream");
            self.stage = Stage::Answering(Answer::new(pick.ticket, is_stream).into());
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
