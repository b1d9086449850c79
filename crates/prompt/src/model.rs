//! A model's tokenizer and chat templates.

use std::ops::ControlFlow;

use fastokens::TiktokenFamily;
use serde_json::Value;

use crate::chat::Object;
use crate::format::Format;
use crate::harmony::{self, Piece};
use crate::hub::{Files, LoadError, Obstacle};
use crate::render::render;
use crate::request::Request;
use crate::template::Template;
use crate::tokenizer::Tokenizer;
use crate::{Reason, Shortfall};

pub struct Model {
    tokenizer: Tokenizer,
    pub(crate) format: Format,
    /// Text can be tokenized without one.
    template: Result<Template, String>,
    tool_template: Option<Result<Template, String>>,
    /// Such as `bos_token`, which templates use.
    pub(crate) special_tokens: Object,
    /// A file that it can do without could not be had this time, so it should be loaded again.
    pub(crate) is_provisional: bool,
}

impl Model {
    /// From a folder or a Hugging Face name. It may take as long as a download does.
    pub fn load(source: &str) -> Result<Self, LoadError> {
        let mut files = Files::at(source)?;
        let config = read_object(&mut files, "tokenizer_config.json")?;
        let mut is_provisional = false;
        let mut note = |error: &LoadError| is_provisional |= error.kind == Obstacle::Passing;
        let architecture = read_object(&mut files, "config.json").inspect_err(&mut note).unwrap_or_default();
        let class = config.get("tokenizer_class").and_then(Value::as_str);
        let code = config.get("auto_map").and_then(|it| it["AutoTokenizer"][0].as_str());
        let is_kimi = TiktokenFamily::detect(class, code) == Some(TiktokenFamily::Kimi);
        let tokenizer = read_tokenizer(&mut files, &config, &architecture, is_kimi)?;
        let format = Format::of(&architecture, is_kimi, || {
            files.has_mistral_weights().inspect_err(&mut note).unwrap_or(false)
        });

        let configured =
            config.get("chat_template").and_then(Value::as_str).or(named_template(&config, "default"));
        let source = match files.read("chat_template.jinja").inspect_err(&mut note) {
            Ok(Some(file)) => Ok(String::from_utf8_lossy(&file).into_owned()),
            _ if let Some(source) = configured => Ok(source.into()),
            Ok(None) => read_older_template(&mut files).inspect_err(&mut note),
            Err(error) => Err(error),
        };
        let compile = |source: &str| Template::new(source).map_err(|error| error.to_string());
        let older_names = match config.contains_key("added_tokens_decoder") {
            true => Object::new(),
            false => {
                read_object(&mut files, "special_tokens_map.json").inspect_err(&mut note).unwrap_or_default()
            }
        };
        Ok(Self {
            tokenizer,
            format,
            template: source.map_err(|error| error.to_string()).and_then(|source| compile(&source)),
            tool_template: named_template(&config, "tool_use").map(compile),
            special_tokens: config.iter().chain(&older_names).filter_map(special_token).collect(),
            is_provisional,
        })
    }

    pub(crate) fn template(&self, has_tools: bool) -> Result<&Template, Shortfall> {
        let template = self.tool_template.as_ref().filter(|_| has_tools).unwrap_or(&self.template);
        template.as_ref().map_err(|cause| Reason::Template.with(cause))
    }

    pub(crate) fn takes_late_system(&self) -> bool {
        self.template.as_ref().ok().is_none_or(Template::takes_late_system)
    }

    /// An engine's tokenize route gives other ids for such a request than the engine uses.
    pub fn uses_harmony(&self, request: &Request) -> bool {
        self.format.for_request(request) == Format::Harmony
    }

