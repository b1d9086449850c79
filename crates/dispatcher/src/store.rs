//! Carrying the routers' bulletins through a channel of Valkey or Redis. No request waits for it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use kvatlas_route::{BULLETIN_INTERVAL, Router};
use redis::aio::{MultiplexedConnection, PubSub};
use redis::{AsyncConnectionConfig, Client};
use sha2::{Digest, Sha256};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::registry::Registry;

const DEPENDENCY: &str = "store";
/// Our own bulletins come back, so a store that works is never silent for this long.
const PATIENCE: Duration = Duration::from_secs(3);
const RECONNECT_PAUSE: Duration = Duration::from_millis(500);
/// Under load, notices gather for this long.
const SEND_PAUSE: Duration = Duration::from_millis(1);

pub(crate) struct Store {
    client: Client,
    channel: String,
    has_news: Arc<Notify>,
}

type Failure = Box<dyn std::error::Error + Send + Sync>;

impl Store {
    pub(crate) fn new(url: String, channel: String) -> Result<Self, &'static str> {
        let url = url.strip_prefix("valkey").map_or(url.clone(), |rest| format!("redis{rest}"));
        let client = Client::open(url)
            .map_err(|_| "it must be like redis://[:PASSWORD@]HOST[:PORT], or rediss:// for TLS")?;
        Ok(Self { client, channel, has_news: Arc::default() })
    }

    /// Replicas have the same token, and clients do not know it.
    pub(crate) fn attach(&self, router: Router, token: Option<&str>) -> Router {
        let digest = Sha256::digest(["predictions ", token.unwrap_or_default()].concat());
        let secret = digest.iter().take(8).fold(0, |secret, &byte| secret << 8 | u64::from(byte));
        let has_news = self.has_news.clone();
        router.sharing(secret, move || has_news.notify_one())
    }

    pub(crate) async fn run(&self, registry: &Registry) {
        loop {
            let Err(failure) = self.exchange(registry).await;
            registry.dependencies.note(DEPENDENCY, Some(failure.to_string()));
            sleep(RECONNECT_PAUSE).await;
        }
    }

    async fn exchange(&self, registry: &Registry) -> Result<Infallible, Failure> {
        let connect = async {
            let config = AsyncConnectionConfig::new().set_response_timeout(Some(PATIENCE));
            let sender = self.client.get_multiplexed_async_connection_with_config(&config).await?;
            let mut receiver = self.client.get_async_pubsub().await?;
            receiver.subscribe(&self.channel).await.map(|()| (sender, receiver))
        };
        let (sender, receiver) = timeout(PATIENCE, connect).await.map_err(|_| silent())??;
        // Old news would book requests whose predictions have long run out.
        registry.router.take_bulletin();
        tokio::select! {
            failure = self.send(sender, &registry.router) => failure,
            failure = receive(receiver, registry) => failure,
        }
    }

    async fn send(
        &self,
        mut connection: MultiplexedConnection,
        router: &Router,
    ) -> Result<Infallible, Failure> {
        loop {
            let bytes = rmp_serde::to_vec_named(&router.take_bulletin())?;
            redis::cmd("PUBLISH").arg(&self.channel).arg(bytes).exec_async(&mut connection).await?;
            sleep(SEND_PAUSE).await;
            timeout(BULLETIN_INTERVAL, self.has_news.notified()).await.unwrap_or_default();
        }
    }
}

async fn receive(subscription: PubSub, registry: &Registry) -> Result<Infallible, Failure> {
    let mut messages = subscription.into_on_message();
    let mut last_unreadable = None::<Instant>;
    loop {
        let message = timeout(PATIENCE, messages.next()).await.map_err(|_| silent())?;
        let message = message.ok_or("it has closed the connection")?;
        let now = Instant::now();
        match rmp_serde::from_slice(message.get_payload_bytes()) {
            Ok(bulletin) => {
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
