//! What engines and their sidecars take as the router's word, and so must not come from a client.

pub(crate) const RANK_HEADER: &str = "x-data-parallel-rank";
/// llm-d's sidecar in a decode pod has this address prefill first.
pub(crate) const PREFILLER_HEADER: &str = "x-prefiller-host-port";

pub(crate) fn is_steering_header(name: &str) -> bool {
    ["x-prefiller-", "x-encoder-", "x-data-parallel-", "x-trtllm-disagg-"]
        .iter()
        .any(|start| name.starts_with(start))
}

/// These make a worker dial an address, or choose its rank or its prompt behind the router's back.
pub(crate) fn is_steering_field(field: &str) -> bool {
    field.starts_with("bootstrap_")
        || matches!(
            field,
            "kv_transfer_params"
                | "ec_transfer_params"
                | "disaggregated_params"
                | "prompt_token_ids"
                | "input_ids"
                | "data_parallel_rank"
                | "routed_dp_rank"
                | "disagg_prefill_dp_rank"
        )
}
