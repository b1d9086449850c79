//! Generated traffic in the form of Mooncake's traces. The default policy's constants are chosen on it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::num::NonZeroU32;
use std::ops::RangeFrom;
use std::time::Duration;

use fastrand::Rng;
use kvatlas_capture::{Request, Session, SessionTurn};
use slab::Slab;

const LENGTH: Duration = Duration::from_secs(1800);
const LONG_PAUSE_SECONDS: f64 = 60.0;
const MAX_PROMPT_TOKENS: u32 = 128_000;
/// The ids of shared prefixes lie above all others.
pub(crate) const SHARED_IDS: u64 = 1 << 40;

/// Half an hour of traffic that keeps 8 workers of the default timing model about half busy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Workload {
    /// People who come back after minutes, some with a long paste.
    Chats,
    /// A few long tool prompts, and many quick turns that each add a little.
    Agents,
    /// Single questions about long documents, some of which are popular.
    Documents,
    /// Long sessions with large contexts, whose turns mostly follow each other within seconds.
    Coding,
}

/// Lengths are means, in tokens.
struct Shape {
    sessions_per_second: f64,
    shared_prefixes: u32,
    shared_tokens: f64,
    first_message: f64,
    next_message: f64,
    reply: f64,
    goes_on: f64,
    pause_seconds: f64,
    /// The share of the pauses in which a person is asked.
    long_pauses: f64,
}

impl Workload {
    pub const TOKENS_PER_ID: NonZeroU32 = NonZeroU32::new(512).expect("not zero");

    fn shape(self) -> Shape {
        match self {
            Self::Chats => Shape {
                sessions_per_second: 2.5,
                shared_prefixes: 4,
                shared_tokens: 800.0,
                first_message: 6000.0,
                next_message: 1200.0,
                reply: 400.0,
                goes_on: 0.6,
                pause_seconds: 120.0,
                long_pauses: 0.0,
            },
            Self::Agents => Shape {
                sessions_per_second: 0.8,
                shared_prefixes: 12,
                shared_tokens: 8000.0,
                first_message: 4000.0,
                next_message: 2000.0,
                reply: 150.0,
                goes_on: 0.9,
                pause_seconds: 15.0,
                long_pauses: 0.0,
            },
            Self::Documents => Shape {
                sessions_per_second: 3.0,
                shared_prefixes: 6000,
                shared_tokens: 20_000.0,
                first_message: 300.0,
                next_message: 300.0,
                reply: 200.0,
                goes_on: 0.0,
                pause_seconds: 0.0,
                long_pauses: 0.0,
            },
            Self::Coding => Shape {
                sessions_per_second: 0.03,
                shared_prefixes: 2,
                shared_tokens: 8000.0,
                first_message: 25_000.0,
                next_message: 1500.0,
                reply: 400.0,
                goes_on: 0.985,
                pause_seconds: 3.0,
                long_pauses: 0.2,
            },
        }
    }

    /// In the order of their times.
    pub fn requests(self, seed: u64) -> impl Iterator<Item = (Duration, Request)> {
        let (shape, mut rng) = (self.shape(), Rng::with_seed(seed));
        let (mut sessions, mut fresh_ids) = (Slab::<Request>::new(), 0..);
        // `None` is the next new session.
        let mut due = BinaryHeap::from([Reverse((Duration::ZERO, None))]);
        std::iter::from_fn(move || {
            let Reverse((time, session)) = due.pop().filter(|Reverse((time, _))| *time < LENGTH)?;
            let next_session = time + exponential(&mut rng, shape.sessions_per_second.recip());
            let next_turn = time + shape.pause(&mut rng);
            let (mut request, message) = match session {
                Some(key) => (sessions.remove(key), shape.next_message),
                None => {
                    due.push(Reverse((next_session, None)));
                    (shape.shared_prefix(&mut rng), shape.first_message)
                }
            };
            if shape.take_turn(&mut request, message, &mut fresh_ids, &mut rng) {
                let reply = Duration::from_millis(25) * request.output_length;
                due.push(Reverse((next_turn + reply, Some(sessions.insert(request.clone())))));
            }
            Some((time, request))
        })
    }

    /// For a user who waits for each answer.
    pub(crate) fn session(self, rng: &mut Rng) -> Session {
        let shape = self.shape();
        let (mut request, mut turns, mut fresh_ids) = (shape.shared_prefix(rng), Vec::new(), 0..);
        loop {
            let message = if turns.is_empty() { shape.first_message } else { shape.next_message };
            let goes_on = shape.take_turn(&mut request, message, &mut fresh_ids, rng);
            turns.push(SessionTurn { request: request.clone(), pause: shape.pause(rng) });
            if !goes_on {
                return Session { tokens_per_id: Self::TOKENS_PER_ID, tool_tokens: 0, turns };
            }
        }
    }
}

impl Shape {
    fn pause(&self, rng: &mut Rng) -> Duration {
        let is_long = self.long_pauses > 0.0 && rng.f64() < self.long_pauses;
        exponential(rng, if is_long { LONG_PAUSE_SECONDS } else { self.pause_seconds })
    }

    /// Adds the last reply and a message of about that length. Returns whether another turn will follow.
    fn take_turn(
        &self,
        request: &mut Request,
        message: f64,
        fresh_ids: &mut RangeFrom<u64>,
        rng: &mut Rng,
    ) -> bool {
        let size = Workload::TOKENS_PER_ID;
        request.hash_ids.truncate((request.input_length / size) as usize);
        request.input_length += request.output_length + long_tailed(rng, message);
        request.input_length = request.input_length.min(MAX_PROMPT_TOKENS);
        request.output_length = long_tailed(rng, self.reply).min(4000);
        let missing = request.input_length.div_ceil(size.get()) as usize - request.hash_ids.len();
        request.hash_ids.extend(fresh_ids.take(missing));
        rng.f64() < self.goes_on && request.input_length < MAX_PROMPT_TOKENS
    }

    /// The nth is chosen about 1/n as often as the first.
    fn shared_prefix(&self, rng: &mut Rng) -> Request {
        let number = f64::from(self.shared_prefixes + 1).powf(rng.f64()) as u64;
        let input_length =
            long_tailed(&mut Rng::with_seed(number), self.shared_tokens).min(MAX_PROMPT_TOKENS / 2);
        let ids = (number * SHARED_IDS..).take((input_length / Workload::TOKENS_PER_ID) as usize);
        Request { input_length, output_length: 0, hash_ids: ids.collect() }
    }
}

fn exponential(rng: &mut Rng, mean_seconds: f64) -> Duration {
    Duration::from_secs_f64((-mean_seconds * (1.0 - rng.f64()).ln()).abs())
}

/// Log-normal, with a σ of 1.
fn long_tailed(rng: &mut Rng, mean: f64) -> u32 {
    let normal = (0..12).map(|_| rng.f64()).sum::<f64>() - 6.0;
    (mean * (normal - 0.5).exp()) as u32 + 1
}
