//! The routes whose requests go by load alone.

use super::Schema;

pub(super) struct Paths(&'static [&'static str]);

pub(super) const INFERENCE: Paths = Paths(&[
    "/v1/embeddings",
    "/v2/embed",
    "/encode",
    "/pooling",
    "/classify",
    "/v1/classify",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
    "/score",
    "/v1/score",
    "/generative_scoring",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    "/v1/decisions",
    "/v1/systemone",
]);

pub(super) const GENERATION: Paths = Paths(&[
    "/v1/chat/completions/batch",
    "/inference/v1/generate",
    "/cohere/v2/chat",
    "/api/chat",
    "/api/generate",
    "/invocations",
    "/vertex_generate",
]);

pub(super) const AUXILIARY: Paths = Paths(&[
    "/tokenize",
    "/v1/tokenize",
    "/detokenize",
    "/v1/detokenize",
    "/v1/chat/completions/render",
    "/v1/completions/render",
    "/v1/messages/render",
    "/v1/responses/render",
    "/v1/chat/completions/derender",
    "/v1/completions/derender",
    "/api/show",
    "/parse_function_call",
    "/separate_reasoning",
]);

impl Schema for Paths {
    fn paths(&self) -> &'static [&'static str] {
        self.0
    }
}
