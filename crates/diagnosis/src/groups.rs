//! The groups of prefill and decode workers, and those that have no partner.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use kvatlas_dispatcher::worker::Worker;
use kvatlas_route::{Compat, Role};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Finding;
use crate::Severity::Outage;

/// A model's prefill and decode workers whose known factors are the same.
#[derive(Default, Deserialize, Serialize, ToSchema)]
pub struct Group {
    model: String,
    hash: String,
    /// Null where unknown.
    factors: BTreeMap<String, Option<String>>,
    prefill: Vec<String>,
    decode: Vec<String>,
    /// The hashes of the groups that no known factor sets apart from this one, its own too.
    compatible: Vec<String>,
}

pub(crate) fn hash_of(compat: &Compat) -> String {
    format!("{:016x}", compat.hash())
}

pub(crate) fn of(workers: &[Arc<Worker>]) -> Vec<Group> {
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

impl Group {
    pub(crate) fn finding(&self, all: &[Self]) -> Option<Finding> {
        let siblings = || all.iter().filter(|other| other.model == self.model);
        let partners = || siblings().filter(|other| self.compatible.contains(&other.hash));
        let (workers, missing) =
            match (partners().all(|it| it.prefill.is_empty()), partners().all(|it| it.decode.is_empty())) {
                (true, _) => (&self.decode, "prefill"),
                (_, true) => (&self.prefill, "decode"),
                _ => return None,
            };
        let differences = siblings().flat_map(|other| {
            self.factors.iter().filter_map(move |(name, ours)| {
                let ours = ours.as_ref()?;
                let theirs = other.factors.get(name)?.as_ref()?;
                (ours != theirs)
                    .then(|| format!("; {name} is {ours:?} here and {theirs:?} in {}", other.hash))
            })
        });
        let cause = format!(
            "no {missing} worker is compatible with {}{}",
            workers.join(", "),
            differences.collect::<String>()
        );
        Some(Outage.finding(
            "no_partner",
            cause,
            "start a worker of the other role with the same version and settings",
        ))
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "Group {} of {}: prefill {:?}, decode {:?};",
            self.hash, self.model, self.prefill, self.decode
        )?;
        self.factors
            .iter()
            .try_for_each(|(name, value)| write!(f, " {name}={}", value.as_deref().unwrap_or("unknown")))
    }
}
