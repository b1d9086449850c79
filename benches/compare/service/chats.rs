//! Streamed chats, and the clients that send them.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Result, anyhow, ensure};
use kvatlas_prompt::{Dialect, Model, Request};
use kvatlas_wire::{Members, Route};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};

use super::http::request;
use super::vllm::TOKEN;

const SYSTEM_BYTES: usize = 2000;

/// One thread for the servers and their clients, so that the router has the other core.
pub fn runtime() -> Result<Runtime> {
    Ok(Builder::new_multi_thread().worker_threads(1).enable_all().build()?)
}

/// Writes chats from the project's own code and docs. They share only their system message.
pub struct Chats {
    model: Model,
    text: String,
    rng: fastrand::Rng,
    /// The ids of each request so far, by its `user`.
    pub prompts: Vec<Vec<u32>>,
}

impl Chats {
    pub fn new(tokenizer: &Path) -> Result<Self> {
        Ok(Self {
            model: Model::load(&tokenizer.to_string_lossy()).map_err(|cause| anyhow!(cause))?,
            text: crate::text::own_sources()?.concat(),
            rng: fastrand::Rng::with_seed(1),
            prompts: Vec::new(),
        })
    }

    pub fn opening(&self) -> Vec<Value> {
        vec![json!({"role": "system", "content": self.text[..self.text.floor_char_boundary(SYSTEM_BYTES)]})]
    }

    pub fn message(&mut self, role: &str, bytes: usize) -> Value {
        let start = self.rng.usize(..self.text.len() - bytes);
        let [start, end] = [start, start + bytes].map(|at| self.text.floor_char_boundary(at));
        json!({"role": role, "content": format!("{:x}\n{}", self.rng.u64(..), &self.text[start..end])})
    }

    pub fn request(&mut self, messages: &[Value]) -> Result<Arc<[u8]>> {
        let user = self.prompts.len().to_string();
        let body = json!({"model": "m", "messages": messages, "stream": true, "user": user});
        let (members, mut ids) = (Members::parse(body.to_string())?, Vec::new());
        let chat = Request { route: Route::Chat, members, dialect: Dialect::Vllm };
        let tokenized = self.model.tokenize(&chat, |piece| {
            ids.extend_from_slice(piece);
            ControlFlow::Continue(())
        });
        tokenized.map_err(|shortfall| anyhow!(shortfall.message))?;
        self.prompts.push(ids);
        Ok(request("POST", Route::Chat.path(), &body).into())
    }
}

pub struct Client {
    socket: TcpStream,
    /// The tokens that this client and its like have received.
    received: Arc<AtomicUsize>,
}

impl Client {
    pub async fn connect(port: u16, received: Arc<AtomicUsize>) -> Result<Self> {
        let socket = TcpStream::connect(("127.0.0.1", port)).await?;
        socket.set_nodelay(true)?;
        Ok(Self { socket, received })
    }

    /// Fails unless the whole reply arrives.
    pub async fn ask(mut self, request: Arc<[u8]>, reply_tokens: usize) -> Result<Self> {
        self.socket.write_all(&request).await?;
        let (mut input, mut tokens, mut has_head) = (Vec::with_capacity(4096), 0, false);
        while !input.ends_with(b"\r\n0\r\n\r\n") {
            let old = input.len();
            ensure!(self.socket.read_buf(&mut input).await? > 0, "the answer broke off");
            let is_success = std::mem::replace(&mut has_head, true) || input.starts_with(b"HTTP/1.1 200");
            ensure!(is_success, "{}", String::from_utf8_lossy(&input));
            let fresh = memchr::memchr_iter(TOKEN, &input[old..]).count();
            tokens += fresh;
            self.received.fetch_add(fresh, Relaxed);
            input.drain(..input.len().saturating_sub(8));
        }
        ensure!(tokens == reply_tokens, "{tokens} tokens came, not {reply_tokens}");
        Ok(self)
    }
}
