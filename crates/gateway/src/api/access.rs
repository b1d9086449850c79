//! Who may use the API.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, header};
use subtle::ConstantTimeEq;

use crate::error::{ApiError, Code};

pub(crate) enum Access {
    Token(String),
    /// Programs on this machine, but not the web pages that its browser shows.
    Loopback,
    /// Whoever can reach it and by whatever name, except for another site's web page.
    Unauthenticated,
}

impl Access {
    pub(super) fn check(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        match self {
            Self::Token(token) if has_token(headers, token) => Ok(()),
            Self::Token(_) => {
                Err(Code::Unauthorized.with("the header `Authorization: Bearer TOKEN` is missing or wrong"))
            }
            _ if is_from_another_site(headers) => {
                Err(Code::Forbidden.with("another site's web page may use the API only if that has a --token"))
            }
            Self::Loopback if has_foreign_host(headers) => Err(Code::Forbidden.with(
                "`Host` is neither localhost nor an IP address; for other names give --token or --allow-unauthenticated",
            )),
            _ => Ok(()),
        }
    }
}

pub(crate) fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.as_bytes().split_at_checked(7)?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then(|| token.trim_ascii())
}

fn has_token(headers: &HeaderMap, token: &str) -> bool {
    bearer_token(headers).is_some_and(|given| given.ct_eq(token.as_bytes()).into())
}

/// A browser names the page in `Origin` on every request that can change something.
fn is_from_another_site(headers: &HeaderMap) -> bool {
    let Some(origin) = headers.get(header::ORIGIN) else { return false };
    // The browser knows better, since a reverse proxy may have rewritten `Host`.
    if let Some(site) = headers.get("sec-fetch-site") {
        return site != "same-origin";
    }
    let site = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
    site.is_none_or(|(_, site)| headers.get(header::HOST).is_none_or(|host| host != site))
}

/// A site can point its own name at loopback, and its pages then count as the API's own.
fn has_foreign_host(headers: &HeaderMap) -> bool {
    let is_local = |authority: Authority| {
        let host = authority.host().trim_matches(['[', ']']).trim_end_matches('.');
        host.parse::<IpAddr>().is_ok()
            || host.rsplit('.').next().is_some_and(|last| last.eq_ignore_ascii_case("localhost"))
    };
    headers.get(header::HOST).is_some_and(|host| !Authority::try_from(host.as_bytes()).is_ok_and(is_local))
}
