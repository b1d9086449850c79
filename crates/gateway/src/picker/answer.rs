//! What a worker's answer says of its lease and its health: when the prefill ended, what the hit was, and how it ended.

use std::sync::Arc;
use std::time::Instant;

use kvatlas_dispatcher::incidents::Incident;
use kvatlas_dispatcher::{Leg, Ticket};
use kvatlas_route::Outcome;
use kvatlas_wire::{Fault, Flow, Relay, Route, Step};

use crate::intake::Intake;
use crate::memory::Share;

/// The usage of a longer answer that is not a stream goes unread.
const MAX_WHOLE_BYTES: usize = 256 << 10;

/// Of a success.
pub(super) struct Answer {
    intake: Arc<Intake>,
    ticket: Ticket,
    route: Route,
    is_stream: bool,
    /// Its output is thrown away, or is the start of an answer that is not a stream. `None` once it holds too much.
    relay: Option<Relay>,
    /// It has had its `[DONE]`.
    is_done: bool,
    has_ended: bool,
    share: Share,
}

impl Answer {
    pub(super) fn new(intake: Arc<Intake>, ticket: Ticket, route: Route, is_stream: bool) -> Self {
        let relay = Some(Relay::new(route, false));
        Self {
            share: intake.memory.empty_share(),
            intake,
            ticket,
            route,
            is_stream,
            relay,
            is_done: false,
            has_ended: false,
        }
    }

    pub(super) fn leg(&self) -> &Leg {
        &self.ticket.answers
    }

    /// Returns whether it held output, as opposed to what an engine sends while it waits.
    pub(super) fn read(&mut self, piece: &[u8]) -> bool {
        let Some(relay) = &mut self.relay else { return true };
        let outputs = relay.stream.outputs;
        let is_readable = if self.is_stream {
            let flow = relay.push(piece);
            relay.out = Vec::new();
            self.is_done |= flow == Ok(Flow::Done);
            flow.is_ok()
        } else {
            relay.out.extend_from_slice(piece);
            relay.out.len() <= MAX_WHOLE_BYTES
        };
        let has_output = relay.stream.outputs > outputs;
        if has_output {
            self.ticket.prefill.iter().for_each(|leg| leg.report(Outcome::Success));
            self.ticket.first_token();
            self.ticket.answers.note_output(Instant::now());
        }
        if let Some(id) = relay.stream.watcher.stored_id.take_if(|_| outputs == 0) {
            self.intake.stored.note(id, self.ticket.answers.worker());
        }
        if !is_readable || !self.share.try_resize(relay.heap_bytes()) {
            self.relay = None;
        }
        has_output || !self.is_stream
    }

    /// The gateway has shown all of it.
    pub(super) fn end(&mut self) {
        if std::mem::replace(&mut self.has_ended, true) {
            return;
        }
        let leg = &self.ticket.answers;
        let fault = self.relay.as_mut().and_then(|relay| {
            if self.is_stream {
                let ended = if self.is_done { Ok(()) } else { relay.end() };
                return ended.err().or(relay.stream.error.take()).map(|failure| failure.fault);
            }
            let step = relay.stream.watcher.read(&relay.out);
            relay
                .stream
                .watcher
                .stored_id
                .take()
                .into_iter()
                .for_each(|id| self.intake.stored.note(id, leg.worker()));
            if let Step::Error(failure) = step { Some(failure.fault) } else { None }
        });
        fault.inspect(|fault| leg.span.fail(fault.name()));
        if let Some(fault) = fault.filter(|&it| self.is_stream && it == Fault::Broken) {
            leg.note_incident(Incident::AnswerBroken, Some(fault.name()));
        }
        self.ticket.legs().for_each(|leg| leg.report(outcome_of(self.route, fault)));
    }
}

pub(super) fn outcome_of(route: Route, fault: Option<Fault>) -> Outcome {
    match fault {
        _ if !route.runs_model() => Outcome::Unknown,
        None => Outcome::Success,
        Some(Fault::Refused) => Outcome::Unknown,
        Some(Fault::Broken) => Outcome::Failure,
        Some(_) => Outcome::Doubtful,
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        // Clients leave as soon as they have the last event, and the gateway then shows no end.
        if self.is_done
            || self
                .relay
                .as_ref()
                .is_some_and(|it| it.is_whole() || it.stream.error.is_some() || !it.out.is_empty())
        {
            self.end();
        }
        let chunks = self.relay.as_ref().map_or(0, |it| it.stream.outputs);
        self.ticket.answers.compare(self.relay.as_ref().and_then(Relay::usage), chunks);
    }
}
