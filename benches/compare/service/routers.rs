//! The programs that stand between clients and engines, each started in front of the same servers.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::json;
use tempfile::TempDir;

use super::http::{Connection, request};
use super::indexer::Service;
use super::process::{Process, Programs, ensure_only_loopback, eventually, free_port};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Nginx,
    Smg,
    VllmRouter,
    Kvatlas,
}

pub struct Router {
    pub port: u16,
    pub process: Process,
    _folder: Option<TempDir>,
}

impl Router {
    /// Only kvatlas reads the `tokenizer`.
    pub fn start(kind: Kind, programs: &Programs, urls: &[String], tokenizer: &Path) -> Result<Self> {
        match kind {
            Kind::Nginx => Self::nginx(urls),
            Kind::Smg => Self::peer(programs, "smg", urls),
            Kind::VllmRouter => Self::peer(programs, "vllm_router", urls),
            Kind::Kvatlas => Self::kvatlas(&programs.kvatlas, urls, tokenizer),
        }
    }

    pub fn kvatlas(program: &Path, urls: &[String], tokenizer: &Path) -> Result<Self> {
        let port = free_port()?;
        let flags = format!("--proxy-listen 127.0.0.1:{port} --tokenizer m={}", tokenizer.display());
        let mut service = Service::kvatlas(program, &flags)?;
        for (worker, url) in urls.iter().enumerate() {
            service.put(worker, &json!({"url": url}))?;
        }
        service.await_all(urls.len(), |row| row["health"] == "healthy" && row["state"] == "idle")?;
        service.call("POST", "/v1/tokenize", &json!({"model": "m", "prompt": "Load the tokenizer."}))?;
        Ok(Self { port, process: service.process, _folder: None })
    }

    /// With its cache-aware policy, no limit on open requests, and no line of log for each.
    fn peer(programs: &Programs, module: &str, urls: &[String]) -> Result<Self> {
        ensure_only_loopback()?;
        let (port, metrics) = (free_port()?, free_port()?);
        let flags = format!(
            "-m {module}.launch_router --policy cache_aware --log-level error --host 127.0.0.1 --port {port} \
             --prometheus-host 127.0.0.1 --prometheus-port {metrics} --worker-urls"
        );
        let process = Process::start(Command::new(&programs.python).args(flags.split(' ')).args(urls))?;
        eventually(|| Connection::open(port)?.call(&request("GET", "/readiness", &json!(null))))?;
        Ok(Self { port, process, _folder: None })
    }

    /// One process, which keeps its connections, logs nothing, holds bodies in memory and does not buffer answers.
    pub fn nginx(urls: &[String]) -> Result<Self> {
        let (port, folder) = (free_port()?, tempfile::tempdir()?);
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path .;"))
            .concat();
        let servers: String = urls.iter().map(|url| url.replace("http://", "server ") + ";").collect();
        let config = format!(
            "daemon off; master_process off; user root; pid pid; events {{ worker_connections 8192; }}
             http {{
                 {temporary} access_log off; keepalive_requests 1000000; client_body_buffer_size 1m;
                 upstream engine {{ {servers} keepalive 64; keepalive_requests 1000000; keepalive_timeout 2s; }}
                 server {{
                     listen 127.0.0.1:{port} backlog=4096;
                     proxy_http_version 1.1; proxy_set_header connection '';
                     location / {{ proxy_pass http://engine; }}
                     location /v1/chat/ {{ proxy_pass http://engine; proxy_buffering off; }}
                 }}
             }}"
        );
        std::fs::write(folder.path().join("nginx.conf"), config)?;
        let mut command = Command::new("nginx");
        let process =
            Process::start(command.arg("-p").arg(folder.path()).args(["-c", "nginx.conf", "-e", "stderr"]))?;
        eventually(|| Connection::open(port))?;
        Ok(Self { port, process, _folder: Some(folder) })
    }
}
