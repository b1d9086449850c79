//! Starting from disk and from a peer.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;
use tempfile::{TempDir, tempdir};

use crate::configuration::refusal;
use crate::engine::{Engine, prompt};
use crate::process::Kvatlas;
use crate::{FIXTURES, eventually};

fn flag(folder: &TempDir) -> String {
    format!("--state-dir={}", folder.path().display())
}

fn start_ready(flags: &[&str]) -> Kvatlas {
    let service = Kvatlas::start(flags);
    service.await_ready();
    service
}

/// An engine with six blocks that replay no longer tells of.
fn fill(service: &Kvatlas) -> Engine {
    let mut engine = service.join("a");
    engine.serve(&prompt(0, 6));
    service.expect(&prompt(0, 6), &[("a", 96)]);
    let last = engine.outrun_replay();
    eventually(|| service.column("last_seq"), json!([last]));
    engine
}

#[test]
fn a_restart_goes_on_from_disk_and_catches_up() {
    let folder = tempdir().unwrap();
    let mut first = start_ready(&[&flag(&folder)]);
    let mut engine = fill(&first);
    assert!(refusal(&[&flag(&folder)], &[]).contains("another kvatlas"));
    assert_eq!(first.terminate(), Some(0));
    assert_eq!(
        fs::metadata(folder.path().join("snapshot.kvatlas")).unwrap().permissions().mode() & 0o777,
        0o600
    );
    engine.serve_unheard(&prompt(500, 3));
    let second = Kvatlas::start(&[&flag(&folder)]);
    second.expect(&prompt(0, 6), &[("a", 80)]);
    second.register("a", engine.spec());
    assert_eq!((second.column("blocks"), second.column("state")), (json!([8]), json!(["exact"])));
}

#[test]
fn a_killed_service_goes_on_from_its_last_regular_snapshot() {
    let folder = tempdir().unwrap();
    let first = Kvatlas::start(&[&flag(&folder), "--snapshot-interval=20ms"]);
    let _engine = fill(&first);
    let current = first.request("GET", "/v1/snapshot").send().unwrap().bytes().unwrap();
    eventually(|| fs::read(folder.path().join("snapshot.kvatlas")).is_ok_and(|saved| saved == current), true);
    drop(first);
    Kvatlas::start(&[&flag(&folder)]).expect(&prompt(0, 6), &[("a", 96)]);
}

#[test]
fn a_worker_that_left_the_configuration_stays_gone() {
    let folder = tempdir().unwrap();
    start_ready(&[&flag(&folder), "--worker=tcp://127.0.0.1:1", "--model=m"]).terminate();
    let second = Kvatlas::start(&[&flag(&folder)]);
    second.logged("restored from disk");
    assert_eq!(second.column("name"), json!([]));
}

#[test]
fn a_failed_save_keeps_the_last_snapshot_and_is_reported() {
    let folder = tempdir().unwrap();
    start_ready(&[&flag(&folder)]).terminate();
    let before = fs::read(folder.path().join("snapshot.kvatlas")).unwrap();
    std::os::unix::fs::symlink("/dev/full", folder.path().join("snapshot.unfinished")).unwrap();
    let mut service = start_ready(&[&flag(&folder)]);
    let _engine = fill(&service);
    assert_eq!(service.terminate(), Some(1));
    assert!(service.log().contains("No space left"));
    assert_eq!(fs::read(folder.path().join("snapshot.kvatlas")).unwrap(), before);
}

#[test]
fn format_1_brings_back_its_workers_and_their_blocks() {
    let folder = tempdir().unwrap();
    fs::copy(format!("{FIXTURES}/snapshots/v1.kvatlas"), folder.path().join("snapshot.kvatlas")).unwrap();
    let service = Kvatlas::start(&[&flag(&folder)]);
    assert_eq!(service.logged("restored from disk")["streams"], 5);
    assert_eq!(service.column("blocks"), json!([75, 2, 44, 18, 187]));
    assert_eq!(service.column("registration")[0]["lora_paths"], json!({"sql": "/adapters/sql"}));
    assert_eq!(service.column("state"), json!(["connecting"; 5].to_vec()));
}

#[test]
fn a_damaged_or_foreign_file_is_set_aside_whole() {
    let sound = fs::read(format!("{FIXTURES}/snapshots/v1.kvatlas")).unwrap();
    let mut flipped = sound.clone();
    flipped[sound.len() - 100] ^= 1;
    for (bytes, cause) in
        [(&sound[..sound.len() - 1], "cut short"), (&flipped, "checksum"), (b"notes", "not a kvatlas")]
    {
        let folder = tempdir().unwrap();
        fs::write(folder.path().join("snapshot.kvatlas"), bytes).unwrap();
        let mut service = start_ready(&[&flag(&folder)]);
        let warning = service.logged("cannot use the snapshot; set it aside and starting cold");
        assert!(warning["cause"].as_str().unwrap().contains(cause), "{warning}");
        eventually(|| service.call("GET", "/readyz", "").0, 200);
        assert_eq!(service.column("name"), json!([]));
        service.terminate();
        assert_eq!(fs::read(warning["aside"].as_str().unwrap().trim_matches('"')).unwrap(), bytes);
    }
}

#[test]
fn a_new_replica_starts_from_the_first_peer_that_answers() {
    let mut first = Kvatlas::start(&["--token=secret"]);
    first.token = Some("secret");
    let mut engine = fill(&first);
    let mut second = Kvatlas::start(&["--token=secret", "--peer=http://127.0.0.1:1", "--peer", &first.url]);
    second.token = first.token;
    second.register("a", engine.spec());
    second.expect(&prompt(0, 6), &[("a", 96)]);
    engine.serve(&prompt(500, 3));
    second.expect(&prompt(0, 6), &[("a", 80)]);
    let stranger = Kvatlas::start(&["--peer", &first.url]);
    assert!(
        stranger.logged("cannot start from this peer's snapshot")["cause"].to_string().contains("--token")
    );
}

#[test]
fn a_peers_registration_beats_the_disks_but_its_partial_stream_does_not() {
    let (folder, peer) = (tempdir().unwrap(), Kvatlas::start(&[]));
    let mut first = start_ready(&[&flag(&folder)]);
    let engine = fill(&first);
    let _before_it_moved = first.join("moved");
    first.terminate();
    peer.register("a", engine.spec());
    let mut moved = peer.join("moved");
    moved.serve(&prompt(0, 2));
    eventually(|| peer.column("state"), json!(["partial", "exact"]));
    Kvatlas::start(&[&flag(&folder), "--peer", &peer.url]).expect(&prompt(0, 6), &[("a", 96), ("moved", 32)]);
}

#[test]
fn readiness_waits_for_a_silent_peer_until_the_deadline() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let peer = format!("--peer=http://{}", silent.local_addr().unwrap());
    let mut waiting = Kvatlas::start(&[&peer, "--peer-timeout=1h"]);
    assert_eq!(
        ["/healthz", "/readyz", "/v1/snapshot"].map(|path| waiting.call("GET", path, "").0),
        [200, 503, 503]
    );
    assert_eq!(waiting.call("POST", "/v1/score", json!({"model": "m", "token_ids": []})).0, 503);
    assert_eq!(waiting.terminate(), Some(0));
    let impatient = Kvatlas::start(&[&peer, "--peer-timeout=100ms"]);
    eventually(|| impatient.call("GET", "/readyz", "").0, 200);
}
