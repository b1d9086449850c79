//! SGLang: both legs at once, which meet in a room at the prefill worker's bootstrap port.

use kvatlas_wire::{Failure, Fault};
use serde_json::Value;

use crate::HttpUrl;
use crate::transfer::{HandOver, Opening, Pair, Transfer};

const DEFAULT_PORT: u64 = 8998;

pub(super) struct Bootstrap;

impl Transfer for Bootstrap {
    fn open(&self, pair: &Pair) -> Result<Opening, Failure> {
        let url: HttpUrl = pair.prefill_url.parse().map_err(|error| Fault::Failed.with(error))?;
        // A batch takes the rooms after this one too.
        let room = pair.id as u64 >> 2;
        let leg = |rank_field| {
            let mut set = vec![
                ("bootstrap_host", url.host().into()),
                ("bootstrap_port", pair.prefill.bootstrap_port.unwrap_or(DEFAULT_PORT).into()),
                ("bootstrap_room", room.into()),
            ];
            set.extend(pair.prefill_rank.map(|rank| (rank_field, rank.into())));
            pair.with(&[], &set)
        };
        Ok(Opening { prefill: leg("routed_dp_rank"), decode: Some(leg("disagg_prefill_dp_rank")) })
    }

    fn hand_over(&self, _: &Pair, _: Value) -> Result<HandOver, Failure> {
        Err(Fault::Failed.with("SGLang's legs cannot be sent in turn"))
    }
}
