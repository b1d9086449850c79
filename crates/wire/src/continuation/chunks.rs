//! A worker's chunks, turned into the client's.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{BreakEvent, Continuation};
use crate::sse::{self, DONE, write_event};
use crate::{Failure, Fault, Route, Step, Usage};

/// Of a chat's `delta`, in the order in which a model writes them.
pub(super) const TEXT_FIELDS: [&str; 3] = ["reasoning", "reasoning_content", "content"];
const CONTENT: usize = 2;
const IDENTITY: [&str; 4] = ["id", "object", "created", "model"];
const MAX_IDS: usize = 1 << 22;

type Object = Map<String, Value>;
type Texts = [String; 3];

/// Leaves null, as an engine has it for a client that did not ask for ids.
fn take_ids(owner: &mut Object, name: &str) -> Option<Vec<u32>> {
    serde_json::from_value(owner.get_mut(name)?.take()).ok()
}

impl Continuation {
    /// Writes to `out` what the client gets for one of the worker's events.
    pub fn take(&mut self, event: &[u8], out: &mut Vec<u8>) -> Result<Step, Failure> {
        let mut chunk: Object = match sse::data(event).as_deref() {
            Some(DONE) => {
                self.write_held_text(out);
                out.extend_from_slice(event);
                return Ok(Step::Done);
            }
            Some(json) => serde_json::from_slice(json)
                .map_err(|_| Fault::Malformed.with("an event is not a JSON object"))?,
            None => {
                out.extend_from_slice(event);
                return Ok(Step::Preamble);
            }
        };
        let error = match chunk.get("choices").map(|choices| &choices[0]["finish_reason"]) {
            Some(reason) if reason == "error" => Some(Failure::of_finish_error()),
            _ => chunk.get("error").filter(|error| !error.is_null()).map(Failure::of_error),
        };
        match error {
            Some(failure) if failure.fault == Fault::Refused && self.identity.is_none() => {
                out.extend_from_slice(event);
                return Ok(Step::Error(failure));
            }
            Some(failure) => {
                self.break_event = chunk.contains_key("error").then(|| BreakEvent::Error(event.into()));
                return Err(failure);
            }
            None => {}
        }
        let choice = chunk.get_mut("choices").and_then(|choices| choices.get_mut(0)?.as_object_mut());
        if let Some(choice) = choice.filter(|_| !self.has_finish).map(std::mem::take) {
            return self.take_choice(chunk, choice, out);
        }
        self.has_usage |= self.has_finish && chunk.get("usage").is_some_and(Value::is_object);
        self.correct_usage(&mut chunk);
        self.write(chunk, self.is_successor, out);
        Ok(if self.identity.is_some() { Step::Output } else { Step::Preamble })
    }

    fn take_choice(
        &mut self,
        mut chunk: Object,
        mut choice: Object,
        out: &mut Vec<u8>,
    ) -> Result<Step, Failure> {
        let abort = choice.get_mut("finish_reason").filter(|reason| *reason == "abort").map(Value::take);
        let finish = choice.get("finish_reason").and_then(Value::as_str);
        let has_finish = finish.is_some();
        let has_stopped = finish == Some("stop");
        let is_first = self.identity.is_none();
        if abort.is_some() && (is_first || self.awaits_first_chunk) {
            return Err(self.note_abort());
        }
        self.check_prompt(&mut chunk, &mut choice, is_first)?;
        let (texts, has_other) = self.take_texts(&mut choice);
        let before = self.committed;
        self.count_ids(take_ids(&mut choice, "token_ids"), &texts, has_finish);
        let tells_ids = self.params.ids && self.committed > before;
        if tells_ids {
            choice.insert("token_ids".into(), json!(self.ids.get(self.prompt_tokens + before..)));
        }

        let (texts, stop) = self.filter(texts, has_finish);
        if let Some(stop) = stop.as_ref().filter(|_| !has_stopped) {
            choice.extend([
                ("finish_reason".into(), "stop".into()),
                ("stop_reason".into(), stop.as_str().into()),
            ]);
        }
        self.has_finish = has_finish || stop.is_some();
        if is_first || has_other || self.has_finish || tells_ids || texts.iter().any(|it| !it.is_empty()) {
            self.identity.get_or_insert_with(|| {
                IDENTITY.iter().filter_map(|&key| Some((key.into(), chunk.get(key)?.clone()))).collect()
            });
            chunk["choices"] = json!([self.with_texts(choice, texts)]);
            self.correct_usage(&mut chunk);
            self.write(chunk, self.is_successor, out);
        }
        // An engine that has finished by itself still has its usage to tell.
        if stop.is_some() && !has_finish {
            self.is_cut_short = true;
            self.end_for_worker(out);
            return Ok(Step::Done);
        }
        abort.map_or(Ok(Step::Output), |_| Err(self.note_abort()))
    }

