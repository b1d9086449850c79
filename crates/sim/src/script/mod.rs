//! A capture's requests, to be sent again by users who wait for their answers and pause as they did.

mod builder;
mod prefixes;

use std::time::Duration;

pub use self::builder::ScriptBuilder;
use self::prefixes::{Block, Prefixes};
use crate::arrival::make_up;
use crate::{Arrival, HotPrefix};

const MOST_RUNS: usize = 16;
const REQUESTS_IN_ALL_RUNS: usize = 1 << 14;
const TOKENS_IN_ALL_RUNS: usize = 1 << 27;

struct Request {
    /// Of the tokens that were known.
    last_block: Option<Block>,
    prompt_tokens: usize,
    output_tokens: usize,
    /// The last block of its session's next prompt, if that goes on with its reply.
    goes_on_to: Option<Block>,
    /// As recorded.
    time: Duration,
    /// It is sent at its time, and not after another's answer.
    is_first: bool,
    /// Its user's next request, and the pause between this one's end and that.
    next: Option<(usize, Duration)>,
}

pub struct Script {
    prefixes: Prefixes,
    /// In the order of their decisions.
    requests: Vec<Request>,
    /// What the workers held before the first request: the worker's number, and the prefix.
    warm: Vec<(usize, Block)>,
    /// Times and pauses are divided by it.
    pub load: f64,
    pub hot_prefix: Option<HotPrefix>,
}

impl Script {
    pub fn requests(&self) -> usize {
        self.requests.len()
    }

    /// How many of them are sent only after another's answer.
    pub fn followers(&self) -> usize {
        self.requests.iter().filter(|it| !it.is_first).count()
    }

    /// How often it is to be simulated. When caches thrash, one run of a short capture depends much on chance.
    pub(crate) fn runs(&self) -> usize {
        let tokens: usize = self.requests.iter().map(|it| it.prompt_tokens).sum();
        (REQUESTS_IN_ALL_RUNS / self.requests().max(1))
            .min(TOKENS_IN_ALL_RUNS / tokens.max(1))
            .clamp(1, MOST_RUNS)
    }

    /// At their recorded times.
    pub fn arrivals(&self) -> impl Iterator<Item = Arrival> {
        self.requests.iter().enumerate().map(|(number, it)| self.arrival(number, it.time))
    }

    /// Those that are needed first come last, so that they are evicted last.
    pub(crate) fn warm_prefixes(&self) -> impl Iterator<Item = (usize, Vec<u32>)> {
        self.warm.iter().rev().map(|&(worker, block)| (worker, self.prefixes.tokens(Some(block))))
    }

    /// The requests that wait for no other, with their times.
    pub(crate) fn beginnings(&self) -> impl Iterator<Item = (usize, Duration)> {
        let first = self.requests.iter().enumerate().filter(|(_, it)| it.is_first);
        first.map(|(number, it)| (number, it.time.div_f64(self.load)))
    }

    pub(crate) fn next(&self, number: usize) -> Option<(usize, Duration)> {
        self.requests[number].next.map(|(next, pause)| (next, pause.div_f64(self.load)))
    }

    pub(crate) fn arrival(&self, number: usize, time: Duration) -> Arrival {
        let Request { last_block, prompt_tokens, output_tokens, goes_on_to, .. } = self.requests[number];
        let mut tokens = self.prefixes.tokens(goes_on_to.or(last_block));
        let known = tokens.len().min(prompt_tokens + output_tokens);
        tokens.resize(prompt_tokens + output_tokens, 0);
        make_up(&mut tokens[known..], !(number as u64));
        let reply = tokens.split_off(prompt_tokens);
        let mut arrival = Arrival { time, tokens, reply, session: None };
        self.hot_prefix.iter().for_each(|hot| hot.apply(&mut arrival));
        arrival
    }
}
