//! How a client could put itself before others in an engine's own queue.

use kvatlas_wire::Members;

use crate::steering::{keys, without_zeros};
use crate::{Engine, Quirks};

const FIELD: &str = "priority";
/// vLLM's, and those of the routers that may stand in a worker's place.
pub const HEADERS: [&str; 3] = ["x-vllm-priority", "x-dynamo-request-priority", "x-smg-priority"];

/// The request without its priority, or `None` if that is absent or can only put it behind others.
pub fn screen<E>(members: &Members, engines: impl FnOnce() -> E) -> Option<Members>
where
    E: IntoIterator<Item = Option<Engine>>,
{
    members.raw(FIELD)?;
    let mut quirks = engines().into_iter().map(Quirks::of).peekable();
    let yields = members.get::<u32>(FIELD).is_some()
        && quirks.peek().is_some()
        && quirks.all(|it| it.lowest_priority_is_first);
    (!yields).then(|| members.rewrite(|name| name == FIELD, &[]))
}

/// For JSON that an engine may read although we cannot. A schema's property of that name is none.
pub fn may_be_in(bytes: &[u8]) -> bool {
    keys(&without_zeros(bytes)).any(|(key, value)| *key == *FIELD.as_bytes() && !value.starts_with(b"{"))
}
