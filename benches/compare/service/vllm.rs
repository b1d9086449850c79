//! Stand-ins for vLLM servers, which cost little enough that a thousand fit beside the router.
//!
//! Their routes, chunks and metrics are those of vLLM 0.32. Each streams one chunk a step, and publishes its blocks.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use hashbrown::HashSet;
use kvatlas_events::{Attention, EngineHash, Location};
use kvatlas_stream::Publisher;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{Instant, sleep_until, timeout};

use super::engines::payload;
use super::http::content_length;
use crate::workload::BLOCK_TOKENS;

const METRICS: &str = include_str!("../../../fixtures/samples/vllm-0.32.0-server/metrics.txt");
const RUNNING: &str = "vllm:num_requests_running{";
const IDLE_LIMIT: Duration = Duration::from_secs(5);
/// The text of each generated token, by which a client counts them.
pub const TOKEN: u8 = b'~';

#[derive(Default)]
pub struct Behaviour {
    pub step: Duration,
    pub reply_tokens: usize,
    /// The ids of the prompts, by the number in a request's `user`.
    pub prompts: Vec<Vec<u32>>,
    /// So many requests of another router are always running.
    pub other_requests: usize,
    /// It answers with the whole page whichever metrics are asked for.
    pub ignores_names: bool,
}

pub struct Servers {
    pub urls: Vec<String>,
    pub shared: Arc<Shared>,
}

pub struct Shared {
    behaviour: Behaviour,
    origin: Instant,
    hasher: RandomState,
    pub probes: AtomicUsize,
    pub probe_bytes: AtomicUsize,
    /// A sum, over the chats, of those that were running on the same server when each arrived.
    pub company: AtomicUsize,
    /// Of the prompts.
    pub cached_tokens: AtomicUsize,
}

struct Server {
    shared: Arc<Shared>,
    /// Engines do not step together.
    phase: Duration,
    running: AtomicUsize,
    cache: Mutex<(Publisher, HashSet<EngineHash>)>,
    /// The last query for metrics, and the page before and after the number of running requests.
    page: Mutex<Option<(String, [String; 2])>>,
}

impl Servers {
    /// They end with the runtime.
    pub async fn start(count: usize, behaviour: Behaviour) -> Result<Self> {
        let shared = Arc::new(Shared {
            behaviour,
            origin: Instant::now(),
            hasher: RandomState::new(),
            probes: 0.into(),
            probe_bytes: 0.into(),
            company: 0.into(),
            cached_tokens: 0.into(),
        });
        let mut urls = Vec::new();
        for number in 0..count {
            let socket = TcpSocket::new_v4()?;
            socket.bind("127.0.0.1:0".parse()?)?;
            urls.push(format!("http://{}", socket.local_addr()?));
            let server = Arc::new(Server {
                shared: shared.clone(),
                phase: shared.behaviour.step.mul_f64(number as f64 / count as f64),
                running: 0.into(),
                cache: Mutex::new((Publisher::on_loopback().await?, HashSet::new())),
                page: Mutex::default(),
            });
            tokio::spawn(server.accept(socket.listen(4096)?));
        }
        Ok(Self { urls, shared })
    }
}

