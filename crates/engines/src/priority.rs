//! How a client could put itself before others in an engine's own queue.

use kvatlas_wire::Members;
use serde_json::Value;

use crate::steering::{keys, without_zeros};
use crate::{Engine, Quirks};

const FIELD: &str = "priority";
const EXTENSION: &str = "nvext";
/// vLLM's, and those of the routers that may stand in a worker's place.
pub const HEADERS: [&str; 3] = ["x-vllm-priority", "x-dynamo-request-priority", "x-smg-priority"];

/// The request without its priorities, or `None` if they are absent or can only put it behind others.
pub fn screen<E>(members: &Members, engines: impl FnOnce() -> E) -> Option<Members>
where
    E: IntoIterator<Item = Option<Engine>>,
{
    let yields = || {
        let mut quirks = engines().into_iter().map(Quirks::of).peekable();
        members.get::<u32>(FIELD).is_some()
            && quirks.peek().is_some()
            && quirks.all(|it| it.lowest_priority_is_first)
    };
    let drops_field = members.raw(FIELD).is_some() && !yields();
    let extension = Vec::from_iter(without_hinted_priority(members).map(|it| (EXTENSION, it)));
    (drops_field || !extension.is_empty())
        .then(|| members.rewrite(|name| drops_field && name == FIELD, &extension))
}

/// Dynamo reads one in its extension.
fn without_hinted_priority(members: &Members) -> Option<Value> {
    members.raw(EXTENSION).filter(|json| may_be_in(json.as_bytes()))?;
    let mut extension = members.small(EXTENSION);
    // Too long to be read, so all of it goes.
    if extension.is_boolean() {
        return Some(Value::Null);
    }
    extension.get_mut("agent_hints")?.as_object_mut()?.shift_remove(FIELD).map(|_| extension)
}

/// For JSON that an engine may read although we cannot. A schema's property of that name is none.
pub fn may_be_in(bytes: &[u8]) -> bool {
    keys(&without_zeros(bytes)).any(|(key, value)| *key == *FIELD.as_bytes() && !value.starts_with(b"{"))
}
