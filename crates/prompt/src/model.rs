//! A model's tokenizer and chat templates.

use std::ops::ControlFlow;

use serde_json::{Map, Value};

use crate::hub::Files;
use crate::request::Request;
use crate::template::Template;
use crate::tokenizer::Tokenizer;
use crate::{Reason, Shortfall};

type Object = Map<String, Value>;

pub struct Model {
    tokenizer: Tokenizer,
    /// Text can be tokenized without one.
    template: Result<Template, String>,
    tool_template: Option<Result<Template, String>>,
    /// Such as `bos_token`, which templates use.
    pub(crate) special_tokens: Object,
}

impl Model {
    /// From a folder or a Hugging Face name. It may take as long as a download does.
    pub fn load(source: &str) -> Result<Self, String> {
        let mut files = Files::at(source)?;
        let config = read_object(&mut files, "tokenizer_config.json")?;
        let file = files.read("tokenizer.json")?.ok_or("it has no tokenizer.json")?;
        let mut read = || {
            let mut tokenizer = tokenizers::Tokenizer::from_bytes(&file)?;
            let model_type =
                || read_object(&mut files, "config.json").ok().and_then(|mut it| it.remove("model_type"));
            crate::rebuild::as_transformers_does(&mut tokenizer, &config, model_type)?;
            Tokenizer::new(tokenizer)
        };
        let tokenizer = read().map_err(|error| format!("cannot read tokenizer.json: {error}"))?;

        let named = |name: &str| {
            config.get("chat_template")?.as_array()?.iter().find(|it| it["name"] == name)?["template"]
                .as_str()
        };
        let configured = config.get("chat_template").and_then(Value::as_str).or(named("default"));
        let source = match files.read("chat_template.jinja") {
            Ok(Some(file)) => Ok(String::from_utf8_lossy(&file).into_owned()),
            Ok(None) if configured.is_none() => {
                read_object(&mut files, "chat_template.json").and_then(|older| {
                    let source = older.get("chat_template").and_then(Value::as_str);
                    source.map(str::to_owned).ok_or("the model has no chat template".into())
                })
            }
            other => configured.map(str::to_owned).ok_or(other.err().unwrap_or_default()),
        };
        let compile = |source: &str| Template::new(source).map_err(|error| error.to_string());
        let older_names = if config.contains_key("added_tokens_decoder") {
            Ok(Object::new())
        } else {
            read_object(&mut files, "special_tokens_map.json")
        };
        Ok(Self {
            tokenizer,
            template: source.and_then(|source| compile(&source)),
            tool_template: named("tool_use").map(compile),
            special_tokens: config
                .iter()
                .chain(&older_names.unwrap_or_default())
                .filter_map(special_token)
                .collect(),
        })
    }

    pub(crate) fn template(&self, has_tools: bool) -> Result<&Template, Shortfall> {
        let template = self.tool_template.as_ref().filter(|_| has_tools).unwrap_or(&self.template);
        template.as_ref().map_err(|cause| Reason::Template.with(cause))
    }

    /// Gives `take` the ids of a request's prompt in pieces, each with the bytes of text that follow
    /// it. Whatever is given is certain, even if an error follows.
    pub fn tokenize(
        &self,
        request: &Request,
        mut take: impl FnMut(&[u32], usize) -> ControlFlow<Shortfall>,
    ) -> Result<(), Shortfall> {
        let rendered = request.render(self)?;
        let mut take = |ids: &[u32], left| take(ids, left).break_value().map_or(Ok(()), Err);
        let (before, after) = &self.tokenizer.wrapping;
        let mut done = 0;
        take(if rendered.adds_special_tokens { before } else { &[] }, rendered.text.len())?;
        for piece in self.tokenizer.pieces(&rendered.text) {
            done += piece.len();
            if rendered.media_at.is_some_and(|at| done > at) {
                return Err(Reason::Media.with("only the engine knows the tokens of a part that is not text"));
            }
            take(&self.tokenizer.encode(piece)?, rendered.text.len() - done)?;
        }
        take(if rendered.adds_special_tokens { after } else { &[] }, 0)
    }

    pub fn decode(&self, ids: &[u32], skips_special: bool) -> Option<String> {
        self.tokenizer.decode(ids, skips_special)
    }
}

/// Empty if there is no such file.
fn read_object(files: &mut Files, name: &str) -> Result<Object, String> {
    let parse = |file: Vec<u8>| serde_json::from_slice(file.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&file));
    files.read(name)?.map_or(Ok(Object::new()), parse).map_err(|error| format!("cannot read {name}: {error}"))
}

fn special_token((name, value): (&String, &Value)) -> Option<(String, Value)> {
    let text = value.get("content").unwrap_or(value);
    (name.ends_with("_token") && text.is_string()).then(|| (name.clone(), text.clone()))
}
