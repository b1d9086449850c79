//! Passing a worker's answer on to the client.

use std::time::{Duration, Instant};

use hyper::http::response::Parts;
use kvatlas_dispatcher::Leg;
use kvatlas_dispatcher::waiting::{Awaited, LookTimer};
use kvatlas_wire::{Failure, Fault, Flow, Relay, Step};
use tokio::time::timeout;

use super::client::{Client, Piece};
use super::headers;
use super::pool::Reply;
use super::settings::ProxySettings;
use super::upstream::{MAX_WHOLE_BYTES, overloaded, too_long};
use crate::memory::Share;

/// A longer answer that is not streamed is passed on as it comes, and cannot be asked of another worker.
const MAX_HELD_BYTES: usize = 1 << 20;
/// For the end of a stream that lacks nothing.
const LAST_BYTES_TIMEOUT: Duration = Duration::from_secs(1);
/// So much of what a relay holds is part of every request's share.
const USUAL_RELAY_BYTES: usize = 16 << 10;

pub(super) struct Delivery {
    client: Client,
    pub(super) relay: Relay,
    /// It waits for the first output, so that until then another worker can be tried.
    head: Option<Parts>,
    pub(super) is_stream: bool,
    /// For the request's state and the buffers of its connections.
    _request_share: Share,
    /// For what the relay holds beyond the usual.
    share: Share,
}

/// One worker's answer, while it arrives.
pub(super) struct Arrival {
    reply: Reply,
    /// When the request went out, or the last output came.
    since: Instant,
    timer: LookTimer,
}

impl Delivery {
    pub(super) fn new(client: Client, relay: Relay, mut share: Share) -> Self {
        Self { client, relay, head: None, is_stream: false, share: share.split(0), _request_share: share }
    }

    pub(super) fn begin(&mut self, head: Parts, reply: Reply, sent: Instant) -> Result<Arrival, Failure> {
        let is_stream = headers::is_stream(&head.headers);
        if !self.relay.has_begun {
            self.head = Some(head);
            self.is_stream = is_stream;
        } else if !is_stream {
            return Err(Fault::Malformed.with("its answer is not a stream"));
        }
        self.relay.begin_stream();
        Ok(Arrival { reply, since: sent, timer: LookTimer::default() })
    }

    /// Takes the worker's next bytes. What may go to the client is left for [`Delivery::flush`].
    pub(super) async fn advance(
        &mut self,
        leg: &mut Leg,
        arrival: &mut Arrival,
        settings: &ProxySettings,
    ) -> Result<Flow, Failure> {
        let awaited = match (self.is_stream, self.relay.stream.outputs) {
            (false, _) => Awaited::Whole(settings.answer_timeout),
            (true, 0) => Awaited::Output(settings.answer_timeout),
            (true, _) => Awaited::Output(settings.stall_timeout),
        };
        let next = if self.is_stream && self.relay.is_whole() {
            Box::pin(timeout(LAST_BYTES_TIMEOUT, arrival.reply.next()))
                .await
                .ok()
                .and_then(Result::ok)
                .flatten()
        } else {
            tokio::select! {
                biased;
                next = arrival.reply.next() => next?,
                failure = leg.given_up(awaited, arrival.since, &mut arrival.timer) => return Err(failure),
            }
        };
        let outputs = self.relay.stream.outputs;
        let flow = match next {
            Some(bytes) if self.is_stream => self.relay.push(&bytes),
            Some(bytes) => self.gather(&bytes),
            None if self.is_stream => self.relay.end().map(|()| Flow::Done),
            None => Ok(self.read_whole()),
        };
        if self.relay.stream.outputs > outputs || !self.is_stream {
            arrival.since = Instant::now();
        }
        if self.relay.stream.outputs > outputs {
            leg.note_output(arrival.since);
        }
        let held = self.relay.heap_bytes().saturating_sub(USUAL_RELAY_BYTES);
        if !self.share.try_resize(held) {
            match self.is_stream || self.relay.turn.is_some() {
                // An answer that has been computed is worth more than one that is yet to begin.
                true if held <= MAX_HELD_BYTES => self.share.overdraw(held),
                true => Box::pin(self.share.resize(held)).await.map_err(overloaded)?,
                false => self.relay.has_begun |= flow == Ok(Flow::More),
            }
        }
        flow
    }

    /// A decode worker's answer is held whole, since the client must not get its hand-off fields.
    fn gather(&mut self, bytes: &[u8]) -> Result<Flow, Failure> {
        let is_lines = self.head.as_ref().is_some_and(|head| headers::is_stream_of_lines(&head.headers));
        let Relay { out, has_begun, turn, .. } = &mut self.relay;
        out.extend_from_slice(bytes);
        *has_begun |= turn.is_none() && (is_lines || out.len() > MAX_HELD_BYTES);
        if out.len() > MAX_WHOLE_BYTES { Err(too_long()) } else { Ok(Flow::More) }
    }

    fn read_whole(&mut self) -> Flow {
        let Relay { out, has_begun, turn, stream, .. } = &mut self.relay;
        if !*has_begun && let Step::Error(failure) = stream.watcher.read(out) {
            stream.error = Some(failure);
        }
        if let Some(changed) = turn.as_mut().and_then(|turn| turn.read(out)) {
            *out = changed.to_string().into();
        }
        Flow::Done
    }

    pub(super) async fn flush(&mut self, arrival: Option<&mut Arrival>) {
        if self.relay.has_begun && !self.relay.out.is_empty() {
            let piece = self.take_piece(false);
            let began = Instant::now();
            self.client.emit(piece).await;
            // The time that a slow client takes is not the worker's.
            arrival.into_iter().for_each(|arrival| arrival.since += began.elapsed());
        }
    }

    pub(super) fn take_piece(&mut self, is_last: bool) -> Piece {
        let out = std::mem::take(&mut self.relay.out);
        // A long piece may stay in the connection's buffer for as long as the client does not read.
        let data = match out.len().saturating_sub(USUAL_RELAY_BYTES) {
            0 => out.into(),
            counted => self.share.split(counted).attach(out.into()),
        };
        Piece { head: self.head.take(), data, is_last }
    }

    pub(super) async fn emit(&mut self, last: Piece) {
        self.client.emit(last).await;
    }
}

impl Arrival {
    /// For a stream that has ended in `[DONE]`, whose connection can be used again after its last bytes.
    pub(super) fn keep_connection(self) {
        if !self.reply.has_arrived() {
            tokio::spawn(timeout(LAST_BYTES_TIMEOUT, self.reply.discard()));
        }
    }
}
