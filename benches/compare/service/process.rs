//! A program under measurement, and what it has cost so far.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::unistd::Pid;

const PATIENCE: Duration = Duration::from_secs(60);
pub const MIB: f64 = (1 << 20) as f64;

#[derive(clap::Args)]
pub struct Programs {
    /// A release build
    #[arg(long, default_value = "../target/release/kvatlas")]
    pub kvatlas: PathBuf,
    /// An earlier build, with which `following` compares it
    #[arg(long)]
    pub baseline: Option<PathBuf>,
    /// A Python that has ai-dynamo-runtime, smg and vllm-router
    #[arg(long, default_value = "target/peers/bin/python")]
    pub python: PathBuf,
}

pub struct Process(Child);

pub fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

/// Retries until it succeeds, or has failed for too long.
pub fn eventually<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(2)),
            outcome => return outcome,
        }
    }
}

/// A peer may listen on every interface.
pub fn ensure_only_loopback() -> Result<()> {
    let routes = fs::read_to_string("/proc/net/route")?.lines().skip(1).count();
    ensure!(routes == 0, "the peers need a network with only loopback, which `make bench` gives them");
    Ok(())
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).expect("it is our child");
    }
}

impl Process {
    pub fn start(command: &mut Command) -> Result<Self> {
        let started = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        Ok(Self(started.with_context(|| format!("cannot run {:?}", command.get_program()))?))
    }

    pub fn wait(&mut self) -> Result<()> {
        ensure!(self.0.wait()?.success(), "it has failed");
        Ok(())
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id() as i32)
    }

    /// Of all its threads.
    pub fn cpu_time(&self) -> Result<CpuTime> {
        let seconds = Duration::from(nix::time::clock_getcpuclockid(self.pid())?.now()?).as_secs_f64();
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.pid()))?;
        let after_name: Vec<_> = stat.rsplit(") ").next().unwrap_or_default().split(' ').collect();
        Ok(CpuTime { seconds, user_ticks: after_name[11].parse()?, kernel_ticks: after_name[12].parse()? })
    }

    pub fn threads_named(&self, prefix: &str) -> Result<Vec<Pid>> {
        let has_name = |task: &fs::DirEntry| {
            fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name.starts_with(prefix))
        };
        let tasks = fs::read_dir(format!("/proc/{}/task", self.pid()))?.flatten().filter(has_name);
        tasks.map(|task| Ok(Pid::from_raw(task.file_name().to_string_lossy().parse()?))).collect()
    }

    pub fn seconds_of(&self, threads: &[Pid]) -> Result<f64> {
        let seconds = |thread| {
            let stat = fs::read_to_string(format!("/proc/{}/task/{thread}/schedstat", self.pid()))?;
            Ok(stat.split(' ').next().context("empty")?.parse::<f64>()? / 1e9)
        };
        threads.iter().map(seconds).sum()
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
