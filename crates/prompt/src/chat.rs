//! A conversation in the form of OpenAI's chats, into which engines turn those of their other routes.

use serde_json::{Map, Value, json};

pub(crate) type Object = Map<String, Value>;

#[derive(Default)]
pub(crate) struct Chat {
    pub(crate) messages: Vec<Object>,
    pub(crate) effort: Option<String>,
    /// The last message is to be continued, and not answered.
    pub(crate) continues: bool,
}

pub(crate) fn message<const N: usize>(role: &str, fields: [(&str, Value); N]) -> Object {
    [("role", role.into())].into_iter().chain(fields).map(|(key, value)| (key.to_owned(), value)).collect()
}

pub(crate) fn function_tool(function: Value) -> Object {
    Object::from_iter([("type".into(), "function".into()), ("function".into(), function)])
}

pub(crate) fn tool_call(id: Value, name: Value, arguments: Value) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

/// Null if `owner` is no object, or lacks the key.
pub(crate) fn take(owner: &mut Value, key: &str) -> Value {
    owner.get_mut(key).map(Value::take).unwrap_or_default()
}

/// Empty for anything but a list.
pub(crate) fn items(list: Value) -> Vec<Value> {
    if let Value::Array(items) = list { items } else { Vec::new() }
}
