//! Captures and traces, written, damaged and read.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::io::Write;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use kvatlas_capture::{Content, Input, ReadError, Recording, Rotation, Run};
use kvatlas_fleet::{Entry, Fleet, Journal, Prompt, Scores, StreamId, StreamOptions};

const WHOLE: Rotation = Rotation { bytes: u64::MAX, keep: None };

fn record(path: &Path, rotation: Rotation, batches: std::ops::Range<u64>) {
    let recording =
        Recording::start(path, rotation, Run { hash_seeds: vec!["7".into()], policy: None }).unwrap();
    let opened = Entry::Opened { worker: "w", rank: 0, model: "m", options: StreamOptions::default() };
    recording.recorder.note(StreamId(1), opened);
    for seq in batches {
        let mut payload = vec![0; if rotation.bytes == u64::MAX { 8 } else { 100_000 }];
        fastrand::Rng::with_seed(seq).fill(&mut payload);
        recording.recorder.note(StreamId(1), Entry::Batch { seq, payload: &payload, replayed: false });
        // A part ends only between two writes.
        while payload.len() > 8
            && seq % 6 == 0
            && !outline(path).is_ok_and(|it| it.contains(&seq.to_string()))
        {
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
    }
    let fleet = Fleet::default();
    fleet.open("w", 0, "m", StreamOptions::default());
    let prompt = Prompt::new(&[1, u32::MAX], None, None, &[]);
    fleet.score("m", prompt, |scores| recording.recorder.query(&scores, None)).unwrap();
    recording.finish().unwrap();
}

/// A word for each item.
fn outline(path: &Path) -> Result<Vec<String>, String> {
    let mut words = Vec::new();
    let read = Input::open(path).and_then(|input| {
        input.read(|item, _| {
            words.push(match item.content {
                Content::Run(Run { hash_seeds, .. }) => format!("run{}", hash_seeds.concat()),
                Content::Stream(_, Entry::Batch { seq, .. }) => seq.to_string(),
                Content::Stream(..) => "opened".into(),
                Content::Query(query) => format!("{:?}", query.token_ids),
                Content::Request(request) => format!("{}@{}", request.input_length, item.place.number),
                other => format!("{other:?}"),
            });
            Ok::<_, ReadError>(ControlFlow::Continue(()))
        })
    });
    read.map(|()| words).map_err(|error| error.to_string())
}

#[test]
fn a_capture_is_private_and_can_be_appended_to_by_one_recorder_at_a_time() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("c");
    record(&path, WHOLE, 0..2);
    record(&path, WHOLE, 5..6);
    let query = "[1, 4294967295]";
    assert_eq!(outline(&path).unwrap(), ["run7", "opened", "0", "1", query, "run7", "opened", "5", query]);
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let _first = Recording::start(&path, WHOLE, Run::default()).unwrap();
    assert!(Recording::start(&path, WHOLE, Run::default()).is_err());
}

#[test]
fn another_file_is_never_appended_to() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "notes\n").unwrap();
    assert!(Recording::start(file.path(), WHOLE, Run::default()).is_err());
    assert_eq!(fs::read_to_string(&file).unwrap(), "notes\n");
}

#[test]
fn a_cut_anywhere_loses_only_what_follows_and_recording_goes_on_after_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("c");
    record(&path, WHOLE, 0..2);
    let (first, kept) = (path.metadata().unwrap().len() as usize, outline(&path).unwrap());
    record(&path, WHOLE, 2..4);
    let (bytes, whole) = (fs::read(&path).unwrap(), outline(&path).unwrap());
    for length in first + 1..bytes.len() {
        fs::write(&path, &bytes[..length]).unwrap();
        let mut read = outline(&path).unwrap();
        let has_warned = read.pop_if(|last| last == "Cut").is_some();
        assert!(read.starts_with(&kept) && whole.starts_with(&read), "{length}: {read:?}");
        assert!(has_warned || read.len() <= kept.len() + 1 || read == whole, "{length}: {read:?}");
        record(&path, WHOLE, 9..10);
        let read = outline(&path).unwrap();
        assert!(read.starts_with(&kept) && read[read.len() - 2] == "9", "{length}: {read:?}");
    }
}

