//! What is remembered of the prompts that were sent, and for how long.

use kvatlas_route::{EngineLoad, Fingerprinter, Knowledge};

use crate::sharing::{exchange, replicas};
use crate::*;

/// Routes a text of so many tokens, whose ids are unknown.
fn route_text(rig: &Rig, letter: u8, tokens: usize) -> Decision {
    let mut text = Fingerprinter::default();
    text.add(&vec![letter; 4 * tokens]);
    let content = text.finish();
    let demand =
        Demand { content: Some(&content), unscored_tokens: tokens, explain: true, ..Demand::default() };
    rig.ask(&[], demand).unwrap()
}

/// Serves it, and returns what its worker was remembered to have.
fn serve_text(rig: &Rig, letter: u8, tokens: usize) -> usize {
    let decision = route_text(rig, letter, tokens);
    rig.release(&decision);
    assert_eq!((decision.cached_tokens, decision.knowledge), (0, Knowledge::Affinity));
    decision.candidates[0].affinity_tokens
}

#[test]
fn a_text_is_remembered_until_its_workers_cache_would_have_lost_it() {
    let rig = Rig::new(1);
    let load = EngineLoad { capacity_tokens: Some(10_000), ..EngineLoad::default() };
    rig.router.report_load(&rig.streams[0], load, rig.now);
    let turns = [(b'a', 4000), (b'b', 4000), (b'a', 5000), (b'c', 5000), (b'a', 5000), (b'b', 4000)];
    let thousands = turns.map(|(letter, tokens)| (serve_text(&rig, letter, tokens) + 100) / 1000);
    assert_eq!(thousands, [0, 0, 4, 0, 5, 0]);
}

#[test]
fn a_failure_takes_back_only_what_it_added_and_a_restart_all() {
    let rig = Rig::new(1);
    serve_text(&rig, b'a', 4096);
    rig.router.release(route_text(&rig, b'a', 9000).lease, Ending::Failed, rig.now);
    assert!((4000..4200).contains(&serve_text(&rig, b'a', 9000)));
    rig.router.report_restart(&rig.streams[0]);
    assert_eq!(serve_text(&rig, b'a', 9000), 0);
}

#[test]
fn ids_go_by_affinity_only_on_a_worker_without_events() {
    let (mut rig, tokens) = (Rig::new(1), prompt(&[(1, 64)]));
    let mut serve = |has_events: bool| {
        has_events.then(|| rig.store(0, &prompt(&[(9999, 1)])));
        rig.pass(Duration::from_secs(60));
        let decision = rig.route(&tokens);
        rig.release(&decision);
        (decision.candidates[0].affinity_tokens, decision.knowledge)
    };
    let expected = [(0, Knowledge::Affinity), (1024, Knowledge::Affinity), (0, Knowledge::Events)];
    assert_eq!([false, false, true].map(&mut serve), expected);
}

#[test]
fn replicas_that_share_leases_share_their_affinity() {
    let rigs = replicas::<2>(8);
    serve_text(&rigs[0], b'a', 4096);
    exchange(&rigs);
    assert!(serve_text(&rigs[1], b'a', 5000) > 4000);
}

#[test]
fn neither_a_refused_prompt_nor_others_evict_a_request_under_way() {
    let rig = Rig::new(1);
    let load = EngineLoad { capacity_tokens: Some(10_000), ..EngineLoad::default() };
    rig.router.report_load(&rig.streams[0], load, rig.now);
    let running = route_text(&rig, b'a', 4000);
    rig.router.first_token(running.lease, rig.now);
    (b'b'..b'e').for_each(|letter| assert_eq!(serve_text(&rig, letter, 5000), 0));
    rig.release(&running);
    for tokens in [9000, 99_000] {
        rig.router.release(route_text(&rig, b'x', tokens).lease, Ending::Failed, rig.now);
    }
    assert!(serve_text(&rig, b'a', 4000) > 3900 && serve_text(&rig, b'd', 5000) > 4900);
}
