//! Our sockets against real libzmq, and against peers that misbehave.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use base64::prelude::*;
use kvatlas_events::{ReplayRequest, Signal, Wants};
use kvatlas_stream::{Listener, Published, Publisher, Source, subscribe};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{Instant, sleep, timeout};

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq)]
enum Heard {
    Connected,
    Disconnected(String),
    Live(u64, Vec<u8>),
    Malformed,
    Replayed(u64, Vec<u8>),
    ReplayEnded,
    ReplayFailed(String),
}

struct Subscriber(UnboundedReceiver<Heard>);

impl Subscriber {
    fn start(events: &str, replay: Option<(&str, u64)>) -> Self {
        let source =
            Source { events: events.parse().unwrap(), replay: replay.map(|(at, _)| at.parse().unwrap()) };
        let wants =
            Wants { replay: replay.map(|(_, from)| ReplayRequest { attempt: 1, from }), ..Wants::default() };
        let (sender, receiver) = unbounded_channel();
        let consume = move |signal: Signal, _| {
            let heard = match signal {
                Signal::Connected { .. } => Heard::Connected,
                Signal::Disconnected { cause } | Signal::Refused { cause } => {
                    Heard::Disconnected(cause.into())
                }
                Signal::Live { seq, payload } => Heard::Live(seq, payload.into()),
                Signal::Malformed => Heard::Malformed,
                Signal::Replayed { seq, payload } => Heard::Replayed(seq, payload.into()),
                Signal::ReplayEnded => Heard::ReplayEnded,
                Signal::ReplayFailed { cause } => Heard::ReplayFailed(cause.into()),
                Signal::Timer | Signal::ReplayDelayed => return wants,
            };
            sender.send(heard).ok();
            wants
        };
        tokio::spawn(async move { subscribe(&source, consume).await });
        Self(receiver)
    }

    async fn next(&mut self) -> Heard {
        timeout(PATIENCE, self.0.recv()).await.unwrap().unwrap()
    }

    async fn connected(&mut self) {
        while self.next().await != Heard::Connected {}
    }

    async fn expect_failure(&mut self, words: &str) {
        let heard = self.next().await;
        assert!(matches!(&heard, Heard::Disconnected(cause) if cause.contains(words)), "{heard:?}");
    }
}

fn socket(kind: zmq::SocketType) -> zmq::Socket {
    let socket = zmq::Context::new().socket(kind).unwrap();
    socket.set_linger(0).unwrap();
    socket
}

fn bind(socket: &zmq::Socket, endpoint: &str) -> String {
    socket.set_ipv6(endpoint.contains('[')).unwrap();
    socket.bind(endpoint).unwrap();
    socket.get_last_endpoint().unwrap().unwrap()
}

/// Without blocking the thread, on which our side runs.
async fn receive(socket: &mut zmq::Socket) -> Vec<Vec<u8>> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match socket.recv_multipart(zmq::DONTWAIT) {
            Ok(frames) => return frames,
            Err(error) => assert!(error == zmq::Error::EAGAIN && Instant::now() < deadline, "{error}"),
        }
        sleep(Duration::from_millis(2)).await;
    }
}

fn publish(socket: &zmq::Socket, seq: u64, payload: &[u8]) {
    socket.send_multipart([b"topic", &seq.to_be_bytes()[..], payload], 0).unwrap();
}

async fn assert_batches_flow(engine: &mut zmq::Socket, subscriber: &mut Subscriber) {
    subscriber.connected().await;
    assert_eq!(receive(engine).await, [[1]], "a subscription to every topic");
    let payloads =
        [0, 255, 256, 3 << 20, 1].map(|length| (0..length).map(|at| (at % 251) as u8).collect::<Vec<_>>());
    (0..).zip(&payloads).for_each(|(seq, payload)| publish(engine, seq, payload));
    for (seq, payload) in (0..).zip(payloads) {
        assert!(subscriber.next().await == Heard::Live(seq, payload), "batch {seq}");
    }
}

#[tokio::test]
async fn batches_of_any_size_arrive_over_every_transport() {
    let folder = tempfile::tempdir().unwrap();
    let ipc = format!("ipc://{}/events", folder.path().display());
    for (endpoint, host) in [
        ("tcp://127.0.0.1:*", "127.0.0.1"),
        ("tcp://127.0.0.1:*", "localhost"),
        ("tcp://[::1]:*", ""),
        (&ipc, ""),
    ] {
        let mut engine = socket(zmq::XPUB);
        let address = bind(&engine, endpoint).replace("127.0.0.1", host);
        assert_batches_flow(&mut engine, &mut Subscriber::start(&address, None)).await;
    }
}

