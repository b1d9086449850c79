//! OpenAI's chat completions.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Schema, extend_array};
use crate::resumable::setting;
use crate::{Members, Turn};

pub(super) struct Chat;

impl Schema for Chat {
    fn paths(&self) -> &'static [&'static str] {
        &["/v1/chat/completions"]
    }

    fn resumable_tokens(&self, request: &Members) -> Result<Option<usize>, &'static str> {
        if !request.get::<Vec<Message>>("messages").is_some_and(|all| all.iter().all(Message::is_text)) {
            return Err("messages");
        }
        Ok(setting(request, "max_completion_tokens")?.or(setting(request, "max_tokens")?))
    }

    fn continuing_from(&self, ids: &[u32]) -> Option<(&'static str, Value)> {
        Some(("kv_transfer_params", json!({"prompt_token_ids": ids})))
    }

    fn with_reply(
        &self,
        request: &Members,
        turn: &Turn,
        _: Option<&[u32]>,
    ) -> Option<(&'static str, String)> {
        let messages = request.raw("messages").filter(|_| request.small("continue_final_message") != true)?;
        Some(("messages", extend_array(messages, &following_messages(turn))?))
    }
}

/// Templates write a reply otherwise once something follows it, so something must.
fn following_messages(Turn { text, calls, .. }: &Turn) -> Value {
    if calls.is_empty() {
        return json!([{"role": "assistant", "content": text}, {"role": "user", "content": "."}]);
    }
    let call = |[id, name, arguments]: &[String; 3]| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
    let reply = json!({"role": "assistant", "content": text, "tool_calls": calls.iter().map(call).collect::<Value>()});
    let results = calls.iter().map(|[id, ..]| json!({"role": "tool", "tool_call_id": id, "content": "."}));
    [reply].into_iter().chain(results).collect()
}

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(borrow)]
    content: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Part<'a> {
    r#type: &'a str,
}

impl Message<'_> {
    fn is_text(&self) -> bool {
        let parts = self.content.map(RawValue::get).filter(|json| !json.starts_with('"'));
        let parts = parts.map(serde_json::from_str::<Vec<Part>>);
        parts.is_none_or(|parts| parts.is_ok_and(|parts| parts.iter().all(|part| part.r#type == "text")))
    }
}
