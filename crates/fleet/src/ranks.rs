//! Scores of workers that choose among their ranks themselves.

use std::sync::atomic::Ordering;

use hashbrown::HashMap;

use crate::Hit;
use crate::fleet::Model;
use crate::score::Found;

impl Model {
    /// A request may go to any rank of such a worker, so what only some hold is merely likely.
    #[inline]
    pub(crate) fn keep_what_all_ranks_hold<'a>(&'a self, Found { rows, likely, .. }: &mut Found<'a>) {
        if !self.shared.has_unchosen_ranks.load(Ordering::Relaxed) {
            return;
        }
        let hits: HashMap<_, _> = rows.iter().map(|row| (row.stream.id(), row.hit)).collect();
        let mut least = HashMap::<&str, Hit>::new();
        for (_, stream) in self.streams.iter().filter(|(_, stream)| stream.status.get().shares_requests) {
            let hit = hits.get(&stream.id()).copied().unwrap_or_default();
            let least = least.entry(stream.worker()).or_insert(hit);
            *least = std::cmp::min_by_key(*least, hit, |hit| hit.total());
        }
        rows.retain_mut(|row| {
            if let Some(&least) = least.get(row.stream.worker()).filter(|it| it.total() < row.hit.total()) {
                likely.push(*row);
                row.hit = least;
            }
            row.hit.total() > 0
        });
    }
}
