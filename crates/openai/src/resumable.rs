//! Which requests can be continued from their token ids.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::stop::Stops;
use crate::{Members, Operation};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 256;
/// Of a completion.
const DEFAULT_MAX_TOKENS: usize = 16;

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
    pub(crate) usage: bool,
    pub(crate) skips_special: bool,
}

impl SamplingParams {
    /// The error names the field that stands in the way.
    pub(crate) fn of(operation: Operation, request: &Members) -> Result<Self, &'static str> {
        let is_set = |name| request.raw(name).is_some_and(|json| !["false", "[]"].contains(&json));
        let unless = |is_fine: bool, name| is_fine.then_some(()).ok_or(name);
        let count = |name| request.raw(name).map(|_| request.get(name).ok_or(name)).transpose();
        let flag = |name| request.raw(name).map(|_| request.get(name).ok_or(name)).transpose();
        unless(flag("stream")? == Some(true), "stream")?;
        OBSTACLES.iter().try_for_each(|&name| unless(!is_set(name), name))?;
        ["n", "best_of"].into_iter().try_for_each(|name| unless(count(name)?.unwrap_or(1) == 1, name))?;
        unless(!is_set("tools") || request.small("tool_choice") == "none", "tools")?;
        unless(
            !is_set("response_format") || request.small("response_format")["type"] == "text",
            "response_format",
        )?;
        let max_tokens = match operation {
            Operation::Completions => {
                unless(request.raw("prompt").is_some_and(is_one_prompt), "prompt")?;
                count("max_tokens")?.or(Some(DEFAULT_MAX_TOKENS))
            }
            Operation::Chat => {
                unless(
                    request
                        .get::<Vec<Message>>("messages")
                        .is_some_and(|all| all.iter().all(Message::is_text)),
                    "messages",
                )?;
                count("max_completion_tokens")?.or(count("max_tokens")?)
            }
        };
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
            operation == Operation::Completions || !strings.iter().any(|it| it.contains(['<', '[', '◁'])),
            "stop",
        )?;
        unless(flag("include_reasoning")? != Some(false), "include_reasoning")?;
        let options = request.small("stream_options");
        unless(options.is_null() || options.is_object(), "stream_options")?;
        Ok(Self {
            stops: Stops {
                strings,
                are_included: flag("include_stop_str_in_output")?.or(flag("no_stop_trim")?) == Some(true),
            },
            max_tokens,
            min_tokens: count("min_tokens")?.unwrap_or(0),
            ids: flag("return_token_ids")? == Some(true),
            usage: options["include_usage"] == true,
            skips_special: flag("skip_special_tokens")? != Some(false),
        })
    }
}

impl Members<'_> {
    /// One prompt, and one choice for it.
    pub fn is_single(&self) -> bool {
        self.raw("prompt").is_none_or(is_one_prompt) && self.get::<u64>("n").unwrap_or(1) == 1
    }
}

fn is_one_prompt(json: &str) -> bool {
    let is_list_of_prompts =
        json.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with(['[', '"']));
    !is_list_of_prompts || serde_json::from_str::<[&RawValue; 1]>(json).is_ok()
}

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(borrow)]
    content: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Part<'a> {
    r#type: &'a str,
}

impl Message<'_> {
    fn is_text(&self) -> bool {
        let parts = self.content.map(RawValue::get).filter(|json| !json.starts_with('"'));
        let parts = parts.map(serde_json::from_str::<Vec<Part>>);
        parts.is_none_or(|parts| parts.is_ok_and(|parts| parts.iter().all(|part| part.r#type == "text")))
    }
}
