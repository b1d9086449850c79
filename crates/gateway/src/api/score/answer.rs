//! The answer's JSON. It is written by hand, since with many workers it costs more than the lookup.

use kvatlas_fleet::{Hit, Scores};
use kvatlas_prompt::Shortfall;
use utoipa::ToSchema;

const ROW_BYTES: usize = 96;

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes what `write` writes")]
pub(super) struct ScoreAnswer {
    prompt_tokens: usize,
    scores: Vec<ScoreRow>,
    /// Hits beyond the score that are probable but cannot be promised, best first. Absent if there are none.
    likely: Option<Vec<LikelyRow>>,
    /// Those of `workers` that do not serve the model. Absent if there are none.
    unknown_workers: Option<Vec<String>>,
    /// True if no worker's events are known, so that the empty `scores` says nothing of the caches. Otherwise absent.
    no_worker_scored: Option<bool>,
    /// `reason` and `message`, if only the start of a text was scored.
    #[schema(value_type = Option<Object>)]
    fallback: Option<Shortfall>,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes what `write` writes")]
struct ScoreRow {
    worker: String,
    rank: u32,
    /// What the engine would report.
    cached_tokens: usize,
    /// `exact`, or `partial` for a lower bound.
    state: String,
    /// Absent when the whole hit is on the GPU.
    tiers: Option<Tiers>,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes what `write` writes")]
struct LikelyRow {
    worker: String,
    rank: u32,
    tokens: usize,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes what `write` writes")]
struct Tiers {
    gpu: usize,
    cpu: usize,
    storage: usize,
}

pub(super) fn write(
    prompt_tokens: usize,
    scores @ Scores { rows, likely, .. }: &Scores,
    unknown_workers: &[&str],
    shortfall: Option<&Shortfall>,
) -> Vec<u8> {
    let mut json = Json(Vec::with_capacity((rows.len() + 1) * ROW_BYTES));
    json.raw(r#"{"prompt_tokens":"#).number(prompt_tokens).raw(r#","scores":["#);
    for (at, row) in rows.iter().enumerate() {
        json.raw(if at == 0 { "" } else { "," }).raw(r#"{"worker":"#).text(row.stream.worker());
        json.raw(r#","rank":"#).number(row.rank as usize);
        json.raw(r#","cached_tokens":"#).number(row.hit.total());
        json.raw(r#","state":""#).raw(row.state.name()).raw("\"");
        let Hit { gpu, cpu, storage } = row.hit;
        if cpu + storage > 0 {
            json.raw(r#","tiers":{"gpu":"#).number(gpu).raw(r#","cpu":"#).number(cpu);
            json.raw(r#","storage":"#).number(storage).raw("}");
        }
        json.raw("}");
    }
    for (at, row) in likely.iter().enumerate() {
        json.raw(if at == 0 { r#"],"likely":["# } else { "," })
            .raw(r#"{"worker":"#)
            .text(row.stream.worker());
        json.raw(r#","rank":"#)
            .number(row.rank as usize)
            .raw(r#","tokens":"#)
            .number(row.hit.total())
            .raw("}");
    }
    for (at, name) in unknown_workers.iter().enumerate() {
        json.raw(if at == 0 { r#"],"unknown_workers":["# } else { "," }).text(name);
    }
    json.raw("]");
    if rows.is_empty() && !scores.has_known_cache() {
        json.raw(r#","no_worker_scored":true"#);
    }
    if let Some(Shortfall { reason, message }) = shortfall {
        json.raw(r#","fallback":{"reason":"#)
            .text(reason.name())
            .raw(r#","message":"#)
            .text(message)
            .raw("}");
    }
    json.raw("}");
    json.0
}

struct Json(Vec<u8>);

impl Json {
    #[inline]
    fn raw(&mut self, json: &str) -> &mut Self {
        self.0.extend_from_slice(json.as_bytes());
        self
    }

    #[inline]
    fn number(&mut self, number: usize) -> &mut Self {
        self.raw(itoa::Buffer::new().format(number))
    }

    #[inline]
    fn text(&mut self, text: &str) -> &mut Self {
        // Writing a string to memory cannot fail.
        serde_json::to_writer(&mut self.0, text).unwrap_or_default();
        self
    }
}
