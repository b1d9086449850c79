//! OpenAI's responses, as the chat that an engine makes of them.

use serde_json::{Value, json};

use crate::chat::{Chat, Object, function_tool, items, message, take, tool_call};
use crate::{Reason, Request, Shortfall};

/// The model is shown only functions, and custom tools as functions of one string.
pub(crate) fn tools(request: &Request) -> Result<Option<Vec<Object>>, Shortfall> {
    let Some(given) = request.objects("tools")?.filter(|it| !it.is_empty()) else {
        return Ok(None);
    };
    let mut functions = Vec::new();
    for mut tool in given.into_iter().map(Value::Object) {
        match take(&mut tool, "type").as_str() {
            Some("function") => functions.push(tool),
            Some("namespace") => {
                for mut inner in
                    items(take(&mut tool, "tools")).into_iter().filter(|it| it["type"] == "function")
                {
                    inner["name"] = full_name(&tool["name"], &inner["name"]);
                    functions.push(inner);
                }
            }
            Some("custom") => {
                let input =
                    json!({"type": "string", "description": "The freeform text payload for this tool."});
                let parameters = json!({"type": "object", "properties": {"input": input}, "required": ["input"], "additionalProperties": false});
                functions.push(json!({"name": tool["name"], "description": tool["description"], "parameters": parameters}));
            }
            _ => {}
        }
    }
    Ok(Some(functions.into_iter().map(function_tool).collect()))
}

fn full_name(namespace: &Value, name: &Value) -> Value {
    match (namespace.as_str(), name.as_str()) {
        (Some(namespace), Some(name)) if !namespace.is_empty() => format!("{namespace}__{name}").into(),
        _ => name.clone(),
    }
}

pub(crate) fn chat(request: &Request) -> Result<Chat, Shortfall> {
    let instructions = request.field::<String>("instructions")?.filter(|it| !it.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| message("system", [("content", text.into())])));
    let mut continues = false;
    match request.field("input")?.unwrap_or_default() {
        Value::Array(input) => {
            for item in input {
                continues = matches!(item["type"].as_str(), None | Some("message" | "reasoning"))
                    && matches!(item["status"].as_str(), Some("in_progress" | "incomplete"));
                add_item(item, &mut messages)?;
            }
        }
        text @ Value::String(_) => messages.push(message("user", [("content", text)])),
        _ => return Err(Reason::Invalid.with("`input` is neither a text nor a list")),
    }
    let effort = request.members.small("reasoning")["effort"].as_str().map(str::to_owned);
    Ok(Chat { messages, effort, continues })
}

fn add_item(mut item: Value, messages: &mut Vec<Object>) -> Result<(), Shortfall> {
    let first_text = |parts: Value| items(parts).first_mut().map(|part| take(part, "text"));
    match take(&mut item, "type").as_str().unwrap_or("message") {
        kind @ ("function_call" | "custom_tool_call") => {
            let arguments = match kind {
                "function_call" => take(&mut item, "arguments"),
                _ => json!({"input": item["input"].as_str().unwrap_or_default()}),
            };
            let call = tool_call(
                take(&mut item, "call_id"),
                full_name(&item["namespace"], &item["name"]),
                arguments,
            );
            match messages.last_mut().and_then(|last| last.get_mut("tool_calls")?.as_array_mut()) {
                Some(calls) => calls.push(call),
                None => add_to_reply("tool_calls", json!([call]), messages),
            }
        }
        "function_call_output" | "custom_tool_call_output" => {
            let fields =
                [("tool_call_id", take(&mut item, "call_id")), ("content", take(&mut item, "output"))];
            messages.push(message("tool", fields));
        }
        "reasoning" => {
            let text =
                first_text(take(&mut item, "content")).or_else(|| first_text(take(&mut item, "summary")));
            add_to_reply("reasoning_content", text.unwrap_or("".into()), messages);
        }
        "message" if item["role"] == "assistant" => {
            let content = take(&mut item, "content");
            let text = if content.is_string() { content } else { first_text(content).unwrap_or("".into()) };
            add_to_reply("content", text, messages);
        }
        "message" => messages.push(if let Value::Object(given) = item { given } else { Object::new() }),
        _ => return Err(Reason::Unsupported.with("an item of `input` of this `type` is left to the engine")),
    }
    Ok(())
}

/// The items of one reply make one message, which has each field once.
fn add_to_reply(field: &str, value: Value, messages: &mut Vec<Object>) {
    let is_open = |last: &&mut Object| {
        last.get("role").is_some_and(|it| it == "assistant") && !last.contains_key(field)
    };
    match messages.last_mut().filter(is_open) {
        Some(reply) => drop(reply.insert(field.into(), value)),
        None => messages.push(message("assistant", [(field, value)])),
    }
}
