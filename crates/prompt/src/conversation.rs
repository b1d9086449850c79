//! What engines make of a request's messages and tools before a template sees them.
//!
//! Templates print some of these objects whole, so the order of keys matters.

use serde_json::{Value, json};

use crate::chat::Object;
use crate::template::Template;
use crate::{Dialect, Reason, Shortfall};

/// Stands for the content of a message with media.
pub(crate) const MEDIA_MARK: &str = "\u{10fffd}media\u{10fffd}";
/// vLLM drops such a first line, which differs in each request.
pub(crate) const BILLING_HEADER: &str = "x-anthropic-billing-header";

fn given(object: &mut Object, key: &str) -> Option<Value> {
    object.shift_remove(key).filter(|value| !value.is_null())
}

fn function_of(owner: &mut Object, what: &str) -> Result<Object, Shortfall> {
    match given(owner, "function") {
        Some(Value::Object(function)) => Ok(function),
        _ => Err(Reason::Invalid.with(format!("an item of `{what}` has no `function`"))),
    }
}

pub(crate) fn tools(tools: Vec<Object>, dialect: Dialect) -> Result<Vec<Value>, Shortfall> {
    let tool = |mut tool| {
        let mut function = function_of(&mut tool, "tools")?;
        let deferred = given(&mut tool, "defer_loading");
        if dialect == Dialect::Vllm {
            let mut known = Object::new();
            known.extend(
                ["name", "description", "parameters"]
                    .map(|key| (key.into(), given(&mut function, key).into())),
            );
            known.extend(
                ["strict", "defer_loading"]
                    .into_iter()
                    .filter_map(|key| Some((key.into(), given(&mut function, key)?))),
            );
            function = known;
        }
        let mut tool = json!({"type": "function", "function": function});
        if let Some(deferred) = deferred {
            (tool["function"]["defer_loading"], tool["defer_loading"]) = (deferred.clone(), deferred);
        }
        Ok(tool)
    };
    tools.into_iter().map(tool).collect()
}

/// Also says whether any has media.
pub(crate) fn messages(
    given: Vec<Object>,
    template: &Template,
    dialect: Dialect,
) -> Result<(Vec<Value>, bool), Shortfall> {
    let calls = given.iter().filter_map(|message| message.get("tool_calls")?.as_array()).flatten();
    crate::json_values::check(
        calls.filter_map(|call| call["function"]["arguments"].as_str()).map(str::as_bytes),
    )?;
    let mut messages = Vec::with_capacity(given.len());
    let mut has_media = false;
    for (at, mut original) in given.into_iter().enumerate() {
        let Some(Value::String(role)) = original.swap_remove("role") else {
            return Err(Reason::Invalid.with(format!("`messages[{at}]` has no `role`")));
        };
        let content = original.swap_remove("content").unwrap_or_default();
        let is_list = content.is_array();
        let mut parts = text_parts(content, dialect).unwrap_or_else(|| {
            has_media = true;
            vec![(MEDIA_MARK.into(), Object::new())]
        });
        if role == "system" && dialect == Dialect::Vllm {
            parts.retain_mut(|(text, _)| strip_billing_header(text));
        }
        let content = match dialect {
            Dialect::Vllm if template.takes_parts && role == "tool" => join(parts, "\n"),
            Dialect::Vllm if !template.takes_parts => {
                join(parts.into_iter().filter(|(text, _)| !text.is_empty()), "\n")
            }
            Dialect::Sglang if !(template.takes_parts && is_list) => join(parts, " "),
            _ => parts
                .into_iter()
                .map(|(text, rest)| object([("type", "text".into()), ("text", text.into())], rest))
                .collect(),
        };
        let rest = other_fields(&role, original, dialect)?;
        messages.push(object([("role", role.into()), ("content", content)], rest));
    }
    if dialect == Dialect::Vllm
        && !template.knows_developers
        && messages.iter().any(|it| it["role"] == "developer")
    {
        merge_instructions(&mut messages);
    }
    Ok((messages, has_media))
}

fn object<const N: usize>(first: [(&str, Value); N], rest: Object) -> Value {
    first.into_iter().map(|(key, value)| (key.to_owned(), value)).chain(rest).collect()
}

fn join(parts: impl IntoIterator<Item = (String, Object)>, between: &str) -> Value {
    parts
        .into_iter()
        .map(|(text, _)| text)
        .reduce(|all, text| all + between + &text)
        .unwrap_or_default()
        .into()
}

