//! The limit on further attempts across all requests, so that failures cannot multiply the load.

use std::time::Instant;

use parking_lot::Mutex;

const EARNED_BY_A_SUCCESS: f64 = 0.2;
const EARNED_IN_A_SECOND: f64 = 1.0;

pub(super) struct RetryBudget {
    most: f64,
    left: Mutex<(f64, Instant)>,
}

impl RetryBudget {
    pub(super) fn new(most: usize) -> Self {
        Self { most: most as f64, left: Mutex::new((most as f64, Instant::now())) }
    }

    pub(super) fn earn(&self) {
        self.left.lock().0 += EARNED_BY_A_SUCCESS;
    }

    pub(super) fn spend(&self, now: Instant) -> bool {
        let (left, since) = &mut *self.left.lock();
        let idle = now.saturating_duration_since(std::mem::replace(since, now));
        *left = (*left + idle.as_secs_f64() * EARNED_IN_A_SECOND).min(self.most);
        let can = *left >= 1.0;
        *left -= f64::from(can);
        can
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn it_runs_out_and_is_earned_back_up_to_its_size() {
        let budget = RetryBudget::new(3);
        let now = Instant::now();
        let spend_all = |now| std::iter::from_fn(|| budget.spend(now).then_some(())).count();
        assert_eq!(spend_all(now), 3);
        (0..6).for_each(|_| budget.earn());
        assert_eq!(spend_all(now), 1);
        assert_eq!(spend_all(now + Duration::from_secs(1000)), 3);
    }
}
