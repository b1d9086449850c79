//! Examining a running service, or an engine through a service of our own.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kvatlas_diagnosis::Severity::{Advice, Degraded, Outage};
use kvatlas_diagnosis::{Finding, Group, SAME_TOKENS};
use kvatlas_dispatcher::{Config, VerifyMode};
use kvatlas_engines::{EngineApi, HttpUrl, ModelList, Quirks, read_body};
use kvatlas_gateway::Service;
use reqwest::{Client, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde_json::Value;

use super::Examination;
use crate::values::PromptFile;
use crate::verified::HashFlags;

const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(70);
const MAX_ENGINES_ASKED: usize = 4;
const MAX_ANSWER_BYTES: usize = 64 << 20;

/// What doctor reads of `GET /v1/status`.
#[derive(Deserialize)]
struct Status {
    workers: Vec<Row>,
    groups: Vec<Group>,
    findings: Vec<Finding>,
}

#[derive(Deserialize)]
struct Row {
    name: String,
    model: Option<String>,
    block_size: Option<usize>,
    health_error: Option<String>,
    registration: Registration,
}

#[derive(Deserialize)]
struct Registration {
    url: Option<HttpUrl>,
}

struct Api {
    client: Client,
    url: String,
    token: Option<String>,
}

pub(super) async fn examine(
    url: &HttpUrl,
    token: Option<String>,
    wait: Duration,
    hashes: HashFlags,
    prompt: Option<PromptFile>,
) -> Result<Examination> {
    let client = kvatlas_engines::client::plain().map_err(anyhow::Error::from_boxed)?;
    // Without the token, which an engine must not be sent.
    let (status, body) = fetch(client.get(format!("{url}/v1/workers"))).await.map_err(|error| {
        anyhow!(
            "{url} does not answer ({}); is kvatlas serve, or the engine, running there?",
            error.root_cause()
        )
    })?;
    let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
    if (status.is_success() && answer["workers"].is_array()) || answer["error"]["code"] == "unauthorized" {
        ensure!(
            !hashes.are_given(),
            "a running service has its own hash settings; give them to it, not to doctor"
        );
        return Api { client, url: url.to_string(), token }.examine(prompt).await;
    }
    ensure!(
        answer["error"]["code"] != "unknown_route",
        "{url} is the proxy, or has a path; give the bare address of --listen"
    );
    let models = ModelList::ask(EngineApi { url, client: &client }).await.ok().flatten();
    ensure!(
        !Quirks::of(models.and_then(|list| list.engine())).is_polled,
        "reading TensorRT-LLM's events would take them from their reader; examine the kvatlas that follows it"
    );
    let mut config = Config::default();
    config.verify = VerifyMode::All;
    config.workers.insert(url.to_string(), hashes.spec_for(url));
    let service = Service::on_loopback(config, (Ipv4Addr::LOCALHOST, 0).into()).await?;
    tokio::time::sleep(wait).await;
    Api { client, url: service.url(), token: None }.examine(prompt).await
}

async fn fetch(request: RequestBuilder) -> Result<(StatusCode, Vec<u8>)> {
    let response = request.send().await?;
    let status = response.status();
    let body = read_body(response, MAX_ANSWER_BYTES).await?;
    Ok((status, body.with_context(|| format!("the answer is longer than {MAX_ANSWER_BYTES} bytes"))?))
}

impl Api {
    async fn call(&self, request: RequestBuilder) -> Result<Value> {
        let (status, body) =
            fetch(self.token.iter().fold(request, |request, token| request.bearer_auth(token))).await?;
        let answer: Value = serde_json::from_slice(&body).context("the answer is not JSON")?;
        match status {
            StatusCode::OK => Ok(answer),
            StatusCode::UNAUTHORIZED => bail!("{} needs its token; give --token or KVATLAS_TOKEN", self.url),
            _ => bail!("the service answers {status}: {}", answer["error"]["message"]),
        }
    }

    async fn examine(&self, prompt: Option<PromptFile>) -> Result<Examination> {
        let status = self.call(self.client.get(format!("{}/v1/status", self.url))).await?;
        let Status { workers: rows, groups, mut findings } = serde_json::from_value(status)?;
        // An engine that has stored a block has prefix caching on.
        let silent = rows.iter().filter(|row| row.block_size.is_none() && row.health_error.is_none());
        let engines: BTreeMap<_, _> =
            silent.filter_map(|row| Some((&row.name, row.registration.url.as_ref()?))).collect();
        let probes = engines.into_iter().map(async |(name, url)| {
            let fix = EngineApi { url, client: &self.client }.caching_fix().await?;
            Some(Degraded.finding("prefix_caching_off", "the engine caches no prefixes", fix).on(name))
        });
        findings.extend(futures_util::future::join_all(probes).await.into_iter().flatten());
        if let Some(prompt) = prompt {
            findings.extend(self.try_prompt(prompt, &rows).await?);
        }
        Ok(Examination { streams: rows.len(), diagnosis: findings.into_iter().collect(), groups })
    }

    /// With those of the model's first engine that answers.
    async fn compare_tokens(&self, prompt: &PromptFile, rows: &[Row]) -> Result<Option<Finding>> {
        let ask = self.client.post(format!("{}/v1/tokenize", self.url)).timeout(DOWNLOAD_TIMEOUT);
        let ours = self.call(ask.json(prompt)).await?;
        if let Some(cause) = ours["fallback"]["message"].as_str() {
            return Ok(Some(Degraded.finding("not_tokenized", cause, "see docs/text.md for this reason")));
        }
        // Such ids are the engine's own, or of a format that /tokenize ignores.
        if ours["source"].is_string() {
            return Ok(None);
        }
        let ours = ours["token_ids"].as_array().context("the service's answer has no `token_ids`")?;
        let body: Value =
            prompt.text.clone().into_iter().chain([("model".into(), prompt.model.clone().into())]).collect();
        let is_known = rows.iter().any(|row| row.model == prompt.model);
        for row in rows.iter().filter(|row| row.model == prompt.model || !is_known).take(MAX_ENGINES_ASKED) {
            let Some(url) = &row.registration.url else { continue };
            let (_, answer) =
                fetch(self.client.post(format!("{url}/tokenize")).json(&body)).await.unwrap_or_default();
            let answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
            let Some(theirs) = answer["tokens"].as_array() else { continue };
            let at = ours.iter().zip(theirs).take_while(|(ours, theirs)| ours == theirs).count();
            let [here, there] =
                [ours, theirs].map(|ids| ids.get(at).map_or("the end".into(), Value::to_string));
            let cause = format!("token {at} (from 0) is {here} for kvatlas, but {there} for the engine");
            let fix = "give --tokenizer MODEL=FOLDER with the engine's own tokenizer and chat template";
            return Ok((ours != theirs).then(|| Degraded.finding("tokens_differ", cause, fix).on(&row.name)));
        }
        let fix = "register the workers with their `url`, and check that /tokenize needs no key";
        Ok(Some(Advice.finding("tokens_unchecked", "no engine answers at /tokenize", fix)))
    }

    /// The index holds no tokens, so it can name only the block.
    async fn try_prompt(&self, mut prompt: PromptFile, rows: &[Row]) -> Result<Option<Finding>> {
        let Some(any) = rows.iter().find(|row| row.model.is_some()) else { return Ok(None) };
        let is_only_model = rows.iter().all(|row| row.model.is_none() || row.model == any.model);
        ensure!(
            is_only_model || prompt.model.is_some(),
            "there are several models; give `model` in --prompt"
        );
        prompt.model = prompt.model.or_else(|| any.model.clone());
        if prompt.token_ids.is_none()
            && let Some(finding) = self.compare_tokens(&prompt, rows).await?
        {
            return Ok(Some(finding));
        }
        let answer = self.call(self.client.post(format!("{}/v1/score", self.url)).json(&prompt)).await?;
        if answer["no_worker_scored"] == true {
            let cause = "no worker could be scored, since none of the model's event streams is connected and caught up";
            return Ok(Some(Outage.finding(
                "not_scored",
                cause,
                "mend what any other findings name, and ask again",
            )));
        }
        let (best, length) = (&answer["scores"][0], answer["prompt_tokens"].as_u64().unwrap_or(0) as usize);
        let cached = best["cached_tokens"].as_u64().unwrap_or(0) as usize;
        let row = rows.iter().find(|row| best["worker"] == *row.name).unwrap_or(any);
        let end = cached.saturating_add(row.block_size.unwrap_or(1));
        let cause = format!(
            "{cached} of the prompt's {length} tokens hit: no worker has tokens {cached} to {}, so the prompt differs \
             there from what was stored, or that block was evicted",
            end.saturating_sub(1)
        );
        Ok((end < length).then(|| Degraded.finding("prompt_diverges", cause, SAME_TOKENS)))
    }
}
