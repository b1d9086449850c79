//! Writes each target's first inputs, from the fixtures, into the folder that it is given.

#[allow(dead_code)]
#[path = "../../../crates/capture/src/chunks.rs"]
mod chunks;

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use anyhow::{Context, Result};
use kvatlas_capture::{Content, Input};
use xxhash_rust::xxh3::xxh3_64;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures");
const SEED_BYTES: usize = 6000;
/// The magic and the version.
const SNAPSHOT_HEAD_BYTES: usize = 20;

fn main() -> Result<()> {
    let corpus = std::env::args().nth(1).context("give the corpus folder")?;
    let seed = |target: &str, bytes: &[u8]| {
        let folder = Path::new(&corpus).join(target);
        fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(xxh3_64(bytes).to_string()), bytes))
    };
    let read = |path: &str| fs::read(format!("{FIXTURES}/{path}"));

    for folder in fs::read_dir(format!("{FIXTURES}/traces"))? {
        for trace in fs::read_dir(folder?.path())? {
            let (path, mut batches) = (trace?.path(), Vec::new());
            Input::open(&path)?.read(|item, _| {
                if let Content::Message(frames) = item.content
                    && let Some(payload) = frames.last().filter(|it| batches.len() + it.len() < SEED_BYTES)
                {
                    batches.extend((payload.len() as u16).to_le_bytes().iter().chain(payload));
                }
                anyhow::Ok(ControlFlow::Continue(()))
            })?;
            seed("msgpack", &batches)?;
            let trace = fs::read(path)?;
            seed("capture", &trace[..trace.len().min(SEED_BYTES)])?;
        }
    }

    let capture = read("captures/v1.kvcap")?;
    let (mut reader, mut records) = (chunks::ChunkReader::new(&capture[..]), vec![0]);
    while let chunks::Step::Chunk(chunk) = reader.step()? {
        records.extend(chunk);
    }
    [&capture, &records].into_iter().try_for_each(|bytes| seed("capture", bytes))?;

    let snapshot = read("snapshots/v1.kvatlas")?;
    let mut rest = &snapshot[SNAPSHOT_HEAD_BYTES..];
    seed("snapshot", &snapshot)?;
    while let Some((length, after)) = rest.split_first_chunk() {
        let (record, after) = after.split_at(u64::from_le_bytes(*length) as usize);
        seed("snapshot", record)?;
        rest = &after[size_of::<u64>()..];
    }

    for (route, choice) in [("completion", 0), ("chat", 1), ("completion", 30), ("chat", 63)] {
        let stream = read(&format!("samples/vllm-0.32.0-server/stream-{route}.sse"))?;
        seed("sse", &[&[choice], &stream[..]].concat())?;
        seed("sse", &[&[choice], &stream[..stream.len() / 2], b"\n\n:\n\n", &stream].concat())?;
    }

    for separator in [",", ", "] {
        let ids: Vec<_> =
            (0..200_u32).map(|at| (at.wrapping_mul(0x9e37_79b9) >> (8 + at % 20)).to_string()).collect();
        seed(
            "token_json",
            format!(r#"{{"a":["\""],"token_ids": [{}],"model":"m"}}"#, ids.join(separator)).as_bytes(),
        )?;
    }

    let greeting = [&b"\xff\0\0\0\0\0\0\0\0\x7f\x03\x01NULL"[..], &[0; 48]].concat();
    let frames = b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03PUB\x01\0\x01\x08sequence\x04\x07\x04PING\0\0\x02\0\0\0\0\0\0\0\x01x";
    Ok(seed("zmtp", &[&greeting, &frames[..]].concat())?)
}
