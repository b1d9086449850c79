//! The one budget for all that requests and their answers hold in memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::gauge::ConstGauge;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use crate::error::{ApiError, Code};

pub(crate) const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// What an open request takes besides its body: its state, and the buffers of its connections.
pub(crate) const REQUEST_BYTES: usize = 64 << 10;
/// The most of a body that a connection of the proxy keeps in its buffer.
pub(crate) const READ_BUFFER_BYTES: usize = 128 << 10;
/// An upload that is older gives way when the budget is spent.
const UPLOAD_GRACE: Duration = Duration::from_secs(2);
/// For those uploads to go.
const ROOM_PATIENCE: Duration = Duration::from_millis(50);
/// Larger shares leave an eighth of the budget to the others.
const SMALL_SHARE_BYTES: usize = 256 << 10;

#[derive(Clone, Debug)]
pub(crate) struct Budget(Arc<Account>);

#[derive(Debug)]
struct Account {
    limit: usize,
    used: AtomicUsize,
    spent: Notify,
}

/// Its bytes go back to the budget when it is dropped.
pub(crate) struct Share {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Self {
        Self(Arc::new(Account { limit, used: 0.into(), spent: Notify::new() }))
    }

    pub(crate) fn empty_share(&self) -> Share {
        Share { budget: self.clone(), bytes: 0 }
    }

    pub(crate) async fn take(&self, bytes: usize) -> Result<Share, ApiError> {
        let mut share = self.empty_share();
        share.resize(bytes).await.map(|()| share)
    }

    /// Ready when an upload that `began` then is to be given up.
    pub(crate) async fn upload_ended(&self, began: Instant) -> ApiError {
        sleep_until(began + UPLOAD_GRACE).await;
        match timeout_at(began + BODY_TIMEOUT, self.0.spent.notified()).await {
            Ok(()) => Code::Overloaded.with("the body is slow to arrive, and other requests need its memory"),
            Err(_) => Code::BodyTimeout.with(format!("the body did not arrive within {BODY_TIMEOUT:?}")),
        }
    }
}

impl Collector for Budget {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        for (name, help, bytes) in [
            ("request_bytes", "What requests and their answers hold", self.0.used.load(Ordering::Relaxed)),
            ("request_limit_bytes", "The most that they may hold", self.0.limit),
        ] {
            let gauge = ConstGauge::new(bytes as u64);
            gauge.encode(encoder.encode_descriptor(name, help, None, gauge.metric_type())?)?;
        }
        Ok(())
    }
}

impl Share {
    /// Returns whether there was room.
    pub(crate) fn try_resize(&mut self, bytes: usize) -> bool {
        let Account { limit, used, .. } = &*self.budget.0;
        let limit = if bytes > SMALL_SHARE_BYTES { limit - limit / 8 } else { *limit };
        let after = |used: usize| Some(used - self.bytes + bytes).filter(|&after| after <= limit.max(used));
        let has_room =
            bytes == self.bytes || used.try_update(Ordering::Relaxed, Ordering::Relaxed, after).is_ok();
        if has_room {
            self.bytes = bytes;
        }
        has_room
    }

    /// For what is held anyway. Others are then refused for longer.
    pub(crate) fn overdraw(&mut self, bytes: usize) {
        self.budget.0.used.fetch_add(bytes, Ordering::Relaxed);
        self.budget.0.used.fetch_sub(std::mem::replace(&mut self.bytes, bytes), Ordering::Relaxed);
    }

    pub(crate) async fn resize(&mut self, bytes: usize) -> Result<(), ApiError> {
        if !self.try_resize(bytes) {
            self.budget.0.spent.notify_waiters();
            Box::pin(sleep(ROOM_PATIENCE)).await;
            if !self.try_resize(bytes) {
                return Err(Code::Overloaded.with("the requests under way take all of --request-memory"));
            }
        }
        Ok(())
    }

    /// The share then lasts for as long as any part of these bytes does.
    pub(crate) fn attach(self, bytes: Bytes) -> Bytes {
        struct Counted {
            bytes: Bytes,
            _share: Share,
        }

        impl AsRef<[u8]> for Counted {
            fn as_ref(&self) -> &[u8] {
                &self.bytes
            }
        }

        Bytes::from_owner(Counted { bytes, _share: self })
    }

    /// Moves up to so many bytes to a share of their own.
    pub(crate) fn split(&mut self, bytes: usize) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { budget: self.budget.clone(), bytes }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.0.used.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
