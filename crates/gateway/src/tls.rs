//! A server's certificate, which may be renewed while it runs.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use kvatlas_dispatcher::registry::Registry;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::server::TlsStream;
use tracing::debug;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection that comes later than this after the last reading causes another.
const FRESHNESS: Duration = Duration::from_secs(1);

pub(crate) struct Tls {
    /// `None` for a certificate that was made here.
    files: Option<(TlsFiles, Arc<Registry>)>,
    current: Mutex<(TlsAcceptor, Instant)>,
}

pub(crate) struct TlsFiles {
    chain: PathBuf,
    key: PathBuf,
    /// What the names of their flags begin with.
    flags: &'static str,
    /// The name under which a renewal that fails is shown.
    dependency: &'static str,
}

impl TlsFiles {
    pub(crate) fn of(
        chain: Option<PathBuf>,
        key: Option<PathBuf>,
        flags: &'static str,
        dependency: &'static str,
    ) -> Result<Option<Self>> {
        match (chain, key) {
            (Some(chain), Some(key)) => Ok(Some(Self { chain, key, flags, dependency })),
            (None, None) => Ok(None),
            _ => bail!("{flags}-cert and {flags}-key go together"),
        }
    }

    pub(crate) fn load(self, registry: &Arc<Registry>) -> Result<Tls> {
        let acceptor = self.read().with_context(|| format!("cannot use {0}-cert and {0}-key", self.flags))?;
        Ok(Tls { current: Mutex::new((acceptor, Instant::now())), files: Some((self, registry.clone())) })
    }

    fn read(&self) -> Result<TlsAcceptor> {
        let Self { chain: chain_file, key: key_file, .. } = self;
        let chain = CertificateDer::pem_file_iter(chain_file)
            .and_then(Iterator::collect)
            .map_err(|error| anyhow!("cannot read certificates from {chain_file:?}: {error}"))?;
        // The parser's own words may quote a line of the key.
        let key = PrivateKeyDer::from_pem_file(key_file)
            .map_err(|_| anyhow!("cannot read a PEM key from {key_file:?}"))?;
        acceptor(chain, key).map_err(|error| {
            anyhow!("{chain_file:?} and {key_file:?} are not a certificate and its key: {error}")
        })
    }
}

impl Tls {
    /// For callers that insist on TLS and check no certificate.
    pub(crate) fn self_signed() -> Result<Self> {
        let made = rcgen::generate_simple_self_signed(["kvatlas".to_owned()])?;
        let acceptor = acceptor(vec![made.cert.der().clone()], made.signing_key.into())?;
        Ok(Self { files: None, current: Mutex::new((acceptor, Instant::now())) })
    }

    /// Whoever gives a certificate wants nothing to be spoken in the clear.
    pub(crate) fn is_required(&self) -> bool {
        self.files.is_some()
    }

    pub(crate) async fn accept(&self, socket: TcpStream) -> Option<TlsStream<TcpStream>> {
        let handshake = {
            let (acceptor, last_read) = &mut *self.current.lock();
            if let Some((files, registry)) = self.files.as_ref().filter(|_| last_read.elapsed() > FRESHNESS) {
                *last_read = Instant::now();
                let fault = files.read().map(|new| *acceptor = new).err();
                registry.dependencies.note(files.dependency, fault.map(|error| error.to_string()));
            }
            acceptor.accept(socket)
        };
        let outcome = timeout(HANDSHAKE_TIMEOUT, handshake).await.ok()?;
        outcome.inspect_err(|error| debug!(%error, "a TLS handshake failed")).ok()
    }
}

fn acceptor(chain: Vec<CertificateDer<'static>>, key: PrivateKeyDer<'static>) -> Result<TlsAcceptor> {
    let mut config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}
