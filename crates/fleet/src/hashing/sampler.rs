//! The ingest side of verification. It only copies, and never waits.

use std::sync::Arc;

use kvatlas_events::{Adapter, Attention, Stored};
use kvatlas_hash::KeyStyle;
use parking_lot::Mutex;

use super::recent::Recent;
use super::sample::Sample;
use super::scheme::detect;
use super::verifier::Findings;
use super::{HashHints, HashReport, Scheme};

/// One block in this many is sampled, after a first burst.
const SAMPLING: usize = 32;
const BURST_BLOCKS: usize = 2048;
/// What a sample costs beyond its blocks, and the least that is taken of a long store.
const OVERHEAD_BLOCKS: usize = 8;
const SHORTEST_PART_BLOCKS: usize = 64;
const REMEMBERED_BLOCKS: usize = 448;
/// After this many roots that fit no scheme, only one in `DETECTION_INTERVAL` is tried.
const EAGER_DETECTIONS: u32 = 8;
const DETECTION_INTERVAL: u32 = 256;
/// How far into a store without positions its first hash is looked for.
const DETECTION_TOKENS: usize = 16_384;
/// Samples past it are counted as unverifiable.
const MAX_QUEUED_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum VerifyMode {
    #[default]
    Off,
    Sampled,
    All,
}

/// How a fleet checks hashes.
#[derive(Clone, Debug, Default)]
pub struct Verification {
    pub mode: VerifyMode,
    /// Tried for every stream, besides the usual ones.
    pub seeds: Vec<String>,
}

/// Its sequence number, and how many batches the stream has had with it.
pub(crate) type BatchId = (u64, u64);

#[derive(Debug)]
pub(super) struct Job {
    pub(super) sample: Sample,
    pub(super) scheme: Arc<Scheme>,
    pub(super) findings: Arc<Mutex<Findings>>,
    pub(super) batch: BatchId,
    pub(super) is_on_gpu: bool,
}

/// What waits for the verifier.
#[derive(Debug, Default)]
pub(crate) struct Queue {
    pub(super) verification: Verification,
    /// With their bytes.
    pub(super) jobs: Mutex<(Vec<Job>, usize)>,
}

impl Queue {
    pub(crate) fn new(verification: Verification) -> Self {
        Self { verification, jobs: Mutex::default() }
    }

    fn offer(&self, job: Job) -> bool {
        let (bytes, (jobs, queued)) = (size_of::<Job>() + job.sample.heap_bytes(), &mut *self.jobs.lock());
        let has_room = *queued + bytes <= MAX_QUEUED_BYTES;
        if has_room {
            *queued += bytes;
            jobs.push(job);
        }
        has_room
    }
}

#[derive(Debug)]
pub(crate) struct Sampler {
    queue: Arc<Queue>,
    findings: Arc<Mutex<Findings>>,
    hints: HashHints,
    scheme: Option<Arc<Scheme>>,
    unexplained_roots: u32,
    has_full_attention: bool,
    /// In blocks stored.
    credit: usize,
    /// A 64-bit hash cannot be checked without its parent's digest, so only these blocks' children are sampled.
    sampled: Recent<()>,
}

impl Sampler {
    pub(crate) fn new(queue: Arc<Queue>) -> Self {
        Self {
            queue,
            findings: Arc::default(),
            hints: HashHints::default(),
            scheme: None,
            unexplained_roots: 0,
            has_full_attention: false,
            credit: BURST_BLOCKS * SAMPLING,
            sampled: Recent::new(REMEMBERED_BLOCKS),
        }
    }

    pub(crate) fn set_hints(&mut self, hints: HashHints) {
        if hints != self.hints {
            let learned = self.save();
            hints.style.into_iter().for_each(|style| self.findings.lock().style = style);
            self.hints = hints;
            self.forget_process();
            learned.into_iter().for_each(|saved| self.restore(saved));
        }
    }

    /// The next one may have another seed.
    pub(crate) fn forget_process(&mut self) {
        self.findings.lock().report.verified_at_mismatch = None;
        (self.scheme, self.unexplained_roots) = (self.hints.given().map(Arc::new), 0);
    }

    pub(crate) fn scheme(&self) -> Option<&Arc<Scheme>> {
        self.scheme.as_ref()
    }

    pub(crate) fn style(&self) -> KeyStyle {
        self.findings.lock().style
    }

    /// Whether an unknown scheme may still be one of the candidates.
    pub(crate) fn may_be_guessed(&self) -> bool {
        self.unexplained_roots < 2
    }

    pub(crate) fn candidates(&self) -> Vec<Scheme> {
        self.hints.candidates(&self.queue.verification.seeds)
    }

    pub(crate) fn save(&self) -> Option<Scheme> {
        self.scheme.as_deref().filter(|scheme| scheme.unit.is_some()).cloned()
    }

