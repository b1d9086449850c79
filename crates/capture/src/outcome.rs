//! What became of a routed request, and the requests whose outcome is still open.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::Routed;

/// Past this the oldest gets no outcome, as when its caller never releases a lease.
const MAX_OPEN: usize = 1 << 16;

/// What the engine has told of a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lengths {
    pub prompt_tokens: Option<usize>,
    pub cached_tokens: Option<usize>,
    pub output_tokens: Option<usize>,
}

/// The times to the first token and to the end count from the decision, and so leave out the wait.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// As in its query.
    pub lease: u64,
    /// Otherwise it failed, or its client left, before the prompt was computed.
    pub is_served: bool,
    pub lengths: Lengths,
    /// In the router's queue.
    pub wait_seconds: f64,
    /// `None` if nobody saw it, as when the answer is not streamed.
    pub first_token_seconds: Option<f64>,
    pub end_seconds: f64,
}

/// A decision, as the recorder is told of it.
#[derive(Clone, Copy, Debug)]
pub struct Booking {
    pub routed: Routed,
    pub booked: Instant,
    pub waited: Duration,
    pub is_streamed: bool,
}

#[derive(Debug)]
pub(crate) struct OpenRequest {
    booking: Booking,
    first_token: Option<Instant>,
    pub(crate) lengths: Lengths,
}

impl OpenRequest {
    pub(crate) fn note_first_token(&mut self, now: Instant) {
        // The whole answer of a prefill worker is its first token.
        if self.booking.is_streamed || self.booking.routed.is_paired {
            self.first_token.get_or_insert(now);
        }
    }
}

/// By their leases.
#[derive(Debug, Default)]
pub(crate) struct OpenRequests(BTreeMap<u64, OpenRequest>);

impl OpenRequests {
    pub(crate) fn begin(&mut self, booking: Booking) {
        let request = OpenRequest { booking, first_token: None, lengths: Lengths::default() };
        self.0.insert(booking.routed.lease, request);
        if self.0.len() > MAX_OPEN {
            self.0.pop_first();
        }
    }

    pub(crate) fn change(&mut self, lease: u64, change: impl FnOnce(&mut OpenRequest)) {
        if let Some(request) = self.0.get_mut(&lease) {
            change(request);
        }
    }

    pub(crate) fn end(&mut self, lease: u64, is_served: bool, now: Instant) -> Option<Outcome> {
        let OpenRequest { booking, first_token, lengths } = self.0.remove(&lease)?;
        let seconds = |time: Instant| time.saturating_duration_since(booking.booked).as_secs_f64();
        Some(Outcome {
            lease,
            is_served,
            lengths,
            wait_seconds: booking.waited.as_secs_f64(),
            first_token_seconds: first_token.map(seconds),
            end_seconds: seconds(now),
        })
    }
}
