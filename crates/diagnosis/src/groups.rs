//! The groups of prefill and decode workers, and those that have no partner.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Finding;

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Group {
    model: String,
    hash: String,
    factors: BTreeMap<String, Option<String>>,
    prefill: Vec<String>,
    decode: Vec<String>,
    compatible: Vec<String>,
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
                let (ours, theirs) = (ours.as_ref()?, other.factors.get(name)?.as_ref()?);
                (ours != theirs)
                    .then(|| format!("; {name} is {ours:?} here and {theirs:?} in {}", other.hash))
            })
        });
        let cause = format!(
            "no {missing} worker is compatible with {}{}",
            workers.join(", "),
            differences.collect::<String>()
        );
        Some(Finding::new(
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
