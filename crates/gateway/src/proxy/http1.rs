//! The HTTP/1.1 that is spoken to workers, without I/O. `docs/architecture.md` says why it is our own.

use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::http::response::Parts;
use hyper::{Method, Response, StatusCode};

const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 100;
/// Of a chunk's size with its extensions, or of all trailers.
const MAX_LINE_BYTES: usize = 16 << 10;

pub(super) struct Call<'a> {
    pub(super) method: &'a Method,
    /// The worker's.
    pub(super) url: &'a str,
    /// With its query.
    pub(super) path: &'a str,
    /// Without `Host`, and without any that frames the body.
    pub(super) headers: &'a HeaderMap,
    pub(super) body: &'a [u8],
}

impl Call<'_> {
    /// `prefix` is the path that the worker's routes are under.
    pub(super) fn head(&self, host: &str, prefix: &str) -> Vec<u8> {
        let mut head = Vec::with_capacity(512);
        let mut write = |parts: &[&[u8]]| parts.iter().for_each(|part| head.extend_from_slice(part));
        let start = [self.method.as_str(), " ", prefix, self.path, " HTTP/1.1\r\nhost: ", host, "\r\n"];
        write(&start.map(str::as_bytes));
        for (name, value) in self.headers {
            write(&[name.as_ref(), b": ", value.as_bytes(), b"\r\n"]);
        }
        if !self.body.is_empty() || !self.method.is_safe() {
            write(&[b"content-length: ", itoa::Buffer::new().format(self.body.len()).as_bytes(), b"\r\n"]);
        }
        write(&[b"\r\n"]);
        head
    }
}

/// Takes an answer's bytes as they come, and gives its head and its body's.
#[derive(Default)]
pub(super) struct AnswerParser {
    state: State,
    /// The start of the head, or of a line.
    unfinished: Vec<u8>,
    /// Whether the connection must not be used again.
    is_last: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Head,
    /// With the bytes that are left.
    Sized(u64),
    UntilClose,
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    /// With their bytes so far.
    Trailers(usize),
    Done,
}

impl AnswerParser {
    pub(super) fn is_done(&self) -> bool {
        self.state == State::Done
    }

    pub(super) fn leaves_connection_usable(&self) -> bool {
        self.is_done() && !self.is_last
    }

