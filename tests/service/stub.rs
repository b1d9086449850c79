//! A worker that answers as its test tells it to, for whatever route.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use kvatlas_engines::tokenization::REQUEST_ID_PREFIX;
use serde_json::{Value, json};

use crate::engine::Engine;
use crate::eventually;
use crate::proxied::{Proxied, with};

type Script = dyn Fn(&mut Call) + Send + Sync;

pub(crate) struct Stub {
    pub(crate) name: String,
    pub(crate) url: String,
    pub(crate) engine: Mutex<Engine>,
    /// All but what kvatlas asks of every worker.
    pub(crate) calls: Mutex<Vec<Request>>,
    /// A name with `+` before it is an adapter's.
    pub(crate) names: Mutex<Vec<&'static str>>,
    pub(crate) owner: &'static str,
    /// What it leaves unanswered is answered as by an engine that is well.
    script: Mutex<Arc<Script>>,
    /// For kvatlas's own requests for ids.
    tokenizer: Mutex<Arc<Script>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) method: String,
    /// With its query.
    pub(crate) path: String,
    head: Vec<String>,
    pub(crate) body: Vec<u8>,
}

pub(crate) struct Call {
    pub(crate) request: Request,
    socket: TcpStream,
    is_answered: bool,
}

impl Request {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.head.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    pub(crate) fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// It comes from kvatlas itself, which wants a prompt's ids.
    pub(crate) fn asks_for_ids(&self) -> bool {
        self.header("x-request-id").is_some_and(|id| id.starts_with(REQUEST_ID_PREFIX))
    }

    pub(crate) fn is_post(&self) -> bool {
        self.method == "POST"
    }
}

impl Call {
    pub(crate) fn send(&mut self, status: u16, kind: &str, length: &str, body: &str) {
        self.is_answered = true;
        let answer =
            format!("HTTP/1.1 {status} X\r\ncontent-type: {kind}\r\nconnection: close\r\n{length}\r\n{body}");
        // The proxy is free to leave.
        self.socket.write_all(answer.as_bytes()).ok();
    }

    pub(crate) fn reply(&mut self, status: u16, body: impl ToString) {
        let body = body.to_string();
        self.send(status, "application/json", &format!("content-length: {}\r\n", body.len()), &body);
    }

    pub(crate) fn refuse(&mut self, status: u16) {
        self.reply(status, json!({"error": {"message": "the engine's words", "code": status}}));
    }

    pub(crate) fn stream(&mut self, events: &str) {
        self.send(200, "text/event-stream", "", events);
    }

    pub(crate) fn hang_up(&mut self) {
        self.is_answered = true;
    }

    /// Says no more until the caller leaves.
    pub(crate) fn hang(&mut self) {
        self.is_answered = true;
        self.socket.read_exact(&mut [0]).ok();
    }
}

impl Stub {
    pub(crate) fn start(name: &str, script: impl Fn(&mut Call) + Send + Sync + 'static) -> Arc<Self> {
        Self::of_owner(name, "vllm", script)
    }

