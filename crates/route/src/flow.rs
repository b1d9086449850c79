//! Who a request is from.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The requests of one tenant in one priority class.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FlowKey {
    /// The higher goes first.
    pub priority: i32,
    /// Empty if there is none.
    pub tenant: Arc<str>,
}
