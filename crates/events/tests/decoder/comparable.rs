//! What the fast decoder reads, in the form that the plain one gives.

use kvatlas_events::{BatchError, Decoder, Event, Removed};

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
        let removal = match event {
            Event::Removed(removed) => Some(describe(Event::Removed(Removed { hashes: &[], ..removed }))),
            _ => None,
        };
        events.push(describe(event));
        if let Some(removal) = removal {
            let mut repeats = Vec::new();
            batch.read_repeats(&mut repeats);
            events.extend(repeats.iter().map(|hash| removal.replacen("[]", &format!("[{hash:?}]"), 1)));
        }
    }
    Ok((batch.timestamp(), events, batch.finish()?))
}
