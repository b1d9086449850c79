//! The DEALER socket that asks an engine for batches again.

use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll, ready};

use kvatlas_events::{ReplayRequest, Signal};
use rlimit::Resource;
use tokio::sync::{AcquireError, Semaphore, SemaphorePermit};
use tokio::time::Instant;

use crate::zmtp::{Connection, Role};
use crate::{Endpoint, LinkError, message};

/// When a whole fleet restarts, more replays at once would only make each too slow for its deadline.
static TURNS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(share_of_files().min(512)));
/// For the sockets that stay open between requests.
static KEPT_SOCKETS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(share_of_files()));

/// Most of the files that the process may open are left to event sockets and clients.
fn share_of_files() -> usize {
    (Resource::NOFILE.get_soft().unwrap_or(u64::MAX) / 8).clamp(1, 1 << 20) as usize
}

type Permit = SemaphorePermit<'static>;
type Waiting = Pin<Box<dyn Future<Output = Result<Permit, AcquireError>> + Send>>;
type Dialling<'a> = Pin<Box<dyn Future<Output = Result<Connection, LinkError>> + Send + 'a>>;

pub(crate) struct ReplayClient<'a> {
    endpoint: &'a Endpoint,
    link: Link<'a>,
    turn: Turn,
    kept_socket: Option<Permit>,
    request: Option<ReplayRequest>,
    /// More of the answer to `request` may come.
    awaits_answer: bool,
}

enum Turn {
    Unwanted,
    Awaited(Waiting),
    Held { _permit: Option<Permit> },
}

enum Link<'a> {
    Closed,
    Dialling(Dialling<'a>),
    Open(Connection),
}

impl<'a> ReplayClient<'a> {
    pub(crate) fn new(endpoint: &'a Endpoint) -> Self {
        Self {
            endpoint,
            link: Link::Closed,
            turn: Turn::Unwanted,
            kept_socket: None,
            request: None,
            awaits_answer: false,
        }
    }

    /// Its request waits for other streams to finish theirs.
    pub(crate) fn is_waiting(&self) -> bool {
        matches!(self.turn, Turn::Awaited(_))
    }

    fn close(&mut self) {
        (self.link, self.kept_socket) = (Link::Closed, None);
    }

    /// Works on `wanted`. `deliver` takes each part of the answer and returns what is wanted then.
    /// Ready means that something happened, and that this should be polled again.
    pub(crate) fn poll(
        &mut self,
        context: &mut Context,
        wanted: Option<ReplayRequest>,
        mut deliver: impl FnMut(Signal, Instant) -> Option<ReplayRequest>,
    ) -> Poll<()> {
        if wanted != self.request {
            self.begin(wanted);
        }
        if let Turn::Awaited(turn) = &mut self.turn {
            self.turn = Turn::Held { _permit: ready!(turn.as_mut().poll(context)).ok() };
            self.send();
            deliver(Signal::ReplayDelayed, Instant::now());
        }
        if let Err(error) = ready!(self.poll_link(context, &mut deliver)) {
            self.close();
            if std::mem::take(&mut self.awaits_answer) {
                deliver(
                    Signal::ReplayFailed { cause: &format!("{}: {error}", self.endpoint) },
                    Instant::now(),
                );
            }
        }
        Poll::Ready(())
    }

    fn begin(&mut self, wanted: Option<ReplayRequest>) {
        // Answers carry no mark of their request, so only a new connection can shed an unfinished one.
        if self.awaits_answer && !self.is_waiting() {
            self.close();
        }
        (self.request, self.awaits_answer) = (wanted, wanted.is_some());
        match (&self.turn, wanted) {
            (Turn::Held { .. }, Some(_)) => self.send(),
            (Turn::Awaited(_), Some(_)) => {}
            (Turn::Unwanted, Some(_)) => self.turn = Turn::Awaited(Box::pin(TURNS.acquire())),
            (_, None) => {
                self.turn = Turn::Unwanted;
                if let (Link::Open(_), None) = (&self.link, &self.kept_socket) {
                    match KEPT_SOCKETS.try_acquire() {
                        Ok(permit) => self.kept_socket = Some(permit),
                        Err(_) => self.close(),
                    }
                }
            }
        }
    }

    fn send(&mut self) {
        match (&mut self.link, self.request) {
            (Link::Open(connection), Some(request)) => ask(connection, request),
            (link, _) => *link = Link::Dialling(Box::pin(Connection::dial(self.endpoint, Role::Dealer))),
        }
    }

    fn poll_link(
        &mut self,
        context: &mut Context,
        deliver: &mut impl FnMut(Signal, Instant) -> Option<ReplayRequest>,
    ) -> Poll<Result<(), LinkError>> {
        match &mut self.link {
            Link::Closed => Poll::Pending,
            Link::Dialling(dialling) => {
                let mut connection = ready!(dialling.as_mut().poll(context))?;
                self.request.into_iter().for_each(|request| ask(&mut connection, request));
                self.link = Link::Open(connection);
                Poll::Ready(Ok(()))
            }
            Link::Open(connection) => {
                let mut is_wanted = self.awaits_answer;
                let outcome = ready!(connection.poll_receive(context, |frames, now| {
                    let signal = message::replayed(frames);
                    self.awaits_answer &= signal != Signal::ReplayEnded;
                    is_wanted = is_wanted && deliver(signal, now) == self.request && self.awaits_answer;
                }));
                // A failure must not be charged to the request that has replaced this one.
                if outcome.is_err() && !is_wanted {
                    self.awaits_answer = false;
                }
                Poll::Ready(outcome)
            }
        }
    }
}

fn ask(connection: &mut Connection, request: ReplayRequest) {
    connection.send(&[&[], &request.from.to_be_bytes()]);
}
