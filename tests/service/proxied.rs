//! A proxy before simulated servers, and what its clients get.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use reqwest::blocking::{Client, RequestBuilder};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::llm::{Llm, Mishap, Script, Seen, tokenizer};
use crate::process::Kvatlas;
use crate::{PATIENCE, eventually};

pub(crate) struct Proxied {
    pub(crate) service: Kvatlas,
    pub(crate) url: String,
    pub(crate) script: Arc<Script>,
    pub(crate) servers: Vec<Arc<Llm>>,
    pub(crate) client: Client,
    _tokenizer: TempDir,
}

/// `base` with the fields of `more`.
pub(crate) fn with(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

pub(crate) fn chat(more: Value) -> Value {
    with(
        json!({"model": "m", "messages": [{"role": "system", "content": "a secret"}, {"role": "user", "content": "hi"}]}),
        more,
    )
}

pub(crate) fn path_for(request: &Value) -> &'static str {
    if request["messages"].is_null() { "/v1/completions" } else { "/v1/chat/completions" }
}

impl Proxied {
    pub(crate) fn start(servers: usize, flags: &[&str]) -> Self {
        let folder = tokenizer::folder();
        let source = format!("--tokenizer=m={}", folder.path().display());
        let service = Kvatlas::start(
            &[
                &["--proxy-listen=127.0.0.1:0", &source, "--tokenize-timeout=20s", "--shutdown-delay=0s"],
                flags,
            ]
            .concat(),
        );
        let url = format!("http://{}", service.logged("proxying")["address"].as_str().unwrap());
        let client = Client::builder().no_proxy().timeout(PATIENCE).build().unwrap();
        let mut this =
            Self { service, url, script: Arc::default(), servers: Vec::new(), client, _tokenizer: folder };
        (0..servers).for_each(|number| this.add(Llm::start(&format!("w{number}"), &this.script), json!({})));
        this
    }

    pub(crate) fn add(&mut self, server: Arc<Llm>, more: Value) {
        self.service.register(&server.name, with(server.spec(), more));
        server.engine.lock().unwrap().await_subscriber();
        let health = || self.row(&server.name)["health"].take();
        eventually(health, "healthy");
        self.servers.push(server);
    }

    pub(crate) fn row(&self, name: &str) -> Value {
        let rows = self.service.call("GET", "/v1/workers", "").1;
        rows["workers"].as_array().unwrap().iter().find(|row| row["name"] == name).unwrap().clone()
    }

    pub(crate) fn plan(&self, mishaps: &[Mishap]) {
        *self.script.mishaps.lock().unwrap() = mishaps.iter().copied().collect();
        self.script.seen.lock().unwrap().clear();
    }

    pub(crate) fn seen(&self) -> Vec<Seen> {
        self.script.seen.lock().unwrap().clone()
    }

    pub(crate) fn post(&self, request: &Value) -> RequestBuilder {
        self.client.post(format!("{}{}", self.url, path_for(request))).body(request.to_string())
    }

    pub(crate) fn stream(&self, request: &Value, mishaps: &[Mishap]) -> Heard {
        self.plan(mishaps);
        Heard::of(&self.post(request).send().unwrap().text().unwrap())
    }

    /// Until the index has every batch.
    pub(crate) fn await_events(&self) {
        for server in &self.servers {
            eventually(
                || self.row(&server.name)["last_seq"].take(),
                json!(server.engine.lock().unwrap().last_seq()),
            );
        }
    }

    #[track_caller]
    pub(crate) fn expect_metric(&self, line: &str) {
        let find =
            || Some(self.service.metrics()).filter(|page| !page.contains(&format!("kvatlas_{line}\n")));
        eventually(find, None);
    }

    #[track_caller]
    pub(crate) fn expect_nothing_open(&self) {
        self.expect_metric("leases 0");
        eventually(|| self.script.open.load(Ordering::SeqCst), 0);
    }
}

/// What must not depend on how many workers wrote a stream.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Heard {
    pub(crate) text: String,
    pub(crate) token_ids: Vec<Value>,
    pub(crate) prompts: Vec<Value>,
    pub(crate) roles: usize,
    pub(crate) identities: usize,
    /// Finish reasons, usage, errors and `[DONE]`, in order.
    pub(crate) endings: Vec<String>,
}

impl Heard {
    pub(crate) fn of(stream: &str) -> Self {
        assert!(stream.ends_with("\n\n"), "{stream}");
        let (mut this, mut identities) = (Self::default(), Vec::new());
        for data in stream
            .split_terminator("\n\n")
            .filter(|event| !event.starts_with(':'))
            .map(|event| event.strip_prefix("data: ").unwrap())
        {
            if data == "[DONE]" {
                this.endings.push(data.into());
                continue;
            }
            let chunk: Value = serde_json::from_str(data).unwrap();
            let (choice, usage) = (&chunk["choices"][0], &chunk["usage"]);
            let is_chat = chunk["object"] == "chat.completion.chunk";
            this.text += if is_chat { &choice["delta"]["content"] } else { &choice["text"] }
                .as_str()
                .unwrap_or_default();
            this.token_ids.extend(choice["token_ids"].as_array().into_iter().flatten().cloned());
            this.prompts.extend(
                [&chunk, choice]
                    .iter()
                    .filter_map(|owner| owner.get("prompt_token_ids").filter(|it| it.is_array()).cloned()),
            );
            this.roles += usize::from(choice["delta"]["role"].is_string());
            this.endings.extend(
                choice["finish_reason"].as_str().or(chunk["error"]["message"].as_str()).map(str::to_owned),
            );
            if usage.is_object() {
                assert!(
                    usage["prompt_tokens_details"]["cached_tokens"].as_u64()
                        <= usage["prompt_tokens"].as_u64()
                );
                this.endings.push(format!(
                    "{}+{}={}",
                    usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]
                ));
            }
            identities.extend(chunk.get("id").map(|id| json!([id, chunk["created"], chunk["object"]])));
        }
        identities.dedup();
        Self { identities: identities.len(), ..this }
    }

    /// A start of the reply, and then nothing but an error.
    #[track_caller]
    pub(crate) fn expect_error(&self, words: &str) {
        let is_error = matches!(&self.endings[..], [only] if only.contains(words));
        assert!(is_error && crate::llm::REPLY.starts_with(&self.text), "{self:?}");
    }
}
