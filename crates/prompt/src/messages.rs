//! Anthropic's messages, as the chat that an engine makes of them.

use serde_json::{Value, json};

use crate::chat::{Chat, Object, function_tool, items, message, take, tool_call};
use crate::conversation::BILLING_HEADER;
use crate::{Dialect, Reason, Request, Shortfall};

pub(crate) fn tools(request: &Request) -> Result<Option<Vec<Object>>, Shortfall> {
    let convert = |mut tool: Value| {
        let mut schema = take(&mut tool, "input_schema");
        if let Some(schema) = schema.as_object_mut() {
            schema.entry("type").or_insert("object".into());
        }
        let mut function =
            json!({"name": tool["name"], "description": tool["description"], "parameters": schema});
        for key in ["strict", "defer_loading"].into_iter().filter(|&key| !tool[key].is_null()) {
            function[key] = tool[key].clone();
        }
        function_tool(function)
    };
    Ok(request.objects("tools")?.map(|tools| tools.into_iter().map(Value::Object).map(convert).collect()))
}

pub(crate) fn chat(request: &Request, takes_late_system: impl Fn() -> bool) -> Result<Chat, Shortfall> {
    let between = if request.dialect == Dialect::Sglang { "\n" } else { "" };
    let mut system = match request.field("system")?.unwrap_or_default() {
        Value::String(text) => vec![text],
        blocks => instructions(blocks),
    };
    let mut messages = Vec::new();
    for mut given in request.objects("messages")?.into_iter().flatten().map(Value::Object) {
        let content = take(&mut given, "content");
        match (given["role"].as_str(), content) {
            (None, _) => return Err(Reason::Invalid.with("an item of `messages` has no `role`")),
            (Some("system"), content) if !takes_late_system() => system.extend(instructions(content)),
            (Some("system"), content) => messages.extend(system_message(instructions(content).join(between))),
            (Some(role), Value::Array(blocks)) => add_blocks(role, blocks, &mut messages)?,
            (Some(role), text) => messages.push(message(role, [("content", text)])),
        }
    }
    messages.splice(..0, system_message(system.join(between)));
    let effort = match request.members.small("thinking")["type"].as_str() {
        Some("disabled") => Some("none".into()),
        _ => request.members.small("output_config")["effort"].as_str().map(str::to_owned),
    };
    Ok(Chat { messages, effort, continues: false })
}

fn system_message(text: String) -> Option<Object> {
    (!text.is_empty()).then(|| message("system", [("content", text.into())]))
}

fn instructions(content: Value) -> Vec<String> {
    let texts = match content {
        Value::Array(blocks) => blocks.into_iter().map(|mut block| take(&mut block, "text")).collect(),
        text => vec![text],
    };
    let is_kept = |text: &&str| !text.is_empty() && !text.starts_with(BILLING_HEADER);
    texts.iter().filter_map(Value::as_str).filter(is_kept).map(str::to_owned).collect()
}

/// A tool's result becomes a message of its own, before the rest.
fn add_blocks(role: &str, blocks: Vec<Value>, messages: &mut Vec<Object>) -> Result<(), Shortfall> {
    let mut parts = Vec::new();
    let mut calls = Vec::new();
    let mut reasoning = None::<String>;
    for mut block in blocks {
        match take(&mut block, "type").as_str().unwrap_or_default() {
            "text" if block["text"].as_str().is_none_or(str::is_empty) => {}
            "text" => parts.push(json!({"type": "text", "text": take(&mut block, "text")})),
            "image" => parts.push(image()),
            "thinking" => reasoning.get_or_insert_default().extend(block["thinking"].as_str()),
            "tool_use" => {
                let input = take(&mut block, "input");
                calls.push(tool_call(take(&mut block, "id"), take(&mut block, "name"), input));
            }
            "tool_result" if role == "user" => add_result(block, messages)?,
            "redacted_thinking" | "tool_reference" => {}
            _ => return Err(unknown_block()),
        }
    }
    let content = match &mut parts[..] {
        [] => None,
        [only] if only["type"] == "text" => Some(take(only, "text")),
        _ => Some(parts.into()),
    };
    if content.is_some() || role != "user" {
        let reasoning = Value::from(reasoning);
        let fields =
            [("content", content.into()), ("reasoning_content", reasoning), ("tool_calls", calls.into())];
        messages.push(message(role, fields));
    }
    Ok(())
}

fn add_result(mut block: Value, messages: &mut Vec<Object>) -> Result<(), Shortfall> {
    let content = take(&mut block, "content");
    let mut texts = Vec::from_iter(content.as_str().map(str::to_owned));
    let mut has_image = false;
    for item in items(content) {
        match item["type"].as_str() {
            Some("text") => texts.push(item["text"].as_str().unwrap_or_default().into()),
            Some("image") => has_image = true,
            Some("tool_reference") => return Err(unknown_block()),
            _ => {}
        }
    }
    let id = block["tool_use_id"].as_str().unwrap_or_default();
    messages.push(message("tool", [("tool_call_id", id.into()), ("content", texts.join("\n").into())]));
    messages.extend(has_image.then(|| message("user", [("content", json!([image()]))])));
    Ok(())
}

/// Tokenizing stops there, so its source does not matter.
fn image() -> Value {
    json!({"type": "image_url"})
}

fn unknown_block() -> Shortfall {
    Reason::Unsupported.with("a content block of this `type` is left to the engine")
}
