//! Which prefill and decode workers can work together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kvatlas_dispatcher::worker::Worker;
use kvatlas_route::{Compat, Role};
use serde::Serialize;
use utoipa::ToSchema;

/// A model's prefill and decode workers whose known factors are the same.
#[derive(Default, Serialize, ToSchema)]
pub(super) struct Group {
    model: String,
    hash: String,
    /// Null where unknown.
    factors: BTreeMap<&'static str, Option<String>>,
    prefill: Vec<String>,
    decode: Vec<String>,
    /// The hashes of the groups that no known factor sets apart from this one, its own too.
    compatible: Vec<String>,
}

pub(super) fn hash_of(compat: &Compat) -> String {
    format!("{:016x}", compat.hash())
}

pub(super) fn of(workers: &[Arc<Worker>]) -> Vec<Group> {
    let (mut groups, mut compats) = (BTreeMap::new(), BTreeMap::new());
    let mut split_models = BTreeSet::new();
    for (name, view) in workers.iter().map(|worker| (&worker.name, worker.view())) {
        let profile = view.identity.profile(&view.spec);
        let Some(slot) =
            view.slots.values().next().filter(|_| profile.role != Role::Both && profile.is_ready())
        else {
            continue;
        };
        let key @ (model, hash) = &(slot.stream.model().to_owned(), hash_of(&profile.compat));
        let new = || Group {
            model: model.clone(),
            hash: hash.clone(),
            factors: profile.compat.factors(),
            ..Group::default()
        };
        let group = groups.entry(key.clone()).or_insert_with(new);
        if profile.role == Role::Prefill { &mut group.prefill } else { &mut group.decode }.push(name.clone());
        compats.insert(key.clone(), profile.compat);
        split_models.extend((!profile.serves_alone).then(|| model.clone()));
    }
    groups.retain(|(model, _), _| split_models.contains(model));
    compats.retain(|(model, _), _| split_models.contains(model));
    for (group, ours) in groups.values_mut().zip(compats.values()) {
        let compatible =
            compats.iter().filter(|((model, _), theirs)| *model == group.model && ours.admits(theirs));
        group.compatible = compatible.map(|((_, hash), _)| hash.clone()).collect();
    }
    groups.into_values().collect()
}
