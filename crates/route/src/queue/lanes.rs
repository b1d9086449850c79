//! The order of one pool's waiting requests.
//!
//! A lane has those that wait for the same thing, so only its first needs to be looked at.

use std::cmp::Reverse;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use hashbrown::{HashMap, HashSet};

use super::fairness::Fairness;
use super::{Hold, Reason, WaiterId};
use crate::FlowKey;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LaneId {
    pub(crate) reason: Reason,
    /// `None` for requests that any worker suits.
    pub(crate) seat: Option<usize>,
}

/// A request's place within its flow: its arrival, put off by its work.
pub(super) type Position = (Instant, WaiterId);

/// The least goes first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    priority: Reverse<i32>,
    /// The work that its flow has been given.
    served: u64,
    pub(super) position: Position,
    pub(super) flow: FlowKey,
}

#[derive(Debug, Default)]
struct Lane {
    /// Of each flow's first request. Their `served` may be too low, until they come first.
    firsts: BTreeSet<Rank>,
    flows: HashMap<FlowKey, (Rank, BTreeSet<Position>)>,
    /// By class.
    tokens: BTreeMap<i32, u64>,
    length: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Lanes {
    lanes: BTreeMap<LaneId, Lane>,
    fairness: Fairness,
}

impl Lane {
    /// Call it when a flow's requests or its share have changed.
    fn rerank(&mut self, flow: &FlowKey, served: u64) {
        let Some((rank, positions)) = self.flows.get_mut(flow) else { return };
        self.firsts.remove(rank);
        match positions.first() {
            Some(&position) => {
                (rank.served, rank.position) = (served, position);
                self.firsts.insert(rank.clone());
            }
            None => drop(self.flows.remove(flow)),
        }
    }
}

impl Lanes {
    pub(crate) fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    pub(crate) fn has(&self, reason: Reason, seat: Option<usize>) -> bool {
        self.lanes.contains_key(&LaneId { reason, seat })
    }

    /// The requests that wait for this reason, and their tokens.
    pub(crate) fn total(&self, reason: Reason) -> (usize, u64) {
        let lanes = self.lanes.iter().filter(|(id, _)| id.reason == reason);
        lanes.fold((0, 0), |(length, tokens), (_, lane)| {
            (length + lane.length, tokens + lane.tokens.values().sum::<u64>())
        })
    }

    /// What the requests that wait for this worker alone have to compute, in this class and above.
    #[inline]
    pub(crate) fn tokens_for(&self, seat: usize, priority: i32) -> u64 {
        let lane = self.lanes.get(&LaneId { reason: Reason::Prefill, seat: Some(seat) });
        lane.map_or(0, |lane| lane.tokens.range(priority..).map(|(_, tokens)| tokens).sum())
    }

    /// Whether a request waits for this worker whose flow has a better claim to it.
    pub(crate) fn has_flow_before(&self, flow: &FlowKey, seat: usize) -> bool {
        let own = (Reverse(flow.priority), self.fairness.start(flow));
        let first = |seat| self.lanes.get(&LaneId { reason: Reason::Prefill, seat })?.firsts.first();
        [None, Some(seat)]
            .into_iter()
            .filter_map(first)
            .any(|it| it.flow != *flow && (it.priority, it.served) < own)
    }

    pub(super) fn ids(&self) -> Vec<LaneId> {
        self.lanes.keys().copied().collect()
    }

    pub(super) fn insert(&mut self, hold: Hold, flow: &FlowKey, position: Position) {
        let served = self.fairness.start(flow);
        let lane = self.lanes.entry(hold.lane).or_default();
        let rank = || Rank { priority: Reverse(flow.priority), served, position, flow: flow.clone() };
        let (rank, positions) = lane.flows.entry(flow.clone()).or_insert_with(|| (rank(), BTreeSet::new()));
        positions.insert(position);
        let served = rank.served;
        *lane.tokens.entry(flow.priority).or_default() += u64::from(hold.tokens);
        lane.length += 1;
        lane.rerank(flow, served);
    }

    pub(super) fn remove(&mut self, hold: Hold, flow: &FlowKey, position: Position) {
        let Some(lane) = self.lanes.get_mut(&hold.lane) else { return };
        let Some((rank, positions)) = lane.flows.get_mut(flow) else { return };
        if positions.remove(&position) {
            let served = rank.served;
            if let Entry::Occupied(mut sum) = lane.tokens.entry(flow.priority) {
                *sum.get_mut() -= u64::from(hold.tokens);
                if *sum.get() == 0 {
                    sum.remove();
                }
            }
            lane.length -= 1;
            lane.rerank(flow, served);
        }
        if lane.length == 0 {
            self.lanes.remove(&hold.lane);
        }
    }

    pub(super) fn first(&mut self, id: LaneId) -> Option<Rank> {
        let lane = self.lanes.get_mut(&id)?;
        loop {
            let rank = lane.firsts.first()?.clone();
            match self.fairness.served(&rank.flow).filter(|&served| served > rank.served) {
                Some(served) => lane.rerank(&rank.flow, served),
                None => return Some(rank),
            }
        }
    }

    /// Counts work against a flow that has waited for it.
    pub(crate) fn charge(&mut self, flow: &FlowKey, tokens: u64) {
        self.fairness.charge(flow, tokens);
    }

    pub(crate) fn upkeep(&mut self) {
        if self.lanes.is_empty() {
            self.fairness = Fairness::default();
        }
        let waiting: HashSet<_> = self.lanes.values().flat_map(|lane| lane.flows.keys()).collect();
        self.fairness.upkeep(|flow| waiting.contains(flow));
    }
}
