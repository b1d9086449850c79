//! A capture's content as JSON Lines.

use kvatlas_capture::{Content, Outcome, Query, Request};
use kvatlas_events::{Adapter, BatchError, Decoder, Event, ExtraKey, Location, Stored};
use kvatlas_fleet::{Entry, StreamId};
use serde_json::{Value, json};

use crate::playback::{Playback, Played, Track};
use crate::reading::Moment;

pub(super) fn lines(
    playback: &Playback,
    moment: &Moment,
    content: &Content,
    played: Option<Played>,
    decoder: &mut Decoder,
) -> Vec<Value> {
    let mut lines = Vec::new();
    match (content, played) {
        (_, Some(Played { batch: Some((seq, payload)), .. })) => {
            if let Err(error) = events(payload, decoder, &mut lines) {
                lines.push(json!({"type": "unreadable", "cause": error.to_string()}));
            }
            lines.iter_mut().for_each(|line| line["seq"] = seq.into());
        }
        (Content::Message(_), _) => lines.push(json!({"type": "unreadable", "cause": "its frames are not a batch's"})),
        (Content::Stream(_, entry), Some(_)) => lines.extend(change(entry)),
        (Content::Query(it), _) => lines.push(query(playback, it)),
        (Content::Request(Request { input_length, output_length, hash_ids }), _) => lines.push(
            json!({"type": "request", "input_length": input_length, "output_length": output_length, "hash_ids": hash_ids}),
        ),
        (Content::Outcome(it), _) => lines.push(outcome(it)),
        (&Content::Capacity(id, tokens), _) => {
            lines.extend(playback.track_of(id).map(|it| join(name(it), json!({"type": "capacity", "tokens": tokens}))))
        }
        (Content::Run(run), _) => lines.push(json!({"type": "recording", "policy": run.policy})),
        (Content::Cut, _) => lines.push(json!({"type": "cut"})),
        _ => {}
    }
    let stream = played.map_or(json!({}), |played| name(&playback.tracks[played.track]));
    lines.into_iter().map(|line| join(join(json!({"time": moment.time}), stream.clone()), line)).collect()
}

/// Nulls are left out.
fn join(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
        fields.retain(|_, value| !value.is_null());
    }
    object
}

fn name(track: &Track) -> Value {
    json!({"worker": track.stream.worker(), "rank": track.stream.rank()})
}

fn change(entry: &Entry) -> Option<Value> {
    Some(match entry {
        Entry::Opened { model, .. } => json!({"type": "opened", "model": model}),
        Entry::Traits(traits) => json!({"type": "traits", "traits": traits}),
        Entry::AdapterGone(name) => json!({"type": "adapter_gone", "lora_name": name}),
        Entry::Restored(_) => json!({"type": "restored"}),
        Entry::Break(cause) => json!({"type": "break", "cause": cause}),
        Entry::State(state) => json!({"type": "state", "state": state.name()}),
        Entry::Expired => json!({"type": "expired"}),
        Entry::Closed => json!({"type": "closed"}),
        Entry::Hints(_) | Entry::Batch { .. } => return None,
    })
}

fn query(playback: &Playback, query: &Query) -> Value {
    let Query {
        model,
        token_ids,
        lora_name,
        cache_salt,
        mm,
        scores,
        routed,
        is_refused,
        cached_tokens,
        changing,
    } = query;
    let stream = |id: StreamId| playback.track_of(id).map_or(json!({}), name);
    let score = |&(id, tokens): &(StreamId, usize)| join(stream(id), json!({"cached_tokens": tokens}));
    json!({
        "type": "query", "model": model, "token_ids": token_ids, "lora_name": lora_name, "cache_salt": cache_salt,
        "mm": (!mm.is_empty()).then_some(mm), "cached_tokens": cached_tokens,
        "scores": scores.as_ref().map(|scores| scores.iter().map(score).collect::<Vec<_>>()),
        "routed": routed.map(|routed| stream(routed.stream)), "lease": routed.map(|routed| routed.lease),
        "refused": is_refused.then_some(true),
        "changing": (!changing.is_empty()).then(|| changing.iter().copied().map(stream).collect::<Value>()),
    })
}

fn outcome(
    &Outcome { lease, is_served, lengths, wait_seconds, first_token_seconds, end_seconds }: &Outcome,
) -> Value {
    let times = json!({"wait_seconds": wait_seconds, "first_token_seconds": first_token_seconds, "end_seconds": end_seconds});
    join(join(json!({"type": "outcome", "lease": lease, "served": is_served}), json!(lengths)), times)
}

fn events(payload: &[u8], decoder: &mut Decoder, lines: &mut Vec<Value>) -> Result<(), BatchError> {
    let mut batch = decoder.open(payload)?;
    while let Some(event) = batch.next_event()? {
        lines.push(match event {
            Event::Stored(it) => join(stored(&it), location(it.location)),
            Event::Removed(it) => {
                join(json!({"type": "removed", "hashes": it.hashes}), location(it.location))
            }
            Event::Cleared => json!({"type": "cleared"}),
            Event::Skipped(skip) => json!({"type": "skipped", "cause": skip.reason.name()}),
        });
    }
    batch.finish().map(drop)
}

fn stored(stored: &Stored) -> Value {
    let key = |(block, key)| match key {
        ExtraKey::Text(text) => json!({"block": block, "text": String::from_utf8_lossy(text)}),
        ExtraKey::Media { id, offset } => {
            json!({"block": block, "media": String::from_utf8_lossy(id), "offset": offset})
        }
        _ => json!({"block": block}),
    };
    let keys: Vec<_> = stored.keys_besides_adapter().map(key).collect();
    let adapter = match stored.adapter {
        Adapter::None => Value::Null,
        Adapter::Named(name) => name.into(),
        Adapter::Numbered(number) => number.into(),
    };
    json!({
        "type": "stored", "hashes": stored.hashes, "parent": stored.parent, "block_size": stored.block_size,
        "token_ids": stored.tokens, "lookahead": (!stored.lookahead.is_empty()).then_some(stored.lookahead),
        "lora": adapter, "cache_salt": stored.salt, "extra_keys": (!keys.is_empty()).then_some(keys),
    })
}

fn location(Location { medium, owner, remote, group }: Location) -> Value {
    json!({"medium": medium.unwrap_or("GPU"), "group": group, "owner": owner, "remote": remote.then_some(true)})
}
