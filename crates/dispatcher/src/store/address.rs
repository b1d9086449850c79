//! Where the store is, as given or as Sentinels tell.

use std::net::IpAddr;
use std::time::Duration;

use futures_util::future::join_all;
use redis::sentinel::{Sentinel, SentinelNodeConnectionInfo};
use redis::{Client, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, TlsMode};
use tokio::time::{sleep, timeout};

use super::Failure;
use crate::StartError;
use crate::lifecycle::unusable;

/// A master that is cut off from the Sentinels goes on serving those that still reach it.
const ASK_INTERVAL: Duration = Duration::from_secs(2);
const ASK_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Address {
    /// With Sentinels, its host is the name of the master.
    store: ConnectionInfo,
    sentinels: Vec<ConnectionInfo>,
}

fn parse(url: &str, example: &str) -> Result<ConnectionInfo, String> {
    let url = url.strip_prefix("valkey").map_or(url.into(), |rest| format!("redis{rest}"));
    url.into_connection_info()
        .map_err(|_| format!("it must be like redis://[:PASSWORD@]{example}, or rediss:// for TLS"))
}

fn host_of(info: &ConnectionInfo) -> Option<&str> {
    match info.addr() {
        ConnectionAddr::Tcp(host, _) | ConnectionAddr::TcpTls { host, .. } => Some(host),
        _ => None,
    }
}

impl Address {
    pub(super) fn new(store: &str, sentinels: &[String]) -> Result<Self, StartError> {
        let sentinels = sentinels.iter().map(|url| parse(url, "HOST:26379")).collect::<Result<_, _>>();
        Ok(Self {
            store: parse(store, "HOST[:PORT]").map_err(unusable("store"))?,
            sentinels: sentinels.map_err(unusable("store_sentinel"))?,
        })
    }

    /// With Sentinels it is not known before they have been asked.
    pub(super) fn is_known_to_be_open(&self) -> bool {
        self.sentinels.is_empty() && is_open(&self.store)
    }

    pub(super) async fn find(&self) -> Result<Client, Failure> {
        if self.sentinels.is_empty() {
            return Ok(Client::open(self.store.clone())?);
        }
        let (masters, failure) = self.ask_sentinels().await;
        let most_named = masters.iter().max_by_key(|master| votes(&masters, master));
        let name = host_of(&self.store).unwrap_or_default();
        Ok(most_named
            .cloned()
            .ok_or_else(|| format!("no Sentinel leads to the master {name:?}: {failure}"))?)
    }

    /// Ready once more Sentinels name another master than this one.
    pub(super) async fn has_moved_from(&self, current: &Client) {
        if self.sentinels.is_empty() {
            return std::future::pending().await;
        }
        loop {
            sleep(ASK_INTERVAL).await;
            let (masters, _) = self.ask_sentinels().await;
            if masters.iter().any(|other| votes(&masters, other) > votes(&masters, current)) {
                return;
            }
        }
    }

    /// The master that each names, and why one has named none.
    async fn ask_sentinels(&self) -> (Vec<Client>, String) {
        let mut master = SentinelNodeConnectionInfo::default()
            .set_redis_connection_info(self.store.redis_settings().clone());
        if let ConnectionAddr::TcpTls { .. } = self.store.addr() {
            master = master.set_tls_mode(TlsMode::Secure);
        }
        let (name, master) = (host_of(&self.store).unwrap_or_default(), &master);
        let ask = |sentinel: ConnectionInfo| async move {
            let asking =
                async { Sentinel::build(vec![sentinel])?.async_master_for(name, Some(master)).await };
            Ok::<_, Failure>(timeout(ASK_PATIENCE, asking).await??)
        };
        let answers = join_all(self.sentinels.iter().cloned().map(ask)).await;
        let failure = answers.iter().find_map(|it| Some(it.as_ref().err()?.to_string()));
        (answers.into_iter().flatten().collect(), failure.unwrap_or_default())
    }
}

fn votes(masters: &[Client], master: &Client) -> usize {
    masters.iter().filter(|it| it.get_connection_info().addr() == master.get_connection_info().addr()).count()
}

/// Whether another machine may be able to publish there without a password.
pub(super) fn is_open(store: &ConnectionInfo) -> bool {
    let is_local = |host: &str| host.parse().map_or(host == "localhost", |ip: IpAddr| ip.is_loopback());
    store.redis_settings().password().is_none() && !host_of(store).is_none_or(is_local)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_remote_store_without_a_password_is_open() {
        for (store, expected) in [
            ("redis://valkey", true),
            ("valkeys://10.0.0.1:1", true),
            ("redis://:secret@valkey", false),
            ("redis://[::1]", false),
            ("redis://localhost", false),
        ] {
            assert_eq!(is_open(&parse(store, "").unwrap()), expected, "{store}");
        }
    }
}
