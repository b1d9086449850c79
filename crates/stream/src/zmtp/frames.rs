//! Frames to messages and commands, and back. No I/O.

use crate::LinkError;

/// Far above any real batch: a prompt of a million tokens takes 6 MB.
pub(crate) const MAX_MESSAGE_BYTES: u64 = 64 << 20;
pub(crate) const MAX_FRAMES: usize = 16;

const MAX_PING_CONTEXT_BYTES: usize = 16;

const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Item<'a> {
    Message(&'a [&'a [u8]]),
    Command { name: &'a [u8], data: &'a [u8] },
}

/// Visits each whole item at the start of `input`, and returns how many bytes they took.
#[inline]
pub(super) fn split(input: &[u8], mut visit: impl FnMut(Item)) -> Result<usize, LinkError> {
    let mut frames: [&[u8]; MAX_FRAMES] = [&[]; MAX_FRAMES];
    let (mut rest, mut used, mut count) = (input, 0, 0);
    while let Some((flags, length, after_header)) = header(rest) {
        let so_far = (input.len() - used - after_header.len()) as u64;
        if so_far.saturating_add(length) > MAX_MESSAGE_BYTES {
            return Err(LinkError::Oversized(length.max(so_far)));
        }
        if flags > (MORE | LONG | COMMAND) || flags & (COMMAND | MORE) == COMMAND | MORE {
            return Err(LinkError::Framing);
        }
        let Some((body, after)) = after_header.split_at_checked(length as usize) else { break };
        rest = after;
        if flags & COMMAND == 0 {
            *frames.get_mut(count).ok_or(LinkError::TooManyFrames)? = body;
            count += 1;
            if flags & MORE == 0 {
                visit(Item::Message(&frames[..std::mem::take(&mut count)]));
            }
        } else {
            // libzmq puts heartbeats between a message's frames too. Such a one may be visited
            // again when more input has come, which only repeats a harmless answer.
            let (name, data) = short_field(body).ok_or(LinkError::Framing)?;
            visit(Item::Command { name, data });
        }
        if count == 0 {
            used = input.len() - rest.len();
        }
    }
    Ok(used)
}

#[inline]
fn header(input: &[u8]) -> Option<(u8, u64, &[u8])> {
    let (&flags, rest) = input.split_first()?;
    if flags & LONG == 0 {
        rest.split_first().map(|(&length, rest)| (flags, length.into(), rest))
    } else {
        rest.split_first_chunk().map(|(&length, rest)| (flags, u64::from_be_bytes(length), rest))
    }
}

/// A field with a one-byte length, and what follows it.
pub(super) fn short_field(input: &[u8]) -> Option<(&[u8], &[u8])> {
    let (&length, rest) = input.split_first()?;
    rest.split_at_checked(length.into())
}

pub(super) fn write_message(output: &mut Vec<u8>, frames: &[&[u8]]) {
    for (at, frame) in frames.iter().enumerate() {
        write_frame(output, if at + 1 < frames.len() { MORE } else { 0 }, frame);
    }
}

pub(super) fn write_command(output: &mut Vec<u8>, name: &str, data: &[u8]) {
    write_frame(output, COMMAND, &[&[name.len() as u8], name.as_bytes(), data].concat());
}

pub(super) fn write_pong(output: &mut Vec<u8>, echo: &[u8]) {
    write_command(output, "PONG", &echo[..echo.len().min(MAX_PING_CONTEXT_BYTES)]);
}

fn write_frame(output: &mut Vec<u8>, flags: u8, body: &[u8]) {
    match u8::try_from(body.len()) {
        Ok(length) => output.extend([flags, length]),
        Err(_) => output.extend([flags | LONG].into_iter().chain((body.len() as u64).to_be_bytes())),
    }
    output.extend(body);
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    type Message = Vec<Vec<u8>>;

    fn messages_in(input: &[u8]) -> Result<(Vec<Message>, usize), LinkError> {
        let mut messages = Vec::new();
        let used = split(input, |item| {
            if let Item::Message(frames) = item {
                messages.push(frames.iter().map(|frame| frame.to_vec()).collect());
            }
        })?;
        Ok((messages, used))
    }

    #[test]
    fn a_huge_length_is_refused_from_its_header_alone() {
        let header = [&[LONG][..], &(1u64 << 40).to_be_bytes()].concat();
        assert!(matches!(messages_in(&header), Err(LinkError::Oversized(length)) if length == 1 << 40));
        assert!(matches!(
            messages_in(&[LONG, 255, 255, 255, 255, 255, 255, 255, 255]),
            Err(LinkError::Oversized(_))
        ));
    }

    #[test]
    fn a_message_cannot_go_on_for_ever() {
        assert!(matches!(messages_in(&[MORE, 0].repeat(MAX_FRAMES + 1)), Err(LinkError::TooManyFrames)));
    }

    #[test]
    fn a_heartbeat_may_come_between_frames() {
        let mut input = vec![MORE, 1, b'a'];
        write_command(&mut input, "PING", &[0, 0]);
        assert_eq!(messages_in(&input).unwrap(), (vec![], 0));
        input.extend([0, 1, b'b']);
        assert_eq!(messages_in(&input).unwrap(), (vec![vec![b"a".to_vec(), b"b".to_vec()]], input.len()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn messages_survive_any_cut(messages in vec(vec(vec(any::<u8>(), 0..400), 1..5), 0..6), cut: usize) {
            let mut wire = Vec::new();
            for frames in &messages {
                write_message(&mut wire, &frames.iter().map(Vec::as_slice).collect::<Vec<_>>());
            }
            let (mut read, used) = messages_in(&wire[..cut % (wire.len() + 1)]).unwrap();
            read.extend(messages_in(&wire[used..]).unwrap().0);
            prop_assert_eq!(read, messages);
        }

        #[test]
        fn noise_is_refused_or_left_for_later(noise in vec(prop_oneof![0..8u8, any::<u8>()], 0..200)) {
            if let Ok((_, used)) = messages_in(&noise) {
                prop_assert_eq!(messages_in(&noise[used..]).unwrap(), (vec![], 0));
            }
        }
    }
}
