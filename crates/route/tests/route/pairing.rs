//! Prefill and decode workers.

use std::sync::Arc;

use kvatlas_fleet::Prompt;
use kvatlas_route::{Contact, Demand, Plan, Profile, Purpose, Role, RouteError};

use crate::{Rig, booked, prompt, worker};

fn rig_of(profiles: &[Profile]) -> Rig {
    let rig = Rig::new(profiles.len());
    rig.streams.iter().zip(profiles).for_each(|(stream, it)| rig.router.enrol(stream, Arc::new(it.clone())));
    rig
}

fn role(role: Role) -> Profile {
    Profile { role, ..Profile::default() }
}

fn submit(rig: &Rig, purpose: Purpose) -> Result<Plan, RouteError> {
    let (tokens, demand) = (prompt(&[(0, 4)]), Demand { purpose, ..Demand::default() });
    let submit = |scores: kvatlas_fleet::Scores| rig.router.submit(&scores, demand, rig.now).map(booked);
    rig.fleet.score("m", Prompt { tokens: &tokens, ..Prompt::default() }, submit).unwrap()
}

/// The prefill worker and the one that answers.
fn workers(rig: &Rig, purpose: Purpose) -> (Option<usize>, usize) {
    let plan = submit(rig, purpose).unwrap();
    (plan.prefill.as_ref().map(worker), worker(&plan.answers))
}

fn queued_tokens(rig: &Rig) -> Vec<u64> {
    rig.streams
        .iter()
        .map(|stream| rig.router.standing(stream, rig.now).unwrap().load.queued_tokens)
        .collect()
}

#[test]
fn the_prompt_is_load_on_the_worker_that_computes_it() {
    for (purpose, needs_prefill, chosen, queued) in [
        (Purpose::Serve, false, (Some(0), 1), [65, 0]),
        (Purpose::ServeBatch, false, (None, 1), [0, 65]),
        (Purpose::ServeBatch, true, (Some(0), 1), [65, 0]),
    ] {
        let rig = rig_of(&[role(Role::Prefill), Profile { needs_prefill, ..role(Role::Decode) }]);
        assert_eq!((workers(&rig, purpose), queued_tokens(&rig)), (chosen, queued.into()), "{purpose:?}");
    }
}

#[test]
fn a_worker_that_is_only_labelled_decode_serves_alone_while_its_model_has_no_prefill_worker() {
    let labelled = Profile { serves_alone: true, ..role(Role::Decode) };
    let unidentified = Profile { url: Some("http://w".into()), ..labelled.clone() };
    assert_eq!(workers(&rig_of(&[unidentified]), Purpose::Serve), (None, 0));
    let rig = rig_of(&[labelled, role(Role::Prefill)]);
    assert_eq!(workers(&rig, Purpose::Serve), (Some(1), 0));
    rig.router.report_contact(&rig.streams[1], Contact::Failing);
    assert_eq!(workers(&rig, Purpose::Serve), (None, 0));
    let refusal = submit(&rig_of(&[role(Role::Decode)]), Purpose::Serve).unwrap_err();
    assert_eq!(refusal, RouteError::NoneInRole("prefill"));
}

#[test]
fn warming_takes_only_an_idle_worker() {
    let rig = rig_of(&[role(Role::Prefill)]);
    assert_eq!(workers(&rig, Purpose::Warm), (None, 0));
    assert_eq!(submit(&rig, Purpose::Warm).unwrap_err(), RouteError::Busy);
}
