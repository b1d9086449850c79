//! Which of a pool's targets serve a name that is not the pool's own.

use std::time::Instant;

use kvatlas_fleet::Scores;

use crate::decision::{Question, Stage};
use crate::target::Pool;
use crate::{Demand, Health, Policy, Profile, Router};

/// Who may be sent a request that names an adapter, or a second name of the model.
#[derive(Clone, Copy)]
pub(crate) struct Servers<'a> {
    name: &'a str,
    takes_hidden_lists: bool,
    /// Nobody is known to have the name, so the engines judge it.
    takes_all: bool,
}

impl<'a> Servers<'a> {
    /// `None` for the pool's own name, which all of its targets serve.
    pub(crate) fn of(pool: &Pool, scores: &Scores<'a>, demand: Demand<'a>) -> Option<Self> {
        let name = scores.prompt.adapter.or(demand.name).filter(|&name| name != scores.model)?;
        let targets = || pool.targets.iter().flatten();
        let mut listers = targets().filter(|it| it.profile.lists(name) == Some(true)).peekable();
        let takes_all = listers.peek().is_none();
        let has_usable =
            listers.any(|it| it.health() != Health::Unhealthy && demand.admits(&it.stream, &it.profile));
        // Those that hide their lists are the ones that can have it.
        let has_hidden =
            || targets().any(|it| it.profile.names.is_none() && demand.admits(&it.stream, &it.profile));
        Some(Self { name, takes_hidden_lists: !has_usable, takes_all: takes_all && !has_hidden() })
    }

    pub(crate) fn admits(self, profile: &Profile) -> bool {
        self.takes_all || profile.lists(self.name).unwrap_or(self.takes_hidden_lists)
    }
}

impl Router {
    /// Whether a worker of this model has the name in its list.
    pub fn is_listed(&self, model: &str, name: &str) -> bool {
        let state = self.state.lock();
        let mut targets = state.models.get(model).into_iter().flat_map(|&pool| &state.pools[pool].targets);
        targets.any(|it| it.as_ref().is_some_and(|it| it.profile.lists(name) == Some(true)))
    }

    /// How good the best target would be, for choosing among the pools that share a name. It books nothing.
    /// `None` if no target can have the request, or is known to serve the name.
    pub fn quote(&self, scores: &Scores, demand: Demand, now: Instant) -> Option<(Health, f32)> {
        let marks = self.marks_of(scores, demand);
        let state = &mut *self.state.lock();
        let pool = &state.pools[*state.models.get(scores.model)?];
        let servers = Servers::of(pool, scores, demand);
        if servers.is_some_and(|it| it.takes_all) {
            return None;
        }
        let admits = |stream: &_, it: &_| {
            servers.is_none_or(|servers| servers.admits(it)) && demand.admits(stream, it)
        };
        let question = Question {
            policy: self.settings.policy,
            stage: Stage::Compute,
            scores: &scores.rows,
            likely: &scores.likely,
            marks: None,
            lookup: (self.settings.policy == Policy::Default).then(|| marks.for_affinity(scores, demand)),
            prompt_tokens: demand.prompt_tokens(scores),
            demand: Demand { admits: Some(&admits), explain: false, ..demand },
            called_for: None,
            now,
        };
        state.chooser.choose(pool, &state.predictions, &question).ok().map(|chosen| chosen.rating)
    }
}
