//! How much of a prompt each stream has cached.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use hashbrown::HashMap;
use kvatlas_events::EngineHash;
use kvatlas_index::{BlockKey, HolderId, Index, Prompt, Scratch};
use slab::Slab;
use thiserror::Error;

use crate::fleet::Model;
use crate::journal::Tap;
use crate::model_state::ModelState;
use crate::names::Names;
use crate::status::Status;
use crate::{Fleet, State, Stream, StreamId};

/// After a prompt of more blocks than this, the thread's buffers are given back.
const KEPT_BUFFER_BLOCKS: usize = 1 << 17;

thread_local! {
    static BUFFERS: RefCell<(Scratch, Vec<EngineHash>)> = RefCell::default();
}

/// Cached tokens, by the tier that they would come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hit {
    pub gpu: usize,
    pub cpu: usize,
    pub storage: usize,
}

impl Hit {
    /// What the engine would report as `cached_tokens`.
    pub fn total(self) -> usize {
        self.gpu + self.cpu + self.storage
    }

    /// Scores are sorted by it, the highest first.
    #[inline]
    pub fn merit(self) -> (usize, usize, usize) {
        (self.total(), self.gpu, self.cpu)
    }
}

/// One stream's hit.
#[derive(Clone, Copy, Debug)]
pub struct Score<'a> {
    pub stream: &'a Stream,
    /// The stream's, which can so be had without reading its memory.
    pub seat: u32,
    pub rank: u32,
    /// `Exact` or `Partial`.
    pub state: State,
    pub hit: Hit,
}

/// The answer for one prompt.
#[derive(Debug)]
pub struct Scores<'a> {
    /// Best first, without the zeros.
    pub rows: Vec<Score<'a>>,
    /// Hits that are probable but cannot be promised, where they exceed the score. Best first.
    pub likely: Vec<Score<'a>>,
    /// The base model, whichever name was given.
    pub model: &'a str,
    /// With the adapter that the name stood for.
    pub prompt: Prompt<'a>,
    streams: &'a Slab<Arc<Stream>>,
    /// By the journal's clock.
    began: u64,
}

impl Scores<'_> {
    /// The worker of each of the model's streams, whatever its score.
    pub fn workers(&self) -> impl Iterator<Item = &str> {
        self.streams.iter().map(|(_, stream)| stream.worker())
    }

    /// Whether some stream can tell what its worker holds. Otherwise no rows does not mean that nothing is cached.
    pub fn has_known_cache(&self) -> bool {
        self.streams.iter().any(|(_, it)| it.state().is_scored() || it.state() == State::Idle)
    }

    /// In a fleet with a journal, the streams that have been changing since scoring began.
    /// The score of each other one follows from its entries so far.
    pub fn changed_streams(&self) -> impl Iterator<Item = StreamId> {
        let changed = self.streams.iter().filter(|(_, it)| it.changed_at.load(Ordering::SeqCst) > self.began);
        changed.map(|(_, stream)| stream.id())
    }
}

#[derive(Clone, Debug, Error, PartialEq, Eq)]
pub enum ModelError {
    #[error(
        "no registered worker serves the model {0:?}; GET /v1/workers shows each one's model, or why it is unknown"
    )]
    Unknown(String),
    #[error(
        "the name {0:?} belongs to several models; give the base model as `model`, and any adapter as `lora_name`"
    )]
    Ambiguous(String),
    #[error("`model` names the adapter {0:?}, but `lora_name` names another")]
    TwoAdapters(String),
}

impl Fleet {
    /// Scores a prompt for a model, or for the base model of an adapter. No stream can be opened
    /// or closed while `read` runs, so it should be brief.
    pub fn score<T>(
        &self,
        model: &str,
        prompt: Prompt,
        read: impl FnOnce(Scores) -> T,
    ) -> Result<T, ModelError> {
        let began = self.tap.as_ref().map_or(0, Tap::now);
        let models = self.models.read();
        let (name, base, adapter) = resolve(&models, model, prompt.adapter)?;
        Ok(read(base.score(name, &Prompt { adapter, ..prompt }, began)))
    }

