//! A running `kvatlas serve`.

use std::fs::File;
use std::process::{Child, Command};

use reqwest::blocking::{Client, RequestBuilder};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::engine::Engine;
use crate::{PATIENCE, eventually};

pub(crate) fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvatlas"));
    command.args(arguments).env_clear();
    command
}

pub(crate) struct Kvatlas {
    pub(crate) url: String,
    pub(crate) token: Option<&'static str>,
    child: Background,
    log: NamedTempFile,
    client: Client,
}

impl Kvatlas {
    pub(crate) fn start(flags: &[&str]) -> Self {
        Self::spawn(command(&["serve"]).args(flags).env("KVATLAS_LISTEN", "127.0.0.1:0"))
    }

    pub(crate) fn spawn(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        command.args(["--log-format=json", "--log-level=debug"]).stderr(File::create(&log).unwrap());
        let client = Client::builder().no_proxy().timeout(PATIENCE).build().unwrap();
        let mut this =
            Self { url: String::new(), token: None, child: Background::spawn(command), log, client };
        this.url = format!("http://{}", this.logged("listening")["address"].as_str().unwrap());
        this
    }

    pub(crate) fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    /// Waits for a line with this message.
    #[track_caller]
    pub(crate) fn logged(&self, message: &str) -> Value {
        let find = || {
            let log = self.log();
            let mut lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
            lines.find(|line| line["message"] == message).ok_or(log.clone())
        };
        eventually(|| find().err(), None);
        find().unwrap()
    }

    pub(crate) fn request(&self, method: &str, path: &str) -> RequestBuilder {
        let request = self.client.request(method.parse().unwrap(), format!("{}{path}", self.url));
        self.token.into_iter().fold(request, |request, token| request.bearer_auth(token))
    }

    /// The status, and the answer if it is JSON.
    pub(crate) fn call(&self, method: &str, path: &str, body: impl ToString) -> (u16, Value) {
        let response = self.request(method, path).body(body.to_string()).send().unwrap();
        (response.status().as_u16(), response.json().unwrap_or_default())
    }

    /// Until then it saves no snapshot.
    pub(crate) fn await_ready(&self) {
        eventually(|| self.call("GET", "/readyz", "").0, 200);
    }

    pub(crate) fn register(&self, name: &str, spec: Value) {
        let (status, answer) = self.call("PUT", &format!("/v1/workers/{name}"), spec);
        assert_eq!(status, 200, "{answer}");
    }

    /// Registers a new engine, and waits until it is heard.
    pub(crate) fn join(&self, name: &str) -> Engine {
        let engine = Engine::start();
        self.register(name, engine.spec());
        engine.await_subscriber();
        engine
    }

    /// One field of every row.
    pub(crate) fn column(&self, field: &str) -> Value {
        let rows = self.call("GET", "/v1/workers", "").1["workers"].take();
        rows.as_array().unwrap().iter().map(|row| row[field].clone()).collect()
    }

    /// Waits for these workers and their `cached_tokens`, best first.
    #[track_caller]
    pub(crate) fn expect(&self, tokens: &[u32], scores: &[(&str, u32)]) {
        let observe = || {
            let answer = self.call("POST", "/v1/score", json!({"model": "m", "token_ids": tokens})).1;
            let pair = |row: &Value| json!([row["worker"], row["cached_tokens"]]);
            answer["scores"].as_array().map_or(answer.clone(), |rows| rows.iter().map(pair).collect())
        };
        eventually(observe, json!(scores));
    }

    /// The first row's tokens in the scores and in the likely hits, or 0.
    pub(crate) fn sure_and_likely(&self, mut request: Value) -> [u64; 2] {
        request["model"] = "m".into();
        let (status, answer) = self.call("POST", "/v1/score", request);
        assert!(status == 200 || answer["error"]["code"] == "unknown_model", "{answer}");
        [&answer["scores"][0]["cached_tokens"], &answer["likely"][0]["tokens"]]
            .map(|it| it.as_u64().unwrap_or(0))
    }

    pub(crate) fn metrics(&self) -> String {
        self.request("GET", "/metrics").send().unwrap().text().unwrap()
    }

    pub(crate) fn begin_to_stop(&self) {
        self.child.send_sigterm();
    }

    pub(crate) fn terminate(&mut self) -> Option<i32> {
        self.child.terminate()
    }
}

/// A process that ends with its test.
pub(crate) struct Background(pub(crate) Child);

impl Background {
    pub(crate) fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    fn send_sigterm(&self) {
        let kill = format!("kill -TERM {}", self.0.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// Sends SIGTERM, and returns the exit code.
    pub(crate) fn terminate(&mut self) -> Option<i32> {
        self.send_sigterm();
        eventually(|| self.0.try_wait().unwrap().is_some(), true);
        self.0.wait().unwrap().code()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}