    fn note_abort(&mut self) -> Failure {
        self.break_event = Some(BreakEvent::Abort);
        Fault::Unavailable.with("the engine aborted the request")
    }

    /// Learns the prompt from the first worker, and holds each later one to it.
    fn check_prompt(
        &mut self,
        chunk: &mut Object,
        choice: &mut Object,
        is_first: bool,
    ) -> Result<(), Failure> {
        let told = [chunk, choice].map(|owner| {
            if is_first && self.params.ids {
                return Vec::deserialize(owner.get("prompt_token_ids")?).ok();
            }
            take_ids(owner, "prompt_token_ids")
        });
        let told = told.into_iter().flatten().next();
        if !std::mem::take(&mut self.awaits_first_chunk) {
            return Ok(());
        }
        if self.committed == 0 {
            self.ids = told.unwrap_or_default();
            self.prompt_tokens = self.ids.len();
        } else if told.as_ref() != Some(&self.ids) {
            self.avoids_chat_route = self.route == Route::Chat;
            return Err(Fault::IgnoredIds.with("it did not continue from the tokens that it was given"));
        }
        Ok(())
    }

    /// Also says whether the chunk has something else for the client, which ids cannot bring back.
    fn take_texts(&mut self, choice: &mut Object) -> (Texts, bool) {
        let text = |value: Option<&Value>| value.and_then(Value::as_str).unwrap_or_default().to_owned();
        let Some(Value::Object(delta)) = choice.get_mut("delta") else {
            return ([String::new(), String::new(), text(choice.get("text"))], false);
        };
        if self.is_successor {
            delta.shift_remove("role");
        }
        let is_other = |(key, value): (&String, &Value)| {
            key != "role" && !TEXT_FIELDS.contains(&key.as_str()) && !value.is_null() && *value != json!([])
        };
        let has_other = delta.iter().any(is_other);
        if has_other {
            self.obstacle = Some("a tool call has begun");
        }
        (TEXT_FIELDS.map(|field| text(delta.get(field))), has_other)
    }

    fn count_ids(&mut self, ids: Option<Vec<u32>>, texts: &Texts, has_finish: bool) {
        let ids = ids.unwrap_or_default();
        if self.ids.len() > MAX_IDS {
            self.obstacle = Some("it is too long");
            return;
        }
        self.ids.extend(&ids);
        self.has_reasoned |= texts[..CONTENT].iter().any(|text| !text.is_empty());
        let last_text = texts.iter().rfind(|text| !text.is_empty());
        if last_text.is_some() && (ids.is_empty() || self.prompt_tokens == 0) {
            self.obstacle = Some("the worker does not return token ids");
        }
        if last_text.is_some() || has_finish {
            self.committed = self.ids.len() - self.prompt_tokens;
            // A reasoning parser may hold back the start of its closing mark.
            let is_sure = ids.len() == 1
                && self.trusts_single_ids
                && (!self.has_reasoned || !texts[CONTENT].is_empty());
            self.doubt = last_text.filter(|_| !is_sure).map(|text| (text.clone(), ids.len()));
        }
    }

