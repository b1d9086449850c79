//! What can hit of a request that another router sends as it is.

use kvatlas_engines::scope::{Scope, ScopeFields, salt_for_extra_key};
use kvatlas_engines::steering::replaces_prompt;
use kvatlas_wire::{Members, Route};

use crate::registry::Registry;

impl Registry {
    /// Fields such as `lora_path` and `echo` change what can hit.
    pub fn scope_of(&self, model: &str, route: Route, members: &Members) -> Scope {
        let engines = || self.engines_of(&self.fleet.base_model(model).unwrap_or_default());
        let fields = ScopeFields { members, route, named_adapter: None, adapter_after_colon: None };
        let (scope, has_extra_key) = (fields.scope(engines), salt_for_extra_key(members).is_some());
        // SGLang would announce its blocks as plain ones.
        if has_extra_key && scope.salt.is_none() {
            self.fleet.expect_extra_key(model);
        }
        Scope { is_uncached: scope.is_uncached || has_extra_key || replaces_prompt(members), ..scope }
    }
}