/// Each text with its other fields. `None` if a part is anything else.
fn text_parts(content: Value, dialect: Dialect) -> Option<Vec<(String, Object)>> {
    let part = |part| {
        let Value::Object(mut part) = part else { return Some((part.as_str()?.to_owned(), Object::new())) };
        let key = match (given(&mut part, "type")?.as_str()?, dialect) {
            ("text" | "input_text" | "output_text", _) => "text",
            ("refusal", Dialect::Vllm) => "refusal",
            ("thinking", Dialect::Vllm) => "thinking",
            _ => return None,
        };
        let Value::String(text) = given(&mut part, key)? else { return None };
        Some((text, if dialect == Dialect::Vllm { part } else { Object::new() }))
    };
    match content {
        Value::Null => Some(Vec::new()),
        Value::String(text) => Some(vec![(text, Object::new())]),
        Value::Array(parts) => parts.into_iter().map(part).collect(),
        _ => None,
    }
}

/// Returns whether the part stays.
fn strip_billing_header(text: &mut String) -> bool {
    if !text.starts_with(BILLING_HEADER) {
        return true;
    }
    text.drain(..text.find('\n').map_or(text.len(), |end| end + 1));
    !text.is_empty()
}

fn other_fields(role: &str, mut original: Object, dialect: Dialect) -> Result<Object, Shortfall> {
    if original.is_empty() && role != "developer" {
        return Ok(original);
    }
    let mut take = |key| given(&mut original, key);
    let calls = match take("tool_calls") {
        Some(Value::Array(calls)) if !calls.is_empty() => {
            Some(calls.into_iter().map(|call| tool_call(call, dialect)).collect::<Result<_, _>>()?)
        }
        _ => None,
    };
    let reasoning = take("reasoning").filter(|_| dialect == Dialect::Vllm).or(take("reasoning_content"));
    let id = ("tool_call_id", take("tool_call_id"));
    let name = ("name", take("name"));
    let fields = match (dialect, role) {
        (Dialect::Sglang, _) => vec![id, name, ("reasoning_content", reasoning), ("tool_calls", calls)],
        (_, "assistant") => vec![
            ("tool_calls", calls),
            ("reasoning", reasoning.clone()),
            ("reasoning_content", reasoning),
            name,
        ],
        (_, "tool") => vec![id, name],
        (_, "developer") => vec![name, ("tools", Some(take("tools").into()))],
        _ => vec![name],
    };
    Ok(fields.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect())
}

fn tool_call(call: Value, dialect: Dialect) -> Result<Value, Shortfall> {
    let mut call = if let Value::Object(call) = call { call } else { Object::new() };
    let mut function = function_of(&mut call, "tool_calls")?;
    let arguments = match given(&mut function, "arguments") {
        Some(Value::String(text)) => crate::python_numbers::parse(&text).ok(),
        other => other,
    };
    let arguments = arguments.filter(Value::is_object).unwrap_or(json!({}));
    let name = given(&mut function, "name");
    let id = given(&mut call, "id");
    let _ = given(&mut call, "type");
    Ok(match dialect {
        Dialect::Vllm => {
            let function = json!({"arguments": arguments, "name": name});
            object([("id", id.into()), ("function", function), ("type", "function".into())], call)
        }
        Dialect::Sglang => {
            json!({"id": id, "index": call.get("index"), "type": "function", "function": {"name": name, "arguments": arguments}})
        }
    })
}

/// For a template without the role, a developer's messages join the system's in one, which comes first.
fn merge_instructions(messages: &mut Vec<Value>) {
    for message in messages.iter_mut().filter(|it| it["role"] == "developer").filter_map(Value::as_object_mut)
    {
        message["role"] = "system".into();
        message.shift_remove("tools");
    }
    if messages.iter().skip(1).any(|it| it["role"] == "system") {
        let text = |mut message: Value| {
            join(text_parts(message["content"].take(), Dialect::Vllm).unwrap_or_default(), "\n")
        };
        let texts: Vec<_> = messages.extract_if(.., |it| it["role"] == "system").map(text).collect();
        let texts: Vec<_> = texts.iter().filter_map(Value::as_str).filter(|text| !text.is_empty()).collect();
        messages.insert(0, json!({"role": "system", "content": texts.join("\n\n")}));
    }
}
