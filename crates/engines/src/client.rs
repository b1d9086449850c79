//! Connections to engines and replicas.

use std::error::Error;
use std::io;
use std::path::Path;
use std::time::Duration;

use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Client, redirect};
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Engines close an idle connection after 5 s.
pub const IDLE_LIMIT: Duration = Duration::from_secs(2);
/// A probe that loses its connection is only made again, so it can come closer to that.
const PROBE_IDLE_LIMIT: Duration = Duration::from_secs(4);
/// Unless a request has its own.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// Trusts the system's authorities, of which there may be none, and those in a PEM file.
pub fn tls(authorities: Option<&Path>) -> Result<ClientConfig, String> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if let Some(path) = authorities {
        let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        if roots.add_parsable_certificates(read.map_err(|error| format!("{path:?}: {error}"))?).0 == 0 {
            return Err(format!("{path:?} has no PEM certificate"));
        }
    }
    let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().map_err(|error| error.to_string())?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

/// The value of `Authorization` for a key.
pub fn bearer(key: &str) -> Result<HeaderValue, &'static str> {
    let key = Some(key.trim()).filter(|it| !it.is_empty() && it.bytes().all(|byte| byte.is_ascii_graphic()));
    let value = key.and_then(|key| HeaderValue::try_from(format!("Bearer {key}")).ok());
    let mut value = value.ok_or("a key must be printable ASCII without spaces")?;
    value.set_sensitive(true);
    Ok(value)
}

/// A client that reaches the address it is given and no other.
pub fn new(tls: ClientConfig, authorization: Option<HeaderValue>) -> reqwest::Result<Client> {
    Client::builder()
        .no_proxy()
        .tls_backend_preconfigured(tls)
        .default_headers(HeaderMap::from_iter(authorization.map(|value| (AUTHORIZATION, value))))
        .redirect(redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .timeout(ANSWER_TIMEOUT)
        .pool_idle_timeout(PROBE_IDLE_LIMIT)
        .build()
}

/// For a command that has no settings for it.
pub fn plain() -> Result<Client, Box<dyn Error + Send + Sync>> {
    Ok(new(tls(None)?, None)?)
}

/// The outer layers of a client's error only repeat the address.
pub fn root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

pub(crate) fn io_causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a io::Error> {
    std::iter::successors(Some(error), |&error| error.source()).filter_map(|error| error.downcast_ref())
}

/// Whether this process lacked a descriptor or memory, which says nothing of the other side.
pub fn is_own_shortage(error: &(dyn Error + 'static)) -> bool {
    let shortages = [libc::EMFILE, libc::ENFILE, libc::ENOBUFS, libc::ENOMEM];
    io_causes(error).any(|cause| cause.raw_os_error().is_some_and(|code| shortages.contains(&code)))
}
