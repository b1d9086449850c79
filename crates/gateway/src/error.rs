//! The one shape of every error.

use std::collections::BTreeMap;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use kvatlas_dispatcher::registry::DispatchError;
use kvatlas_dispatcher::registry::{Refusal, Registry};
use kvatlas_fleet::ModelError;
use kvatlas_route::RouteError;
use kvatlas_wire::Route;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa::openapi::{self, Content, Ref, RefOr, ResponseBuilder};

/// A message may quote the request. Past this its middle is left out.
const MAX_MESSAGE_CHARS: usize = 900;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Code {
    InvalidRequest,
    Unauthorized,
    Forbidden,
    UnknownModel,
    UnknownWorker,
    UnknownLease,
    UnknownRoute,
    WrongMethod,
    BodyTimeout,
    /// Nobody is left to be told.
    Cancelled,
    TooManyWorkers,
    TooLarge,
    Overloaded,
    QueueFull,
    QueueTimeout,
    NoHealthyWorker,
    NoCompatiblePair,
    WarmingUp,
    WorkerFailed,
    WorkerTimeout,
    Internal,
}

impl Code {
    pub(crate) fn name(self) -> &'static str {
        self.into()
    }

    /// Whether a request may get this before its body has been read.
    pub(crate) fn comes_early(self) -> bool {
        use Code::*;
        matches!(
            self,
            Unauthorized | Forbidden | UnknownRoute | WrongMethod | BodyTimeout | TooLarge | Overloaded
        )
    }

    pub(crate) fn status(self) -> StatusCode {
        use Code::*;
        match self {
            InvalidRequest => StatusCode::BAD_REQUEST,
            Unauthorized => StatusCode::UNAUTHORIZED,
            Forbidden => StatusCode::FORBIDDEN,
            UnknownModel | UnknownWorker | UnknownLease | UnknownRoute => StatusCode::NOT_FOUND,
            WrongMethod => StatusCode::METHOD_NOT_ALLOWED,
            BodyTimeout | Cancelled => StatusCode::REQUEST_TIMEOUT,
            TooManyWorkers => StatusCode::CONFLICT,
            TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            QueueFull | QueueTimeout => StatusCode::TOO_MANY_REQUESTS,
            Overloaded | NoHealthyWorker | NoCompatiblePair | WarmingUp => StatusCode::SERVICE_UNAVAILABLE,
            WorkerFailed => StatusCode::BAD_GATEWAY,
            WorkerTimeout => StatusCode::GATEWAY_TIMEOUT,
            Internal => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    /// In seconds, for a request that is refused only for the moment.
    pub(crate) fn retry_after(self) -> Option<&'static str> {
        match self {
            Self::Overloaded => Some("1"),
            Self::QueueFull | Self::QueueTimeout => Some("5"),
            _ => None,
        }
    }

    #[cold]
    pub(crate) fn with(self, message: impl ToString) -> ApiError {
        let mut message = message.to_string();
        let cut = |chars| message.char_indices().nth(chars).map(|(at, _)| at);
        let excess = message.chars().count().saturating_sub(MAX_MESSAGE_CHARS);
        if let (1.., Some(from), Some(to)) =
            (excess, cut(MAX_MESSAGE_CHARS / 2), cut(MAX_MESSAGE_CHARS / 2 + excess))
        {
            message.replace_range(from..to, "…");
        }
        ApiError { code: self, message }
    }
}

#[derive(Debug)]
pub(crate) struct ApiError {
    pub(crate) code: Code,
    pub(crate) message: String,
}

impl ApiError {
    pub(crate) fn warming_up() -> Self {
        Code::WarmingUp.with("the warm start is still under way")
    }

    pub(crate) fn as_refusal(&self) -> kvatlas_wire::Refusal<'_> {
        kvatlas_wire::Refusal {
            status: self.code.status().as_u16(),
            code: self.code.name(),
            message: &self.message,
        }
    }

    /// In the shape that a route's clients expect.
    pub(crate) fn into_response_for(self, route: Route) -> Response {
        let body = Json(route.error_body(self.as_refusal()));
        let retry_after = self.code.retry_after().map(|seconds| [(header::RETRY_AFTER, seconds)]);
        (self.code.status(), Extension(self.code), retry_after, body).into_response()
    }

    fn into_body(self) -> ErrorBody {
        ErrorBody { error: ErrorDetail { code: self.code.name(), message: self.message } }
    }

    pub(crate) fn of_dispatch(error: DispatchError, model: &str, registry: &Registry) -> Self {
        let error = match error {
            DispatchError::Model(error) => return Self::of_unserved(error, registry),
            DispatchError::Route(error @ RouteError::QueueFull) => return Code::QueueFull.with(error),
            DispatchError::Route(error @ RouteError::QueueTimeout) => return Code::QueueTimeout.with(error),
            DispatchError::Route(error) => error,
            DispatchError::Queued(..) => return Code::Internal.with(error),
        };
        let code = if matches!(error, RouteError::Incompatible(_)) {
            Code::NoCompatiblePair
        } else {
            Code::NoHealthyWorker
        };
        code.with(format!("for the model {model:?}, {error}; GET /v1/workers says more"))
    }

    /// For a request that wants a worker. Clients try again after a 503, by when the model may be back.
    pub(crate) fn of_unserved(error: ModelError, registry: &Registry) -> Self {
        match &error {
            ModelError::Unknown(name) if registry.fleet.has_lost(name) => {
                Code::NoHealthyWorker.with(format!("the model {name:?} has no workers at the moment"))
            }
            _ => Self::of_model(error, registry),
        }
    }

    pub(crate) fn of_model(error: ModelError, registry: &Registry) -> Self {
        match error {
            ModelError::Unknown(_) => registry
                .readiness
                .start_obstacle()
                .map_or_else(|| Code::UnknownModel.with(error), |why| Code::WarmingUp.with(why)),
            _ => Code::InvalidRequest.with(error),
        }
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        if matches!(refusal, Refusal::Full) { Code::TooManyWorkers } else { Code::InvalidRequest }
            .with(refusal)
    }
}

#[derive(Serialize, ToSchema)]
pub(crate) struct ErrorBody {
    error: ErrorDetail,
}

#[derive(Serialize, ToSchema)]
struct ErrorDetail {
    /// For programs.
    code: &'static str,
    /// For people. It names the field or value at fault.
    message: String,
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let retry_after = self.code.retry_after().map(|seconds| [(header::RETRY_AFTER, seconds)]);
        (self.code.status(), Extension(self.code), retry_after, Json(self.into_body())).into_response()
    }
}

impl utoipa::IntoResponses for ApiError {
    fn responses() -> BTreeMap<String, RefOr<openapi::Response>> {
        let content = Content::new(Some(Ref::from_schema_name("ErrorBody")));
        let response = ResponseBuilder::new().description("An error").content("application/json", content);
        BTreeMap::from([("default".to_owned(), response.build().into())])
    }
}
