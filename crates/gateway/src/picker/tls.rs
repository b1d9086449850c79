//! The picker's certificate, which may be renewed while it runs.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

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

pub(super) struct Tls {
    files: (PathBuf, PathBuf),
    registry: Arc<Registry>,
    current: Mutex<(TlsAcceptor, Instant)>,
}

impl Tls {
    pub(super) fn load(files: (PathBuf, PathBuf), registry: Arc<Registry>) -> Result<Self, String> {
        Ok(Self { current: Mutex::new((read(&files)?, Instant::now())), files, registry })
    }

    pub(super) async fn accept(&self, socket: TcpStream) -> Option<TlsStream<TcpStream>> {
        let handshake = {
            let (acceptor, last_read) = &mut *self.current.lock();
            if last_read.elapsed() > FRESHNESS {
                *last_read = Instant::now();
                self.registry
                    .dependencies
                    .note("certificate", read(&self.files).map(|new| *acceptor = new).err());
            }
            acceptor.accept(socket)
        };
        let outcome = timeout(HANDSHAKE_TIMEOUT, handshake).await.ok()?;
        outcome.inspect_err(|error| debug!(%error, "a TLS handshake failed")).ok()
    }
}

fn read((chain_file, key_file): &(PathBuf, PathBuf)) -> Result<TlsAcceptor, String> {
    let chain = CertificateDer::pem_file_iter(chain_file)
        .and_then(Iterator::collect)
        .map_err(|error| format!("cannot read certificates from {chain_file:?}: {error}"))?;
    // The parser's own words may quote a line of the key.
    let key = PrivateKeyDer::from_pem_file(key_file)
        .map_err(|_| format!("cannot read a PEM key from {key_file:?}"))?;
    let mut config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .map_err(|error| {
            format!("{chain_file:?} and {key_file:?} are not a certificate and its key: {error}")
        })?;
    config.alpn_protocols = vec![b"h2".into()];
    Ok(Arc::new(config).into())
}
