//! Hashing the queued stores, comparing, and what that finds out about a stream.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use hashbrown::{HashMap, HashSet};
use kvatlas_hash::{Algorithm, Backend, Chains, Digest, KeyStyle};

use super::recent::Recent;
use super::sampler::Job;
use super::{Queue, VerifyMode};
use crate::Fleet;

/// The table of digests takes at most this fraction of the memory limit.
const TABLE_SHARE: usize = 4;

/// A stream's hashes at one moment. The counts are in blocks, since the stream was opened.
#[derive(Clone, Debug, Default)]
pub struct HashReport {
    /// `None` until it is detected or given.
    pub scheme: Option<(Algorithm, String)>,
    pub verified: u64,
    pub mismatched: u64,
    pub unverifiable: u64,
    pub first_mismatch: Option<Mismatch>,
    /// What `verified` was at the last mismatch of the engine's present process.
    pub verified_at_mismatch: Option<u64>,
}

/// A block whose hash does not follow from its parent and content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mismatch {
    pub seq: u64,
    /// How many batches the stream had had with this one. Unlike `seq`, it survives restarts.
    pub ordinal: u64,
    /// Its place in its event, from 0.
    pub block: usize,
    pub announced: u64,
    /// `None` in an event that does not say which of its blocks the hashes belong to.
    pub computed: Option<u64>,
}

/// Shared by a stream and the verifier.
#[derive(Debug, Default)]
pub(super) struct Findings {
    /// The one that last fitted a block with extra keys.
    pub(super) style: KeyStyle,
    /// Sparse and offload events leave extra keys out, which matters only on a stream that has any.
    pub(super) has_shown_keys: bool,
    /// Without one, no event need show the keys of a skipped block.
    pub(super) has_full_attention: bool,
    pub(super) report: HashReport,
}

/// Checks a fleet's samples, on whichever thread calls it.
pub struct Verifier {
    pub backend: Backend,
    queue: Arc<Queue>,
    /// By published hash. Streams with one seed share their entries.
    digests: Recent<Digest>,
    /// The table's part of the fleet's total.
    counted_bytes: usize,
    fleet_memory_bytes: Arc<AtomicUsize>,
    chains: Chains,
}

struct Attempt {
    job: Job,
    /// How the stream's style fared, when this is a second try with the other.
    first_try: Option<(KeyStyle, Outcome)>,
}

#[derive(Clone, Copy)]
struct Outcome {
    verified: usize,
    /// The next block was hashed and differs, with what it came out as if its place is known.
    instead: Option<Option<u64>>,
}

/// Stores that continue one another, as one chain.
struct Run {
    style: KeyStyle,
    parent: Option<Digest>,
    attempts: Vec<Attempt>,
}

impl Fleet {
    pub fn verifier(&self, backend: Backend) -> Verifier {
        let wanted = if self.queue.verification.mode == VerifyMode::All { 7 << 17 } else { 7 << 11 };
        Verifier {
            backend,
            queue: self.queue.clone(),
            digests: Recent::new(Recent::<Digest>::generation_within(
                self.limits.memory_bytes / TABLE_SHARE,
                wanted,
            )),
            counted_bytes: 0,
            fleet_memory_bytes: self.memory_bytes.clone(),
            chains: Chains::default(),
        }
    }
}

impl Verifier {
    pub fn queued_bytes(&self) -> usize {
        self.queue.jobs.lock().1
    }

    /// Checks all that is queued. A store waits for the round that gives its parent's digest.
    /// Returns whether some stream has had its first mismatch.
    pub fn drain(&mut self) -> bool {
        let jobs = std::mem::take(&mut *self.queue.jobs.lock()).0;
        let mut unflagged: Vec<_> = jobs.iter().map(|job| job.findings.clone()).collect();
        unflagged.retain(|findings| findings.lock().report.mismatched == 0);
        let mut waiting: Vec<_> = jobs.into_iter().map(|job| Attempt { job, first_try: None }).collect();
        while let runs = self.plan(&mut waiting)
            && !runs.is_empty()
        {
            let mut unfinished = self.hash(runs);
            unfinished.append(&mut waiting);
            waiting = unfinished;
        }
        for Attempt { job, .. } in waiting {
            job.findings.lock().report.unverifiable += job.sample.hashes.len() as u64;
        }
        let bytes = self.digests.heap_bytes();
        let growth = bytes.wrapping_sub(std::mem::replace(&mut self.counted_bytes, bytes));
        self.fleet_memory_bytes.fetch_add(growth, Ordering::Relaxed);
        unflagged.iter().any(|findings| findings.lock().report.mismatched > 0)
    }