    /// The hits, and then the likely ones, of a prompt that goes on after the blocks of these keys.
    pub fn score_keys<T>(
        &self,
        model: &str,
        block_size: usize,
        keys: &[BlockKey],
        read: impl FnOnce(&[Score]) -> T,
    ) -> Result<T, ModelError> {
        let (models, mut found) = (self.models.read(), Found::default());
        let (_, base, _) = resolve(&models, model, None)?;
        for index in
            base.shared.indexes().iter().filter(|index| index.geometry().block_tokens() == block_size)
        {
            base.score_in(
                index,
                keys.len() * block_size + 1,
                Some(keys),
                |scratch| index.search_keys(keys, scratch),
                &mut found,
            );
        }
        base.keep_what_all_ranks_hold(&mut found);
        Ok(read(&[found.rows, found.likely].concat()))
    }

    /// A request with an `extra_key` and no salt is on its way, whose blocks SGLang announces as plain ones.
    pub fn expect_extra_key(&self, model: &str) {
        let models = self.models.read();
        let Ok((_, base, _)) = resolve(&models, model, None) else { return };
        base.streams.iter().for_each(|(_, stream)| stream.update(|inner| inner.ledger.expect_extra_key()));
    }

    /// The base models, by name.
    pub fn models(&self) -> Vec<String> {
        let mut models: Vec<_> = self.models.read().keys().cloned().collect();
        models.sort_unstable();
        models
    }

    /// The base model that a request's `model` stands for.
    pub fn base_model(&self, model: &str) -> Result<String, ModelError> {
        resolve(&self.models.read(), model, None).map(|(base, ..)| base.to_owned())
    }

    /// Each base model that goes by a name, with whether it is an adapter's there. The one whose own name it is comes
    /// first, and then those that have mentioned it of late.
    pub fn bases_of(&self, name: &str) -> Vec<(String, bool)> {
        let models = self.models.read();
        let kind = |(base, model): (&String, &Model)| {
            let ModelState { aliases, adapters, .. } = &*model.shared;
            let is_adapter = base != name && !aliases.contains(name);
            let is_old = || !aliases.is_recent(name) && !adapters.is_recent(name);
            (!is_adapter || adapters.contains(name))
                .then(|| (base != name, base != name && is_old(), is_adapter, base.clone()))
        };
        let mut bases: Vec<_> = models.iter().filter_map(kind).collect();
        bases.sort_unstable();
        bases.into_iter().map(|(_, _, is_adapter, base)| (base, is_adapter)).collect()
    }

    pub fn has_several_models(&self) -> bool {
        self.models.read().len() > 1
    }
}

#[inline]
fn resolve<'a>(
    models: &'a HashMap<String, Model>,
    model: &'a str,
    adapter: Option<&'a str>,
) -> Result<(&'a str, &'a Model, Option<&'a str>), ModelError> {
    if let Some(base) = models.get(model) {
        return Ok((model, base, adapter));
    }
    let bases = |knows: fn(&Names, &str) -> bool| {
        let mut bases = models
            .iter()
            .filter(|(_, it)| knows(&it.shared.aliases, model) || knows(&it.shared.adapters, model));
        (bases.next(), bases.next())
    };
    // An adapter may have moved from one base model to another.
    let recent = Some(bases(Names::is_recent)).filter(|(first, _)| first.is_some());
    match recent.unwrap_or_else(|| bases(Names::contains)) {
        (None, _) => Err(ModelError::Unknown(model.to_owned())),
        (Some(_), Some(_)) => Err(ModelError::Ambiguous(model.to_owned())),
        (Some((name, base)), None) if base.shared.aliases.contains(model) => Ok((name, base, adapter)),
        _ if adapter.is_some_and(|other| other != model) => Err(ModelError::TwoAdapters(model.to_owned())),
        (Some((name, base)), None) => Ok((name, base, Some(model))),
    }
}

#[derive(Default)]
struct Found<'a> {
    rows: Vec<Score<'a>>,
    likely: Vec<Score<'a>>,
    /// The streams that have all of the prompt's blocks, and no hit.
    recomputing: Vec<&'a Stream>,
}

