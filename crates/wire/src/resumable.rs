//! Which requests can be continued from their token ids.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::stop::Stops;
use crate::{Members, Route};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 256;

/// Each has state that ids do not carry, or would apply to the longer prompt.
const OBSTACLES: [&str; 20] = [
    "echo",
    "logprobs",
    "prompt_logprobs",
    "return_prompt_text",
    "truncate_prompt_tokens",
    "suffix",
    "prompt_embeds",
    "use_beam_search",
    "thinking_token_budget",
    "functions",
    "structured_outputs",
    "structural_tag",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "json_schema",
    "regex",
    "ebnf",
    "stop_regex",
];

/// What the client asked for, as far as a continuation has to honour it.
pub(crate) struct SamplingParams {
    pub(crate) stops: Stops,
    pub(crate) max_tokens: Option<usize>,
    pub(crate) min_tokens: usize,
    pub(crate) ids: bool,
    /// The client has asked for a usage.
    pub(crate) usage: bool,
    pub(crate) skips_special: bool,
}

impl SamplingParams {
    /// The error names the field that stands in the way.
    pub(crate) fn of(route: Route, request: &Members) -> Result<Self, &'static str> {
        let is_set = |name| request.raw(name).is_some_and(|json| !["false", "[]"].contains(&json));
        let unless = |is_fine: bool, name| is_fine.then_some(()).ok_or(name);
        let count = |name| setting::<usize>(request, name);
        let flag = |name| setting::<bool>(request, name);
        unless(flag("stream")? == Some(true), "stream")?;
        OBSTACLES.iter().try_for_each(|&name| unless(!is_set(name), name))?;
        ["n", "best_of"].into_iter().try_for_each(|name| unless(count(name)?.unwrap_or(1) == 1, name))?;
        unless(!is_set("tools") || request.small("tool_choice") == "none", "tools")?;
        unless(
            !is_set("response_format") || request.small("response_format")["type"] == "text",
            "response_format",
        )?;
        let max_tokens = route.schema().resumable_tokens(request)?;
        let strings: Vec<String> = match request.small("stop") {
            Value::Null => Vec::new(),
            Value::String(stop) => vec![stop],
            list => serde_json::from_value(list).map_err(|_| "stop")?,
        };
        unless(
            strings.len() <= MAX_STOPS && strings.iter().all(|it| (1..=MAX_STOP_BYTES).contains(&it.len())),
            "stop",
        )?;
        // A reasoning parser consumes its marks, such as `</think>`, so they never show in a chat's text.
        unless(
            route == Route::Completions || !strings.iter().any(|it| it.contains(['<', '[', '◁'])),
            "stop",
        )?;
        // An engine that is told to keep a stop string also keeps the text of a stop token.
        let are_included = flag("include_stop_str_in_output")?.or(flag("no_stop_trim")?) == Some(true);
        let skips_special = flag("skip_special_tokens")? != Some(false);
        unless(strings.is_empty() || are_included || (skips_special && !is_set("stop_token_ids")), "stop")?;
        unless(flag("include_reasoning")? != Some(false), "include_reasoning")?;
        let options = request.small("stream_options");
        unless(options.is_null() || options.is_object(), "stream_options")?;
        Ok(Self {
            stops: Stops { strings, are_included },
            max_tokens,
            min_tokens: count("min_tokens")?.unwrap_or(0),
            ids: flag("return_token_ids")? == Some(true),
            usage: options["include_usage"] == true,
            skips_special,
        })
    }
}

/// The error is the field's name, if it has another type.
pub(crate) fn setting<T: DeserializeOwned>(
    request: &Members,
    name: &'static str,
) -> Result<Option<T>, &'static str> {
    request.try_get(name).map_err(|_| name)
}