    /// Gives `take` the ids of a request's prompt in pieces. Whatever is given is certain, even if an error follows.
    pub fn tokenize(
        &self,
        request: &Request,
        mut take: impl FnMut(&[u32]) -> ControlFlow<Shortfall>,
    ) -> Result<(), Shortfall> {
        request.check()?;
        let take = |ids: &[u32]| take(ids).break_value().map_or(Ok(()), Err);
        match self.format.for_request(request) {
            Format::Template | Format::Kimi => self.tokenize_text(request, take),
            Format::Harmony => self.tokenize_pieces(&harmony::render(request, self)?, take),
            Format::Mistral | Format::InCode => {
                Err(Reason::InCode.with("the engine formats this model's chats in its own code"))
            }
        }
    }

    fn tokenize_text(
        &self,
        request: &Request,
        mut take: impl FnMut(&[u32]) -> Result<(), Shortfall>,
    ) -> Result<(), Shortfall> {
        let adds_special_tokens = request.adds_special_tokens()?;
        let rendered = render(request, self)?;
        let (before, after) = &self.tokenizer.wrapping;
        let mut done = 0;
        take(if adds_special_tokens { before } else { &[] })?;
        for piece in self.tokenizer.pieces(&rendered.text) {
            done += piece.len();
            if rendered.media_at.is_some_and(|at| done > at) {
                return Err(Reason::Media.with("only the engine knows the tokens of a part that is not text"));
            }
            take(&self.tokenizer.encode(piece)?)?;
        }
        take(if adds_special_tokens { after } else { &[] })
    }

    fn tokenize_pieces(
        &self,
        pieces: &[Piece],
        mut take: impl FnMut(&[u32]) -> Result<(), Shortfall>,
    ) -> Result<(), Shortfall> {
        pieces.iter().try_for_each(|piece| {
            let ids = match piece {
                Piece::Special(name) => self.tokenizer.encode(name),
                Piece::Text(text) => self.tokenizer.encode_ordinary(text),
            };
            take(&ids?)
        })
    }

    pub fn decode(&self, ids: &[u32], skips_special: bool) -> Option<String> {
        self.tokenizer.decode(ids, skips_special)
    }
}

fn read_tokenizer(
    files: &mut Files,
    config: &Object,
    architecture: &Object,
    is_kimi: bool,
) -> Result<Tokenizer, LoadError> {
    let name = if is_kimi { "tiktoken.model" } else { "tokenizer.json" };
    let file = files.read(name)?.ok_or_else(|| Obstacle::Lasting.with(format!("it has no {name}")))?;
    let read = || {
        if is_kimi {
            return Tokenizer::of_kimi(&file, config);
        }
        let mut tokenizer = tokenizers::Tokenizer::from_bytes(&file)?;
        crate::rebuild::as_transformers_does(&mut tokenizer, config, architecture.get("model_type"))?;
        Tokenizer::new(tokenizer)
    };
    read().map_err(|error| Obstacle::Lasting.with(format!("cannot read {name}: {error}")))
}

fn named_template<'a>(config: &'a Object, name: &str) -> Option<&'a str> {
    config.get("chat_template")?.as_array()?.iter().find(|it| it["name"] == name)?["template"].as_str()
}

fn read_older_template(files: &mut Files) -> Result<String, LoadError> {
    let file = read_object(files, "chat_template.json")?;
    let source = file.get("chat_template").and_then(Value::as_str);
    source.map(str::to_owned).ok_or_else(|| Obstacle::Lasting.with("the model has no chat template"))
}

/// Empty if there is no such file.
fn read_object(files: &mut Files, name: &str) -> Result<Object, LoadError> {
    let parse = |file: Vec<u8>| serde_json::from_slice(file.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&file));
    let parsed = files.read(name)?.map_or(Ok(Object::new()), parse);
    parsed.map_err(|error| Obstacle::Lasting.with(format!("cannot read {name}: {error}")))
}

fn special_token((name, value): (&String, &Value)) -> Option<(String, Value)> {
    let text = value.get("content").unwrap_or(value);
    (name.ends_with("_token") && text.is_string()).then(|| (name.clone(), text.clone()))
}