    /// The worker has closed the connection.
    pub(super) fn end(&mut self) -> Result<(), &'static str> {
        match self.state {
            State::UntilClose => self.state = State::Done,
            State::Head => return Err("it closed the connection without an answer"),
            _ => return Err("it closed the connection before the end of its answer"),
        }
        Ok(())
    }

    /// Until it gives the head. What follows that goes to `rest`.
    pub(super) fn read_head(
        &mut self,
        input: &[u8],
        rest: &mut Vec<u8>,
    ) -> Result<Option<Parts>, &'static str> {
        self.unfinished.extend_from_slice(input);
        loop {
            let mut headers = [const { std::mem::MaybeUninit::uninit() }; MAX_HEADERS];
            let mut parsed = httparse::Response::new(&mut []);
            let status = httparse::ParserConfig::default()
                .parse_response_with_uninit_headers(&mut parsed, &self.unfinished, &mut headers)
                .map_err(|_| "its answer is not HTTP/1.1")?;
            let httparse::Status::Complete(length) = status else {
                return if self.unfinished.len() > MAX_HEAD_BYTES {
                    Err("its headers are too long")
                } else {
                    Ok(None)
                };
            };
            let (head, is_old) =
                (to_parts(&parsed).ok_or("its answer is not HTTP/1.1")?, parsed.version == Some(0));
            self.unfinished.drain(..length);
            if !head.status.is_informational() {
                self.state = framing(&head)?;
                let has_both =
                    self.state == State::ChunkSize && head.headers.contains_key(header::CONTENT_LENGTH);
                let closes =
                    items(&head.headers, header::CONNECTION).any(|it| it.eq_ignore_ascii_case(b"close"));
                self.is_last = is_old || closes || has_both || self.state == State::UntilClose;
                *rest = std::mem::take(&mut self.unfinished);
                return Ok(Some(head));
            }
        }
    }

    /// What has gone to `body` before an error is sound.
    #[inline]
    pub(super) fn read_body(&mut self, mut input: &[u8], body: &mut Vec<u8>) -> Result<(), &'static str> {
        while !input.is_empty() {
            let mut take = |left: u64| {
                let data;
                (data, input) = input.split_at(left.min(input.len() as u64) as usize);
                body.extend_from_slice(data);
                Some(left - data.len() as u64).filter(|&left| left > 0)
            };
            self.state = match self.state {
                State::Sized(left) => take(left).map_or(State::Done, State::Sized),
                State::Chunk(left) => take(left).map_or(State::ChunkEnd, State::Chunk),
                State::UntilClose => take(u64::MAX).map_or(State::Done, |_| State::UntilClose),
                State::Head | State::Done => {
                    self.is_last = true;
                    break;
                }
                _ => self.read_line(&mut input)?,
            };
        }
        Ok(())
    }

    #[inline]
    fn read_line(&mut self, input: &mut &[u8]) -> Result<State, &'static str> {
        let mut line;
        (line, *input) =
            input.split_at(input.iter().position(|&byte| byte == b'\n').map_or(input.len(), |at| at + 1));
        if !self.unfinished.is_empty() || !line.ends_with(b"\n") {
            self.unfinished.extend_from_slice(line);
            line = &self.unfinished;
        }
        let next = match (self.state, line) {
            _ if line.len() > MAX_LINE_BYTES => None,
            (same, [.., last]) if *last != b'\n' => return Ok(same),
            (State::ChunkSize, [first, ..]) if first.is_ascii_hexdigit() => {
                match httparse::parse_chunk_size(line) {
                    Ok(httparse::Status::Complete((_, 0))) => Some(State::Trailers(0)),
                    Ok(httparse::Status::Complete((_, size))) => Some(State::Chunk(size)),
                    _ => None,
                }
            }
            (State::ChunkEnd, b"\r\n") => Some(State::ChunkSize),
            (State::Trailers(_), b"\r\n") => Some(State::Done),
            (State::Trailers(bytes @ ..MAX_LINE_BYTES), _) => Some(State::Trailers(bytes + line.len())),
            _ => None,
        };
        self.unfinished.clear();
        next.ok_or("the chunks of its answer are malformed")
    }
}

fn to_parts(parsed: &httparse::Response) -> Option<Parts> {
    let (mut head, ()) = Response::new(()).into_parts();
    head.status = StatusCode::from_u16(parsed.code?).ok()?;
    // With room for those that the proxy adds.
    head.headers = HeaderMap::with_capacity(parsed.headers.len() + 6);
    for httparse::Header { name, value } in &*parsed.headers {
        head.headers
            .append(HeaderName::from_bytes(name.as_bytes()).ok()?, HeaderValue::from_bytes(value).ok()?);
    }
    Some(head)
}

fn items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let values = headers.get_all(name).into_iter();
    values.flat_map(|value| value.as_bytes().split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}

