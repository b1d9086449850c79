//! How long sessions pause, and so for how long an idle one's cache is worth keeping.

use std::time::Duration;

/// In seconds. A session that is idle for longer than the last is forgotten.
const LIMITS: [f32; 19] = [
    1.0, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0, 16.0, 24.0, 32.0, 48.0, 64.0, 96.0, 128.0, 192.0, 256.0, 384.0,
    512.0, 768.0,
];
pub(super) const LONGEST_PAUSE: Duration = Duration::from_secs(LIMITS[LIMITS.len() - 1] as u64);
/// The time in which what was learned fades to a third.
const MEMORY_SECONDS: f32 = 900.0;

/// Fading sums, by the time that the sessions had been idle.
#[derive(Debug, Default)]
pub(super) struct Pauses {
    returned_tokens: [f32; LIMITS.len()],
    idle_token_seconds: [f32; LIMITS.len()],
}

fn bucket(idle: Duration) -> usize {
    LIMITS.partition_point(|&limit| limit <= idle.as_secs_f32()).min(LIMITS.len() - 1)
}

impl Pauses {
    pub(super) fn note_return(&mut self, idle: Duration, tokens: u32) {
        self.returned_tokens[bucket(idle)] += tokens as f32;
    }

    /// Sessions that never return count here too.
    pub(super) fn note_idle(&mut self, idle: Duration, tokens: u32, seconds: f32) {
        self.idle_token_seconds[bucket(idle)] += tokens as f32 * seconds;
    }

    pub(super) fn fade(&mut self, seconds: f32) {
        let factor = (-seconds / MEMORY_SECONDS).exp();
        self.returned_tokens.iter_mut().chain(&mut self.idle_token_seconds).for_each(|sum| *sum *= factor);
    }

    /// The idle time up to which keeping sessions gains the most, if keeping a token for `break_even_seconds`
    /// costs as much as computing it again. It is zero if they seldom return.
    pub(super) fn horizon(&self, break_even_seconds: f32) -> Duration {
        let (mut gain, mut best_gain, mut best_limit) = (0.0, 0.0, 0.0);
        for ((returned, kept), limit) in self.returned_tokens.iter().zip(self.idle_token_seconds).zip(LIMITS)
        {
            gain += returned * break_even_seconds - kept;
            if gain > best_gain {
                (best_gain, best_limit) = (gain, limit);
            }
        }
        Duration::from_secs_f32(best_limit)
    }
}
