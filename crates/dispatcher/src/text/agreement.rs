//! Whether our ids for one kind of request are the engine's. `docs/text.md` has the rules.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use kvatlas_route::Fingerprint;

/// Between two comparisons, while nothing speaks against our ids.
const CHECK_INTERVAL: Duration = Duration::from_secs(300);
/// The same, if something does, or the last one could not be made.
const LEAST_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const MISLEADING_ROUTE_PAUSE: Duration = Duration::from_secs(600);
const MAX_SUSPECTS: usize = 64;

/// How many more cases have been wrong than right of late. One odd client then changes nothing for the others.
#[derive(Debug, Default)]
struct Excess<const THRESHOLD: u32> {
    count: u32,
    /// From when the count reaches the threshold until it is 0 again.
    is_high: bool,
}

impl<const THRESHOLD: u32> Excess<THRESHOLD> {
    const MOST: u32 = 16;

    fn note(&mut self, is_right: bool) {
        self.count = if is_right { self.count.saturating_sub(1) } else { Self::MOST.min(self.count + 1) };
        self.is_high = self.count >= THRESHOLD || (self.is_high && self.count > 0);
    }
}

#[derive(Debug, Default)]
pub(super) struct Agreement {
    differences: Excess<2>,
    /// Where the ids last differed.
    position: usize,
    last_check: Option<Instant>,
    is_settled: bool,
    /// A mark of each conversation whose length has differed. The engine tokenizes these until the ids agree.
    suspects: VecDeque<u64>,
    own_lengths: Excess<4>,
    route_lengths: Excess<4>,
    route_misleads_until: Option<Instant>,
}

impl Agreement {
    /// The position at which the ids last differed, while the engine's are to be used.
    pub(super) fn difference(&self) -> Option<usize> {
        self.differences.is_high.then_some(self.position)
    }

    pub(super) fn is_suspect(&self, content: &Fingerprint) -> bool {
        self.suspects.iter().any(|&mark| content.has_mark(mark))
    }

    pub(super) fn acquit(&mut self, content: &Fingerprint) {
        self.suspects.retain(|&mark| !content.has_mark(mark));
    }

    /// Whether this request is to be compared.
    pub(super) fn begin_check(&mut self, now: Instant) -> bool {
        let interval = if self.is_settled { CHECK_INTERVAL } else { LEAST_CHECK_INTERVAL };
        let is_due = self.last_check.is_none_or(|last| now >= last + interval);
        if is_due {
            (self.last_check, self.is_settled) = (Some(now), false);
        }
        is_due
    }

    pub(super) fn compare(&mut self, ours: &[u32], theirs: &[u32]) {
        self.is_settled = ours == theirs;
        self.differences.note(self.is_settled);
        if !self.is_settled {
            self.position = ours.iter().zip(theirs).take_while(|(a, b)| a == b).count();
            self.last_check = None;
        }
    }

    /// An answer has counted the tokens of a prompt that had our own ids.
    pub(super) fn note_own_length(&mut self, is_right: bool, conversation: Option<u64>) {
        self.own_lengths.note(is_right);
        self.is_settled &= is_right;
        self.suspects.extend(conversation.filter(|mark| !is_right && !self.suspects.contains(mark)));
        if self.suspects.len() > MAX_SUSPECTS {
            self.suspects.pop_front();
        }
    }

    /// For ids from a tokenize route, which does not prepare every request as the real one does.
    pub(super) fn note_route_length(&mut self, is_right: bool, were_ours_right: bool, now: Instant) {
        self.route_lengths.note(is_right);
        if self.route_lengths.is_high {
            self.route_lengths = Excess::default();
            self.route_misleads_until = Some(now + MISLEADING_ROUTE_PAUSE);
            if were_ours_right {
                self.differences = Excess::default();
            }
        }
    }

    pub(super) fn is_doubted(&self) -> bool {
        self.own_lengths.is_high
    }

    pub(super) fn trusts_tokenize_route(&self, now: Instant) -> bool {
        self.route_misleads_until.is_none_or(|end| now >= end)
    }
}

#[cfg(test)]
mod tests {
    use kvatlas_route::Fingerprinter;

    use super::*;

    fn conversation(letter: u8) -> Fingerprint {
        let mut print = Fingerprinter::default();
        print.add(&[letter; 999]);
        print.finish()
    }

    #[test]
    fn a_wrong_length_brings_a_comparison_and_makes_only_its_conversation_suspect() {
        let (mut agreement, start) = (Agreement::default(), Instant::now());
        let later = start + Duration::from_secs(2);
        assert!(agreement.begin_check(start));
        agreement.compare(&[1], &[1]);
        assert!(!agreement.begin_check(later));
        let [odd, other] = [b'a', b'b'].map(conversation);
        agreement.note_own_length(false, odd.last_mark());
        assert!(agreement.begin_check(later) && !agreement.is_doubted());
        assert!(agreement.is_suspect(&odd) && !agreement.is_suspect(&other));
        agreement.acquit(&odd);
        assert!(!agreement.is_suspect(&odd));
    }

    #[test]
    fn a_difference_must_be_confirmed_and_ends_with_as_many_matches() {
        let mut agreement = Agreement::default();
        let positions = [3, 2, 3, 3, 2, 2].map(|id| {
            agreement.compare(&[1, 2], &[1, id]);
            agreement.difference()
        });
        assert_eq!(positions, [None, None, None, Some(1), Some(1), None]);
    }

    #[test]
    fn a_route_that_answers_contradict_is_given_up_and_our_ids_come_back_only_if_they_were_right() {
        for were_ours_right in [false, true] {
            let (mut agreement, now) = (Agreement::default(), Instant::now());
            (0..2).for_each(|_| agreement.compare(&[1], &[1, 2]));
            (0..99).for_each(|turn| agreement.note_route_length(turn % 2 == 0, were_ours_right, now));
            assert!(agreement.difference().is_some() && agreement.trusts_tokenize_route(now));
            (0..4).for_each(|_| agreement.note_route_length(false, were_ours_right, now));
            assert!(
                agreement.difference().is_none() == were_ours_right && !agreement.trusts_tokenize_route(now)
            );
        }
    }
}
