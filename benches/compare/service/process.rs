//! A running service of either kind, and what it has cost so far.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::unistd::Pid;
use serde_json::{Value, json};

use super::http::{Connection, request};
use crate::workload::BLOCK_TOKENS;

const PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Programs {
    /// A release build
    #[arg(long, default_value = "../target/release/kvatlas")]
    kvatlas: PathBuf,
    /// A Python that has ai-dynamo-runtime
    #[arg(long, default_value = "target/dynamo/bin/python")]
    pub python: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Kvatlas,
    KvatlasUnverified,
    /// With the proxy's port.
    KvatlasProxy(u16),
    Dynamo,
    DynamoOneThread,
}

pub struct Service {
    kind: Kind,
    pub port: u16,
    connection: Connection,
    process: Process,
}

pub struct Process(pub Child);

pub fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).expect("it is our child");
    }
}

/// Retries until it succeeds, or has failed for too long.
pub fn eventually<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(20)),
            outcome => return outcome,
        }
    }
}

impl Service {
    pub fn start(kind: Kind, programs: &Programs) -> Result<Self> {
        let port = free_port()?;
        let (program, arguments) = match kind {
            Kind::Kvatlas => (&programs.kvatlas, format!("serve --listen 127.0.0.1:{port}")),
            Kind::KvatlasUnverified => {
                (&programs.kvatlas, format!("serve --listen 127.0.0.1:{port} --verify off"))
            }
            Kind::KvatlasProxy(proxy) => (
                &programs.kvatlas,
                format!("serve --listen 127.0.0.1:{port} --proxy-listen 127.0.0.1:{proxy}"),
            ),
            _ => {
                let routes = fs::read_to_string("/proc/net/route")?.lines().skip(1).count();
                ensure!(
                    routes == 0,
                    "Dynamo listens on every interface; `make bench` gives it a network of its own"
                );
                (
                    &programs.python,
                    format!(
                        "-m dynamo.indexer --port {port}{}",
                        if kind == Kind::Dynamo { "" } else { " --threads 1" }
                    ),
                )
            }
        };
        let mut command = Command::new(program);
        command.args(arguments.split(' ')).stdout(Stdio::null()).stderr(Stdio::null());
        let process = Process(command.spawn().with_context(|| format!("cannot run {program:?}"))?);
        let connection =
            eventually(|| Connection::open(port)).with_context(|| format!("{kind:?} did not start"))?;
        Ok(Self { kind, port, connection, process })
    }

    pub fn call(&mut self, method: &str, path: &str, body: &Value) -> Result<Value> {
        self.connection.call(&request(method, path, body))
    }

    pub fn register(&mut self, worker: usize, events: &str) -> Result<Value> {
        let for_dynamo =
            json!({"instance_id": worker, "model_name": "m", "block_size": BLOCK_TOKENS, "endpoint": events});
        match self.kind {
            Kind::Kvatlas | Kind::KvatlasUnverified | Kind::KvatlasProxy(_) => {
                self.call("PUT", &format!("/v1/workers/{worker}"), &json!({"model": "m", "events": events}))
            }
            _ => self.call("POST", "/register", &for_dynamo),
        }
    }

    /// For a prompt of these whole blocks and one more token, which neither counts.
    pub fn score_request(&self, blocks: &[u32]) -> Vec<u8> {
        let tokens = [blocks, &[0]].concat();
        match self.kind {
            Kind::Kvatlas | Kind::KvatlasUnverified | Kind::KvatlasProxy(_) => {
                request("POST", "/v1/score", &json!({"model": "m", "token_ids": tokens}))
            }
            _ => request("POST", "/query", &json!({"model_name": "m", "token_ids": tokens})),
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
        ensure!(hits == truth, "{:?} answered {hits:?}, not {truth:?}", self.kind);
        Ok(())
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.process.0.id() as i32)
    }

    /// Of all its threads.
    pub fn cpu_time(&self) -> Result<CpuTime> {
        let seconds = Duration::from(nix::time::clock_getcpuclockid(self.pid())?.now()?).as_secs_f64();
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.pid()))?;
        let after_name: Vec<_> = stat.rsplit(") ").next().unwrap_or_default().split(' ').collect();
        Ok(CpuTime { seconds, user_ticks: after_name[11].parse()?, kernel_ticks: after_name[12].parse()? })
    }

    pub fn resident_bytes(&self) -> Result<f64> {
        Ok(self.status("VmRSS:")? * 1024.0)
    }

    pub fn threads(&self) -> Result<f64> {
        self.status("Threads:")
    }

    fn status(&self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid()))?;
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
        Ok(value.with_context(|| format!("no {field}"))?.parse()?)
    }
}

#[derive(Clone, Copy)]
pub struct CpuTime {
    seconds: f64,
    user_ticks: f64,
    kernel_ticks: f64,
}

impl CpuTime {
    /// The seconds used, and the part of them that went to the kernel.
    pub fn since(self, before: Self) -> [f64; 2] {
        let (user, kernel) = (self.user_ticks - before.user_ticks, self.kernel_ticks - before.kernel_ticks);
        let seconds = self.seconds - before.seconds;
        [seconds, seconds * kernel / (user + kernel)]
    }
}
