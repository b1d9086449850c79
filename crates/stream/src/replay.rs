//! The DEALER socket that asks an engine for batches again.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use kvatlas_events::{ReplayRequest, Signal};
use tokio::time::Instant;

use crate::zmtp::{Connection, Role};
use crate::{Endpoint, LinkError, message};

type Dialling<'a> = Pin<Box<dyn Future<Output = Result<Connection, LinkError>> + Send + 'a>>;

pub(crate) struct ReplayClient<'a> {
    endpoint: &'a Endpoint,
    link: Link<'a>,
    request: Option<ReplayRequest>,
    /// More of the answer to `request` may come.
    awaits_answer: bool,
}

enum Link<'a> {
    Closed,
    Dialling(Dialling<'a>),
    Open(Connection),
}

impl<'a> ReplayClient<'a> {
    pub(crate) fn new(endpoint: &'a Endpoint) -> Self {
        Self { endpoint, link: Link::Closed, request: None, awaits_answer: false }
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
        if let Err(error) = ready!(self.poll_link(context, &mut deliver)) {
            self.link = Link::Closed;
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
        if self.awaits_answer {
            self.link = Link::Closed;
        }
        (self.request, self.awaits_answer) = (wanted, wanted.is_some());
        match (&mut self.link, wanted) {
            (_, None) => {}
            (Link::Open(connection), Some(request)) => ask(connection, request),
            (link, Some(_)) => {
                *link = Link::Dialling(Box::pin(Connection::dial(self.endpoint, Role::Dealer)))
            }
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
