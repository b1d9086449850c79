//! Finding the sessions among a capture's requests, and the users who go from one session to the next.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::time::Duration;

use hashbrown::HashMap;
use kvatlas_capture::{Outcome, Query};

use super::prefixes::{Block, Prefixes};
use super::{Request, Script};
use crate::arrival::{MAX_PROMPT_TOKENS, scoped_tokens};

/// Together they take about a gigabyte.
const MAX_BLOCKS: usize = 1 << 24;
const MAX_REQUESTS: usize = 1 << 21;
/// A client that runs one session after another begins the next within this time.
const HANDOVER: Duration = Duration::from_millis(250);

struct Recorded {
    request: Request,
    whole_blocks: usize,
    /// The turn that it goes on from, and whether it has all of that one's whole blocks.
    before: Option<(usize, bool)>,
    /// The worker with the best hit, and the blocks of that hit.
    holder: Option<(usize, usize)>,
    /// The end of that hit, if it is longer than what earlier prompts explain.
    unexplained: Option<Block>,
    is_served: bool,
    end: Option<Duration>,
}

pub struct ScriptBuilder {
    prefixes: Prefixes,
    all: Vec<Recorded>,
    /// The latest requests by their last block, and by the one before, since a template may rewrite a prompt's end.
    endings: HashMap<Block, usize>,
    /// For a request whose reply's length is not known.
    usual_output_tokens: usize,
}

impl ScriptBuilder {
    pub fn new(block_size: NonZeroU32, usual_output_tokens: u32) -> Self {
        Self {
            prefixes: Prefixes::new(block_size),
            all: Vec::new(),
            endings: HashMap::new(),
            usual_output_tokens: usual_output_tokens.min(MAX_PROMPT_TOKENS) as usize,
        }
    }

    /// `best` is the worker that had the best score, with that score. Returns the request's number, or `None` if there
    /// is no room for more.
    pub fn add(&mut self, query: Query, time: Duration, best: Option<(usize, usize)>) -> Option<usize> {
        if self.prefixes.blocks() >= MAX_BLOCKS || self.all.len() >= MAX_REQUESTS {
            return None;
        }
        let (number, tokens) = (self.all.len(), scoped_tokens(query));
        let (path, known) = self.prefixes.add(&tokens);
        let before = path[..known].last().and_then(|block| self.endings.remove(block));
        self.endings.extend(path.iter().rev().take(2).map(|&block| (block, number)));
        let size = self.prefixes.block_size.get() as usize;
        let holder = best.map(|(worker, tokens)| (worker, (tokens / size).min(path.len())));
        self.all.push(Recorded {
            request: Request {
                last_block: path.last().copied(),
                prompt_tokens: tokens.len(),
                output_tokens: self.usual_output_tokens,
                goes_on_to: None,
                time,
                is_first: true,
                next: None,
            },
            whole_blocks: path.len(),
            before: before.map(|before| (before, known >= self.all[before].whole_blocks)),
            holder,
            unexplained: holder.filter(|it| it.1 > known && before.is_none()).map(|it| path[it.1 - 1]),
            is_served: true,
            end: None,
        });
        Some(number)
    }

    /// `time` is when it was recorded, which is the request's end.
    pub fn end(&mut self, number: usize, outcome: &Outcome, time: Duration) {
        let Recorded { request, is_served, end, .. } = &mut self.all[number];
        let bounded = |tokens: usize| tokens.min(MAX_PROMPT_TOKENS as usize);
        let wait = Duration::try_from_secs_f64(outcome.wait_seconds).unwrap_or_default();
        request.time = request.time.saturating_sub(wait);
        request.prompt_tokens = request.prompt_tokens.max(outcome.lengths.prompt_tokens.map_or(0, bounded));
        request.output_tokens = outcome.lengths.output_tokens.map_or(request.output_tokens, bounded);
        (*is_served, *end) = (outcome.is_served, Some(time));
    }

    pub fn finish(mut self) -> Script {
        self.prefixes.close();
        self.drop_failures();
        let are_replies_kept = self.are_replies_kept();
        for number in 0..self.all.len() {
            let Some((before, extends)) = self.all[number].before else { continue };
            if self.link(before, number) && extends && are_replies_kept {
                self.all[before].request.goes_on_to = self.all[number].request.last_block;
            }
        }
        self.link_sessions();
        let warm = self.all.iter().filter_map(|it| Some((it.holder?.0, it.unexplained?))).collect();
        let start = self.all.iter().map(|it| it.request.time).min().unwrap_or_default();
        let requests = self.all.into_iter().map(|it| Request { time: it.request.time - start, ..it.request });
        Script { prefixes: self.prefixes, requests: requests.collect(), warm, load: 1.0, hot_prefix: None }
    }

    /// A request that was tried again goes on from what its failed attempt did.
    fn drop_failures(&mut self) {
        let mut kept = Vec::new();
        // For each request, the kept one that stands for it, and whether it is that one itself.
        let mut places = Vec::<Option<(usize, bool)>>::new();
        for mut it in std::mem::take(&mut self.all) {
            it.before =
                it.before.and_then(|(before, extends)| places[before].map(|to| (to.0, to.1 && extends)));
            places.push(if it.is_served { Some((kept.len(), true)) } else { it.before });
            kept.extend(it.is_served.then_some(it));
        }
        self.all = kept;
    }

