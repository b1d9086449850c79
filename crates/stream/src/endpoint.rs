//! ZMQ addresses.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::path::PathBuf;
use std::str::FromStr;

use serde_with::{DeserializeFromStr, SerializeDisplay};
use thiserror::Error;

/// The shortest `sun_path` among the supported systems, less its terminator.
const MAX_PATH_BYTES: usize = 103;
const MAX_HOST_BYTES: usize = 253;

/// `tcp://HOST:PORT` or `ipc://PATH`.
#[derive(Clone, Debug, PartialEq, Eq, DeserializeFromStr, SerializeDisplay)]
pub enum Endpoint {
    /// A name, an IP address without brackets, or `*`.
    Tcp {
        host: String,
        port: u16,
    },
    Ipc(PathBuf),
}

#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[error("{text:?} is not a ZMQ endpoint: {fault}")]
pub struct EndpointError {
    text: String,
    fault: &'static str,
}

impl Endpoint {
    /// Whether it stands for every address of a machine, so that it can be bound but not dialled.
    pub fn is_wildcard(&self) -> bool {
        matches!(self, Self::Tcp { host, .. } if host == "*" || host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified()))
    }

    /// Where engines put a data-parallel rank when rank 0 is here. `None` past the last port.
    pub fn of_rank(&self, rank: u32) -> Option<Self> {
        Some(match self {
            _ if rank == 0 => self.clone(),
            Self::Tcp { host, port } => {
                Self::Tcp { host: host.clone(), port: port.checked_add(rank.try_into().ok()?)? }
            }
            Self::Ipc(path) => Self::Ipc(format!("{}_dp{rank}", path.display()).into()),
        })
    }
}

impl FromStr for Endpoint {
    type Err = EndpointError;

    fn from_str(text: &str) -> Result<Self, EndpointError> {
        let parsed = match text.split_once("://") {
            Some(("tcp", address)) => parse_tcp(address),
            Some(("ipc", "")) => Err("it has no path"),
            Some(("ipc", path)) if path.len() > MAX_PATH_BYTES => Err("its path is too long for a socket"),
            Some(("ipc", path)) if path.contains(char::is_control) => Err("its path has a control character"),
            Some(("ipc", path)) => Ok(Self::Ipc(path.into())),
            _ => Err("it must start with tcp:// or ipc://"),
        };
        parsed.map_err(|fault| EndpointError { text: text.chars().take(300).collect(), fault })
    }
}

fn parse_tcp(address: &str) -> Result<Endpoint, &'static str> {
    let (host, port) = address.rsplit_once(':').ok_or("it has no port")?;
    let port = port.parse().map_err(|_| "its port is not a number up to 65535")?;
    let is_name = |host: &str| {
        (1..=MAX_HOST_BYTES).contains(&host.len())
            && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
    };
    let unbracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    if host == "*" || is_name(host) || unbracketed.parse::<Ipv6Addr>().is_ok() {
        Ok(Endpoint::Tcp { host: unbracketed.to_owned(), port })
    } else {
        Err("its host is neither a name nor an IP address")
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(f, "tcp://[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "tcp://{host}:{port}"),
            Self::Ipc(path) => write!(f, "ipc://{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_print_as_they_were_given() {
        for text in
            ["tcp://vllm-0.ns.svc:5557", "tcp://10.0.0.1:1", "tcp://[::1]:5557", "tcp://*:0", "ipc:///run/kv"]
        {
            assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn errors_name_the_fault() {
        for (text, word) in [
            ("localhost:5557", "tcp://"),
            ("inproc://kv", "tcp://"),
            ("tcp://localhost", "no port"),
            ("tcp://localhost:70000", "65535"),
            ("tcp://:5557", "host"),
            ("tcp://a b:5557", "host"),
            ("tcp://[::g]:5557", "host"),
            ("ipc://", "no path"),
            (&format!("ipc:///{}", "a".repeat(200)), "too long"),
        ] {
            let message = text.parse::<Endpoint>().unwrap_err().to_string();
            assert!(message.contains(word) && message.contains(text), "{message}");
        }
    }

    #[test]
    fn ranks_follow_the_engines_rule() {
        let of_rank =
            |text: &str, rank| text.parse::<Endpoint>().unwrap().of_rank(rank).map(|at| at.to_string());
        assert_eq!(of_rank("tcp://a:5557", 3).unwrap(), "tcp://a:5560");
        assert_eq!(of_rank("ipc:///kv", 0).unwrap(), "ipc:///kv");
        assert_eq!(of_rank("ipc:///kv", 2).unwrap(), "ipc:///kv_dp2");
        assert_eq!(of_rank("tcp://a:65535", 1), None);
    }

    #[test]
    fn wildcards_are_recognised() {
        let is_wildcard = |text: &str| text.parse::<Endpoint>().unwrap().is_wildcard();
        assert!(["tcp://*:1", "tcp://0.0.0.0:1", "tcp://[::]:1", "tcp://:::1"].map(is_wildcard) == [true; 4]);
        assert!(["tcp://[::1]:1", "tcp://a:1", "ipc://*"].map(is_wildcard) == [false; 3]);
    }
}