#[tokio::test]
async fn an_engine_may_start_late_and_restart() {
    let folder = tempfile::tempdir().unwrap();
    let address = format!("ipc://{}/events", folder.path().display());
    let mut subscriber = Subscriber::start(&address, None);
    for _ in 0..2 {
        subscriber.expect_failure(&address).await;
        let mut engine = socket(zmq::XPUB);
        bind(&engine, &address);
        assert_batches_flow(&mut engine, &mut subscriber).await;
    }
}

#[tokio::test]
async fn heartbeats_are_answered_in_both_directions() {
    let mut engine = socket(zmq::XPUB);
    engine.set_heartbeat_ivl(200).unwrap();
    engine.set_heartbeat_timeout(2000).unwrap();
    let mut quiet_engine = socket(zmq::XPUB);
    let mut subscribers =
        [&engine, &quiet_engine].map(|it| Subscriber::start(&bind(it, "tcp://127.0.0.1:*"), None));
    // Longer than either side waits for an answer.
    sleep(Duration::from_secs(12)).await;
    assert_batches_flow(&mut engine, &mut subscribers[0]).await;
    assert_batches_flow(&mut quiet_engine, &mut subscribers[1]).await;
}

#[tokio::test]
async fn a_message_of_another_shape_spares_the_connection() {
    let mut engine = socket(zmq::XPUB);
    let mut subscriber = Subscriber::start(&bind(&engine, "tcp://127.0.0.1:*"), None);
    subscriber.connected().await;
    receive(&mut engine).await;
    engine.send("one frame", 0).unwrap();
    engine.send_multipart(["", "short", ""], 0).unwrap();
    publish(&engine, 7, b"x");
    for expected in [Heard::Malformed, Heard::Malformed, Heard::Live(7, b"x".into())] {
        assert_eq!(subscriber.next().await, expected);
    }
}

#[tokio::test]
async fn the_replay_of_every_vllm_release_is_understood() {
    let samples =
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/samples/vllm-replay"));
    let frames = |list: &Value| -> Vec<_> {
        list.as_array()
            .unwrap()
            .iter()
            .map(|frame| BASE64_STANDARD.decode(frame.as_str().unwrap()).unwrap())
            .collect()
    };
    let mut framings = std::collections::BTreeSet::new();
    for entry in samples.unwrap() {
        let sample: Value = serde_json::from_slice(&std::fs::read(entry.unwrap().path()).unwrap()).unwrap();
        let (sent, (engine, mut router)) = (frames(&sample["sent"]), (socket(zmq::PUB), socket(zmq::ROUTER)));
        let from = u64::from_be_bytes(sent[1][..].try_into().unwrap());
        let (events, replay) = (bind(&engine, "tcp://127.0.0.1:*"), bind(&router, "tcp://127.0.0.1:*"));
        let mut subscriber = Subscriber::start(&events, Some((&replay, from)));
        subscriber.connected().await;
        let request = receive(&mut router).await;
        assert_eq!(request[1..], sent);
        let replies: Vec<_> = sample["received"].as_array().unwrap().iter().map(frames).collect();
        replies.iter().for_each(|reply| router.send_multipart(request[..1].iter().chain(reply), 0).unwrap());
        for (seq, reply) in (from..).zip(&replies[..replies.len() - 1]) {
            assert_eq!(subscriber.next().await, Heard::Replayed(seq, reply.last().unwrap().clone()));
            framings.insert(reply.len());
        }
        assert_eq!(subscriber.next().await, Heard::ReplayEnded);
    }
    assert_eq!(framings, [3, 4].into());
}

#[tokio::test]
async fn sockets_of_the_wrong_type_are_reported() {
    let (engine, router) = (socket(zmq::PUB), socket(zmq::ROUTER));
    let (events, replay) = (bind(&engine, "tcp://127.0.0.1:*"), bind(&router, "tcp://127.0.0.1:*"));
    Subscriber::start(&replay, None).expect_failure("ROUTER").await;
    let mut subscriber = Subscriber::start(&events, Some((&events, 0)));
    subscriber.connected().await;
    assert!(matches!(subscriber.next().await, Heard::ReplayFailed(cause) if cause.contains("\"PUB\"")));
}