    pub(crate) fn of_owner(
        name: &str,
        owner: &'static str,
        script: impl Fn(&mut Call) + Send + Sync + 'static,
    ) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let this = Arc::new(Self {
            name: name.into(),
            url: format!("http://{}", listener.local_addr().unwrap()),
            engine: Engine::with_blocks(4096).into(),
            calls: Mutex::default(),
            names: vec!["m"].into(),
            owner,
            script: Mutex::new(Arc::new(script)),
            tokenizer: Mutex::new(Arc::new(|call: &mut Call| call.refuse(404))),
        });
        let weak = Arc::downgrade(&this);
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let Some(this) = weak.upgrade() else { return };
                std::thread::spawn(move || this.serve(socket));
            }
        });
        this
    }

    pub(crate) fn well(name: &str) -> Arc<Self> {
        Self::start(name, |_| {})
    }

    pub(crate) fn listing(self: Arc<Self>, names: &[&'static str]) -> Arc<Self> {
        *self.names.lock().unwrap() = names.into();
        self
    }

    pub(crate) fn follow(&self, script: impl Fn(&mut Call) + Send + Sync + 'static) {
        *self.script.lock().unwrap() = Arc::new(script);
    }

    pub(crate) fn tokenize_by(&self, script: impl Fn(&mut Call) + Send + Sync + 'static) {
        *self.tokenizer.lock().unwrap() = Arc::new(script);
    }

    pub(crate) fn take_calls(&self) -> Vec<Request> {
        std::mem::take(&mut self.calls.lock().unwrap())
    }

    fn serve(&self, socket: TcpStream) -> Option<()> {
        let mut reader = BufReader::new(&socket);
        let mut lines = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let first = lines.next()?;
        let (method, rest) = first.split_once(' ')?;
        let path = rest.split(' ').next()?.into();
        let mut request = Request { method: method.into(), path, head: lines.collect(), body: Vec::new() };
        let length = request.header("content-length").map_or(0, |it| it.parse().unwrap());
        reader.take(length).read_to_end(&mut request.body).ok()?;
        let is_clients = request.method != "GET" || request.path.starts_with("/v1/responses");
        if is_clients && !request.asks_for_ids() {
            self.calls.lock().unwrap().push(request.clone());
        }
        let mut call = Call { request, socket, is_answered: false };
        let script = if call.request.asks_for_ids() { &self.tokenizer } else { &self.script };
        let script = script.lock().unwrap().clone();
        script(&mut call);
        if !call.is_answered {
            self.answer_as_usual(&mut call);
        }
        Some(())
    }

    fn answer_as_usual(&self, call: &mut Call) {
        let names = self.names.lock().unwrap().clone();
        let card = |name: &&str| match name.strip_prefix('+') {
            Some(adapter) => json!({"id": adapter, "parent": names[0], "root": "/adapters"}),
            None => json!({"id": name, "owned_by": self.owner}),
        };
        let model = call.request.json()["model"].take();
        let is_served = |model: &str| {
            names.iter().any(|it| it.trim_start_matches('+') == model.rsplit(':').next().unwrap())
        };
        match (&*call.request.method, &*call.request.path) {
            ("GET", "/health") => call.reply(200, ""),
            ("GET", "/v1/models") => {
                call.reply(200, json!({"data": names.iter().map(card).collect::<Value>()}))
            }
            ("GET", _) => call.refuse(404),
            _ if !model.as_str().is_none_or(is_served) => call.refuse(404),
            (_, path) => call.reply(200, json!({"served": path, "by": self.name})),
        }
    }
}

impl Proxied {
    /// With its events, and whatever else is in `more`.
    pub(crate) fn enlist_with(&self, stub: Arc<Stub>, more: Value) -> Arc<Stub> {
        let spec = with(stub.engine.lock().unwrap().spec(), json!({"url": stub.url}));
        self.service.register(&stub.name, with(spec, more));
        stub.engine.lock().unwrap().await_subscriber();
        eventually(|| self.row(&stub.name)["health"].take(), "healthy");
        stub
    }

    pub(crate) fn enlist(&self, stub: Arc<Stub>) -> Arc<Stub> {
        self.enlist_with(stub, json!({}))
    }

    pub(crate) fn cache(&self, stub: &Stub, tokens: &[u32]) {
        let mut engine = stub.engine.lock().unwrap();
        engine.serve(tokens);
        eventually(|| self.row(&stub.name)["last_seq"].take(), json!(engine.last_seq()));
    }

    /// The status and the body.
    pub(crate) fn ask(&self, path: &str, request: &Value) -> (u16, String) {
        let response = self.client.post(format!("{}{path}", self.url)).json(request).send().unwrap();
        (response.status().as_u16(), response.text().unwrap())
    }

    /// The stub that gave a completion, or the status of an error.
    pub(crate) fn complete(&self, more: Value) -> String {
        let (status, text) = self.ask("/v1/completions", &with(json!({"model": "m", "prompt": [1]}), more));
        let answer: Value = serde_json::from_str(&text).unwrap_or_default();
        answer["by"].as_str().map_or(status.to_string(), str::to_owned)
    }
}
