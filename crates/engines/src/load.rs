//! An engine's load, from either form in which engines tell it.

use std::collections::BTreeMap;

use kvatlas_events::MAX_RANKS;
use kvatlas_route::EngineLoad;
use serde::Deserialize;

use crate::{EngineApi, RequestError};

/// vLLM has two handlers for its metrics, and only the one behind the slash reads the query.
const NAMED_METRICS: &str = "/metrics/?name[]=vllm:num_requests_running&name[]=vllm:num_requests_waiting\
    &name[]=vllm:engine_sleep_state&name[]=vllm:rl_weight_update_operation_duration_seconds_count\
    &name[]=vllm:generation_tokens_total&name[]=vllm:prompt_tokens_total&name[]=vllm:kv_cache_usage_perc\
    &name[]=vllm:cache_config_info&name[]=vllm:external_prefix_cache_queries_total\
    &name[]=process_start_time_seconds";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoadRoute {
    Loads,
    /// Only the metrics that are read, which spares vLLM and us nine tenths of its page.
    NamedMetrics,
    Metrics,
}

impl LoadRoute {
    /// `None` if there is no such route.
    pub async fn read(self, api: EngineApi<'_>) -> Result<Option<Reading>, RequestError> {
        let of_page = |page: Vec<u8>| Reading::of_metrics(&String::from_utf8_lossy(&page));
        Ok(match self {
            Self::Loads => api.get_json("/v1/loads?include=core").await?.map(Reading::of_loads),
            Self::NamedMetrics => api.get(NAMED_METRICS).await?.map(of_page),
            Self::Metrics => api.get("/metrics").await?.map(of_page),
        })
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Reading {
    pub ranks: BTreeMap<u32, EngineLoad>,
    /// When its process began. Only a change matters.
    pub started: Option<f64>,
    pub is_asleep: bool,
    /// How many steps of weight updates vLLM has taken. Only a change matters.
    pub weight_updates: f64,
    /// A sum of figures that move while it computes, if it tells any. Only a change matters.
    pub progress: Option<f64>,
}

/// SGLang's `/v1/loads`.
#[derive(Deserialize)]
pub(crate) struct Loads {
    process_start_time: Option<f64>,
    loads: Vec<RankLoad>,
}

#[derive(Deserialize)]
struct RankLoad {
    dp_rank: Option<u32>,
    num_running_reqs: u32,
    num_waiting_reqs: u32,
    num_waiting_uncached_tokens: Option<u64>,
    num_used_tokens: Option<f64>,
    max_total_num_tokens: Option<u64>,
}

impl Reading {
    pub(crate) fn of_loads(Loads { process_start_time, loads }: Loads) -> Self {
        let of_rank = |it: RankLoad| {
            let load = EngineLoad {
                running: it.num_running_reqs,
                waiting: it.num_waiting_reqs,
                waiting_tokens: it.num_waiting_uncached_tokens,
                capacity_tokens: it.max_total_num_tokens.filter(|&tokens| tokens > 0),
            };
            (it.dp_rank.unwrap_or(0), load)
        };
        Self {
            progress: loads.iter().filter_map(|it| it.num_used_tokens).reduce(|a, b| a + b),
            ranks: loads.into_iter().map(of_rank).collect(),
            started: process_start_time,
            ..Self::default()
        }
    }

    /// Reads a Prometheus page.
    pub(crate) fn of_metrics(page: &str) -> Self {
        let mut reading = Self::default();
        let mut capacity_tokens = None;
        let mut has_other_tier = false;
        for line in page.lines().filter(|line| !line.starts_with('#')) {
            let (name, rest) = line.split_at(line.find(['{', ' ']).unwrap_or(0));
            let (labels, value) = rest.rsplit_once('}').unwrap_or(("", rest));
            let value = || value.split_whitespace().next()?.parse::<f64>().ok();
            let count: fn(&mut EngineLoad) -> &mut u32 = match name {
                "vllm:num_requests_running" | "sglang:num_running_reqs" => |load| &mut load.running,
                "vllm:num_requests_waiting" | "sglang:num_queue_reqs" => |load| &mut load.waiting,
                "vllm:engine_sleep_state" if label(labels, "sleep_state") == Some("awake") => {
                    reading.is_asleep |= value() == Some(0.0);
                    continue;
                }
                "vllm:rl_weight_update_operation_duration_seconds_count" => {
                    reading.weight_updates += value().unwrap_or_default();
                    continue;
                }
                // SGLang counts tokens only when a request ends, but its cache fills as it goes.
                "vllm:generation_tokens_total"
                | "vllm:prompt_tokens_total"
                | "vllm:kv_cache_usage_perc"
                | "sglang:num_used_tokens" => {
                    *reading.progress.get_or_insert_default() +=
                        value().filter(|it| it.is_finite()).unwrap_or_default();
                    continue;
                }
                "vllm:cache_config_info" => {
                    let number = |name| label(labels, name)?.parse::<u64>().ok();
                    let of_blocks = || number("num_gpu_blocks")?.checked_mul(number("block_size")?);
                    capacity_tokens = number("kv_cache_size_tokens").or_else(of_blocks);
                    continue;
                }
                "sglang:max_total_num_tokens" => {
                    capacity_tokens = value().map(|tokens| tokens as u64);
                    continue;
                }
                "vllm:external_prefix_cache_queries_total" => {
                    has_other_tier |= value() > Some(0.0);
                    continue;
                }
                "process_start_time_seconds" => {
                    reading.started = value();
                    continue;
                }
                _ => continue,
            };
            let rank = ["engine", "dp_rank"].iter().find_map(|name| label(labels, name)?.parse().ok());
            if let (Some(value), rank @ ..MAX_RANKS) = (value(), rank.unwrap_or(0)) {
                // SGLang may repeat a figure for each tensor-parallel rank, or split it beside the total.
                let count = count(reading.ranks.entry(rank).or_default());
                *count = (value as u32).max(*count);
            }
        }
        let capacity_tokens = capacity_tokens.filter(|&tokens| tokens > 0 && !has_other_tier);
        reading.ranks.values_mut().for_each(|load| load.capacity_tokens = capacity_tokens);
        reading
    }

    /// For a worker that is one target, whatever ranks it has.
    pub fn total(&self) -> Option<EngineLoad> {
        self.ranks.values().copied().reduce(|a, b| EngineLoad {
            running: a.running.saturating_add(b.running),
            waiting: a.waiting.saturating_add(b.waiting),
            waiting_tokens: a.waiting_tokens.zip(b.waiting_tokens).map(|(a, b)| a.saturating_add(b)),
            capacity_tokens: a.capacity_tokens.zip(b.capacity_tokens).map(|(a, b)| a.saturating_add(b)),
        })
    }
}

pub(crate) fn label<'a>(labels: &'a str, name: &str) -> Option<&'a str> {
    labels
        .split(['{', ','])
        .find_map(|pair| pair.trim().strip_prefix(name)?.strip_prefix("=\"")?.strip_suffix('"'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(running: u32, waiting: u32) -> EngineLoad {
        EngineLoad { running, waiting, ..EngineLoad::default() }
    }

    #[test]
    fn a_real_page_gives_its_one_rank_and_its_start() {
        let page = include_str!("../../../fixtures/samples/vllm-0.32.0-server/metrics.txt");
        let Reading { ranks, started, is_asleep, .. } = Reading::of_metrics(page);
        let idle = EngineLoad { capacity_tokens: Some(2048), ..load(0, 0) };
        assert_eq!((ranks, started.is_some(), is_asleep), ([(0, idle)].into(), true, false));
        let offloading = format!("{page}vllm:external_prefix_cache_queries_total 5");
        assert_eq!(Reading::of_metrics(&offloading).ranks[&0], load(0, 0));
        let asleep = page.replace("sleep_state=\"awake\"} 1.0", "sleep_state=\"awake\"} 0.0");
        assert!(Reading::of_metrics(&asleep).is_asleep);
    }

    #[test]
    fn the_named_metrics_tell_all_that_the_whole_page_does() {
        let real = include_str!("../../../fixtures/samples/vllm-0.32.0-server/metrics.txt");
        let asked: Vec<_> = NAMED_METRICS.split(['=', '&']).collect();
        let is_asked = |line: &&str| line.split(['{', ' ']).next().is_some_and(|name| asked.contains(&name));
        // Every figure is changed, since one that is missing would read like the sample's zeros.
        for value in [" 0.0\n", " 7.0\n"] {
            let samples = real.lines().filter_map(|line| Some(line.rsplit_once(' ')?.0));
            let names = samples.chain(["vllm:rl_weight_update_operation_duration_seconds_count"]);
            let page: String = names.flat_map(|name| [name, value]).collect();
            let named: String = page.split_inclusive('\n').filter(is_asked).collect();
            assert_eq!(Reading::of_metrics(&named), Reading::of_metrics(&page));
            assert!(named.len() * 10 < page.len());
        }
    }

    #[test]
    fn ranks_stay_apart_and_repeats_count_once() {
        let reading = Reading::of_metrics(
            "sglang:num_running_reqs{dp_rank=\"1\",tp_rank=\"0\"} 3.0 1700000000\n\
             sglang:num_running_reqs{dp_rank=\"1\",tp_rank=\"1\"} 3.0\n\
             sglang:num_queue_reqs 2\n\
             sglang:num_queue_reqs{dp_rank=\"1\"} NaN\n\
             vllm:num_requests_waiting_by_reason{engine=\"0\"} 9\n\
             vllm:num_requests_running{engine=\"é",
        );
        assert_eq!(reading.ranks, [(0, load(0, 2)), (1, load(3, 0))].into());
        assert_eq!(reading.total(), Some(load(3, 2)));
    }
}
