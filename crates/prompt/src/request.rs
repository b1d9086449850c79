//! The fields of a request that decide its prompt.

use kvatlas_wire::{Members, Route};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::chat::Chat;
use crate::conversation::{self, MEDIA_MARK};
use crate::{Model, Reason, Shortfall, messages, responses};

const CONTINUATION_MARK: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

/// Engines prepare the same messages differently for a template.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Dialect {
    #[default]
    Vllm,
    Sglang,
}

pub struct Request {
    pub route: Route,
    pub members: Members,
    pub dialect: Dialect,
}

pub(crate) struct Rendered {
    pub(crate) text: String,
    pub(crate) adds_special_tokens: bool,
    /// Where the first message with media has its content.
    pub(crate) media_at: Option<usize>,
}

impl Request {
    pub(crate) fn values(&self) -> impl Iterator<Item = &[u8]> + Clone {
        self.members.entries().map(|(_, json)| json.as_ref())
    }

    pub(crate) fn field<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Shortfall> {
        self.members.try_get(name).map_err(|error| Reason::Invalid.with(format!("`{name}`: {error}")))
    }

    pub(crate) fn render(&self, model: &Model) -> Result<Rendered, Shortfall> {
        crate::json_values::check(self.values())?;
        if self.members.has("truncate_prompt_tokens") {
            return Err(Reason::Unsupported.with("`truncate_prompt_tokens` is left to the engine"));
        }
        let text_field = self.route.text_field();
        let adds_special_tokens = self.field("add_special_tokens")?.unwrap_or(text_field.is_some());
        let Some(name) = text_field else {
            let (text, has_media) = self.render_chat(model)?;
            let media_at = has_media.then(|| text.find(MEDIA_MARK).unwrap_or(0));
            return Ok(Rendered { text, adds_special_tokens, media_at });
        };
        let text = self.members.get(name).or_else(|| self.members.get(name).map(|[text]: [_; 1]| text));
        let text = text.ok_or_else(|| Reason::Unsupported.with(format!("`{name}` is not one text")))?;
        Ok(Rendered { text, adds_special_tokens, media_at: None })
    }

    fn render_chat(&self, model: &Model) -> Result<(String, bool), Shortfall> {
        if self.members.has("chat_template") {
            return Err(Reason::Unsupported.with("a request's own `chat_template` is not run"));
        }
        let choice = self.members.small("tool_choice");
        let tools = match self.route {
            _ if self.dialect == Dialect::Sglang && (choice == "none" || choice["type"] == "none") => None,
            Route::Messages => messages::tools(self)?,
            Route::Responses => responses::tools(self)?,
            _ => self.field("tools")?,
        };
        let tools = tools.map(|tools| conversation::tools(tools, self.dialect)).transpose()?;
        let template = model.template(tools.is_some())?;
        let Chat { messages, effort, continues } = match self.route {
            Route::Messages => messages::chat(self, template)?,
            Route::Responses => responses::chat(self)?,
            _ => Chat {
                messages: self.field("messages")?.unwrap_or_default(),
                effort: self.field("reasoning_effort")?,
                continues: self.field("continue_final_message")? == Some(true),
            },
        };
        if messages.is_empty() {
            return Err(Reason::Invalid.with("`messages` is empty"));
        }
        let (mut messages, has_media) = conversation::messages(messages, template, self.dialect)?;
        if continues {
            mark_continuation(&mut messages)?;
        }

        let mut variables = model.special_tokens.clone();
        variables.extend([("tools".into(), tools.into()), ("documents".into(), Value::Null)]);
        if let (Some(effort), Dialect::Vllm) = (&effort, self.dialect) {
            variables.insert("enable_thinking".into(), (effort != "none").into());
        }
        variables.extend(self.field::<Map<_, _>>("chat_template_kwargs")?.into_iter().flatten());
        variables.extend(self.field("documents")?.map(|documents| ("documents".into(), documents)));
        variables.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
        let adds_prompt = self.field("add_generation_prompt")?.unwrap_or(!continues);
        variables.insert("add_generation_prompt".into(), adds_prompt.into());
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
