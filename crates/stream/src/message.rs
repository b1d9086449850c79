//! The frames in which engines send their batches.

use kvatlas_events::Signal;

/// The sequence number of the marker that ends a replay.
pub(crate) const END_OF_REPLAY: u64 = u64::MAX;

/// One message of an event stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Published<'a> {
    pub topic: &'a [u8],
    pub seq: u64,
    pub payload: &'a [u8],
}

impl<'a> Published<'a> {
    #[inline]
    pub fn from_frames(frames: &[&'a [u8]]) -> Option<Self> {
        let &[topic, seq, payload] = frames else { return None };
        Some(Self { topic, seq: u64::from_be_bytes(seq.try_into().ok()?), payload })
    }
}

/// A replayed batch has a topic frame from vLLM 0.26 on, and none before or in SGLang.
pub(crate) fn replayed<'a>(frames: &[&'a [u8]]) -> Signal<'a> {
    let malformed = Signal::ReplayFailed { cause: "its answer has an unknown framing" };
    let (&[[], seq, payload] | &[[], _, seq, payload]) = frames else { return malformed };
    match seq.try_into().map(u64::from_be_bytes) {
        Ok(END_OF_REPLAY) => Signal::ReplayEnded,
        Ok(seq) => Signal::Replayed { seq, payload },
        Err(_) => malformed,
    }
}
