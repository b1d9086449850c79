//! A request's prompt as text, by the model's chat template.

use serde_json::Value;

use crate::conversation::{self, MEDIA_MARK};
use crate::format::Format;
use crate::{Model, Reason, Request, Shortfall};

const CONTINUATION_MARK: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

pub(crate) struct Rendered {
    pub(crate) text: String,
    /// Where the first message with media has its content.
    pub(crate) media_at: Option<usize>,
}

pub(crate) fn render(request: &Request, model: &Model) -> Result<Rendered, Shortfall> {
    if let Some(text) = request.text()? {
        return Ok(Rendered { text, media_at: None });
    }
    if request.members.has("chat_template") {
        return Err(Reason::Unsupported.with("a request's own `chat_template` is not run"));
    }
    let mut tools = request.tools()?.map(|tools| conversation::tools(tools, request.dialect)).transpose()?;
    let template = model.template(tools.is_some())?;
    if let (Some(tools), Format::Kimi) = (&mut tools, model.format) {
        if template.takes_written_tools && !tools.is_empty() {
            return Err(Reason::InCode.with("the model's tokenizer writes its tools in Python"));
        }
        tools.iter_mut().for_each(Value::sort_all_objects);
    }
    let chat = request.chat(|| template.takes_late_system())?;
    let mut variables = model.special_tokens.clone();
    variables.extend([("tools".into(), tools.into()), ("documents".into(), Value::Null)]);
    variables.extend(request.template_arguments(&chat)?);
    variables.insert("add_generation_prompt".into(), request.adds_generation_prompt(&chat)?.into());
    let (mut messages, has_media) = conversation::messages(chat.messages, template, request.dialect)?;
    if chat.continues {
        mark_continuation(&mut messages)?;
    }
    variables.insert("messages".into(), messages.into());

    let mut text = template.render(&variables.into()).map_err(|error| Reason::Template.with(error))?;
    if chat.continues {
        cut_at_continuation(&mut text)?;
    }
    Ok(Rendered { media_at: has_media.then(|| text.find(MEDIA_MARK).unwrap_or(0)), text })
}

fn mark_continuation(messages: &mut [Value]) -> Result<(), Shortfall> {
    let text = messages.last_mut().and_then(|last| match last.get_mut("content")? {
        Value::Array(parts) => parts.iter_mut().rev().find_map(|part| part.get_mut("text")),
        text => Some(text),
    });
    let Some(Value::String(text)) = text else {
        return Err(Reason::Invalid.with("the last message has no text to continue"));
    };
    text.push_str(CONTINUATION_MARK);
    Ok(())
}

fn cut_at_continuation(text: &mut String) -> Result<(), Shortfall> {
    let at = text.rfind(CONTINUATION_MARK.trim_end());
    let at = at.ok_or_else(|| Reason::Template.with("the template drops the message to be continued"))?;
    // A template that trimmed the mark would have trimmed the message.
    text.truncate(if text[at..].starts_with(CONTINUATION_MARK) { at } else { text[..at].trim_end().len() });
    Ok(())
}
