//! Where the store is, as given or as Sentinels tell.

use std::net::IpAddr;
use std::time::Duration;

use futures_util::future::select_ok;
use redis::sentinel::{Sentinel, SentinelNodeConnectionInfo};
use redis::{Client, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, TlsMode};
use tokio::time::sleep;

use super::Failure;
use crate::StartError;
use crate::lifecycle::unusable;

/// A master that is cut off from the Sentinels goes on serving those that still reach it.
const ASK_INTERVAL: Duration = Duration::from_secs(2);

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

    /// Whether another machine may be able to publish there without a password.
    pub(super) fn is_open(&self) -> bool {
        let is_local = |host: &str| host.parse().map_or(host == "localhost", |ip: IpAddr| ip.is_loopback());
        let dialled =
            if self.sentinels.is_empty() { std::slice::from_ref(&self.store) } else { &self.sentinels };
        self.store.redis_settings().password().is_none() && !dialled.iter().filter_map(host_of).all(is_local)
    }

    /// The Sentinels are asked together, so that one which is down costs no time.
    pub(super) async fn find(&self) -> Result<Client, Failure> {
        if self.sentinels.is_empty() {
            return Ok(Client::open(self.store.clone())?);
        }
        let name = host_of(&self.store).unwrap_or_default();
        let mut master = SentinelNodeConnectionInfo::default()
            .set_redis_connection_info(self.store.redis_settings().clone());
        if let ConnectionAddr::TcpTls { .. } = self.store.addr() {
            master = master.set_tls_mode(TlsMode::Secure);
        }
        let master = &master;
        let ask = |sentinel: &ConnectionInfo| {
            let sentinel = Sentinel::build(vec![sentinel.clone()]);
            Box::pin(async move { sentinel?.async_master_for(name, Some(master)).await })
        };
        let found = select_ok(self.sentinels.iter().map(ask)).await;
        Ok(found.map_err(|error| format!("no Sentinel leads to the master {name:?}: {error}"))?.0)
    }

    /// Ready once the Sentinels name another master than this one.
    pub(super) async fn has_moved_from(&self, current: &Client) {
        if self.sentinels.is_empty() {
            return std::future::pending().await;
        }
        let is_other =
            |found: Client| found.get_connection_info().addr() != current.get_connection_info().addr();
        sleep(ASK_INTERVAL).await;
        while !self.find().await.is_ok_and(is_other) {
            sleep(ASK_INTERVAL).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_remote_store_without_a_password_is_open() {
        for (store, sentinels, is_open) in [
            ("redis://valkey", &[][..], true),
            ("valkeys://10.0.0.1:1", &[], true),
            ("redis://localhost", &["redis://127.0.0.1:1", "redis://:secret@sentinel:1"], true),
            ("redis://:secret@valkey", &[], false),
            ("redis://[::1]", &[], false),
            ("redis://master", &["redis://localhost:1"], false),
        ] {
            let sentinels: Vec<_> = sentinels.iter().map(ToString::to_string).collect();
            assert_eq!(Address::new(store, &sentinels).unwrap().is_open(), is_open, "{store}");
        }
    }
}
