//! Which of its two KV transceivers a TensorRT-LLM worker runs.

use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

/// A worker's `cache_transceiver_config`, and what else decides its runtime.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TransceiverConfig {
    /// Where a `TRTLLM_USE_*_KVCACHE` variable decides, give its back end in place of `DEFAULT`.
    backend: Option<Backend>,
    /// `auto`, `CPP` or `PYTHON`. Null is `CPP`.
    #[serde(deserialize_with = "null_is_cpp")]
    transceiver_runtime: Runtime,
    /// Null or 0 for none.
    kv_transfer_timeout_ms: Option<u64>,
    /// The runtime that the model's class prefers.
    model_preference: Option<Runtime>,
    /// False under AutoDeploy.
    model_defaults: bool,
    cache_manager_v2: bool,
}

impl Default for TransceiverConfig {
    fn default() -> Self {
        Self {
            backend: None,
            transceiver_runtime: Runtime::Auto,
            kv_transfer_timeout_ms: Some(60_000),
            model_preference: None,
            model_defaults: true,
            cache_manager_v2: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "UPPERCASE")]
enum Backend {
    Default,
    Nixl,
    Ucx,
    Mooncake,
    Mpi,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "UPPERCASE")]
pub(crate) enum Runtime {
    #[serde(rename = "auto")]
    Auto,
    Cpp,
    Python,
}

fn null_is_cpp<'de, D: Deserializer<'de>>(from: D) -> Result<Runtime, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or(Runtime::Cpp))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
pub struct Resolution {
    /// Null if it has no transceiver.
    pub(crate) runtime: Option<Runtime>,
    /// `observed`, `no_backend`, `explicit`, `no_model_defaults`, `model_preference`, `not_nixl`, `no_timeout` or `default`.
    pub rule: &'static str,
    /// The setting to change, if the declared ones cannot work.
    pub problem: Option<&'static str>,
}

impl TransceiverConfig {
    pub(crate) fn backend_name(&self) -> Option<String> {
        self.backend
            .map(|it| format!("{:?}", if it == Backend::Default { Backend::Nixl } else { it }).to_uppercase())
    }

    fn resolve(&self) -> Resolution {
        let Some(backend) = self.backend else {
            return Resolution {
                runtime: None,
                rule: "no_backend",
                problem: Some("set `backend`, without which nothing is transferred"),
            };
        };
        let is_nixl = matches!(backend, Backend::Default | Backend::Nixl);
        let has_timeout = self.kv_transfer_timeout_ms > Some(0);
        let (runtime, rule) = match (self.transceiver_runtime, self.model_preference) {
            (given @ (Runtime::Cpp | Runtime::Python), _) => (given, "explicit"),
            _ if !self.model_defaults => (Runtime::Cpp, "no_model_defaults"),
            (_, Some(preferred @ (Runtime::Cpp | Runtime::Python))) => (preferred, "model_preference"),
            _ if !is_nixl => (Runtime::Cpp, "not_nixl"),
            _ if !has_timeout => (Runtime::Cpp, "no_timeout"),
            _ => (Runtime::Python, "default"),
        };
        let problem = match runtime {
            Runtime::Python if !is_nixl => {
                Some("the Python runtime needs NIXL; set `backend: NIXL` or `transceiver_runtime: CPP`")
            }
            Runtime::Python if !has_timeout => Some(
                "the Python runtime needs a timeout; set `kv_transfer_timeout_ms` or `transceiver_runtime: CPP`",
            ),
            Runtime::Cpp if self.cache_manager_v2 => Some(
                "the C++ runtime cannot use cache manager V2; set `transceiver_runtime: PYTHON` with NIXL",
            ),
            _ => None,
        };
        Resolution { runtime: Some(runtime), rule, problem }
    }
}

/// What a worker shows has precedence, since the same settings mean different things in different releases.
pub(crate) fn resolve(observed: Option<Runtime>, declared: Option<&TransceiverConfig>) -> Option<Resolution> {
    let observed =
        observed.map(|runtime| Resolution { runtime: Some(runtime), rule: "observed", problem: None });
    observed.or_else(|| declared.map(TransceiverConfig::resolve))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_first_rule_that_matches_decides_and_a_choice_is_never_overridden() {
        use Runtime::{Cpp, Python};
        for (config, runtime, rule, problem) in [
            (json!({"transceiver_runtime": "PYTHON"}), None, "no_backend", "`backend`"),
            (json!({"backend": "NIXL", "transceiver_runtime": null}), Some(Cpp), "explicit", ""),
            (
                json!({"backend": "UCX", "transceiver_runtime": "PYTHON", "model_defaults": false}),
                Some(Python),
                "explicit",
                "backend: NIXL",
            ),
            (
                json!({"backend": "NIXL", "model_defaults": false, "model_preference": "PYTHON"}),
                Some(Cpp),
                "no_model_defaults",
                "",
            ),
            (
                json!({"backend": "NIXL", "model_preference": "PYTHON", "kv_transfer_timeout_ms": null}),
                Some(Python),
                "model_preference",
                "timeout_ms",
            ),
            (json!({"backend": "MPI", "cache_manager_v2": true}), Some(Cpp), "not_nixl", "V2"),
            (json!({"backend": "DEFAULT", "kv_transfer_timeout_ms": null}), Some(Cpp), "no_timeout", ""),
            (json!({"backend": "DEFAULT"}), Some(Python), "default", ""),
        ] {
            let config: TransceiverConfig = serde_json::from_value(config).unwrap();
            assert_eq!(serde_json::from_value::<TransceiverConfig>(json!(config)).unwrap(), config);
            let resolved = resolve(None, Some(&config)).unwrap();
            assert_eq!((resolved.runtime, resolved.rule), (runtime, rule));
            assert!(
                resolved
                    .problem
                    .map_or(problem.is_empty(), |text| !problem.is_empty() && text.contains(problem)),
                "{config:?}"
            );
            assert_eq!(resolve(Some(Cpp), Some(&config)).unwrap().rule, "observed");
        }
    }
}
