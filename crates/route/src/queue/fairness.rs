//! The work that each tenant has been given while requests wait: start-time fair queueing within each class.

use hashbrown::HashMap;

use crate::FlowKey;

/// Past this, the flows without a waiting request are forgotten.
const MAX_FLOWS: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct Fairness {
    served: HashMap<FlowKey, u64>,
    /// By class: what the flow had been given whose request went last. A flow that was idle starts from here.
    clocks: HashMap<i32, u64>,
}

impl Fairness {
    /// For a flow that has been waiting.
    pub(super) fn served(&self, flow: &FlowKey) -> Option<u64> {
        self.served.get(flow).copied()
    }

    /// For a flow that begins to wait.
    pub(super) fn start(&self, flow: &FlowKey) -> u64 {
        self.served(flow).max(self.clocks.get(&flow.priority).copied()).unwrap_or(0)
    }

    pub(super) fn charge(&mut self, flow: &FlowKey, tokens: u64) {
        let start = self.start(flow);
        self.clocks.insert(flow.priority, start);
        self.served.insert(flow.clone(), start + tokens);
    }

    pub(super) fn upkeep(&mut self, is_waiting: impl Fn(&FlowKey) -> bool) {
        let has_room = self.served.len().max(self.clocks.len()) <= MAX_FLOWS;
        let is_ahead =
            |flow: &FlowKey, served| self.clocks.get(&flow.priority).is_some_and(|&it| served > it);
        self.served.retain(|flow, served| is_waiting(flow) || (has_room && is_ahead(flow, *served)));
        if !has_room {
            self.clocks = self.served.keys().map(|it| (it.priority, self.clocks[&it.priority])).collect();
        }
    }
}
