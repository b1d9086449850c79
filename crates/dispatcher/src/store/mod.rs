//! Carrying the routers' bulletins through a channel of Valkey or Redis. No request waits for it.

mod address;
mod registrations;
mod table;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use kvatlas_route::{BULLETIN_INTERVAL, Bulletin, Router};
use redis::AsyncConnectionConfig;
use redis::aio::{MultiplexedConnection, PubSub};
use sha2::{Digest, Sha256};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use self::address::Address;
pub(crate) use self::registrations::Registrations;
use crate::registry::Registry;
use crate::{Config, StartError};

const DEPENDENCY: &str = "store";
/// Our own bulletins come back, so a store that works is never silent for this long.
const PATIENCE: Duration = Duration::from_secs(3);
const RECONNECT_PAUSE: Duration = Duration::from_millis(500);
/// Under load, notices gather for this long.
const SEND_PAUSE: Duration = Duration::from_millis(1);

pub(crate) struct Store {
    address: Address,
    channel: String,
    has_news: Arc<Notify>,
    pub(crate) registrations: Option<Arc<Registrations>>,
}

type Failure = Box<dyn std::error::Error + Send + Sync>;

impl Store {
    pub(crate) fn new(url: &str, config: &Config) -> Result<Self, StartError> {
        let (address, has_news) = (Address::new(url, &config.store_sentinel)?, Arc::<Notify>::default());
        let registrations =
            Registrations::new(config.token.as_deref(), address.is_known_to_be_open(), has_news.clone());
        Ok(Self {
            address,
            channel: config.store_channel.clone(),
            has_news,
            registrations: config.share_registrations.then(|| registrations.into()),
        })
    }

    /// Replicas have the same token, and clients do not know it.
    pub(crate) fn attach(&self, router: Router, token: Option<&str>) -> Router {
        let digest = Sha256::digest(["predictions ", token.unwrap_or_default()].concat());
        let secret = digest.iter().take(8).fold(0, |secret, &byte| secret << 8 | u64::from(byte));
        let has_news = self.has_news.clone();
        router.sharing(secret, move || has_news.notify_one())
    }

    pub(crate) async fn run(&self, registry: &Arc<Registry>) {
        loop {
            let Err(failure) = self.exchange(registry).await;
            registry.dependencies.note(DEPENDENCY, Some(failure.to_string()));
            sleep(RECONNECT_PAUSE).await;
        }
    }

    async fn exchange(&self, registry: &Arc<Registry>) -> Result<Infallible, Failure> {
        let connect = async {
            let client = self.address.find().await?;
            self.registrations
                .iter()
                .for_each(|all| all.note_store(address::is_open(client.get_connection_info())));
            let config = AsyncConnectionConfig::new().set_response_timeout(Some(PATIENCE));
            let sender = client.get_multiplexed_async_connection_with_config(&config).await?;
            let mut receiver = client.get_async_pubsub().await?;
            receiver.subscribe(&self.channel).await?;
            Ok::<_, Failure>((client, sender, receiver))
        };
        let (client, sender, receiver) = timeout(PATIENCE, connect).await.map_err(|_| silent())??;
        // Old news would book requests whose predictions have long run out.
        registry.router.take_bulletin();
        tokio::select! {
            failure = self.send(sender, registry) => failure,
            failure = receive(receiver, registry) => failure,
            () = self.address.has_moved_from(&client) => Err("the Sentinels name another master".into()),
        }
    }

    async fn send(
        &self,
        mut connection: MultiplexedConnection,
        registry: &Registry,
    ) -> Result<Infallible, Failure> {
        let mut next_digests = Instant::now();
        loop {
            // Until its snapshot is read, a replica takes in nothing, and so would ask for everything again and again.
            let with_digests = Instant::now() >= next_digests && registry.readiness.is_restored();
            if with_digests {
                next_digests = Instant::now() + BULLETIN_INTERVAL;
            }
            let mut bulletin = registry.router.take_bulletin();
            bulletin.iter_mut().for_each(|it| {
                it.registrations = self.registrations.as_ref().and_then(|all| all.next_message(with_digests))
            });
            let bytes = rmp_serde::to_vec_named(&bulletin)?;
            redis::cmd("PUBLISH").arg(&self.channel).arg(bytes).exec_async(&mut connection).await?;
            sleep(SEND_PAUSE).await;
            timeout(BULLETIN_INTERVAL, self.has_news.notified()).await.unwrap_or_default();
        }
    }
}

async fn receive(subscription: PubSub, registry: &Arc<Registry>) -> Result<Infallible, Failure> {
    let mut messages = subscription.into_on_message();
    let mut last_unreadable = None::<Instant>;
    loop {
        let message = timeout(PATIENCE, messages.next()).await.map_err(|_| silent())?;
        let message = message.ok_or("it has closed the connection")?;
        let now = Instant::now();
        match rmp_serde::from_slice::<Bulletin>(message.get_payload_bytes()) {
            Ok(bulletin) => {
                // A snapshot that is still being read could bring back a worker that has been removed.
                let said = bulletin.registrations.as_ref().filter(|_| registry.readiness.is_restored());
                said.zip(registry.registrations.as_ref()).inspect(|(said, all)| all.hear(said, registry));
                registry.router.hear(&bulletin, now);
                registry.call_waiters();
            }
            Err(_) => last_unreadable = Some(now),
        }
        let is_recent = last_unreadable.is_some_and(|then| now - then < PATIENCE);
        let fault = is_recent.then(|| "something else publishes on --store-channel".to_owned());
        registry.dependencies.note(DEPENDENCY, fault);
    }
}

fn silent() -> Failure {
    format!("it has been silent for {PATIENCE:?}").into()
}
