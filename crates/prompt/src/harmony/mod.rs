//! The harmony format of gpt-oss, as vLLM writes it.
//!
//! OpenAI's crate for it downloads its vocabulary at run time, and tokenizes every turn anew.

mod history;
mod tools;

use kvatlas_wire::Route;

use self::history::{Conversation, Message};
use crate::{Model, Reason, Request, Shortfall};

/// vLLM's, with which operators pin the date.
const DATE_VARIABLE: &str = "VLLM_SYSTEM_START_DATE";

/// Each is tokenized by itself.
pub(crate) enum Piece {
    Special(&'static str),
    /// Whatever special tokens it spells stay text.
    Text(String),
}

pub(crate) fn render(request: &Request, model: &Model) -> Result<Vec<Piece>, Shortfall> {
    let Conversation { instructions, tools, effort, mut messages } = match request.route {
        Route::Responses => history::of_response(request)?,
        _ => history::of_chat(request, model)?,
    };
    let last_answer = messages.iter().rposition(|it| it.channel == Some("final")).unwrap_or(0);
    messages.extract_if(..last_answer, |it| it.channel == Some("analysis")).for_each(drop);

    let has_tools = !tools.is_empty();
    let mut pieces = Vec::new();
    Message::of("system", vec![system_text(effort.as_deref(), has_tools)?]).write(&mut pieces);
    if has_tools || instructions.as_ref().is_some_and(|it| !it.is_empty()) {
        let sections =
            [instructions.map(history::as_instructions), has_tools.then(|| tools::section(&tools))];
        let text = Vec::from_iter(sections.into_iter().flatten()).join("\n\n");
        Message::of("developer", vec![text]).write(&mut pieces);
    }
    messages.into_iter().for_each(|message| message.write(&mut pieces));
    pieces.extend([Piece::Special("<|start|>"), Piece::Text("assistant".into())]);
    Ok(pieces)
}

fn system_text(effort: Option<&str>, has_tools: bool) -> Result<String, Shortfall> {
    let effort @ ("low" | "medium" | "high") = effort.unwrap_or("medium") else {
        return Err(
            Reason::Unsupported.with("gpt-oss knows only a low, a medium and a high reasoning effort")
        );
    };
    let pinned = std::env::var(DATE_VARIABLE).ok().filter(|date| !date.is_empty());
    let date = pinned.unwrap_or_else(|| jiff::Zoned::now().date().to_string());
    let calls =
        if has_tools { "\nCalls to these tools must go to the commentary channel: 'functions'." } else { "" };
    Ok(format!(
        "You are ChatGPT, a large language model trained by OpenAI.\nKnowledge cutoff: 2024-06\nCurrent date: {date}\n\n\
         Reasoning: {effort}\n\n\
         # Valid channels: analysis, commentary, final. Channel must be included for every message.{calls}"
    ))
}

impl Message {
    fn write(self, pieces: &mut Vec<Piece>) {
        let is_call = self.author == "assistant" && self.recipient.is_some();
        pieces.extend([Piece::Special("<|start|>"), Piece::Text(self.author)]);
        let recipient = self.recipient.map(|name| Piece::Text(format!(" to={name}")));
        let channel = self
            .channel
            .into_iter()
            .flat_map(|name| [Piece::Special("<|channel|>"), Piece::Text(name.into())]);
        if is_call {
            pieces.extend(recipient.into_iter().chain(channel).chain([Piece::Text(" json".into())]));
        } else {
            pieces.extend(channel.chain(recipient));
        }
        pieces.push(Piece::Special("<|message|>"));
        pieces.extend(self.parts.into_iter().map(Piece::Text));
        pieces.push(Piece::Special(if is_call { "<|call|>" } else { "<|end|>" }));
    }
}
