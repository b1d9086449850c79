//! A file for `replay`, or after a zero byte the records of one sound chunk.
#![no_main]
#![allow(dead_code)]

#[path = "../../../crates/capture/src/chunks.rs"]
mod chunks;
#[path = "../../../crates/kvatlas/src/playback.rs"]
mod playback;
#[path = "../../../crates/kvatlas/src/reading.rs"]
mod reading;

use std::ops::ControlFlow;
use std::sync::LazyLock;

use kvatlas_capture::Content;
use kvatlas_hash::{Backend, BackendChoice};
use tempfile::NamedTempFile;

use self::playback::Playback;

static FILE: LazyLock<NamedTempFile> = LazyLock::new(|| NamedTempFile::new().expect("a file"));

fn replay(input: &[u8]) -> anyhow::Result<()> {
    let mut file = Vec::new();
    match input {
        [0, records @ ..] => chunks::SectionWriter::begin(&mut file)?.chunk(records, &mut file)?,
        _ => file.extend(input),
    }
    // Truncating to nothing first would make some file systems write it out.
    std::os::unix::fs::FileExt::write_all_at(FILE.as_file(), &file, 0).expect("room");
    FILE.as_file().set_len(file.len() as u64).expect("room");
    let mut playback = Playback::with(Box::new(|_, hints| hints), Some(Backend::new(BackendChoice::Cpu)?));
    reading::Reader::once(FILE.path())?.read(|moment, content| {
        playback.play(moment, &content)?;
        if let Content::Query(query) = &content {
            playback.fleet.score(playback.model_for(query.model.as_deref())?, query.prompt(), |_| ())?;
        }
        Ok(ControlFlow::Continue(()))
    })?;
    playback.verify();
    playback.tracks.iter().for_each(|track| drop(track.report()));
    Ok(())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| drop(replay(input)));
