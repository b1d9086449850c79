//! What a transport and the consumer of its batches say to each other.

use std::time::Instant;

/// Something that happened on a stream's sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal<'a> {
    /// The handshake is done and the subscription sent.
    Connected { can_replay: bool },
    /// The connection was lost, or could not be made.
    Disconnected { cause: &'a str },
    /// The same, because nothing listens there.
    Refused { cause: &'a str },
    /// A batch, as it was published.
    Live { seq: u64, payload: &'a [u8] },
    /// A message that is not a topic, a sequence number and a payload.
    Malformed,
    /// A batch in answer to the current [`ReplayRequest`].
    Replayed { seq: u64, payload: &'a [u8] },
    /// The end marker of that answer.
    ReplayEnded,
    /// The replay socket cannot be reached, or broke off.
    ReplayFailed { cause: &'a str },
    /// The current request has waited on our side, so the time until now does not count against the engine.
    ReplayDelayed,
    /// [`Wants::wake_at`] has come. An early or extra one does no harm.
    Timer,
}

/// What the consumer needs from the transport, until it says otherwise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wants {
    /// When this changes, the answer to the request before must not be delivered any further.
    pub replay: Option<ReplayRequest>,
    pub wake_at: Option<Instant>,
    /// The connection leads to a process that no longer exists: close it and dial again.
    pub reconnect: bool,
}

/// A request for the batches from one sequence number on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplayRequest {
    /// Tells apart two requests for the same batches.
    pub attempt: u64,
    pub from: u64,
}
