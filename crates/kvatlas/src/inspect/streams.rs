//! A row for each rank of each worker, however often it or the recorder started anew.

use std::collections::{BTreeSet, HashMap};

use serde::Serialize;

use crate::playback::Track;

#[derive(Default, Serialize)]
pub(super) struct StreamSummary {
    worker: String,
    rank: u32,
    model: String,
    /// The last one.
    state: &'static str,
    batches: u64,
    replayed_batches: u64,
    unreadable_batches: u64,
    gaps: u64,
    restarts: u64,
    stored_blocks: u64,
    removed_blocks: u64,
}

impl StreamSummary {
    pub(super) const HEAD: [&str; 11] = [
        "worker",
        "rank",
        "model",
        "state",
        "batches",
        "replayed",
        "unreadable",
        "gaps",
        "restarts",
        "stored",
        "removed",
    ];

    /// `restarted` has the tracks whose engine restarted before their first batch.
    pub(super) fn of_all(tracks: &[Track], restarted: &BTreeSet<usize>) -> Vec<Self> {
        let (mut rows, mut places) = (Vec::<Self>::new(), HashMap::new());
        for (number, track) in tracks.iter().enumerate() {
            let report = track.report();
            let (worker, rank, model) = (track.stream.worker(), report.rank, track.stream.model());
            let place = *places.entry((worker, rank, model)).or_insert_with(|| {
                rows.push(Self { worker: worker.into(), rank, model: model.into(), ..Self::default() });
                rows.len() - 1
            });
            let (row, counters) = (&mut rows[place], report.counters);
            row.state = report.state.name();
            row.batches += counters.batches;
            row.replayed_batches += counters.replayed_batches;
            row.unreadable_batches += counters.unreadable_batches;
            row.gaps += counters.gaps;
            row.restarts += counters.restarts + u64::from(restarted.contains(&number));
            row.stored_blocks += counters.stored_blocks;
            row.removed_blocks += counters.removed_blocks;
        }
        rows
    }
}
