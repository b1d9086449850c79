//! A simulated OpenAI server that withholds text as vLLM does, and fails when told to.

mod generation;
mod protocols;
pub(crate) mod tokenizer;

use std::collections::{HashMap, VecDeque};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use self::generation::Generation;
pub(crate) use self::generation::REPLY;
pub(crate) use self::protocols::{AUTH_KEY, Kind, Make};
use crate::engine::Engine;

/// What happens to a request. The numbers count the events that are sent first.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Mishap {
    Cut(usize),
    CutInside(usize),
    ErrorThenDone(usize),
    DoneEarly(usize),
    Abort(usize),
    Stall(usize),
    /// Sends comments for ever.
    Ping(usize),
    Status(u16),
    IgnoreIds,
}

/// Shared by a fleet's servers, so that a test need not know which is chosen.
#[derive(Default)]
pub(crate) struct Script {
    pub(crate) mishaps: Mutex<VecDeque<Mishap>>,
    pub(crate) tokens_per_chunk: AtomicUsize,
    pub(crate) seen: Mutex<Vec<Seen>>,
    pub(crate) open: AtomicUsize,
    pub(crate) prefill_mishaps: Mutex<VecDeque<Mishap>>,
    /// A prompt's length, and its hit.
    pub(crate) prefill_hits: Mutex<Vec<(usize, usize)>>,
    pub(crate) broken_rules: Mutex<Vec<&'static str>>,
    /// A server's name and a path.
    pub(crate) asked: Mutex<Vec<String>>,
    offers: Mutex<HashMap<String, protocols::Offer>>,
    /// On decode workers.
    computed: Mutex<Vec<Vec<u32>>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Seen {
    pub(crate) server: String,
    pub(crate) path: String,
    /// In lower case.
    pub(crate) head: String,
    pub(crate) body: String,
}

pub(crate) struct Llm {
    pub(crate) name: String,
    pub(crate) url: String,
    pub(crate) engine: Mutex<Engine>,
    kind: Kind,
    script: Arc<Script>,
    is_dead: AtomicBool,
}

impl Llm {
    pub(crate) fn start(name: &str, script: &Arc<Script>) -> Arc<Self> {
        Self::of_kind(name, Kind::default(), script)
    }

