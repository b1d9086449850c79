//! How the room in a pool's caches is divided among classes and tenants.

use std::collections::BTreeMap;

use hashbrown::HashMap;

use crate::FlowKey;

/// The tokens of live sessions.
#[derive(Debug, Default)]
pub(super) struct Shares {
    flows: HashMap<FlowKey, u64>,
    classes: BTreeMap<i32, Class>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Class {
    tokens: u64,
    tenants: u64,
}

impl Shares {
    pub(super) fn add(&mut self, flow: &FlowKey, tokens: u64) {
        let class = self.classes.entry(flow.priority).or_default();
        class.tokens += tokens;
        match self.flows.get_mut(flow) {
            Some(sum) => *sum += tokens,
            None => {
                self.flows.insert(flow.clone(), tokens);
                class.tenants += 1;
            }
        }
    }

    /// Whether others use room to which this flow has a better claim, for so many more tokens.
    /// A class has all that the higher ones leave, and its tenants have equal parts of that.
    pub(super) fn is_entitled(&self, flow: &FlowKey, tokens: u64, capacity: u64) -> bool {
        let own = self.flows.get(flow).copied();
        let tenants = self.classes.get(&flow.priority).map_or(0, |it| it.tenants) + u64::from(own.is_none());
        let has_other_flows = tenants > 1 || self.classes.range(..flow.priority).next().is_some();
        let higher: u64 = self
            .classes
            .range(flow.priority..)
            .filter(|it| *it.0 > flow.priority)
            .map(|it| it.1.tokens)
            .sum();
        has_other_flows && own.unwrap_or(0) + tokens <= capacity.saturating_sub(higher) / tenants
    }
}