/// By RFC 9112, section 6.3.
fn framing(Parts { status, headers, .. }: &Parts) -> Result<State, &'static str> {
    if matches!(*status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED) {
        return Ok(State::Done);
    }
    if let Some(coding) = items(headers, header::TRANSFER_ENCODING).last() {
        return Ok(if coding.eq_ignore_ascii_case(b"chunked") {
            State::ChunkSize
        } else {
            State::UntilClose
        });
    }
    let mut lengths = items(headers, header::CONTENT_LENGTH);
    let Some(first) = lengths.next() else { return Ok(State::UntilClose) };
    let is_sound = first.iter().all(u8::is_ascii_digit) && lengths.all(|other| other == first);
    match str::from_utf8(first).ok().filter(|_| is_sound).and_then(|digits| digits.parse().ok()) {
        Some(0) => Ok(State::Done),
        Some(length) => Ok(State::Sized(length)),
        None => Err("its Content-Length is not one number"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The status, the body, and whether the connection can be used again.
    type Outcome = Result<(u16, String, bool), &'static str>;

    /// The connection closes after the last piece.
    fn parse(answer: &[u8], piece_bytes: usize) -> Outcome {
        let (mut parser, mut status, mut body) = (AnswerParser::default(), None, Vec::new());
        for piece in answer.chunks(piece_bytes) {
            let mut rest = piece.to_vec();
            if status.is_none() {
                status = parser.read_head(piece, &mut rest)?.map(|head| head.status.as_u16());
            }
            if status.is_some() {
                parser.read_body(&rest, &mut body)?;
            }
        }
        if !parser.is_done() {
            parser.end()?;
        }
        Ok((status.unwrap(), String::from_utf8_lossy(&body).into(), parser.leaves_connection_usable()))
    }

    const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: Chunked\r\n\r\n";

    #[test]
    fn every_framing_gives_the_same_however_its_bytes_arrive() {
        let chunked = |body: &str| [CHUNKED, body].concat();
        let with = |rest: &str| ["HTTP/1.1 200 OK\r\n", rest].concat();
        let (cut, malformed) = (
            Err("it closed the connection before the end of its answer"),
            Err("the chunks of its answer are malformed"),
        );
        for (answer, expected) in [
            (with("content-length: 2\r\n\r\nab"), Ok((200, "ab", true))),
            (with("content-length: 2, 2\r\nconnection: x, Close\r\n\r\nab"), Ok((200, "ab", false))),
            (with("content-length: 1\r\n\r\nab"), Ok((200, "a", false))),
            (with("content-length: 0\r\n\r\n"), Ok((200, "", true))),
            (with("\r\nab"), Ok((200, "ab", false))),
            (with("content-length: 9\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n"), Ok((200, "", false))),
            ("HTTP/1.0 200 OK\r\ncontent-length: 1\r\n\r\na".into(), Ok((200, "a", false))),
            ("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 204 \r\n\r\n".into(), Ok((204, "", true))),
            (
                chunked("1;x=y\r\na\r\nA\r\n0\r\n\r\n56789\r\n0\r\nx: y\r\n\r\n"),
                Ok((200, "a0\r\n\r\n56789", true)),
            ),
            (with("content-length: 3\r\n\r\nab"), cut),
            (chunked("1\r\na\r\n"), cut),
            (chunked("1\r\nab\r\n0\r\n\r\n"), malformed),
            (chunked("\r\n\r\n"), malformed),
            (chunked("10000000000000000\r\n"), malformed),
            (
                with("content-length: 1\r\ncontent-length: 2\r\n\r\nab"),
                Err("its Content-Length is not one number"),
            ),
            (with("content-length: +1\r\n\r\na"), Err("its Content-Length is not one number")),
            (with(""), Err("it closed the connection without an answer")),
            ("SSH-2.0\r\n".into(), Err("its answer is not HTTP/1.1")),
        ] {
            for piece_bytes in 1..=answer.len() {
                let expected = expected.map(|(status, body, is_usable)| (status, body.into(), is_usable));
                assert_eq!(parse(answer.as_bytes(), piece_bytes), expected, "{answer:?} by {piece_bytes}");
            }
        }
    }

    #[test]
    fn no_head_or_line_goes_on_for_ever() {
        let endless =
            |start: &str, part: &str| parse([start, &part.repeat(1 << 17)].concat().as_bytes(), 4096);
        assert_eq!(endless("HTTP/1.1 200 OK\r\nx: ", "y"), Err("its headers are too long"));
        for (start, part) in [("1;", "x"), ("0\r\n", "x: y\r\n")] {
            assert_eq!(
                endless(&[CHUNKED, start].concat(), part),
                Err("the chunks of its answer are malformed")
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn damaged_chunks_are_judged_alike_in_any_pieces(body in "([0-2]\r\n[ab]{0,2}\r\n|[0f;\r\n ]){0,8}", size in 1..9_usize) {
            let answer = [CHUNKED, &body].concat();
            prop_assert_eq!(parse(answer.as_bytes(), size), parse(answer.as_bytes(), answer.len()));
        }
    }
}
