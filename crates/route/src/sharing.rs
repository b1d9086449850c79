//! Leases and predictions that replicas tell each other.
//!
//! Nothing is ever repaired. After a loss or a silence a peer's leases are forgotten, and the
//! engines' own reports count those requests instead.

use std::time::{Duration, Instant};

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

use crate::lease::Lease;
use crate::marks::Marks;
use crate::sessions::Turn;
use crate::state::State;
use crate::target::Pool;
use crate::{Ending, FlowKey, Forecast, LeaseId, Router};

/// A replica must send a bulletin this often, even an empty one.
pub const BULLETIN_INTERVAL: Duration = Duration::from_secs(1);
const SILENCE: Duration = Duration::from_secs(3);
const MAX_UNSENT_NOTICES: usize = 1 << 14;
const MAX_PEERS: usize = 1024;

/// What one router has done since its last one. Replicas of different releases read each other's,
/// so the names of all fields in it must stay.
#[derive(Debug, Serialize, Deserialize)]
pub struct Bulletin {
    router: u64,
    number: u64,
    notices: Vec<Notice>,
    /// What the replica says of its workers, and its signature. The router reads neither.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub registrations: Option<(String, String)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Notice {
    Booked(Box<Booking>),
    FirstToken(LeaseId),
    Released(LeaseId, Ending),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Booking {
    pub(crate) number: u64,
    pub(crate) model: String,
    pub(crate) worker: String,
    pub(crate) rank: u32,
    pub(crate) tokens_to_compute: u32,
    pub(crate) forecast: Option<Forecast>,
    pub(crate) marks: Vec<(u32, u64)>,
    #[serde(default)]
    pub(crate) hides_first_token: bool,
    #[serde(default)]
    pub(crate) turn: Option<(Turn, FlowKey)>,
    /// The marks that affinity remembers, and the prompt's tokens.
    #[serde(default)]
    pub(crate) affinity: Option<(Vec<(u32, u64)>, u32)>,
}

#[derive(derive_more::Debug)]
#[debug("Sharing")]
pub(crate) struct Sharing {
    router: u64,
    unsent: Vec<Notice>,
    next_bulletin: u64,
    wake: Box<dyn Fn() + Send>,
    peers: HashMap<u64, Peer>,
}

struct Peer {
    last_bulletin: u64,
    heard: Instant,
    /// From its numbers to ours.
    leases: HashMap<u64, u64>,
}

impl Sharing {
    pub(crate) fn announce(&mut self, notice: Notice) {
        if self.unsent.len() == MAX_UNSENT_NOTICES {
            // The skipped number tells the peers.
            self.unsent.clear();
            self.next_bulletin += 1;
        }
        self.unsent.push(notice);
        if self.unsent.len() == 1 {
            (self.wake)();
        }
    }

    pub(crate) fn note_end(&mut self, id: LeaseId, ending: Ending) {
        if id.router == self.router {
            self.announce(Notice::Released(id, ending));
        } else if let Some(peer) = self.peers.get_mut(&id.router) {
            peer.leases.remove(&id.number);
        }
    }

    pub(crate) fn own_number(&self, id: LeaseId) -> Option<u64> {
        self.peers.get(&id.router)?.leases.get(&id.number).copied()
    }

    pub(crate) fn peers_and_their_leases(&self) -> (usize, usize) {
        (self.peers.len(), self.peers.values().map(|peer| peer.leases.len()).sum())
    }
}

impl Router {
    /// Replicas find each other's predictions only if they have the same `secret`. `wake` is called,
    /// under the router's lock, once there is something for [`Router::take_bulletin`].
    pub fn sharing(mut self, secret: u64, wake: impl Fn() + Send + 'static) -> Self {
        self.secret = secret;
        self.state.get_mut().sharing = Some(Sharing {
            router: self.name,
            unsent: Vec::new(),
            next_bulletin: 0,
            wake: Box::new(wake),
            peers: HashMap::new(),
        });
        self
    }

    /// `None` unless it shares.
    pub fn take_bulletin(&self) -> Option<Bulletin> {
        let mut state = self.state.lock();
        let sharing = state.sharing.as_mut()?;
        sharing.next_bulletin += 1;
        let notices = std::mem::take(&mut sharing.unsent);
        Some(Bulletin { router: self.name, number: sharing.next_bulletin, notices, registrations: None })
    }

    /// Takes in a peer's bulletin. Its own are ignored.
    pub fn hear(&self, &Bulletin { router, number, ref notices, .. }: &Bulletin, now: Instant) {
        let state = &mut *self.state.lock();
        state.forget_peers(|name, it| name == router && it.last_bulletin.wrapping_add(1) != number, now);
        let Some(Sharing { peers, .. }) = state.sharing.as_mut().filter(|_| router != self.name) else {
            return;
        };
        if peers.len() == MAX_PEERS && !peers.contains_key(&router) {
            return;
        }
        let leases = peers.remove(&router).map(|peer| peer.leases).unwrap_or_default();
        peers.insert(router, Peer { last_bulletin: number, heard: now, leases });
        for notice in notices {
            match *notice {
                Notice::Booked(ref booking) => state.copy(router, booking, now).unwrap_or_default(),
                Notice::FirstToken(id) => state.first_token(id, now),
                Notice::Released(id, ending) => state.release(id, ending, now),
            }
        }
    }
}

impl State {
    pub(crate) fn forget_silent_peers(&mut self, now: Instant) {
        self.forget_peers(|_, peer| now.saturating_duration_since(peer.heard) >= SILENCE, now);
    }

    fn forget_peers(&mut self, is_lost: impl Fn(u64, &Peer) -> bool, now: Instant) {
        let Some(sharing) = &mut self.sharing else { return };
        let lost = sharing.peers.extract_if(|&name, peer| is_lost(name, peer));
        for number in lost.flat_map(|(_, peer)| peer.leases.into_values()).collect::<Vec<_>>() {
            self.end(number, Ending::Served, now);
        }
    }

    /// `None` if its worker is unknown here, or it has been copied before.
    fn copy(&mut self, router: u64, booking: &Booking, now: Instant) -> Option<()> {
        let pool = *self.models.get(&booking.model)?;
        let Pool { targets, seats, .. } = &self.pools[pool];
        let mut ranks = seats.get(&booking.worker)?.iter().filter_map(|&seat| targets.get(seat)?.as_ref());
        let target = ranks.find(|it| it.stream.rank() == booking.rank)?;
        let seat = target.stream.seat();
        let incarnation = target.incarnation;
        let leases = &mut self.sharing.as_mut()?.peers.get_mut(&router)?.leases;
        leases.try_insert(booking.number, self.next_number).ok()?;
        let marks = Marks::heard(&booking.marks);
        let prediction = self.predictions.add(&marks, 0, (seat, incarnation), now);
        let session = booking.turn.as_ref().and_then(|(turn, flow)| {
            let sessions = &mut self.pools[pool].sessions;
            sessions.note_arrival(turn, now);
            sessions.begin(turn, &marks, seat, flow.clone(), now)
        });
        if let Some((marks, tokens)) = &booking.affinity {
            self.pools[pool].remember(seat, self.next_number, (&Marks::heard(marks), *tokens), now);
        }
        let id = LeaseId { router, number: booking.number };
        let forecast = booking.forecast;
        let lease = Lease { id, pool, seat, incarnation, prediction, forecast, session, booked: now };
        self.begin(lease, booking.tokens_to_compute, booking.hides_first_token);
        Some(())
    }
}
