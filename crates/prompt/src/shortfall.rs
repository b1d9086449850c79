//! Why a prompt's ids are not all known.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    Loading,
    NoTokenizer,
    Overloaded,
    Deadline,
    Media,
    Template,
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

impl Serialize for Reason {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.name())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Shortfall {
    pub reason: Reason,
    /// It may quote the prompt, so it is for the caller and never for a log.
    pub message: String,
}