impl<'a> Found<'a> {
    /// Takes the hit that a stream's blocks in the tree give.
    #[inline]
    fn add(&mut self, (stream, HolderId(seat)): (&'a Stream, HolderId), status: Status, hit: Hit) {
        if status.state.is_scored() && hit.total() > 0 {
            let score = Score { stream, seat, rank: status.rank, state: status.state, hit };
            if !status.is_only_likely {
                self.rows.push(score);
            } else if !status.goes_by_hash {
                self.likely.push(score);
            }
        }
    }
}

fn merit(row: &Score) -> impl Ord + use<> {
    Reverse(row.hit.merit())
}

fn keep_best_of_each_stream(rows: &mut Vec<Score>) {
    rows.sort_unstable_by_key(|row| (row.seat, merit(row)));
    rows.dedup_by_key(|row| row.seat);
}

impl Model {
    fn score<'a>(&'a self, model: &'a str, prompt: &Prompt<'a>, began: u64) -> Scores<'a> {
        let mut found = Found { rows: Vec::with_capacity(self.streams.len()), ..Found::default() };
        if prompt.salt.is_some() || !prompt.media.is_empty() {
            for (_, stream) in self.streams.iter().filter(|(_, it)| it.status.get().would_hide_scope) {
                stream.update(|inner| inner.ledger.expect_scope(prompt.salt.is_some()));
            }
        }
        if self.shared.rehashing.load(Ordering::Relaxed) > 0 {
            self.rehash(prompt, &mut found.rows);
        }
        let has_rehashed = !found.rows.is_empty();
        let (indexes, forms) = (self.shared.indexes(), prompt.media_forms());
        for index in &indexes {
            for &form in forms {
                self.score_in(
                    index,
                    prompt.tokens.len(),
                    None,
                    |scratch| index.search(prompt, form, scratch),
                    &mut found,
                );
            }
        }
        self.shared.aligned.review(prompt.tokens, &found.recomputing, &found.rows);
        if has_rehashed || indexes.len() * forms.len() > 1 {
            keep_best_of_each_stream(&mut found.rows);
        }
        self.keep_what_all_ranks_hold(&mut found);
        let Found { mut rows, mut likely, .. } = found;
        // Stable, so that ties keep the tree's order and the usual, nearly sorted list is quick.
        rows.sort_by_key(merit);
        keep_best_of_each_stream(&mut likely);
        likely.sort_by_key(merit);
        Scores { rows, likely, model, prompt: *prompt, streams: &self.streams, began }
    }

    #[inline]
    fn score_in<'a, Guard>(
        &'a self,
        index: &Index,
        prompt_tokens: usize,
        given_keys: Option<&[BlockKey]>,
        search: impl FnOnce(&mut Scratch) -> Guard,
        found: &mut Found<'a>,
    ) {
        let geometry = index.geometry();
        let (block_size, reusable) = (geometry.block_tokens(), geometry.reusable_blocks(prompt_tokens));
        let mut layered = Vec::new();
        BUFFERS.with_borrow_mut(|buffers| {
            let (scratch, hashes) = &mut *buffers;
            // A stream's state must not be newer than the blocks that it vouches for.
            let tree = search(scratch);
            for (holder, held) in scratch.matches() {
                let Some(stream) = self.streams.get(holder.0 as usize) else { continue };
                let status = self.statuses[holder.0 as usize].get();
                if status.layered {
                    layered.push((&**stream, held * block_size == prompt_tokens));
                } else {
                    let blocks = held.min(reusable).saturating_sub(status.drops_block.into());
                    if blocks == 0 && held * block_size == prompt_tokens {
                        found.recomputing.push(stream);
                    }
                    found.add((stream, holder), status, Hit { gpu: blocks * block_size, ..Hit::default() });
                }
            }
            // A writer takes its stream's lock before the tree's, so these wait until the tree is free.
            drop(tree);
            for (stream, holds_all) in layered.into_iter().filter(|(stream, _)| stream.state().is_scored()) {
                let inner = stream.inner.read();
                let status = stream.status.get();
                let (hit, likely) =
                    inner.ledger.hits(index, given_keys.unwrap_or(scratch.keys()), prompt_tokens, hashes);
                found.recomputing.extend((holds_all && hit.gpu == 0).then_some(stream));
                found.add((stream, stream.holder), status, hit);
                if likely.total() > hit.total() {
                    found.add((stream, stream.holder), Status { is_only_likely: true, ..status }, likely);
                }
            }
            if scratch.keys().len() > KEPT_BUFFER_BLOCKS {
                *buffers = Default::default();
            }
        });
    }

    /// Where a worker chooses the rank itself, what only some of its ranks hold is merely likely.
    #[inline]
    fn keep_what_all_ranks_hold<'a>(&'a self, Found { rows, likely, .. }: &mut Found<'a>) {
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
