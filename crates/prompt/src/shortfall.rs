//! Why a prompt's ids are not all known.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    Loading,
    NoTokenizer,
    Overloaded,
    Deadline,
    Media,
    Template,
    /// The engine formats the model's chats in code of its own.
    InCode,
    /// The engine has been seen to make other ids of such a request.
    Differs,
    Unsupported,
    TooLong,
    /// The engine will refuse it too.
    Invalid,
}

impl Reason {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn with(self, message: impl ToString) -> Shortfall {
        Shortfall { reason: self, message: message.to_string().chars().take(600).collect() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Shortfall {
    pub reason: Reason,
    /// It may quote the prompt, so it is for the caller and never for a log.
    pub message: String,
}
