//! A worker's stream on its way to the client.

use crate::{Continuation, Events, Failure, Fault, Route, Step, Turn, Usage, Watcher, is_comment};

/// A longer preamble is sent on, which ends the time in which another worker can be tried.
const MAX_PREAMBLE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    More,
    Done,
}

#[derive(Default)]
pub struct Relay {
    route: Route,
    /// Whether another worker may be tried until the first output.
    holds_preamble: bool,
    /// Without it, events are passed on as they are.
    pub continuation: Option<Box<Continuation>>,
    /// While a decode worker answers.
    pub turn: Option<Turn>,
    /// What the client is to get next. It is held back until `has_begun`.
    pub out: Vec<u8>,
    pub has_begun: bool,
    pub stream: StreamState,
}

/// What one worker has sent so far.
#[derive(Default)]
pub struct StreamState {
    /// Comments do not count.
    pub events: usize,
    /// Of those, the ones that show the model at work.
    pub outputs: usize,
    /// The error that it reported, which is passed on like any other event.
    pub error: Option<Failure>,
    pub watcher: Watcher,
    has_finish: bool,
    has_last: bool,
    splitter: Events,
}

impl Relay {
    pub fn new(route: Route, holds_preamble: bool) -> Self {
        let mut this = Self { route, holds_preamble, ..Self::default() };
        this.begin_stream();
        this
    }

    /// Forgets what is left of the stream of the worker before.
    pub fn begin_stream(&mut self) {
        self.stream = StreamState { watcher: Watcher::new(self.route), ..StreamState::default() };
        if !self.has_begun {
            self.out.clear();
        }
    }

    /// Takes the next bytes of a worker's stream.
    pub fn push(&mut self, bytes: &[u8]) -> Result<Flow, Failure> {
        let stream = &mut self.stream;
        let mut only_event = Some(bytes).filter(|bytes| stream.splitter.is_next_event(bytes));
        if only_event.is_none() {
            stream.splitter.push(bytes)?;
        }
        while let Some(event) = only_event.take().or_else(|| stream.splitter.pop()) {
            let start = self.out.len();
            let step = match &mut self.continuation {
                Some(continuation) => continuation.take(event, &mut self.out),
                None => {
                    self.out.extend_from_slice(event);
                    Ok(stream.watcher.read_event(event))
                }
            };
            if let Some(turn) = &mut self.turn {
                let mut written = Events::default();
                written.push(&self.out.split_off(start))?;
                while let Some(event) = written.pop() {
                    turn.pass_event(event, &mut self.out);
                }
            }
            let begins = match &step {
                Ok(Step::Preamble) => !self.holds_preamble || self.out.len() > MAX_PREAMBLE_BYTES,
                Ok(Step::Error(failure)) => !self.holds_preamble || failure.fault == Fault::Refused,
                Ok(_) => stream.error.is_none(),
                Err(_) => self.out.len() > start,
            };
            self.has_begun |= begins && !self.out.is_empty();
            stream.events += usize::from(step != Ok(Step::Preamble) || !is_comment(event));
            match step? {
                Step::Preamble => continue,
                Step::Error(failure) => drop(stream.error.get_or_insert(failure)),
                Step::Output => {}
                Step::Finish => stream.has_finish = true,
                Step::Last => stream.has_last = true,
                Step::Done => return Ok(Flow::Done),
            }
            stream.outputs += usize::from(stream.error.is_none());
        }
        Ok(Flow::More)
    }

    /// Whether nothing is lost if the worker's stream breaks now. After one choice's error, others may go on.
    pub fn is_whole(&self) -> bool {
        self.stream.has_last || (self.stream.error.is_some() && !self.has_begun)
    }

    /// The worker has ended its stream in good order, and without `[DONE]`.
    pub fn end(&mut self) -> Result<(), Failure> {
        let may_end = self.continuation.is_none() && (self.stream.has_finish || !self.route.has_prompt());
        if !may_end && !self.stream.has_last && self.stream.error.is_none() {
            return Err(Fault::Broken.with("the stream ended early"));
        }
        self.out.extend(self.stream.splitter.rest().iter().filter(|_| self.turn.is_none()));
        self.has_begun |= self.stream.error.is_none();
        Ok(())
    }

    /// What the worker said of the client's prompt.
    pub fn usage(&self) -> Option<Usage> {
        self.continuation.as_ref().map_or(self.stream.watcher.usage, |continuation| continuation.usage)
    }

    pub fn heap_bytes(&self) -> usize {
        self.out.capacity()
            + self.stream.splitter.heap_bytes()
            + self.continuation.as_ref().map_or(0, |it| it.heap_bytes())
            + self.turn.as_ref().map_or(0, Turn::heap_bytes)
    }
}
