//! Users who wait for each answer before they go on.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use kvatlas_capture::{Request, Session};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::arrival::make_up;
use crate::workload::SHARED_IDS;
use crate::{Arrival, Workload};

/// The context of a large model. A recorded session ends before its first longer prompt.
const MAX_PROMPT_TOKENS: u32 = 1 << 18;
/// Recorded ids are a session's own, but an agent's tools are the same for everybody.
const MAX_COMMON_TOKENS: u32 = 8192;
/// Users begin within this time, or within a tenth of a shorter run.
const RAMP: Duration = Duration::from_secs(120);

/// Where users get their sessions from.
#[derive(Clone)]
pub enum Sessions {
    Recorded(Arc<[Arc<Session>]>),
    Generated(Workload),
}

impl Sessions {
    /// `None` if no session has a turn that can be played.
    pub fn recorded(all: Vec<Session>) -> Option<Self> {
        let prepare = |mut session: Session| {
            let fits =
                session.turns.iter().take_while(|it| it.request.input_length <= MAX_PROMPT_TOKENS).count();
            session.turns.truncate(fits);
            let common = (session.tool_tokens.min(MAX_COMMON_TOKENS) / session.tokens_per_id) as usize;
            for turn in &mut session.turns {
                turn.request.hash_ids.iter_mut().for_each(|id| *id %= SHARED_IDS);
                turn.request
                    .hash_ids
                    .iter_mut()
                    .take(common)
                    .zip(SHARED_IDS..)
                    .for_each(|(id, common)| *id = common);
            }
            (fits > 0).then(|| Arc::new(session))
        };
        let all: Arc<[_]> = all.into_iter().filter_map(prepare).collect();
        (!all.is_empty()).then_some(Self::Recorded(all))
    }

    pub fn tokens_per_id(&self) -> NonZeroU32 {
        match self {
            Self::Recorded(all) => all[0].tokens_per_id,
            Self::Generated(_) => Workload::TOKENS_PER_ID,
        }
    }

    fn draw(&self, rng: &mut Rng) -> Arc<Session> {
        match self {
            Self::Recorded(all) => all[rng.usize(..all.len())].clone(),
            Self::Generated(workload) => workload.session(rng).into(),
        }
    }
}

/// Closed-loop traffic.
#[derive(Clone)]
pub struct Crowd {
    pub sessions: Sessions,
    pub users: usize,
    pub duration: Duration,
    /// A longer pause is cut to this.
    pub max_pause: Duration,
}

/// Plays one session after another. Its work depends on its seed alone, and so is the same under every policy.
pub(crate) struct User {
    rng: Rng,
    session: Arc<Session>,
    /// Sets this playing of the session apart from every other.
    play: u64,
    next_turn: usize,
}

impl User {
    /// With the time of its first request.
    pub(crate) fn new(crowd: &Crowd, seed: u64) -> (Self, Duration) {
        let mut rng = Rng::with_seed(seed);
        let begins = RAMP.min(crowd.duration / 10).mul_f64(rng.f64());
        (Self { session: crowd.sessions.draw(&mut rng), play: rng.u64(..), next_turn: 0, rng }, begins)
    }

    /// Call it when an answer has ended. Returns the pause before the next request.
    pub(crate) fn go_on(&mut self, crowd: &Crowd) -> Duration {
        self.next_turn += 1;
        if let Some(turn) = self.session.turns.get(self.next_turn) {
            return turn.pause.min(crowd.max_pause);
        }
        self.session = crowd.sessions.draw(&mut self.rng);
        (self.play, self.next_turn) = (self.rng.u64(..), 0);
        Duration::ZERO
    }

    /// Where the next turn extends this one, this one's reply is what that goes on with.
    pub(crate) fn request(&self, time: Duration) -> Arrival {
        let Request { input_length, output_length, ref hash_ids } =
            self.session.turns[self.next_turn].request;
        let size = self.session.tokens_per_id;
        let whole = &hash_ids[..hash_ids.len().min((input_length / size) as usize)];
        let next = self.session.turns.get(self.next_turn + 1).map(|it| &it.request.hash_ids[..]);
        let ids = next.filter(|next| next.starts_with(whole)).unwrap_or(whole);
        let seed_of =
            |&id: &u64| xxh3_64_with_seed(&id.to_le_bytes(), if id < SHARED_IDS { self.play } else { 0 });
        let own =
            (0..).map(|at: u64| xxh3_64_with_seed(&at.to_le_bytes(), !self.play ^ self.next_turn as u64));
        let mut tokens = vec![0; input_length as usize + output_length as usize];
        let seeds = ids.iter().map(seed_of).chain(own);
        tokens.chunks_mut(size.get() as usize).zip(seeds).for_each(|(chunk, seed)| make_up(chunk, seed));
        let reply = tokens.split_off(input_length as usize);
        Arrival { time, tokens, reply, session: Some(self.play) }
    }
}
