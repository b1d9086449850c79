//! Sums over the latest requests, so that a good past hides no present fault and a past fault is forgotten.

use std::collections::VecDeque;
use std::ops::AddAssign;
use std::time::{Duration, Instant};

/// The window holds at least so many requests, and less than one part more, unless they are too old.
const REQUESTS: u32 = 100;
const AGE: Duration = Duration::from_secs(300);
/// It moves on by parts of at most this size.
const PART_REQUESTS: u32 = 10;
const PART_AGE: Duration = Duration::from_secs(30);

#[derive(Debug)]
struct Part<T> {
    began: Instant,
    requests: u32,
    sum: T,
}

/// The last hundred requests or so, of the last five minutes.
#[derive(Debug, Default)]
pub struct Recent<T>(VecDeque<Part<T>>);

impl<T: AddAssign + Copy + Default> Recent<T> {
    pub fn add(&mut self, request: T, now: Instant) {
        let has_room = |it: &&mut Part<T>| it.requests < PART_REQUESTS && !it.is_older(PART_AGE, now);
        match self.0.back_mut().filter(has_room) {
            Some(part) => {
                part.requests += 1;
                part.sum += request;
            }
            None => self.0.push_back(Part { began: now, requests: 1, sum: request }),
        }
        let mut requests: u32 = self.0.iter().map(|it| it.requests).sum();
        while let Some(part) =
            self.0.pop_front_if(|it| requests - it.requests >= REQUESTS || it.is_older(AGE, now))
        {
            requests -= part.requests;
        }
    }

    pub fn sum(&self, now: Instant) -> T {
        let mut sum = T::default();
        self.0.iter().filter(|it| !it.is_older(AGE, now)).for_each(|it| sum += it.sum);
        sum
    }
}

impl<T> Part<T> {
    fn is_older(&self, age: Duration, now: Instant) -> bool {
        now.saturating_duration_since(self.began) > age
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_leaves_after_a_hundred_others_or_five_minutes() {
        let (mut recent, now) = (Recent::<u32>::default(), Instant::now());
        (0..1000).for_each(|_| recent.add(1000, now));
        (0..100).for_each(|_| recent.add(1, now));
        assert_eq!(recent.sum(now + AGE), 100);
        recent.add(7, now + AGE);
        assert_eq!(recent.sum(now + AGE + Duration::from_secs(1)), 7);
    }
}
