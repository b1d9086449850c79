//! The fields of a request that decide its prompt.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::conversation::{self, MEDIA_MARK};
use crate::{Model, Reason, Shortfall};

const CONTINUATION_MARK: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Form {
    /// In `prompt`.
    Text,
    /// In `messages`.
    Chat,
}

/// Engines prepare the same messages differently for a template.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dialect {
    #[default]
    Vllm,
    Sglang,
}

#[derive(Deserialize)]
pub(crate) struct Request {
    prompt: Option<Value>,
    messages: Option<Vec<Map<String, Value>>>,
    tools: Option<Vec<Map<String, Value>>>,
    tool_choice: Option<Value>,
    documents: Option<Value>,
    reasoning_effort: Option<String>,
    chat_template_kwargs: Option<Map<String, Value>>,
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
    add_special_tokens: Option<bool>,
    chat_template: Option<Value>,
    truncate_prompt_tokens: Option<Value>,
}

pub(crate) struct Rendered {
    pub(crate) text: String,
    pub(crate) adds_special_tokens: bool,
    /// Where the first message with media has its content.
    pub(crate) media_at: Option<usize>,
}

impl Request {
    pub(crate) fn render(self, model: &Model, form: Form, dialect: Dialect) -> Result<Rendered, Shortfall> {
        if self.truncate_prompt_tokens.is_some() {
            return Err(Reason::Unsupported.with("`truncate_prompt_tokens` is left to the engine"));
        }
        let adds_special_tokens = self.add_special_tokens.unwrap_or(form == Form::Text);
        if form == Form::Chat {
            let (text, has_media) = self.render_chat(model, dialect)?;
            return Ok(Rendered {
                media_at: has_media.then(|| text.find(MEDIA_MARK).unwrap_or(0)),
                text,
                adds_special_tokens,
            });
        }
        let prompt = match self.prompt {
            Some(Value::Array(mut prompts)) if prompts.len() == 1 => prompts.pop(),
            prompt => prompt,
        };
        match prompt {
            Some(Value::String(text)) => Ok(Rendered { text, adds_special_tokens, media_at: None }),
            _ => Err(Reason::Unsupported.with("`prompt` is not one text")),
        }
    }

    fn render_chat(self, model: &Model, dialect: Dialect) -> Result<(String, bool), Shortfall> {
        if self.chat_template.is_some() {
            return Err(Reason::Unsupported.with("a request's own `chat_template` is not run"));
        }
        let hides_tools = dialect == Dialect::Sglang && self.tool_choice.is_some_and(|it| it == "none");
        let tools = self
            .tools
            .filter(|_| !hides_tools)
            .map(|tools| conversation::tools(tools, dialect))
            .transpose()?;
        let template = model.template(tools.is_some())?;
        let messages = self
            .messages
            .filter(|it| !it.is_empty())
            .ok_or_else(|| Reason::Invalid.with("`messages` is empty"))?;
        let (mut messages, has_media) = conversation::messages(messages, template, dialect)?;
        let continues = self.continue_final_message == Some(true);
        if continues {
            mark_continuation(&mut messages)?;
        }

        let mut variables = model.special_tokens.clone();
        variables.extend([("tools".into(), tools.into()), ("documents".into(), Value::Null)]);
        if let (Some(effort), Dialect::Vllm) = (&self.reasoning_effort, dialect) {
            variables.insert("enable_thinking".into(), (effort != "none").into());
        }
        variables.extend(self.chat_template_kwargs.into_iter().flatten());
        variables.extend(self.documents.map(|documents| ("documents".into(), documents)));
        variables.extend(self.reasoning_effort.map(|effort| ("reasoning_effort".into(), effort.into())));
        variables
            .insert("add_generation_prompt".into(), self.add_generation_prompt.unwrap_or(!continues).into());
        variables.insert("messages".into(), messages.into());

        let mut text = template.render(&variables).map_err(|error| Reason::Template.with(error))?;
        if continues {
            let at = text.rfind(CONTINUATION_MARK.trim_end());
            let at =
                at.ok_or_else(|| Reason::Template.with("the template drops the message to be continued"))?;
            // A template that trimmed the mark would have trimmed the message.
            text.truncate(if text[at..].starts_with(CONTINUATION_MARK) {
                at
            } else {
                text[..at].trim_end().len()
            });
        }
        Ok((text, has_media))
    }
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
