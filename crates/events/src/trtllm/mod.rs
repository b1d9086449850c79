//! TensorRT-LLM's JSON events, rewritten as the batches that other engines publish.
//!
//! Its ids become sequence numbers that have a gap, or start again, where the ids do.

mod hash;
mod json;
mod window;

use std::collections::BTreeMap;

use self::json::Envelope;
use self::window::Window;
use crate::{BatchWriter, MAX_RANKS};

/// An index tracks fewer, and scores zero if there are more.
const MAX_WINDOWS: usize = 128;

#[derive(Default)]
struct Rank {
    next_id: u64,
    next_seq: u64,
    /// The largest comes first.
    windows: Vec<Window>,
    batch: BatchWriter,
    has_news: bool,
}

pub struct Translated {
    pub rank: u32,
    pub seq: u64,
    pub payload: Vec<u8>,
}

#[derive(Default)]
pub struct TrtllmTranslator {
    /// Events do not state it. If it is not given, it is learned from a block that is not a store's last.
    pub block_size: Option<usize>,
    ranks: BTreeMap<u32, Rank>,
}

impl TrtllmTranslator {
    /// Takes one answer of `POST /kv_cache_events`, at a time in seconds that never goes back.
    pub fn translate(&mut self, json: &[u8], time: f64) -> Result<Vec<Translated>, serde_json::Error> {
        let mut out = Vec::new();
        for event in serde_json::from_slice::<Vec<Envelope>>(json)? {
            let number @ ..MAX_RANKS = event.attention_dp_rank.unwrap_or(0) else { continue };
            let rank = self.ranks.entry(number).or_default();
            let data = serde_json::from_str(event.data.get()).ok();
            if event.event_id != rank.next_id || data.is_none() {
                out.extend(rank.flush(number, time));
                if event.event_id < rank.next_id {
                    *rank = Rank::default();
                }
                rank.windows.iter_mut().for_each(Window::forget);
                rank.next_seq += u64::from(event.event_id != rank.next_id || data.is_none());
            }
            rank.next_id = event.event_id.saturating_add(1);
            // A reader may join at any batch, and must know what else a hit needs.
            if !std::mem::replace(&mut rank.has_news, true) {
                rank.windows.iter().skip(1).for_each(|window| window.declare(&mut rank.batch));
            }
            if let Some((data, at)) = data.and_then(|data| Some((data, rank.window_of(&event)?))) {
                rank.windows[at].apply(data, &mut self.block_size, &mut rank.batch);
            }
        }
        out.extend(self.ranks.iter_mut().filter_map(|(&number, rank)| rank.flush(number, time)));
        Ok(out)
    }
}

impl Rank {
    fn flush(&mut self, rank: u32, time: f64) -> Option<Translated> {
        std::mem::take(&mut self.has_news).then(|| {
            self.next_seq += 1;
            Translated {
                rank,
                seq: self.next_seq - 1,
                payload: std::mem::take(&mut self.batch).finish(time, rank),
            }
        })
    }

    /// Its place in `windows`, where it is added if it is new.
    fn window_of(&mut self, event: &Envelope) -> Option<usize> {
        let size = event.window_size.unwrap_or(0);
        let layer_group = event.layer_group_id;
        let last = self.windows.len();
        let known = self.windows.iter().position(|it| (it.size, it.layer_group) == (size, layer_group));
        if known.is_some() || last == MAX_WINDOWS {
            return known;
        }
        self.windows.push(Window::new(size, layer_group));
        let is_largest = last == 0 || size > self.windows[0].size;
        if is_largest {
            self.windows.swap(0, last);
        }
        if let [largest, .., other] = &mut self.windows[..] {
            other.rank_below(largest.size, last as u32, &mut self.batch);
            other.declare(&mut self.batch);
        }
        Some(if is_largest { 0 } else { last })
    }
}