    pub(crate) fn of_kind(name: &str, kind: Kind, script: &Arc<Script>) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let engine = Engine::with_blocks(4096).into();
        let this = Arc::new(Self {
            name: name.into(),
            url,
            engine,
            kind,
            script: script.clone(),
            is_dead: false.into(),
        });
        let weak = Arc::downgrade(&this);
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let Some(this) = weak.upgrade().filter(|it| !it.is_dead.load(Ordering::SeqCst)) else {
                    return;
                };
                std::thread::spawn(move || this.serve(&socket).ok());
            }
        });
        this
    }

    pub(crate) fn spec(&self) -> Value {
        let mut spec = self.engine.lock().unwrap().spec();
        spec["url"] = self.url.as_str().into();
        spec
    }

    /// Closes its HTTP port.
    pub(crate) fn kill(&self) {
        self.is_dead.store(true, Ordering::SeqCst);
        while TcpStream::connect(self.url.trim_start_matches("http://")).is_ok() {}
    }

    fn serve(&self, socket: &TcpStream) -> io::Result<()> {
        let mut reader = BufReader::new(socket);
        let lines = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let head: String = lines.map(|line| line.to_lowercase() + "\n").collect();
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = String::new();
        reader.take(length.unwrap_or(0)).read_to_string(&mut body)?;
        let path = head.split(' ').nth(1).unwrap_or_default().to_owned();
        if head.contains("authorization: bearer wrong") {
            return answer(socket, 401, &json!({"error": "Unauthorized"}));
        }
        self.script.asked.lock().unwrap().push(format!("{} {path}", self.name));
        if let Some(description) = self.describe(&path) {
            return answer(socket, 200, &description);
        }
        match &*path {
            "/tokenize" => {
                answer(socket, 200, &json!({"tokens": tokenizer::prompt_of(&serde_json::from_str(&body)?)}))
            }
            "/v1/completions" | "/v1/chat/completions" => {
                let request = serde_json::from_str(&body)?;
                self.script.seen.lock().unwrap().push(Seen {
                    server: self.name.clone(),
                    path,
                    head: head.clone(),
                    body,
                });
                self.script.open.fetch_add(1, Ordering::SeqCst);
                let outcome = self.complete(socket, &head, request);
                self.script.open.fetch_sub(1, Ordering::SeqCst);
                outcome
            }
            _ => answer(socket, 404, &json!({})),
        }
    }

    fn complete(&self, mut socket: &TcpStream, head: &str, mut request: Value) -> io::Result<()> {
        let is_prefill = self.kind.role == "prefill";
        let mishap = if is_prefill { &self.script.prefill_mishaps } else { &self.script.mishaps }
            .lock()
            .unwrap()
            .pop_front();
        match mishap {
            Some(Mishap::Status(code)) => {
                return answer(socket, code, &json!({"error": {"message": "no", "code": code}}));
            }
            Some(Mishap::IgnoreIds) => drop(request["kv_transfer_params"].take()),
            _ if request["max_tokens"] == 0 => return answer(socket, 400, &json!({"error": {"code": 400}})),
            _ => {}
        }
        let mut gained = match self.take_part(socket, head, &mut request) {
            Ok(gained) => gained,
            Err((0, _)) => return Ok(()),
            Err((status, rule)) => {
                self.script.broken_rules.lock().unwrap().push(rule);
                return answer(socket, status, &json!({"error": {"message": rule}}));
            }
        };
        let generation =
            Generation::new(&self.name, &request, self.script.tokens_per_chunk.load(Ordering::SeqCst).max(1));
        let cached = self.engine.lock().unwrap().cached_tokens(&generation.prompt);
        if is_prefill {
            self.script.prefill_hits.lock().unwrap().push((generation.prompt.len(), cached));
            self.engine.lock().unwrap().serve(&generation.prompt);
        } else {
            self.script.computed.lock().unwrap().push(generation.computed());
            self.engine.lock().unwrap().serve(&generation.computed());
        }
        if !is_prefill && self.kind.make == Make::BidirectionalVllm {
            let (id, tokens) = (fastrand::u64(..).to_string(), generation.computed());
            let params =
                json!({"do_remote_decode": true, "remote_request_id": id, "remote_num_tokens": tokens.len()});
            gained["kv_transfer_params"] = self.offer(id, params, tokens);
        }
        let gain = |mut answer: Value| {
            for (name, value) in gained.as_object().unwrap() {
                let owner =
                    if name == "disaggregated_params" { &mut answer["choices"][0] } else { &mut answer };
                owner[name] = value.clone();
            }
            answer
        };
        if request["stream"] != true {
            return mishap.map_or_else(|| answer(socket, 200, &gain(generation.whole(cached))), |_| Ok(()));
        }
        let chunks = generation.chunks(cached).into_iter();
        let chunks: Vec<_> = chunks
            .map(|it| if it["choices"][0]["finish_reason"].is_string() { gain(it) } else { it })
            .collect();
        let event = |data: &dyn ToString| format!("data: {}\n\n", data.to_string());
        let mut events: Vec<_> = chunks.iter().map(|it| event(it)).chain([event(&"[DONE]")]).collect();
        let (sent, ending) = match mishap {
            Some(Mishap::Cut(sent) | Mishap::Stall(sent) | Mishap::Ping(sent)) => (sent, String::new()),
            Some(Mishap::CutInside(sent)) => (sent, events.get(sent).map_or("", |it| it.trim_end()).into()),
            Some(Mishap::ErrorThenDone(sent)) => {
                (sent, event(&json!({"error": {"message": "oom", "code": 500}})) + &event(&"[DONE]"))
            }
            Some(Mishap::DoneEarly(sent)) => (sent, event(&"[DONE]")),
            Some(Mishap::Abort(sent)) => (sent, event(&generation.aborted()) + &event(&"[DONE]")),
            _ => (events.len(), String::new()),
        };
        events.truncate(sent);
        write!(socket, "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n")?;
        events.iter().chain([&ending]).try_for_each(|event| socket.write_all(event.as_bytes()))?;
        while let Some(Mishap::Ping(_)) = mishap {
            socket.write_all(b": ping\n\n")?;
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        if let Some(Mishap::Stall(_)) = mishap {
            socket.read_exact(&mut [0])?;
        }
        Ok(())
    }
}

fn answer(mut socket: &TcpStream, status: u16, body: &Value) -> io::Result<()> {
    let (body, head) = (
        body.to_string(),
        "content-type: application/json\r\nconnection: close, x-hop\r\nx-hop: 1\r\nx-own: 1",
    );
    socket.write_all(
        format!("HTTP/1.1 {status} X\r\n{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes(),
    )
}
