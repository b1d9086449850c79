//! What a router's lock guards, and the life of a lease in it.

use std::collections::BTreeMap;
use std::time::Instant;

use hashbrown::HashMap;
use kvatlas_fleet::Stream;
use slab::Slab;

use crate::decision::Chooser;
use crate::ejection::Record;
use crate::lease::Lease;
use crate::load::Books;
use crate::prediction::Predictions;
use crate::queue::Queue;
use crate::sharing::{Notice, Sharing};
use crate::target::{Pool, Target};
use crate::{Ending, LeaseId, Totals};

/// Past this the oldest expires early.
const MAX_LEASES: usize = 1 << 18;

#[derive(Debug, Default)]
pub(crate) struct State {
    pub(crate) name: u64,
    pub(crate) pools: Slab<Pool>,
    pub(crate) models: HashMap<String, usize>,
    /// By their numbers, which is the order in which they expire.
    pub(crate) leases: BTreeMap<u64, Lease>,
    pub(crate) next_number: u64,
    pub(crate) predictions: Predictions,
    pub(crate) sharing: Option<Sharing>,
    pub(crate) queue: Queue,
    pub(crate) chooser: Chooser,
    pub(crate) incarnations: u64,
    pub(crate) totals: Totals,
}

impl State {
    pub(crate) fn target_of(&mut self, stream: &Stream) -> Option<&mut Target> {
        let pool = &mut self.pools[*self.models.get(stream.model())?];
        pool.target(stream.seat()).filter(|target| target.stream.id() == stream.id())
    }

    pub(crate) fn number_of(&self, id: LeaseId) -> Option<u64> {
        if id.router == self.name { Some(id.number) } else { self.sharing.as_ref()?.own_number(id) }
    }

    /// A lease's number here is the next one, whoever gave it.
    pub(crate) fn begin(&mut self, lease: Lease, tokens_to_compute: u32, hides_first_token: bool) {
        let number = self.next_number;
        let now = lease.booked;
        self.next_number += 1;
        if let Some(target) = holder_of(&mut self.pools, &lease) {
            target.books.book(number, tokens_to_compute, hides_first_token, now);
        }
        self.leases.insert(number, lease);
        if self.leases.len() > MAX_LEASES {
            self.expire_oldest(now);
        }
    }

    pub(crate) fn first_token(&mut self, id: LeaseId, now: Instant) {
        let Some((&number, lease)) = self.number_of(id).and_then(|it| self.leases.get_key_value(&it)) else {
            return;
        };
        lease.prediction.inspect(|&prediction| self.predictions.await_events(prediction, now));
        if let Some(target) = holder_of(&mut self.pools, lease) {
            target.books.end_prefill(number, true, now);
            self.pools[lease.pool].affinity.end_prefill(lease.seat, number);
        }
        if let Some(sharing) = self.sharing.as_mut().filter(|_| id.router == self.name) {
            sharing.announce(Notice::FirstToken(id));
        }
    }

    pub(crate) fn release(&mut self, id: LeaseId, ending: Ending, now: Instant) {
        self.number_of(id).into_iter().for_each(|number| self.end(number, ending, now));
    }

    /// What a caller says of a peer's lease goes to that peer, which then tells all others.
    pub(crate) fn pass_on(&mut self, id: LeaseId, notice: Notice) {
        if let Some(sharing) = self.sharing.as_mut().filter(|_| id.router != self.name) {
            sharing.announce(notice);
        }
    }

    pub(crate) fn end(&mut self, number: u64, ending: Ending, now: Instant) {
        let Some(lease) = self.leases.remove(&number) else { return };
        self.sharing.iter_mut().for_each(|sharing| sharing.note_end(lease.id, ending));
        match (lease.prediction, ending) {
            (Some(prediction), Ending::Served) => self.predictions.await_events(prediction, now),
            (Some(prediction), Ending::Failed) => self.predictions.end_by(prediction, now),
            (None, _) => {}
        }
        let Some(target) = holder_of(&mut self.pools, &lease) else { return };
        target.books.end_prefill(number, false, now);
        target.books.release();
        let pool = &mut self.pools[lease.pool];
        lease.session.into_iter().for_each(|key| pool.sessions.end(key, now));
        pool.affinity.end(lease.seat, number, ending, now);
    }

    pub(crate) fn expire_oldest(&mut self, now: Instant) {
        if let Some((&number, lease)) = self.leases.first_key_value() {
            self.totals.expired_leases += u64::from(lease.id.router == self.name);
            self.end(number, Ending::Failed, now);
        }
    }

    pub(crate) fn reincarnate(&mut self, stream: &Stream) {
        let Some(before) = self.target_of(stream).map(|target| target.incarnation) else { return };
        self.void_leases(stream, before);
        self.incarnations += 1;
        let next = self.incarnations;
        if let Some(target) = self.target_of(stream) {
            target.incarnation = next;
            target.books = Books::default();
            target.record = Record::default();
        }
    }

    /// And all that is known of what they have left in its cache.
    pub(crate) fn void_leases(&mut self, stream: &Stream, incarnation: u64) {
        let pool = self.models[stream.model()];
        self.pools[pool].sessions.forget_seat(stream.seat());
        self.pools[pool].affinity.forget_seat(stream.seat());
        if self.target_of(stream).is_some_and(|target| target.books.has_leases()) {
            for (_, lease) in self.leases.extract_if(.., |_, lease| lease.incarnation == incarnation) {
                self.sharing.iter_mut().for_each(|sharing| sharing.note_end(lease.id, Ending::Failed));
                lease.session.into_iter().for_each(|key| self.pools[pool].sessions.end(key, lease.booked));
            }
        }
    }
}

pub(crate) fn holder_of<'a>(pools: &'a mut Slab<Pool>, lease: &Lease) -> Option<&'a mut Target> {
    pools.get_mut(lease.pool)?.target(lease.seat).filter(|target| target.incarnation == lease.incarnation)
}
