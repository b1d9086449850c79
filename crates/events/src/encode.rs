//! Writing batches in the map layout of current vLLM.

use rmp::encode::{self, ByteBuf, ValueWriteError};

use crate::{Attention, EngineHash, Location};

/// Gathers the events of one batch.
#[derive(Debug, Default)]
pub struct BatchWriter {
    events: Output,
    count: u32,
}

/// What sets a block apart from another with the same tokens.
#[derive(Clone, Copy, Default)]
pub(crate) struct Scope<'a> {
    pub(crate) salt: Option<&'a str>,
    pub(crate) has_unnamed_adapter: bool,
}

impl BatchWriter {
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Adds a `BlockStored`. Without tokens it is a placeholder, as vLLM sends for offloaded blocks.
    pub fn stored(
        &mut self,
        parent: Option<EngineHash>,
        hashes: &[EngineHash],
        tokens: (&[u32], u32),
        place: (Location, Attention),
    ) {
        self.stored_in_scope(parent, hashes, tokens, place, Scope::default());
    }

    pub(crate) fn stored_in_scope(
        &mut self,
        parent: Option<EngineHash>,
        hashes: &[EngineHash],
        (tokens, block_size): (&[u32], u32),
        (location, attention): (Location, Attention),
        Scope { salt, has_unnamed_adapter }: Scope,
    ) {
        let out = self.begin(
            "BlockStored",
            5 + u32::from(salt.is_some()) + u32::from(has_unnamed_adapter),
            hashes,
            location,
        );
        if has_unnamed_adapter {
            out.text("lora_id").optional(Some(1));
        }
        if let Some(salt) = salt {
            out.text("cache_salt").text(salt);
        }
        out.text("parent_block_hash").optional(parent.map(|hash| hash.0));
        out.text("token_ids").list(tokens.iter().map(|&token| token.into()));
        out.text("block_size").optional(Some(block_size.into()));
        let (kind, window) = match attention {
            Attention::Unstated => (None, None),
            Attention::Full => (Some("full_attention"), None),
            Attention::Window(tokens) => (Some("sliding_window"), Some(tokens.into())),
            Attention::Mamba => (Some("mamba"), None),
            Attention::Other => (Some("unknown"), None),
        };
        out.text("kv_cache_spec_sliding_window").optional(window);
        out.text("kv_cache_spec_kind");
        match kind {
            Some(kind) => out.text(kind),
            None => out.optional(None),
        };
    }

    /// Adds a `BlockRemoved`.
    pub fn removed(&mut self, hashes: &[EngineHash], location: Location) {
        self.begin("BlockRemoved", 0, hashes, location);
    }

    /// Adds an `AllBlocksCleared`.
    pub fn cleared(&mut self) {
        self.count += 1;
        self.events.map(1).text("type").text("AllBlocksCleared");
    }

    /// Returns the payload.
    pub fn finish(self, timestamp: f64, rank: u32) -> Vec<u8> {
        let mut out = Output::default();
        out.array(3);
        let Ok(()) = encode::write_f64(&mut out.0, timestamp);
        out.array(self.count).0.as_mut_vec().extend(self.events.0.as_slice());
        out.optional(Some(rank.into()));
        out.0.into_vec()
    }

    fn begin(
        &mut self,
        kind: &str,
        more_fields: u32,
        hashes: &[EngineHash],
        location: Location,
    ) -> &mut Output {
        self.count += 1;
        let out = self.events.map(4 + more_fields).text("type").text(kind);
        out.text("block_hashes").list(hashes.iter().map(|hash| hash.0));
        out.text("medium").text(location.medium.unwrap_or("GPU"));
        out.text("group_idx").optional(Some(location.group.into()))
    }
}

/// Writing to memory cannot fail.
#[derive(Debug, Default)]
struct Output(ByteBuf);

impl Output {
    fn map(&mut self, entries: u32) -> &mut Self {
        let Ok(_) = encode::write_map_len(&mut self.0, entries);
        self
    }

    fn array(&mut self, items: u32) -> &mut Self {
        let Ok(_) = encode::write_array_len(&mut self.0, items);
        self
    }

    fn text(&mut self, text: &str) -> &mut Self {
        let Ok(()) = encode::write_str(&mut self.0, text);
        self
    }

    fn optional(&mut self, number: Option<u64>) -> &mut Self {
        let Ok(()) = match number {
            Some(number) => encode::write_uint(&mut self.0, number).map(drop),
            None => encode::write_nil(&mut self.0).map_err(ValueWriteError::InvalidMarkerWrite),
        };
        self
    }

    fn list(&mut self, numbers: impl ExactSizeIterator<Item = u64>) -> &mut Self {
        self.array(numbers.len() as u32);
        numbers.fold(self, |out, number| out.optional(Some(number)))
    }
}
