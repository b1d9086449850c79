//! The one reply that the simulated model gives, detokenized by vLLM's rules.

use serde_json::{Value, json};

use super::tokenizer::prompt_of;

pub(crate) const REPLY: &str = "one Zü 東京🙂 two EN END three";

struct Step {
    ids: Vec<u32>,
    text: String,
    finish: Option<&'static str>,
}

pub(super) struct Generation<'a> {
    id: &'a str,
    request: &'a Value,
    pub(super) prompt: Vec<u32>,
    steps: Vec<Step>,
}

impl<'a> Generation<'a> {
    /// It goes on from as much of the reply as the prompt's last line has.
    pub(super) fn new(id: &'a str, request: &'a Value, tokens_per_chunk: usize) -> Self {
        let (prompt, mut steps) = (prompt_of(request), Vec::new());
        let bytes: Vec<u8> = prompt.iter().filter_map(|&id| id.try_into().ok()).collect();
        let rest = REPLY
            .as_bytes()
            .strip_prefix(bytes.rsplit(|&byte| byte == b'\n').next().unwrap())
            .unwrap_or(b"?");
        let most = request["max_completion_tokens"].as_u64().or(request["max_tokens"].as_u64());
        let most =
            most.map_or(if request["messages"].is_null() { 16 } else { usize::MAX }, |most| most as usize);
        let least = request["min_tokens"].as_u64().unwrap_or(0) as usize;
        let stops: Vec<String> = serde_json::from_value(request["stop"].clone()).unwrap_or_default();
        let includes_stop = request["include_stop_str_in_output"] == true;
        let held =
            if includes_stop { 0 } else { stops.iter().map(|it| it.chars().count() - 1).max().unwrap_or(0) };

        // After a prompt that ends inside a character, all of the prompt comes out as text.
        let mut undecoded = if str::from_utf8(&bytes).is_ok() { Vec::new() } else { bytes };
        let (mut text, mut sent, mut ids) = (String::new(), 0, Vec::new());
        for count in 1..=most {
            let (byte, before) = (rest.get(count - 1).copied(), text.len());
            ids.push(byte.map_or(257, u32::from));
            undecoded.extend(byte);
            if let Ok(whole) = String::from_utf8(undecoded.clone()) {
                text += &whole;
                undecoded.clear();
            }
            let mut finish = byte.is_none().then_some("stop").or((count == most).then_some("length"));
            if let Some(stop) =
                stops.iter().find(|stop| count > least && text.len() > before && text.ends_with(*stop))
            {
                text.truncate(text.len() - if includes_stop { 0 } else { stop.len() });
                finish = Some("stop");
            }
            if finish.is_some() || count % tokens_per_chunk == 0 {
                let kept = if finish.is_some() {
                    0
                } else {
                    text.chars().rev().take(held).map(char::len_utf8).sum()
                };
                let end = (text.len() - kept).max(sent);
                steps.push(Step { ids: std::mem::take(&mut ids), text: text[sent..end].into(), finish });
                sent = end;
            }
            if finish.is_some() {
                break;
            }
        }
        Self { id, request, prompt, steps }
    }

    fn output(&self) -> Vec<u32> {
        self.steps.iter().flat_map(|step| step.ids.clone()).collect()
    }

    /// The last token is never run through the model.
    pub(super) fn computed(&self) -> Vec<u32> {
        let mut tokens = [self.prompt.clone(), self.output()].concat();
        tokens.pop();
        tokens
    }

    fn is_chat(&self) -> bool {
        !self.request["messages"].is_null()
    }

    fn envelope(&self, choices: Value) -> Value {
        let object = if self.is_chat() { "chat.completion.chunk" } else { "text_completion" };
        json!({"id": self.id, "object": object, "created": self.prompt.len(), "model": "m", "choices": choices})
    }

    fn chunk(&self, Step { ids, text, finish }: &Step, holder: &str) -> Value {
        let mut choice =
            if self.is_chat() { json!({holder: {"content": text}}) } else { json!({"text": text}) };
        (choice["index"], choice["finish_reason"]) = (0.into(), json!(finish));
        if self.request["return_token_ids"] == true {
            choice["token_ids"] = json!(ids);
        }
        self.envelope(json!([choice]))
    }

    fn usage(&self, cached: usize) -> Value {
        let (prompt, output) = (self.prompt.len(), self.output().len());
        json!({
            "prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": cached},
        })
    }

    fn with_prompt(&self, mut chunk: Value) -> Value {
        if self.request["return_token_ids"] == true {
            let owner = if self.is_chat() { &mut chunk } else { &mut chunk["choices"][0] };
            owner["prompt_token_ids"] = json!(self.prompt);
        }
        chunk
    }

    pub(super) fn whole(&self, cached: usize) -> Value {
        let (text, finish) =
            (self.steps.iter().map(|step| &*step.text).collect(), self.steps.last().unwrap().finish);
        let mut answer = self.with_prompt(self.chunk(&Step { ids: self.output(), text, finish }, "message"));
        answer["usage"] = self.usage(cached);
        answer
    }

    pub(super) fn aborted(&self) -> Value {
        self.chunk(&Step { ids: Vec::new(), text: String::new(), finish: Some("abort") }, "delta")
    }

    pub(super) fn chunks(&self, cached: usize) -> Vec<Value> {
        let role = self.envelope(
            json!([{"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": null}]),
        );
        let steps = self.steps.iter().map(|step| self.chunk(step, "delta"));
        let mut chunks: Vec<_> = self.is_chat().then_some(role).into_iter().chain(steps).collect();
        chunks[0] = self.with_prompt(chunks[0].take());
        if self.request["stream_options"]["include_usage"] == true {
            chunks.push(self.envelope(json!([])));
            chunks.last_mut().unwrap()["usage"] = self.usage(cached);
        }
        chunks
    }
}
