//! What decides an engine's hits although its events do not show it.

use serde::{Deserialize, Serialize};

/// The default is an engine whose events say it all. The serde names are part of the capture format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Traits {
    pub is_sglang: bool,
    pub state_loss: StateLoss,
    pub drafter: Drafter,
    /// Some blocks that look plain may be an adapter's, or have a salt or media.
    pub hides_scopes: bool,
    /// It would announce a salted block as a plain one. `None` leaves that to the layout of its events.
    pub would_hide_salts: Option<bool>,
    /// What it announces as a clear of the GPU may have emptied its offload tiers too.
    pub clear_may_empty_tiers: bool,
    /// It has several ranks, and chooses among them itself.
    pub chooses_rank: bool,
}

/// Whether a hit needs state that can go with no event, as a sliding window's or Mamba's does in SGLang.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StateLoss {
    #[default]
    Announced,
    Silent,
    /// The engine was asked for its kind of model, and has not told it.
    Unknown,
}

/// An EAGLE or MTP drafter computes the last matched block again, unless blocks have lookahead tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Drafter {
    #[default]
    None,
    /// The engine speculates, and does not tell by which method.
    MayDropBlock,
    DropsBlock,
}
