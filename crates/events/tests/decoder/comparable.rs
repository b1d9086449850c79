//! What the fast decoder reads, in the form that the plain one gives.

use kvatlas_events::{BatchError, Decoder, Event};

/// A batch in a form that can be kept and compared: its timestamp, events and rank.
pub(crate) type Decoded = (f64, Vec<String>, Option<u32>);

pub(crate) fn describe(event: Event) -> String {
    match event {
        Event::Stored(mut stored) => {
            let keys: Vec<_> = std::mem::take(&mut stored.extra_keys).collect();
            format!("{stored:?} {keys:?}")
        }
        other => format!("{other:?}"),
    }
}

pub(crate) fn decode(payload: &[u8]) -> Result<Decoded, BatchError> {
    let mut decoder = Decoder::default();
    let mut batch = decoder.open(payload)?;
    let mut events = Vec::new();
    while let Some(event) = batch.next_event()? {
        events.push(describe(event));
    }
    Ok((batch.timestamp(), events, batch.finish()?))
}