    /// Takes the stores whose parent is known, or is the end of another that is taken.
    fn plan(&mut self, waiting: &mut Vec<Attempt>) -> Vec<Run> {
        let (mut runs, mut ends) = (Vec::<Run>::new(), HashMap::new());
        for attempt in std::mem::take(waiting) {
            let Job { sample, scheme, findings, .. } = &attempt.job;
            let is_first_try = attempt.first_try.is_none();
            let end =
                |hash: Option<u64>| hash.filter(|_| is_first_try).map(|hash| (Arc::as_ptr(scheme), hash));
            // Joining a run only where it must keeps one bad store from holding up all that follow it.
            let digest = sample.parent.and_then(|parent| self.digests.get(parent));
            let continued = end(sample.parent).filter(|_| digest.is_none()).and_then(|end| ends.remove(&end));
            let at = match continued {
                Some(at) => at,
                None => {
                    if digest.is_none() && sample.parent.is_some() {
                        waiting.push(attempt);
                        continue;
                    }
                    let style = match attempt.first_try {
                        None => findings.lock().style,
                        Some((KeyStyle::Bare, _)) => KeyStyle::Tagged,
                        Some((KeyStyle::Tagged, _)) => KeyStyle::Bare,
                    };
                    runs.push(Run { style, parent: digest, attempts: Vec::new() });
                    runs.len() - 1
                }
            };
            ends.extend(end(sample.hashes.last().copied().filter(|_| sample.is_dense)).map(|end| (end, at)));
            runs[at].attempts.push(attempt);
        }
        runs
    }

    /// Returns the stores that need another round.
    fn hash(&mut self, runs: Vec<Run>) -> Vec<Attempt> {
        self.chains.clear();
        let mut links = Vec::new();
        for Run { style, parent, attempts } in &runs {
            let (first, start, mut is_whole) = (&attempts[0].job, self.chains.block_count(), true);
            first.sample.begin(&mut self.chains, &first.scheme, *style, *parent);
            for Attempt { job, .. } in attempts {
                let from = self.chains.block_count() - start;
                is_whole = is_whole && job.sample.push(&mut self.chains, &job.scheme);
                links.push(from..self.chains.block_count() - start);
            }
        }
        self.backend.hash(&mut self.chains);
        let (mut links, mut unfinished) = (links.into_iter(), Vec::new());
        for (chain, Run { style, attempts, .. }) in runs.into_iter().enumerate() {
            let mut is_sound = true;
            for (attempt, links) in attempts.into_iter().zip(&mut links) {
                if !is_sound {
                    unfinished.push(attempt);
                    continue;
                }
                let outcome = self.compare(&attempt.job, chain, links);
                is_sound = outcome.verified == attempt.job.sample.hashes.len();
                unfinished.extend(conclude(attempt, style, outcome));
            }
        }
        unfinished
    }

    fn compare(&mut self, Job { sample, scheme, .. }: &Job, chain: usize, links: Range<usize>) -> Outcome {
        let mut computed = self.chains.hashes(chain).skip(links.start).take(links.len());
        let agreeing = self.chains.agreeing(chain).clamp(links.start, links.end) - links.start;
        // A digest is filed under its own published hash, so even an unconfirmed one misleads no child.
        computed.clone().take(agreeing).for_each(|(hash, digest)| self.digests.insert(hash, digest));
        if sample.is_dense {
            let verified = agreeing / sample.units_per_block(scheme).unwrap_or(1);
            return Outcome { verified, instead: computed.nth(agreeing).map(|(hash, _)| Some(hash)) };
        }
        let is_whole = links.len() == sample.links(scheme);
        let computed: HashSet<_> = computed.map(|(hash, _)| hash).collect();
        let verified = sample.hashes.iter().take_while(|&hash| computed.contains(hash)).count();
        Outcome { verified, instead: (is_whole && verified < sample.hashes.len()).then_some(None) }
    }
}

/// Counts the store, or returns it for a try with the other style.
fn conclude(Attempt { job, first_try }: Attempt, style: KeyStyle, outcome: Outcome) -> Option<Attempt> {
    let (sample, blocks) = (&job.sample, job.sample.hashes.len());
    if first_try.is_none() && outcome.verified < blocks && sample.has_keys_in(outcome.verified) {
        return Some(Attempt { job, first_try: Some((style, outcome)) });
    }
    let findings = &mut *job.findings.lock();
    let Outcome { verified, instead } = match first_try {
        Some((_, first)) if first.verified >= outcome.verified => first,
        Some(_) => {
            findings.style = style;
            outcome
        }
        None => outcome,
    };
    let has_all_keys =
        (job.is_on_gpu && sample.is_dense) || (findings.has_full_attention && !findings.has_shown_keys);
    let is_telling = has_all_keys && sample.is_fully_known(&job.scheme, findings.style);
    let mismatch = instead.filter(|_| is_telling).map(|computed| Mismatch {
        seq: job.batch.0,
        ordinal: job.batch.1,
        block: verified,
        announced: sample.hashes[verified],
        computed,
    });
    let report = &mut findings.report;
    report.verified += verified as u64;
    report.mismatched += u64::from(mismatch.is_some());
    report.verified_at_mismatch = mismatch.map(|_| report.verified).or(report.verified_at_mismatch);
    report.unverifiable += (blocks - verified) as u64 - u64::from(mismatch.is_some());
    report.first_mismatch =
        report.first_mismatch.into_iter().chain(mismatch).min_by_key(|mismatch| mismatch.ordinal);
    None
}
