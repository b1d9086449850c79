//! What can go wrong with a worker's answer.

use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Fault {
    /// The request never got there.
    Unreachable,
    /// The answer ended before it was finished.
    Broken,
    /// The worker has shown no sign of work, or of life.
    Stalled,
    /// We stopped waiting while the engine may still have been computing the answer.
    TimedOut,
    /// The worker does not know the model's name, which another may.
    UnknownModel,
    /// We ourselves lack the memory or a socket.
    Overloaded,
    /// The worker is busy or shutting down.
    Unavailable,
    /// The engine failed on this request.
    Failed,
    Malformed,
    /// The worker did not continue from the ids that it was given.
    IgnoredIds,
    /// The request is at fault, and would be on any worker.
    Refused,
}

impl Fault {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn of_status(status: u16) -> Self {
        match status {
            429 | 502..=504 => Self::Unavailable,
            500 | 505.. => Self::Failed,
            _ => Self::Refused,
        }
    }

    pub fn with(self, detail: impl ToString) -> Failure {
        Failure { fault: self, detail: detail.to_string().chars().take(400).collect() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub fault: Fault,
    /// An engine's words may quote the prompt, so this is for the client and never for a log.
    pub detail: String,
}

impl Failure {
    /// Of an event's `error`, or of an event that is itself one.
    pub(crate) fn of_error(error: &Value) -> Self {
        let status = error["code"].as_u64().and_then(|code| code.try_into().ok());
        let named = match error["type"].as_str().or(error["code"].as_str()) {
            Some("overloaded_error" | "rate_limit_error") => Fault::Unavailable,
            Some("invalid_request_error" | "BadRequestError" | "not_found_error" | "request_too_large") => {
                Fault::Refused
            }
            _ => Fault::Failed,
        };
        status
            .map_or(named, Fault::of_status)
            .with(error["message"].as_str().or(error.as_str()).unwrap_or("an error"))
    }

    /// Of the finish reason `error`.
    pub(crate) fn of_finish_error() -> Self {
        Fault::Failed.with("the engine failed on the request")
    }
}
