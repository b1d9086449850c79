//! A block pool that publishes its events.

use std::io;
use std::time::{SystemTime, UNIX_EPOCH};

use kvatlas_events::BatchWriter;
use kvatlas_stream::Publisher;

use crate::{BlockPool, Turn};

/// An engine without a model, on real ZMQ sockets.
pub struct Engine {
    pub pool: BlockPool,
    pub publisher: Publisher,
}

impl Engine {
    pub async fn start(pool: BlockPool) -> io::Result<Self> {
        Ok(Self { pool, publisher: Publisher::on_loopback().await? })
    }

    /// Runs a request, and returns its `cached_tokens`.
    pub fn serve(&mut self, turn: &Turn) -> usize {
        let (cached_tokens, mut events) = (self.pool.cached_tokens(&turn.prompt), BatchWriter::default());
        self.pool.admit(&[&turn.prompt[..], &turn.reply].concat(), &mut events);
        if !events.is_empty() {
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
            self.publisher.publish(&events.finish(now.as_secs_f64(), 0));
        }
        cached_tokens
    }
}
