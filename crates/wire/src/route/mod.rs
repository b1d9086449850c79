//! The engines' routes. Each has a module, which implements [`Schema`].

mod chat;
mod completions;
mod generate;
mod messages;
mod openai;
mod other;
mod responses;

use serde_json::Value;
use strum::VariantArray;

pub use self::responses::stored_response_in_path;
use crate::answer::{Reading, Refusal};
use crate::{Members, Turn, sse};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, VariantArray)]
pub enum Route {
    Chat,
    Completions,
    Messages,
    CountTokens,
    Responses,
    Generate,
    /// One that an engine answers without running the model.
    Auxiliary,
    /// One that generates text from a prompt which is not read here.
    OtherGeneration,
    /// Any other that runs the model, as for embeddings.
    #[default]
    Other,
}

impl Route {
    pub(crate) fn schema(self) -> &'static dyn Schema {
        match self {
            Self::Chat => &chat::Chat,
            Self::Completions => &completions::Completions,
            Self::Messages => &messages::Messages(&["/v1/messages"]),
            Self::CountTokens => &messages::Messages(&["/v1/messages/count_tokens"]),
            Self::Responses => &responses::Responses,
            Self::Generate => &generate::Generate,
            Self::Auxiliary => &other::AUXILIARY,
            Self::OtherGeneration => &other::GENERATION,
            Self::Other => &other::INFERENCE,
        }
    }

    fn with_paths() -> impl Iterator<Item = (Self, &'static str)> {
        Self::VARIANTS.iter().flat_map(|&route| route.schema().paths().iter().map(move |&path| (route, path)))
    }

    /// `None` for a path that is not known to be an inference route, and so may be an administrative one.
    pub fn at(path: &str) -> Option<Self> {
        Self::with_paths().find(|&(_, own)| own == path).map(|(route, _)| route)
    }

    /// For a path that may still have a gateway's prefix.
    pub fn at_end_of(path: &str) -> Self {
        let ends = Self::with_paths().filter(|(_, own)| path.ends_with(own));
        ends.max_by_key(|(_, own)| own.len()).map_or(Self::Other, |(route, _)| route)
    }

    /// The first of its paths.
    pub fn path(self) -> &'static str {
        self.schema().paths()[0]
    }

    /// Whether its prompt is read and scored.
    pub fn has_prompt(self) -> bool {
        !matches!(self, Self::CountTokens | Self::Auxiliary | Self::OtherGeneration | Self::Other)
    }

    /// Whether its requests are subject to the queue.
    pub fn generates(self) -> bool {
        self.has_prompt() || self == Self::OtherGeneration
    }

    /// Whether its answers show how well the engine works.
    pub fn runs_model(self) -> bool {
        !matches!(self, Self::CountTokens | Self::Auxiliary)
    }

    /// The field in which a client may give the prompt's ids.
    pub fn ids_field(self) -> Option<&'static str> {
        self.schema().ids_field()
    }

    /// The field with a prompt that is plain text.
    pub fn text_field(self) -> Option<&'static str> {
        self.schema().text_field()
    }

    /// The field that names a rank, if the route does not read the header.
    pub fn rank_field(self) -> Option<&'static str> {
        self.schema().rank_field()
    }

    /// Whether a request's answer cannot come from one hand-off, as with several prompts or choices.
    pub fn needs_one_worker(self, request: &Members) -> bool {
        self.schema().needs_one_worker(request) || request.get::<u64>("n").unwrap_or(1) != 1
    }

    /// The id of the stored response that a request continues.
    pub fn stored_response(self, request: &Members) -> Option<String> {
        request.get("previous_response_id").filter(|_| self == Self::Responses)
    }

    /// The body of an error of ours, as this route's clients expect one.
    pub fn error_body(self, refusal: Refusal) -> Value {
        self.schema().error_body(refusal)
    }

    /// The same as the last event of a stream, which has had `events` before it.
    pub fn write_error(self, refusal: Refusal, events: usize, out: &mut Vec<u8>) {
        let (name, data) = self.schema().error_event(refusal, events);
        out.extend(name.map(|name| format!("event: {name}\n")).unwrap_or_default().bytes());
        sse::write_event(out, data);
    }
}

pub(crate) trait Schema: Sync {
    fn paths(&self) -> &'static [&'static str];

    fn ids_field(&self) -> Option<&'static str> {
        None
    }

    fn text_field(&self) -> Option<&'static str> {
        None
    }

    fn rank_field(&self) -> Option<&'static str> {
        None
    }

    fn needs_one_worker(&self, _: &Members) -> bool {
        false
    }

    /// Reads a whole answer or one event. `None` if it has another shape.
    fn read(&self, json: &[u8]) -> Option<Reading> {
        openai::read(json)
    }

    fn error_body(&self, refusal: Refusal) -> Value {
        openai::error_body(refusal)
    }

    /// With the event's name, if the route's events have names.
    fn error_event(&self, refusal: Refusal, _events: usize) -> (Option<&'static str>, Value) {
        (None, self.error_body(refusal))
    }

    /// The most tokens of an answer that can be continued, or else the field that stands in the way.
    fn resumable_tokens(&self, _: &Members) -> Result<Option<usize>, &'static str> {
        Err("route")
    }

    /// The field with which a worker continues from these ids.
    fn continuing_from(&self, _ids: &[u32]) -> Option<(&'static str, Value)> {
        None
    }

    /// The prompt's field, with the JSON that the next turn will begin with.
    fn with_reply(&self, _: &Members, _: &Turn, _ids: Option<&[u32]>) -> Option<(&'static str, String)> {
        None
    }
}

/// The items that are there keep their bytes.
fn extend_array(json: &str, more: &Value) -> Option<String> {
    Some(format!("{},{}", json.strip_suffix(']')?, more.to_string().strip_prefix('[')?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_end_of_a_path_names_its_route() {
        for (path, route) in [
            ("/llm/v1/chat/completions", Route::Chat),
            ("/llm/generate", Route::Generate),
            ("/inference/v1/generate", Route::OtherGeneration),
            ("/api/generate", Route::OtherGeneration),
            ("/v1/messages/count_tokens", Route::CountTokens),
            ("/new", Route::Other),
        ] {
            assert_eq!(Route::at_end_of(path), route, "{path}");
        }
    }
}
