//! The address of an engine's or a replica's HTTP server.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use reqwest::Url;
use serde_with::{DeserializeFromStr, SerializeDisplay};
use thiserror::Error;

const MAX_URL_BYTES: usize = 2048;

/// `http[s]://HOST[:PORT][/PREFIX]`, with no credentials, so that it can be shown and logged.
#[derive(Clone, Debug, PartialEq, Eq, DeserializeFromStr, SerializeDisplay)]
pub struct HttpUrl(Url);

#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[error("not a usable HTTP address: {0}")]
pub struct UrlError(String);

impl HttpUrl {
    /// Without the brackets of an IPv6 address.
    pub fn host(&self) -> &str {
        self.0.host_str().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub fn port(&self) -> u16 {
        self.0.port_or_known_default().unwrap_or_default()
    }

    /// `None` if it has a host name.
    pub fn literal_address(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.host().parse().ok()?, self.port()))
    }

    /// With TLS it keeps its name, which the certificate is for.
    pub fn at(&self, address: SocketAddr) -> Self {
        let mut url = self.0.clone();
        if url.scheme() == "http" {
            url.set_ip_host(address.ip()).unwrap_or_default();
        }
        Self(url)
    }

    pub fn join(&self, route: &str) -> String {
        format!("{self}{route}")
    }
}

impl FromStr for HttpUrl {
    type Err = UrlError;

    fn from_str(text: &str) -> Result<Self, UrlError> {
        let fault = match Url::parse(text) {
            _ if !text.starts_with("http://") && !text.starts_with("https://") => {
                "it must start with http:// or https://".to_owned()
            }
            _ if text.len() > MAX_URL_BYTES => format!("it is longer than {MAX_URL_BYTES} bytes"),
            Err(error) => error.to_string(),
            Ok(url) if url.authority().contains('@') => "it must not hold credentials".to_owned(),
            Ok(url) if url.query().or(url.fragment()).is_some() => "it must not have a query".to_owned(),
            Ok(mut url) => {
                // OpenAI clients are given the address with `/v1`, so people paste it that way.
                let mut prefix = url.path().to_owned();
                while let Some(rest) = prefix.strip_suffix('/').or(prefix.strip_suffix("/v1")) {
                    prefix.truncate(rest.len());
                }
                url.set_path(&prefix);
                return Ok(Self(url));
            }
        };
        Err(UrlError(fault))
    }
}

impl fmt::Display for HttpUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.0.as_str().trim_end_matches('/'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routes_join_any_spelling_of_the_address() {
        for (text, joined) in [
            ("http://a:8000", "http://a:8000/x"),
            ("http://a:8000/v1/", "http://a:8000/x"),
            ("http://[::1]:1/pool/", "http://[::1]:1/pool/x"),
            ("https://a/v1", "https://a/x"),
            ("http://v1", "http://v1/x"),
        ] {
            let url: HttpUrl = text.parse().unwrap();
            assert_eq!(url.join("/x"), joined);
            // A snapshot's worker must equal the configured one.
            assert_eq!(url.to_string().parse(), Ok(url));
        }
    }

    #[test]
    fn errors_name_the_fault_and_no_password() {
        for (text, word) in [
            ("a:8000", "http://"),
            ("ftp://a", "https://"),
            ("http://me:secret@a", "credentials"),
            ("http://a?key=secret", "query"),
            ("http://a:70000", "port"),
        ] {
            let message = text.parse::<HttpUrl>().unwrap_err().to_string();
            assert!(message.contains(word) && !message.contains("secret"), "{message}");
        }
    }
}
