//! The fields of a request that decide its prompt.

use kvatlas_wire::{Members, Route};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::chat::{Chat, Object};
use crate::{Model, Reason, Shortfall, messages, python_json, python_numbers, responses};

/// Engines prepare the same messages differently for a template.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Dialect {
    #[default]
    Vllm,
    Sglang,
}

#[derive(Clone)]
pub struct Request {
    pub route: Route,
    pub members: Members,
    pub dialect: Dialect,
}

impl Request {
    pub(crate) fn values(&self) -> impl Iterator<Item = &[u8]> + Clone {
        self.members.entries().map(|(_, json)| json.as_ref())
    }

    pub(crate) fn field<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Shortfall> {
        self.members.try_get(name).map_err(|error| Reason::Invalid.with(format!("`{name}`: {error}")))
    }

    /// A list of objects, whose numbers a template may print.
    pub(crate) fn objects(&self, name: &str) -> Result<Option<Vec<Object>>, Shortfall> {
        let object = |item| if let Value::Object(object) = item { Some(object) } else { None };
        let objects = match self.members.raw(name).map(python_numbers::parse) {
            Some(Ok(Value::Array(items))) => items.into_iter().map(object).collect(),
            _ => None,
        };
        // Serde words the error.
        objects.map_or_else(|| self.field(name), |objects| Ok(Some(objects)))
    }

    /// Whether its prompt can be known at all, before its worker has it.
    pub fn check(&self) -> Result<(), Shortfall> {
        crate::json_values::check(self.values())?;
        if self.members.has("truncate_prompt_tokens") {
            return Err(Reason::Unsupported.with("`truncate_prompt_tokens` is left to the engine"));
        }
        match self.route.stored_response(&self.members) {
            Some(_) => Err(Reason::Unsupported.with("only its worker knows the prompt of a stored response")),
            None => Ok(()),
        }
    }

    /// `None` for a chat.
    pub(crate) fn text(&self) -> Result<Option<String>, Shortfall> {
        let text = |name| {
            let text = self.members.get(name).or_else(|| self.members.get(name).map(|[text]: [_; 1]| text));
            text.ok_or_else(|| Reason::Unsupported.with(format!("`{name}` is not one text")))
        };
        self.route.text_field().map(text).transpose()
    }

    pub(crate) fn adds_special_tokens(&self) -> Result<bool, Shortfall> {
        Ok(self.field("add_special_tokens")?.unwrap_or(self.route.text_field().is_some()))
    }

    pub(crate) fn tools(&self) -> Result<Option<Vec<Object>>, Shortfall> {
        let choice = self.members.small("tool_choice");
        match self.route {
            _ if self.dialect == Dialect::Sglang && (choice == "none" || choice["type"] == "none") => {
                Ok(None)
            }
            Route::Messages => messages::tools(self),
            Route::Responses => responses::tools(self),
            _ => self.objects("tools"),
        }
    }

    pub(crate) fn chat(&self, takes_late_system: impl Fn() -> bool) -> Result<Chat, Shortfall> {
        let chat = match self.route {
            Route::Messages => messages::chat(self, takes_late_system)?,
            Route::Responses => responses::chat(self)?,
            _ => Chat {
                messages: self.objects("messages")?.unwrap_or_default(),
                effort: self.field("reasoning_effort")?,
                continues: self.field("continue_final_message")? == Some(true),
            },
        };
        if chat.messages.is_empty() { Err(Reason::Invalid.with("`messages` is empty")) } else { Ok(chat) }
    }

    /// What a template gets besides the messages and the tools.
    pub(crate) fn template_arguments(&self, chat: &Chat) -> Result<Object, Shortfall> {
        let mut arguments = match self.members.raw("chat_template_kwargs").map(python_numbers::parse) {
            Some(Ok(Value::Object(arguments))) => arguments,
            _ => self.field("chat_template_kwargs")?.unwrap_or_default(),
        };
        if self.dialect == Dialect::Vllm {
            if let Some(effort) = &chat.effort {
                arguments.entry("enable_thinking").or_insert((effort != "none").into());
            }
            arguments.retain(|_, value| !value.is_null() && value != "auto");
        }
        arguments.extend(self.objects("documents")?.map(|documents| ("documents".into(), documents.into())));
        arguments.extend(chat.effort.clone().map(|effort| ("reasoning_effort".into(), effort.into())));
        Ok(arguments)
    }

    pub(crate) fn adds_generation_prompt(&self, chat: &Chat) -> Result<bool, Shortfall> {
        Ok(self.field("add_generation_prompt")?.unwrap_or(!chat.continues))
    }

    /// The same prompt for an engine's tokenize route, which takes only a text or a plain chat.
    pub fn for_tokenize_route(&self, model: Option<&Model>) -> Result<Members, Shortfall> {
        let mut fields = vec![("add_special_tokens", self.adds_special_tokens()?.into())];
        if let Some(text) = self.text()? {
            fields.push(("prompt", Value::from(text)));
        } else {
            let mut chat = self.chat(|| model.is_none_or(Model::takes_late_system))?;
            chat.messages.iter_mut().for_each(as_clients_send);
            fields.extend([
                ("add_generation_prompt", self.adds_generation_prompt(&chat)?.into()),
                ("chat_template", self.field::<String>("chat_template")?.into()),
                ("chat_template_kwargs", self.template_arguments(&chat)?.into()),
                ("continue_final_message", chat.continues.into()),
                ("reasoning_effort", chat.effort.into()),
                ("tools", self.tools()?.into()),
                ("messages", chat.messages.into()),
            ]);
        }
        fields.retain(|(_, value)| !value.is_null());
        Ok(fields.iter().map(|(name, value)| (*name, python_numbers::print(value).into())).collect())
    }
}

/// A tokenize route does not mend a message as the chat route does.
fn as_clients_send(message: &mut Object) {
    message.retain(|key, value| {
        key == "content" || !(value.is_null() || value.as_array().is_some_and(Vec::is_empty))
    });
    if let Some(reasoning) = message.get("reasoning_content").filter(|_| !message.contains_key("reasoning")) {
        message.insert("reasoning".into(), reasoning.clone());
    }
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    for arguments in
        calls.filter_map(|call| call.pointer_mut("/function/arguments")).filter(|it| it.is_object())
    {
        *arguments = python_json::dumps(arguments).into();
    }
}