    /// Whether next turns hit their replies. They do not where a template or a client writes a reply anew.
    fn are_replies_kept(&self) -> bool {
        let size = self.prefixes.block_size.get() as usize;
        let verdict = |it: &Recorded| {
            let before = &self.all[it.before?.0];
            let with_reply =
                (before.request.prompt_tokens + before.request.output_tokens).saturating_sub(1) / size;
            let hit = it.holder?.1;
            (with_reply > before.whole_blocks && hit >= before.whole_blocks)
                .then_some(hit > before.whole_blocks)
        };
        self.all.iter().filter_map(verdict).map(|is_kept| if is_kept { 1 } else { -1 }).sum::<i64>() >= 0
    }

    /// Has a request follow another, unless that had not ended by then or has a follower already.
    fn link(&mut self, before: usize, number: usize) -> bool {
        let pause = self.all[before].end.and_then(|end| self.all[number].request.time.checked_sub(end));
        let Some(pause) = pause.filter(|_| self.all[before].request.next.is_none()) else { return false };
        self.all[before].request.next = Some((number, pause));
        self.all[number].request.is_first = false;
        true
    }

    /// Where sessions begin right after others end, far more often than by chance, a fixed number of users run them.
    fn link_sessions(&mut self) {
        let is_last =
            |(number, it): (usize, &Recorded)| Some((it.end.filter(|_| it.request.next.is_none())?, number));
        let mut endings: BTreeSet<_> = self.all.iter().enumerate().filter_map(is_last).collect();
        let (Some(&(first, _)), Some(&(last, _))) = (endings.first(), endings.last()) else { return };
        let endings_per_handover =
            endings.len() as f64 * HANDOVER.div_duration_f64((last - first).max(HANDOVER));
        let by_chance = 1.0 - (-endings_per_handover).exp();
        let later =
            self.all.iter().enumerate().filter(|(_, it)| it.request.is_first && it.request.time >= first);
        let take_ending = |(number, it): (usize, &Recorded)| {
            let time = it.request.time;
            let nearby = (time.saturating_sub(HANDOVER), 0)..=(time, usize::MAX);
            let ending = endings.range(nearby).rfind(|(_, before)| *before < number).copied()?;
            endings.remove(&ending);
            Some((ending.1, number))
        };
        let pairs: Vec<_> = later.clone().filter_map(take_ending).collect();
        if pairs.len() as f64 > later.count() as f64 * (1.0 + by_chance) / 2.0 {
            for (before, number) in pairs {
                self.link(before, number);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use kvatlas_capture::Lengths;

    use super::*;

    /// Each turn has its session, its blocks of 4 tokens, its times, and its hit in tokens or `None` if it failed.
    fn script(turns: &[(u32, u32, f64, f64, Option<usize>)]) -> Script {
        let mut builder = ScriptBuilder::new(NonZeroU32::new(4).unwrap(), 0);
        for &(session, blocks, begins, ends, hit) in turns {
            let query = Query {
                token_ids: (0..=4 * blocks).map(|at| 1000 * session + at).collect(),
                ..Query::default()
            };
            let number = builder.add(query, Duration::from_secs_f64(begins), hit.map(|it| (1, it))).unwrap();
            let outcome = Outcome {
                lease: 0,
                is_served: hit.is_some(),
                lengths: Lengths { output_tokens: Some(8), ..Lengths::default() },
                wait_seconds: 0.0,
                first_token_seconds: None,
                end_seconds: ends - begins,
            };
            builder.end(number, &outcome, Duration::from_secs_f64(ends));
        }
        builder.finish()
    }

    fn links(script: &Script) -> Vec<Option<(usize, u128)>> {
        (0..script.requests())
            .map(|it| script.next(it).map(|(next, pause)| (next, pause.as_millis())))
            .collect()
    }

    #[test]
    fn a_turn_follows_the_one_that_it_extends_also_after_a_failed_attempt() {
        let turns = [
            (1, 3, 0.0, 1.0, Some(0)),
            (2, 3, 0.5, 9.0, Some(0)),
            (1, 8, 2.0, 2.5, None),
            (1, 8, 3.0, 4.0, Some(20)),
        ];
        assert_eq!(links(&script(&turns)), [Some((2, 2000)), None, None]);
        let overlapping = [(1, 3, 0.0, 5.0, Some(0)), (1, 8, 2.0, 6.0, Some(12))];
        assert_eq!(script(&overlapping).followers(), 0);
    }

    #[test]
    fn a_reply_is_part_of_the_next_prompt_only_if_the_scores_show_it() {
        for (hit, is_kept) in [(20, true), (12, false)] {
            let script = script(&[(1, 3, 0.0, 1.0, Some(0)), (1, 8, 2.0, 3.0, Some(hit))]);
            let [first, second] = [0, 1].map(|number| script.arrival(number, Duration::ZERO));
            assert_eq!((first.tokens.len(), second.tokens.len()), (13, 33));
            assert!(second.tokens.starts_with(&first.tokens[..12]));
            assert_eq!(second.tokens.starts_with(&[first.tokens, first.reply].concat()), is_kept);
        }
    }

    #[test]
    fn sessions_follow_each_other_only_where_they_did_so_at_once() {
        let with_gap = |gap: f64| {
            let session = |it: u32| (it, 3, f64::from(it) * 10.0, f64::from(it + 1) * 10.0 - gap, Some(0));
            script(&Vec::from_iter((0..5).map(session))).followers()
        };
        assert_eq!([with_gap(0.01), with_gap(3.0)], [4, 0]);
    }

    #[test]
    fn a_hit_that_no_earlier_request_explains_was_there_at_the_start() {
        let script = script(&[(1, 5, 0.0, 1.0, Some(8)), (1, 9, 2.0, 3.0, Some(28))]);
        let first = script.arrival(0, Duration::ZERO).tokens;
        assert_eq!(Vec::from_iter(script.warm_prefixes()), [(1, first[..8].to_vec())]);
    }
}
