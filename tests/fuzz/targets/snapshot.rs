//! A snapshot, or one stream's record with a right checksum around it. What is restored can be used and saved again.
#![no_main]

use std::time::Instant;

use kvatlas_events::{Attention, BatchWriter, EngineHash, Location};
use kvatlas_fleet::{
    Entry, Fleet, Prompt, Record, SnapshotError, SnapshotReader, SnapshotWriter, State, StreamOptions,
};
use xxhash_rust::xxh3::xxh3_64_with_seed;

fn around(record: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut file = Vec::new();
    SnapshotWriter::new(&mut file)?;
    for (body, number) in [record, &[]].into_iter().zip(1..) {
        file.extend(
            [&(body.len() as u64).to_le_bytes(), body, &xxh3_64_with_seed(body, number).to_le_bytes()]
                .concat(),
        );
    }
    Ok(file)
}

/// Returns what is saved afterwards.
fn restore(file: &[u8]) -> Result<Vec<u8>, SnapshotError> {
    let (fleet, now, tokens) = (Fleet::default(), Instant::now(), Vec::from_iter(0..65));
    let (mut reader, mut writer) = (SnapshotReader::new(file)?, SnapshotWriter::new(Vec::new())?);
    while let Some(record) = reader.next_record()? {
        let Record::Stream(saved) = record else { continue };
        let stream = fleet.open("w", 0, saved.model(), StreamOptions::default());
        fleet.restore(&stream, *saved)?;
        fleet.repeat(&stream, &Entry::State(State::Exact), now)?;
        let mut batch = BatchWriter::default();
        batch.stored(
            None,
            &[EngineHash(1), EngineHash(2)],
            (&tokens[..32], 16),
            (Location::default(), Attention::Full),
        );
        fleet.repeat(
            &stream,
            &Entry::Batch { seq: 0, payload: &batch.finish(0.0, 0), replayed: false },
            now,
        )?;
        fleet
            .score(stream.model(), Prompt { tokens: &tokens, ..Prompt::default() }, |_| ())
            .expect("its model");
        fleet.upkeep(now);
        stream.report();
        writer.stream(0, &stream)?;
        fleet.close(&stream);
    }
    Ok(writer.finish()?)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let file = if input.starts_with(b"k") { input.to_vec() } else { around(input).expect("memory") };
    if let Ok(saved) = restore(&file) {
        restore(&saved).expect("our own snapshot");
    }
});