impl Server {
    async fn accept(self: Arc<Self>, listener: TcpListener) {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(self.clone().serve(socket));
        }
    }

    async fn serve(self: Arc<Self>, mut socket: TcpStream) -> Result<()> {
        socket.set_nodelay(true)?;
        let mut input = Vec::with_capacity(4096);
        while timeout(IDLE_LIMIT, socket.read_buf(&mut input)).await?? > 0 {
            let mut headers = [httparse::EMPTY_HEADER; 32];
            let mut head = httparse::Request::new(&mut headers);
            let httparse::Status::Complete(start) = head.parse(&input)? else { continue };
            if input.len() < start + content_length(head.headers)? {
                continue;
            }
            match head.path.context("no path")? {
                "/v1/chat/completions" => self.stream(&mut socket, user_of(&input[start..])).await?,
                path => socket.write_all(self.answer(path).as_bytes()).await?,
            }
            input.clear();
        }
        Ok(())
    }

    fn answer(&self, target: &str) -> String {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let body = match path {
            "/health" => Some(String::new()),
            "/version" => Some(json!({"version": "0.32.0"}).to_string()),
            "/v1/models" => {
                let card =
                    json!({"id": "m", "object": "model", "owned_by": "vllm", "max_model_len": 131_072});
                Some(json!({"object": "list", "data": [card]}).to_string())
            }
            "/kv_event_sources" => {
                let source = self.cache.lock().expect("no panic").0.source().clone();
                let replay = source.replay.map(|it| it.to_string());
                Some(
                    json!({"0": {"endpoint": source.events.to_string(), "replay_endpoint": replay}})
                        .to_string(),
                )
            }
            // Only the route with a slash reads the query.
            "/metrics/" if !self.shared.behaviour.ignores_names => Some(self.metrics(query)),
            "/metrics" | "/metrics/" => Some(self.metrics("")),
            _ => None,
        };
        let (status, body) = body.map_or(("404 Not Found", String::new()), |body| ("200 OK", body));
        self.shared.probes.fetch_add(1, Relaxed);
        self.shared.probe_bytes.fetch_add(body.len(), Relaxed);
        format!(
            "HTTP/1.1 {status}\r\ncontent-type: text/plain\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        )
    }

    fn metrics(&self, query: &str) -> String {
        let mut page = self.page.lock().expect("no panic");
        page.take_if(|(last, _)| last != query);
        let (_, [before, after]) = page.get_or_insert_with(|| (query.into(), page_for(query)));
        format!("{before}{}.0{after}", self.running.load(Relaxed) + self.shared.behaviour.other_requests)
    }

    async fn stream(&self, socket: &mut TcpStream, user: Option<usize>) -> Result<()> {
        let Behaviour { step, reply_tokens, prompts, .. } = &self.shared.behaviour;
        let prompt = user.and_then(|user| prompts.get(user)).map_or(&[][..], Vec::as_slice);
        self.shared.company.fetch_add(self.running.fetch_add(1, Relaxed), Relaxed);
        let head = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\ntransfer-encoding: chunked\r\n\r\n";
        socket.write_all(head.as_bytes()).await?;
        let mut last = self.store(None, prompt);
        let id = fastrand::u64(..);
        let event = |choices: &str, rest: &str| {
            let start = r#""object":"chat.completion.chunk","created":1798172500,"model":"m""#;
            http_chunk(&format!(
                "data: {{\"id\":\"chatcmpl-{id:016x}\",{start},\"choices\":[{choices}]{rest}}}\n\n"
            ))
        };
        let choice = |delta: &str, reason: &str| {
            let fields = format!(r#""logprobs":null,"finish_reason":{reason},"token_ids":null"#);
            event(&format!(r#"{{"index":0,"delta":{{{delta}}},{fields}}}"#), "")
        };
        let text = format!(r#""content":" w{}rd""#, char::from(TOKEN));
        let (role, usual) = (choice(r#""role":"assistant","content":"""#, "null"), choice(&text, "null"));
        let usage = json!({"prompt_tokens": prompt.len(), "completion_tokens": reply_tokens});
        let end =
            [event("", &format!(r#","usage":{usage}"#)), http_chunk("data: [DONE]\n\n"), http_chunk("")];
        let steps = self.shared.origin.elapsed().div_duration_f64(*step) as u32;
        for token in 1..=*reply_tokens {
            sleep_until(self.shared.origin + self.phase + *step * (steps + token as u32)).await;
            match token {
                1 => socket.write_all([&*role, &usual].concat().as_bytes()).await?,
                _ if token < *reply_tokens => socket.write_all(usual.as_bytes()).await?,
                _ => socket.write_all((choice(&text, r#""length""#) + &end.concat()).as_bytes()).await?,
            }
            if token % BLOCK_TOKENS == 0 && last.is_some() {
                last = self.store(last, &[(); BLOCK_TOKENS].map(|()| fastrand::u32(..128_000)));
            }
        }
        self.running.fetch_sub(1, Relaxed);
        Ok(())
    }

    /// Publishes the whole blocks that it lacks, and returns the last one's hash.
    fn store(&self, parent: Option<EngineHash>, tokens: &[u32]) -> Option<EngineHash> {
        let (publisher, held) = &mut *self.cache.lock().expect("no panic");
        let mut chain = vec![parent];
        for block in tokens.chunks_exact(BLOCK_TOKENS) {
            chain.push(Some(EngineHash(self.shared.hasher.hash_one((chain[chain.len() - 1], block)))));
        }
        let hashes: Vec<_> = chain[1..].iter().flatten().copied().collect();
        let hit = hashes.iter().take_while(|&hash| held.contains(hash)).count();
        self.shared.cached_tokens.fetch_add(hit * BLOCK_TOKENS, Relaxed);
        if hit < hashes.len() {
            held.extend(&hashes[hit..]);
            let tokens = (&tokens[hit * BLOCK_TOKENS..hashes.len() * BLOCK_TOKENS], BLOCK_TOKENS as u32);
            let place = (Location::default(), Attention::Full);
            publisher.publish(&payload(|batch| batch.stored(chain[hit], &hashes[hit..], tokens, place)));
        }
        hashes.last().copied()
    }
}

fn http_chunk(text: &str) -> String {
    format!("{:x}\r\n{text}\r\n", text.len())
}

fn user_of(body: &[u8]) -> Option<usize> {
    const KEY: &[u8] = br#""user":""#;
    let value = &body[memchr::memmem::rfind(body, KEY)? + KEY.len()..];
    str::from_utf8(&value[..memchr::memchr(b'"', value)?]).ok()?.parse().ok()
}

/// As Python's `prometheus_client` filters: the samples of these names, each with its family's comments.
fn page_for(query: &str) -> [String; 2] {
    let names: Vec<_> = query.split('&').filter_map(|pair| Some(pair.split_once('=')?.1)).collect();
    let is_wanted = |line: &&str| {
        let name = line.trim_start_matches("# HELP ").trim_start_matches("# TYPE ").split([' ', '{']).next();
        names.is_empty() || name.is_some_and(|name| names.contains(&name))
    };
    let page: String = METRICS.split_inclusive('\n').filter(is_wanted).collect();
    let line_end = page.find(RUNNING).and_then(|start| Some(start + page[start..].find('\n')?));
    line_end.map_or_else(Default::default, |end| [page[..end - "0.0".len()].into(), page[end..].into()])
}
