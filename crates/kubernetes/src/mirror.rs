//! A copy of some objects, kept by a watch.

use std::collections::BTreeMap;
use std::fmt::Debug;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;

/// The server ends a watch after this long, so a connection that died in silence is noticed.
const WATCH_SECONDS: u32 = 60;

pub(crate) struct Mirror<K> {
    events: BoxStream<'static, watcher::Result<Event<K>>>,
    /// By name. Whole only after [`Mirror::changed`].
    pub(crate) objects: BTreeMap<String, K>,
}

impl<K: Resource + Clone + Debug + DeserializeOwned + Send + 'static> Mirror<K> {
    pub(crate) fn new(api: Api<K>, config: watcher::Config) -> Self {
        Self { events: watcher(api, config.timeout(WATCH_SECONDS)).boxed(), objects: BTreeMap::new() }
    }

    /// Never returns in the middle of a list. It may be cancelled.
    pub(crate) async fn changed(&mut self) -> watcher::Result<()> {
        loop {
            match self.events.next().await.ok_or(watcher::Error::NoResourceVersion)?? {
                Event::Init => self.objects.clear(),
                Event::InitApply(object) => self.keep(object),
                Event::InitDone => return Ok(()),
                Event::Apply(object) => {
                    self.keep(object);
                    return Ok(());
                }
                Event::Delete(object) => {
                    self.objects.remove(&object.name_any());
                    return Ok(());
                }
            }
        }
    }

    fn keep(&mut self, mut object: K) {
        object.meta_mut().managed_fields = None;
        self.objects.insert(object.name_any(), object);
    }
}