#[tokio::test]
async fn an_engine_that_dials_in_is_heard_until_it_leaves() {
    let listener = Listener::bind(&"tcp://127.0.0.1:0".parse().unwrap()).await.unwrap();
    let (mut engine, (sender, mut heard)) = (socket(zmq::XPUB), unbounded_channel());
    engine.connect(&listener.endpoint().to_string()).unwrap();
    let call = tokio::spawn(listener.accept().await.unwrap().receive(move |message, _| {
        sender.send(message.map(|it| (it.topic.to_vec(), it.seq, it.payload.to_vec()))).unwrap()
    }));
    receive(&mut engine).await;
    publish(&engine, 3, b"x");
    assert_eq!(heard.recv().await.unwrap(), Some((b"topic".into(), 3, b"x".into())));
    drop(engine);
    timeout(PATIENCE, call).await.unwrap().unwrap();
}

#[tokio::test]
async fn libzmq_can_replay_from_our_publisher() {
    let mut publisher = Publisher::on_loopback().await.unwrap();
    for payload in [b"a", b"b"] {
        publisher.publish(payload);
    }
    let mut dealer = socket(zmq::DEALER);
    dealer.connect(&publisher.source().replay.as_ref().unwrap().to_string()).unwrap();
    dealer.send_multipart([&[][..], &1_u64.to_be_bytes()], 0).unwrap();
    assert_eq!(receive(&mut dealer).await, [&b""[..], b"", &1_u64.to_be_bytes(), b"b"]);
    assert_eq!(receive(&mut dealer).await, [&b""[..], b"", &[0xff; 8], b""]);
}

#[tokio::test]
async fn our_publisher_filters_by_topic_answers_heartbeats_and_outlives_a_bad_peer() {
    let mut publisher = Publisher::on_loopback().await.unwrap();
    let endpoint = publisher.source().events.to_string();
    let mut rogue = TcpStream::connect(endpoint.trim_start_matches("tcp://")).await.unwrap();
    let greeting = [&handshake()[..handshake().len() - 3], b"SUB\x02", &(1_u64 << 40).to_be_bytes()].concat();
    rogue.write_all(&greeting).await.unwrap();
    timeout(PATIENCE, rogue.read_to_end(&mut Vec::new())).await.unwrap().unwrap();

    let mut subscriber = socket(zmq::SUB);
    subscriber.set_heartbeat_ivl(20).unwrap();
    subscriber.set_heartbeat_timeout(500).unwrap();
    subscriber.set_reconnect_ivl(-1).unwrap();
    subscriber.set_subscribe(b"kv").unwrap();
    subscriber.connect(&endpoint).unwrap();
    sleep(Duration::from_secs(1)).await;
    for (seq, topic) in [(0, &b"other"[..]), (1, b"kv@w")] {
        publisher.republish(Published { topic, seq, payload: b"x" });
    }
    assert_eq!(receive(&mut subscriber).await, [&b"kv@w"[..], &1_u64.to_be_bytes(), b"x"]);
}

/// A peer that sends these bytes and then neither reads nor closes.
async fn raw_peer(bytes: &[u8]) -> (Subscriber, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let subscriber = Subscriber::start(&format!("tcp://{}", listener.local_addr().unwrap()), None);
    let mut peer = listener.accept().await.unwrap().0;
    peer.write_all(bytes).await.unwrap();
    (subscriber, peer)
}

fn handshake() -> Vec<u8> {
    [b"\xff\0\0\0\0\0\0\0\0\x7f\x03\x01NULL", &[0; 48][..], b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03PUB"]
        .concat()
}

#[tokio::test]
async fn an_oversized_frame_is_refused_at_its_header() {
    let (mut subscriber, _peer) =
        raw_peer(&[&handshake()[..], b"\x02", &(1_u64 << 40).to_be_bytes()].concat()).await;
    subscriber.connected().await;
    subscriber.expect_failure("the limit is").await;
}

#[tokio::test]
async fn a_frozen_peer_is_noticed_within_15_seconds() {
    let (mut subscriber, _peer) = raw_peer(&handshake()).await;
    subscriber.connected().await;
    tokio::time::pause();
    let began = Instant::now();
    subscriber.expect_failure("heartbeats").await;
    assert!(began.elapsed() < Duration::from_secs(15));
}

#[tokio::test]
async fn a_port_that_is_not_zmq_is_reported() {
    raw_peer(&b"HTTP/1.1 400 Bad Request\r\n".repeat(4)).await.0.expect_failure("ZMTP").await;
    let (mut subscriber, _silent) = raw_peer(b"").await;
    tokio::time::pause();
    subscriber.expect_failure("time").await;
}
