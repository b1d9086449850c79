//! A turn's reply, gathered from the chunks as they pass, and the prompt that the next turn will begin with.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{Members, Route, sse};

const MAX_REPLY_BYTES: usize = 4 << 20;
const MAX_TOOL_CALLS: usize = 128;
/// These tell how to reach a worker's cache, which is not for clients to know.
const HAND_OFF_FIELDS: [&str; 2] = ["kv_transfer_params", "disaggregated_params"];
const ID_FIELDS: [&str; 2] = ["prompt_token_ids", "token_ids"];
/// Those that shape a prompt or its place in the cache.
const PROMPT_FIELDS: [&str; 10] = [
    "model",
    "tools",
    "documents",
    "reasoning_effort",
    "chat_template",
    "chat_template_kwargs",
    "add_special_tokens",
    "cache_salt",
    "extra_key",
    "lora_path",
];

#[derive(Default)]
pub struct Turn {
    /// The client did not ask for the ids that the worker was told to send.
    pub hides_ids: bool,
    /// The prompt's and the reply's, as far as the worker sent them.
    pub ids: Vec<u32>,
    /// With which a prefill worker can fetch them from this one.
    kv_transfer_params: Option<Value>,
    pub text: String,
    /// Each with its id, name and arguments.
    pub(crate) calls: Vec<[String; 3]>,
    bytes: usize,
    has_other_choices: bool,
}

impl Turn {
    /// Reads one event, and writes it without what the client is not to see.
    pub fn pass_event(&mut self, event: &[u8], out: &mut Vec<u8>) {
        match sse::data(event).and_then(|json| self.read(&json)) {
            Some(changed) => sse::write_with_data(out, event, changed),
            None => out.extend_from_slice(event),
        }
    }

    /// Reads a chunk or a whole answer, and returns it if it had to be changed.
    pub fn read(&mut self, json: &[u8]) -> Option<Value> {
        let mut answer: Map<String, Value> = serde_json::from_slice(json).ok()?;
        let mut is_changed = self.take_private(&mut answer);
        for choice in answer.get_mut("choices").and_then(Value::as_array_mut).into_iter().flatten() {
            self.has_other_choices |= choice["index"].as_u64() > Some(0);
            self.gather(choice);
            is_changed |= choice.as_object_mut().is_some_and(|choice| self.take_private(choice));
        }
        // The events of a response hold all of it.
        let response = answer.get_mut("response").and_then(Value::as_object_mut);
        is_changed |= response.is_some_and(|response| self.take_private(response));
        is_changed.then(|| answer.into())
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        self.bytes.min(MAX_REPLY_BYTES) + size_of_val(&self.ids[..])
    }

    fn take_private(&mut self, owner: &mut Map<String, Value>) -> bool {
        // A whole chat has the prompt's ids at its top, which is read before its choices.
        for ids in ID_FIELDS.iter().filter_map(|&name| Vec::<u32>::deserialize(owner.get(name)?).ok()) {
            self.bytes += ids.len();
            self.ids.extend(ids.into_iter().filter(|_| self.bytes <= MAX_REPLY_BYTES));
        }
        if let Some(params) = owner.get("kv_transfer_params").filter(|it| it.is_object()) {
            self.kv_transfer_params = Some(params.clone());
        }
        let before = owner.len();
        let is_hidden = |name: &str| self.hides_ids && ID_FIELDS.contains(&name);
        owner.retain(|name, value| {
            !is_hidden(name) && (value.is_null() || !HAND_OFF_FIELDS.contains(&name.as_str()))
        });
        owner.len() < before
    }

    fn gather(&mut self, choice: &Value) {
        let message = choice.get("delta").unwrap_or(&choice["message"]);
        let mut append = |to: &mut String, piece: &Value| {
            let piece = piece.as_str().unwrap_or_default();
            self.bytes += piece.len();
            to.push_str(if self.bytes <= MAX_REPLY_BYTES { piece } else { "" });
        };
        append(&mut self.text, choice.get("text").unwrap_or(&message["content"]));
        for (at, call) in message["tool_calls"].as_array().into_iter().flatten().enumerate() {
            let at = call["index"].as_u64().map_or(at, |index| index as usize).min(MAX_TOOL_CALLS);
            self.calls.resize(self.calls.len().max(at + 1), Default::default());
            let pieces = [&call["id"], &call["function"]["name"], &call["function"]["arguments"]];
            self.calls[at].iter_mut().zip(pieces).for_each(|(to, piece)| append(to, piece));
        }
    }

    /// `None` also with several choices, since it does not say whose blocks it names.
    pub fn handle(&mut self) -> Option<Value> {
        self.kv_transfer_params.take().filter(|_| !self.has_other_choices)
    }

    /// A request for one token after the prompt and this reply. `reply_ids` are for a prompt that came as ids.
    pub fn one_token_request(
        &self,
        route: Route,
        request: &Members,
        reply_ids: Option<&[u32]>,
    ) -> Option<Members> {
        if self.has_other_choices
            || self.bytes > MAX_REPLY_BYTES
            || (self.text.is_empty() && self.calls.is_empty())
        {
            return None;
        }
        let (name, json) = route.schema().with_reply(request, self, reply_ids)?;
        let hides_tools = request.small("tool_choice") == "none";
        let is_kept = |field: &str| PROMPT_FIELDS.contains(&field) || (hides_tools && field == "tool_choice");
        let kept =
            request.entries().filter(|(field, _)| is_kept(field)).map(|(field, json)| (field, json.clone()));
        Some(kept.chain([("max_tokens", "1".into()), (name, json.into())]).collect())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_streamed_tool_call_is_put_together_and_bad_events_pass() {
        let mut turn = Turn::default();
        let mut out = Vec::new();
        let call =
            |call: Value| format!("data: {}\n\n", json!({"choices": [{"delta": {"tool_calls": [call]}}]}));
        let events = [
            call(json!({"index": 0, "id": "c", "function": {"name": "f", "arguments": "{\"a\""}})),
            "data: {broken\n\n".into(),
            call(json!({"index": 0, "function": {"arguments": ":1}"}})),
            "data: [DONE]\n\n".into(),
        ];
        events.iter().for_each(|event| turn.pass_event(event.as_bytes(), &mut out));
        assert_eq!(out, events.concat().as_bytes());
        let request = Members::parse(r#"{"model":"m","stream":true,"messages":[ {"z":1.0} ]}"#).unwrap();
        assert_eq!(
            turn.one_token_request(Route::Chat, &request, None).unwrap().to_string(),
            concat!(
                r#"{"model":"m","max_tokens":1,"messages":[ {"z":1.0} ,{"role":"assistant","content":"","tool_calls":"#,
                r#"[{"id":"c","type":"function","function":{"name":"f","arguments":"{\"a\":1}"}}]},"#,
                r#"{"role":"tool","tool_call_id":"c","content":"."}]}"#
            )
        );
    }
}
