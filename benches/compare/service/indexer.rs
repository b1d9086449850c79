//! A running service that takes events and gives scores: kvatlas, or Dynamo's indexer.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::http::{Connection, request};
use super::process::{Process, Programs, ensure_only_loopback, eventually, free_port};
use crate::workload::BLOCK_TOKENS;

pub struct Service {
    is_dynamo: bool,
    pub port: u16,
    connection: Connection,
    pub process: Process,
}

impl Service {
    pub fn kvatlas(program: &Path, flags: &str) -> Result<Self> {
        let port = free_port()?;
        Self::start(program, &format!("serve --listen 127.0.0.1:{port} {flags}"), port, false)
    }

    pub fn dynamo(programs: &Programs, flags: &str) -> Result<Self> {
        ensure_only_loopback()?;
        let port = free_port()?;
        Self::start(&programs.python, &format!("-m dynamo.indexer --port {port} {flags}"), port, true)
    }

    fn start(program: &Path, arguments: &str, port: u16, is_dynamo: bool) -> Result<Self> {
        let process = Process::start(Command::new(program).args(arguments.split_whitespace()))?;
        let connection =
            eventually(|| Connection::open(port)).with_context(|| format!("{arguments} did not start"))?;
        Ok(Self { is_dynamo, port, connection, process })
    }

    pub fn call(&mut self, method: &str, path: &str, body: &Value) -> Result<Value> {
        self.connection.call(&request(method, path, body))
    }

    pub fn register(&mut self, worker: usize, events: &str) -> Result<Value> {
        if self.is_dynamo {
            let (id, size) = (worker, BLOCK_TOKENS);
            let spec = json!({"instance_id": id, "model_name": "m", "block_size": size, "endpoint": events});
            return self.call("POST", "/register", &spec);
        }
        self.put(worker, &json!({"model": "m", "events": events}))
    }

    /// For kvatlas alone, as are [`Service::rows`] and [`Service::await_all`].
    pub fn put(&mut self, worker: usize, spec: &Value) -> Result<Value> {
        self.call("PUT", &format!("/v1/workers/{worker}"), spec)
    }

    pub fn rows(&mut self) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.call("GET", "/v1/workers", &Value::Null)?["workers"].take())?)
    }

    /// Waits until there are so many streams, and all of them meet the condition.
    pub fn await_all(&mut self, streams: usize, is_ready: impl Fn(&Value) -> bool) -> Result<()> {
        eventually(|| {
            // A long list takes a share of the cores.
            std::thread::sleep(std::time::Duration::from_micros(50 * streams as u64));
            let rows = self.rows()?;
            let behind: Vec<_> = rows.iter().filter(|row| !is_ready(row)).collect();
            ensure!(behind.is_empty(), "{} streams are not ready, such as {}", behind.len(), behind[0]);
            ensure!(rows.len() == streams, "there are {} streams, not {streams}", rows.len());
            Ok(())
        })
    }

    /// For a prompt of these whole blocks and one more token, which neither counts.
    pub fn score_request(&self, blocks: &[u32]) -> Vec<u8> {
        let tokens = [blocks, &[0]].concat();
        match self.is_dynamo {
            false => request("POST", "/v1/score", &json!({"model": "m", "token_ids": tokens})),
            true => request("POST", "/query", &json!({"model_name": "m", "token_ids": tokens})),
        }
    }

    /// Fails unless each worker is said to have this many blocks of the prompt.
    pub fn check(&mut self, tokens: &[u32], truth: &[usize]) -> Result<()> {
        let answer = self.connection.call(&self.score_request(tokens))?;
        let ours = answer["scores"].as_array().into_iter().flatten();
        let theirs = answer["instances"].as_object().into_iter().flatten();
        let rows = ours.map(|row| (row["worker"].as_str(), &row["cached_tokens"]));
        let mut hits = vec![0; truth.len()];
        for (worker, tokens) in
            rows.chain(theirs.map(|(id, row)| (Some(id.as_str()), &row["longest_matched"])))
        {
            let hit =
                hits.get_mut(worker.context("no worker")?.parse::<usize>()?).context("no such worker")?;
            *hit = tokens.as_u64().context("no score")? as usize / BLOCK_TOKENS;
        }
        ensure!(hits == truth, "the service answered {hits:?}, not {truth:?}");
        Ok(())
    }
}