    /// Takes a scheme that was borne out, unless the hints contradict it.
    pub(crate) fn restore(&mut self, saved: Scheme) {
        let mut scheme = self.hints.scheme(saved.algorithm, &saved.seed);
        let is_allowed = self.hints.algorithm.is_none_or(|given| given == saved.algorithm);
        if is_allowed && self.hints.given().is_none_or(|given| given == scheme) {
            scheme.unit = saved.unit.filter(|&unit| unit > 0);
            self.scheme = Some(Arc::new(scheme));
        }
    }

    pub(crate) fn report(&self) -> HashReport {
        let scheme = self.scheme.as_deref().map(Scheme::name);
        HashReport { scheme, ..self.findings.lock().report.clone() }
    }

    #[inline]
    pub(crate) fn observe(&mut self, stored: &Stored, is_on_gpu: bool, batch: BatchId) {
        if stored.parent.is_none() && is_on_gpu && self.scheme.as_ref().is_none_or(|it| it.unit.is_none()) {
            self.detect(stored);
        }
        if self.scheme.is_some()
            && ({ stored.extra_keys }.next().is_some() || !stored.lookahead.is_empty() || stored.old_layout)
        {
            self.findings.lock().has_shown_keys = true;
        }
        if stored.attention == Attention::Full && !std::mem::replace(&mut self.has_full_attention, true) {
            self.findings.lock().has_full_attention = true;
        }
        let blocks = match self.queue.verification.mode {
            VerifyMode::All => usize::MAX,
            VerifyMode::Sampled if self.scheme.is_some() && is_on_gpu => self.choose(stored),
            _ => 0,
        };
        if blocks > 0 {
            self.submit(stored, blocks, is_on_gpu, batch);
        }
    }

    /// Whether a scheme that has been borne out gives a prompt's first block another hash.
    pub(crate) fn contradicts(&self, root: &Stored) -> bool {
        let scheme = self.scheme.as_deref().filter(|scheme| scheme.unit.is_some());
        let misfits = |(scheme, first): (&Scheme, Sample)| detect(vec![scheme.clone()], &first).is_none();
        scheme.and_then(|scheme| Some((scheme, Sample::of(root, 1)?))).is_some_and(misfits)
    }

    #[cold]
    fn detect(&mut self, root: &Stored) {
        let is_due = self.unexplained_roots < EAGER_DETECTIONS
            || self.queue.verification.mode == VerifyMode::All
            || self.unexplained_roots.is_multiple_of(DETECTION_INTERVAL);
        let blocks = if root.is_dense() { 1 } else { DETECTION_TOKENS / root.block_size.max(1) as usize };
        let sample =
            is_due.then(|| Sample::of(root, blocks)).flatten().filter(|sample| !sample.hashes.is_empty());
        match sample.and_then(|sample| detect(self.candidates(), &sample)) {
            Some((scheme, style)) => {
                self.scheme = Some(Arc::new(scheme));
                style.into_iter().for_each(|style| self.findings.lock().style = style);
            }
            // Its path or name may be all that is missing.
            None if root.adapter != Adapter::None => {}
            None => self.unexplained_roots = self.unexplained_roots.wrapping_add(1),
        }
    }

    /// How many of a store's blocks to verify.
    #[inline]
    fn choose(&mut self, stored: &Stored) -> usize {
        let blocks = stored.tokens.len().checked_div(stored.block_size as usize).unwrap_or(0);
        self.credit = (self.credit + blocks).min(BURST_BLOCKS * SAMPLING);
        let taken = blocks.min((self.credit / SAMPLING).saturating_sub(OVERHEAD_BLOCKS));
        let least = if stored.is_dense() { blocks.min(SHORTEST_PART_BLOCKS) } else { blocks };
        if taken < least.max(1) || stored.parent.is_some_and(|parent| self.sampled.get(parent.0).is_none()) {
            return 0;
        }
        self.credit -= (taken + OVERHEAD_BLOCKS) * SAMPLING;
        // The first blocks are those that other prompts share, and the last is the next store's parent.
        let hashes = &stored.hashes[..taken.min(stored.hashes.len())];
        let kept = hashes.iter().take(REMEMBERED_BLOCKS / 2).chain(hashes.last());
        kept.for_each(|hash| self.sampled.insert(hash.0, ()));
        taken
    }

    fn submit(&mut self, stored: &Stored, blocks: usize, is_on_gpu: bool, batch: BatchId) {
        let mut left_out = stored.hashes.len().min(blocks);
        if let Some((scheme, sample)) =
            self.scheme.clone().and_then(|it| Some((it, Sample::of(stored, blocks)?)))
        {
            let taken = sample.hashes.len();
            if self.queue.offer(Job { sample, scheme, findings: self.findings.clone(), batch, is_on_gpu }) {
                left_out = left_out.saturating_sub(taken);
            }
        }
        if left_out > 0 {
            self.findings.lock().report.unverifiable += left_out as u64;
        }
    }
}