    fn filter(&mut self, mut texts: Texts, has_finish: bool) -> (Texts, Option<String>) {
        // Without ids there is no counting, and a stop must not be missed for that.
        let may_stop = self.committed > self.params.min_tokens || self.committed == 0;
        let has_content = !texts[CONTENT].is_empty();
        let mut stop = None;
        for (field, (text, filter)) in texts.iter_mut().zip(&mut self.filters).enumerate() {
            if field == CONTENT && stop.is_some() {
                text.clear();
                break;
            }
            let found;
            (*text, found) = filter.push(text, &self.params.stops, may_stop);
            stop = stop.or(found.map(str::to_owned));
            if has_finish || (has_content && field != CONTENT) {
                *text += &filter.flush();
            }
        }
        (texts, stop)
    }

    fn with_texts(&self, mut choice: Object, texts: Texts) -> Object {
        if self.route == Route::Completions {
            choice.insert("text".into(), texts[CONTENT].as_str().into());
        } else if let Value::Object(delta) = choice.entry("delta").or_insert(json!({})) {
            for (field, text) in TEXT_FIELDS.into_iter().zip(texts) {
                if !text.is_empty() || delta.get(field).is_some_and(Value::is_string) {
                    delta.insert(field.into(), text.into());
                }
            }
        }
        choice
    }

    /// A later worker counts the earlier ones' output as its prompt.
    fn correct_usage(&mut self, chunk: &mut Object) {
        let Some(usage) = chunk.get_mut("usage").filter(|usage| usage.is_object()) else { return };
        if self.inherited == 0 {
            self.usage = Usage::deserialize(&*usage).ok();
            return;
        }
        let output =
            (usage["completion_tokens"].as_u64().unwrap_or(0) as usize).saturating_add(self.inherited);
        (usage["prompt_tokens"], usage["completion_tokens"]) = (self.prompt_tokens.into(), output.into());
        // It would count this worker's part alone.
        usage.get_mut("completion_tokens_details").map(Value::take);
        usage["total_tokens"] = output.saturating_add(self.prompt_tokens).into();
        for count in usage
            .get_mut("prompt_tokens_details")
            .and_then(Value::as_object_mut)
            .into_iter()
            .flat_map(Map::values_mut)
        {
            *count =
                count.as_u64().map_or(count.clone(), |count| count.min(self.prompt_tokens as u64).into());
        }
    }

    fn write(&self, mut chunk: Object, takes_identity: bool, out: &mut Vec<u8>) {
        chunk.extend(self.identity.as_ref().filter(|_| takes_identity).cloned().unwrap_or_default());
        write_event(out, Value::Object(chunk));
    }

    /// What looked like the start of a stop string, in a stream that ends without a finish reason.
    pub(super) fn write_held_text(&mut self, out: &mut Vec<u8>) {
        if !self.has_finish && self.filters.iter().any(|filter| filter.holds_text()) {
            self.write_finish(Value::Null, out);
        }
    }

    pub(super) fn write_finish(&mut self, reason: impl Into<Value>, out: &mut Vec<u8>) {
        let choice = [("index", 0.into()), ("logprobs", Value::Null), ("finish_reason", reason.into())];
        let texts = self.filters.each_mut().map(|filter| filter.flush());
        let choice =
            self.with_texts(choice.into_iter().map(|(key, value)| (key.into(), value)).collect(), texts);
        self.write(Object::from_iter([("choices".into(), json!([choice]))]), true, out);
    }

    /// Writes what a worker sends after its finish reason.
    pub(super) fn end_for_worker(&mut self, out: &mut Vec<u8>) {
        if self.params.usage && !self.has_usage && self.prompt_tokens > 0 {
            let usage = json!({"prompt_tokens": self.prompt_tokens, "completion_tokens": self.committed, "total_tokens": self.ids.len()});
            self.write(
                Object::from_iter([("choices".into(), json!([])), ("usage".into(), usage)]),
                true,
                out,
            );
        }
        write_event(out, "[DONE]");
    }
}
