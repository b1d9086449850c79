//! The harmony messages that vLLM makes of a chat, or of a response's input.

use std::collections::HashMap;

use serde_json::Value;

use crate::chat::{items, take};
use crate::{Model, Reason, Request, Shortfall, python_json};

/// Each of a call's results repeats its name.
const MAX_NAME_BYTES: usize = 256;

pub(super) struct Conversation {
    pub(super) instructions: Option<String>,
    /// Each has a `name`, and may have a `description` and `parameters`.
    pub(super) tools: Vec<Value>,
    pub(super) effort: Option<String>,
    pub(super) messages: Vec<Message>,
}

pub(super) struct Message {
    pub(super) author: String,
    pub(super) recipient: Option<String>,
    pub(super) channel: Option<&'static str>,
    pub(super) parts: Vec<String>,
}

impl Message {
    pub(super) fn of(author: &str, parts: Vec<String>) -> Self {
        Self { author: author.into(), recipient: None, channel: None, parts }
    }

    fn of_assistant(channel: &'static str, parts: Vec<String>) -> Self {
        Self { channel: Some(channel), ..Self::of("assistant", parts) }
    }

    fn call(function: &Value) -> Self {
        let arguments = match &function["arguments"] {
            arguments @ Value::Object(_) => python_json::dumps(arguments),
            arguments => text(arguments),
        };
        let recipient = Some(format!("functions.{}", text(&function["name"])));
        Self { recipient, ..Self::of_assistant("commentary", vec![arguments]) }
    }

    fn result(name: &str, output: &Value) -> Self {
        Self {
            author: format!("functions.{name}"),
            recipient: Some("assistant".into()),
            channel: Some("commentary"),
            parts: vec![joined(output).unwrap_or_default()],
        }
    }

    fn instructing(instructions: String) -> Self {
        Self::of("developer", vec![as_instructions(instructions)])
    }
}

pub(super) fn as_instructions(text: String) -> String {
    format!("# Instructions\n\n{text}")
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

/// A part that is not text is left empty.
fn parts(content: &Value) -> Vec<String> {
    content
        .as_array()
        .map_or_else(|| vec![text(content)], |all| all.iter().map(|it| text(&it["text"])).collect())
}

/// `None` if it has no text.
fn joined(content: &Value) -> Option<String> {
    let all = content.as_array().map_or(std::slice::from_ref(content), Vec::as_slice);
    let mut texts = all.iter().filter_map(|part| part.as_str().or(part["text"].as_str())).peekable();
    texts.peek().is_some().then(|| texts.collect())
}

fn name_of(function: &Value) -> Result<&str, Shortfall> {
    let name = Some(function["name"].as_str().unwrap_or_default()).filter(|it| it.len() <= MAX_NAME_BYTES);
    name.ok_or_else(|| {
        Reason::TooLong.with(format!("a function's name is longer than {MAX_NAME_BYTES} bytes"))
    })
}

fn instructs(message: &Value) -> bool {
    matches!(message["role"].as_str(), Some("system" | "developer"))
}

fn take_instructions(messages: &mut Vec<Value>) -> Option<String> {
    messages.first().filter(|first| instructs(first))?;
    joined(&messages.remove(0)["content"])
}

pub(super) fn of_chat(request: &Request, model: &Model) -> Result<Conversation, Shortfall> {
    let chat = request.chat(|| model.takes_late_system())?;
    let mut given = Vec::from_iter(chat.messages.into_iter().map(Value::Object));
    let instructions = take_instructions(&mut given);
    let calls = given.iter().filter_map(|message| message["tool_calls"].as_array()).flatten();
    let names = calls.map(|call| Ok((call["id"].as_str(), name_of(&call["function"])?)));
    let names: HashMap<_, _> = names.collect::<Result<_, _>>()?;
    let mut messages = Vec::new();
    for message in &given {
        let content = &message["content"];
        match message["role"].as_str() {
            None => return Err(Reason::Invalid.with("an item of `messages` has no `role`")),
            Some("assistant") => add_reply(message, &mut messages),
            Some("tool") => {
                let name = names.get(&message["tool_call_id"].as_str());
                messages.push(Message::result(name.unwrap_or(&""), content));
            }
            _ if instructs(message) => messages.extend(joined(content).map(Message::instructing)),
            Some(role) => messages.push(Message::of(role, parts(content))),
        }
    }
    let tools = request.tools()?.into_iter().flatten().map(|tool| take(&mut tool.into(), "function"));
    Ok(Conversation { instructions, tools: tools.collect(), effort: chat.effort, messages })
}

fn add_reply(reply: &Value, messages: &mut Vec<Message>) {
    let calls = reply["tool_calls"].as_array().map_or(&[][..], Vec::as_slice);
    let on = |channel, text: Option<String>| {
        text.filter(|it| !it.is_empty()).map(|text| Message::of_assistant(channel, vec![text]))
    };
    let reasoning = reply["reasoning"].as_str().or(reply["reasoning_content"].as_str());
    let analysis = on("analysis", reasoning.map(str::to_owned));
    if calls.is_empty() {
        let answer =
            Some(parts(&reply["content"])).filter(|all| all.first().is_some_and(|it| !it.is_empty()));
        messages
            .extend(analysis.into_iter().chain(answer.map(|parts| Message::of_assistant("final", parts))));
    } else {
        messages.extend(on("commentary", joined(&reply["content"])).into_iter().chain(analysis));
        messages.extend(calls.iter().map(|call| Message::call(&call["function"])));
    }
}

pub(super) fn of_response(request: &Request) -> Result<Conversation, Shortfall> {
    let tools = Vec::from_iter(request.objects("tools")?.into_iter().flatten().map(Value::Object));
    if tools.iter().any(|tool| tool["type"] != "function") || request.members.has("previous_input_messages") {
        return Err(
            Reason::Unsupported.with("built-in tools and `previous_input_messages` are left to the engine")
        );
    }
    let mut messages = Vec::new();
    let mut input = match request.field("input")?.unwrap_or_default() {
        Value::String(text) => {
            messages.push(Message::of("user", vec![text]));
            Vec::new()
        }
        list @ Value::Array(_) => items(list),
        _ => return Err(Reason::Invalid.with("`input` is neither a text nor a list")),
    };
    let instructions = request.field("instructions")?.or_else(|| take_instructions(&mut input));
    let mut names = HashMap::new();
    for item in &input {
        let content = &item["content"];
        messages.extend(match (item["type"].as_str().unwrap_or("message"), item["role"].as_str()) {
            ("message", _) if instructs(item) => {
                joined(content).filter(|it| !it.is_empty()).map(Message::instructing)
            }
            ("message", Some("assistant")) => Some(Message::of_assistant("final", parts(content))),
            ("message", Some(role)) => Some(Message::of(role, parts(content))),
            ("reasoning", _) => {
                content.get(0).map(|_| Message::of_assistant("analysis", vec![parts(content).join("\n")]))
            }
            ("function_call", _) => {
                names.insert(item["call_id"].as_str(), name_of(item)?);
                Some(Message::call(item))
            }
            ("function_call_output", _) if let Some(name) = names.get(&item["call_id"].as_str()) => {
                Some(Message::result(name, &item["output"]))
            }
            _ => return Err(Reason::Unsupported.with("an item of `input` is left to the engine")),
        });
    }
    let effort = request.members.small("reasoning")["effort"].as_str().map(str::to_owned);
    Ok(Conversation { instructions, tools, effort, messages })
}
