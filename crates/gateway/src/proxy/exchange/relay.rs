//! A worker's stream on its way to the client.

use std::time::Duration;

use bytes::Bytes;
use kvatlas_dispatcher::leg::Leg;
use kvatlas_openai::{Continuation, Events, Failure, Fault, Flow, Watcher, is_comment};
use tokio::time::{Instant, timeout};

use super::{Exchange, State, failed, within};
use crate::proxy::upstream::Reply;

/// For the end of a stream after its `[DONE]`, so that the connection can be used again.
const LAST_BYTES_TIMEOUT: Duration = Duration::from_millis(100);

pub(super) enum Relay {
    /// With the reason why it cannot be continued.
    Plain(Watcher, String),
    Resumable(Box<Continuation>),
}

pub(super) struct Streaming {
    leg: Leg,
    reply: Reply,
    events: Events,
    /// Comments do not count.
    last_event: Instant,
}

impl Streaming {
    pub(super) fn new(leg: Leg, reply: Reply) -> Box<Self> {
        Box::new(Self { leg, reply, events: Events::default(), last_event: Instant::now() })
    }
}

impl Exchange {
    pub(super) async fn relay_more(&mut self, mut stream: Box<Streaming>) -> State {
        let settings = &self.proxy.settings;
        let patience = if stream.leg.has_computed { settings.stall_timeout } else { settings.answer_timeout };
        let bytes = within(patience.saturating_sub(stream.last_event.elapsed()), stream.reply.next()).await;
        match bytes.and_then(|bytes| self.take_bytes(&mut stream, bytes)) {
            Ok(Flow::More) => State::Streaming(stream),
            Ok(Flow::Done) => {
                let (usage, has_ended) = match &self.relay {
                    Relay::Plain(watcher, _) => (watcher.usage, true),
                    Relay::Resumable(continuation) => (continuation.usage, continuation.has_usage),
                };
                let Streaming { leg, reply, .. } = *stream;
                leg.compare(usage);
                if has_ended {
                    tokio::spawn(timeout(LAST_BYTES_TIMEOUT, reply.whole()));
                }
                self.succeed(Some(&leg))
            }
            Err(failure) => failed(&stream.leg, failure),
        }
    }

    fn take_bytes(&mut self, stream: &mut Streaming, bytes: Option<Bytes>) -> Result<Flow, Failure> {
        stream.events.push(&bytes.ok_or_else(|| Fault::Broken.with("the stream ended early"))?)?;
        while let Some(event) = stream.events.pop() {
            if is_comment(event) {
                // Before the first event it would end the time in which another worker can be tried.
                self.out.extend(event.iter().filter(|_| self.has_begun));
                continue;
            }
            let start = self.out.len();
            let flow = match &mut self.relay {
                Relay::Plain(watcher, _) => watcher.take(event, &mut self.out),
                Relay::Resumable(continuation) => continuation.take(event, &mut self.out),
            }?;
            if let Some(turn) = &mut self.turn {
                let mut written = Events::default();
                written.push(&self.out.split_off(start))?;
                while let Some(event) = written.pop() {
                    turn.pass_event(event, &mut self.out);
                }
            }
            stream.leg.note_first_token();
            stream.last_event = Instant::now();
            if flow == Flow::Done {
                return Ok(flow);
            }
        }
        Ok(Flow::More)
    }
}
