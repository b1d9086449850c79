//! Frames are the same wherever their bytes are cut, and no peer can make a connection panic.
#![no_main]

// Each target includes private modules whole, and uses a part.
#[allow(dead_code)]
#[path = "../../../crates/stream/src/zmtp/frames.rs"]
mod frames;

use std::sync::LazyLock;

use kvatlas_stream::{Endpoint, LinkError, Listener};
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::runtime::{Builder, Runtime};

static RIG: LazyLock<(Runtime, Listener, TempDir)> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build().expect("a runtime");
    let folder = tempfile::tempdir().expect("a folder");
    let listener = runtime.block_on(Listener::bind(&Endpoint::Ipc(folder.path().join("socket"))));
    (runtime, listener.expect("a socket"), folder)
});

const GREETING_BYTES: usize = 64;

fn messages(input: &[u8], into: &mut Vec<Vec<Vec<u8>>>) -> Option<usize> {
    let keep = |item: frames::Item| {
        if let frames::Item::Message(frames) = item {
            into.push(frames.iter().map(|frame| frame.to_vec()).collect());
        }
    };
    frames::split(input, keep).ok()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let wire = input.get(GREETING_BYTES..).unwrap_or(input);
    let (mut whole, mut pieces) = (Vec::new(), Vec::new());
    let cut = usize::from(wire.last().copied().unwrap_or(0)) * wire.len() / 255;
    let used = messages(&wire[..cut], &mut pieces)
        .and_then(|used| Some(used + messages(&wire[used..], &mut pieces)?));
    assert_eq!((messages(wire, &mut whole), whole), (used, pieces));

    let (runtime, listener, folder) = &*RIG;
    runtime.block_on(async {
        let mut peer = UnixStream::connect(folder.path().join("socket")).await.expect("a connection");
        let caller = listener.accept().await.expect("a caller");
        let send = async { peer.write_all(input).await.and(peer.shutdown().await) };
        let (_, ending): (_, LinkError) = tokio::join!(send, caller.receive(|_, _| ()));
        assert!(!matches!(ending, LinkError::HandshakeTimeout | LinkError::Silent), "it waited for more");
    });
});
