//! The page of metrics, on which each part of the service registers its own.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;

pub type Page = prometheus_client::registry::Registry;

/// Counters that one label tells apart.
#[derive(Clone, Debug)]
pub struct Counters(&'static str, Family<[(&'static str, &'static str); 1], Counter>);

impl Counters {
    pub fn register(page: &mut Page, name: &str, help: &str, label: &'static str) -> Self {
        let family = Family::default();
        page.register(name, help, family.clone());
        Self(label, family)
    }

    pub(crate) fn begin_at_zero(&self, value: &'static str) {
        self.1.get_or_create(&[(self.0, value)]).inc_by(0);
    }

    pub fn count(&self, value: &'static str) {
        self.1.get_or_create(&[(self.0, value)]).inc();
    }
}
