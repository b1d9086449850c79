//! Reading request bodies within limits.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Deref;

use axum::body::{Body, Bytes, HttpBody};
use http_body_util::BodyExt;
pub(crate) use kvatlas_wire::MAX_TOKENS;
use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use tokio::time::Instant;

use crate::error::{ApiError, Code};
use crate::memory::{Budget, Share};

/// Room for the longest ids, with white space between them.
pub(crate) const MAX_JSON_BYTES: usize = MAX_TOKENS * 16;

/// A parsed list takes many times the memory of its JSON.
const MAX_LIST_ITEMS: usize = 16_384;
/// A body that begins with a shorter piece is not given a spare buffer, which it might hold for long.
const LEAST_SPARE_BYTES: usize = 4 << 10;
const MOST_UNUSED_BYTES: usize = 64 << 10;
const MAX_SPARE_BUFFERS: usize = 4;
const MAX_SPARE_BYTES: usize = 2 << 20;

thread_local! {
    /// Fresh memory for a long prompt costs more in page faults than parsing it does.
    static SPARE_BUFFERS: RefCell<Vec<Vec<u8>>> = RefCell::default();
}

#[derive(Default)]
pub(crate) struct WholeBody {
    /// Most bodies arrive in one piece, which need not be copied.
    only_piece: Bytes,
    joined: Vec<u8>,
    share: Option<Share>,
}

impl Deref for WholeBody {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        if self.joined.is_empty() { &self.only_piece } else { &self.joined }
    }
}

impl From<Bytes> for WholeBody {
    fn from(only_piece: Bytes) -> Self {
        Self { only_piece, joined: Vec::new(), share: None }
    }
}

impl AsRef<[u8]> for WholeBody {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl WholeBody {
    /// Call it once the body is whole. A short one must not keep a long spare buffer while it waits.
    pub(crate) fn trim(&mut self) {
        if self.joined.capacity() > 2 * self.joined.len() + MOST_UNUSED_BYTES {
            let joined = self.joined.clone();
            let spare = std::mem::replace(&mut self.joined, joined);
            drop(Self { only_piece: Bytes::new(), joined: spare, share: None });
            self.share.iter_mut().for_each(|share| share.overdraw(self.joined.len()));
        }
    }

    pub(crate) fn take_share(&mut self) -> Option<Share> {
        self.trim();
        self.share.take()
    }

    pub(crate) async fn append(
        &mut self,
        memory: &Budget,
        data: &[u8],
        limit: usize,
    ) -> Result<(), ApiError> {
        let length = self.len() + data.len();
        if length > limit {
            return Err(too_large(limit));
        }
        if self.joined.capacity() == 0 && data.len() >= LEAST_SPARE_BYTES {
            self.joined = SPARE_BUFFERS.with_borrow_mut(Vec::pop).unwrap_or_default();
        }
        // It is charged for what it holds, so that announcing a length reserves nothing.
        let held = length.max(self.joined.capacity().min(MAX_SPARE_BYTES));
        self.share.get_or_insert_with(|| memory.empty_share()).resize(held).await?;
        self.joined.extend_from_slice(data);
        Ok(())
    }
}

impl Drop for WholeBody {
    fn drop(&mut self) {
        if (1..=MAX_SPARE_BYTES).contains(&self.joined.capacity()) {
            self.joined.clear();
            SPARE_BUFFERS.with_borrow_mut(|spare| {
                if spare.len() < MAX_SPARE_BUFFERS {
                    spare.push(std::mem::take(&mut self.joined));
                }
            });
        }
    }
}

/// A body that announces more than `limit` bytes is refused before any of it is read.
pub(crate) async fn read(memory: &Budget, mut body: Body, limit: usize) -> Result<WholeBody, ApiError> {
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large(limit));
    }
    let mut whole = WholeBody::default();
    let reading = async {
        while let Some(frame) = body.frame().await {
            let broken = |error| Code::InvalidRequest.with(format!("the body broke off: {error}"));
            let Ok(data) = frame.map_err(broken)?.into_data() else { continue };
            // It lies in the connection's own buffer.
            if whole.is_empty() && body.is_end_stream() && data.len() <= limit {
                whole = data.into();
                break;
            }
            whole.append(memory, &data, limit).await?;
        }
        Ok::<_, ApiError>(())
    };
    tokio::select! {
        biased;
        outcome = reading => outcome?,
        error = memory.upload_ended(Instant::now()) => return Err(error),
    }
    whole.trim();
    Ok(whole)
}

#[inline]
pub(crate) fn check_tokens(field: &str, count: usize) -> Result<(), ApiError> {
    if count > MAX_TOKENS {
        return Err(Code::TooLarge.with(format!("`{field}` has more than {MAX_TOKENS} tokens")));
    }
    Ok(())
}

fn too_large(limit: usize) -> ApiError {
    Code::TooLarge.with(format!("the body is longer than {limit} bytes"))
}

pub(crate) fn unreadable(error: serde_json::Error) -> ApiError {
    Code::InvalidRequest.with(format!("the body must be a JSON object: {error}"))
}

/// Parses a JSON object. An error names the field.
pub(crate) fn parse_object<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, ApiError> {
    // Serde would also take an array, as the fields in their order.
    if !json.trim_ascii_start().starts_with(b"{") {
        return Err(Code::InvalidRequest.with("the body must be a JSON object"));
    }
    serde_json::from_slice(json).map_err(|error| {
        // Tracking the path is slow, so it is done only once something is known to be wrong.
        let traced =
            serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_slice(json));
        match traced.err().map(|error| error.path().to_string()).filter(|path| path != "." && path != "?") {
            Some(path) => Code::InvalidRequest.with(format!("`{path}`: {error}")),
            None => Code::InvalidRequest.with(error),
        }
    })
}

/// An optional list that is refused as soon as it is too long.
pub(crate) fn bounded<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<Option<Vec<T>>, D::Error> {
    struct List<T>(PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
        type Value = Option<Vec<T>>;

        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("an array")
        }

        fn visit_unit<E>(self) -> Result<Self::Value, E> {
            Ok(None)
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
            let items = std::iter::from_fn(|| items.next_element().transpose());
            let list: Vec<T> = items.take(MAX_LIST_ITEMS + 1).collect::<Result<_, _>>()?;
            if list.len() > MAX_LIST_ITEMS {
                return Err(de::Error::custom(format!("it has more than {MAX_LIST_ITEMS} items")));
            }
            Ok(Some(list))
        }
    }

    from.deserialize_any(List(PhantomData))
}
