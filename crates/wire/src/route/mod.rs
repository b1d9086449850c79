//! The engines' routes. Each has a module, which implements [`Schema`].

mod chat;
mod completions;

use serde_json::Value;
use strum::VariantArray;

use crate::{Members, Turn};

#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub enum Route {
    Chat,
    Completions,
}

impl Route {
    pub(crate) fn schema(self) -> &'static dyn Schema {
        match self {
            Self::Chat => &chat::Chat,
            Self::Completions => &completions::Completions,
        }
    }

    pub fn find(is_its_path: impl Fn(&str) -> bool) -> Option<Self> {
        Self::VARIANTS.iter().copied().find(|it| is_its_path(it.path()))
    }

    pub fn path(self) -> &'static str {
        self.schema().path()
    }

    /// The field in which a client may give the prompt's ids.
    pub fn ids_field(self) -> Option<&'static str> {
        self.schema().ids_field()
    }

    /// Whether a request has several prompts, or asks for several choices.
    pub fn is_batch(self, request: &Members) -> bool {
        self.schema().has_several_prompts(request) || request.get::<u64>("n").unwrap_or(1) != 1
    }
}

pub(crate) trait Schema: Sync {
    fn path(&self) -> &'static str;

    fn ids_field(&self) -> Option<&'static str> {
        None
    }

    fn has_several_prompts(&self, _: &Members) -> bool {
        false
    }

    /// The most tokens of an answer that can be continued, or else the field that stands in the way.
    fn resumable_tokens(&self, request: &Members) -> Result<Option<usize>, &'static str>;

    /// The field with which a worker continues from these ids.
    fn continuing_from(&self, ids: &[u32]) -> (&'static str, Value);

    /// The prompt's field, with the JSON that the next turn will begin with.
    fn with_reply(
        &self,
        request: &Members,
        turn: &Turn,
        ids: Option<&[u32]>,
    ) -> Option<(&'static str, String)>;
}

/// The items that are there keep their bytes.
fn extend_array(json: &str, more: &Value) -> Option<String> {
    Some(format!("{},{}", json.strip_suffix(']')?, more.to_string().strip_prefix('[')?))
}
