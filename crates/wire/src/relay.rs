//! A worker's answer on its way to the client.

use crate::{Continuation, Events, Failure, Flow, Turn, Usage, Watcher, is_comment};

#[derive(Default)]
pub struct Relay {
    /// Without it, events are passed on as they are.
    pub continuation: Option<Box<Continuation>>,
    /// While a decode worker answers.
    pub turn: Option<Turn>,
    /// What the client is to get next.
    pub out: Vec<u8>,
    /// The client has been given an event.
    pub has_begun: bool,
    /// Of this worker's stream. Comments do not count.
    pub events_seen: usize,
    events: Events,
    watcher: Watcher,
}

impl Relay {
    /// Forgets what is left of the stream of the worker before.
    pub fn begin_stream(&mut self) {
        self.events = Events::default();
        self.watcher = Watcher::default();
        self.events_seen = 0;
    }

    /// Takes the next bytes of a worker's stream.
    pub fn push(&mut self, bytes: &[u8]) -> Result<Flow, Failure> {
        self.events.push(bytes)?;
        while let Some(event) = self.events.pop() {
            if is_comment(event) {
                // Before the first event it would end the time in which another worker can be tried.
                self.out.extend(event.iter().filter(|_| self.has_begun));
                continue;
            }
            let start = self.out.len();
            let flow = match &mut self.continuation {
                Some(continuation) => continuation.take(event, &mut self.out),
                None => self.watcher.take(event, &mut self.out),
            }?;
            if let Some(turn) = &mut self.turn {
                let mut written = Events::default();
                written.push(&self.out.split_off(start))?;
                while let Some(event) = written.pop() {
                    turn.pass_event(event, &mut self.out);
                }
            }
            self.has_begun |= !self.out.is_empty();
            self.events_seen += 1;
            if flow == Flow::Done {
                return Ok(flow);
            }
        }
        Ok(Flow::More)
    }

    /// What the worker said of the client's prompt.
    pub fn usage(&self) -> Option<Usage> {
        self.continuation.as_ref().map_or(self.watcher.usage, |continuation| continuation.usage)
    }
}