#[test]
fn a_changed_byte_is_never_read_as_something_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("c");
    record(&path, WHOLE, 0..3);
    let (bytes, whole) = (fs::read(&path).unwrap(), outline(&path).unwrap());
    for at in 0..bytes.len() {
        let mut changed = bytes.clone();
        changed[at] ^= 0x10;
        fs::write(&path, changed).unwrap();
        match outline(&path) {
            Ok(mut read) => {
                assert!(read.pop().unwrap() == "Cut" && whole.starts_with(&read), "{at}: {read:?}")
            }
            Err(error) => assert!(error.contains(path.to_str().unwrap()), "{error}"),
        }
    }
}

#[test]
fn parts_read_as_one_and_each_stands_alone() {
    let folder = tempfile::tempdir().unwrap();
    let (path, rotation) = (folder.path().join("c"), Rotation { bytes: 1 << 20, keep: None });
    record(&path, rotation, 0..60);
    let seqs = |words: &[String]| words.iter().filter_map(|word| word.parse().ok()).collect::<Vec<u64>>();
    let all = outline(&path).unwrap();
    assert_eq!(seqs(&all), (0..60).collect::<Vec<_>>());
    assert_eq!(all.iter().filter(|word| *word == "run7").count(), 1);
    let second = outline(&folder.path().join("c.part000002")).unwrap();
    assert!(second[..2] == ["run7", "opened"] && seqs(&second)[0] > 0, "{second:?}");

    let first = folder.path().join("c.part000001");
    fs::write(
        first.with_added_extension("zst"),
        zstd::encode_all(&fs::read(&first).unwrap()[..], 1).unwrap(),
    )
    .unwrap();
    fs::remove_file(first).unwrap();
    let backup = folder.path().join("c.261224");
    fs::copy(&path, &backup).unwrap();
    assert_eq!(outline(&path).unwrap(), all);

    record(&path, Rotation { keep: NonZeroUsize::new(2), ..rotation }, 60..120);
    assert!(fs::read_dir(&folder).unwrap().count() == 4 && backup.exists());
    assert_eq!(seqs(&outline(&path).unwrap()).last(), Some(&119));
}

#[test]
fn a_trace_is_read_as_people_save_it() {
    let line =
        |length| format!(r#"{{"timestamp":0,"input_length":{length},"output_length":1,"hash_ids":[1]}}"#);
    let text = format!("\u{feff}{}\r\n\r\n  \n{}", line(5), line(6));
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(text.as_bytes()).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    for bytes in
        [text.clone().into_bytes(), gzip.finish().unwrap(), zstd::encode_all(text.as_bytes(), 1).unwrap()]
    {
        fs::write(&file, bytes).unwrap();
        assert_eq!(outline(file.path()).unwrap(), ["5@1", "6@4"]);
    }
    fs::write(&file, format!("{}\n\n{}\n", line(5), line(-1))).unwrap();
    let error = outline(file.path()).unwrap_err();
    assert!(error.contains(&format!("{}, line 3: `input_length`", file.path().display())), "{error}");
}

#[test]
fn a_batch_does_not_wait_for_a_recorded_score_which_then_names_its_stream() {
    let (folder, mut changing) = (tempfile::tempdir().unwrap(), Vec::new());
    let path = folder.path().join("capture");
    let recording =
        Recording::start(&path, Rotation { bytes: u64::MAX, keep: None }, Run::default()).unwrap();
    let fleet = Fleet::default().with_journal(recording.recorder.clone());
    let [before, during] = ["a", "b"].map(|name| fleet.open(name, 0, "m", StreamOptions::default()));
    let change = |stream| fleet.abandon(stream, std::time::Instant::now());
    change(&before);
    for overlaps in [true, false] {
        let record = |scores: Scores| {
            overlaps.then(|| change(&during));
            recording.recorder.query(&scores, None);
        };
        fleet.score("m", Prompt::default(), record).unwrap();
    }
    recording.finish().unwrap();
    let read = Input::open(&path).unwrap().read(|item, _| {
        changing.extend(if let Content::Query(query) = item.content { Some(query.changing) } else { None });
        Ok::<_, ReadError>(ControlFlow::Continue(()))
    });
    assert_eq!((read.is_ok(), changing), (true, vec![vec![during.id()], vec![]]));
}
