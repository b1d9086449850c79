//! The latest change to each worker that was registered over any replica's API.
//!
//! A change is sent once. Replicas also compare digests, and send again whatever part of their tables differs.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

const BUCKETS: usize = 32;
const MAX_REMOVALS: usize = 32_768;
/// A store closes the connection of a subscriber that has megabytes waiting.
const MESSAGE_BYTES: usize = 128 << 10;

/// The greater one wins. Replicas of different releases read these, so the names of the fields must stay.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Change {
    /// In microseconds since 1970. It is 0 for what a snapshot had.
    pub(super) version: u64,
    /// As JSON. `None` for a removal.
    pub(super) spec: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Message {
    pub(super) changes: BTreeMap<String, Change>,
    /// Of the sender's table, which has these changes and no others that are yet to be sent.
    digests: Option<[u64; BUCKETS]>,
    /// The sender has just started, and so lacks the removals, which no digest shows.
    is_new: bool,
}

#[derive(Debug, Default)]
pub(super) struct Table {
    latest: BTreeMap<String, Change>,
    /// Removals do not count, so that replicas need not forget them together.
    digests: [u64; BUCKETS],
    /// By their versions.
    removals: BTreeSet<(u64, String)>,
    unsent: BTreeSet<String>,
    has_sent_digests: bool,
}

fn bucket_of(name: &str) -> usize {
    xxh3_64(name.as_bytes()) as usize % BUCKETS
}

impl Table {
    /// It comes after every change that is known, even if that one's clock was ahead.
    pub(super) fn change(&mut self, name: &str, spec: Option<String>, now: u64) {
        let version = self.latest.get(name).map_or(now, |it| now.max(it.version.saturating_add(1)));
        self.take(name, Change { version, spec });
        self.unsent.insert(name.into());
    }

    /// Returns whether it is news.
    pub(super) fn take(&mut self, name: &str, change: Change) -> bool {
        if self.latest.get(name).is_some_and(|known| *known > change) {
            return false;
        }
        // Every replica has heard what this one has.
        self.unsent.remove(name);
        let before = self.latest.insert(name.into(), change.clone());
        for Change { version, spec } in before.iter().chain([&change]) {
            match spec {
                Some(spec) => {
                    let seed = xxh3_64_with_seed(name.as_bytes(), *version);
                    self.digests[bucket_of(name)] ^= xxh3_64_with_seed(spec.as_bytes(), seed);
                }
                None => drop(self.removals.remove(&(*version, name.into()))),
            }
        }
        self.removals.extend(change.spec.is_none().then(|| (change.version, name.into())));
        if self.removals.len() > MAX_REMOVALS {
            self.removals.pop_first().map(|(_, oldest)| self.latest.remove(&oldest));
        }
        before != Some(change)
    }

    /// Call it once the message's changes have been taken.
    pub(super) fn compare(&mut self, message: &Message) {
        if message.is_new {
            self.unsent.extend(self.removals.iter().map(|(_, name)| name.clone()));
        }
        let Some(theirs) = message.digests.filter(|theirs| *theirs != self.digests) else { return };
        let differs = |name: &&String| theirs[bucket_of(name)] != self.digests[bucket_of(name)];
        self.unsent.extend(self.latest.keys().filter(differs).cloned());
    }

    pub(super) fn spec_of(&self, name: &str) -> Option<&str> {
        self.latest.get(name)?.spec.as_deref()
    }

    pub(super) fn has_news(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub(super) fn next_message(&mut self, with_digests: bool) -> Message {
        let (mut changes, mut bytes) = (BTreeMap::new(), 0);
        while bytes < MESSAGE_BYTES
            && let Some(name) = self.unsent.pop_first()
        {
            let Some(change) = self.latest.get(&name) else { continue };
            bytes += name.len() + change.spec.as_ref().map_or(0, String::len) + size_of::<Change>();
            changes.insert(name, change.clone());
        }
        let digests = (with_digests && !self.has_news()).then_some(self.digests);
        let is_new = digests.is_some() && !std::mem::replace(&mut self.has_sent_digests, true);
        Message { changes, digests, is_new }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Some replica sends, and each other one hears it unless it is lost.
    fn broadcast(tables: &mut [Table], from: usize, mut is_lost: impl FnMut() -> bool) {
        let message = tables[from].next_message(true);
        for (_, table) in tables.iter_mut().enumerate().filter(|(at, _)| *at != from && !is_lost()) {
            message.changes.iter().for_each(|(name, change)| _ = table.take(name, change.clone()));
            table.compare(&message);
        }
    }

    fn live(table: &Table) -> BTreeMap<String, String> {
        table.latest.iter().filter_map(|(name, it)| Some((name.clone(), it.spec.clone()?))).collect()
    }

    #[test]
    fn replicas_end_with_the_last_change_to_each_worker_whatever_was_lost_and_then_fall_silent() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut tables, mut truth) = (<[Table; 4]>::default(), BTreeMap::new());
            for now in 1..300 {
                let (name, spec) = (rng.u8(..40).to_string(), rng.bool().then(|| format!("{now:9999}")));
                // The last replica joins late.
                tables[rng.usize(..3)].change(&name, spec.clone(), now);
                match spec {
                    Some(spec) => truth.insert(name, spec),
                    None => truth.remove(&name),
                };
                broadcast(&mut tables[..3], rng.usize(..3), || rng.bool());
            }
            (0..40).for_each(|turn| broadcast(&mut tables, turn % 4, || false));
            assert!(tables.iter().all(|table| live(table) == truth && !table.has_news()), "seed {seed}");
        }
    }

    #[test]
    fn a_change_follows_a_known_one_from_a_clock_that_is_ahead() {
        let mut tables = <[Table; 2]>::default();
        for (from, spec, now) in [(0, Some("a".into()), 1000), (1, None, 5)] {
            tables[from].change("w", spec, now);
            broadcast(&mut tables, from, || false);
        }
        assert!(tables.iter().all(|table| live(table).is_empty()));
    }

    #[test]
    fn a_removal_outlives_the_replica_that_took_it_and_beats_an_old_snapshot() {
        let mut tables = <[Table; 2]>::default();
        tables[0].change("w", None, 1);
        broadcast(&mut tables, 0, || true);
        [1, 0].into_iter().for_each(|from| broadcast(&mut tables, from, || false));
        tables[0] = Table::default();
        tables[0].take("w", Change { version: 0, spec: Some("old".into()) });
        [0, 1].into_iter().for_each(|from| broadcast(&mut tables, from, || false));
        assert!(tables.iter().all(|table| table.spec_of("w").is_none()));
    }

    #[test]
    fn only_the_latest_removals_are_kept() {
        let mut table = Table::default();
        (0..MAX_REMOVALS as u64 + 10).for_each(|now| table.change(&now.to_string(), None, now));
        assert_eq!((table.latest.len(), table.latest.contains_key("9")), (MAX_REMOVALS, false));
    }
}
