//! What has been learned of each model's prompts.

use std::time::{Duration, Instant};

use dashmap::DashMap;
use dashmap::mapref::one::RefMut;
use kvatlas_prompt::{BYTES_PER_TOKEN, Content, Media, Reason, Request};
use kvatlas_wire::Route;

use super::agreement::Agreement;
use super::{Source, Tokenized};

/// A missing tokenizer counts as a fault for so long after a request has needed it.
const MISSED_FOR: Duration = Duration::from_secs(600);
/// A shorter prompt is mostly its template.
const LEAST_TELLING_BYTES: usize = 2048;
/// How far one answer moves a model's tokens per byte.
const DENSITY_GAIN: f32 = 0.125;

/// Engines prepare each kind of request in another way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Kind {
    route: Route,
    has_tools: bool,
}

impl Kind {
    pub(super) fn of(request: &Request) -> Self {
        Self { route: request.route, has_tools: request.members.has("tools") }
    }
}

/// What an answer's count of prompt tokens is to be held against.
#[derive(Clone, Copy, Debug)]
pub struct LengthCheck {
    kind: Kind,
    /// `None` if not all ids were known.
    ids: Option<(usize, Source)>,
    /// Of our own ids, whether or not they were used.
    own_length: Option<usize>,
    /// 0 if it has media.
    text_bytes: usize,
    conversation: Option<u64>,
}

#[derive(Debug)]
pub(super) struct Record {
    agreements: Vec<(Kind, Agreement)>,
    tokens_per_byte: f32,
    /// Why its ids cannot be made here, and when they were last needed.
    pub(super) missing: Option<(String, Instant)>,
}

impl Record {
    pub(super) fn agreement(&mut self, kind: Kind) -> &mut Agreement {
        let at =
            self.agreements.iter().position(|(other, _)| *other == kind).unwrap_or(self.agreements.len());
        if at == self.agreements.len() {
            self.agreements.push((kind, Agreement::default()));
        }
        &mut self.agreements[at].1
    }

    /// Adds what routing needs where the ids do not tell all, and what the answer is to be held against.
    pub(super) fn complete(
        &mut self,
        tokenized: &mut Tokenized,
        (kind, Content { fingerprint, media }): (Kind, Content),
        own_length: Option<usize>,
        context_tokens: usize,
    ) {
        let reason = tokenized.shortfall.as_ref().map(|it| it.reason);
        if reason.is_some() {
            let estimate = (fingerprint.bytes as f32 * self.tokens_per_byte) as usize;
            tokenized.unscored_tokens =
                estimate.min(context_tokens).saturating_sub(tokenized.ids.len()).max(1);
        }
        tokenized.has_media = media != Media::None;
        tokenized.check = (reason != Some(Reason::Unsupported)).then_some(LengthCheck {
            kind,
            ids: reason.is_none().then_some((tokenized.ids.len(), tokenized.source)),
            own_length,
            text_bytes: if tokenized.has_media { 0 } else { fingerprint.bytes },
            conversation: fingerprint.last_mark(),
        });
        tokenized.is_doubted = matches!(tokenized.source, Source::Tokenizer | Source::Harmony)
            && self.agreement(kind).is_doubted();
        tokenized.content = Some(fingerprint);
    }

    pub(super) fn note_length(&mut self, check: LengthCheck, tokens: usize, now: Instant) {
        if check.text_bytes >= LEAST_TELLING_BYTES {
            let density = (tokens as f32 / check.text_bytes as f32).clamp(0.1, 1.0);
            self.tokens_per_byte += DENSITY_GAIN * (density - self.tokens_per_byte);
        }
        let agreement = self.agreement(check.kind);
        let were_ours_right = check.own_length == Some(tokens);
        match check.ids {
            Some((length, Source::TokenizeRoute)) => {
                agreement.note_route_length(length == tokens, were_ours_right, now)
            }
            Some((_, Source::Tokenizer | Source::Harmony)) => {
                agreement.note_own_length(were_ours_right, check.conversation)
            }
            Some((_, Source::Render)) | None => {}
        }
    }

    /// For a request of an unknown kind.
    pub(super) fn note_any_length(&mut self, is_right: bool) {
        self.agreements.iter_mut().for_each(|(_, agreement)| agreement.note_own_length(is_right, None));
    }

    fn difference(&self) -> Option<String> {
        let (Kind { route, has_tools }, at) =
            self.agreements.iter().find_map(|(kind, it)| Some((kind, it.difference()?)))?;
        let tools = if *has_tools { " with tools" } else { "" };
        Some(format!("for {}{tools} its engine's ids differ from kvatlas's at token {at}", route.path()))
    }
}

/// By base model.
#[derive(Default)]
pub(super) struct Records(DashMap<String, Record>);

impl Records {
    /// Do not hold it across an `await`.
    pub(super) fn of(&self, model: &str) -> RefMut<'_, String, Record> {
        let new = || Record {
            agreements: Vec::new(),
            tokens_per_byte: 1.0 / BYTES_PER_TOKEN as f32,
            missing: None,
        };
        self.0.get_mut(model).unwrap_or_else(|| self.0.entry(model.into()).or_insert_with(new))
    }

    /// Forgets other models than `served`. Returns why some model has no tokenizer, and how some model's ids differ.
    pub(super) fn review(&self, served: &[String]) -> [Option<String>; 2] {
        self.0.retain(|model, record| {
            record.missing.take_if(|(_, needed)| needed.elapsed() >= MISSED_FOR);
            served.contains(model)
        });
        let missing = |record: &Record| record.missing.as_ref().map(|(cause, _)| cause.clone());
        [missing, Record::difference].map(|fault| {
            self.0.iter().filter_map(|it| Some(format!("{:?}: {}", it.key(), fault(it.value())?))).min()
        })
    }
}
